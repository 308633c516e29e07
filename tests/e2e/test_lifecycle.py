"""Making, finding and ending sandboxes."""

import asyncio
import time
import uuid
import warnings

import pytest
from harness.inside import sh, until_sleepers
from harness.timing import FOREVER, PATIENCE_S, eventually, scaled

from libdsec import DSecWarning, InvalidArgument, Overloaded, SandboxNotFound


@pytest.fixture
def job():
    return {"job": uuid.uuid4().hex}


async def ids(client, **filters):
    return {sandbox.id for sandbox in await client.list(**filters)}


async def until_gone(client, sandbox):
    async def gone():
        return sandbox.id not in await ids(client)

    await eventually(gone, "the sandbox has gone")


async def test_info_gives_what_was_asked_for(create, job):
    asked = {"memory_limit_mb": 300, "cpu_cores_limit": 1.5, "pids_limit": 99, "disk_limit_mb": 50}
    asked |= {"ttl_running_stop": 9000, "labels": job}
    before = time.time()
    sandbox = await create(**asked)
    info = await sandbox.info()

    assert {name: getattr(info, name) for name in asked} == asked
    assert (info.id, info.image, info.state, info.warnings) == (sandbox.id, "debian", "running", ())
    assert before - 1 <= info.created_at <= time.time() + 1


async def test_the_default_limits(sandbox):
    info = await sandbox.info()
    assert (info.memory_limit_mb, info.cpu_cores_limit, info.pids_limit) == (4096, 4, 4096)
    assert (info.disk_limit_mb, info.ttl_running_stop) == (8192 / 4, 3600)


async def test_info_counts_the_running_calls(sandbox):
    idle = (await sandbox.info()).running_calls
    async with await sandbox.start(["sleep", FOREVER]):
        assert (await sandbox.info()).running_calls == idle + 1


async def test_a_rule_that_allows_something_warns(create):
    with pytest.warns(DSecWarning, match="network") as caught:
        sandbox = await create(network_rules={"npm": False, "pypi": True})
    assert (await sandbox.info()).warnings == (str(caught[0].message),)
    assert (await (await create(network_rules={"npm": False})).info()).warnings == ()


async def test_a_warning_that_is_an_error_leaves_no_sandbox(client, create, job):
    with warnings.catch_warnings(), pytest.raises(DSecWarning):
        warnings.simplefilter("error", DSecWarning)
        await create(network_rules={"pypi": True}, labels=job)

    async def removed():
        return not await ids(client, labels=job)

    await eventually(removed, "the sandbox is removed")


async def test_a_sandbox_outlives_its_client(node, client, launch):
    async with node.client() as first:
        made = await launch(first)
        await sh(made, f"sleep {FOREVER} &")
    async with await client.attach(made.id) as attached:
        await until_sleepers(attached, 1)
    assert made.id not in await ids(client)


@pytest.mark.parametrize("id", ["0" * 32, "f" * 32, "short", ""])
async def test_attaching_to_what_never_existed(client, id):
    with pytest.raises(SandboxNotFound) as raised:
        await client.attach(id)
    assert not raised.value.retryable


async def test_stop_is_idempotent_and_later_calls_say_why(sandbox):
    await asyncio.gather(sandbox.stop(), sandbox.stop())
    await sandbox.stop()
    for call in (
        sandbox.info,
        lambda: sandbox.run(["true"]),
        lambda: sandbox.read_file("/etc/group"),
    ):
        with pytest.raises(SandboxNotFound, match="stopped"):
            await call()


async def test_a_call_in_flight_hears_of_the_stop(sandbox):
    call = asyncio.create_task(sandbox.run(["sleep", FOREVER]))
    await until_sleepers(sandbox, 1)
    await sandbox.stop()
    with pytest.raises(SandboxNotFound, match="stopped"):
        await call


async def test_labels_select_what_is_listed_and_stopped(client, create, job):
    red = [await create(labels=job | {"team": "red"}) for _ in range(5)]
    blue, unlabelled = await create(labels=job | {"team": "blue"}), await create()

    assert await ids(client) >= {blue.id, unlabelled.id}
    assert await ids(client, labels=job) == {sandbox.id for sandbox in [*red, blue]}
    assert await ids(client, labels=job | {"team": "blue"}) == {blue.id}
    assert await ids(client, labels=job | {"team": "green"}) == set()

    assert await client.stop(labels=job | {"team": "red"}) == 5
    assert await client.stop(labels=job | {"team": "red"}) == 0
    assert await ids(client, labels=job) == {blue.id}


async def test_stopping_by_no_labels_is_refused(client, sandbox):
    with pytest.raises(InvalidArgument, match="label"):
        await client.stop(labels={})
    assert sandbox.id in await ids(client)


@pytest.mark.lab
async def test_an_idle_sandbox_expires_though_a_service_runs(client, create):
    sandbox = await create(ttl_running_stop=scaled(0.5))
    await sh(sandbox, f"sleep {FOREVER} &")
    await until_gone(client, sandbox)
    with pytest.raises(SandboxNotFound, match=r"idle|ttl|time to live"):
        await sandbox.run(["true"])


async def test_a_running_command_is_not_idleness(client, create):
    sandbox = await create(ttl_running_stop=scaled(0.7))
    assert await sh(sandbox, f"sleep {scaled(1.2)}; echo alive") == "alive"
    for _ in range(5):
        await asyncio.sleep(scaled(0.2))
        await sh(sandbox, "true")
    await until_gone(client, sandbox)


async def test_a_burst_beyond_capacity_queues_until_its_timeout(new_node, launch):
    async with new_node(max_sandboxes=2).start().client() as client:
        burst = [launch(client), launch(client)]
        held = await asyncio.gather(*burst)
        started = time.monotonic()
        late = [launch(client, timeout=0.3) for _ in range(10)]
        errors = await asyncio.gather(*late, return_exceptions=True)
        assert time.monotonic() - started >= 0.3
        assert all(isinstance(error, Overloaded) and error.retryable for error in errors), errors

        queued = asyncio.create_task(launch(client))
        await asyncio.sleep(scaled(0.1))
        assert not queued.done()
        await held[0].stop()
        assert await sh(await queued, "echo seated") == "seated"


async def test_the_queue_is_bounded_and_a_cancelled_create_leaves_it(new_node, launch):
    async with new_node(max_sandboxes=1, max_queued=1).start().client() as client:
        held = await launch(client)
        creates = [asyncio.create_task(launch(client, timeout=3 * PATIENCE_S)) for _ in range(2)]
        [refused], [queued] = await asyncio.wait(
            creates, timeout=PATIENCE_S, return_when=asyncio.FIRST_COMPLETED
        )
        assert isinstance(refused.exception(), Overloaded)

        queued.cancel()
        await held.stop()
        seated = await launch(client)
        assert await ids(client) == {seated.id}


async def test_many_rollouts_share_a_few_seats(new_node, launch):
    async def rollout(number):
        async with await launch(client) as sandbox:
            assert len(await client.list()) <= 3
            return await sh(sandbox, f"echo {number}")

    async with new_node(max_sandboxes=3).start().client() as client:
        assert await asyncio.gather(*map(rollout, range(30))) == [str(n) for n in range(30)]
