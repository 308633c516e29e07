"""What a worker's socket reaches. The tests connect to it as the worker's own processes would."""

import os
import signal

import pytest
from harness.fncalls import output
from harness.inside import python, sh
from harness.node import binary, run
from harness.timing import eventually
from test_journal import restart

from libdsec import DSecClient, DSecContainerRunArgs, DSecMicroVMRunArgs, Forbidden, InvalidArgument

DEBIAN = DSecContainerRunArgs("debian")


def endpoint_of(node, worker, folder):
    """By a link, since the path of a socket must be short."""
    link = folder / worker.id[:8]
    link.symlink_to(node.scratch / ".workers" / worker.id)
    return f"unix://{link}/dsec.sock"


@pytest.fixture
async def worker(client, create):
    worker = await create(worker=True)
    yield worker
    await client.stop(labels={"dsec.worker": worker.id})


@pytest.fixture
async def inside(node, worker):
    async with DSecClient(endpoint_of(node, worker, node.folder)) as client:
        yield client


async def test_only_a_worker_has_the_socket(worker, sandbox):
    code = (
        "import os, socket; socket.socket(1).connect(os.environ['DSEC_ENDPOINT'][7:]); print('in')"
    )
    assert await python(worker, code, user="nobody") == "in"
    assert (await worker.run_shell("rm /dev/node/dsec.sock || touch /dev/node/x")).exit_code == 1
    assert await sh(sandbox, "test ! -e /dev/node; echo ${DSEC_ENDPOINT-none}") == "none"


async def test_a_worker_drives_its_own_sandboxes(client, create, worker, inside):
    own = await inside.run_container(DSecContainerRunArgs("debian", labels={"dsec.worker": "me"}))
    given = await create(labels={"dsec.worker": worker.id, "a": "b"})
    assert (await own.info()).labels == {"dsec.worker": worker.id}
    assert {each.id for each in await inside.list()} == {own.id, given.id}
    assert await sh(await inside.attach(given.id), "echo hi") == "hi"
    assert await output(inside, "print(1)") == "1"

    result = await own.run(["date", "+%N"], key="k")
    await own.stop()
    assert [step.result for step in await own.trajectory()] == [result]
    assert [step.result for step in await client.trajectory(own.id)] == [result]


async def test_a_worker_reaches_nothing_else(node, client, create, worker, inside):
    stranger = await create(labels={"job": worker.id})
    another = await create(worker=True)
    for id in stranger.id, worker.id, another.id, "0" * 32:
        for call in inside.attach, inside.trajectory:
            with pytest.raises(Forbidden, match="not one of its sandboxes"):
                await call(id)
    assert await inside.list() == await inside.list(labels={"job": worker.id}) == []
    assert await inside.stop(labels={"job": worker.id}) == 0
    assert (await inside.pause(labels={"job": worker.id})).count == 0
    with pytest.raises(InvalidArgument):
        await inside.stop(labels={})
    with pytest.raises(InvalidArgument, match="64"):
        await inside.list(labels={str(name): "" for name in range(65)})

    own = await inside.run_container(DEBIAN)
    handle = type(own)(own._channel, stranger.id)
    refused = [
        handle.run(["true"]),
        handle.read_file("/etc/passwd"),
        handle.session(),
        handle.pause(),
        handle.stop(),
        own.pack_diff("debian"),
        inside.run_container(DSecContainerRunArgs("debian", worker=True)),
        inside.run_container(DSecContainerRunArgs("debian", allow_namespaces=True)),
        inside.run_microvm(DSecMicroVMRunArgs("debian", privileged=True)),
    ]
    for call in refused:
        with pytest.raises(Forbidden):
            await call
    env = {"DSEC_ENDPOINT": f"unix://{node.folder}/{worker.id[:8]}/dsec.sock"}
    for command in ["image", "rm", "debian"], ["image", "ls"], ["top", "--json"]:
        assert "a worker cannot" in run([binary(), *command], env=env, expect=1).stderr
    assert (await stranger.info()).state == "running"


async def test_a_worker_finds_only_its_own_ended_sandboxes(create, inside):
    other, own = await create(), await inside.run_container(DEBIAN)
    await other.stop()
    await own.stop()
    assert [each.id for each in await inside.list(ended=True)] == [own.id]
    assert (await own.changes()).files == ()
    with pytest.raises(Forbidden, match="not one of its sandboxes"):
        await inside.changes(other.id)


async def test_a_workers_keys_are_its_own(client, worker, inside):
    async with await client.run_container(DEBIAN, key=worker.id) as trainers:
        await (await client.run_container(DEBIAN, key=f"{worker.id}/{worker.id}")).stop()
        own = await inside.run_container(DEBIAN, key=worker.id)
        assert own.id != trainers.id
        assert (await inside.run_container(DEBIAN, key=worker.id)).id == own.id


async def test_the_socket_comes_back_after_a_restart(new_node, launch):
    node = new_node().start()
    async with node.client() as client:
        worker = await launch(client, worker=True)
        async with DSecClient(endpoint_of(node, worker, node.folder)) as inside:
            own = await inside.run_container(DEBIAN)
            os.kill(node.engine, signal.SIGKILL)
            assert await sh(own, "echo back") == "back"
            await worker.stop()
            await eventually(
                lambda: not os.listdir(node.scratch / ".workers"), "the socket has gone"
            )


async def test_a_worker_survives_a_restart_at_which_its_socket_cannot_be_made(new_node, launch):
    node = new_node().start()
    async with node.client() as client:
        worker = await launch(client, worker=True)
        async with DSecClient(endpoint_of(node, worker, node.folder)) as inside:
            obstacle = node.scratch / ".workers" / worker.id / "new"
            restart(node, obstacle.mkdir)
            assert await sh(worker, "echo up") == "up"
            obstacle.rmdir()
            assert await inside.list() == []
