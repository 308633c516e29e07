"""`dsec pause`, `resume`, `log` and `top`, keys, and the command line across a restart."""

import base64
import fcntl
import json
import os
import pty
import select
import signal
import struct
import subprocess
import termios
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness import processes
from harness.inside import sh, until_sleepers
from harness.node import binary, environment
from harness.timing import FOREVER, PATIENCE_S, wait_until

PLATFORM_FAILED = 125
COUNT = ["sh", "-c", "echo ran >>/runs; wc -l </runs; cat; exit 3"]


@pytest.fixture
def label(node):
    label = f"test={uuid.uuid4().hex}"
    yield label
    node.cli("stop", "--label", label)


def detached(node, label, *options, command=()):
    return node.cli("run", "-d", "-l", label, *options, "debian", *command).stdout.strip()


def listed(node, label):
    return {item["id"]: item for item in json.loads(node.cli("ps", "--json", "-l", label).stdout)}


def states(node, label):
    return {id: item["state"] for id, item in listed(node, label).items()}


def logged(node, id):
    return [json.loads(line) for line in node.cli("log", "--json", id).stdout.splitlines()]


@contextmanager
def begin(node, *arguments, **options):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    env = environment(DSEC_ENDPOINT=node.endpoint)
    with subprocess.Popen([binary(), *arguments], env=env, **streams | options) as process:
        try:
            yield process
        finally:
            process.kill()


def next_sleeper(node, other_than=None):
    def sleepers():
        pids = node.enclosure.pids() - {other_than}
        return [pid for pid in pids if processes.read(pid, "cmdline") == f"sleep\0{FOREVER}\0"]

    [pid] = wait_until(sleepers, "a command sleeps")
    return pid


def test_run_takes_the_options_of_a_rollout(node, label):
    options = ["--ttl-paused-stop", "77", "--latency-sensitive", "--worker"]
    plain, special = detached(node, label), detached(node, label, *options)
    infos = listed(node, label)
    fields = "latency_sensitive", "worker"
    assert [infos[plain][field] for field in fields] == [False, False]
    assert [infos[special][field] for field in fields] == [True, True]
    assert infos[special]["ttl_paused_stop_s"] == 77


def test_run_with_a_key_makes_one_sandbox_and_starts_one_command(node, label):
    command = ["--", "sh", "-c", "echo ran >>/runs"]
    [id] = {detached(node, label, "--key", label, command=command) for _ in range(3)}
    assert list(listed(node, label)) == [id]
    assert len(logged(node, id)) == 1


def test_the_log_has_the_output_and_the_end_of_a_detached_command(node, label):
    script = "until [ -e /go ]; do sleep 0.02; done; echo boom >&2; exit 3"
    id = detached(node, label, command=["--", "sh", "-c", script])
    node.cli("exec", id, "touch", "/go")
    wait_until(lambda: "exited (3)" in node.cli("log", id).stdout, "it has ended")
    assert node.cli("log", id).stdout.count("boom") == 2


def test_exec_with_a_key_runs_once_and_replays_after_the_end(node, label):
    id = detached(node, label)

    def count(key, input="in", expect=3):
        return node.cli("exec", "-i", "--key", key, id, "--", *COUNT, input=input, expect=expect)

    assert [count(key).stdout for key in "aaba"] == ["1\nin", "1\nin", "2\nin", "1\nin"]
    assert "key" in count("a", input="other", expect=PLATFORM_FAILED).stderr
    assert "key" in node.cli("exec", "--key", "a", id, "true", expect=PLATFORM_FAILED).stderr
    node.cli("stop", id)
    assert count("b").stdout == "2\nin"
    count("c", expect=PLATFORM_FAILED)


async def test_a_keyed_exec_runs_on_when_interrupted_and_is_joined(node, sandbox):
    script = f"echo ran >>/runs; sleep {FOREVER}; cat /runs"
    arguments = "exec", "--key", "k", sandbox.id[:12], "--", "sh", "-c", script
    with begin(node, *arguments) as first:
        await until_sleepers(sandbox, 1)
        first.send_signal(signal.SIGTERM)
        first.wait(PATIENCE_S)
    with begin(node, *arguments) as second:
        await sh(sandbox, "pkill -x sleep")
        assert (second.communicate(timeout=PATIENCE_S)[0], second.returncode) == (b"ran\n", 0)


def test_pause_and_resume_by_id_and_by_label(node, label):
    first, second = detached(node, label), detached(node, label)
    done = node.cli("pause", first[:12])
    assert done.stdout.startswith(f"{first[:12]}: reclaimed ")
    has_swap = len(Path("/proc/swaps").read_text().splitlines()) > 1
    assert ("no swap" in done.stderr) != has_swap
    assert "paused" in node.cli("ps", "-l", label).stdout
    for looking in ["log", first], ["top", "--interval", "0.01", "-l", label]:
        node.cli(*looking)
    assert states(node, label) == {first: "paused", second: "running"}

    assert node.cli("pause", "-l", label).stdout.startswith("paused 2: reclaimed ")
    assert node.cli("resume", second[:12]).stdout == f"{second[:12]}\n"
    assert states(node, label) == {first: "paused", second: "running"}
    assert node.cli("resume", "-l", label).stdout == "resumed 1\n"
    assert set(states(node, label).values()) == {"running"}


def test_pause_goes_on_past_an_unknown_id_and_exec_resumes(node, label):
    id = detached(node, label)
    assert "'nothing'" in node.cli("pause", "nothing", id, expect=1).stderr
    assert states(node, label) == {id: "paused"}
    assert node.cli("exec", id, "echo", "awake").stdout == "awake\n"
    assert states(node, label) == {id: "running"}


@pytest.mark.parametrize("command", ["pause", "resume"])
def test_pause_and_resume_need_a_selection(node, command):
    assert "IDS" in node.cli(command, expect=2).stderr


async def test_log_has_each_command_with_its_result_after_the_end(node, sandbox):
    await sandbox.run_shell(r"printf 'A\377\000B'; echo é >&2; exit 3", key="k", cwd="/tmp")
    await sandbox.run(["sleep", FOREVER], timeout=0.05, env={"A": "1"})
    await sandbox.run_shell("seq 300000")
    node.cli("exec", sandbox.id, "echo", "streamed")
    await sandbox.stop()

    odd, late, long, streamed = steps = logged(node, sandbox.id)
    assert [step["number"] for step in steps] == [1, 2, 3, 4]
    assert (odd["key"], odd["cwd"], odd["status"], odd["exit_code"]) == ("k", "/tmp", "exited", 3)
    assert base64.b64decode(odd["stdout_base64"]) == b"A\xff\0B"
    assert (odd["stdout"], odd["stderr"], "stderr_base64" in odd) == ("A\ufffd\0B", "é\n", False)
    assert (late["key"], late["argv"], late["env"]) == (None, ["sleep", FOREVER], {"A": "1"})
    assert (late["status"], late["timeout_s"], late["error"]) == ("timed_out", 0.05, None)
    assert long["stdout"] == "".join(f"{number + 1}\n" for number in range(300000))
    assert (streamed["streamed"], streamed["stdout"]) == (True, "streamed\n")
    assert logged(node, sandbox.id[:12]) == steps


async def test_log_shows_a_running_command_and_then_its_fault(node, sandbox):
    with begin(node, "exec", "--key", "k", sandbox.id, "sleep", FOREVER) as process:
        [step] = wait_until(lambda: logged(node, sandbox.id[:12]), "the command is logged")
        assert (step["status"], step["error"]) == (None, None)
        assert "running" in node.cli("log", sandbox.id).stdout
        await sandbox.stop()
        assert process.wait(PATIENCE_S) == PLATFORM_FAILED
    [step] = logged(node, sandbox.id)
    assert (step["status"], step["error"]["kind"]) == (None, "SandboxNotFound")


async def test_log_is_harmless_to_a_terminal(node, sandbox):
    noise = "\x1b[2J\r\x7f\x9b\u202e\u2028"
    await sandbox.run(["printf", rf"{noise}\377\n#2 é\tend"], key=noise)
    await sandbox.run_shell("echo one >&2\necho two >&2")
    text = node.cli("log", sandbox.id, text=False).stdout.decode()
    assert r"| \x1b[2J\r\x7f\u{9b}\u{202e}\u{2028}\xff" + "\n| #2 é\tend\n" in text
    assert "$ echo one >&2\n$ echo two >&2\n! one\n! two\n" in text
    assert sum(line.startswith("#") for line in text.splitlines()) == 2
    lines = node.cli("log", "--json", sandbox.id, text=False).stdout.decode()
    assert not set(text + lines) & set(noise) - set("[2J")
    assert json.loads(lines.splitlines()[0])["key"] == noise


async def test_top_puts_the_busiest_first(node, create):
    labels = {"top": uuid.uuid4().hex}
    idle, large, busy = [await create(labels=labels) for _ in range(3)]
    await sh(large, "head -c 48M /dev/zero >/dev/shm/held")
    await sh(busy, "sh -c 'while :; do :; done' >/dev/null 2>&1 &")
    top = "top", "-l", f"top={labels['top']}"

    report = json.loads(node.cli(*top, "--json").stdout)
    rows = {row["id"]: row for row in report["sandboxes"]}
    assert (next(iter(rows)), len(rows)) == (busy.id, 3)
    assert rows[busy.id]["cpu_cores"] > rows[idle.id]["cpu_cores"]
    assert rows[large.id]["memory_bytes"] >= 48 << 20
    assert rows[busy.id]["pids"] > rows[idle.id]["pids"]
    assert report["node"]["seats"] >= report["node"]["seats_taken"] >= 3
    for part in "memory", "disk":
        assert report["node"][f"{part}_size_bytes"] > report["node"][f"{part}_available_bytes"] > 0

    text = node.cli(*top, "--sort", "memory", "-n", "1", "--interval", "0.01").stdout
    assert "3 sandboxes use" in text and "\x1b" not in text
    assert text.splitlines()[-1].startswith(large.id[:12]) and busy.id[:12] not in text


async def test_top_refreshes_within_its_terminal(node, create):
    for _ in range(3):
        await create()
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", 9, 100, 0, 0))
    try:
        with begin(node, "top", "--interval", "0.01", stdout=terminal):
            seen = b""
            while seen.count(b"\x1b[H") < 3:
                assert select.select([screen], [], [], PATIENCE_S)[0], seen
                seen += os.read(screen, 4096)
        assert [page.count(b"\n") for page in seen.split(b"\x1b[H")[1:3]] == [8, 8]
        with begin(node, "top", "--once", "--interval", "0.01", stdout=terminal) as once:
            assert once.wait(PATIENCE_S) == 0
    finally:
        os.close(screen)
        os.close(terminal)


def test_a_keyed_exec_outlives_the_engine_and_a_streamed_one_fails(new_node):
    node = new_node().start()
    id = detached(node, "a=b")
    script = f"echo ran >>/runs; sleep {FOREVER}; cat /runs"
    with (
        begin(node, "exec", "--key", "k", id, "--", "sh", "-c", script) as keyed,
        begin(node, "run", "debian", "--", "sh", "-c", "echo up; sleep 1000") as streamed,
    ):
        sleeper = next_sleeper(node)
        assert streamed.stdout.readline() == b"up\n"
        os.kill(node.engine, signal.SIGKILL)
        assert streamed.wait(PATIENCE_S) == PLATFORM_FAILED
        os.kill(sleeper, signal.SIGKILL)
        assert (keyed.communicate(timeout=PATIENCE_S)[0], keyed.returncode) == (b"ran\n", 0)


def test_run_does_not_wait_for_a_node_that_has_stopped(new_node):
    node = new_node().start()
    with begin(node, "run", "debian", "--", "sleep", FOREVER) as process:
        next_sleeper(node)
        node.stop()
        assert process.wait(PATIENCE_S) == PLATFORM_FAILED
    assert "cannot reach" in node.cli("ps", expect=1).stderr


def test_a_build_starts_its_step_over_after_a_restart(new_own_node, tmp_path):
    node = new_own_node().start()
    steps = ["FROM debian", "RUN echo first >/runs", f"RUN echo second >>/runs; sleep {FOREVER}; :"]
    (tmp_path / "Dockerfile").write_text("\n".join(steps))
    with begin(node, "image", "build", tmp_path, "built") as build:
        first = next_sleeper(node)
        os.kill(node.engine, signal.SIGKILL)
        os.kill(next_sleeper(node, other_than=first), signal.SIGKILL)
        assert build.wait(PATIENCE_S) == 0, build.stderr.read()
    assert node.cli("ps", "-q").stdout == ""
    assert node.cli("run", "built", "cat", "/runs").stdout == "first\nsecond\n"
