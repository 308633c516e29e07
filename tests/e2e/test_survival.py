"""What becomes of running commands when the engine is killed."""

import asyncio
import hashlib
import os
import random
import signal
from contextlib import asynccontextmanager

import pytest
from harness import processes
from harness.inside import output_of, sh, sleepers, until_sleepers
from harness.node import started
from harness.timing import FOREVER, PATIENCE_S, eventually, scaled

from libdsec import Disconnected, KeyConflict, SessionNotFound, Unavailable, UnknownUser

MIB = 1 << 20

# Counts its runs and waits to be let through. It uses builtins alone, which no engine need fetch.
GATE = "echo run >>/tmp/runs; read </tmp/gate"


class Scene:
    """A sandbox with a gate, and its node."""

    def __init__(self, node, sandbox):
        self.node, self.sandbox = node, sandbox

    async def runs(self):
        return (await self.sandbox.read_file("/tmp/runs")).count(b"run")

    async def at_gate(self, call):
        async def has_started():
            return await self.runs() or task.done()

        task = asyncio.ensure_future(call)
        await eventually(has_started, "the command has started")
        return task

    async def open_gate(self):
        await sh(self.sandbox, "echo >/tmp/gate")

    async def open_gate_from_the_host(self):
        """Like `until_idle`, this needs no engine, and so a container."""

        def try_to_open():
            try:
                gate = os.open(f"/proc/{agent}/root/tmp/gate", os.O_WRONLY | os.O_NONBLOCK)
            except OSError:
                return False
            with open(gate, "wb") as file:
                return file.write(b"\n")

        [agent] = self.node.agents()
        await eventually(try_to_open, "a command waits at the gate")

    async def until_idle(self):
        [agent] = self.node.agents()
        await eventually(lambda: not processes.children(agent), "every command has ended")

    @asynccontextmanager
    async def engine_gone(self):
        """The engine hears nothing of what happens in the block, and is killed at its end."""
        engine = self.node.engine
        processes.suspend(engine)
        try:
            yield
        finally:
            os.kill(engine, signal.SIGKILL)
        await eventually(
            lambda: set(started(self.node.supervisor, "engine")) - {engine} and self.node.answers(),
            "a new engine answers",
        )

    async def kill_engine(self):
        async with self.engine_gone():
            pass


@pytest.fixture
def node(new_node):
    return new_node().start()


@pytest.fixture
async def scene(node, sandbox):
    await sh(sandbox, "mkfifo /tmp/gate; touch /tmp/runs")
    return Scene(node, sandbox)


@pytest.fixture(params=["fresh", "session"])
async def shell(request, sandbox):
    return sandbox if request.param == "fresh" else await sandbox.session()


async def test_a_running_command_gives_its_whole_result(scene, shell):
    script = f"echo before; echo early >&2; {GATE}; echo after; (exit 7)"
    call = await scene.at_gate(shell.run_shell(script))
    for _ in range(2):
        await scene.kill_engine()
    await scene.open_gate()

    result = await call
    assert (result.stdout, result.stderr, result.exit_code) == (b"before\nafter\n", b"early\n", 7)
    assert await scene.runs() == 1


@pytest.mark.parametrize("lines", [1, 1_000_000])
@pytest.mark.containers_only
async def test_a_result_that_no_engine_took_is_kept(scene, sandbox, lines):
    await sh(sandbox, "seq 1")
    call = await scene.at_gate(sandbox.run_shell(f"{GATE}; seq {lines}; seq {lines} >&2"))
    async with scene.engine_gone():
        await scene.open_gate_from_the_host()
        await scene.until_idle()

    result, expected = await call, "".join(f"{n + 1}\n" for n in range(lines)).encode()
    assert (result.stdout == expected, result.stderr == expected) == (True, True)
    assert (result.exit_code, await scene.runs()) == (0, 1)


async def test_a_command_that_no_engine_took_runs_once(scene, shell):
    async with scene.engine_gone():
        call = asyncio.create_task(shell.run_shell("echo run >>/tmp/runs; echo done"))
        await asyncio.sleep(scaled(0.1))
    assert (output_of(await call), await scene.runs()) == ("done", 1)


@pytest.mark.parametrize("key", [None, "mine"])
async def test_input_goes_on_where_it_broke_off(scene, shell, key):
    data = random.Random(1).randbytes(20 * MIB)
    script = f"{{ head -c 7000001; {GATE}; cat; }} | sha256sum"
    call = await scene.at_gate(shell.run_shell(script, stdin=data, key=key))
    await scene.kill_engine()
    await scene.open_gate()
    await scene.kill_engine()

    assert output_of(await call).split()[0] == hashlib.sha256(data).hexdigest()
    assert await scene.runs() == 1


async def test_a_session_keeps_its_state_and_its_line(scene, sandbox):
    session = await sandbox.session()
    await sh(session, "set +e; cd /usr; order=0")
    calls = [await scene.at_gate(session.run_shell(f"{GATE}; order+=1; echo $order"))]
    for number in "234":
        calls.append(asyncio.create_task(session.run_shell(f"order+={number}; echo $order")))
        # Commands reach the agent in order, so the one before this is in line by its end.
        await asyncio.sleep(0)
        await sh(sandbox, "true")
    await scene.kill_engine()
    await scene.open_gate()

    results = await asyncio.gather(*calls)
    assert [output_of(result) for result in results] == ["01", "012", "0123", "01234"]
    assert not any(result.shell_replaced for result in results)
    assert await sh(session, "echo $PWD $order") == "/usr 01234"


async def test_a_key_finds_its_session_again(scene, sandbox):
    first, twin = await asyncio.gather(*(sandbox.session(cwd="/usr", key="s") for _ in range(2)))
    await sh(first, "mark=kept")
    assert await sh(twin, "echo $mark") == "kept"
    await scene.kill_engine()

    assert await sh(await sandbox.session(cwd="/usr", key="s"), "echo $mark") == "kept"
    for other in {}, {"cwd": "/usr", "env": {"A": "1"}}, {"cwd": "/usr", "user": "nobody"}:
        with pytest.raises(KeyConflict):
            await sandbox.session(key="s", **other)
    await first.close()
    with pytest.raises(SessionNotFound):
        await sh(await sandbox.session(cwd="/usr", key="s"), "true")


async def test_a_refusal_leaves_its_key_free(sandbox):
    with pytest.raises(UnknownUser):
        await sandbox.session(user="late", key="s")
    with pytest.raises(UnknownUser):
        await sandbox.run(["id", "-u"], user="late", key="c")
    await sh(sandbox, "echo late:x:1234:0::/: >>/etc/passwd")

    assert await sh(await sandbox.session(key="s"), "id -u") == "0"
    assert output_of(await sandbox.run(["id", "-u"], user="late", key="c")) == "1234"


@pytest.mark.containers_only
async def test_a_timeout_stands_still_while_there_is_no_engine(scene, sandbox):
    call = await scene.at_gate(sandbox.run_shell(f"echo so far; {GATE}", timeout=scaled(1)))
    async with scene.engine_gone():
        await asyncio.sleep(scaled(1.2))

    result = await call
    assert (result.status, result.text, await scene.runs()) == ("timed_out", "so far\n", 1)
    assert result.duration > scaled(2)


async def test_a_timeout_goes_on_under_the_next_engine(scene, shell):
    call = await scene.at_gate(shell.run_shell(f"echo so far; {GATE}", timeout=scaled(2)))
    await scene.kill_engine()

    result = await call
    assert (result.status, result.text, result.shell_replaced) == ("timed_out", "so far\n", False)
    assert await scene.runs() == 1


async def test_an_adopted_command_can_be_cancelled(scene, sandbox, shell):
    call = asyncio.create_task(shell.run_shell(f"sleep {FOREVER}"))
    await until_sleepers(sandbox, 1)
    await scene.kill_engine()
    # By then the call has been repeated.
    await asyncio.sleep(scaled(0.5))
    assert await sleepers(sandbox) == 1

    call.cancel()
    await until_sleepers(sandbox, 0)
    assert await sh(shell, "echo next") == "next"


@pytest.mark.parametrize("pty", [False, True])
async def test_a_streamed_command_lives_on_like_a_service(scene, sandbox, pty):
    script = f"{GATE}; head -c 4M /dev/zero && sleep {FOREVER} & cat; echo ended >/tmp/input"
    process = await sandbox.start(script, stdin=True, pty=pty)
    await scene.kill_engine()
    with pytest.raises(Disconnected) as lost:
        await asyncio.wait_for(process.wait(), PATIENCE_S)
    assert isinstance(lost.value, Unavailable)
    assert (lost.value.blame, lost.value.retryable) == ("platform", True)

    await scene.open_gate()
    await until_sleepers(sandbox, 1)
    await sh(sandbox, "until pgrep -x cat; do sleep 0.02; done")
    assert await sh(sandbox, "pgrep --count -x cat; ls /tmp") == "1\ngate\nruns"

    await process.kill()
    await sh(sandbox, "while pgrep -x cat || pgrep -f '^sleep 1'; do sleep 0.02; done")


async def test_a_service_and_a_removed_workdir_stay_as_they_were(node, create):
    scene = Scene(node, await create(workdir="/made"))
    await sh(scene.sandbox, f"cd /; rmdir /made; sleep {FOREVER} &")
    await scene.kill_engine()
    assert await sh(scene.sandbox, "test ! -e /made; pgrep --count sleep", cwd="/") == "1"
