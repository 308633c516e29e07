"""A client where trainers put one: in threads, forks, and one event loop after another."""

import asyncio
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness.inside import COUNT_SLEEPERS, until_sleepers
from harness.node import run
from harness.processes import in_forked_child
from harness.timing import FOREVER, PATIENCE_S, scaled, wait_until

from libdsec import DSecContainerRunArgs, DSecError, DSecWarning, KeyConflict, SandboxNotFound, sync

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def blocking_client(node):
    with sync.DSecClient(node.endpoint) as client:
        yield client


@pytest.fixture
def blocking(blocking_client, sandbox):
    return blocking_client.attach(sandbox.id)


def wait_for_sleepers(sandbox, count):
    wait_until(lambda: int(sandbox.run(COUNT_SLEEPERS).text) == count, f"{count} commands sleep")


@contextmanager
def signalled_once_it_sleeps(node, sandbox, handler):
    """Runs `handler` on the main thread, while that waits for a command that has started."""

    def send():
        with sync.DSecClient(node.endpoint) as watcher:
            wait_for_sleepers(watcher.attach(sandbox.id), 1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, handler)
    sender = threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, previous)


def test_the_example_of_a_tree_search(node):
    done = run([sys.executable, EXAMPLES / "tree_search.py"], env={"DSEC_ENDPOINT": node.endpoint})
    assert done.stdout.startswith("solved by /fill/1 /pour/1 /empty/0 /pour/1 /fill/1 /pour/1\n")


def test_a_whole_rollout_without_await(blocking_client, tmp_path):
    client, labels = blocking_client, {"test": tmp_path.name}
    (tmp_path / "input").write_text("one two")
    args = DSecContainerRunArgs("debian", workdir="/job", labels=labels)
    threads = threading.active_count()
    with client.run_container(args, timeout=PATIENCE_S) as sandbox:
        assert [each.id for each in client.list(labels=labels)] == [sandbox.info().id]
        sandbox.upload(tmp_path / "input", "input")
        sandbox.write_file("count", "#!/bin/sh\nwc -w <input >output", mode=0o755)
        assert sandbox.run_shell("./count").exit_code == 0
        assert sandbox.read_file("output") == b"2\n"
        sandbox.download("output", tmp_path / "output")
        with pytest.raises(FileNotFoundError):
            sandbox.read_file("absent")
        with sandbox.start(["cat"], stdin=True) as process:
            process.write("echo")
            assert next(process) == ("stdout", b"echo")
        assert process.wait().exit_code == 137

    assert (tmp_path / "output").read_text() == "2\n"
    assert client.stop(labels=labels) == 0
    assert threading.active_count() == threads


def test_a_warning_points_at_the_callers_line(blocking_client):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DSecWarning)
        args = DSecContainerRunArgs("debian", network_rules={"pypi": True})
        blocking_client.run_container(args).stop()
    assert [warning.filename for warning in caught if warning.category is DSecWarning] == [__file__]


async def test_blocking_calls_work_inside_an_event_loop(blocking):
    assert blocking.run(["echo", "inside"]).text == "inside\n"


def test_many_threads_share_a_client_and_none_waits_for_another(blocking):
    def echo(number):
        data = bytes([number]) * number * 10_000
        return blocking.run(["cat"], stdin=data, timeout=PATIENCE_S).stdout == data

    with ThreadPoolExecutor(17) as pool, blocking.start(["sleep", FOREVER]) as process:
        waiting = pool.submit(process.wait)
        assert all(pool.map(echo, range(128)))
        process.kill()
        assert waiting.result().exit_code == 137


def test_one_thread_writes_while_another_reads(blocking):
    def write():
        process.write(data)
        process.close_stdin()

    data = bytes(range(251)) * 100_000
    with ThreadPoolExecutor(1) as pool, blocking.start(["cat"], stdin=True) as process:
        writing = pool.submit(write)
        echoed = b"".join(output.data for output in process)
        writing.result()
    assert echoed == data


def test_a_write_is_sent_without_a_later_call(node, blocking):
    process = blocking.start(f"head -c 500000 >/dev/null; exec sleep {FOREVER}", stdin=True)
    process.write(bytes(500_000))
    with sync.DSecClient(node.endpoint) as watcher:
        wait_for_sleepers(watcher.attach(blocking.id), 1)


def test_a_keyboard_interrupt_cancels_only_its_call(node, blocking):
    bystander = blocking.start(["cat"], stdin=True)
    with (
        signalled_once_it_sleeps(node, blocking, signal.default_int_handler),
        pytest.raises(KeyboardInterrupt),
    ):
        blocking.run(["sleep", FOREVER])
    wait_for_sleepers(blocking, 0)
    bystander.close_stdin()
    assert bystander.wait().exit_code == 0


def test_a_signal_handler_may_make_calls(node, blocking):
    with (
        signalled_once_it_sleeps(node, blocking, lambda *_: blocking.stop()),
        pytest.raises(SandboxNotFound),
    ):
        blocking.run(["sleep", FOREVER])


def test_closing_from_another_thread_ends_a_blocking_call(blocking_client, blocking):
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(blocking.run, ["sleep", FOREVER])
        wait_for_sleepers(blocking, 1)
        blocking_client.close()
        with pytest.raises(DSecError, match="closed"):
            call.result(PATIENCE_S)
    blocking_client.open()
    wait_for_sleepers(blocking, 0)


async def test_closing_cancels_the_calls_in_flight(client, sandbox):
    call = asyncio.create_task(sandbox.run(["sleep", FOREVER]))
    await until_sleepers(sandbox, 1)
    await client.close()
    with pytest.raises(DSecError, match="closed") as raised:
        await call
    assert not raised.value.retryable
    await client.open()
    await until_sleepers(sandbox, 0)


async def test_closing_spares_a_keyed_command(client, sandbox):
    script = f"echo once >>/ran; sleep {FOREVER}; cat /ran"
    keyed = asyncio.create_task(sandbox.run_shell(script, key="spared"))
    unkeyed = asyncio.create_task(sandbox.run(["sleep", FOREVER]))
    await until_sleepers(sandbox, 2)
    await client.close()
    for call in keyed, unkeyed:
        with pytest.raises(DSecError, match="closed"):
            await call
    await client.open()
    await until_sleepers(sandbox, 1)
    await sandbox.run(["pkill", "--exact", "sleep"])
    assert (await sandbox.run_shell(script, key="spared")).text == "once\n"


async def test_cancelling_a_task_kills_a_keyed_command(sandbox):
    call = asyncio.create_task(sandbox.run(["sleep", FOREVER], key="cancelled"))
    await until_sleepers(sandbox, 1)
    call.cancel()
    await until_sleepers(sandbox, 0)
    [step] = [step for step in await sandbox.trajectory() if step.key]
    assert step.result is None
    assert isinstance(step.error, DSecError)


@pytest.mark.filterwarnings("ignore:latency_sensitive")
def test_keys_pauses_and_steps_without_await(blocking_client, tmp_path):
    client, labels = blocking_client, {"test": tmp_path.name}
    args = DSecContainerRunArgs("debian", labels=labels, ttl_paused_stop=77, latency_sensitive=True)
    with client.run_container(args, key=str(tmp_path)) as sandbox:
        assert client.run_container(args, key=str(tmp_path)).id == sandbox.id
        info = sandbox.info()
        assert (info.ttl_paused_stop, info.latency_sensitive, info.worker) == (77, True, False)
        options = {"cwd": "/etc", "env": {"A": "b"}, "user": "nobody", "timeout": PATIENCE_S}
        first = sandbox.run(["cat"], stdin="one", key="first", **options)
        assert sandbox.run(["cat"], stdin=b"one", key="first", **options) == first
        with pytest.raises(KeyConflict):
            sandbox.run(["cat"], stdin="two", key="first", **options)
        assert client.pause(labels=labels).count == 1
        assert sandbox.info().state == "paused"
        sandbox.resume()
        second = sandbox.session().run_shell("echo two >&2; false")

    one, two = client.trajectory(sandbox.id)
    assert (one.number, one.key, one.argv, one.script) == (1, "first", ("cat",), None)
    assert {name: getattr(one, name) for name in options} == options
    assert (two.number, two.key, two.argv, two.script) == (2, None, None, "echo two >&2; false")
    assert (one.result, two.result, one.error, one.incomplete) == (first, second, None, False)
    assert (one.session, type(two.session)) == (None, int)
    assert info.created_at <= one.started_at <= two.started_at


def test_a_forked_child_makes_up_keys_of_its_own(blocking):
    def append():
        return blocking.run_shell("echo >>/ran; wc -l </ran").text

    assert [append(), in_forked_child(append), in_forked_child(append), append()] == [
        f"{count}\n" for count in range(1, 5)
    ]


def test_a_forked_child_gets_a_connection_of_its_own(sandbox, blocking):
    def in_child():
        from_async = asyncio.run(sandbox.run(["echo", "async"])).text
        with pytest.raises(DSecError, match="fork"):
            process.wait()
        return from_async + blocking.run(["echo", "sync"]).text

    process = blocking.start(["cat"], stdin=True)
    assert in_forked_child(in_child) == "async\nsync\n"
    process.write("the parent's")
    process.close_stdin()
    assert process.wait().text == "the parent's"


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_one_event_loop_after_another(node, blocking):
    client = node.client()
    sandbox = asyncio.run(client.attach(blocking.id))
    for word in "first", "second":
        assert asyncio.run(sandbox.run(["printf", word], timeout=scaled(10))).text == word
    asyncio.run(client.close())
