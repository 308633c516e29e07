"""How a command ends, and what it is given."""

import asyncio
import signal

import pytest
from harness.inside import sh, sleepers, until_sleepers
from harness.timing import FOREVER, PATIENCE_S, scaled

from libdsec import InvalidArgument, Overloaded, UnknownUser


@pytest.mark.parametrize("code", [0, 1, 124, 126, 127, 137, 255])
async def test_an_exit_code_is_only_an_exit_code(sandbox, code):
    result = await sandbox.run_shell(f"exit {code}", timeout=PATIENCE_S)
    assert (result.status, result.exit_code, result.truncated) == ("exited", code, False)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGSEGV])
async def test_a_signal_is_reported_as_one(sandbox, number):
    result = await sandbox.run_shell(f"kill -{number:d} $$; sleep 1")
    assert (result.status, result.exit_code) == ("signaled", 128 + number)


async def test_the_duration_covers_the_command(sandbox):
    assert 0.2 <= (await sandbox.run(["sleep", "0.2"])).duration < PATIENCE_S


@pytest.mark.parametrize(
    "service", [f"sleep {FOREVER} &", f"(setsid sleep {FOREVER} &);", f"nohup sleep {FOREVER} &"]
)
async def test_a_call_returns_and_its_service_lives_on(sandbox, service):
    assert await sh(sandbox, f"{service} echo up") == "up"
    await until_sleepers(sandbox, 1)


async def test_a_service_may_write_after_its_call_has_returned(sandbox):
    await sh(sandbox, "mkfifo /tmp/go /tmp/done")
    await sh(sandbox, "(read </tmp/go; seq 100000 && seq 100000 >&2; echo $? >/tmp/done) &")
    assert await sh(sandbox, "echo >/tmp/go; cat /tmp/done") == "0"


async def test_a_service_that_never_stops_writing_does_not_hold_the_call(sandbox):
    result = await sandbox.run_shell("yes & echo up >&2", timeout=PATIENCE_S)
    assert (result.status, result.stderr) == ("exited", b"up\n")


@pytest.mark.lab
async def test_a_timeout_kills_the_whole_tree_and_nothing_else(sandbox):
    await sh(sandbox, f"sleep {FOREVER} &")
    stubborn = f"""setsid sh -c 'trap "" TERM; sleep {scaled(4)}; touch /tmp/late'"""
    result = await sandbox.run_shell(f"echo a; {stubborn} & sleep {scaled(60)}", timeout=scaled(1))

    assert (result.status, result.exit_code, result.stdout) == ("timed_out", 137, b"a\n")
    # With no process left to make it, the file can never appear.
    assert (await sandbox.run(["pgrep", "--full", "/tmp/late"])).stdout == b""
    assert await sh(sandbox, "ls /tmp; pgrep --count --runstates R,S,D sleep") == "1"
    assert await sleepers(sandbox) == 1


@pytest.mark.parametrize(
    "script", ["kill -STOP $$", f"exec >&- 2>&-; sleep {FOREVER}", "yes", "while :; do :; done"]
)
async def test_a_timeout_ends_any_command(sandbox, script):
    assert (await sandbox.run_shell(script, timeout=0.2)).status == "timed_out"


async def test_a_timeout_that_is_not_reached_spares_the_commands_services(sandbox):
    result = await sandbox.run_shell(f"sleep {FOREVER} &", timeout=scaled(0.5))
    await asyncio.sleep(scaled(0.7))
    assert (result.status, await sleepers(sandbox)) == ("exited", 1)


@pytest.mark.lab
async def test_cancelling_a_call_kills_its_tree_and_nothing_else(sandbox):
    await sh(sandbox, f"sleep {FOREVER} &")
    call = asyncio.create_task(sandbox.run_shell(f"setsid sleep {FOREVER} & sleep {FOREVER}"))
    await until_sleepers(sandbox, 3)
    call.cancel()
    await until_sleepers(sandbox, 1)


async def test_without_stdin_a_command_sees_the_end_at_once(sandbox):
    result = await sandbox.run_shell("read x; echo rc=$?; cat; echo end", timeout=PATIENCE_S)
    assert result.stdout == b"rc=1\nend\n"


@pytest.mark.parametrize("data", [b"", b"\0\xff\r\n", bytes(range(256)) * 20_000], ids=len)
async def test_stdin_arrives_exactly(sandbox, data):
    assert (await sandbox.run(["cat"], stdin=data, timeout=PATIENCE_S)).stdout == data


async def test_stdin_may_be_text(sandbox):
    assert await sh(sandbox, "cat", stdin="naïve") == "naïve"


@pytest.mark.parametrize("script", ["true", "head -c 1", "exec <&-; sleep 0.1"])
async def test_a_command_need_not_read_its_stdin(sandbox, script):
    result = await sandbox.run_shell(script, stdin=bytes(8 << 20), timeout=PATIENCE_S)
    assert (result.status, result.exit_code) == ("exited", 0)


async def test_a_timeout_ends_a_command_that_leaves_its_stdin_unread(sandbox):
    result = await sandbox.run(["sleep", FOREVER], stdin=bytes(8 << 20), timeout=0.2)
    assert result.status == "timed_out"


@pytest.mark.parametrize("length", [131_000, 131_072, 200_000, 3_000_000])
async def test_a_script_may_have_a_very_long_line(sandbox, length):
    result = await sandbox.run_shell(f"x={'a' * length}; echo ${{#x}}; cat; exit 3", stdin="input")
    assert (result.text, result.exit_code) == (f"{length}\ninput", 3)


async def test_an_argument_or_variable_that_is_too_long_says_so(sandbox):
    with pytest.raises(InvalidArgument, match="argument too long"):
        await sandbox.run(["echo", "a" * 200_000])
    with pytest.raises(InvalidArgument, match="too long"):
        await sandbox.run(["true"], env={"LONG": "a" * 200_000})
    with pytest.raises(InvalidArgument, match="too long"):
        await sandbox.run_shell("#" * (9 << 20))


async def test_arguments_are_not_seen_by_a_shell(sandbox):
    arguments = ["", "a b", "$HOME", "*", "'\"", "\n", "é"]
    result = await sandbox.run(["printf", "%s|", *arguments])
    assert result.text == "".join(f"{argument}|" for argument in arguments)


async def test_a_program_that_cannot_run_is_a_result(sandbox):
    missing = await sandbox.run(["no-such-program"])
    assert (missing.status, missing.exit_code) == ("exited", 127)
    assert b"no-such-program" in missing.stderr
    assert (await sandbox.run(["/etc/passwd"])).exit_code == 126


async def test_a_syntax_error_is_the_shells_own(sandbox):
    result = await sandbox.run_shell('echo "oops', timeout=PATIENCE_S)
    assert (result.status, result.exit_code, result.stdout) == ("exited", 2, b"")
    assert result.stderr


async def test_a_heredoc_may_end_the_script_without_a_newline(sandbox):
    assert (await sandbox.run_shell("cat <<'END'\n$HOME\nEND")).stdout == b"$HOME\n"


async def test_each_shell_is_fresh_and_files_stay(sandbox):
    await sh(sandbox, "cd /tmp; export KEPT=yes; echo kept >file")
    assert await sh(sandbox, 'echo "$PWD ${KEPT-no} $(cat /tmp/file)"') == "/ no kept"


async def test_cwd_is_absolute_or_relative_to_the_workdir(create):
    sandbox = await create(workdir="/made/at/create")
    assert await sh(sandbox, "mkdir below; pwd") == "/made/at/create"
    assert await sh(sandbox, "pwd", cwd="below") == "/made/at/create/below"
    assert await sh(sandbox, "pwd", cwd="/tmp") == "/tmp"


@pytest.mark.parametrize("cwd", ["/missing", "/etc/passwd", "/root"])
async def test_a_cwd_that_cannot_be_entered_is_a_result(sandbox, cwd):
    result = await sandbox.run(["true"], cwd=cwd, user="nobody")
    assert (result.exit_code, cwd.encode() in result.stderr) == (126, True)


@pytest.mark.parametrize(
    ("user", "ids"),
    [
        ("root", "0:0"),
        ("nobody", "65534:65534"),
        ("1", "1:1"),
        ("nobody:tty", "65534:5"),
        ("7:8", "7:8"),
    ],
)
async def test_a_user_is_a_name_or_a_number_with_or_without_a_group(sandbox, user, ids):
    assert await sh(sandbox, "echo $(id -u):$(id -g)", user=user) == ids


@pytest.mark.parametrize("user", ["stranger", "root:strangers", "3000000000"])
async def test_an_unknown_user_fails_only_the_call(sandbox, user):
    with pytest.raises(UnknownUser, match=user.rpartition(":")[2]):
        await sandbox.run(["true"], user=user)
    assert await sh(sandbox, "id -un") == "root"


@pytest.mark.parametrize(
    ("argv", "options", "cause"),
    [
        ([], {}, "argv"),
        (["echo", "a\0b"], {}, "NUL"),
        (["true"], {"env": {"A=B": "c"}}, "env"),
        (["true"], {"env": {"A": "\0"}}, "env"),
        (["true"], {"timeout": 0}, "timeout"),
        (["true"], {"timeout": -1}, "timeout"),
        (["true"], {"timeout": float("nan")}, "timeout"),
        (["true"], {"timeout": float("inf")}, "timeout"),
        (["true"], {"max_output_bytes": 1 << 40}, "max_output_bytes"),
    ],
)
async def test_a_malformed_command_is_refused(sandbox, argv, options, cause):
    with pytest.raises(InvalidArgument, match=cause):
        await sandbox.run(argv, **options)


async def test_calls_at_once_get_their_own_results(sandbox):
    results = await asyncio.gather(*(sandbox.run_shell(f"echo {n}; exit {n}") for n in range(100)))
    assert [(result.text, result.exit_code) for result in results] == [
        (f"{n}\n", n) for n in range(100)
    ]


async def test_a_sandbox_takes_256_calls_at_once(sandbox):
    processes = await asyncio.gather(*(sandbox.start(["cat"], stdin=True) for _ in range(256)))
    with pytest.raises(Overloaded) as raised:
        await sandbox.run(["true"])
    assert raised.value.retryable

    await processes[0].close_stdin()
    await processes[0].wait()
    assert await sh(sandbox, "echo room") == "room"


async def test_a_full_sandbox_still_takes_signals(sandbox):
    starts = (sandbox.start(["sleep", FOREVER]) for _ in range(256))
    process, *_ = await asyncio.gather(*starts)
    await process.kill()
    assert (await process.wait()).exit_code == 137


async def test_orphans_are_reaped(sandbox):
    await sh(sandbox, "for _ in 1 2 3; do (true &); done")
    assert await sh(sandbox, "while pgrep --runstates Z; do sleep 0.01; done >&2; echo no") == "no"
