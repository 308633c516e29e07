"""Starting, reaching and stopping a node."""

import asyncio
import grp
import json
import shutil
import signal
import stat

import pytest
from harness import processes
from harness.census import host_mounts, loop_devices
from harness.inside import sh, until_sleepers
from harness.node import binary, free_tcp_endpoint, run
from harness.processes import NOBODY, become_nobody, in_forked_child
from harness.timing import FOREVER, PATIENCE_S, eventually

from libdsec import DSecClient, DSecError, Unauthenticated, sync


def list_as_nobody(node):
    def work():
        become_nobody()
        return sync.DSecClient(node.endpoint).list()

    return in_forked_child(work)


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGTERM, marks=pytest.mark.lab), signal.SIGINT]
)
async def test_a_signal_stops_everything_and_cleans_up(new_node, launch, number):
    node = new_node().start()
    async with DSecClient(node.endpoint, retry_timeout=0) as client:
        sandbox = await launch(client)
        call = asyncio.create_task(sandbox.run(["sleep", FOREVER]))
        await until_sleepers(sandbox, 1)
        assert loop_devices(node.folder)
        assert not host_mounts(node.folder)

        node.process.send_signal(number)
        with pytest.raises(DSecError):
            await call
    assert node.process.wait(PATIENCE_S) == 0
    assert (node.enclosure.pids(), node.enclosure.descendants()) == (set(), [])
    assert not node.socket.exists()
    await eventually(lambda: not loop_devices(node.folder), "the loop devices are free")


async def test_a_client_outlives_a_restart_of_its_node(new_node, launch):
    node = new_node().start()
    with sync.DSecClient(node.endpoint) as blocking:
        async with node.client() as client:
            await asyncio.to_thread(node.stop)
            node.start()
            sandboxes = await asyncio.gather(*(launch(client) for _ in range(5)))
        assert {each.id for each in blocking.list()} == {each.id for each in sandboxes}


@pytest.mark.parametrize("shards", [1, 2])
async def test_any_connection_reaches_any_sandbox(new_node, launch, shards):
    node = new_node(shards=shards).start()
    async with node.client() as maker:
        ids = [(await launch(maker)).id for _ in range(6)]
    for _ in range(4):
        async with node.client() as client:
            assert {sandbox.id for sandbox in await client.list()} == set(ids)
            for id in ids:
                assert await sh(await client.attach(id), "cat", stdin=id) == id


async def test_the_log_is_json_and_ends_with_latencies(new_node, launch):
    node = new_node().start()
    async with node.client() as client:
        sandbox = await launch(client, env={"KEY": "hunter2"})
        for _ in range(10):
            await sandbox.run(["true"])
    node.stop()

    records = [json.loads(line) for line in node.log().splitlines()]
    latencies = [record for record in records if record.get("message") == "latency"]
    assert max(record["count"] for record in latencies) >= 10
    for record in latencies:
        assert record["shard"] in (0, 1) and record["call"]
        assert record["p50_us"] <= record["p99_us"] <= record["max_us"]
    assert "hunter2" not in node.log()


async def test_the_configuration_sets_the_defaults(new_node, launch):
    defaults = {"memory_limit_mb": 200, "cpu_cores_limit": 1.5, "pids_limit": 50}
    defaults |= {"disk_limit_mb": 30, "ttl_running_stop": 9000}
    async with new_node(defaults=defaults).start().client() as client:
        info = await (await launch(client)).info()
    assert {name: getattr(info, name) for name in defaults} == defaults


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_sandboxs": 1}, "max_sandboxs"),
        ({"scratch_size_mb": 255}, "scratch_size_mb"),
        ({"defaults": {"memory_limit_mb": 1}}, "memory_limit_mb"),
        ({"socket_group": "strangers"}, "strangers"),
        ({"shards": 0}, "shards"),
        ({"listen": ["nonsense"]}, "nonsense"),
    ],
)
def test_a_bad_setting_is_named(new_node, settings, cause):
    assert cause in new_node(**settings).refusal()


def test_a_node_needs_root(new_node):
    node = new_node()
    # The checkout may be where other users cannot look.
    argv = [shutil.copy(binary(), node.folder), "serve", "--root", node.folder / "state"]
    argv += ["--listen", node.endpoint]
    refusal = run(argv, expect=1, user=NOBODY, group=NOBODY, extra_groups=[], cwd="/")
    assert "root" in refusal.stderr


async def test_a_second_node_on_one_root_is_refused(new_node, launch):
    first, second = new_node().start(), new_node()
    second.argv[second.argv.index(second.root)] = first.root
    async with first.client() as client:
        sandbox = await launch(client)
        assert str(first.root) in second.refusal()
        assert await sh(sandbox, "echo unharmed") == "unharmed"


def test_the_socket_is_closed_to_other_users(node):
    assert stat.S_IMODE(node.socket.stat().st_mode) == 0o660
    error = list_as_nobody(node)
    assert isinstance(error, Unauthenticated)
    assert "permission denied" in str(error)


def test_the_socket_is_open_to_its_group(new_node):
    assert list_as_nobody(new_node(socket_group=grp.getgrgid(NOBODY).gr_name).start()) == []


def test_tcp_needs_a_token(new_node):
    assert "token" in new_node(listen=[free_tcp_endpoint()]).refusal()


@pytest.mark.parametrize("settings", [{"token": "hunter2"}, {"env": {"DSEC_TOKEN": "hunter2"}}])
async def test_tcp_takes_only_the_right_token(new_node, launch, monkeypatch, settings):
    endpoint = free_tcp_endpoint()
    node = new_node(listen=[endpoint], **settings).start()
    monkeypatch.delenv("DSEC_TOKEN", raising=False)
    for token in None, "", "hunter", "hunter22":
        with pytest.raises(Unauthenticated, match="token"):
            await DSecClient(endpoint, token).open()
        with pytest.raises(Unauthenticated, match="token"):
            sync.DSecClient(endpoint, token).open()

    async with DSecClient(endpoint, "hunter2") as client:
        sandbox, data = await launch(client), bytes(range(256)) * 20_000
        assert (await sandbox.run(["cat"], stdin=data)).stdout == data
        assert "hunter2" not in await sh(sandbox, "env")
    async with DSecClient(node.endpoint, "not checked here") as client:
        assert len(await client.list()) == 1

    monkeypatch.setenv("DSEC_TOKEN", "hunter2")
    with sync.DSecClient(endpoint) as client:
        assert client.attach(sandbox.id).run(["cat"], stdin=data).stdout == data
    variables = {"DSEC_ENDPOINT": endpoint, "DSEC_TOKEN": "hunter2"}
    assert run([binary(), "ps", "-q"], env=variables).stdout.strip()
    assert "hunter2" not in node.log() + processes.read(node.engine, "cmdline")
