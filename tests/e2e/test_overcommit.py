"""A node admits by the memory that is in use, takes it from the longest idle, and then queues."""

import asyncio
import time

import pytest
from harness import swap
from harness.inside import sh
from harness.node import run
from harness.swap import is_frozen, limit_memory, resident_mb
from harness.timing import PATIENCE_S, eventually, scaled

from libdsec import Overloaded

# Longer than the node takes to measure its memory, and to count a sandbox as idle.
NOTICE_S = 1.5

WORKING_SET = """
import sys
data = b"a" * (int(sys.argv[1]) << 20)
open("/tmp/full", "w")
sys.stdin.read()
"""


def memory(**settings):
    return {f"memory.{name}": value for name, value in settings.items()}


async def busy_command(sandbox, size_mb):
    process = await sandbox.start(["python3", "-c", WORKING_SET, str(size_mb)], stdin=True)
    await sh(sandbox, "until [ -e /tmp/full ]; do sleep 0.02; done")
    return process


async def until_refused(client, launch):
    async def refusal():
        try:
            await (await launch(client, timeout=scaled(0.3))).stop()
        except Overloaded as error:
            return "short of memory" in str(error) and error

    return await eventually(refusal, "the node is short of memory")


async def test_limits_are_not_added_up(create):
    sandboxes = [await create(memory_limit_mb=16 << 20) for _ in range(4)]
    assert [await sh(sandbox, "echo fits") for sandbox in sandboxes] == ["fits"] * 4


@pytest.mark.lab
async def test_new_work_waits_for_memory_and_commands_are_left_alone(new_node, launch):
    with swap.swapping(new_node(**memory(queue_below_mb=400, swap_size_mb=512))) as node:
        limit_memory(node.start(), 640)
        async with node.client() as client:
            sandbox = await launch(client)
            process = await busy_command(sandbox, 300)
            assert (await until_refused(client, launch)).retryable

            queued = asyncio.create_task(launch(client))
            await asyncio.sleep(scaled(2 * NOTICE_S))
            assert not queued.done()
            assert resident_mb(node, sandbox) >= 300 and not is_frozen(node, sandbox)
            assert await sh(sandbox, "echo served") == "served"

            await process.kill()
            assert await sh(await queued, "echo admitted") == "admitted"


async def test_the_queue_for_memory_is_bounded(new_node, launch):
    node = new_node(max_queued=0, **memory(queue_below_mb=1024)).start()
    limit_memory(node, 512)
    async with node.client() as client:
        await until_refused(client, launch)
        with pytest.raises(Overloaded, match="0 sandboxes are waiting"):
            await launch(client, timeout=3 * PATIENCE_S)


@pytest.mark.lab
@pytest.mark.slow
async def test_the_longest_idle_give_up_their_memory_first(new_node, launch):
    settings = memory(reclaim_below_mb=512, queue_below_mb=32, swap_size_mb=512)
    with swap.swapping(new_node(**settings)) as node:
        async with node.start().client() as client:
            # Made at once, so over both shards, and then idle in another order.
            sandboxes = await asyncio.gather(*(launch(client) for _ in range(4)))
            digests = [await swap.hold(sandbox, 100) for sandbox in sandboxes]
            by_idleness = [sandboxes[index] for index in (2, 0, 3, 1)]
            ticker = "while :; do date +%s.%N >/tmp/now; sleep 0.05; done >/dev/null 2>&1 &"
            for sandbox in by_idleness:
                await sh(sandbox, ticker)
            await asyncio.sleep(NOTICE_S)

            def emptied():
                return [resident_mb(node, sandbox) < 30 for sandbox in by_idleness]

            assert not any(emptied())
            # Or the layers that it has just cached would count as used, until they are written.
            await asyncio.to_thread(run, ["sync", "--file-system", node.scratch, node.root])
            # They hold over 400 MiB, so it is short by what one or two of them hold.
            limit_memory(node, 860)
            await eventually(lambda: emptied()[0], "the longest idle has given up its memory")
            await asyncio.sleep(scaled(NOTICE_S))
            assert emptied() in ([True, False, False, False], [True, True, False, False])

            assert {(await each.info()).state for each in sandboxes} == {"running"}
            clock = node.scratch / by_idleness[0].id / "upper/tmp/now"
            now = time.time()
            await eventually(lambda: float(clock.read_text() or 0) > now, "its service has run")
            assert [await swap.digest(sandbox) for sandbox in sandboxes] == digests


@pytest.mark.slow
async def test_a_node_holds_more_than_its_memory(new_node, launch):
    settings = memory(reclaim_below_mb=200, queue_below_mb=160, swap_size_mb=1024)
    with swap.swapping(new_node(**settings)) as node:
        limit_memory(node.start(), 448)
        async with node.client() as client:
            held = []
            for _ in range(8):
                sandbox = await launch(client)
                held.append((sandbox, await swap.hold(sandbox, 64)))
                await asyncio.sleep(scaled(0.7))
            for sandbox, digest in held:
                assert await swap.digest(sandbox) == digest
                await sandbox.stop()


async def test_a_service_that_wants_its_memory_back_holds_up_no_call(new_node, launch):
    churn = "data = bytearray(128 << 20)\nwhile True: data[::4096] = bytes(len(data) // 4096)"
    with swap.swapping(new_node(**memory(reclaim_below_mb=60 << 20, swap_size_mb=512))) as node:
        async with node.start().client() as client:
            sandbox = await launch(client)
            await sh(sandbox, f"python3 -c '{churn}' >/dev/null 2>&1 &")
            await eventually(lambda: swap.swapped_mb(node, sandbox) > 0, "a reclaim has begun")
            assert await asyncio.wait_for(sh(sandbox, "pgrep -c python3"), PATIENCE_S) == "1"


async def test_a_burst_is_allowed_for_before_it_uses_anything(new_node, launch):
    window_s = scaled(3)
    settings = memory(queue_below_mb=100, burst_allowance_mb=400, burst_window=window_s)
    node = new_node(**settings).start()
    limit_memory(node, 1200)
    await asyncio.sleep(scaled(NOTICE_S))

    async def admitted_after():
        await launch(client)
        return time.monotonic() - started

    async with node.client() as client:
        started = time.monotonic()
        waits = sorted(await asyncio.gather(*(admitted_after() for _ in range(4))))
    assert waits[2] >= window_s


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (memory(max_stall_percent=101), "memory.max_stall_percent must be"),
        (memory(burst_window=-1), "memory.burst_window"),
        (memory(queue_below_mb=60 << 20), "nothing could start"),
        (memory(reserve=1), "unknown field"),
    ],
)
def test_bad_thresholds_are_refused(new_node, settings, complaint):
    assert complaint in new_node(**settings).refusal()
