"""A session's interactive command: each call returns when it waits for input, and no sooner."""

import asyncio
import json
import shlex
from textwrap import dedent

import pytest
from harness.cluster import OPERATOR
from harness.inside import sh, sleepers, until_sleepers
from harness.timing import FOREVER, PATIENCE_S
from test_sessions import bash, new_sandbox, say, session  # noqa: F401

from libdsec import InvalidArgument, KeyConflict, SessionNotFound, sync

# ruff: noqa: F811

SHORT_S = 0.2


def python(code):
    return f"python3 -c {shlex.quote(dedent(code))}"


async def asks(call):
    """The output of a call after which the command waits."""
    result = await asyncio.wait_for(call, PATIENCE_S)
    assert (result.status, result.exit_code, result.stderr) == ("waiting", -1, b""), result
    return result.text


async def ends(call, code=0):
    result = await asyncio.wait_for(call, PATIENCE_S)
    assert (result.status, result.exit_code, result.shell_replaced) == ("exited", code, False)
    return result.text


async def test_the_shell_reads_and_keeps_its_state(session):
    await say(session, "cd /tmp; before=1")
    script = 'read -p "name? " name; echo "hi $name $before" >&2; cd /etc; (exit 3)'
    assert await asks(session.interact(script)) == "name? "
    assert await ends(session.send("naïve"), 3) == "hi naïve 1\n"
    assert await say(session, "echo $? $name $PWD; test ! -t 0") == "3 naïve /etc"
    assert await ends(session.interact("echo $name; test -t 0")) == "naïve\n"


async def test_a_python_repl(session):
    assert await asks(session.interact("python3 -q")) == ">>> "
    assert await asks(session.send("def twice(x):")) == "... "
    assert await asks(session.send("    return 2 * x\n")) == "... >>> "
    assert await asks(session.send("import time; time.sleep(0.3); twice(21)")) == "42\n>>> "
    running = await session.send("while True: pass\n", timeout=SHORT_S)
    assert (running.status, running.exit_code) == ("running", -1)
    assert (await asks(session.interrupt())).endswith("KeyboardInterrupt\n>>> ")
    assert (await asks(session.send("\x03", end=""))).endswith("KeyboardInterrupt\n>>> ")
    assert await asks(session.send("twice(2)")) == "4\n>>> "
    await ends(session.send_eof())
    assert await say(session, "echo next") == "next"


async def test_the_answer_to_an_interrupt_is_never_dropped(session):
    code = "import os, signal; signal.signal(2, lambda *_: os.write(1, b'!')); input()"
    await asks(session.interact(python(code)))
    assert [await asks(session.interrupt()) for _ in range(100)] == ["!"] * 100


async def test_pdb(sandbox, bash):
    await sandbox.write_file("/tmp/bug.py", "x = 6\nbreakpoint()\nraise SystemExit(x)\n")
    assert (await asks(bash.interact("python3 /tmp/bug.py"))).endswith("(Pdb) ")
    assert await asks(bash.send("p x * 7")) == "42\n(Pdb) "
    await ends(bash.send("continue"), 6)


async def test_apt(sandbox, bash):
    assert (await asks(bash.interact("apt-get remove python3"))).endswith("[Y/n] ")
    assert await ends(bash.send("n"), 1) == "Abort.\n"


@pytest.mark.parametrize(
    "wait",
    [
        "pass",
        "select.select([0], [], [])",
        "p = select.poll(); p.register(0, select.POLLIN); p.poll()",
        "p = select.epoll(); p.register(0, select.EPOLLIN); p.poll()",
        "p = select.epoll(); p.register(0, select.EPOLLIN); select.select([p], [], [], 600)",
    ],
)
async def test_each_way_to_wait_is_seen_also_after_a_pause(sandbox, bash, wait):
    # Neither silence, nor what looks like a prompt, nor a wait for another file ends the call.
    code = f"""
        import os, select, threading
        def ask():
            os.write(1, b">>> ")
            select.select([os.pipe()[0]], [], [], 0.1)
            os.write(1, b"now? ")
            {wait}
            print(os.read(0, 9))
        threading.Thread(target=ask).start()
    """
    assert await asks(bash.interact(python(code))) == ">>> now? "
    await sandbox.pause()
    assert await asks(bash.wait()) == ""
    assert await ends(bash.send("yes")) == "b'yes\\n'\n"


async def test_a_prompt_that_goes_through_a_pipe_comes_whole(bash):
    script = "for n in $(seq 30); do echo $n; read; done | cat | cat"
    seen = [await asks(bash.interact(script))] + [await asks(bash.send("")) for _ in range(29)]
    assert seen == [f"{n}\n" for n in range(1, 31)]


@pytest.mark.containers_only
async def test_a_starved_sandbox_gives_the_same_answers(create):
    sandbox = await create(cpu_cores_limit=0.1)
    async with sandbox.session() as shell:
        script = "echo -n '> '; for i in {1..20000}; do :; done; read -p 'now? ' x; echo $x"
        assert await asks(shell.interact(script)) == "> now? "
        assert await ends(shell.send("yes")) == "yes\n"


async def test_background_work_does_not_hide_a_prompt(bash):
    assert await asks(bash.interact("(while :; do :; done & read -p 'go? '; kill $!)")) == "go? "
    await ends(bash.send(""))


async def test_no_input_is_lost(bash):
    # `getpass` throws away what was typed ahead, and the kernel cuts a line at 4,095 bytes.
    code = """
        import getpass, sys
        print(len(input()), getpass.getpass(""), getpass.getpass(""), repr(sys.stdin.read()))
    """
    await asks(bash.interact(python(code)))
    await asks(bash.send("x" * 20_000 + "\nfirst\nsecond\nunfinished", end=""))
    assert (await ends(bash.send_eof())).strip() == "20000 first second 'unfinished'"


async def test_an_interrupt_ends_the_script_and_keeps_the_shell(sandbox, session):
    await say(session, f"kept=yes; sleep {FOREVER} &")
    for script in "read x", "cat", "while :; do sleep 60; done", "while :; do :; done":
        result = await session.interact(f"{script}; echo on", timeout=SHORT_S)
        assert result.status in ("waiting", "running")
        assert "on" not in await ends(session.interrupt(), 130)
    assert await say(session, "echo $kept") == "yes"
    assert await sleepers(sandbox) == 1


async def test_a_timeout_leaves_it_running_with_its_output_kept(sandbox, bash):
    await sh(sandbox, "mkfifo /tmp/gate /tmp/done")
    script = "cat /tmp/gate; seq 100000; echo >/tmp/done; read -p '? '"
    assert (await bash.interact(script, timeout=SHORT_S)).status == "running"
    await sh(sandbox, "echo open >/tmp/gate; cat /tmp/done")
    result = await bash.wait(max_output_bytes=20)
    assert (result.status, result.truncated) == ("waiting", True)
    assert result.text == "open\n1\n2\n3\n100000\n? "
    assert not (await bash.send("")).truncated


async def test_a_kill_ends_all_that_it_started(sandbox, session):
    await asks(session.interact(f"kept=yes; sleep {FOREVER} & cat"))
    with pytest.raises(InvalidArgument, match="has an interactive command"):
        await session.run_shell("true")
    result = await session.kill()
    assert (result.status, result.exit_code, result.shell_replaced) == ("signaled", 137, False)
    assert (await sleepers(sandbox), await say(session, "echo $kept")) == (0, "yes")
    assert await ends(session.kill()) == ""


async def test_only_a_command_that_ends_by_itself_is_the_sandboxs_outcome(sandbox, bash):
    await say(bash, "true")
    for call in lambda: bash.interact("read x"), bash.kill:
        await call()
        assert (await sandbox.summary()).outcome == "succeeded"
    await asks(bash.interact("read x; (exit $x)"))
    for call in lambda: bash.send("1"), bash.kill:
        await call()
        assert (await sandbox.summary()).outcome == "failed"


async def test_a_cancelled_call_or_a_close_kills_it(sandbox, bash):
    call = asyncio.create_task(bash.interact(f"kept=yes; sleep {FOREVER}"))
    await until_sleepers(sandbox, 1)
    call.cancel()
    await until_sleepers(sandbox, 0)
    assert await asks(bash.interact(f"echo $kept; sleep {FOREVER} & read")) == "yes\n"
    await bash.close()
    assert await sleepers(sandbox) == 0
    with pytest.raises(SessionNotFound):
        await bash.send("")


async def test_services_live_on_and_terminals_are_given_back(sandbox, bash):
    for _ in range(70):
        await ends(bash.interact("true"))
    await sh(sandbox, "mkfifo /tmp/gate")
    await ends(bash.interact("(cat /tmp/gate; seq 100000 && echo >/tmp/gate) &"))
    await sh(sandbox, "echo >/tmp/gate; cat /tmp/gate")


async def test_a_shell_that_ends_or_cannot_start_is_reported(sandbox):
    await sh(sandbox, "mkdir -m 777 /tmp/here")
    async with sandbox.session(cwd="/tmp/here", user="daemon") as shell:
        await asks(shell.interact("read code; exit $code"))
        result = await shell.send("7")
        assert (result.exit_code, result.shell_replaced) == (7, True)
        await sh(sandbox, "rmdir /tmp/here")
        for result in await shell.interact("true"), await shell.run_shell(":", merge_output=True):
            assert (result.exit_code, "cannot enter" in result.text) == (126, True)


async def test_running_out_of_memory_is_its_result(create):
    async with (await create(memory_limit_mb=128)).session() as shell:
        await asks(shell.interact(python("input(); b'x' * (1 << 30)")))
        assert (await shell.send("")).status == "out_of_memory"


async def test_bad_calls_are_refused_and_change_nothing(bash):
    for call in bash.wait, bash.interrupt, bash.send_eof, lambda: bash.send("x", key="free"):
        with pytest.raises(InvalidArgument, match="needs an interactive command"):
            await call()
    await asks(bash.interact("read x; echo $x"))
    for text, blame in (b"x", "caller"), ("x" * 65_536, "workload"), ("\0", "workload"):
        with pytest.raises(InvalidArgument) as refused:
            await bash.send(text)
        assert refused.value.blame == blame
    with pytest.raises(InvalidArgument, match="has an interactive command"):
        await bash.interact("true")
    assert await ends(bash.send("y", key="free")) == "y\n"


@pytest.mark.containers_only
class TestWithANodeOfItsOwn:
    @pytest.fixture
    def node(self, new_node):
        return new_node().start()

    async def test_each_call_is_a_step_that_happens_once(self, node, sandbox, bash):
        await sh(sandbox, "mkfifo /tmp/gate")
        script = f"while read x; do echo $((++n)) $x; : </tmp/gate; done # {'long ' * 999}"
        await asks(bash.interact(script, key="start"))
        await asyncio.to_thread(node.kill_engine)
        call = asyncio.create_task(bash.send("a", key="a"))
        while len(await sandbox.trajectory()) < 3:
            await asyncio.sleep(0.01)
        await asyncio.to_thread(node.kill_engine)
        await sh(sandbox, ": >/tmp/gate")
        assert await asks(call) == await asks(bash.send("a", key="a")) == "1 a\n"
        for other in bash.send("b", key="a"), bash.run_shell(script, key="start"):
            with pytest.raises(KeyConflict):
                await other
        await ends(bash.send_eof())

        steps = [step for step in await sandbox.trajectory() if step.session]
        assert [(it.action, it.script, it.input, it.result.status) for it in steps] == [
            ("interact", script, None, "waiting"),
            ("send", None, "a\n", "waiting"),
            ("send_eof", None, None, "exited"),
        ]
        assert "\n< a\n| 1 a\n" in node.cli("log", sandbox.id).stdout
        line = json.loads(node.cli("log", "--json", sandbox.id).stdout.splitlines()[2])
        assert (line["action"], line["input"], line["status"]) == ("send", "a\n", "waiting")


async def test_a_prompt_comes_back_with_its_checkpoint(sandbox, bash):
    await asks(bash.interact("python3 -q"))
    await asks(bash.send("x = 1"))
    point = await sandbox.checkpoint()
    await ends(bash.send("exit(3)"), 3)
    await sandbox.rollback(point)
    assert await asks(bash.send("x + 1")) == "2\n>>> "
    await ends(bash.send_eof())


@pytest.mark.cluster
def test_the_blocking_client_through_a_gateway(new_cluster):
    cluster = new_cluster()
    cluster.add_node()
    with sync.DSecClient(cluster.add_gateway().endpoint, OPERATOR) as client:
        sandbox = client.run_container(sync.DSecContainerRunArgs("debian"))
        assert sandbox.run_shell("echo a >&2", merge_output=True).text == "a\n"
        shell = sandbox.session()
        assert shell.interact("read -p '? ' x; echo $x").text == "? "
        assert shell.send("yes").text == "yes\n"
