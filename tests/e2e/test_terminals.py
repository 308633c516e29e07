"""Commands on a terminal."""

import asyncio
import signal

import pytest
from harness.inside import sh, sleepers, until_sleepers
from harness.timing import FOREVER, PATIENCE_S, scaled

from libdsec import InvalidArgument, Overloaded

SHELL = ["bash", "--norc", "-i"]


async def until(process, text):
    """Reads the screen until it shows `text`."""

    async def read():
        screen = b""
        async for output in process:
            screen += output.data
            if text.encode() in screen:
                return
        pytest.fail(f"{text!r} is not in {screen!r}")

    await asyncio.wait_for(read(), PATIENCE_S)


async def finish(process):
    return await asyncio.wait_for(process.wait(), PATIENCE_S)


@pytest.mark.lab
@pytest.mark.parametrize("user", ["root", "nobody"])
async def test_the_terminal_is_the_commands_own(sandbox, user):
    script = "tty; stat -c '%U %G %a' $(tty); echo $TERM >&2; stty size >/dev/tty; exit 3"
    result = await finish(await sandbox.start(script, pty=(30, 100), user=user))
    assert result.text == f"/dev/pts/0\r\n{user} tty 620\r\nxterm-256color\r\n30 100\r\n"
    assert (result.stderr, result.exit_code) == (b"", 3)


async def test_term_can_be_chosen_and_no_descriptor_leaks(sandbox):
    process = await sandbox.start("echo $TERM; ls -1 /proc/self/fd", pty=True, env={"TERM": "dumb"})
    assert (await finish(process)).text.split() == ["dumb", "0", "1", "2", "3"]


@pytest.mark.parametrize("text", ["", "line\n", "unfinished"])
async def test_input_ends(sandbox, text):
    process = await sandbox.start("cat >/tmp/typed", pty=True)
    await process.write(text)
    await process.close_stdin()
    assert (await finish(process)).text == text.replace("\n", "\r\n")
    assert await sh(sandbox, "wc -c </tmp/typed") == str(len(text))


async def test_a_large_paste_arrives_whole(sandbox):
    process = await sandbox.start("stty raw -echo; echo ready; head -c 1M | wc -c", pty=True)
    await until(process, "ready")
    await process.write(bytes(range(256)) * 4096)
    assert (await finish(process)).text.strip() == str(1 << 20)


async def test_a_command_need_not_read_its_input(sandbox):
    process = await sandbox.start("stty raw -echo; echo ready; sleep 0.2", pty=True)
    await until(process, "ready")
    await process.write(bytes(4 << 20))
    assert (await finish(process)).exit_code == 0


async def test_a_resize_is_signalled(sandbox):
    script = "trap 'stty size; exit' WINCH; echo ready; while :; do sleep 0.01; done"
    process = await sandbox.start(script, pty=True)
    await until(process, "ready")
    await process.resize(50, 132)
    assert (await finish(process)).text.strip() == "50 132"


async def test_ctrl_c_interrupts(sandbox):
    process = await sandbox.start(["sleep", FOREVER], pty=True)
    await process.write("\x03")
    result = await finish(process)
    assert (result.status, result.exit_code) == ("signaled", 130)


async def test_job_control_and_signals_concern_the_foreground_job(sandbox):
    async with await sandbox.start(SHELL, pty=True) as shell:
        await shell.write(f"sleep {FOREVER}\n")
        await until_sleepers(sandbox, 1)
        await shell.write("\x1a")
        await until(shell, "Stopped")
        await shell.write("fg; echo code $?\n")
        await sh(sandbox, "until pgrep --runstates S --exact sleep; do :; done")
        await shell.signal(signal.SIGTERM)
        await until(shell, "code 143")
        await shell.write("exit 5\n")
        assert (await finish(shell)).exit_code == 5


@pytest.mark.parametrize("service", ["", f"trap '' HUP; sleep {FOREVER} &"])
@pytest.mark.parametrize("lines", [1, 85_000, 200_000])
async def test_a_slow_reader_loses_no_output(sandbox, service, lines):
    process = await sandbox.start(f"{service} seq {lines}", pty=True)
    await asyncio.sleep(scaled(0.5))
    assert (await finish(process)).text == "".join(f"{n + 1}\r\n" for n in range(lines))


async def test_a_timeout_kills_every_job(sandbox):
    script = f"set -m; nohup sleep {FOREVER} >/dev/null & sleep {FOREVER}"
    result = await finish(await sandbox.start(script, pty=True, timeout=scaled(0.3)))
    assert (result.status, await sleepers(sandbox)) == ("timed_out", 0)


async def test_tmux_outlives_the_terminal_that_started_it(sandbox):
    first = await sandbox.start(["tmux", "new-session", "-s", "work", *SHELL], pty=True)
    await until(first, "[work]")
    await first.write("kept=$((6 * 7)); echo set $kept\n")
    await until(first, "set 42")
    # Not by its key, which tmux may take for pasted text when it comes this fast.
    await first.write("tmux detach-client\n")
    assert (await finish(first)).exit_code == 0

    session = await sandbox.session()
    await session.run_shell("tmux send-keys -t work 'echo still $kept' Enter")
    second = await sandbox.start(["tmux", "attach"], pty=(40, 120))
    await until(second, "still 42")
    await second.write("exit\n")
    assert (await finish(second)).exit_code == 0


async def test_terminals_are_limited_and_given_back(sandbox):
    hog = "import os\ntry:\n  while True: os.openpty()\nexcept OSError: print('full'); input()"
    process = await sandbox.start(["python3", "-c", hog], pty=True)
    await until(process, "full")
    with pytest.raises(Overloaded, match="terminal"):
        await sandbox.start("true", pty=True)
    await process.write("\n")
    await finish(process)
    await sh(sandbox, 'until [ "$(ls /dev/pts)" = ptmx ]; do sleep 0.01; done')


async def test_bad_requests_are_refused(sandbox):
    with pytest.raises(InvalidArgument):
        await sandbox.start("true", pty=(0, 80))
    async with await sandbox.start(["sleep", FOREVER]) as process:
        with pytest.raises(InvalidArgument, match="no terminal"):
            await process.resize(24, 80)
    missing = await finish(await sandbox.start(["no-such-program"], pty=True))
    assert (missing.exit_code, "no-such-program" in missing.text) == (127, True)
