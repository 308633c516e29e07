"""Each gets a typed error that names its cause. The node carries on, and nothing leaks."""

import asyncio
import math
import random
import struct
import subprocess
import sys

import pytest
from harness import wire
from harness.census import assert_returns_to, settled_census
from harness.inside import sh, until_sleepers
from harness.node import environment
from harness.timing import FOREVER, POLL_S

from libdsec import (
    DSecContainerRunArgs,
    DSecError,
    FileError,
    ImageNotFound,
    InvalidArgument,
    UnknownUser,
)
from libdsec._native import Info, Request

OUT_OF_RANGE = {
    "memory_limit_mb": [-1, 0, 15, 2**63 - 1],
    "cpu_cores_limit": [-1, 0, 0.009, 4097, math.nan, math.inf],
    "pids_limit": [-1, 0, 3, 2**63 - 1],
    "disk_limit_mb": [-1, 0, 8193, 2**63 - 1],
    "ttl_running_stop": [-1, 0, math.nan, math.inf],
    "timeout": [-1, 0, math.nan, math.inf],
}


@pytest.fixture(autouse=True)
async def nothing_leaks(node, create, sandbox):
    # `sandbox` keeps the image mounted throughout, and has run a command before the count.
    await sh(sandbox, "true")
    await (await create()).stop()
    before = await settled_census(node)
    yield
    await sandbox.stop()
    async with await create() as fresh:
        assert await sh(fresh, "echo carries on") == "carries on"
    # Less the sandbox that has gone, so that it does not hide one that leaked.
    for name in "processes", "children of the engine", "scratch folders":
        before[name] -= 1
    await assert_returns_to(before, node)


async def test_a_missing_image(create):
    with pytest.raises(ImageNotFound, match="absent") as raised:
        await create("absent")
    assert not raised.value.retryable
    for name in "", "../debian", "a\0b":
        with pytest.raises((ImageNotFound, InvalidArgument)):
            await create(name)


async def test_an_unknown_user(create):
    for user in "stranger", "root:strangers":
        with pytest.raises(UnknownUser, match="stranger"):
            await create(init_user=user)


@pytest.mark.parametrize("field", OUT_OF_RANGE)
async def test_a_limit_out_of_range(create, field):
    for value in OUT_OF_RANGE[field]:
        with pytest.raises(InvalidArgument, match=field):
            await create(**{field: value})


async def test_a_bad_variable_or_workdir(create):
    with pytest.raises(InvalidArgument, match="env"):
        await create(env={"A=B": "c"})
    with pytest.raises(FileError, match="/etc/passwd"):
        await create(workdir="/etc/passwd/below")


@pytest.mark.parametrize("greet", [False, True], ids=["at once", "after the handshake"])
@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        pytest.param(b"\xff\xff\xff\x7f", "oversized", id="oversized"),
        pytest.param(
            struct.pack("<I", 64) + random.Random(0).randbytes(64), "malformed", id="noise"
        ),
        pytest.param(struct.pack("<I", 0), "malformed", id="empty"),
    ],
)
async def test_a_bad_frame_ends_only_its_connection(node, greet, frame, cause):
    with wire.connect(node, greet) as connection:
        connection.socket.sendall(frame)
        [error] = connection.messages()
    assert isinstance(error, DSecError)
    assert cause in str(error)


async def test_a_client_that_vanishes_in_the_middle_of_a_frame(node):
    with wire.connect(node) as connection:
        connection.mux.open(Request.list(None))
        connection.socket.sendall(connection.mux.take_outgoing()[:-1])
    assert node.answers()


async def test_a_client_that_vanishes_before_it_confirms_a_create(node):
    with wire.connect(node) as connection:
        connection.mux.open(Request.create(DSecContainerRunArgs("debian"), None))
        connection.flush()
        assert isinstance(next(connection.messages()), Info)


async def test_clients_that_vanish_at_any_point_of_a_create(node):
    for step in range(20):
        with wire.connect(node) as connection:
            connection.mux.open(Request.create(DSecContainerRunArgs("debian"), None))
            connection.flush()
            await asyncio.sleep(step * POLL_S / 40)
    assert node.answers()


async def test_a_client_that_is_killed_takes_its_commands_along(node, sandbox):
    program = f"""if True:
        from libdsec.sync import DSecClient
        sandbox = DSecClient().attach({sandbox.id!r})
        sandbox.start("sleep {FOREVER} & yes")
        sandbox.run(["sleep", "{FOREVER}"])
    """
    env = environment(DSEC_ENDPOINT=node.endpoint)
    with subprocess.Popen([sys.executable, "-c", program], env=env) as trainer:
        try:
            await until_sleepers(sandbox, 2)
        finally:
            trainer.kill()
    await until_sleepers(sandbox, 0)
