"""Checkpoints under kills, damage and wear, on nodes of their own."""

import asyncio
import json
import os
import random
import re
from pathlib import Path

import pytest
from blake3 import blake3
from harness import processes
from harness.census import assert_returns_to, scratch_use_mb, settled_census
from harness.checkpoints import count, start_counter, state_folder
from harness.inside import sh, succeeds
from harness.node import binary, run
from harness.stores import flip_byte
from harness.timing import eventually

from libdsec import BadCheckpoint, CheckpointNotFound, DSecError, Unsupported


def record_of(store, point):
    return store.path / "images/default@checkpoints" / f"{point.id}.json"


@pytest.mark.parametrize("cycles", [20, pytest.param(200, marks=pytest.mark.slow)])
async def test_cycles_leave_nothing_behind(new_node, launch, cycles):
    async def cycle():
        await sh(sandbox, "head -c 1M /dev/urandom >/file")
        point = await sandbox.checkpoint()
        before = await count(sandbox)
        await sandbox.rollback(point)
        assert await count(sandbox) == before
        await client.remove_checkpoint(point)

    def memory_kb():
        return [
            int(processes.status(pid)["RssAnon"].split()[0])
            for pid in (node.engine, *node.agents())
        ]

    node = new_node().start()
    async with node.client() as client:
        sandbox = await launch(client, disk_limit_mb=16)
        await start_counter(sandbox)
        for _ in range(5):
            await cycle()
        before, before_mb, before_kb = await settled_census(node), scratch_use_mb(node), memory_kb()
        mounts = await sh(sandbox, "wc -l </proc/mounts")
        for _ in range(cycles):
            await cycle()
        await assert_returns_to(before, node)
        await eventually(lambda: scratch_use_mb(node) < before_mb + 12, "the disk is freed")
        # The engine keeps each cycle's records, for the trajectory.
        engine_kb, agent_kb = (
            after - earlier for after, earlier in zip(memory_kb(), before_kb, strict=True)
        )
        assert engine_kb < 4096 and agent_kb < 256
        assert await sh(sandbox, "wc -l </proc/mounts") == mounts
        assert not await succeeds(sandbox, "head -c 32M /dev/urandom >/large")


@pytest.mark.parametrize("kills", [6, pytest.param(60, marks=pytest.mark.slow)])
async def test_a_killed_engine_leaves_the_old_state_or_the_new(new_node, launch, kills):
    """A file and a process count in step, so a mix of two states would show."""

    async def advance():
        number = await count(sandbox)
        assert int(await sh(sandbox, f"cat /number; echo {number} >/number")) == number - 1
        return number

    async def through_a_kill(call):
        task = asyncio.create_task(call)
        await asyncio.sleep(choose.uniform(0, took))
        await asyncio.to_thread(node.kill_engine)
        outcome = await task
        # The call may have ended first, and a request to a service is not repeated.
        await sandbox.info()
        return outcome

    node, choose, clock = new_node().start(), random.Random(1), asyncio.get_running_loop().time
    async with node.client() as client:
        sandbox = await launch(client)
        await sh(sandbox, "echo 0 >/number")
        await start_counter(sandbox)
        start = clock()
        await sandbox.rollback(await sandbox.checkpoint())
        took, before = (clock() - start) / 2, await settled_census(node)
        for _ in range(kills // 2):
            point = await through_a_kill(sandbox.checkpoint())
            saved = await advance()
            await advance()
            await through_a_kill(sandbox.rollback(point))
            assert await advance() == saved
            await client.remove_checkpoint(point)
        kinds = [mark.kind for mark in await sandbox.marks()]
        assert kinds == ["checkpoint", "rollback"] * (1 + kills // 2)
        await assert_returns_to(before, node)
        assert len(os.listdir(node.scratch / ".checkpoints")) == 1


async def test_a_damaged_checkpoint_is_refused_and_harms_nothing(node, client, sandbox):
    await start_counter(sandbox)
    point = await sandbox.checkpoint()
    pages = max(state_folder(node, point).glob("pages-*"), key=lambda path: path.stat().st_size)
    flip_byte(pages, 5000)
    for call in sandbox.rollback, client.restore:
        with pytest.raises(BadCheckpoint, match=f"{point.id}.*damaged: {pages.name}"):
            await call(point)
    assert await count(sandbox) == 1


async def test_a_stored_checkpoint_that_does_not_fit_is_refused(own_store, new_own_node, launch):
    async with new_own_node().start().client() as client, await launch(client) as sandbox:
        await start_counter(sandbox)
        point = await sandbox.checkpoint(durable=True)
    path = record_of(own_store, point)
    record = json.loads(path.read_text())
    [part], manifest = (
        record["checkpoint"]["parts"],
        bytes.fromhex(record["checkpoint"]["manifest"]),
    )

    # The words of CPUID follow their count, and the second is the same on every x86-64.
    other = re.sub(rb"(\n\0\0\0)(?s:....)(?=\x11\x81\x88\x07)", rb"\1" + b"\xff" * 4, manifest)
    edited = record | {"checkpoint": record["checkpoint"] | {"manifest": other.hex()}}
    digests = "".join(layer["digest"] for layer in part["files"] + part["state"]).encode()
    async with new_own_node().start().client() as client:
        for changed, cause in [
            (edited, "damaged.*checksum"),
            (
                edited | {"checksum": blake3(digests + other).hexdigest()},
                "another kind of processor",
            ),
        ]:
            path.write_text(json.dumps(changed))
            with pytest.raises(BadCheckpoint, match=f"{point.id}.*{cause}"):
                await client.restore(point)
        path.write_text(json.dumps(record))
        state = own_store.path / "layers" / part["state"][0]["digest"]
        flip_byte(state, state.stat().st_size // 2)
        with pytest.raises(BadCheckpoint, match=f"{point.id}.*damaged"):
            await client.restore(point)
        assert await client.list() == []


async def test_durable_ones_store_what_changed_and_load_lazily(own_store, new_own_node, launch):
    def layers():
        return set(os.listdir(own_store.path / "layers"))

    before, listing = (
        layers(),
        "cd /work; find . -printf '%p %y %m\\n' | sort; md5sum *.*; ls /etc/issue*",
    )
    async with new_own_node().start().client() as client, await launch(client) as sandbox:
        await sh(
            sandbox,
            "mkdir -p /work/old/deep; cd /work; head -c 32M /dev/urandom >large.bin; date >a.txt",
        )
        first = await sandbox.checkpoint(durable=True)
        await sh(sandbox, "cd /work; echo more >>a.txt; mv old new; chmod 700 new; rm /etc/issue")
        second, expected = await sandbox.checkpoint(durable=True), await sh(sandbox, listing)
        brief = await sandbox.checkpoint(durable=True, ttl=0.5)
    assert first.stored_bytes > 32 << 20 and second.stored_bytes < 64 << 10

    node = new_own_node().start()
    async with node.client() as client:
        await client.remove_checkpoint(first)
        async with await client.restore(second.id) as restored:
            await sh(restored, "cat /work/a.txt")
            assert scratch_use_mb(node) < 24
            assert await sh(restored, listing) == expected

        async def has_expired():
            return await client.checkpoints() == [second]

        await eventually(has_expired, "the brief one has expired")
        with pytest.raises(CheckpointNotFound):
            await client.restore(brief)
        await client.remove_checkpoint(second)
    await eventually(
        lambda: node.cli("image", "gc") and layers() == before, "the store is as it was"
    )


async def test_hard_links_stay_joined_through_the_store(client, create):
    sandbox = await create()
    await sh(sandbox, "mkdir /d; echo 1 >/one; ln /one /d/two; ln /one /d/three; touch -d @7 /d")
    first = await sandbox.checkpoint(durable=True)
    await sh(sandbox, "mv /d /e")
    second = await sandbox.checkpoint(durable=True)
    await sandbox.stop()
    for point, folder in (first, "/d"), (second, "/e"):
        async with await client.restore(point) as restored:
            look = f"echo 2 >>/one; cd {folder}; cat two; stat -c %h three; stat -c %Y .; ls -A"
            assert (await sh(restored, look)).split() == ["1", "2", "3", "7", "three", "two"]
        await client.remove_checkpoint(point)


async def test_a_kill_during_the_first_look_at_the_kernel_spoils_no_later_restore(
    new_node, launch, tmp_path
):
    real, criu = os.environ.get("DSEC_CRIU", Path(binary()).with_name("criu")), tmp_path / "criu"
    criu.write_text(f'#!/bin/sh\n"{real}" "$@"\n[ "$1" != check ] || kill -9 $PPID\n')
    criu.chmod(0o755)
    async with new_node(env={"DSEC_CRIU": str(criu)}).start().client() as client:
        sandbox = await launch(client)
        await start_counter(sandbox)
        with pytest.raises(DSecError):
            await sandbox.checkpoint()
        criu.unlink()
        criu.symlink_to(real)
        sandbox = await launch(client)
        await start_counter(sandbox)
        await sandbox.rollback(await sandbox.checkpoint())
        assert await count(sandbox) == 1


async def test_a_node_without_criu_says_so_and_saves_files(new_node, launch):
    node = new_node(env={"DSEC_CRIU": "/absent"}).start()
    async with node.client() as client:
        sandbox = await launch(client)
        await sandbox.rollback(await sandbox.checkpoint())
        await start_counter(sandbox)
        for call in sandbox.checkpoint, lambda: sandbox.fork(1, processes=True):
            with pytest.raises(Unsupported, match=r"no CRIU.*make criu"):
                await call()
        assert await count(sandbox) == 1
    for variables, status in ({}, "ok"), ({"DSEC_CRIU": "/absent"}, "low"):
        checks = json.loads(run([binary(), "doctor", "--json"], env=variables, expect=None).stdout)
        assert [check["status"] for check in checks if check["check"] == "CRIU"] == [status]
