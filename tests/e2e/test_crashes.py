"""Each of a node's processes is killed in turn."""

import asyncio
import os
import signal
import subprocess

import pytest
from harness import processes
from harness.census import assert_returns_to, loop_devices, settled_census
from harness.inside import gated_count, sh, until_sleepers
from harness.node import binary, environment, run, started
from harness.timing import FOREVER, PATIENCE_S, eventually

from libdsec import DSecError, SandboxLost


@pytest.fixture
def node(new_node):
    return new_node().start()


async def sleeping_call(sandbox):
    call = asyncio.create_task(sandbox.run(["sleep", FOREVER]))
    await until_sleepers(sandbox, 1)
    return call


def traces(node, sandbox):
    cgroups = [path for path in node.enclosure.descendants() if path.name == sandbox.id]
    return cgroups + list(node.scratch.glob(sandbox.id))


async def test_a_killed_agent_loses_its_own_sandbox(node, client, launch):
    async with await launch(client), await launch(client) as bystander:
        await sh(bystander, "true")
        others, before = set(node.agents()), await settled_census(node)
        victim = await launch(client)
        [agent] = set(node.agents()) - others
        call = await sleeping_call(victim)
        os.kill(agent, signal.SIGKILL)

        with pytest.raises(SandboxLost) as raised:
            await call
        assert not raised.value.retryable
        with pytest.raises(SandboxLost):
            await victim.run(["true"])
        await victim.stop()
        await assert_returns_to(before, node)
        assert await sh(bystander, "echo unharmed") == "unharmed"


async def test_a_killed_launcher_is_replaced(new_node, launch):
    async def created():
        try:
            return await launch(client)
        except DSecError as error:
            assert error.retryable, error

    node = new_node(shards=2).start()
    async with node.client() as client:
        earlier, *_ = await asyncio.gather(*(launch(client) for _ in range(12)))
        launchers = node.launchers()
        assert len(launchers) == 2
        for pid in launchers:
            os.kill(pid, signal.SIGKILL)

        # Enough that the shard which takes the creates deals some to the other.
        for _ in range(12):
            assert await sh(await eventually(created, "a create succeeds"), "echo new") == "new"
        assert await sh(earlier, "echo unharmed") == "unharmed"
        assert not set(launchers) & set(processes.children(node.engine))


@pytest.mark.lab
async def test_ten_sandboxes_outlive_a_kill_during_a_create(node, client, launch):
    async with await launch(client) as sandbox:
        await sh(sandbox, "true")
    before = await settled_census(node)
    sandboxes = [await launch(client) for _ in range(10)]
    for sandbox in sandboxes:
        await sandbox.write_file("/id", sandbox.id)
    for sandbox in sandboxes[:2]:
        await sandbox.pause()

    # Stopped launchers are sure to have the create in hand, and cannot end by themselves.
    launchers = node.launchers()
    for pid in launchers:
        processes.suspend(pid)
    creating = asyncio.create_task(launch(client))
    await asyncio.sleep(0.1)
    node.kill_engine()

    await sh(await creating, "true")
    assert not set(launchers) & node.enclosure.pids()
    assert [(await each.info()).state for each in sandboxes] == 2 * ["paused"] + 8 * ["running"]
    assert [await sh(each, "cat /id") for each in sandboxes] == [each.id for each in sandboxes]
    assert len(node.agents()) == 11
    for sandbox in await client.list():
        await sandbox.stop()
    await assert_returns_to(before, node)


async def test_an_adopted_sandbox_whose_agent_is_killed_is_removed(node, client, launch):
    sandbox = await launch(client)
    node.kill_engine()
    call = await sleeping_call(sandbox)
    os.kill(*node.agents(), signal.SIGKILL)
    with pytest.raises(SandboxLost):
        await call
    await eventually(lambda: not traces(node, sandbox), "it has been removed")


async def test_an_engine_that_cannot_start_is_tried_until_it_can(node, client, launch):
    sandbox, journal = await launch(client), node.root / "journal"
    async with gated_count(sandbox):
        journal.rename(node.root / "aside")
        journal.touch()
        node.kill_engine()
        await eventually(lambda: node.log().count("did not start") >= 3, "three have failed")
        processes.suspend(node.supervisor)
        await eventually(lambda: not started(node.supervisor, "engine"), "none is starting")
        journal.unlink()
        (node.root / "aside").rename(journal)
        os.kill(node.supervisor, signal.SIGCONT)


def test_a_first_engine_that_cannot_start_ends_the_node(new_node):
    node = new_node()
    node.root.mkdir()
    (node.root / "journal").touch()
    assert "cannot read the journal" in node.refusal()
    assert node.enclosure.descendants() == []


async def assert_stops_cleanly(node):
    assert (node.stop(), node.enclosure.pids(), node.enclosure.descendants()) == (0, set(), [])
    await eventually(lambda: not loop_devices(node.folder), "the loop devices are free")


@pytest.mark.lab
async def test_the_next_node_adopts_the_sandboxes_of_a_killed_supervisor(new_node, launch):
    node = new_node()
    # Longer than a socket's path may be.
    node.root = node.argv[node.argv.index("--root") + 1] = node.folder / ("long" * 30)
    async with node.start().client() as client:
        sandboxes = [await launch(client, memory_limit_mb=64) for _ in range(4)]
        for shards in "3", "1":
            async with gated_count(sandboxes[0]):
                node.kill_supervisor()
                node.argv[node.argv.index("--shards") + 1] = shards
                node.start()
            sandboxes.append(await launch(client, memory_limit_mb=64))
        assert len(loop_devices(node.root / "scratch.img")) == 1
        for sandbox in sandboxes:
            result = await sandbox.run(["python3", "-c", "b'a' * (1 << 30)"])
            assert result.status == "out_of_memory"
        await sandboxes[1].stop()
        assert traces(node, sandboxes[1]) == []
    await assert_stops_cleanly(node)


async def test_a_restart_takes_a_new_configuration_and_keeps_the_sandboxes(node, client, launch):
    async def restart(setting, outcome):
        logged = len(node.log())
        config.write_text(before + setting)
        node.process.send_signal(signal.SIGUSR1)
        await eventually(lambda: outcome in node.log()[logged:], "the restart has ended")

    config, sandbox = node.folder / "config.toml", await launch(client)
    before = config.read_text()
    async with gated_count(sandbox):
        await restart("defaults.pids_limit = 'many'", "the restart was refused")
        await restart("socket_group = 'no-such-group'", "the restart was refused")
        await restart("defaults.pids_limit = 77", '"listening"')
    assert (await (await launch(client)).info()).pids_limit == 77
    assert await sh(sandbox, "python3 -c 'import json; print(1)'") == "1"
    await assert_stops_cleanly(node)


async def test_a_node_that_fails_to_start_spares_what_it_took_over(new_node, launch):
    node = new_node(fetch="eager").start()
    async with node.client() as client, gated_count(await launch(client)):
        node.kill_supervisor()
        argv = node.enclosure.command([*node.argv, "--listen", f"unix://{node.folder}"])
        assert "no socket" in run(argv, expect=1).stderr
        node.start()


@pytest.mark.lab
@pytest.mark.parametrize("harm", ["kill_cache", "kill_all", "stop"])
async def test_what_cannot_be_adopted_is_reported_lost(node, client, launch, harm):
    """A lazy layer goes with the cache that serves it."""

    def journal():
        return b"".join(path.read_bytes() for path in node.root.glob("journal/*.log"))

    sandbox = await launch(client)
    await sandbox.run(["echo", "first"])
    call = asyncio.create_task(sandbox.run(["sleep", FOREVER]))
    await eventually(lambda: FOREVER.encode() in journal(), "the journal has the command")
    getattr(node, harm)()
    if harm != "kill_cache":
        node.start()

    for failing in call, sandbox.run(["true"]):
        with pytest.raises(SandboxLost):
            await failing
    steps = await sandbox.trajectory()
    assert steps[0].result.text == "first\n"
    assert [type(step.error) for step in steps[1:]] == [SandboxLost]
    assert (traces(node, sandbox), node.agents(), await client.list()) == ([], [], [])
    assert await sh(await launch(client), "echo new") == "new"
    await assert_stops_cleanly(node)


async def test_a_recorded_device_that_is_another_s_is_left_alone(new_node, launch):
    node, other = new_node(fetch="eager").start(), new_node().start()
    async with node.client() as client, other.client() as others_client:
        sandbox, bystander = await launch(client), await launch(others_client)
        node.kill_supervisor()
        record = node.root / "cgroups.json"
        [ours], [theirs] = (loop_devices(each.root / "scratch.img") for each in (node, other))
        record.write_text(record.read_text().replace(f"/dev/{ours}", f"/dev/{theirs}"))
        node.start()
        with pytest.raises(SandboxLost):
            await sandbox.run(["true"])
        assert await sh(bystander, "echo unharmed | tee /file") == "unharmed"
        assert traces(other, bystander)


async def test_sandboxes_end_if_no_node_comes_for_them(new_node, launch):
    node = new_node(orphan_timeout=0.2).start()
    async with node.client() as client:
        await sh(await launch(client), f"sleep {FOREVER} &")
    node.kill_supervisor()
    await eventually(lambda: not node.enclosure.pids(), "all of the node's processes have ended")


@pytest.mark.skipif(os.path.exists("/run/dsec/dsec.sock"), reason="it would use this host's node")
async def test_a_killed_embedded_node_leaves_nothing_running(site, new_node):
    def is_sleeping():
        return "sleep\n" in [processes.read(pid, "comm") for pid in place.enclosure.pids()]

    place = new_node()
    place.root.mkdir()
    (place.root / "store").symlink_to(site.store)
    argv = place.enclosure.command([binary(), "run", "debian", "--", "sleep", FOREVER])
    with subprocess.Popen(argv, env=environment(DSEC_ROOT=place.root)) as cli:
        try:
            await eventually(is_sleeping, "the command runs")
            os.kill(*processes.children(cli.pid), signal.SIGKILL)
        finally:
            cli.kill()
            cli.wait(PATIENCE_S)
    await eventually(lambda: not place.enclosure.pids(), "all of its processes have ended")
