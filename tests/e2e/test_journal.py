"""Trajectories, their retention, and a journal that is damaged or has no room."""

import asyncio
import os
import re
import signal
import time
from contextlib import suppress

import pytest
from harness import processes
from harness.inside import sh
from harness.space import fill, small_disk
from harness.stores import flip_byte
from harness.timing import FOREVER, PATIENCE_S, eventually, wait_until

from libdsec import (
    DiskFull,
    DSecContainerRunArgs,
    ResultExpired,
    SandboxLost,
    SandboxNotFound,
    Unavailable,
)

COUNT = "echo x >> /count; wc -l < /count"


def journals(node):
    return sorted((node.root / "journal").glob("*.log"))


def size_of(paths):
    def size(path):
        with suppress(FileNotFoundError):
            return path.stat().st_size if path.is_file() else 0
        return 0

    return sum(map(size, paths))


def restart(node, while_dead=lambda: None):
    """Kills the engine, and holds up the start of another until `while_dead` is done."""
    engine = node.engine
    processes.suspend(node.supervisor)
    try:
        os.kill(engine, signal.SIGKILL)
        wait_until(lambda: not os.listdir(f"/proc/{engine}/fd"), "the engine is dead")
        while_dead()
    finally:
        os.kill(node.supervisor, signal.SIGCONT)
    wait_until(node.answers, "there is a new engine")


async def test_a_trajectory_has_every_command_and_result_in_order(sandbox):
    long_script = "echo long #" + "x" * 200_000
    before = time.time()
    results = [
        await sandbox.run_shell("printf 'a\\377'; echo b >&2; exit 3", key="first", timeout=60),
        await sandbox.run(["seq", "300000"], cwd="/tmp", env={"A": "1"}, user="nobody"),
        await sandbox.run_shell(long_script),
        await sandbox.run(["sleep", FOREVER], timeout=0.1),
        await (await sandbox.session()).run_shell("echo in a shell"),
        await (await sandbox.start("echo streamed")).wait(),
    ]
    running = asyncio.create_task(sandbox.run(["sleep", FOREVER]))
    await eventually(lambda: has_steps(sandbox, 7), "the last command has begun")
    steps = await sandbox.trajectory()
    assert [step.result for step in steps] == [*results, None]
    assert [step.number for step in steps] == [1, 2, 3, 4, 5, 6, 7]
    assert [step.key for step in steps] == ["first"] + [None] * 6
    assert (steps[0].timeout, steps[2].script, steps[4].session) == (60, long_script, 1)
    assert (steps[1].argv, steps[1].cwd, steps[1].env) == (("seq", "300000"), "/tmp", {"A": "1"})
    assert before <= steps[0].started_at <= steps[-1].started_at <= time.time()

    await sandbox.stop()
    with pytest.raises(SandboxNotFound):
        await running
    *finished, last = await sandbox.trajectory()
    assert finished == steps[:-1]
    assert isinstance(last.error, SandboxNotFound)


async def has_steps(sandbox, count):
    return len(await sandbox.trajectory()) == count


async def test_a_streamed_command_is_recorded_up_to_its_cap(sandbox):
    process = await sandbox.start("seq 100000", max_output_bytes=4)
    assert sum([len(piece.data) async for piece in process]) == 588_895
    [step] = await sandbox.trajectory()
    assert (step.result.stdout, step.result.truncated) == (b"1\n2\n", True)


async def test_an_unknown_sandbox_has_no_trajectory(client):
    with pytest.raises(SandboxNotFound):
        await client.trajectory("0" * 32)


async def is_forgotten(sandbox):
    with suppress(SandboxNotFound):
        return await sandbox.trajectory() is None
    return True


async def test_retention_has_a_time(new_node, launch):
    node = new_node(**{"journal.retention": 0.5}).start()
    async with node.client() as client:
        ended, live = await launch(client), await launch(client)
        for sandbox in ended, live:
            await sandbox.run(["seq", "10000"])
        await ended.stop()
        await eventually(lambda: is_forgotten(ended), "the ended sandbox is forgotten")
        await eventually(
            lambda: os.listdir(node.root / "journal/steps") == [live.id], "its files go"
        )
        assert len(await live.trajectory()) == 1


async def test_old_output_goes_and_its_key_still_never_runs_again(new_node, launch):
    node = new_node(shards=1, **{"journal.output_size_mb": 4}).start()
    script = f"{COUNT}; head -c 1000000 /dev/zero"
    async with node.client() as client:
        quiet, loud = await launch(client), await launch(client)
        kept = await quiet.run_shell(script, key="0")
        for key in range(12):
            await loud.run_shell(script, key=str(key))
        files = (node.root / "journal/steps").rglob
        await eventually(lambda: size_of(files("*")) <= 4 << 20, "the files fit their budget")

        with pytest.raises(ResultExpired):
            await loud.run_shell(script, key="0")
        assert await quiet.run_shell(script, key="0") == kept
        steps = await loud.trajectory()
        assert (len(steps), steps[0].incomplete, steps[-1].incomplete) == (12, True, False)
        assert await sh(loud, COUNT) == "13"


async def test_the_journal_is_rewritten_under_load_and_loses_nothing(new_node, launch):
    node = new_node(shards=1, **{"journal.size_mb": 1}).start()
    async with node.client() as client:
        sandbox = await launch(client)
        shell, results = await sandbox.session(), {}
        [journal] = journals(node)
        first_file = journal.stat().st_ino
        while journal.stat().st_ino == first_file:
            await asyncio.gather(
                *(shell.run_shell("printf %900s #" + "x" * 900) for _ in range(20))
            )
            key = str(len(results))
            results[key] = await sandbox.run_shell(COUNT, key=key)
        assert size_of(journals(node)) < 3 << 20
        restart(node)
        for key, result in results.items():
            assert await sandbox.run_shell(COUNT, key=key) == result


def tear(path):
    """What a write leaves that is cut off: here, the start of the first record again."""
    with path.open("r+b") as file:
        start = file.read()[44:90]
        file.write(start)


@pytest.mark.lab
async def test_a_torn_tail_is_survived(new_node, launch):
    node = new_node(shards=1).start()
    async with node.client() as client:
        sandbox = await launch(client)
        for round in range(1, 3):
            first = await sandbox.run_shell(COUNT, key=str(round))
            restart(node, lambda: tear(*journals(node)))
            assert await sandbox.run_shell(COUNT, key=str(round)) == first
        assert [step.result.text for step in await sandbox.trajectory()] == ["1\n", "2\n"]
        assert "torn or damaged" in node.log()


def damage(path, text):
    for found in re.finditer(text, path.read_bytes()):
        flip_byte(path, found.start())


@pytest.mark.parametrize("copy", [".log", ".mirror"])
async def test_damage_to_one_copy_of_the_journal_frees_no_key(new_node, copy):
    node, args = new_node(shards=1).start(), DSecContainerRunArgs("debian")
    path = journals(node)[0].with_suffix(copy)
    async with node.client() as client:
        sandbox = await client.run_container(args, key="the-episode")
        first = await sandbox.run_shell(COUNT, key="the-step")
        await sandbox.pause()
        for harm in (
            lambda: [damage(path, text) for text in (b"the-episode", b"the-step")],
            lambda: flip_byte(path, 20),
            lambda: os.truncate(path, 100),
            path.unlink,
        ):
            restart(node, harm)
            assert (await client.run_container(args, key="the-episode")).id == sandbox.id
            assert await sandbox.run_shell(COUNT, key="the-step") == first


async def test_a_key_that_both_copies_have_lost_is_refused(new_node, launch):
    node, args = new_node(shards=1).start(), DSecContainerRunArgs("debian")
    paths = [journals(node)[0].with_suffix(copy) for copy in (".log", ".mirror")]
    async with node.client() as client:
        await (await client.run_container(args, key="the-episode")).stop()
        other = await client.run_container(args, key="another")
        restart(node, lambda: [damage(path, b"the-episode") for path in paths])
        unkeyed = await launch(client)
        for _ in range(2):
            with pytest.raises(Unavailable, match="journal/damaged") as raised:
                await client.run_container(args, key="the-episode")
            assert raised.value.blame == "platform"
            with pytest.raises(SandboxLost, match="lost records"):
                await other.run(["true"])
            assert await sh(unkeyed, "echo alive") == "alive"
            restart(node)
        restart(node, (node.root / "journal/damaged").unlink)
        await client.run_container(args, key="the-episode")


async def test_a_journal_with_no_room_is_survived_even_across_a_crash(new_node, launch):
    node = new_node(shards=1)
    with small_disk(node.root / "journal", "4m") as disk:
        async with node.start().client() as client:
            sandbox, spare = await launch(client), await launch(client)
            fill(disk)
            # Enough to fill the room that the file's last page still has.
            script = f"{COUNT}; seq 2000"
            results = [await sandbox.run_shell(script, key=str(key)) for key in range(40)]
            await eventually(lambda: "cannot write the journal" in node.log(), "a write has failed")
            with pytest.raises(DiskFull):
                await launch(client)
            with pytest.raises(DiskFull):
                await sandbox.run(["seq", "1000000"])
            await spare.stop()

            restart(node)
            assert [await sandbox.run_shell(script, key=str(key)) for key in range(40)] == results
            (disk / "filler").unlink()
            await eventually(lambda: creates_work(client, launch), "creates work again")
            restart(node)
            assert [step.result for step in await sandbox.trajectory()][:40] == results
            assert await sh(sandbox, COUNT) == "41"
        node.stop()


async def creates_work(client, launch):
    with suppress(DiskFull):
        await (await launch(client)).stop()
        return True


@pytest.mark.parametrize(
    ("shards", "config", "count"),
    [(32, {"journal.size_mb": 32}, 1000), pytest.param(64, {}, 8000, marks=pytest.mark.slow)],
)
async def test_one_shard_may_use_the_whole_nodes_budget(new_node, launch, shards, config, count):
    """An equal part of it holds at most half of these commands."""
    node = new_node(shards=shards, **config).start()
    async with node.client() as client:
        sandbox = await keyed_create(client)
        for first in range(0, count, 20):
            keys = map(str, range(first, first + 20))
            await asyncio.gather(
                *(sandbox.run(["printf", "%900s", "x" * 900], key=k) for k in keys)
            )
        await sandbox.stop()
        # The budget is looked at every second.
        await asyncio.sleep(2.5)
        assert len(await sandbox.trajectory()) == count
        assert (await keyed_create(client)).id == sandbox.id


async def test_a_key_outlasts_a_trajectory_that_had_to_go(new_node, launch):
    async def has_expired():
        with suppress(ResultExpired):
            return await sandbox.trajectory() is None
        return True

    async with new_node(shards=1, **{"journal.size_mb": 1}).start().client() as client:
        sandbox = await keyed_create(client)
        await sandbox.run(["true"])
        await sandbox.stop()
        shell = await (await launch(client)).session()
        while not await has_expired():
            await asyncio.gather(
                *(shell.run_shell("printf %900s #" + "x" * 900) for _ in range(20))
            )
        assert (await keyed_create(client)).id == sandbox.id


def keyed_create(client):
    return client.run_container(DSecContainerRunArgs("debian"), PATIENCE_S, key="episode")
