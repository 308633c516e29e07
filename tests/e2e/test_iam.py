"""Projects, tokens and quotas, on two nodes, two gateways and etcd."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import requests
from harness import cluster as clusters
from harness import schema
from harness.cluster import OPERATOR
from harness.fncalls import output
from harness.inside import sh
from harness.timing import FOREVER, PATIENCE_S, eventually, scaled
from test_gateway import debian, labelled, many, scrape
from test_worker import endpoint_of

from libdsec import (
    DSecClient,
    DSecContainerRunArgs,
    DSecFnCallArgs,
    Forbidden,
    ImageNotFound,
    Overloaded,
    QuotaExceeded,
    SandboxNotFound,
    Unauthenticated,
    Unavailable,
)

pytestmark = pytest.mark.cluster

NUMBERS = count()


@pytest.fixture(scope="module")
def cluster(site):
    with clusters.cluster(site, etcd=True) as cluster:
        cluster.add_node(), cluster.add_node()
        cluster.add_gateway(), cluster.add_gateway()
        yield cluster


@pytest.fixture
def gateway(cluster):
    return cluster.gateways[0]


@pytest.fixture
def name():
    return f"lab{next(NUMBERS)}"


def id_of(token):
    return token.split("_")[1]


# What another project's token gets for each request that names no sandbox.
ANSWERS = {
    "ImageNotFound": {"FnCall", "FindImage", "TagImage", "RemoveImage"},
    "Forbidden": {"CollectGarbage", "ListNodes", "Drain", "SetProject", "RemoveProject"}
    | {"CreateToken"},
    "InvalidArgument": {"RevokeToken", "Search"},
    "CheckpointNotFound": {"Create", "RevisedWork", "FindCheckpoint"},
    "Done": {"RemoveCheckpoint", "List", "ListUsage", "Measure"},
    "Collected": {"PruneImages"},
    "Stopped": {"StopMatching"},
    "Paused": {"PauseMatching"},
}
# These are tested below, by what they show and make.
OWN_AFFAIRS = {"ImportImage", "ListImages", "ListProjects", "ListTokens"}
# They name a sandbox, but are answers or a gateway's own.
ANSWERS_ABOUT_SANDBOXES = {"Located", "MoveOutcome", "Hold", "MoveOut", "MoveIn", "HistoryPart"}


async def test_every_message_is_refused_without_the_right_token(cluster, gateway, name):
    owner, stranger = gateway.project(name), gateway.project(f"{name}-stranger")
    revoked = gateway.cli("iam", "token", "create", name).stdout.strip()
    gateway.cli("iam", "token", "revoke", id_of(revoked))
    async with gateway.client(owner) as client:
        sandbox = await client.run_container(debian(of=name))
        await sandbox.pack_diff(name)
        point = await sandbox.checkpoint()
        values = {
            "checkpoint": point.id,
            "sandbox": sandbox.id,
            "labels": [{"name": "of", "value": name}],
            "id": id_of(owner),
        }
        values |= dict.fromkeys(["image", "name", "source", "project"], name)
        values |= {"script": "touch /harmed", "path": "/harmed", "language": "python"}
        values["command"] = {"sandbox": sandbox.id, "script": "touch /harmed"}

        async def ask(token, message):
            # A client's own word on its project counts for nothing.
            fields = {"sandbox": values} if message == "RevisedWork" else values
            request = schema.frame(1, message, fields, project=name)
            return await asyncio.to_thread(schema.exchange, gateway.endpoint, token, request)

        assert await ask(owner, "Inspect") == ["Welcome", "SandboxInfo"]
        for token in None, revoked, owner[:-4] + "zzzz":
            answers = await asyncio.gather(*(ask(token, message) for message in schema.MESSAGES))
            assert answers == [["Unauthenticated"]] * len(schema.MESSAGES)
        for message in set(schema.MESSAGES) - OWN_AFFAIRS:
            expected = next((code for code in ANSWERS if message in ANSWERS[code]), "Protocol")
            fields = [field[:2] for field in schema.TABLES[message]]
            if ("sandbox", "string") in fields or message in ("StartJob", "Revised"):
                expected = "Protocol" if message in ANSWERS_ABOUT_SANDBOXES else "SandboxNotFound"
            assert await ask(stranger, message) == ["Welcome", expected], message

        assert ((await sandbox.info()).state, await sandbox.trajectory()) == ("running", [])
        assert await sh(sandbox, "test ! -e /harmed; echo whole") == "whole"
        assert await sandbox.checkpoints() == [point]
        assert (await client.run_container(DSecContainerRunArgs(name))).id


async def test_a_search_finds_only_the_projects_own_on_all_nodes(cluster, gateway, name):
    owner, stranger = gateway.project(name), gateway.project(f"{name}-stranger")
    async with gateway.client(owner) as ours, gateway.client(stranger) as theirs:
        made = await many(ours, 12, debian(of=name))
        await ours.stop(labels={"of": name})
        other = await theirs.run_container(debian(of=name))
        found = await ours.search()
        assert sorted(each.id for each in found) == sorted(each.id for each in made)
        assert sorted(found, key=lambda each: -each.info.created_at) == found
        assert len({cluster.node_of(each).id for each in found}) == 2
        assert [each.id for each in await ours.search(limit=5)] == [each.id for each in found[:5]]
        assert [each.id for each in await theirs.list(ended=True)] == [other.id]
        assert await theirs.search(id_prefix=made[0].id) == []
        with pytest.raises(SandboxNotFound, match="another node's or project's"):
            await theirs.changes(made[0].id)
        await other.stop()


async def test_no_project_mounts_or_joins_a_sandbox_of_another(gateway, name):
    owner, stranger = gateway.project(name), gateway.project(f"{name}-stranger")

    async def ask(token, message, **values):
        request = schema.frame(1, message, values)
        return (await asyncio.to_thread(schema.exchange, gateway.endpoint, token, request))[1]

    async with gateway.client(owner) as ours, gateway.client(stranger) as theirs:
        held = await ours.run_container(debian())
        near = await theirs.run_container(debian(**{"dsec.near": held.id}))
        system = {"mounts": [{"holder": held.id, "source": "/etc", "target": "/seen"}]}
        labels = [{"name": "dsec.near", "value": held.id}]
        create = {"image": "debian", "system": system, "labels": labels}
        assert await ask(stranger, "Create", **create) == "SandboxNotFound"
        assert await ask(stranger, "Plug", sandbox=near.id, switch=held.id) == "SandboxNotFound"
        assert [each.id for each in await theirs.list()] == [near.id]


async def test_a_project_sees_only_its_own(cluster, gateway, name, tmp_path):
    tokens = gateway.project(name), gateway.project(f"{name}/child"), OPERATOR
    parent, child, operator = (cluster.client(token) for token in tokens)
    async with parent, child, operator:
        made = [
            await client.run_container(debian(test=name), key=name)
            for client in (parent, child, operator)
        ]
        assert [(await each.info()).project for each in made] == [name, f"{name}/child", "default"]
        for client, own in (parent, made[0]), (child, made[1]):
            assert [each.id for each in await client.list()] == [own.id]
        assert len(await operator.list(labels={"test": name})) == 3

        for number, sandbox in enumerate(made):
            await sh(sandbox, f"echo {number} >/secret")
        await made[1].pack_diff("work")
        await made[2].pack_diff(f"{name}-private")
        (tmp_path / "file").touch()
        gateway.cli("image", "import", tmp_path, "imported", token=tokens[1])
        for image in "work", "imported", f"{name}-private":
            with pytest.raises(ImageNotFound):
                await parent.run_container(DSecContainerRunArgs("debian", workspace=image))
        listed = [{each["name"] for each in gateway.json("image", "ls", token=t)} for t in tokens]
        assert listed[1] - listed[0] == {"work", "imported"} and "debian" in listed[0]
        assert f"{name}-private" in listed[2] - listed[0]
        gateway.cli("image", "rm", "debian", token=tokens[1], expect=1)
        [copy] = await made[1].fork(1)
        assert await sh(copy, "cat /secret") == "1"
        read = DSecFnCallArgs("work", "print(open('/secret').read())")
        assert (await child.run_fncall(read)).text.strip() == "1"

        await made[1].stop()
        assert len(await child.trajectory(made[1].id)) == 1
        with pytest.raises(SandboxNotFound):
            await parent.trajectory(made[1].id)
        assert [each["name"] for each in gateway.json("iam", "project", "ls", token=tokens[1])] == [
            f"{name}/child"
        ]
        assert [each["id"] for each in gateway.json("iam", "token", "ls", token=tokens[1])] == [
            id_of(tokens[1])
        ]
        assert "1 sandboxes use" in gateway.cli("top", "--interval", "0.1", token=tokens[0]).stdout
        await operator.stop(labels={"test": name})


async def test_no_rule_can_name_another_projects_sandbox(gateway, name):
    one, other = (gateway.client(gateway.project(each)) for each in (name, f"{name}-other"))
    async with one, other:
        target = await one.run_container(DSecContainerRunArgs("debian", network_rules={"*": False}))
        rules, near = {(await target.info()).address: True}, {"dsec.near": target.id}
        args = DSecContainerRunArgs("debian", network_rules=rules, labels=near)
        await one.run_container(args)
        with pytest.raises(Forbidden, match="no sandbox of this project"):
            await other.run_container(args)
        with pytest.raises(Forbidden):
            await (await other.run_container(labelled("dsec.near", target.id))).set_network_rules(
                rules
            )


async def test_a_revocation_ends_connections_and_the_tokens_that_were_handed_on(
    cluster, gateway, name
):
    parent = gateway.project(name)
    child = gateway.project(f"{name}/child", token=parent)
    kept = gateway.cli("iam", "token", "create", f"{name}/child", "--note", "kept").stdout
    other = cluster.gateways[1]
    job = {"json": {"code": "print(1)", "language": "python"}, "proxies": {"http": ""}}
    post = lambda way: requests.post(f"{other.url}{way}/run_code?image=debian", **job)  # noqa: E731
    assert (post(f"/{child}").status_code, post("").status_code) == (200, 401)
    async with other.client(child) as client:
        sandbox = await client.run_container(debian())
        process = await sandbox.start(["sleep", FOREVER])
        gateway.cli("iam", "token", "revoke", id_of(parent), token=child, expect=1)
        gateway.cli("iam", "token", "revoke", id_of(parent))
        with pytest.raises(Unauthenticated, match="revoked"):
            await process.wait()
        with pytest.raises(Unauthenticated):
            await sandbox.info()
    assert post(f"/{child}").status_code == 401
    assert [each["note"] for each in other.json("iam", "token", "ls", token=kept)] == ["kept"]
    stored = b"".join(path.read_bytes() for path in (cluster.folder / "etcd").rglob("*.wal"))
    assert id_of(child).encode() in stored and child.split("_")[2].encode() not in stored

    for project, cause in (name, "beneath it"), (f"{name}/child", "1 sandboxes"):
        assert cause in gateway.cli("iam", "project", "rm", project, expect=1).stderr
    gateway.cli("stop", sandbox.id, token=kept)
    gateway.cli("iam", "project", "rm", f"{name}/child")
    gateway.cli("iam", "project", "create", f"{name}/child")
    assert "revoked" in gateway.cli("ps", token=kept, expect=1).stderr


def test_a_project_hands_down_no_more_than_it_has(cluster, gateway, name):
    token = gateway.project(name, "--sandboxes", "10", "--cpu", "2.5")

    def refusal(*arguments):
        return gateway.cli("iam", "project", *arguments, token=token, expect=1).stderr

    gateway.project(f"{name}/a", token=token)
    gateway.project(f"{name}/a/deep", "--sandboxes", "6", token=token)
    assert "cannot give 5 sandboxes" in refusal("create", f"{name}/b", "--sandboxes", "5")
    assert "cannot give 2.6 cores" in refusal("create", f"{name}/b", "--cpu", "2.6")
    assert "more than 5 sandboxes" in refusal("set", f"{name}/a", "--sandboxes", "5")
    assert "manages only" in refusal("set", name, "--sandboxes", "11")
    assert "manages only" in refusal("create", f"{name}x")
    assert "no project" in refusal("create", f"{name}/c/d")
    assert "exists already" in refusal("create", f"{name}/a")
    assert "no name for a project" in refusal("create", f"{name}/../x")

    # Through two gateways at once, only one of two can have the last four.
    def take(gateway, part):
        limit = "--sandboxes", "4"
        return gateway.cli("iam", "project", "create", f"{name}/{part}", *limit, expect=None)

    with ThreadPoolExecutor() as pool:
        outcomes = pool.map(take, cluster.gateways * 2, "wxyz")
    assert sorted(each.returncode for each in outcomes) == [0, 1, 1, 1]
    gateway.cli("iam", "project", "set", name, "--cpu", "none", "--memory-mb", "512")
    [own, *_] = cluster.gateways[1].json("iam", "project", "ls", token=token)
    assert list(map(own["quota"].get, ["sandboxes", "cpu_cores", "memory_mb"])) == [10, None, 512]


async def test_a_group_is_on_one_node_and_each_service_counts(cluster, gateway, name):
    token = gateway.project(name, "--sandboxes", "3")
    pair = {
        "services": {"a": {"build": {"dockerfile_inline": "FROM debian"}}, "b": {"image": "debian"}}
    }
    async with gateway.client(token) as one, cluster.gateways[1].client(token) as other:
        async with await one.run_compose(pair, key=name) as group:
            assert (await other.run_compose(pair, key=name)).id == group.id
            assert await sh((await other.attach_group(group.id))["a"], "getent hosts b")
            with pytest.raises(QuotaExceeded):
                await one.run_compose(pair)
            with pytest.raises(QuotaExceeded):
                await group.fork(1)
        assert await one.list() == []


async def test_quotas_bind_a_project_with_all_beneath_it(cluster, gateway, name):
    parent = gateway.project(name, "--sandboxes", "6", "--memory-mb", "1000", "--cpu", "50")
    child = gateway.project(f"{name}/child")
    small = DSecContainerRunArgs("debian", memory_limit_mb=100)
    async with gateway.client(child) as one, cluster.gateways[1].client(parent) as other:
        creates = (one.run_container(small, key=str(number)) for number in range(20))
        outcomes = await asyncio.gather(*creates, return_exceptions=True)
        made = {
            key: each for key, each in enumerate(outcomes) if not isinstance(each, QuotaExceeded)
        }
        assert len(made) == 6
        used = lambda: scrape(cluster.gateways[1], parent).samples  # noqa: E731
        await eventually(lambda: 600 << 20 in [each.value for each in used()], "both know of them")
        with pytest.raises(QuotaExceeded, match="quota of 6 sandboxes and uses 6") as refusal:
            await other.run_container(small)
        assert refusal.value.retryable

        key, sandbox = made.popitem()
        assert (await one.run_container(small, key=str(key))).id == sandbox.id
        await sandbox.stop()
        with pytest.raises(QuotaExceeded, match="quota of 1000 MiB"):
            await other.run_container(DSecContainerRunArgs("debian", memory_limit_mb=501))
        with pytest.raises(QuotaExceeded, match="no room for 4096 MiB") as refusal:
            await other.run_container(debian())
        assert not refusal.value.retryable
        worker = await other.run_container(
            DSecContainerRunArgs("debian", memory_limit_mb=100, worker=True)
        )

        node = cluster.node_of(worker)
        async with DSecClient(endpoint_of(node, worker, node.folder)) as inside:
            with pytest.raises(QuotaExceeded, match="quota of 6 sandboxes"):
                await inside.run_container(small)


async def test_creates_wait_for_their_rate_or_are_refused(gateway, name):
    async with gateway.client(gateway.project(name, "--create-rate", "4")) as client:
        began = time.time()
        sandboxes = await many(client, 12)
        # Four may come at once, and each of the rest a quarter of a second later.
        assert max([(await each.info()).created_at for each in sandboxes]) >= began + 1.95
        with pytest.raises(QuotaExceeded, match="4 creates a second"):
            await many(client, 40, timeout=2)


async def test_two_gateways_share_a_rate(cluster, gateway, name):
    token = gateway.project(name, "--create-rate", "8")
    async with gateway.client(token) as one, cluster.gateways[1].client(token) as other:
        began = time.time()
        first, second = await asyncio.gather(many(one, 8), many(other, 8))
        # Either could have made its eight at once.
        assert max([(await each.info()).created_at for each in [*first, *second]]) >= began + 0.95


@pytest.mark.slow
async def test_a_burst_on_two_gateways_stays_within_the_quota(cluster, gateway, name):
    token = gateway.project(name, "--sandboxes", "3")
    async with gateway.client(token) as one, cluster.gateways[1].client(token) as other:
        creates = (client.run_container(debian()) for client in [one, other] * 3)
        outcomes = await asyncio.gather(*creates, return_exceptions=True)
        assert sum(isinstance(each, QuotaExceeded) for each in outcomes) == 3
        assert len(await one.list()) == 3


async def test_function_calls_count_against_the_quota(cluster, gateway, name):
    token = gateway.project(name, "--memory-mb", "250")
    timed = "import time; print(time.time()); time.sleep(0.2); print(time.time())"
    async with gateway.client(token) as one, cluster.gateways[1].client(token) as other:
        calls = (output(client, timed, memory_limit_mb=100) for client in [one, other] * 3)
        spans = [list(map(float, each.split())) for each in await asyncio.gather(*calls)]
        assert max(sum(a <= start < b for a, b in spans) for start, _ in spans) <= 2

        for keywords in {}, {"language": "c", "memory_limit_mb": 100}:
            with pytest.raises(QuotaExceeded, match="quota of 250 MiB") as refusal:
                await output(one, "", **keywords)
            assert not refusal.value.retryable
        await other.run_container(DSecContainerRunArgs("debian", memory_limit_mb=200))
        with pytest.raises(QuotaExceeded, match="no room for 100 MiB") as refusal:
            await output(one, "", memory_limit_mb=100, queue_timeout=scaled(0.5))
        assert refusal.value.retryable


async def test_a_worker_has_the_quota_and_the_rate_of_its_project(cluster, gateway, name):
    async with gateway.client(
        gateway.project(name, "--sandboxes", "4", "--create-rate", "2")
    ) as client:
        began = time.time()
        worker = await client.run_container(DSecContainerRunArgs("debian", worker=True))
        node = cluster.node_of(worker)
        async with DSecClient(endpoint_of(node, worker, node.folder)) as inside:
            creates = (inside.run_container(debian(), key=str(key)) for key in range(10))
            outcomes = await asyncio.gather(*creates, return_exceptions=True)
            made = {k: it for k, it in enumerate(outcomes) if not isinstance(it, QuotaExceeded)}
            infos = [await each.info() for each in made.values()]
            assert [info.project for info in infos] == [name] * 3
            assert max(info.created_at for info in infos) >= began + 0.95

            key, sandbox = made.popitem()
            assert (await inside.run_container(debian(), key=str(key))).id == sandbox.id
            with pytest.raises(QuotaExceeded):
                await output(inside, "", queue_timeout=scaled(0.5))
            await sandbox.stop()
            assert await output(inside, "print(1)") == "1"


@pytest.mark.slow
async def test_without_a_gateway_only_a_worker_with_a_quota_waits(new_cluster):
    cluster = new_cluster(etcd=True)
    node, gateway = cluster.add_node(), cluster.add_gateway()
    endpoints = []
    for token in gateway.project("bound", "--sandboxes", "9"), gateway.project("free"):
        async with gateway.client(token) as client:
            worker = await client.run_container(DSecContainerRunArgs("debian", worker=True))
            endpoints.append(endpoint_of(node, worker, node.folder))
    # The node hears in the poll after the one that reports a project.
    await asyncio.sleep(scaled(1.5))
    gateway.kill()
    async with DSecClient(endpoints[0]) as bound, DSecClient(endpoints[1]) as free:
        await free.run_container(debian())
        with pytest.raises(Unavailable, match="no gateway"):
            await bound.run_container(debian(), 0.5)
        waiting = asyncio.create_task(bound.run_container(debian()))
        await asyncio.to_thread(gateway.start)
        assert (await (await waiting).info()).project == "bound"


async def test_projects_take_turns_in_a_queue_that_one_has_filled(new_cluster):
    cluster = new_cluster(etcd=True)
    cluster.add_node(max_sandboxes=1, max_queued=6)
    gateways, order = (cluster.add_gateway(), cluster.add_gateway()), []
    greedy, modest = (
        each.client(each.project(name)) for each, name in zip(gateways, "gm", strict=True)
    )

    async def take_a_turn(client):
        try:
            async with await client.run_container(debian(), PATIENCE_S) as sandbox:
                order.append((await sandbox.info()).project)
        except Overloaded:
            order.append("-")

    async with greedy, modest:
        blocker = await greedy.run_container(debian())
        tasks = [asyncio.create_task(take_a_turn(greedy)) for _ in range(6)]
        await eventually(lambda: gateways[0].json("node", "ls")[0]["queued"] == 6, "it is full")
        tasks += [asyncio.create_task(take_a_turn(modest)) for _ in range(2)]
        await eventually(lambda: len(order) == 2, "two have made room")
        await blocker.stop()
        await asyncio.gather(*tasks)
    assert "".join(order) == "--gmgmgg"
