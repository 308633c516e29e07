"""After any number of sandboxes, a node holds what it held before."""

import asyncio

import pytest
from harness.census import assert_returns_to, disk_use_mb, scratch_use_mb, settled_census
from harness.inside import sh
from harness.timing import FOREVER, eventually, scaled

AT_ONCE = 4

# The scratch file system's own trees grow and shrink a little.
DISK_SLACK_MB = 32


@pytest.mark.parametrize(
    "cycles",
    [pytest.param(20, marks=pytest.mark.lab), 200, pytest.param(5000, marks=pytest.mark.slow)],
)
async def test_cycles_leave_nothing_behind(new_node, launch, cycles):
    async def work(count):
        for _ in range(count):
            async with await launch(client) as sandbox:
                await sh(sandbox, f"head -c 512K /dev/zero >/file; sleep {FOREVER} &")

    node = new_node().start()
    async with node.client() as client:
        # One sandbox stays, so that what all of them share is there at both counts.
        await launch(client, ttl_running_stop=scaled(7200))
        await asyncio.gather(*(work(1) for _ in range(AT_ONCE)))
        before, before_mb = await settled_census(node), scratch_use_mb(node)

        await asyncio.gather(*(work(cycles // AT_ONCE) for _ in range(AT_ONCE)))
        await assert_returns_to(before, node)
        await eventually(lambda: scratch_use_mb(node) < before_mb + DISK_SLACK_MB, "it is freed")


@pytest.mark.lab
async def test_a_stop_gives_the_disk_back_to_the_host(new_node, launch):
    node = new_node(scratch_size_mb=4096).start()
    async with node.client() as client:
        before_mb = disk_use_mb(node)
        async with await launch(client, disk_limit_mb=4096) as sandbox:
            await sh(sandbox, "fallocate -l 3G /large")
            await eventually(lambda: disk_use_mb(node) > 3072, "the host has given the space")
        await eventually(lambda: disk_use_mb(node) < before_mb + 1536, "most of it is back")


async def test_a_stop_has_freed_all_by_the_time_it_returns(node, sandbox):
    def traces():
        cgroups = [path for path in node.enclosure.descendants() if path.name == sandbox.id]
        return bool(cgroups), (node.scratch / sandbox.id).exists(), bool(node.agents())

    await sh(sandbox, f"setsid sleep {FOREVER} & mkdir -p /deep/$(seq -s / 200)")
    assert traces() == (True, True, True)
    await sandbox.stop()
    assert traces() == (False, False, False)


async def test_commands_do_not_pile_up_in_a_sandbox(node, sandbox):
    async def work(count):
        for _ in range(count):
            await sandbox.run(["true"])
            await sandbox.run(["sleep", FOREVER], timeout=0.001)
            await sandbox.read_file("/etc/passwd")

    await work(5)
    before = await settled_census(node)
    await work(100)
    # An agent keeps a few cgroups for its next commands.
    await assert_returns_to(before | {"cgroups": before["cgroups"] + 4}, node)


async def test_connections_leave_nothing_behind(node):
    before = await settled_census(node)
    for _ in range(100):
        assert node.answers()
    await assert_returns_to(before, node)
