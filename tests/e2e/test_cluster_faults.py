"""Three nodes, two gateways and etcd, each on a host of its own, fail in turn under load."""

import asyncio
import os
import random
import signal
from collections import Counter, defaultdict
from itertools import count

import pytest
from harness import processes
from harness.inside import gated_count, sh
from harness.relay import DOWN, relay_to
from harness.timing import FOREVER, PATIENCE_S, eventually
from test_gateway import debian, many

from libdsec import DSecError, SandboxLost, Unavailable

pytestmark = pytest.mark.cluster

ROLLOUTS = 12


class Load:
    """Rollouts that note every sandbox they are given, and what became of every command."""

    def __init__(self, cluster, clients):
        self.cluster, self.is_running = cluster, True
        self.sandboxes, self.stopped = {}, set()
        self.done, self.in_doubt = defaultdict(list), defaultdict(set)
        self.results, self.creates = Counter(), Counter()
        self._numbers = count()
        self._tasks = [
            asyncio.create_task(self._roll_out(clients[each % len(clients)], random.Random(each)))
            for each in range(ROLLOUTS)
        ]

    async def _roll_out(self, client, choose):
        while self.is_running:
            sandbox = await self._create(client, f"key {next(self._numbers)}" * choose.randrange(2))
            try:
                for _ in range(choose.randint(1, 6)):
                    await self._run(sandbox, has_key=choose.random() < 0.5)
                if choose.random() < 0.8:
                    self.in_doubt[sandbox.id].add("stop")
                    await sandbox.stop()
                    self.stopped.add(sandbox.id)
            except (Unavailable, SandboxLost):
                pass

    async def _create(self, client, key):
        """As a trainer would, it tries again for as long as that can help."""
        while True:
            try:
                sandbox = await client.run_container(debian(key=key), PATIENCE_S, key=key or None)
            except DSecError as error:
                assert error.retryable and key, error
                await asyncio.sleep(0.2)
                continue
            self.sandboxes[sandbox.id] = sandbox
            self.creates[self.cluster.node_of(sandbox)] += 1
            return sandbox

    async def _run(self, sandbox, has_key):
        number = str(next(self._numbers))
        self.in_doubt[sandbox.id].add(number)
        script = f"echo {number} >>/ran; sleep 0.05; echo {number}"
        result = await sandbox.run_shell(script, key=number if has_key else None)
        assert (result.status, result.text) == ("exited", f"{number}\n")
        self.done[sandbox.id].append(number)
        self.results[self.cluster.node_of(sandbox)] += 1

    async def goes_on(self, *nodes):
        """Waits until each of the nodes has had new sandboxes and has given results."""
        creates, results = self.creates.copy(), self.results.copy()

        def has_gone_on():
            for task in self._tasks:
                assert not task.done(), task.result()
            return all(
                self.creates[n] > creates[n] + 3 and self.results[n] > results[n] for n in nodes
            )

        await eventually(has_gone_on, "the work goes on")

    async def finish(self):
        self.is_running = False
        await asyncio.gather(*self._tasks)


async def test_nothing_runs_twice_and_nothing_is_lost_or_orphaned(new_cluster):
    cluster = new_cluster(etcd=True, lan=True)
    doomed, remote, steady = (cluster.add_node() for _ in range(3))
    first, second = cluster.add_gateway(), cluster.add_gateway()
    token, aside = first.project("trainer", "--sandboxes", "5000"), asyncio.to_thread
    async with cluster.client(token) as client, cluster.client(token) as other:
        witnesses = {
            cluster.node_of(each): each for each in await many(client, 12, debian(role="witness"))
        }
        load = Load(cluster, [client, other])
        await load.goes_on(doomed, remote, steady)

        for gateway in first, second:
            async with gated_count(witnesses[steady]):
                gateway.kill()
            await load.goes_on(doomed, remote, steady)
            await aside(gateway.start)

        under_way = asyncio.create_task(witnesses[remote].run(["sleep", FOREVER]))
        await sh(witnesses[remote], "until pgrep sleep; do :; done")
        cluster.network.set_cable(remote.address, "down")
        with pytest.raises(Unavailable, match=f"cannot reach the node {remote.id}"):
            await under_way
        # At once: when its lease has run out, the node is no longer one of the cluster's.
        with pytest.raises(Unavailable, match="0 were stopped, but cannot reach"):
            await client.stop(labels={"role": "none"})
        await load.goes_on(doomed, steady)
        cluster.network.set_cable(remote.address, "up")
        await load.goes_on(remote)
        assert await sh(witnesses[remote], "echo back") == "back"

        await aside(doomed.kill_all)
        with pytest.raises(Unavailable, match=f"cannot reach the node {doomed.id}"):
            await witnesses[doomed].run(["true"])
        await load.goes_on(remote, steady)

        cluster.etcd.kill()
        async with gated_count(witnesses[steady]):
            assert (
                "etcd" in (await aside(first.cli, "iam", "project", "create", "x", expect=1)).stderr
            )
            await aside(steady.kill_engine)
        async with second.client(token) as newcomer:
            assert await sh(await newcomer.attach(witnesses[remote].id), "echo here") == "here"
        await load.goes_on(remote, steady)
        await aside(cluster.etcd.start)
        await aside(doomed.start)
        await load.goes_on(doomed, remote, steady)
        await aside(second.project, "x")
        with pytest.raises(SandboxLost):
            await witnesses[doomed].run(["true"])

        await load.finish()
        await audit(cluster, load, doomed)


async def audit(cluster, load, doomed):
    async def live():
        listed = await asyncio.to_thread(cluster.gateways[0].json, "ps")
        return {each["id"]: each["labels"]["key"] for each in listed if "key" in each["labels"]}

    async def has_no_orphan():
        return set(await live()) <= set(load.sandboxes) - load.stopped

    await eventually(has_no_orphan, "each sandbox is one that a rollout was given")
    alive = await live()
    keys = [key for key in alive.values() if key]
    assert len(keys) == len(set(keys))
    for id, sandbox in load.sandboxes.items():
        if id in alive:
            ran = (await sh(sandbox, "touch /ran; cat /ran")).split()
            assert len(ran) == len(set(ran)) and set(load.done[id]) <= set(ran) <= load.in_doubt[id]
        else:
            assert "stop" in load.in_doubt[id] or cluster.node_of(sandbox) is doomed
        if cluster.node_of(sandbox) is not doomed:
            scripts = [step.script for step in await sandbox.trajectory()]
            assert len(scripts) == len(set(scripts)) >= len(load.done[id])
    print(f"{len(load.sandboxes)} sandboxes, {load.results.total()} results, {len(alive)} left")


async def test_a_create_that_was_repeated_elsewhere_leaves_no_orphan(new_cluster, tmp_path):
    """The node has the confirmation, and the client never hears so."""
    cluster = new_cluster()
    first, second = cluster.add_node(), cluster.add_node()
    async with relay_to(first, tmp_path / "cable") as cable:
        cluster.listed[0] = cable.endpoint
        gateway = await asyncio.to_thread(cluster.add_gateway)
        await asyncio.to_thread(gateway.cli, "node", "drain", second.id)
        async with gateway.client() as client, first.client() as direct:
            answers = count()

            def is_the_inspection(direction, frame):
                cable.refusing = direction == DOWN and b"marked" in frame and next(answers) == 1
                return cable.refusing

            cable.cuts_at = is_the_inspection
            create = asyncio.create_task(client.run_container(debian(job="marked")))
            await eventually(lambda: cable.refusing, "the node is cut off")
            await asyncio.to_thread(gateway.cli, "node", "undrain", second.id)
            assert cluster.node_of(await create) is second
            assert len(await direct.list()) == 1
            cable.refusing = False

            async def is_empty():
                return not await direct.list()

            await eventually(is_empty, "the first sandbox has been stopped")


async def test_a_frozen_node_gets_no_new_work_and_its_calls_fail(new_cluster):
    cluster = new_cluster()
    cluster.add_node(), cluster.add_node()
    gateway = cluster.add_gateway()
    async with gateway.client() as client:
        sandbox = await client.run_container(debian())
        node = cluster.node_of(sandbox)
        processes.suspend(engine := node.engine)
        try:
            call = asyncio.create_task(sandbox.run_shell("echo >>/ran", key="once"))
            await asyncio.to_thread(gateway.until_state, node, "slow")
            assert node not in map(cluster.node_of, await many(client, 6))
            with pytest.raises(Unavailable, match="did not answer"):
                await call
        finally:
            os.kill(engine, signal.SIGCONT)
        gateway.until_state(node, "ready")
        await sandbox.run_shell("echo >>/ran", key="once")
        assert await sh(sandbox, "wc -l </ran") == "1"
