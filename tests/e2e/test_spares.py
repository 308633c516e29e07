"""The half of a container that a shard makes ahead of a create."""

import os
import signal

import pytest
from harness import processes
from harness.inside import sh
from harness.timing import eventually

LOOK = """
    hostname; id; ls -A /dev /dev/shm; cat /proc/1/comm /proc/sys/net/ipv4/ping_group_range
    cut -d' ' -f5,6 /proc/self/mountinfo | sort; grep -E '^(Cap|Seccomp)' /proc/self/status; nproc
"""


@pytest.fixture
def node(new_node):
    return new_node(shards=1).start()


async def the_spare(node):
    await eventually(node.spares, "there is a spare")
    [spare] = node.spares()
    return spare


def user_of(pid):
    return processes.status(pid)["Uid"].split()[0]


async def test_a_sandbox_from_a_spare_is_like_any_other(node, client, launch):
    first = await launch(client, memory_limit_mb=300)
    seen = await sh(first, LOOK)
    await first.stop()
    # So that the spare is a new one, however long that took.
    await (await launch(client)).stop()
    spare = await the_spare(node)
    second = await launch(client, memory_limit_mb=300)
    assert node.agents() == [spare]
    assert await sh(second, LOOK) == seen
    assert (await second.run_shell("tail /dev/zero")).status == "out_of_memory"


async def test_a_sandbox_that_needs_other_namespaces_leaves_the_spare(node, client, launch):
    await launch(client)
    spare = await the_spare(node)
    await sh(await launch(client, allow_namespaces=True), "unshare --user true")
    assert node.spares() == [spare]


async def test_a_killed_spare_fails_no_create(node, client, launch):
    await launch(client)
    spare = await the_spare(node)
    os.kill(spare, signal.SIGKILL)
    await eventually(lambda: spare not in processes.children(node.engine), "it has been reaped")
    await sh(await launch(client), "true")


async def test_no_two_agents_have_one_user_and_no_spare_outlives_its_engine(node, client, launch):
    sandboxes = [await launch(client) for _ in range(3)]
    spare = await the_spare(node)
    node.kill_engine()
    sandboxes += [await launch(client) for _ in range(3)]
    assert spare not in node.enclosure.pids()
    assert len(set(map(user_of, node.agents()))) == len(sandboxes)
    for sandbox in sandboxes:
        await sandbox.stop()
    assert node.agents() == []
