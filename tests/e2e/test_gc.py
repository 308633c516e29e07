"""Layers are freed, but never under a node that reads them."""

import asyncio
import os
import signal
import time

import pytest
from harness import processes
from harness.census import MIB, assert_returns_to, settled_census
from harness.inside import sh
from harness.stores import md5, noise

DATA = noise(1, 4 * MIB)


@pytest.fixture
def store(own_store):
    own_store.add("data", {"data": DATA})
    return own_store


@pytest.fixture
def nodes(new_own_node):
    return new_own_node().start(), new_own_node().start()


def leases(store, blob):
    return list((store.path / "leases").glob(f"*.{blob.name}"))


async def test_a_reader_on_another_node_keeps_its_layer(store, nodes, launch):
    (reader, collector), blob = nodes, store.blob("data")
    async with reader.client() as client, await launch(client, "data") as sandbox:
        collector.cli("image", "rm", "data")
        for node in nodes:
            node.cli("image", "gc")
        assert blob.exists()
        assert await sh(sandbox, "md5sum </data") == f"{md5(DATA)}  -"

    reader.cli("image", "gc")
    assert os.listdir(store.path / "layers") == [store.digest("debian")]
    assert not (store.path / "profiles" / blob.name).exists()


async def test_what_is_packed_after_a_removal_starts_elsewhere(store, nodes, launch):
    first, second = nodes
    async with first.client() as client, await launch(client, "data") as sandbox:
        second.cli("image", "rm", "data")
        second.cli("image", "gc")
        await sh(sandbox, "echo work >/work")
        await sandbox.pack_diff("packed")
    first.cli("image", "gc")
    async with second.client() as client, await launch(client, "packed") as sandbox:
        assert await sh(sandbox, "cat /work; md5sum </data") == f"work\n{md5(DATA)}  -"


async def test_a_node_that_stops_ends_its_leases(store, nodes, launch):
    (reader, collector), blob = nodes, store.blob("data")
    async with reader.client() as client:
        await launch(client, "data")
    assert reader.stop() == 0
    collector.cli("image", "rm", "data")
    assert not blob.exists()


async def test_a_dead_node_s_leases_run_out(store, nodes, launch):
    (reader, collector), blob = nodes, store.blob("data")
    async with reader.client() as client:
        await launch(client, "data")
    for pid in reader.engine, reader.supervisor:
        processes.suspend(pid)
    for pid in reader.engine, reader.supervisor:
        os.kill(pid, signal.SIGKILL)
    collector.cli("image", "rm", "data")
    assert blob.exists()

    [lease] = leases(store, blob)
    os.utime(lease, (0, time.time() - 11 * 60))
    collector.cli("image", "gc")
    assert not blob.exists() and not leases(store, blob)


async def test_layers_that_are_given_up_leave_nothing(store, new_own_node, launch):
    node = new_own_node().start()
    async with node.client() as client:
        await client.list()
        before = await settled_census(node)
        for _ in range(3):
            async with await launch(client, "data") as sandbox:
                assert await sh(sandbox, "md5sum </data") == f"{md5(DATA)}  -"
            node.cli("image", "gc")
            assert not os.listdir(store.path / "leases")
        await assert_returns_to(before, node)


async def test_creates_race_with_collections(store, new_own_node, launch):
    async def use(client):
        for _ in range(15):
            async with await launch(client, "data") as sandbox:
                assert await sh(sandbox, "md5sum </data") == f"{md5(DATA)}  -"

    node = new_own_node().start()
    async with node.client() as first, node.client() as second:
        users = asyncio.gather(use(first), use(second))
        while not users.done():
            await asyncio.to_thread(node.cli, "image", "gc")
        await users
