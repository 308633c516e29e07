"""Persistent shells: what they keep, and that no command can confuse or wedge them."""

import asyncio

import pytest
from harness.inside import sh, sleepers, until_sleepers
from harness.timing import FOREVER, PATIENCE_S, SLOWDOWN, eventually, scaled

from libdsec import InvalidArgument, Overloaded, SessionNotFound, UnknownUser


@pytest.fixture
async def new_sandbox(request, create):
    sandbox = await create()
    if request.node.callspec.params.get("session") != "dash":
        return sandbox
    # An agent keeps a copy of its image's shell, so only an image with no bash gives dash.
    await sh(sandbox, "rm /bin/bash")
    return await create(await sandbox.pack_diff("without-bash"))


@pytest.fixture(params=["bash", "dash"])
async def session(request, backend, sandbox):
    if (request.param, backend) == ("dash", "fullvm"):
        pytest.skip("the shared machine's image has bash")
    async with sandbox.session() as session:
        assert bool(await say(session, "echo $BASH_VERSION")) == (request.param == "bash")
        yield session


@pytest.fixture
async def bash(sandbox):
    async with sandbox.session() as session:
        yield session


async def run(session, script, **options):
    result = await session.run_shell(script, timeout=PATIENCE_S, **options)
    assert result.status != "timed_out", result
    return result


async def say(session, script, **options):
    """The output of a command that succeeds, writes no error and keeps its shell."""
    result = await run(session, script, **options)
    assert (result.exit_code, result.stderr, result.shell_replaced) == (0, b"", False), result
    return result.text.strip()


async def test_the_shells_state_lasts(session):
    await say(session, "cd /tmp; plain=1; export shared=2; set -f -- a b; umask 077")
    await say(session, "greet() { echo hi $1; }; alias loud='echo LOUD'; exec 3>log")
    script = "pwd; echo $plain $2 /*; printenv shared; umask; greet you; loud; echo 3 >&3; cat log"
    assert await say(session, script) == "/tmp\n1 b /*\n2\n0077\nhi you\nLOUD\n3"


async def test_declarations_are_global(bash):
    await say(bash, "declare -A table=([key]=value); declare -i number=2+3; shopt -s extglob")
    assert await say(bash, "echo ${table[key]} $number /+(tmp)") == "value 5 /tmp"
    assert b"in a function" in (await run(bash, "local name")).stderr


async def test_the_last_code_and_job_carry_over(session):
    assert (await run(session, "sh -c 'exit 7'")).exit_code == 7
    assert await say(session, "echo $?") == "7"
    await say(session, "sh -c 'sleep 0.3; exit 9' >/dev/null 2>&1 &")
    assert (await run(session, "wait $!")).exit_code == 9


async def test_sessions_are_apart_and_run_at_once(sandbox):
    await sh(sandbox, "mkfifo /tmp/pipe")
    first = await sandbox.session(env={"WHO": "first"})
    second = await sandbox.session(cwd="/tmp", user="daemon")
    await say(first, "chmod 666 /tmp/pipe")
    _, heard = await asyncio.gather(
        say(first, "echo $WHO >/tmp/pipe"),
        say(second, 'cat pipe >/dev/stdout; id -un; echo "${WHO-nobody}"'),
    )
    assert heard == "first\ndaemon\nnobody"


async def test_commands_run_in_order_and_waiting_is_free(session):
    slow = session.run_shell(f"sleep {scaled(1.5)}; order=0")
    quick = (session.run_shell(f"order=${{order}}{n}", timeout=scaled(1)) for n in range(1, 10))
    assert {result.status for result in await asyncio.gather(slow, *quick)} == {"exited"}
    assert await say(session, "echo $order") == "0123456789"


@pytest.mark.parametrize(
    ("script", "stdout", "stderr", "code"),
    [
        ("", b"", b"", 0),
        ("echo out; echo err >&2; false", b"out\n", b"err\n", 1),
        ("cat <<'END'\n$HOME\nEND", b"$HOME\n", b"", 0),
        (r"printf 'A\377\000B'", b"A\xff\0B", b"", 0),
        (r"printf '\n\nx\r\n\n7'; (exit 124)", b"\n\nx\r\n\n7", b"", 124),
        ("echo begun; echo 1:0; echo 2:0 >&2; (exit 3)", b"begun\n1:0\n", b"2:0\n", 3),
        ("cat; read x; echo rc=$?", b"rc=1\n", b"", 0),
        ("echo 'wow!!' a!b # naïve", b"wow!! a!b\n", b"", 0),
        ("echo a; return 4; echo b", b"a\n", b"", 4),
        ("echo a >/dev/stdout; echo b >/dev/stderr", b"a\n", b"b\n", 0),
        ("ls /proc/self/fd", b"0\n1\n2\n3\n", b"", 0),
    ],
)
async def test_a_result_is_exact(session, script, stdout, stderr, code):
    result = await run(session, script)
    assert (result.stdout, result.stderr, result.exit_code) == (stdout, stderr, code)
    assert await say(session, "echo next") == "next"


async def test_large_scripts_and_outputs(session):
    assert await say(session, f"x={'a' * 200_000}; echo ${{#x}}") == "200000"
    assert await say(session, "#" * (7 << 20) + "\necho end") == "end"
    assert len((await run(session, "seq 1 300000")).stdout) == 1_988_895
    flood = await run(session, "head -c 200M /dev/zero; echo done >&2", max_output_bytes=100)
    assert (len(flood.stdout), flood.stderr, flood.truncated) == (100, b"done\n", True)


async def test_stdin_belongs_to_one_command(session):
    data = bytes(range(256)) * 4000
    assert (await run(session, "cat", stdin=data)).stdout == data
    assert await say(session, "cat", stdin="") == ""
    assert await say(session, "read first", stdin="one\necho two\n") == ""
    assert await say(session, "true", stdin=bytes(8 << 20)) == ""
    assert await say(session, "cat; echo $first; readlink /proc/self/fd/0") == "one\n/dev/null"


@pytest.mark.parametrize("script", ['echo "oops', "if true; then", ")", "echo $(", "a |"])
async def test_a_syntax_error_is_the_shells_own(session, script):
    await say(session, "cd /tmp")
    result = await run(session, script)
    assert (result.exit_code, bool(result.stderr), result.shell_replaced) == (2, True, False)
    assert await say(session, "pwd") == "/tmp"


ABUSES = [
    "exec >/tmp/file 2>&1",
    "exec <&- >&- 2>&-",
    "exec </etc/passwd",
    "exec 3>&- 4>&- 5<&- 9>&-",
    "exec 3>&1 4<&0",
    "read() { :; }; printf() { :; }; cd() { :; }; command() { :; }",
    "alias command=false builtin=false unset=false .=false :=false return=false",
    "IFS=0123456789:/",
    "PATH=",
    "PS1='$(sleep 100)' PS2=x; unset PS1",
    "set -aCu",
    "break; continue",
    "echo ${missing?}",
    "set -u; echo $missing",
    "echo $((1 / 0))",
    "readonly fixed=1; fixed=2",
    ". /missing",
    "echo >/missing/file",
    "trap 'echo bye' EXIT INT TERM",
    "kill -INT $$; sleep 0.1",
    "sh -c 'kill -INT $$'",
    "cat <<END",
    "echo \\",
    "mkdir /tmp/gone; cd /tmp/gone; rmdir /tmp/gone",
    "rm -rf /dev/dsec /dev/null",
    "ulimit -n 32",
]
BASH_ABUSES = [
    "eval() { :; }; exec() { :; }; source() { :; }; .() { :; }; :() { false; }; builtin() { :; }",
    "exec 10>/tmp/a 11>/tmp/b 255>&-",
    "exec {log}>/tmp/log 200>/tmp/lock",
    "exec > >(tee /tmp/log) 2>&1",
    "trap 'echo failed' ERR; false",
    "PROMPT_COMMAND='echo prompt'",
    "set -o posix",
    "set -m",
]


async def survives(session, script):
    await say(session, "kept=yes")
    assert not (await run(session, script)).shell_replaced
    result = await run(session, 'echo "$kept"; /bin/cat; echo err >&2; /bin/true')
    assert (result.stdout, result.stderr, result.exit_code) == (b"yes\n", b"err\n", 0)


@pytest.mark.parametrize("script", ABUSES)
async def test_a_command_cannot_spoil_the_next(session, script):
    await survives(session, script)


@pytest.mark.parametrize("script", BASH_ABUSES)
async def test_nor_can_one_that_needs_bash(bash, script):
    await survives(bash, script)


@pytest.mark.parametrize("option", ["-x", "-v"])
async def test_a_trace_shows_only_the_command(session, option):
    await say(session, f"set {option}")
    result = await run(session, "echo hi\n")
    assert (result.stdout, result.stderr.lstrip(b"+ ")) == (b"hi\n", b"echo hi\n")


@pytest.mark.parametrize(
    ("script", "status", "code"),
    [
        ("exit 42", "exited", 42),
        ("set -eu; false; echo on", "exited", 1),
        ("exec sh -c 'exit 3'", "exited", 3),
        ("kill -9 $$", "signaled", 137),
        ("ulimit -n 5", "exited", 126),
    ],
)
async def test_a_shell_that_ends_is_replaced(sandbox, session, script, status, code):
    await say(session, f"cd /tmp; sleep {FOREVER} >/dev/null 2>&1 &")
    await until_sleepers(sandbox, 1)
    result = await run(session, script)
    assert (result.status, result.exit_code, result.stdout) == (status, code, b"")
    assert result.shell_replaced
    assert await say(session, "pwd") == "/"
    assert await sleepers(sandbox) == 1


async def test_closing_the_descriptors_that_bash_saved_costs_the_shell(bash):
    assert (await run(bash, "exec 10>&- 11>&- 12>&-")).shell_replaced
    assert await say(bash, "echo next") == "next"


async def test_errexit_lasts_and_acts_only_where_a_shell_would(session):
    await say(session, "set -e")
    result = await run(session, "[ -e /missing ] && echo found")
    assert (result.exit_code, result.shell_replaced) == (1, False)
    result = await run(session, "echo $?; false; echo on")
    assert (result.stdout, result.exit_code, result.shell_replaced) == (b"1\n", 1, True)


async def test_a_shell_that_ends_between_commands_is_reported_by_the_next(sandbox, session):
    pid = await say(session, "echo $$")
    await sh(sandbox, f"kill -9 {pid}; while [ -e /proc/{pid} ]; do sleep 0.01; done")
    result = await run(session, "echo fresh")
    assert (result.stdout, result.shell_replaced) == (b"fresh\n", True)
    await say(session, "true")


async def test_a_shell_that_cannot_start_is_a_result(sandbox):
    session = await sandbox.session(cwd="/later")
    result = await run(session, "pwd")
    assert (result.exit_code, b"/later" in result.stderr) == (126, True)
    await sh(sandbox, "mkdir /later")
    assert await say(session, "pwd") == "/later"


async def test_a_services_output_goes_to_no_later_command(session):
    await say(session, "cd /tmp; mkfifo go done")
    assert (
        await say(session, "(read _ <go; seq 99999; seq 99999 >&2; echo $? >done) & echo up")
        == "up"
    )
    assert await say(session, "echo >go; cat done") == "0"


LATE = "touch /tmp/late"
ENDLESS = [
    "while :; do :; done",
    "while :; do echo flood; done",
    f"sleep {FOREVER}",
    f"while :; do sleep {FOREVER}; done",
    f"slow() {{ sleep {FOREVER}; {LATE}; }}; slow",
    f"(sleep {FOREVER}; {LATE})",
    f"{LATE}$(sleep {FOREVER})",
    f"sleep {FOREVER} | cat",
    f"sleep {FOREVER} & wait",
    f"sleep {FOREVER} || {LATE}",
    f"""setsid sh -c 'trap "" INT TERM; sleep {FOREVER}; {LATE}' & sleep {FOREVER}""",
    f"trap '' INT; sleep {FOREVER}",
    "trap : INT; while :; do :; done",
    f"set -e; sleep {FOREVER}",
    "mkfifo /tmp/pipe; read _ </tmp/pipe",
    "mkfifo /tmp/pipe; read _ <>/tmp/pipe",
    "kill -STOP $$; while :; do :; done",
]


@pytest.mark.parametrize("script", ENDLESS)
async def test_a_timeout_ends_the_command_and_keeps_the_shell(sandbox, session, script):
    await say(session, "kept=yes")
    result = await session.run_shell(f"echo a; {script}; {LATE}\n{LATE}", timeout=scaled(0.3))
    assert (result.status, result.exit_code, result.shell_replaced) == ("timed_out", 137, False)
    assert result.stdout[:2] == b"a\n"
    # dash remarks on what was cut short.
    assert all(line.endswith((b"Killed", b"system call")) for line in result.stderr.splitlines())
    assert await say(session, "echo $? $kept; [ ! -e /tmp/late ]") == "137 yes"
    assert await sleepers(sandbox) == 0


@pytest.mark.lab
async def test_a_timeout_spares_earlier_services_and_what_they_start_meanwhile(sandbox, session):
    await say(session, f"mkfifo /tmp/go; (read _ </tmp/go; setsid sleep {FOREVER} &) &")
    await say(session, f"sleep {FOREVER} &")
    script = f"echo >/tmp/go; setsid sleep {FOREVER} & sleep {FOREVER}"
    assert (await session.run_shell(script, timeout=scaled(0.5))).status == "timed_out"
    assert await sleepers(sandbox) == 2


@pytest.mark.parametrize("tries", [30, pytest.param(10_000, marks=pytest.mark.slow)])
async def test_a_timeout_at_any_moment_keeps_the_shell(session, backend, tries):
    await say(session, "kept=yes")
    # The worst moments, such as the middle of a line, come once in some thousands of tries.
    for step in range(tries if backend == "container" and SLOWDOWN == 1 else 30):
        timeout = 0.0001 + step % 30 / 30_000 + step % 2 / 1000
        result = await session.run_shell("/bin/true; /bin/true", timeout=timeout)
        assert not result.shell_replaced
        assert await say(session, "echo $kept") == "yes"


@pytest.mark.parametrize("script", [f"exec sleep {FOREVER}", "trap '' INT 30; while :; do :; done"])
async def test_a_shell_that_cannot_be_got_back_is_replaced(bash, script):
    result = await bash.run_shell(script, timeout=scaled(0.3))
    assert (result.status, result.shell_replaced) == ("timed_out", True)
    assert await say(bash, "echo next") == "next"


@pytest.mark.parametrize("work", [f"sleep {FOREVER}", "while :; do echo flood; done"])
async def test_cancelling_a_call_interrupts_its_command(sandbox, session, work):
    await say(session, f"kept=yes; sleep {FOREVER} &")
    running = asyncio.create_task(session.run_shell(f"sleep {FOREVER} & {work}; {LATE}"))
    waiting = asyncio.create_task(session.run_shell(LATE))

    async def is_running():
        return await sleepers(sandbox) >= 2

    await eventually(is_running, "the command runs")
    waiting.cancel()
    running.cancel()
    assert await say(session, "echo $kept; ls /tmp") == "yes"
    assert await sleepers(sandbox) == 1


@pytest.mark.lab
@pytest.mark.not_in_fullvm  # A stock kernel refuses at once what could never fit.
async def test_running_out_of_memory_is_one_commands_result(create):
    session = await (await create(memory_limit_mb=128)).session()
    result = await run(session, """python3 -c "x=b'a'*(1<<30)" """)
    assert (result.status, result.shell_replaced) == ("out_of_memory", False)
    assert (await run(session, "kill -9 $$")).status == "signaled"
    result = await run(session, "x=aaaaaaaa; while :; do x=$x$x; done")
    assert (result.status, result.shell_replaced) == ("out_of_memory", True)
    assert await say(session, "echo next") == "next"


async def test_a_timeout_ends_a_flood_of_processes(create):
    sandbox = await create(pids_limit=64)
    session = await sandbox.session()
    result = await session.run_shell(f"while :; do sleep {FOREVER} & done", timeout=scaled(0.7))
    assert (result.status, await sleepers(sandbox)) == ("timed_out", 0)
    assert await say(session, "echo next") == "next"


@pytest.mark.not_in_fullvm
async def test_closing_ends_the_shell_and_its_command_but_no_service(sandbox, session):
    pid = await say(session, f"sleep {FOREVER} & echo $$")
    running = asyncio.create_task(session.run_shell(f"sleep {FOREVER}"))
    await until_sleepers(sandbox, 2)
    await session.close()
    with pytest.raises(SessionNotFound):
        await running
    with pytest.raises(SessionNotFound):
        await session.run_shell("true")
    assert await sh(sandbox, f"test ! -e /proc/{pid}; ls /dev/dsec") == ""
    assert await sleepers(sandbox) == 1


async def test_closing_spares_the_last_commands_service(sandbox, session):
    await say(session, f"sleep {FOREVER} &")
    await session.close()
    assert await sleepers(sandbox) == 1


@pytest.mark.not_in_fullvm
async def test_another_user_cannot_read_a_sessions_files(sandbox, bash):
    await say(bash, "true")
    result = await sandbox.run_shell("cat /dev/dsec/1/script", user="nobody")
    assert b"Permission denied" in result.stderr


@pytest.mark.not_in_fullvm
async def test_a_sandbox_takes_64_sessions(sandbox):
    sessions = [await sandbox.session() for _ in range(64)]
    with pytest.raises(Overloaded, match="64 sessions"):
        await sandbox.session()
    await sessions[0].close()
    assert await say(await sandbox.session(), "echo room") == "room"


async def test_bad_requests_are_refused(sandbox, bash):
    with pytest.raises(UnknownUser, match="stranger"):
        await sandbox.session(user="stranger")
    with pytest.raises(InvalidArgument, match="env"):
        await sandbox.session(env={"A=B": "c"})
    with pytest.raises(InvalidArgument, match="NUL"):
        await bash.run_shell("echo \0")
    with pytest.raises(InvalidArgument, match="timeout"):
        await bash.run_shell("true", timeout=0)
    await say(bash, "true")
