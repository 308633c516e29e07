"""Processes from `start`."""

import asyncio
import signal

import pytest
from harness.inside import sh, sleepers, until_sleepers
from harness.timing import FOREVER, eventually, scaled

from libdsec import InvalidArgument, SandboxNotFound

MIB = 1 << 20


async def test_a_conversation(sandbox):
    script = 'while read line; do echo "$line" >&$line; done; exit 4'
    process = await sandbox.start(script, stdin=True)
    await process.write("1\n")
    assert await anext(process) == ("stdout", b"1\n")
    await process.write(b"2\n")
    assert await anext(process) == ("stderr", b"2\n")
    await process.close_stdin()

    assert [output async for output in process] == []
    result = await process.wait()
    assert (result.exit_code, result.stdout) == (4, b"")
    assert await process.wait() == result


async def test_a_large_echo_with_a_task_at_each_end(sandbox):
    data = bytes(range(251)) * 100_000
    process = await sandbox.start(["cat"], stdin=True)

    async def write():
        await process.write(data)
        await process.close_stdin()

    writing = asyncio.create_task(write())
    echoed = b"".join([output.data async for output in process])
    await writing
    assert echoed == data


async def test_a_slow_reader_holds_up_only_its_own_command(sandbox):
    process = await sandbox.start("head -c 32M /dev/zero; touch /tmp/finished")
    await asyncio.sleep(scaled(0.5))
    assert await sh(sandbox, "ls /tmp; echo others run") == "others run"

    assert sum([len(output.data) async for output in process]) == 32 * MIB
    assert await sh(sandbox, "ls /tmp") == "finished"


async def test_a_slow_command_holds_up_its_writer(sandbox):
    await sh(sandbox, "mkfifo /tmp/go")
    process = await sandbox.start("read </tmp/go; wc -c", stdin=True)
    writing = asyncio.create_task(process.write(bytes(32 * MIB)))
    await asyncio.sleep(scaled(0.5))
    assert not writing.done()

    await sh(sandbox, "echo >/tmp/go")
    await writing
    await process.close_stdin()
    assert (await process.wait()).text == f"{32 * MIB}\n"


async def test_wait_keeps_the_head_and_the_tail_of_what_was_not_read(sandbox):
    script = "printf head; head -c 32M /dev/zero; printf tail; echo err >&2"
    result = await (await sandbox.start(script, max_output_bytes=8)).wait()
    assert (result.stdout, result.stderr, result.truncated) == (b"headtail", b"err\n", True)


async def test_a_signal_reaches_the_handler(sandbox):
    process = await sandbox.start("trap 'echo caught; exit 7' USR1; echo ready; read", stdin=True)
    await anext(process)
    await process.signal(signal.SIGUSR1)
    result = await process.wait()
    assert (result.stdout, result.exit_code) == (b"caught\n", 7)


async def test_a_signal_goes_to_the_group_and_a_kill_to_the_tree(sandbox):
    script = f"trap : TERM; setsid sleep {FOREVER} & sleep {FOREVER}; while :; do read; done"
    process = await sandbox.start(script, stdin=True)
    await until_sleepers(sandbox, 2)
    await process.signal(signal.SIGTERM)
    await until_sleepers(sandbox, 1)

    await process.kill()
    result = await process.wait()
    assert (result.status, result.exit_code, await sleepers(sandbox)) == ("signaled", 137, 0)


async def test_leaving_the_block_kills_a_command_with_unread_output(sandbox):
    async with await sandbox.start(["yes"]) as process:
        await anext(process)
    assert (await process.wait()).exit_code == 137


async def test_an_exception_in_the_block_kills_the_command(sandbox):
    with pytest.raises(KeyError):
        async with await sandbox.start(["sleep", FOREVER]):
            await until_sleepers(sandbox, 1)
            raise KeyError
    await until_sleepers(sandbox, 0)


async def test_a_timeout_is_enforced_while_nobody_reads(sandbox):
    process = await sandbox.start(["yes"], timeout=0.3)

    async def killed():
        return (await sandbox.run(["pgrep", "yes"])).exit_code == 1

    await eventually(killed, "the command is killed")
    assert (await process.wait()).status == "timed_out"


async def test_giving_up_on_a_wait_leaves_the_command_running(sandbox):
    process = await sandbox.start("echo before; cat", stdin=True)
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(process.wait(), 0.1)
    await process.write("after")
    await process.close_stdin()
    assert (await process.wait()).text == "before\nafter"


async def test_an_ended_command_ignores_input_and_signals(sandbox):
    process = await sandbox.start(["true"], stdin=True)
    await process.wait()
    await process.write(bytes(2 * MIB))
    await process.kill()
    assert (await process.wait()).exit_code == 0


async def test_misuse_is_refused_and_the_command_runs_on(sandbox):
    async with await sandbox.start(["sleep", FOREVER]) as process:
        with pytest.raises(InvalidArgument, match="stdin=True"):
            await process.write("input")
        with pytest.raises(InvalidArgument, match="signal"):
            await process.signal(1000)
        assert await sleepers(sandbox) == 1


async def test_stopping_the_sandbox_ends_the_stream_with_an_error(sandbox):
    process = await sandbox.start(["yes"])
    await sandbox.stop()
    with pytest.raises(SandboxNotFound, match="stopped"):
        await process.wait()
