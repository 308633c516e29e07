"""Each of a node's processes is killed in turn."""

import asyncio
import os
import signal
from contextlib import suppress

import pytest
from harness import processes
from harness.census import assert_returns_to, loop_devices, settled_census
from harness.inside import sh, until_sleepers
from harness.timing import FOREVER, eventually

from libdsec import DSecError, SandboxLost, SandboxNotFound, Unavailable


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


async def test_a_killed_launcher_is_replaced(node, client, launch):
    async def created():
        try:
            return await launch(client)
        except DSecError as error:
            assert error.retryable, error

    earlier, launchers = await launch(client), node.launchers()
    assert len(launchers) == 2
    for pid in launchers:
        os.kill(pid, signal.SIGKILL)

    # Enough that some go to each shard.
    for _ in range(12):
        assert await sh(await eventually(created, "a create succeeds"), "echo new") == "new"
    assert await sh(earlier, "echo unharmed") == "unharmed"
    assert not set(launchers) & set(processes.children(node.engine))


@pytest.mark.lab
async def test_a_killed_engine_is_restarted_and_the_client_reconnects(node, client, launch):
    async def create_until_it_fails():
        with suppress(Unavailable):
            while True:
                await (await launch(client)).stop()

    sandbox = await launch(client)
    call = await sleeping_call(sandbox)
    creating = asyncio.create_task(create_until_it_fails())
    await asyncio.sleep(0.05)
    os.kill(node.engine, signal.SIGKILL)

    with pytest.raises(Unavailable) as raised:
        await call
    assert raised.value.retryable
    await creating
    await eventually(node.answers, "a new engine answers")

    with pytest.raises((SandboxNotFound, SandboxLost)):
        await sandbox.run(["true"])
    assert (traces(node, sandbox), node.agents(), await client.list()) == ([], [], [])
    assert await sh(await launch(client), "echo new") == "new"


@pytest.mark.lab
async def test_a_killed_keeper_ends_all_and_the_next_cleans_up(node, client, launch):
    sandbox = await launch(client)
    call = await sleeping_call(sandbox)
    node.process.kill()
    node.process.wait()

    with pytest.raises(DSecError):
        await call
    await eventually(lambda: not node.enclosure.pids(), "all of the node's processes have ended")

    node.start()
    assert traces(node, sandbox) == []
    assert await sh(await launch(client), "echo new") == "new"
    assert (node.stop(), node.enclosure.descendants()) == (0, [])
    await eventually(lambda: not loop_devices(node.folder), "the loop devices are free")
