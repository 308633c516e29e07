"""Layers come from the store as they are read, through a cache of limited size."""

import asyncio
import json
import os
import re
import shutil
import signal
from contextlib import suppress
from functools import partial

import pytest
from harness import processes
from harness.census import MIB
from harness.inside import gated_count, sh
from harness.node import binary, run, started
from harness.stores import CHUNK, flip_byte, gated, md5, noise
from harness.timing import PATIENCE_S, eventually, scaled

from libdsec import DSecClient, DSecError, SandboxLost, Unavailable

DATA = noise(1, 8 * MIB)
# Drops the file from the page cache, so that the next read reaches the node's.
FORGET = "dd if=/data iflag=nocache count=0 status=none"


@pytest.fixture
def store(own_store):
    own_store.add("data", {"data": DATA})
    return own_store


def fetched(node):
    """Stops the node, and adds up what its shards say that they fetched since it started."""
    assert node.stop() == 0
    lines = [json.loads(line) for line in node.log().rpartition('"listening"')[2].splitlines()[1:]]
    reports = [line for line in lines if line["message"] == "fetched"]
    return {
        name: sum(r[name] for r in reports) for name in ("bytes", "chunks", "prefetched_chunks")
    }


def cached(node, digest):
    return node.root / "cache/v1" / digest


def disk_bytes(*files):
    return sum(file.stat().st_blocks * 512 for file in files)


def mounts(node):
    """Each mounted layer's line in the mount table."""
    lines = processes.read(node.supervisor, "mountinfo").splitlines()
    return {line.split()[4].rpartition("/")[2]: line for line in lines if "/run/layers/" in line}


async def checksum(sandbox, path="/data"):
    return (await sh(sandbox, f"md5sum {path}")).split()[0]


async def run_once(node, launch, image, script):
    async with node.client() as client, await launch(client, image) as sandbox:
        return await sh(sandbox, script)


async def code_of(call):
    with pytest.raises(DSecError) as raised:
        await call
    return type(raised.value).__name__


@pytest.mark.lab
async def test_a_cold_python_fetches_little_of_the_image(store, new_own_node, launch):
    node = new_own_node().start()
    await run_once(node, launch, "debian", "python3 -c pass")
    total, [layer] = fetched(node), store.record("debian")["layers"]
    shares = total["bytes"] / layer["stored_bytes"], total["chunks"] * CHUNK / layer["size_bytes"]
    print(total, layer, shares)
    assert 0 < max(shares) <= 0.12


async def test_concurrent_readers_share_each_read_and_are_fetched_ahead_of(
    store, new_own_node, launch
):
    node = new_own_node().start()
    await run_once(node, launch, "debian", "md5sum /dev/null")
    fetched(node)
    node.start()
    sums = await asyncio.gather(
        *(run_once(node, launch, "data", "md5sum </data") for _ in range(6))
    )
    assert set(sums) == {f"{md5(DATA)}  -"}
    total = fetched(node)
    assert len(DATA) < total["bytes"] < 1.2 * len(DATA)
    assert total["prefetched_chunks"] > 0


@pytest.mark.lab
@pytest.mark.parametrize("damage", ["corrupt", "missing"])
async def test_a_bad_chunk_taints_its_reader_and_no_other(store, new_own_node, launch, damage):
    async with new_own_node().start().client() as client:
        reader, neighbour, fetcher = [await launch(client, "data") for _ in range(3)]
        if damage == "corrupt":
            flip_byte(store.blob("data"), 4 * MIB)
        else:
            os.truncate(store.blob("data"), 4 * MIB)

        async with gated_count(neighbour):
            assert await code_of(sh(reader, "cat /data >/copy; true")) == "BadImage"
            for call in sh(reader, "true"), reader.pack_diff("tainted"), reader.fork(1):
                assert await code_of(call) == "SandboxLost"
            assert await code_of(fetcher.read_file("/data")) == "BadImage"


async def test_a_service_that_reads_a_bad_chunk_between_commands_taints(
    store, new_own_node, launch
):
    node = new_own_node().start()
    flip_byte(store.blob("data"), 4 * MIB)
    async with node.client() as client:
        sandbox = await launch(client, "data")
        await sh(sandbox, "(until [ -e /go ]; do sleep 0.02; done; cat /data) &>/dev/null &")
        with suppress(DSecError):
            await sandbox.write_file("/go", "")
        await eventually(lambda: not node.agents(), "it has been ended")
        # A new engine knows of it too.
        for _ in range(2):
            with pytest.raises(SandboxLost) as raised:
                await sandbox.run(["true"])
            assert raised.value.blame == "platform"
            node.kill_engine()


async def test_an_import_repairs_a_layer_under_its_sandboxes(store, new_own_node, launch):
    flip_byte(store.blob("data"), 4 * MIB)
    async with new_own_node().start().client() as client:
        early, late = await launch(client, "data"), await launch(client, "data")
        assert await code_of(checksum(early)) == "BadImage"
        # The node opens the damaged file again for this.
        await sh(late, "dd if=/data of=/dev/null bs=1M skip=7 count=1 status=none")
        store.add("data", {"data": DATA})
        assert await checksum(late) == md5(DATA)


async def test_a_layer_without_sound_metadata_fails_the_create(store, new_own_node, launch):
    async with new_own_node().start().client() as client:
        flip_byte(store.blob("data"), 8 * MIB + 100)
        assert await code_of(launch(client, "data")) == "BadImage"
        store.blob("data").unlink()
        with pytest.raises(DSecError, match="is not in the store"):
            await launch(client, "data")


@pytest.mark.lab
async def test_a_stalled_store_stalls_only_the_reads_that_need_it(store, new_own_node, launch):
    other = noise(2, MIB)
    store.add("other", {"data": other})
    with gated(store.blob("data")) as gate:
        async with new_own_node(shards=1).start().client() as client:
            patient, doomed = await launch(client, "data"), await launch(client, "data")
            start = await sh(patient, "head -c 4096 /data | md5sum")
            gate.shut()
            stalled = asyncio.create_task(checksum(patient))
            scatter = "for n in $(seq 2 30); do dd if=/data bs=256k skip=$n count=1 & done; wait"
            stopped = asyncio.create_task(sh(doomed, scatter))
            await eventually(lambda: len(gate.held) > 2, "reads have reached the store")

            assert await sh(patient, f"{FORGET}; head -c 4096 /data | md5sum") == start
            assert await checksum(await launch(client, "other")) == md5(other)
            assert await sh(await launch(client, "data"), "stat -c %s /data") == str(len(DATA))
            await doomed.stop()
            await code_of(stopped)
            assert not stalled.done()
            gate.open()
            assert await stalled == md5(DATA)


async def test_a_store_that_has_gone_is_no_missing_image(store, new_own_node, launch):
    async with new_own_node().start().client() as client:
        aside = store.path.rename(store.path.with_name(f"{store.path.name}-aside"))
        try:
            with pytest.raises(Unavailable, match="find the store"):
                await launch(client, "data")
        finally:
            aside.rename(store.path)
        assert await checksum(await launch(client, "data")) == md5(DATA)


async def test_stalled_lookups_do_not_hold_up_a_stop(store, new_own_node, launch):
    os.mkfifo(record := store.path / "images/default/stalled.json")
    async with new_own_node(shards=1).start().client() as client:
        sandbox = await launch(client, "data")
        try:
            await asyncio.gather(*(code_of(launch(client, "stalled", 0.5)) for _ in range(16)))
            assert await checksum(sandbox) == md5(DATA)
            await sandbox.stop()
        finally:
            with record.open("r+b", buffering=0):
                record.unlink()


@pytest.mark.lab
@pytest.mark.parametrize("how", ["stopped", "supervisor killed", "all killed"])
async def test_a_node_ends_while_reads_wait(store, new_own_node, launch, how):
    with gated(store.blob("data")) as gate:
        node = new_own_node(orphan_timeout=0.2).start()
        async with DSecClient(node.endpoint, retry_timeout=0) as client:
            sandbox = await launch(client, "data")
            gate.shut()
            call = asyncio.create_task(sandbox.run(["md5sum", "/data"]))
            await eventually(lambda: gate.held, "a read has reached the store")
            if how == "all killed":
                processes.suspend(node.supervisor)
                for pid in set(node.enclosure.pids()) - {node.supervisor}:
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                await eventually(
                    lambda: len(node.enclosure.pids()) == 1, "the supervisor is the last"
                )
            node.process.send_signal(signal.SIGTERM if how == "stopped" else signal.SIGKILL)
            await code_of(call)
            assert node.process.wait(PATIENCE_S) == (0 if how == "stopped" else -signal.SIGKILL)
            await eventually(lambda: not node.enclosure.pids(), "all processes have ended")


async def test_a_killed_engine_delays_a_miss_and_does_not_fail_it(store, new_own_node, launch):
    with gated(store.blob("data")) as gate:
        node = new_own_node().start()
        async with node.client() as client:
            sandbox = await launch(client, "data")
            gate.shut()
            reading = asyncio.create_task(checksum(sandbox))
            try:
                await eventually(lambda: gate.held, "the read has reached the store")
                before = mounts(node)
                node.kill_engine()
                assert await sh(sandbox, "echo adopted") == "adopted"
                assert not reading.done()
            finally:
                gate.open()
            assert await reading == md5(DATA)
            assert mounts(node) == before


@pytest.mark.parametrize("fetch", ["lazy", "eager"])
async def test_adopted_sandboxes_keep_their_layers(store, new_own_node, launch, fetch):
    """The lazy one has become whole meanwhile. Neither needs its blob, or has a name to keep it."""
    node = new_own_node(fetch=fetch).start()
    async with node.client() as client:
        sandbox = await launch(client, "data")
        assert await checksum(sandbox) == md5(DATA)
        os.truncate(store.blob("data"), 0)
        node.cli("image", "rm", "data")
        for _ in range(3):
            node.kill_engine()
            node.cli("image", "gc")
            assert await sh(sandbox, f"{FORGET}; md5sum </data") == f"{md5(DATA)}  -"
        await sandbox.stop()
        node.cli("image", "gc")
        assert mounts(node) == {}


@pytest.mark.lab
async def test_lazy_layers_outlive_a_killed_supervisor(store, new_own_node, launch):
    node = new_own_node().start()
    async with node.client() as client:
        sandbox = await launch(client, "data")
        for skip in 8, 16:
            read = f"dd if=/data bs=256k skip={skip} count=1 status=none | md5sum"
            script = (
                f"touch /waiting; until [ -e /go ]; do sleep 0.02; done; rm /go /waiting; {read}"
            )
            reading = asyncio.create_task(sh(sandbox, script))
            await sh(sandbox, "until [ -e /waiting ]; do sleep 0.02; done")
            [agent] = node.agents()
            node.kill_supervisor()
            # So the read begins while there is no node.
            os.link(f"/proc/{agent}/root/waiting", f"/proc/{agent}/root/go")
            await asyncio.sleep(scaled(0.2))
            node.start()
            assert await reading == f"{md5(DATA[skip * CHUNK :][:CHUNK])}  -"
        assert await checksum(sandbox) == await checksum(await launch(client, "data")) == md5(DATA)
    assert (node.stop(), node.enclosure.pids()) == (0, set())


@pytest.mark.lab
async def test_a_new_build_takes_over_the_cache_with_its_reads(store, new_own_node, launch):
    if kernel_version() < (6, 9):
        pytest.skip("the kernel cannot send FUSE's requests again")
    with gated(store.blob("data")) as gate:
        node = new_own_node(program=binary()).start()
        builds = [shutil.copy(binary(), node.folder / name) for name in ("second", "third")]
        async with node.client() as client:
            sandbox, [cache] = await launch(client, "data"), started(node.supervisor, "cache")
            for skip, build in zip((8, 24), builds, strict=True):
                await sh(sandbox, "dd if=/etc/passwd | md5sum")
                gate.shut()
                read = f"dd if=/data bs=256k skip={skip} count=1 status=none | md5sum"
                reading, logged = asyncio.create_task(sh(sandbox, read)), len(node.log())
                try:
                    await eventually(lambda: gate.held, "the read has reached the store")
                    node.install(build)
                    node.process.send_signal(signal.SIGUSR1)
                    await eventually(lambda: "restarting" in node.log()[logged:], "it restarts")  # noqa: B023
                finally:
                    gate.open()
                assert await reading == f"{md5(DATA[skip * CHUNK :][:CHUNK])}  -"
                # The old engine may yet have delivered that read.
                is_new = partial(os.path.samefile, f"/proc/{cache}/exe", build)
                await eventually(is_new, "the cache has the new build")
            assert await checksum(sandbox) == await checksum(await launch(client, "data"))
            assert await sh(sandbox, "python3 -c 'import json; print(1)'") == "1"
        assert (node.stop(), node.enclosure.pids()) == (0, set())


async def test_the_threads_that_filled_the_cache_end_but_for_one(store, new_own_node, launch):
    node = new_own_node(shards=4).start()
    assert await run_once(node, launch, "data", "md5sum </data") == f"{md5(DATA)}  -"
    [cache] = started(node.supervisor, "cache")

    def fillers():
        names = (processes.read(thread, "comm") for thread in os.listdir(f"/proc/{cache}/task"))
        return [name for name in names if name.startswith("cache-")]

    await eventually(lambda: fillers() == ["cache-in\n"], "one thread serves all links")


def kernel_version():
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


async def test_a_loop_device_works_on_a_lazy_file(store, new_own_node, launch):
    """As before Linux 6.12."""
    node = new_own_node().start()
    await run_once(node, launch, "data", "true")
    source = mounts(node)[store.digest("data")].split()[-2]
    if source.startswith("/dev/loop"):
        pytest.skip("every other test has used one")
    script = """
        device=$(losetup --find --show --read-only --direct-io=on --sector-size 4096 "$0")
        mount -t erofs -o ro "$device" /mnt; losetup --detach "$device"; md5sum /mnt/data
    """
    argv = ["nsenter", "-m", "-t", node.supervisor, "unshare", "-m", "sh", "-c", script, source]
    assert run(argv).stdout.split()[0] == md5(DATA)


async def test_a_layer_larger_than_the_cache_is_read_within_its_limit(store, new_own_node, launch):
    big = noise(3, 48 * MIB)
    store.add("big", {"data": big})
    node = new_own_node(cache_size_mb=16).start()
    async with node.client() as client:
        sandbox = await launch(client, "big")
        for _ in range(2):
            assert await sh(sandbox, f"{FORGET}; md5sum </data") == f"{md5(big)}  -"
            assert disk_bytes(*(node.root / "cache/v1").iterdir()) <= 17 * MIB
    assert fetched(node)["bytes"] > 1.5 * len(big)


async def test_idle_layers_make_way_and_held_ones_do_not(store, new_own_node, launch):
    store.add("other", {"data": noise(2, 8 * MIB)})
    debian_mb = store.record("debian")["layers"][0]["size_bytes"] // MIB
    node = new_own_node(fetch="eager", cache_size_mb=debian_mb + 14).start()
    async with node.client() as client:
        async with await launch(client, "data") as sandbox:
            assert await code_of(launch(client, "other")) == "DiskFull"
            os.truncate(store.blob("data"), 0)
            assert await checksum(sandbox) == md5(DATA)
        await launch(client, "other")
    assert set(mounts(node)) == {store.digest("debian"), store.digest("other")}
    assert not cached(node, store.digest("data")).exists()


async def test_a_full_cache_disk_is_a_typed_fault(store, new_own_node, launch):
    node = new_own_node()
    (cache := node.root / "cache").mkdir(parents=True)
    run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", cache])
    try:
        (cache / "ballast").write_bytes(bytes(32 * MIB))
        async with node.start().client() as client:
            assert await code_of(launch(client, "data")) == "DiskFull"
            os.truncate(cache / "ballast", 24 * MIB)
            assert await checksum(await launch(client, "data")) == md5(DATA)
    finally:
        run(["umount", "--lazy", cache])


async def test_the_cache_survives_a_restart_and_torn_chunks_do_not(store, new_own_node, launch):
    node, script = new_own_node().start(), "head -c 2M /data | md5sum"
    expected = await run_once(node, launch, "data", script)
    assert fetched(node)["chunks"] > 8
    assert await run_once(node.start(), launch, "data", script) == expected
    warm = fetched(node)["chunks"]

    flip_byte(cached(node, store.digest("data")), MIB)
    assert await run_once(node.start(), launch, "data", script) == expected
    assert (warm, fetched(node)["chunks"]) == (0, 1)


@pytest.mark.lab
@pytest.mark.parametrize("fetch", ["lazy", "eager"])
async def test_a_cache_disk_that_fails_under_a_whole_layer_is_a_fault(
    store, new_own_node, launch, fetch
):
    node, digest = new_own_node(fetch=fetch).start(), store.digest("data")
    await run_once(node, launch, "data", "md5sum /data")
    await eventually(lambda: cached(node, digest).stat().st_mode & 0o200 == 0, "it is sealed")
    node.stop()
    async with node.start().client() as client:
        sandbox = await launch(client, "data")
        os.truncate(cached(node, digest), 4 * MIB)
        with pytest.raises(Unavailable, match="disk of the node's cache") as raised:
            await sandbox.run_shell("md5sum /data || true")
        assert raised.value.blame == "platform"


async def test_a_second_node_prefetches_what_the_first_read(store, new_own_node, launch):
    first, second, digest = new_own_node().start(), new_own_node().start(), store.digest("data")
    await run_once(first, launch, "data", "dd if=/data bs=256k skip=10 count=3 | wc -c")
    first.stop()
    chunks = set(json.loads((store.path / "profiles" / digest).read_text())["chunks"])
    assert {10, 11, 12} <= chunks < set(range(10, 20))

    await run_once(second, launch, "data", "true")
    plain = cached(first, digest).read_bytes()[10 * CHUNK : 13 * CHUNK]
    await eventually(lambda: plain in cached(second, digest).read_bytes(), "they have come")
    assert fetched(second)["prefetched_chunks"] >= len(chunks)


@pytest.mark.parametrize(
    "profile", ["", '{"version":9}', '{"version":1,"chunks":[3,3,18446744073709551615]}']
)
async def test_a_bad_profile_does_no_harm(store, new_own_node, launch, profile):
    (store.path / "profiles").mkdir()
    (store.path / "profiles" / store.digest("data")).write_text(profile)
    node = new_own_node().start()
    assert await run_once(node, launch, "data", "md5sum </data") == f"{md5(DATA)}  -"


async def test_a_cache_of_another_version_is_discarded(store, new_own_node):
    node = new_own_node()
    shutil.copytree(store.path / "images", node.root / "cache/v2")
    assert os.listdir(node.start().root / "cache") == ["v1"]


@pytest.mark.parametrize("setting", [{"cache_size_mb": 1}, {"fetch": "soon"}])
def test_bad_settings_are_refused(new_own_node, setting):
    assert next(iter(setting)) in new_own_node(**setting).refusal()
