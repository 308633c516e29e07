"""A lost connection or a killed engine costs a call nothing but time."""

import asyncio
import os
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from harness.census import assert_returns_to, settled_census
from harness.inside import sh, until_sleepers
from harness.relay import DOWN, UP, relay_to
from harness.timing import FOREVER, eventually, scaled

import libdsec
from libdsec import DSecContainerRunArgs, DSecError, DSecFnCallArgs, Unavailable, sync

# Several frames long, so that a cut can fall inside it.
DATA = bytes(range(251)) * 800
UNTIL_GO = "until [ -e /go ]; do sleep 0.02; done"


class OnThreads:
    """Gives a blocking handle the async interface, so that one test serves both."""

    def __init__(self, handle):
        self._handle = handle

    def __getattr__(self, name):
        async def call(*arguments, **keywords):
            value = await asyncio.to_thread(member, *arguments, **keywords)
            is_handle = isinstance(value, sync.Sandbox | sync.Session | sync.Process)
            return OnThreads(value) if is_handle else value

        member = getattr(self._handle, name)
        return call if callable(member) else member


@pytest.fixture(params=["async", "sync"])
async def connect(request):
    async def connect(endpoint, **options):
        if request.param == "async":
            clients.append(libdsec.DSecClient(endpoint, **options))
        else:
            clients.append(OnThreads(sync.DSecClient(endpoint, **options)))
        await clients[-1].open()
        return clients[-1]

    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(256))
    clients = []
    yield connect
    for client in clients:
        await client.close()


@pytest.fixture
async def relay(node, tmp_path):
    async with relay_to(node, tmp_path / "relay") as relay:
        yield relay


async def relayed(connect, relay, sandbox, **options):
    return await (await connect(relay.endpoint, **options)).attach(sandbox.id)


async def commands(client, sandbox, folder):
    assert (await sandbox.run_shell("echo a >>/ran; cat", stdin=DATA)).stdout == DATA
    assert (await sandbox.run_shell("echo b >>/ran; cat", stdin=DATA, key="b")).stdout == DATA
    shell = await sandbox.session()
    assert (await shell.run_shell("echo c >>/ran; echo $((++calls))")).text == "1\n"
    assert (await shell.run_shell("cat /ran; echo $((++calls))")).text == "a\nb\nc\n2\n"
    await shell.close()
    steps = await sandbox.trajectory()
    assert [step.result.stdout for step in steps] == [DATA, DATA, b"1\n", b"a\nb\nc\n2\n"]
    assert [step.session for step in steps] == [None, None, *[steps[2].session] * 2]


async def files(client, sandbox, folder):
    await sandbox.write_file("/job/data", DATA)
    assert await sandbox.read_file("/job/data") == DATA
    await sandbox.download("/job", folder)
    await sandbox.upload(folder, "/again")
    assert await sandbox.read_file("/again/data") == DATA


async def lifecycle(client, sandbox, folder):
    assert (await sandbox.pause()).count == 1
    await sandbox.resume()
    info = await sandbox.info()
    assert info.state == "running"
    copies = await sandbox.fork(2)
    listed = await client.list(labels=info.labels)
    assert sorted(each.id for each in listed) == sorted(each.id for each in [sandbox, *copies])
    await client.stop(labels=info.labels)


async def function_call(client, sandbox, folder):
    args = DSecFnCallArgs(
        "debian", "cat; echo a >>out", language="bash", stdin=DATA, fetch_files=["out"]
    )
    result = await client.run_fncall(args)
    assert (result.stdout, result.files) == (DATA, {"out": b"a\n"})


@pytest.mark.parametrize("direction", [UP, DOWN])
@pytest.mark.parametrize("work", [commands, files, lifecycle, function_call])
async def test_a_cut_at_every_frame(connect, relay, client, tmp_path, work, direction):
    through_relay = await connect(relay.endpoint)
    for frame in count():
        labels = {"test": uuid.uuid4().hex}
        relay.cut_at_frame(direction, frame)
        sandbox = await through_relay.run_container(DSecContainerRunArgs("debian", labels=labels))
        await work(through_relay, sandbox, tmp_path / str(frame))
        await sandbox.stop()
        assert await client.list(labels=labels) == []
        if relay.cuts == frame:
            break
    assert frame > 4


async def test_a_create_whose_confirmation_was_lost_gives_a_live_sandbox(connect, relay):
    through_relay = await connect(relay.endpoint)
    relay.cut_at_frame(UP, 1)
    sandbox = await through_relay.run_container(DSecContainerRunArgs("debian"))
    assert relay.cuts == 1
    assert (await sandbox.run(["true"])).exit_code == 0
    await sandbox.stop()


async def test_many_calls_share_one_reconnect(connect, relay, sandbox):
    through_relay = await relayed(connect, relay, sandbox)
    relay.refusing = True
    relay.cut()
    calls = asyncio.gather(*(through_relay.info() for _ in range(200)))
    await eventually(lambda: relay.dials >= 8, "the client has backed off")
    relay.refusing, refused = False, relay.dials
    assert {info.id for info in await calls} == {sandbox.id}
    assert relay.dials == refused + 1 < 50


async def test_a_node_that_stays_away_is_unavailable(connect, relay, sandbox):
    through_relay = await relayed(connect, relay, sandbox, retry_timeout=scaled(0.5))
    call = asyncio.create_task(through_relay.run(["sleep", FOREVER]))
    await until_sleepers(sandbox, 1)
    relay.refusing = True
    relay.cut()
    with pytest.raises(Unavailable, match="retry_timeout") as raised:
        await call
    assert raised.value.retryable
    await until_sleepers(sandbox, 0)
    relay.refusing = False
    assert (await through_relay.run(["true"])).exit_code == 0


async def test_a_call_that_always_breaks_is_given_up(connect, relay, sandbox):
    through_relay = await relayed(connect, relay, sandbox, retry_timeout=scaled(0.5))
    relay.cuts_at = lambda direction, frame: direction == DOWN and b"poison" in frame
    with pytest.raises(Unavailable, match="retry_timeout"):
        await through_relay.run_shell("echo a >>/ran; echo poison")
    assert relay.cuts > 1
    assert await sandbox.read_file("/ran") == b"a\n"


async def test_a_retry_timeout_of_zero_repeats_nothing(connect, relay, sandbox):
    through_relay = await relayed(connect, relay, sandbox, retry_timeout=0)
    relay.cut_at_frame(DOWN, 0)
    with pytest.raises(Unavailable, match="was lost"):
        await through_relay.info()
    assert relay.dials == 1
    assert (await through_relay.info()).id == sandbox.id


async def test_a_repeat_that_comes_too_late_does_not_run_again(connect, relay, sandbox):
    through_relay = await relayed(connect, relay, sandbox)
    script = f"echo a >>/ran; sleep {FOREVER}"
    call = asyncio.create_task(through_relay.run_shell(script))
    await until_sleepers(sandbox, 1)
    relay.refusing = True
    relay.cut()
    await until_sleepers(sandbox, 0)
    relay.refusing = False
    with pytest.raises(DSecError):
        await call
    assert await sandbox.read_file("/ran") == b"a\n"


async def test_closing_ends_the_wait_for_a_node(connect, relay, sandbox):
    client = await connect(relay.endpoint, retry_timeout=int(FOREVER))
    relay.refusing = True
    relay.cut()
    call = asyncio.create_task(client.attach(sandbox.id))
    await eventually(lambda: relay.dials > 2, "the client is dialling")
    await client.close()
    with pytest.raises(DSecError, match="closed"):
        await call


async def test_a_streamed_process_is_not_repeated(connect, relay, sandbox):
    through_relay = await relayed(connect, relay, sandbox)
    process = await through_relay.start(f"echo a >>/ran; sleep {FOREVER}")
    await until_sleepers(sandbox, 1)
    relay.cut()
    with pytest.raises(libdsec.Disconnected, match="was lost") as lost:
        await process.wait()
    assert lost.value.blame == "platform"
    await until_sleepers(sandbox, 0)
    assert await through_relay.read_file("/ran") == b"a\n"


async def test_calls_in_flight_outlive_the_engine(connect, new_node):
    async def rollout():
        sandbox = await client.run_container(DSecContainerRunArgs("debian"))
        shell = await sandbox.session()
        for step in range(1, 11):
            runner = shell if step % 2 else sandbox
            result = await runner.run_shell("cat >>/ran; wc -c </ran", stdin=DATA)
            assert int(result.text) == step * len(DATA)
            progress.append(step)
        await sandbox.stop()

    node = new_node().start()
    client, progress = await connect(node.endpoint), []
    await rollout()
    baseline = await settled_census(node)
    waiter = await client.run_container(DSecContainerRunArgs("debian"))
    waiting = asyncio.create_task(sh(waiter, f"echo a >>/ran; {UNTIL_GO}; cat /ran"))

    rollouts = asyncio.gather(*(rollout() for _ in range(8)))
    for steps in 10, 30, 60:
        await eventually(lambda n=steps: len(progress) >= n or rollouts.done(), "steps are made")
        os.kill(node.engine, signal.SIGKILL)
        await client.list()
    await rollouts
    await waiter.write_file("/go", "")
    assert await waiting == "a"
    await waiter.stop()
    assert await client.list() == []
    await assert_returns_to(baseline, node)
