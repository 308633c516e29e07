"""A timeout counts only the time in which the platform did not hold the sandbox back."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager, suppress

import pytest
from harness.census import MIB
from harness.fncalls import call, call_containers
from harness.inside import sh
from harness.stores import gated, md5, noise
from harness.timing import FOREVER, PATIENCE_S, eventually, scaled

from libdsec import DSecError, ServiceError

SPIN = "while :; do :; done"
DATA = noise(1, 8 * MIB)

# Answers with the checksum of /data, once the file /hold has gone.
SERVER = """
import hashlib, http.server, os, time
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        open("/asked", "w")
        while os.path.exists("/hold"): time.sleep(0.02)
        digest = hashlib.md5(open("/data", "rb").read()).hexdigest()
        self.send_response(200); self.end_headers(); self.wfile.write(digest.encode())
server = http.server.HTTPServer(("127.0.0.1", 8000), Handler)
print("listening", flush=True)
server.serve_forever()
"""


def work(seconds):
    return (
        f"import time\nend = time.process_time() + {seconds}\nwhile time.process_time() < end: pass"
    )


def on_one_core(*argv):
    return ["taskset", "-c", str(min(os.sched_getaffinity(0))), *argv]


@pytest.fixture
def store(own_store):
    own_store.add("data", {"data": DATA})
    return own_store


@asynccontextmanager
async def serving(sandbox):
    async with await sandbox.start(["python3", "-c", SERVER]) as server:
        await anext(server)
        yield


@pytest.mark.slow
@pytest.mark.containers_only
@pytest.mark.parametrize("count", [16, 60])
async def test_a_crowd_that_needs_a_second_each_meets_a_timeout_of_five(create, count):
    sandboxes = [await create() for _ in range(count)]
    calls = (sandbox.run(["python3", "-c", work(1)], timeout=scaled(5)) for sandbox in sandboxes)
    assert {(it.status, it.exit_code) for it in await asyncio.gather(*calls)} == {("exited", 0)}


@pytest.mark.lab
@pytest.mark.containers_only
async def test_a_crowd_on_one_core_gives_the_results_of_an_idle_node(create):
    sandboxes = [await create() for _ in range(16)]
    programs = [work(scaled(0.25))] * 14 + ["while True: pass", "import time; time.sleep(1e5)"]
    calls = (
        sandbox.run(on_one_core("python3", "-c", program), timeout=scaled(1.25))
        for sandbox, program in zip(sandboxes, programs, strict=True)
    )
    *correct, endless, asleep = await asyncio.gather(*calls)
    assert {(result.status, result.exit_code) for result in correct} == {("exited", 0)}
    assert max(result.stalled_seconds for result in correct) > scaled(1.25)
    assert (endless.status, asleep.status) == ("timed_out", "timed_out")
    assert endless.cpu_seconds > scaled(0.8)


@pytest.mark.containers_only
@pytest.mark.slow
async def test_a_session_is_timed_as_fairly(create):
    shells = [await (await create()).session() for _ in range(12)]
    script = " ".join(on_one_core("python3", "-c", f"'{work(scaled(0.25))}'"))
    results = await asyncio.gather(*(sh.run_shell(script, timeout=scaled(1.25)) for sh in shells))
    assert {(result.status, result.exit_code) for result in results} == {("exited", 0)}


@pytest.mark.parametrize(
    "kind", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("microvm", "fullvm")]
)
async def test_a_vm_beside_busy_sandboxes_is_timed_fairly(request, new_node, launchers, kind):
    if kind == "fullvm":
        request.getfixturevalue("debian_disk")
    async with new_node().start().client() as client:
        vm = await launchers[kind](client)
        # A guest's own count of CPU time includes the host's waits, so the work is a fixed amount.
        script = "for ((n = 0; n < 5000; n++)); do :; done"
        timeout = 3 * max([(await vm.run_shell(script)).duration for _ in range(2)])
        for _ in range(5 * len(os.sched_getaffinity(0))):
            await sh(await launchers["container"](client), f"({SPIN}) &>/dev/null &")
        correct, endless = [await vm.run_shell(it, timeout=timeout) for it in (script, SPIN)]
        assert (correct.status, endless.status) == ("exited", "timed_out")
        assert correct.stalled_seconds > correct.duration / 2


@pytest.mark.lab
@pytest.mark.containers_only
async def test_function_calls_beside_busy_sandboxes_are_timed_fairly(new_node, launch):
    async with new_node(**{"fncall.max_running": 4}).start().client() as client:
        await call(client, "pass")
        for _ in range(3 * len(os.sched_getaffinity(0))):
            await sh(await launch(client, latency_sensitive=True), f"({SPIN}) &>/dev/null &")
        programs = [work(scaled(0.25))] * 3 + ["import time; time.sleep(1e5)"]
        results = await asyncio.gather(*(call(client, it, timeout=scaled(1.5)) for it in programs))
        assert [result.status for result in results] == ["exited"] * 3 + ["timed_out"]


@pytest.mark.parametrize(
    ("limit", "script"),
    [
        (0.2, SPIN),
        (1, f"for n in $(seq 16); do ({SPIN}) & done; wait"),
        (2, f"taskset -pc 0 $$; for n in $(seq 16); do ({SPIN}) & done; wait"),
        (2, "while :; do sleep 0.001; done"),
        (2, "kill -STOP $$"),
        (2, "while :; do dd if=/dev/zero of=/f bs=1M count=1 oflag=direct status=none; done"),
    ],
)
async def test_what_a_sandbox_does_to_itself_counts(create, limit, script):
    result = await (await create(cpu_cores_limit=limit)).run_shell(script, timeout=scaled(1))
    assert result.status == "timed_out"


@pytest.mark.containers_only
async def test_thousands_of_threads_do_not_put_off_a_timeout(create):
    sandbox = await create()
    code = "from threading import *\nfor _ in range(3000): Thread(target=Event().wait).start()"
    async with await sandbox.start(["python3", "-uc", code + "\nprint(1)"]) as crowd:
        await anext(crowd)
        assert (await sandbox.run(["sleep", "2.5"], timeout=0.5)).status == "timed_out"


async def test_a_function_call_that_is_kept_from_its_input_gets_it_all(new_node):
    node, data = new_node().start(), noise(2, 4 * MIB)
    code = "import hashlib, sys; print(hashlib.md5(sys.stdin.buffer.read()).hexdigest())"
    async with node.client() as client:
        await call(client, "pass")
        # For one of these, the socket fills up just as the step's clock starts.
        for size in range(200 << 10, 400 << 10, 40 << 10):
            stopped = await eventually(lambda: call_containers(node), "one is spare")
            send(stopped, signal.SIGSTOP)
            calling = asyncio.create_task(call(client, code, stdin=data[:size]))
            await asyncio.sleep(0.2)
            send(stopped, signal.SIGCONT)
            assert (await calling).text.strip() == md5(data[:size])


async def test_a_function_calls_late_output_waits_for_a_core(new_node, launchers):
    # The child has only a little to do, and stays alive with the pipe afterwards.
    child = work(0.05) + "\nprint('PASSED', flush=True); time.sleep(1e5)"
    code = f"import os\nif os.fork() == 0: exec({child!r})"
    async with new_node().start().client() as client:
        await call(client, "pass")
        for _ in range(5 * len(os.sched_getaffinity(0))):
            await sh(await launchers["container"](client), f"({SPIN}) &>/dev/null &")
        result = await call(client, code)
        assert (result.status, result.text) == ("exited", "PASSED\n")


def send(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


async def test_a_stalled_store_does_not_use_up_a_timeout(store, new_own_node, launch):
    with gated(store.blob("data")) as gate:
        async with new_own_node().start().client() as client:
            reader, server, looper = [await launch(client, "data") for _ in range(3)]
            await sh(reader, "md5sum /etc/passwd")
            await sh(looper, "sleep 0")
            async with serving(server):
                gate.shut()
                reading = asyncio.create_task(reader.run(["md5sum", "/data"], timeout=scaled(1)))
                asking = asyncio.create_task(server.http(8000, "GET", "/", timeout=scaled(1)))
                await eventually(lambda: gate.held, "a read has reached the store")
                try:
                    # A neighbour's wait is no excuse.
                    assert (await looper.run_shell(SPIN, timeout=scaled(1))).status == "timed_out"
                    assert (await looper.run_shell("sleep 1.5; exit 1")).exit_code == 1
                    asleep = await looper.run_shell(f"sleep {FOREVER}", timeout=scaled(0.3))
                    assert asleep.status == "timed_out"
                finally:
                    gate.open()
                result = await reading
                assert result.text.split()[0] == md5(DATA) and result.stalled_seconds > scaled(1)
                assert (await asking).text == md5(DATA)


async def test_an_endless_loop_that_reads_from_a_slow_store_times_out(store, new_own_node, launch):
    async def trickle():
        while True:
            gate.shut()
            await asyncio.sleep(0.02)
            gate.open()

    with gated(store.blob("data")) as gate:
        async with new_own_node().start().client() as client:
            sandbox, slow = await launch(client, "data"), asyncio.create_task(trickle())
            try:
                script = f"cat /data >/dev/null & {SPIN}"
                assert (await sandbox.run_shell(script, timeout=scaled(1))).status == "timed_out"
            finally:
                slow.cancel()
                gate.open()


async def test_a_programs_own_deadline_in_an_outage_is_no_result(store, new_own_node, launch):
    async def recover():
        await asyncio.sleep(scaled(4))
        gate.open()

    with gated(store.blob("data")) as gate:
        async with new_own_node().start().client() as client:
            sandbox, bystander = await launch(client, "data"), await launch(client, "data")
            await sh(sandbox, "timeout 100 cat /etc/passwd")
            gate.shut()
            recovery = asyncio.create_task(recover())
            with pytest.raises(DSecError, match="image store") as raised:
                await sandbox.run_shell(f"timeout {scaled(2)} cat /data >/dev/null")
            await recovery
            assert raised.value.blame == "platform"
            assert (await sh(bystander, "md5sum /data")).split()[0] == md5(DATA)


async def test_nor_is_it_one_between_two_calls_on_an_interactive_command(
    store, new_own_node, launch
):
    script = "until [ -e /go ]; do sleep 0.02; done; cat /data >/dev/null; exit 1"
    with gated(store.blob("data")) as gate:
        async with new_own_node().start().client() as client:
            sandbox = await launch(client, "data")
            session = await sandbox.session()
            await sh(sandbox, "cat /etc/passwd; sleep 0")
            assert (await session.interact(script, timeout=0.1)).status == "running"
            gate.shut()
            await sandbox.write_file("/go", b"")
            await eventually(lambda: gate.held, "a read has reached the store")
            await asyncio.sleep(scaled(4))
            gate.open()
            await sh(sandbox, "cat /data >/dev/null")
            with pytest.raises(DSecError, match="image store"):
                await session.wait()


async def test_an_outage_does_not_concern_a_program_at_its_prompt(store, new_own_node, launch):
    with gated(store.blob("data")) as gate:
        async with new_own_node().start().client() as client:
            sandbox = await launch(client, "data")
            session = await sandbox.session()
            assert (await session.interact("cat")).status == "waiting"
            gate.shut()
            reading = asyncio.create_task(sh(sandbox, "cat /data >/dev/null"))
            await eventually(lambda: gate.held, "a read has reached the store")
            await asyncio.sleep(scaled(2))
            gate.open()
            await reading
            assert (await session.send("here")).text == "here\n"


async def test_a_pause_does_not_use_up_the_timeout_of_a_request(store, new_own_node, launch):
    async with new_own_node().start().client() as client:
        sandbox = await launch(client, "data")
        await sh(sandbox, "touch /hold; md5sum /data")
        async with serving(sandbox):
            asking = asyncio.create_task(sandbox.http(8000, "GET", "/", timeout=scaled(3)))
            await sh(sandbox, "until [ -e /asked ]; do sleep 0.02; done")
            await sandbox.pause()
            await asyncio.sleep(scaled(3.5))
            await sh(sandbox, "rm /hold")
            assert (await asyncio.wait_for(asking, PATIENCE_S)).text == md5(DATA)

            await sh(sandbox, "touch /hold")
            with pytest.raises(ServiceError) as raised:
                await sandbox.http(8000, "GET", "/", timeout=0.2)
            assert raised.value.blame == "workload"
