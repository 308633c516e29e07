"""Listing, tagging, removing, pruning and expiring images, on a node and through a gateway."""

import asyncio
import json
import runpy
import sys
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
from harness import cluster as clusters
from harness import tars
from harness.inside import sh
from harness.node import binary, run
from harness.stores import noise
from harness.timing import PATIENCE_S, eventually, scaled, wait_until

from libdsec import (
    DSecContainerRunArgs,
    DSecFnCallArgs,
    ImageNotFound,
    InvalidArgument,
    sync,
)

EXAMPLE = Path(__file__).parents[2] / "examples" / "clean_room.py"
TTL_S = scaled(2)


async def create(client, image="debian", **keywords):
    return await client.run_container(DSecContainerRunArgs(image, **keywords), PATIENCE_S)


async def images(client):
    return {image.name: image for image in await client.list_images()}


async def until_gone(client, name):
    async def has_gone():
        return name not in await images(client)

    await eventually(has_gone, f"{name} has expired")


async def until_in_use(client, *names):
    async def are_in_use():
        listed = await images(client)
        return all(listed[name].in_use for name in names)

    await eventually(are_in_use, f"the use of {names} has been reported")


@contextmanager
def no_expiry(store):
    """Nodes leave expiry to one that has announced a removal, even of nothing."""
    announcement = store.path / "removals/held.json"
    announcement.parent.mkdir(exist_ok=True)
    announcement.write_text(json.dumps({"version": 1, "images": []}))
    yield
    announcement.unlink()


def contents(store):
    """But for what a node writes about itself and about `debian` while it runs."""
    files = {str(path.relative_to(store.path)) for path in store.path.rglob("*") if path.is_file()}
    debian = store.digest("debian")
    return {
        name
        for name in files - {"used/default/debian.json", f"profiles/{debian}"}
        if not name.startswith("reports/")
        and not (name.startswith("leases/") and name.endswith(debian))
    }


async def test_list_tag_and_remove(client, name):
    began = time.time()
    async with await create(client) as sandbox:
        await sandbox.write_file("/data", noise(1, 100_000))
        await sandbox.pack_diff(name, ["/data"], ttl=3600, labels={"run": "<b>17</b>"})
    image = (await images(client))[name]
    assert (image.labels, image.ttl, len(image.layers)) == ({"run": "<b>17</b>"}, 3600, 1)
    assert (image.last_used_at, image.in_use, image.shared) == (None, False, False)
    assert 100_000 < image.stored_bytes < image.size_bytes < 200_000
    assert began - 1 <= image.created_at <= time.time()

    kept = await client.tag_image(image, f"{name}:kept")
    async with await create(client, workspace=kept) as sandbox:
        tagged = (await images(client))[kept]
        assert (tagged.layers, tagged.labels) == (image.layers, image.labels)
        assert (tagged.ttl, tagged.in_use) == (None, True)
        await client.remove_image(name)
        assert await sandbox.read_file("/data") == noise(1, 100_000)
        # The store keeps whole milliseconds.
        stopped = time.time() - 0.001

    async def once_idle():
        return not (image := (await images(client))[kept]).in_use and image

    assert stopped <= (await eventually(once_idle, "it is idle")).last_used_at <= time.time()
    await client.remove_image(tagged)
    assert not {name, kept} & set(await images(client))


async def test_bad_arguments(client, name):
    for call in client.remove_image(name), client.tag_image(name, "new"):
        with pytest.raises(ImageNotFound, match=name):
            await call
    with pytest.raises(InvalidArgument, match="bad name"):
        await client.tag_image("debian", "bad name")
    with pytest.raises(InvalidArgument, match="empty prefix"):
        await client.prune_images(prefix="")
    async with await create(client) as sandbox:
        for seconds in -1, float("nan"), 1e300:
            with pytest.raises(InvalidArgument, match="ttl"):
                await sandbox.pack_diff(name, ttl=seconds)
            with pytest.raises(InvalidArgument, match="unused_for"):
                await client.prune_images(unused_for=seconds, prefix=name)
    assert name not in await images(client)


def test_without_await_and_from_the_command_line(node, name):
    with sync.DSecClient(node.endpoint) as client:
        with client.run_container(DSecContainerRunArgs("debian"), PATIENCE_S) as sandbox:
            sandbox.write_file("/data", name.encode())
            node.cli("commit", "--ttl", "90m", "--label", f"of={name}", sandbox.id, name)
            assert "--ttl" in node.cli("commit", "--ttl", "soon", sandbox.id, name, expect=2).stderr
        node.cli("image", "tag", name, f"{name}-a")
        client.tag_image(name, f"{name}-b")
        listed = json.loads(node.cli("image", "ls", "--json", "--label", f"of={name}").stdout)
        ttls = {image["name"]: image["ttl_s"] for image in listed}
        assert ttls == {name: 5400, f"{name}-a": None, f"{name}-b": None}

        client.remove_image(f"{name}-b")
        *pruned, summary = node.cli("image", "prune", "--prefix", name).stdout.splitlines()
        assert pruned == [name, f"{name}-a"]
        assert summary.startswith("removed 2 images and 1 layers")
        assert not [image for image in client.list_images() if image.name.startswith(name)]


def test_the_command_line_works_on_a_store_with_no_node(tmp_path):
    def image(*arguments):
        return run([binary(), "image", "--store", tmp_path / "store", *arguments]).stdout

    image("import", tars.write(tmp_path / "tar", [tars.file("a")]), "first")
    image("tag", "first", "second")
    assert image("prune", "--prefix", "fir").startswith("first\nremoved 1 images and 0 layers")
    [left] = json.loads(image("ls", "--json"))
    assert (left["name"], left["last_used_unix_s"]) == ("second", None)


async def test_an_image_in_use_on_another_node_is_never_collected(own_store, new_own_node):
    before, (user, collector) = contents(own_store), (new_own_node().start() for _ in range(2))
    names = "base", "workspace", "toolkit", "paused", "called"
    async with user.client() as client, collector.client() as other:
        async with await create(other) as episode:

            async def pack(name, is_whole=True):
                await episode.write_file(f"/{name}", name.encode())
                return await episode.pack_diff(name, None if is_whole else [f"/{name}"], ttl=TTL_S)

            with no_expiry(own_store):
                parts = {
                    "workspace": await pack("workspace", False),
                    "toolkits": [await pack("toolkit", False)],
                }
                live = await create(client, await pack("base"), **parts)
                paused = await create(client, await pack("paused"))
                await paused.pause()
                user.kill_engine()
                await sh(live, "true")
                waits = DSecFnCallArgs(await pack("called"), "import time; time.sleep(1000)")
                call = asyncio.create_task(client.run_fncall(waits, PATIENCE_S))
                await until_in_use(other, *names)
            await pack("idle")

        # It was packed last, so the others' time is up as well.
        await until_gone(other, "idle")
        assert (await other.prune_images(unused_for=0, dry_run=True)).images[0].name == "debian"
        await asyncio.to_thread(collector.cli, "image", "gc")
        listed = await images(other)
        assert [name for name in names if listed[name].in_use] == list(names)
        assert await sh(live, "cat /base /workspace /toolkit") == "baseworkspacetoolkit"
        assert await sh(paused, "cat /paused") == "paused"

        assert not call.done()
        call.cancel()
        await asyncio.gather(live.stop(), paused.stop())
        for name in names:
            await until_gone(other, name)
    wait_until(lambda: not any(own_store.path.glob("removals/*")), "the last removal has ended")
    # An idle pool of function calls holds its layers until then.
    assert user.stop() == 0
    collector.cli("image", "gc")
    wait_until(lambda: contents(own_store) == before, "the collector's own sweep has ended")


@pytest.mark.cluster
async def test_projects_keep_their_own_images_through_a_gateway(own_store):
    with clusters.cluster(own_store.site, etcd=True) as cluster:
        cluster.add_node(), cluster.add_node()
        gateway = cluster.add_gateway()
        ours, theirs = (gateway.client(gateway.project(name)) for name in ("ours", "theirs"))
        async with ours, theirs, gateway.client() as operator:
            for client, names in (ours, ["work", "busy"]), (theirs, ["work", "secret"]):
                async with await create(client) as sandbox:
                    for name in names:
                        await sh(sandbox, "cat /proc/sys/kernel/random/uuid >/data")
                        await sandbox.pack_diff(name)
            busy = await create(ours, "busy")
            await create(theirs)
            for call in ours.remove_image, lambda name: ours.tag_image(name, "taken"):
                with pytest.raises(ImageNotFound):
                    await call("secret")
            with pytest.raises(ImageNotFound):
                await ours.remove_image("debian")

            await asyncio.gather(until_in_use(ours, "busy"), until_in_use(operator, "debian"))
            pruned, of_operator = await asyncio.gather(
                ours.prune_images(unused_for=0), operator.prune_images(unused_for=0)
            )
            assert [image.name for image in pruned.images] == ["work"] and pruned.freed_bytes > 0
            assert of_operator.images == []
            listed = await images(ours)
            assert {name: (it.shared, it.in_use) for name, it in listed.items()} == {
                "busy": (False, True),
                "debian": (True, False),
            }
            assert set(await images(theirs)) == {"debian", "secret", "work"}
            assert set(await images(operator)) == {"debian"}
            await busy.pack_diff("brief", ttl=0.001)
            await until_gone(ours, "brief")


def test_the_clean_room_example_leaves_nothing(own_store, new_own_node):
    before, node = contents(own_store), new_own_node().start()
    run([sys.executable, EXAMPLE], env={"DSEC_ENDPOINT": node.endpoint})
    assert [it["name"] for it in json.loads(node.cli("image", "ls", "-a", "--json").stdout)] == [
        "debian"
    ]
    assert node.cli("ps", "-q").stdout == ""
    wait_until(lambda: contents(own_store) == before, "the layers are freed")


@pytest.mark.parametrize("count", [6, pytest.param(1000, marks=pytest.mark.slow)])
async def test_gradings_leave_the_store_as_it_was(own_store, new_own_node, count):
    """Episodes run on one node and are graded on another. Nobody removes anything."""
    example, turns = runpy.run_path(str(EXAMPLE)), asyncio.Semaphore(3)
    before, nodes = contents(own_store), [new_own_node().start() for _ in range(2)]

    # Only a long run has the time for names to expire among its gradings.
    is_long = count > 100
    ttl = 5 * TTL_S if is_long else TTL_S

    async def grade(number):
        player, grader = clients[number % 2], clients[1 - number % 2]
        async with turns:
            async with await create(player, workdir="/repo") as episode:
                await episode.upload(example["TASK"] / "intervals.py", "/repo/intervals.py")
                await sh(episode, f"echo {number} >notes; {example['FIX'] if number % 3 else ''}")
                workspace = await episode.pack_diff(f"answer-{number}", ["/repo"], ttl=ttl)
            return await example["passes"](grader, workspace)

    async with nodes[0].client() as first, nodes[1].client() as second:
        clients = first, second
        with nullcontext() if is_long else no_expiry(own_store):
            rewards = await asyncio.gather(*map(grade, range(count)))
    assert rewards == [number % 3 > 0 for number in range(count)]
    await eventually(lambda: contents(own_store) == before, "the store is as it was")
    reports = own_store.path / "reports"
    assert [node.stop() for node in nodes] == [0, 0]
    assert (contents(own_store), list(reports.iterdir())) == (before, [])
