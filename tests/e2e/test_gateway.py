"""Several nodes behind gateways: placement, keys, draining, overload and TLS."""

import asyncio
import os
import pickle
from collections import Counter

import pytest
import requests
from harness import cluster as clusters
from harness import processes
from harness.cluster import NODE_TOKEN, OPERATOR
from harness.inside import gated_count, sh
from harness.node import binary, run
from harness.timing import PATIENCE_S, eventually, scaled
from test_metrics import Scrape

from libdsec import (
    DSecClient,
    DSecContainerRunArgs,
    DSecError,
    DSecFnCallArgs,
    DSecMicroVMRunArgs,
    InvalidArgument,
    KeyConflict,
    Overloaded,
    SandboxNotFound,
    Unauthenticated,
    Unavailable,
    Unsupported,
    sync,
)

pytestmark = pytest.mark.cluster


def debian(**labels):
    return DSecContainerRunArgs("debian", labels=labels)


def labelled(name, value):
    return DSecContainerRunArgs("debian", labels={name: value})


def many(client, count, args=None, **options):
    args, options = args or debian(), {"timeout": PATIENCE_S} | options
    return asyncio.gather(*(client.run_container(args, **options) for _ in range(count)))


def scrape(gateway, token=OPERATOR):
    headers = {"Authorization": f"Bearer {token}"}
    reply = requests.get(f"{gateway.url}/metrics", headers=headers, proxies={"http": ""})
    assert reply.status_code == 200, reply.text
    return Scrape(reply.text)


@pytest.fixture(scope="module")
def trio(site):
    with clusters.cluster(site) as trio:
        for _ in range(3):
            trio.add_node()
        trio.add_gateway()
        trio.add_gateway()
        yield trio


async def test_work_is_spread_and_any_gateway_finds_it(trio):
    first, second = trio.gateways
    async with first.client() as one, second.client() as other:
        sandboxes = await many(one, 30, debian(job="spread"))
        loads = Counter(trio.node_of(sandbox).id for sandbox in sandboxes)
        assert len(loads) == 3 and max(loads.values()) <= 15, loads
        for sandbox in sandboxes:
            await sandbox.write_file("/name", sandbox.id)
            assert await sh(await other.attach(sandbox.id), "cat /name") == sandbox.id
        assert {each.id for each in await other.list(labels={"job": "spread"})} == {
            each.id for each in sandboxes
        }
        near = await many(other, 5, labelled("dsec.near", sandboxes[0].id))
        assert {trio.node_of(each) for each in near} == {trio.node_of(sandboxes[0])}
        assert await other.stop(labels={"dsec.near": sandboxes[0].id}) == 5

        metrics, top = scrape(second), second.json("top", "--interval", "0.1")
        assert (metrics("sandboxes", state="running"), metrics("nodes", state="ready")) == (30, 3)
        assert (len(top["sandboxes"]), len(top["nodes"]), top["node"]["running"]) == (30, 3, 30)
        assert "3 of 3 nodes are ready" in second.cli("top", "--interval", "0.1").stdout
        assert (await other.pause(labels={"job": "spread"})).count == 30
        assert await other.stop(labels={"job": "spread"}) == 30
        with pytest.raises(SandboxNotFound):
            await one.attach("0" * 32)
        with pytest.raises(InvalidArgument, match=r"dsec\.near"):
            await one.run_container(labelled("dsec.near", "my other one"))


async def test_function_calls_come_by_the_sdk_and_by_http(trio):
    gateway = trio.gateways[0]
    async with gateway.client() as client:
        args = DSecFnCallArgs("debian", "print(6 * 7)")
        results = await asyncio.gather(*(client.run_fncall(args) for _ in range(12)))
    assert {result.text for result in results} == {"42\n"}
    job = {"code": "print(input())", "language": "python", "stdin": "hello"}
    reply = requests.post(f"{gateway.url}/run_code?image=debian", json=job, proxies={"http": ""})
    assert reply.json()["run_result"]["stdout"] == "hello\n"
    for each in gateway, trio.nodes[0]:
        assert "need a gateway with --etcd" in each.cli("iam", "project", "ls", expect=1).stderr


async def test_a_key_makes_one_sandbox_through_both_gateways_at_once(trio):
    first, second = trio.gateways
    args = debian(job="keyed")
    async with first.client() as one, second.client() as other:

        async def race(key):
            made = await asyncio.gather(many(one, 2, args, key=key), many(other, 2, args, key=key))
            return {sandbox.id for half in made for sandbox in half}

        made = await asyncio.gather(*(race(f"key {number}") for number in range(25)))
        assert [len(ids) for ids in made] == [1] * 25
        with pytest.raises(KeyConflict):
            await other.run_container(debian(job="another"), key="key 3")
        assert await one.stop(labels={"job": "keyed"}) == 25
        assert await race("key 3") == made[3]


async def test_a_key_stays_single_as_nodes_come_and_go(new_cluster):
    cluster, keys = new_cluster(), [f"key {number}" for number in range(12)]

    async def create_all(gateway):
        async with gateway.client() as client:
            creates = (client.run_container(debian(), key=key) for key in keys)
            return await asyncio.gather(*creates, return_exceptions=True)

    old = cluster.add_node(), cluster.add_node()
    made = await create_all(cluster.add_gateway())
    new = cluster.add_node(), cluster.add_node()
    gateway = cluster.add_gateway()
    assert [each.id for each in await create_all(gateway)] == [each.id for each in made]

    # Only the journals of the keys' homes can tell where they went.
    gone = cluster.node_of(made[0])
    for node in *old, *new:
        node.kill_all() if node is gone else node.kill_engine()
    for each in gateway, cluster.add_gateway():
        for first, again in zip(made, await create_all(each), strict=True):
            if cluster.node_of(first) is gone:
                assert isinstance(again, Unavailable) and again.retryable
            else:
                assert again.id == first.id
    keys = [f"new {key}" for key in keys]
    assert gone not in map(cluster.node_of, await create_all(gateway))


async def test_a_refusal_leads_to_another_node_and_a_full_cluster_queues(new_cluster):
    cluster = new_cluster()
    nodes = [cluster.add_node(max_sandboxes=size, max_queued=2) for size in (1, 2, 4)]
    gateway = cluster.add_gateway("--sample", "1")
    async with gateway.client() as client:
        sandboxes = await many(client, 7)
        assert Counter(map(cluster.node_of, sandboxes)) == dict(zip(nodes, (1, 2, 4), strict=True))
        with pytest.raises(Overloaded, match="limit of sandboxes") as refusal:
            await client.run_container(debian(), timeout=scaled(2), key="later")
        assert refusal.value.retryable

        # Wherever it waits, it finds the one seat that comes free.
        waiting = asyncio.create_task(client.run_container(debian(), PATIENCE_S, key="later"))
        await eventually(lambda: sum(n["queued"] for n in gateway.json("node", "ls")), "it waits")
        await sandboxes[0].stop()
        assert cluster.node_of(await waiting) is cluster.node_of(sandboxes[0])

        creates = [client.run_container(debian(), PATIENCE_S) for _ in range(7)]
        done, pending = await asyncio.wait(
            map(asyncio.create_task, creates), return_when="FIRST_COMPLETED"
        )
        assert all("more are waiting" in str(task.exception()) for task in done)
        for task in pending:
            task.cancel()


async def test_a_draining_node_keeps_busy_sandboxes_and_gets_no_more(new_cluster):
    cluster = new_cluster()
    cluster.add_node(), cluster.add_node()
    first, second = cluster.add_gateway(), cluster.add_gateway()
    async with second.client() as client:
        sandbox = await client.run_container(debian(), key="old")
        node = cluster.node_of(sandbox)
        async with gated_count(sandbox):
            first.cli("node", "drain", node.id[:6])
            assert node not in map(cluster.node_of, await many(client, 8))
            assert (await client.run_container(debian(), key="old")).id == sandbox.id
            node.kill_engine()
            wait = asyncio.to_thread(first.cli, "node", "drain", "--wait", node.id)
            wait = asyncio.create_task(wait)
            await asyncio.sleep(1)
            assert not wait.done() and first.states()[node.id] == "draining"
        await wait
        first.cli("node", "undrain", node.id)
        second.until_state(node, "ready")
        assert node in map(cluster.node_of, await many(client, 8))
    assert "there is no node" in first.cli("node", "drain", "nameless", expect=1).stderr


async def test_eligible_work_overflows_to_burst_nodes(new_cluster):
    cluster = new_cluster()
    regular, burst = cluster.add_node(max_sandboxes=10), cluster.add_node("--burst")
    gateway, eligible = cluster.add_gateway("--burst-above", "0.65"), labelled("dsec.burst", "true")
    async with gateway.client() as client:
        placed = [cluster.node_of(await client.run_container(eligible)) for _ in range(10)]
        assert placed == [regular] * 7 + [burst] * 3
        assert {*map(cluster.node_of, await many(client, 3))} == {regular}
        with pytest.raises(Overloaded):
            await client.run_container(debian(), timeout=0.3)


async def test_a_backend_that_no_node_has_is_refused_with_the_reason(new_cluster, monkeypatch):
    monkeypatch.delenv("DSEC_KERNEL", raising=False)
    cluster = new_cluster()
    cluster.add_node(), cluster.add_node()
    async with cluster.add_gateway().client() as client:
        with pytest.raises(Unsupported, match="--kernel"):
            await client.run_microvm(DSecMicroVMRunArgs("debian"))


async def test_a_client_that_does_not_read_cannot_grow_a_gateway(new_cluster):
    cluster = new_cluster()
    cluster.add_node()
    gateway = cluster.add_gateway("--max-buffered-mb", "16")
    async with gateway.client() as good, gateway.client(retry_timeout=0) as slow:
        sandbox = await slow.run_container(debian())
        before = processes.peak_memory_mb(gateway.process.pid)
        few = [await sandbox.start(["yes"]) for _ in range(10)]
        await eventually(lambda: scrape(gateway)("gateway_buffered_bytes") > 1 << 20, "they wait")
        await asyncio.sleep(1)
        assert scrape(gateway)("gateway_buffered_bytes") < 4 << 20
        assert (await anext(few[0])).data.startswith(b"y\n")

        many = []
        with pytest.raises(Overloaded, match="read faster"):
            for _ in range(240):
                many.append(await sandbox.start(["yes"]))
            await eventually(lambda: scrape(gateway)("gateway_shed_calls_total"), "one is refused")
            # The newest is spared if its window had not filled yet, and would print for ever.
            for each in reversed(many):
                await each.kill()
                await each.wait()
        assert await sh(await good.attach(sandbox.id), "echo alive") == "alive"
        # Its older calls go on, on the same connection.
        for _ in range(100):
            assert set((await anext(few[0])).data) <= set(b"y\n")
        assert scrape(gateway)("gateway_shed_clients_total") == 0
        assert processes.peak_memory_mb(gateway.process.pid) < before + 64


async def test_all_three_links_can_be_encrypted(new_cluster, monkeypatch):
    cluster = new_cluster(etcd=True, tls=True)
    cluster.add_node()
    gateway, data = cluster.add_gateway(), os.urandom(24 << 20)
    with pytest.raises(Unauthenticated, match="not trusted"):
        await gateway.client().open()
    env = {"DSEC_ENDPOINT": gateway.endpoint, "DSEC_TOKEN": OPERATOR}
    assert "not trusted" in run([binary(), "ps"], env=env, expect=1).stderr
    with pytest.raises(DSecError, match="speaks TLS"):
        await DSecClient(gateway.endpoint.replace("tls:", "tcp:"), OPERATOR).open()

    monkeypatch.setenv("DSEC_TLS_CA", str(cluster.trust["DSEC_TLS_CA"]))
    with pytest.raises(Unauthenticated, match="not trusted"):
        await DSecClient(gateway.endpoint.replace("127.0.0.1", "localhost"), OPERATOR).open()
    token = gateway.project("lab")
    async with gateway.client(token) as client:
        sandbox = await client.run_container(debian())
        await sandbox.write_file("/data", data)
        assert await sandbox.read_file("/data") == data
    with sync.DSecClient(gateway.endpoint, token) as client:
        assert (
            client.attach(sandbox.id).run(["cat"], stdin=data[: 9 << 20]).stdout == data[: 9 << 20]
        )
    assert (
        gateway.cli("exec", sandbox.id, "--", "cat", "/data", token=token, text=False).stdout
        == data
    )

    # A node's own port takes the nodes' token alone.
    for wrong in None, token, OPERATOR:
        with pytest.raises(Unauthenticated):
            await DSecClient(cluster.listed[0], wrong).open()
    async with DSecClient(cluster.listed[0], NODE_TOKEN) as direct:
        assert [each.id for each in await direct.list()] == [sandbox.id]


async def test_clients_fail_over_in_mid_command(new_cluster):
    cluster = new_cluster()
    cluster.add_node()
    gateways = cluster.add_gateway(), cluster.add_gateway()
    both = f"{gateways[0].endpoint}, {gateways[1].endpoint},"
    async with DSecClient(both, OPERATOR) as client:
        sandbox = await client.run_container(debian())
        blocking = sync.DSecClient(both, OPERATOR).attach(sandbox.id)
        for gateway in gateways * 2:
            async with gated_count(sandbox):
                gateway.kill()
            assert pickle.loads(pickle.dumps(blocking)).run(["true"]).exit_code == 0
            env = {"DSEC_ENDPOINT": both, "DSEC_TOKEN": OPERATOR}
            assert sandbox.id in run([binary(), "ps", "-q"], env=env).stdout
            gateway.start()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--listen unix://s", "--node"),
        ("--listen unix://s --node unix://n --etcd http://127.0.0.1:1", "cannot be used with"),
        ("--listen tcp://127.0.0.1:0 --node unix://n", "needs a token"),
        ("--listen unix://s --node node-1:7600", "tcp://HOST:PORT"),
        ("--listen unix://s --etcd 127.0.0.1:2379", "http://HOST:PORT"),
        ("--listen unix://s --node unix://n --burst-above 80", "from 0 to 1"),
        ("--listen unix://s --node unix://n --tls-cert /dev/null --tls-key /dev/null", "PEM"),
        ("--listen unix://s --node unix://n --http 0.0.0.0:0", "needs a token"),
    ],
)
def test_a_gateway_that_is_set_up_wrongly_says_how(tmp_path, options, cause):
    refused = run([binary(), "gateway", *options.split()], expect=None, cwd=tmp_path)
    assert refused.returncode in (1, 2) and cause in refused.stderr
    assert not list(tmp_path.iterdir())


async def test_a_search_says_when_a_node_is_missing(new_cluster):
    cluster = new_cluster(etcd=True)
    cluster.add_node(), cluster.add_node()
    gateway = cluster.add_gateway()
    async with gateway.client() as client:
        made = await many(client, 8)
        cluster.nodes[0].kill_all()
        with pytest.raises(Unavailable, match="the search would be incomplete"):
            await client.search()
    rest = [each.id for each in made if cluster.node_of(each) is cluster.nodes[1]]
    assert sorted(gateway.cli("ps", "-aq").stdout.split()) == sorted(rest)
