"""The disk that sandboxes share: when they want more than it has, and when the host's fills up."""

import asyncio
import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from harness import processes
from harness.census import MIB
from harness.inside import sh
from harness.node import run
from harness.space import fill, small_disk
from harness.timing import PATIENCE_S, eventually

from libdsec import DiskFull, DSecError, SandboxLost, Unavailable

# Drops a file from the page cache, so that it is read from the disk.
FORGET = "dd if=/file iflag=nocache count=0 status=none"


async def keep_working(sandbox, neighbours):
    while not neighbours.done():
        await sh(sandbox, "head -c 2M /dev/urandom >/a; cp /a /b; cmp /a /b; rm /a /b")
    return await neighbours


def is_in_journal(node, text):
    return any(text in file.read_bytes() for file in node.root.glob("journal/*.log"))


async def can_create(client, launch):
    # A node that starts over is unavailable for a moment.
    with suppress(DiskFull, Unavailable):
        return await launch(client)


# In large writes they cross so small a disk's floor in 25 ms, which needs a host that is idle.
@pytest.mark.parametrize("write_size", ["1k", pytest.param("128k", marks=pytest.mark.slow)])
@pytest.mark.lab
async def test_writers_meet_their_own_limit_or_raise_and_a_bystander_notices_nothing(
    new_node, launch, write_size
):
    async def flood(sandbox):
        try:
            script = f"dd if=/dev/zero of=/big bs={write_size}"
            result = await sandbox.run_shell(script, timeout=4 * PATIENCE_S)
        except DiskFull as error:
            assert error.blame == "platform" and "its share" in str(error)
            with pytest.raises(SandboxLost):
                await sandbox.run(["true"])
            return "raised"
        assert b"Disk quota exceeded" in result.stderr
        return "limited"

    async with new_node().start().client() as client:
        bystander, idle, *writers = [await launch(client) for _ in range(6)]
        await idle.write_file("/kept", "kept")
        outcomes = await keep_working(bystander, asyncio.gather(*map(flood, writers)))
        assert "raised" in outcomes
        for writer, outcome in zip(writers, outcomes, strict=True):
            if outcome == "limited":
                await sh(writer, "rm /big")
        assert await idle.read_file("/kept") == b"kept"
        await eventually(lambda: can_create(client, launch), "the node has room again")


async def test_a_loop_over_fallocate_and_rm_harms_nobody(new_node, launch):
    loop = "for n in $(seq 60); do fallocate -l 400M /big || :; rm /big; done 2>&1"
    async with new_node().start().client() as client:
        bystander, looper = await launch(client), await launch(client)
        errors = await keep_working(bystander, asyncio.create_task(sh(looper, loop)))
        assert "No space" not in errors


@pytest.mark.parametrize(
    "script",
    [
        "head -c 250M /dev/zero >/large; failed=$?; rm /large; exit $failed",
        "head -c 250M /dev/zero 2>&1 >/large | tail -1",
    ],
)
async def test_a_limit_that_the_node_cannot_back_is_never_a_result(new_node, launch, script):
    async with new_node(scratch_size_mb=256).start().client() as client:
        sandbox = await launch(client, disk_limit_mb=256)
        # Nor may a later reader take it for one.
        for _ in range(2):
            with pytest.raises(DSecError) as raised:
                await sandbox.run_shell(script, key="test")
            assert raised.value.blame == "platform"
        [step] = await sandbox.trajectory()
        assert (step.result, type(step.error)) == (None, DiskFull)
        later = await eventually(lambda: can_create(client, launch), "the node has room again")
        assert await sh(later, "echo room >/file; cat /file") == "room"


@pytest.mark.lab
async def test_one_allocation_meets_its_own_limit_or_raises(new_node, launch):
    async with new_node(scratch_size_mb=1024).start().client() as client:
        holder, sandbox = [await launch(client, disk_limit_mb=900) for _ in range(2)]
        await sh(holder, "fallocate -l 300M /held; fallocate -l 300M /held")
        assert await sh(holder, "du -m /held | cut -f1; stat -c %s /held") == f"300\n{300 * MIB}"
        for path, error in ("/big", b"Disk quota exceeded"), ("/dev/shm/big", b"No space left"):
            assert error in (await sandbox.run(["fallocate", "-l", "50G", path])).stderr
        with pytest.raises(SandboxLost, match="no room for a file of 800 MiB") as raised:
            await sandbox.run_shell("fallocate -l 800M /big || true")
        assert raised.value.blame == "platform"
        await sh(holder, "head -c 20M /dev/zero >/more")


@pytest.mark.parametrize("dead", ["engine", "supervisor"])
async def test_the_disk_does_not_fill_up_while_there_is_no_engine(new_node, launch, dead):
    wait = "touch /waiting; until [ -e /go ]; do sleep 0.02; done"
    node = new_node(scratch_size_mb=1024).start()
    async with node.client() as client:
        writer, bystander = [await launch(client, disk_limit_mb=1024) for _ in range(2)]
        # With no engine, a program that the node has yet to fetch would wait for it.
        await sh(writer, "cat /bin/{dd,cp,rm,sleep} >/dev/null; cp /bin/bash /b; rm /b")
        scripts = (
            # In large writes, it would cross so small a disk's floor in 13 ms.
            "dd if=/dev/zero of=/big bs=512; rm /big",
            # Space that it frees counts as its own until the next commit, so it goes slowly.
            "until [ -e /end ]; do cp /bin/bash /b || exit; sleep 0.05; done",
        )
        flood, work = (
            asyncio.create_task(sandbox.run_shell(f"{wait}; {script}", key="step"))
            for sandbox, script in zip((writer, bystander), scripts, strict=True)
        )
        for sandbox in writer, bystander:
            await sh(sandbox, "until [ -e /waiting ]; do sleep 0.02; done")
        # A command that the next engine cannot know of would count as a later call.
        await eventually(lambda: is_in_journal(node, b"of=/big"), "the command is recorded")
        agents = node.agents()
        processes.suspend(node.supervisor)
        try:
            os.kill(node.engine, signal.SIGKILL)
            if dead == "supervisor":
                node.kill_supervisor()
            for agent in agents:
                os.link(f"/proc/{agent}/root/waiting", f"/proc/{agent}/root/go")
            await eventually(lambda: "are frozen" in node.log(), "the disk has run low")
        finally:
            node.process.send_signal(signal.SIGCONT)
        if dead == "supervisor":
            node.start()
        with pytest.raises(DiskFull, match="its share"):
            await flood
        await sh(bystander, "touch /end")
        assert (await work).exit_code == 0


@pytest.mark.parametrize("reserve", [False, True])
async def test_a_file_is_whole_although_the_host_fills_up_before_it_is_written_out(
    new_node, launch, reserve
):
    node = new_node(scratch_size_mb=256 if reserve else 4096, reserve_scratch=reserve)
    with small_disk(node.root, "1500m") as disk:
        async with node.start().client() as client:
            sandbox = await launch(client, disk_limit_mb=200)
            await sh(sandbox, f"touch /file; {FORGET}; md5sum /file >/sum; md5sum -c /sum")
            await sh(sandbox, "head -c 100M /dev/urandom >/file; md5sum /file >/sum")
            fill(disk)
            run(["sync", "--file-system", node.scratch])
            with pytest.raises(DiskFull):
                await launch(client)
            assert await sh(sandbox, f"{FORGET}; md5sum -c /sum") == "/file: OK"
            (disk / "filler").unlink()
            await eventually(lambda: can_create(client, launch), "creates work again")
            assert await sh(sandbox, f"{FORGET}; md5sum -c /sum") == "/file: OK"
        assert node.stop() == 0


@pytest.mark.lab
async def test_a_write_that_is_lost_all_the_same_is_never_a_result(new_node, launch):
    """As on a host file system that does not keep its promise of blocks."""
    node = new_node(scratch_size_mb=4096)
    with small_disk(node.root, "1500m") as disk:
        async with node.start().client() as client:
            sandbox = await launch(client)
            await sh(sandbox, "head -c 100M /dev/urandom >/file; md5sum /file >/sum")
            image = node.root / "scratch.img"
            with (disk / "filler").open("wb") as filler:
                # In steps, since the node may be taking space too.
                with suppress(OSError):
                    for size in range(0, 1500 * MIB, MIB):
                        os.posix_fallocate(filler.fileno(), size, MIB)
                filler.truncate(size - 8 * MIB)
                # The blocks after the metadata move to the end, so the image seems as large.
                before = image.stat().st_blocks
                run(["fallocate", "--punch-hole", "--offset=290M", "--length=200M", image])
                moved = (before - image.stat().st_blocks) * 512
                run(["fallocate", "--keep-size", "--offset=3G", f"--length={moved}", image])
            run(["sync", node.scratch / sandbox.id / "upper/file"], expect=None)
            with pytest.raises(DSecError) as raised:
                await sandbox.run_shell(f"{FORGET}; md5sum -c /sum")
            assert raised.value.blame == "platform"
            await eventually(lambda: "starting over" in node.log(), "the node has noticed")
            later = await eventually(lambda: can_create(client, launch), "it has a new disk")
            assert await sh(later, "echo room >/file; cat /file") == "room"
        assert node.stop() == 0


@pytest.mark.lab
@pytest.mark.slow
async def test_a_quota_group_that_the_kernel_leaves_is_removed(new_node, launch):
    """Linux 6.8 leaves every sandbox's. A later one does if a snapshot outlives the sandbox."""
    node = new_node().start()
    enter = ["nsenter", "--mount", f"--target={node.supervisor}", f"--wdns={node.root}/run/scratch"]

    def subvolume(*arguments):
        return run([*enter, "btrfs", "subvolume", *arguments]).stdout

    def until_the_deleted_are_freed():
        run([*enter, "btrfs", "filesystem", "sync", "."])
        subvolume("sync", ".")

    uuid = run([*enter, "btrfs", "filesystem", "show", "."]).stdout.split("uuid: ")[1].split()[0]

    def groups():
        return set(Path("/sys/fs/btrfs", uuid, "qgroups").glob("0_*"))

    async with node.client() as client:
        await launch(client)
        before = groups()
        async with await launch(client) as sandbox:
            await sh(sandbox, "head -c 1M /dev/urandom >/file")
            [its_own] = groups() - before
            subvolume("snapshot", sandbox.id, ".copy")
        until_the_deleted_are_freed()
        assert its_own in groups()
        subvolume("delete", ".copy")
        until_the_deleted_are_freed()
        await eventually(lambda: groups() == before, "only the living have one")
