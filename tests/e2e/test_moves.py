"""Checkpoints across a cluster, and the sandboxes that a drain moves."""

import asyncio
import shutil

import pytest
from harness.checkpoints import background, count, start_counter
from harness.cluster import OPERATOR
from harness.groups import fetch
from harness.inside import sh
from harness.node import environment
from harness.timing import PATIENCE_S, eventually
from test_checkpoints import UNDUMPABLE
from test_gateway import debian

from libdsec import CheckpointNotFound, QuotaExceeded, SandboxNotFound

pytestmark = pytest.mark.cluster


def drain(gateway, node):
    return asyncio.to_thread(gateway.cli, "node", "drain", "--wait", node.id)


async def first_word_of_drain(gateway, node):
    """The drain goes on."""
    env = environment(DSEC_ENDPOINT=gateway.endpoint, DSEC_TOKEN=OPERATOR)
    argv = gateway.program, "node", "drain", "--wait", node.id
    process = await asyncio.create_subprocess_exec(*argv, env=env, stdout=asyncio.subprocess.PIPE)
    try:
        return (await process.stdout.readline()).decode()
    finally:
        process.kill()
        await process.wait()


def destroy(node):
    node.stop()
    shutil.rmtree(node.root)


async def test_a_durable_checkpoint_outlives_its_node(new_cluster):
    cluster = new_cluster()
    cluster.add_node(), cluster.add_node()
    async with cluster.add_gateway().client() as client:
        sandbox = await client.run_container(debian())
        await start_counter(sandbox)
        await sh(sandbox, "echo kept >/file")
        assert await count(sandbox) == 1
        local, durable = await sandbox.checkpoint(), await sandbox.checkpoint(durable=True)
        first = cluster.node_of(sandbox)
        assert {cluster.node_of(await client.restore(local)) for _ in range(4)} == {first}
        destroy(first)

        restored = await client.restore(durable.id)
        assert cluster.node_of(restored) is not first
        assert (await count(restored), await sh(restored, "cat /file")) == (2, "kept")
        await restored.rollback(durable)
        assert await count(restored) == 2
        await client.remove_checkpoint(durable)


async def test_checkpoints_belong_to_a_project_and_count_against_its_quota(new_cluster):
    cluster = new_cluster(etcd=True)
    cluster.add_node()
    gateway = cluster.add_gateway()
    tokens = (
        gateway.project("lab", "--checkpoints-mb", "12", "--sandboxes", "2"),
        gateway.project("other"),
    )
    async with gateway.client(tokens[0]) as ours, gateway.client(tokens[1]) as theirs:
        sandbox = await ours.run_container(debian())
        await sh(sandbox, "head -c 8M /dev/urandom >/one")
        local, durable = await sandbox.checkpoint(), await sandbox.checkpoint(durable=True)
        for point in local, durable:
            await theirs.remove_checkpoint(point)
            with pytest.raises(CheckpointNotFound):
                await theirs.restore(point)
        assert (await ours.checkpoints(), await theirs.checkpoints()) == ([durable], [])

        await sh(sandbox, "head -c 8M /dev/urandom >/two")
        with pytest.raises(QuotaExceeded, match="12 MiB of checkpoints and uses 9"):
            await sandbox.checkpoint(durable=True)
        assert await sandbox.checkpoints() == [local, durable]
        await ours.restore(durable)
        with pytest.raises(QuotaExceeded, match="2 sandboxes"):
            await ours.restore(local, timeout=1)


async def test_a_drain_during_rollouts_changes_no_reward(new_cluster):
    """Each step goes by state in a process, a session and a file, and the reward by all steps."""

    async def roll_out(client, number):
        sandbox = await client.run_container(debian(), key=f"episode {number}")
        await start_counter(sandbox)
        session, start = await sandbox.session(), await sandbox.checkpoint()
        started.append(sandbox)
        steps = 0
        while not drained.is_set() or steps < 3:
            steps += 1
            assert await count(sandbox) == steps
            result = await session.run_shell("echo >>/steps; echo $((++n)) $(wc -l </steps)")
            assert result.text == f"{steps} {steps}\n"
            await asyncio.sleep(0.05)
        assert (await client.run_container(debian(), key=f"episode {number}")).id == sandbox.id
        return sandbox, start, steps

    cluster, started, drained = new_cluster(), [], asyncio.Event()
    first, second = cluster.add_node(), cluster.add_node()
    gateways = cluster.add_gateway(), cluster.add_gateway()
    gateways[0].cli("node", "drain", second.id)
    async with gateways[0].client() as near, gateways[1].client() as far:
        gateways[1].until_state(second, "draining")
        rollouts = asyncio.gather(*map(roll_out, [near, far] * 2, range(4)))
        await eventually(lambda: len(started) == 4 or rollouts.done(), "all have begun")
        await asyncio.to_thread(gateways[0].cli, "node", "undrain", second.id)
        await drain(gateways[0], first)
        drained.set()
        outcomes = await rollouts
        destroy(first)

    # This one has never heard of the first node.
    cluster.listed, cluster.nodes = cluster.listed[1:], [second]
    async with cluster.add_gateway().client() as client:
        for sandbox, start, steps in outcomes:
            sandbox = await client.attach(sandbox.id)
            outputs = [step.result.text for step in await sandbox.trajectory() if step.session]
            assert outputs == [f"{step} {step}\n" for step in range(1, steps + 1)]
            marks = [(mark.kind, mark.node) for mark in await sandbox.marks()]
            assert marks == [("checkpoint", None), ("move", second.id)]
            await sandbox.rollback(start)
            assert await count(sandbox) == 1
            await sandbox.stop()
            with pytest.raises(SandboxNotFound):
                await sandbox.info()
        assert not {it.sandbox for it in await client.checkpoints()} & {it.id for it in started}


async def test_groups_and_paused_sandboxes_move_and_can_come_back(new_cluster, project):
    cluster = new_cluster()
    nodes = cluster.add_node(), cluster.add_node()
    gateway = cluster.add_gateway()
    gateway.cli("node", "drain", nodes[1].id)
    async with gateway.client() as client:
        group = await client.run_compose(
            project("services: {web: *server, app: *idle}"), PATIENCE_S
        )
        paused, name = await client.run_container(debian()), await fetch(group["app"], "web")
        await start_counter(paused)
        for number, (left, reached) in enumerate([nodes, nodes[::-1]], 1):
            await paused.pause()
            gateway.cli("node", "undrain", reached.id)
            assert "has moved to " + reached.id in (await drain(gateway, left)).stdout
            assert (await paused.info()).state == "paused"
            assert (await count(paused), await fetch(group["app"], "web")) == (number, name)
            async with reached.client() as direct:
                assert len(await direct.list()) == 3
        await asyncio.gather(group.stop(), paused.stop())
        assert await client.list() == []


async def test_what_cannot_move_runs_on_and_the_drain_says_why(new_cluster):
    cluster = new_cluster()
    cluster.add_node(), cluster.add_node()
    gateway = cluster.add_gateway()
    async with gateway.client() as client:
        one = await client.run_container(debian())
        tied = await client.run_container(debian(**{"dsec.near": one.id}))
        assert "stays for now: a label" in await first_word_of_drain(gateway, cluster.node_of(one))
        for sandbox in one, tied:
            assert (await sh(sandbox, "echo here"), await sandbox.marks()) == ("here", [])


async def test_a_failed_move_leaves_a_pause_and_the_store_as_they_were(new_cluster):
    cluster = new_cluster()
    cluster.add_node(), cluster.add_node()
    gateway = cluster.add_gateway()
    async with gateway.client() as client:
        sandbox = await client.run_container(debian())
        point = await sandbox.checkpoint()
        await background(sandbox, UNDUMPABLE["a connection that waits"])
        await sandbox.pause()
        assert "(python3)" in await first_word_of_drain(gateway, cluster.node_of(sandbox))
        assert (await sandbox.info()).state == "paused" and await client.checkpoints()
        await sandbox.stop()
        with pytest.raises(CheckpointNotFound):
            await client.restore(point)


@pytest.mark.parametrize("victim", ["old node", "new node", "gateway"])
async def test_a_move_that_is_cut_short_leaves_one_sandbox(new_cluster, victim):
    cluster = new_cluster()
    cluster.add_node(), cluster.add_node()
    gateway = cluster.add_gateway()
    async with gateway.client() as client:
        sandbox = await client.run_container(debian())
        await start_counter(sandbox)
        old = cluster.node_of(sandbox)
        [new] = set(cluster.nodes) - {old}
        assert await count(sandbox) == 1
        gateway.cli("node", "drain", old.id)
        while not new.agents():
            await asyncio.sleep(0.001)
        if victim == "gateway":
            gateway.kill()
            gateway.start()
        else:
            (old if victim == "old node" else new).kill_engine()
        await drain(gateway, old)
        assert await count(sandbox) == 2
        assert [each.id for each in await client.list()] == [sandbox.id] and not old.agents()
