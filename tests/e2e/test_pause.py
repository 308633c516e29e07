"""A paused sandbox stands still, gives up its memory, and carries on as if nothing had happened."""

import asyncio
import os
import random
import signal
import time
import uuid

import pytest
from harness import swap
from harness.census import assert_returns_to, settled_census
from harness.inside import python, sh, until_sleepers
from harness.swap import MIB, cgroup_file, is_frozen, is_microvm, resident_mb
from harness.timing import FOREVER, PATIENCE_S, eventually, scaled

from libdsec import DSecError, InvalidArgument, SandboxNotFound

TICKER = "while :; do echo >>/tmp/ticks; sleep 0.01; done >/dev/null 2>&1 &"
UNTIL_IT_TICKS = (
    "n=$(wc -l </tmp/ticks); until [ $(wc -l </tmp/ticks) -gt $n ]; do sleep 0.01; done"
)


async def state(sandbox):
    return (await sandbox.info()).state


async def start_ticker(sandbox):
    await sh(sandbox, f"touch /tmp/ticks; {TICKER}")


def cpu_used(node, sandbox):
    return (cgroup_file(node, sandbox, "cgroup.freeze").parent / "cpu.stat").read_text()


async def assert_stands_still(node, sandbox):
    events = cgroup_file(node, sandbox, "cgroup.events")
    still = "populated 0" if is_microvm(node, sandbox) else "frozen 1"
    await eventually(lambda: still in events.read_text(), "every process has stopped")
    await asyncio.sleep(scaled(0.05))
    before = cpu_used(node, sandbox)
    await asyncio.sleep(scaled(0.2))
    assert (cpu_used(node, sandbox), await state(sandbox)) == (before, "paused")


async def gated_command(sandbox, **options):
    """A call that ends once its `sleep` is killed."""
    script = f"sleep {FOREVER}; echo finished"
    call = asyncio.create_task(sandbox.run_shell(script, **options))
    await until_sleepers(sandbox, 1)
    return call


async def kill_engine(node):
    os.kill(node.engine, signal.SIGKILL)
    await asyncio.sleep(0.05)
    await eventually(lambda: asyncio.to_thread(node.answers), "a new engine serves")


@pytest.fixture
def swapping_node(new_node):
    with swap.swapping(new_node(**{"memory.swap_size_mb": 512})) as node:
        yield node.start()


@pytest.mark.lab
async def test_five_rounds_lose_no_line_and_a_background_loop_goes_on(node, sandbox):
    await start_ticker(sandbox)
    for number in range(5):
        await sh(sandbox, f"echo {number} >>/tmp/lines")
        assert (await sandbox.pause()).count == 1
        await assert_stands_still(node, sandbox)
        await sandbox.resume()
        assert await state(sandbox) == "running" and not is_frozen(node, sandbox)
        await sh(sandbox, UNTIL_IT_TICKS)
    assert (await sh(sandbox, "cat /tmp/lines")).split() == list("01234")


async def test_both_calls_can_be_repeated(sandbox):
    await sandbox.resume()
    assert [(await sandbox.pause()).count for _ in range(2)] == [1, 1]
    await asyncio.gather(sandbox.resume(), sandbox.resume())
    assert await state(sandbox) == "running"


async def test_whatever_needs_the_workload_resumes_it(node, sandbox):
    session, process = await sandbox.session(), await sandbox.start(["sleep", FOREVER])
    for request in [
        lambda: sandbox.run(["true"]),
        lambda: sandbox.write_file("/tmp/file", b"text"),
        lambda: sandbox.read_file("/tmp/file"),
        lambda: session.run_shell("true"),
        sandbox.session,
        process.kill,
    ]:
        await sandbox.pause()
        await request()
        assert await state(sandbox) == "running" and not is_frozen(node, sandbox)


async def test_looking_does_not_resume_it(node, client, sandbox):
    await start_ticker(sandbox)
    first = await sandbox.run_shell("echo $RANDOM", key="once")
    await sandbox.pause()
    assert sandbox.id in [each.id for each in await client.list()]
    assert len(await sandbox.trajectory()) == 2
    assert (await sandbox.run_shell("echo $RANDOM", key="once")).stdout == first.stdout
    await assert_stands_still(node, sandbox)


async def test_joining_a_command_that_was_paused_resumes_it(sandbox):
    script = f"touch /tmp/begun; sleep {scaled(1)}; echo finished"
    first = asyncio.create_task(sandbox.run_shell(script, key="once"))
    await sh(sandbox, "until [ -e /tmp/begun ]; do sleep 0.01; done")
    await sandbox.pause()
    joined = await asyncio.wait_for(sandbox.run_shell(script, key="once"), PATIENCE_S)
    assert joined.text == (await first).text == "finished\n"


async def test_paused_time_counts_against_no_timeout(create):
    timeout = scaled(2)
    sandbox = await create(ttl_running_stop=timeout)
    call = await gated_command(sandbox, timeout=timeout)
    await sandbox.pause()
    await asyncio.sleep(1.2 * timeout)
    assert not call.done()
    await sh(sandbox, "pkill -x sleep")
    result = await call
    assert (result.status, result.text) == ("exited", "finished\n")
    assert result.duration < timeout

    await sandbox.pause()
    await asyncio.sleep(1.2 * timeout)
    assert await sh(sandbox, "echo alive") == "alive"


async def test_a_timeout_runs_on_after_a_pause(sandbox):
    call = await gated_command(sandbox, timeout=scaled(1.5))
    await sandbox.pause()
    await sandbox.resume()
    assert (await call).status == "timed_out"


async def test_a_pause_has_its_own_time_to_live(create):
    sandbox = await create(ttl_paused_stop=scaled(0.5))
    assert (await sandbox.info()).ttl_paused_stop == scaled(0.5)
    call = await gated_command(sandbox)
    await asyncio.sleep(scaled(0.6))
    started = time.monotonic()
    await sandbox.pause()
    with pytest.raises(SandboxNotFound, match="paused for its ttl_paused_stop"):
        await asyncio.wait_for(call, PATIENCE_S)
    assert time.monotonic() - started >= scaled(0.5)


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), 1e30])
async def test_a_bad_time_to_live_is_refused(create, seconds):
    with pytest.raises(InvalidArgument, match="ttl_paused_stop"):
        await create(ttl_paused_stop=seconds)


@pytest.mark.lab
async def test_a_paused_sandbox_can_be_stopped(node, sandbox):
    call = await gated_command(sandbox)
    await sandbox.pause()
    await sandbox.stop()
    assert not [path for path in node.enclosure.descendants() if path.name == sandbox.id]
    for request in call, sandbox.pause(), sandbox.resume():
        with pytest.raises(SandboxNotFound, match="was stopped"):
            await request


async def test_a_job_is_paused_by_its_labels(node, client, create, backend):
    job, count = {"job": uuid.uuid4().hex}, 20 if backend == "container" else 3
    members = await asyncio.gather(*(create(labels=job) for _ in range(count)))
    bystander = await create(labels={"job": "another"})
    assert (await client.pause(labels=job)).count == count
    assert {await state(each) for each in members} == {"paused"}
    assert is_frozen(node, members[0]) and not is_frozen(node, bystander)

    assert (await client.pause(labels={"job": "nobody's"})).count == 0
    with pytest.raises(InvalidArgument, match="label"):
        await client.pause(labels={})
    assert await asyncio.gather(*(sh(each, "echo back") for each in members)) == ["back"] * count


@pytest.mark.lab
@pytest.mark.containers_only
async def test_cached_files_are_given_up_with_or_without_swap(sandbox):
    # A hole takes memory when it is read, and has nothing to write back.
    await sh(sandbox, "truncate -s 64M /tmp/large; cat /tmp/large >/dev/null")
    had_swap = bool(swap.swaps())
    paused = await sandbox.pause()
    assert paused.reclaimed_bytes > 56 * MIB > paused.resident_bytes
    assert paused.has_swap in (had_swap, bool(swap.swaps()))


@pytest.mark.lab
@pytest.mark.parametrize("sharing", ["MAP_PRIVATE", "MAP_SHARED"])
@pytest.mark.containers_only
async def test_a_working_set_goes_to_swap_and_comes_back(swapping_node, launch, sharing):
    async with swapping_node.client() as client:
        sandbox = await launch(client, memory_limit_mb=320)
        digest = await swap.hold(sandbox, 256, sharing)
        # The second time, the kernel has just seen every page in use.
        for _ in range(2):
            paused = await sandbox.pause()
            assert paused.has_swap and paused.reclaimed_bytes >= 0.9 * 256 * MIB
            assert max(paused.resident_bytes / MIB, resident_mb(swapping_node, sandbox)) <= 25.6
            await sandbox.resume()
            await eventually(lambda: resident_mb(swapping_node, sandbox) > 250, "it is prefetched")
        assert await swap.digest(sandbox) == digest


@pytest.mark.lab
async def test_the_memory_limit_means_the_same_after_a_pause(swapping_node, launch):
    async with swapping_node.client() as client:
        sandbox = await launch(client, memory_limit_mb=128)
        await swap.hold(sandbox, 32)
        await sandbox.pause()
        too_much = await sandbox.run(["python3", "-c", "b'a' * (110 << 20)"], timeout=PATIENCE_S)
        assert too_much.status == "out_of_memory"

        await sandbox.pause()
        await sh(sandbox, "pkill python3; while pgrep python3; do sleep 0.01; done")
        assert await python(sandbox, "print(len(b'a' * (110 << 20)) >> 20)") == "110"


@pytest.mark.slow
async def test_pauses_race_with_everything(new_own_node, launch):
    node, chance = new_own_node().start(), random.Random(1)

    async def repeat(request, times):
        for _ in range(times):
            await asyncio.sleep(chance.random() / 50)
            await request()

    async with node.client() as client, await launch(client) as sandbox:
        await start_ticker(sandbox)

        async def cancelled_pause():
            pause = asyncio.create_task(sandbox.pause())
            await asyncio.sleep(chance.random() / 300)
            pause.cancel()

        work = asyncio.gather(
            repeat(sandbox.pause, 30),
            repeat(cancelled_pause, 30),
            repeat(lambda: sh(sandbox, "echo >>/tmp/count"), 30),
            repeat(lambda: sandbox.pack_diff("packed"), 3),
        )
        # A command that is paused waits for a resume.
        while not work.done():
            await repeat(sandbox.resume, 1)
        await work
        assert await sh(sandbox, f"{UNTIL_IT_TICKS}; wc -l </tmp/count") == "30"

        # Whichever comes last, the sandbox is as it says.
        for _ in range(10):
            await asyncio.gather(sandbox.pack_diff("packed"), repeat(sandbox.pause, 1))
            assert is_frozen(node, sandbox) == (await state(sandbox) == "paused")

        racers = sandbox.pause(), sandbox.resume(), sandbox.pause(), sandbox.stop()
        for outcome in await asyncio.gather(*racers, return_exceptions=True):
            assert isinstance(outcome, SandboxNotFound) or not isinstance(outcome, Exception)


@pytest.mark.lab
async def test_pauses_outlive_an_engine_that_is_killed_in_a_create(new_node, launch):
    node = new_node().start()
    async with node.client() as client:
        async with await launch(client):
            pass
        before = await settled_census(node)
        ten = [await launch(client) for _ in range(10)]
        await start_ticker(ten[0])
        call = await gated_command(ten[1], timeout=scaled(3))
        for sandbox in ten[:2]:
            await sandbox.pause()

        creates = asyncio.gather(*(launch(client) for _ in range(8)), return_exceptions=True)
        await asyncio.sleep(0.005)
        await kill_engine(node)
        assert [await state(sandbox) for sandbox in ten] == ["paused"] * 2 + ["running"] * 8
        await asyncio.sleep(scaled(3))
        for sandbox in ten[:2]:
            await assert_stands_still(node, sandbox)

        await sh(ten[0], UNTIL_IT_TICKS)
        await sh(ten[1], "pkill -x sleep")
        assert (await call).text == "finished\n"
        assert [await sh(sandbox, "echo works") for sandbox in ten] == ["works"] * 10
        late = [each for each in await creates if not isinstance(each, DSecError)]
        for sandbox in ten + late:
            await sandbox.stop()
        await assert_returns_to(before, node)


@pytest.mark.containers_only
async def test_a_new_engine_goes_by_the_journal(new_node, launch):
    node = new_node().start()
    async with node.client() as client:
        running, paused = await launch(client), await launch(client)
        await paused.pause()
        # As a crash leaves them in the middle of a pack_diff, and of a pause.
        cgroup_file(node, running, "cgroup.freeze").write_text("1")
        cgroup_file(node, paused, "cgroup.freeze").write_text("0")
        await kill_engine(node)
        assert await sh(running, "echo thawed") == "thawed"
        await eventually(lambda: is_frozen(node, paused), "the paused one is frozen")

        await paused.resume()
        await kill_engine(node)
        assert await state(paused) == "running"


@pytest.mark.lab
async def test_a_node_removes_the_swap_that_it_made(swapping_node):
    file = swap.swap_file(swapping_node)
    assert (swap.own_swap_mb(swapping_node), file.stat().st_mode & 0o777) == (512, 0o600)
    assert swapping_node.stop() == 0
    assert not file.exists() and not swap.own_swap_mb(swapping_node)


@pytest.mark.parametrize("size_mb", [512, 64, None])
async def test_the_swap_of_a_killed_node_is_taken_over(swapping_node, size_mb):
    node = swapping_node
    node.process.kill()
    node.process.wait()
    assert swap.own_swap_mb(node) == 512

    config = node.folder / "config.toml"
    setting = f"memory.swap_size_mb = {size_mb}\n" if size_mb else ""
    config.write_text(config.read_text().replace("memory.swap_size_mb = 512\n", setting))
    assert swap.own_swap_mb(node.start()) == (size_mb or 0)
    assert node.stop() == 0
    assert not swap.swap_file(node).exists() and not swap.own_swap_mb(node)


def test_a_node_adds_no_swap_unasked(node):
    assert not swap.swap_file(node).exists() and not swap.own_swap_mb(node)


@pytest.mark.parametrize(
    ("size_mb", "complaint"), [(0, "memory.swap_size_mb must be"), (8 << 20, "No space left")]
)
def test_swap_that_cannot_be_had_is_refused(new_node, size_mb, complaint):
    with swap.swapping(new_node(**{"memory.swap_size_mb": size_mb})) as node:
        assert complaint in node.refusal()
        assert not swap.swap_file(node).exists()
