"""A node with more shards than this host has cores."""

import asyncio
from collections import Counter

from harness import processes
from harness.inside import sh
from harness.timing import eventually


def shards_of(sandboxes):
    return Counter(int(sandbox.id[-4:], 16) for sandbox in sandboxes)


async def test_one_clients_sandboxes_spread_evenly(new_node, launch):
    async with new_node(shards=16).start().client() as client:
        one_by_one = [await launch(client) for _ in range(32)]
        assert shards_of(one_by_one) == dict.fromkeys(range(16), 2)
        burst = await asyncio.gather(*(launch(client) for _ in range(16)))
        assert shards_of(burst) == dict.fromkeys(range(16), 1)
        echoes = [sh(sandbox, "cat", stdin=sandbox.id) for sandbox in burst]
        assert await asyncio.gather(*echoes) == [sandbox.id for sandbox in burst]


async def test_an_idle_node_has_at_most_three_threads_for_each_shard(new_node, launch):
    node = new_node(shards=64).start()

    def threads():
        statuses = map(processes.status, node.enclosure.pids())
        return sum(int(status.get("Threads", 0)) for status in statuses)

    async with node.client() as client:
        # With a rule, each shard also connects to the router.
        made = [launch(client, network_rules={"pypi": False}) for _ in range(66)]
        sandboxes = await asyncio.gather(*made)
        assert len(shards_of(sandboxes)) == 64
        await asyncio.gather(*(sandbox.stop() for sandbox in sandboxes))
        await eventually(lambda: threads() <= 3 * 64, "the idle threads have ended")
        # They come back.
        assert await sh(await launch(client, network_rules={"pypi": False}), "echo on") == "on"
