"""A command or a create with a key happens once, whoever asks and however often."""

import asyncio
import os

import pytest
from harness.inside import sh, until_sleepers
from harness.space import fill, small_disk
from harness.timing import FOREVER, eventually
from test_journal import restart

from libdsec import (
    DSecContainerRunArgs,
    DSecError,
    InvalidArgument,
    KeyConflict,
    SandboxNotFound,
    UnknownUser,
)

COUNT = "echo x >> /count; wc -l < /count"
GATED = "touch /waiting; until [ -e /go ]; do sleep 0.01; done; " + COUNT


async def until_waiting(sandbox):
    async def check():
        return (await sandbox.run(["test", "-e", "/waiting"])).exit_code == 0

    await eventually(check, "the command waits")


@pytest.mark.lab
@pytest.mark.parametrize("size", [0, 5000, 3 << 20])
async def test_a_repeat_gets_the_saved_result(sandbox, size):
    script = f"{COUNT} >&2; head -c {size} /dev/urandom; exit 3"
    first = await sandbox.run_shell(script, key="k")
    assert (first.stderr, len(first.stdout), first.exit_code) == (b"1\n", size, 3)
    assert await sandbox.run_shell(script, key="k", timeout=5) == first
    assert (await sandbox.run_shell(script, key="other")).stderr == b"2\n"
    await sandbox.stop()
    assert await sandbox.run_shell(script, key="k") == first
    with pytest.raises(SandboxNotFound):
        await sandbox.run_shell(script, key="new")


async def test_repeats_join_a_command_that_is_running(sandbox):
    calls = [asyncio.create_task(sandbox.run_shell(GATED, key="k")) for _ in range(20)]
    await until_waiting(sandbox)
    calls.pop().cancel()
    await sandbox.write_file("/go", "")
    assert {result.text for result in await asyncio.gather(*calls)} == {"1\n"}


async def test_a_keyed_command_outlives_its_client(node, sandbox):
    async with node.client() as other:
        call = asyncio.create_task((await other.attach(sandbox.id)).run_shell(GATED, key="k"))
        await until_waiting(sandbox)
    with pytest.raises(DSecError):
        await call
    await asyncio.sleep(1.5)
    await sandbox.write_file("/go", "")
    assert (await sandbox.run_shell(GATED, key="k")).text == "1\n"


async def test_a_cancelled_command_is_killed_and_never_runs_again(sandbox):
    script = f"{COUNT}; sleep {FOREVER}"
    call = asyncio.create_task(sandbox.run_shell(script, key="k"))
    await until_sleepers(sandbox, 1)
    call.cancel()
    await until_sleepers(sandbox, 0)
    with pytest.raises(DSecError, match="never run it again") as raised:
        await sandbox.run_shell(script, key="k")
    assert not raised.value.retryable
    assert await sh(sandbox, "cat /count") == "x"


@pytest.mark.parametrize(
    "change",
    [
        {"script": "cat "},
        {"stdin": "other"},
        {"stdin": None},
        {"cwd": "/tmp"},
        {"user": "nobody"},
        {"env": {"A": "1", "B": "3"}},
        {"max_output_bytes": 1},
    ],
    ids=str,
)
async def test_the_same_key_with_another_command_is_an_error(sandbox, change):
    call = {"script": "cat", "stdin": "in", "env": {"A": "1", "B": "2"}, "key": "k"}
    first = await sandbox.run_shell(**call)
    with pytest.raises(KeyConflict, match="'k'"):
        await sandbox.run_shell(**call | change)
    assert await sandbox.run_shell(**call | {"env": {"B": "2", "A": "1"}}) == first


async def test_keys_belong_to_their_sandbox(create):
    for name in "one", "two":
        assert (await (await create()).run(["echo", name], key="k")).text == f"{name}\n"


async def test_a_command_that_was_refused_leaves_its_key_free(sandbox):
    with pytest.raises(UnknownUser):
        await sandbox.run(["id", "-u"], user="app", key="k")
    await sh(sandbox, "useradd --uid 1234 app")
    assert (await sandbox.run(["id", "-u"], user="app", key="k")).text == "1234\n"
    assert [step.number for step in await sandbox.trajectory()] == [1, 2]


async def test_a_session_is_found_again_by_its_key(client, sandbox):
    await (await sandbox.session(key="shell")).run_shell("n=$((n + 1))", key="1")
    shell = await (await client.attach(sandbox.id)).session(key="shell")
    await shell.run_shell("n=$((n + 1))", key="1")
    assert (await shell.run_shell("echo $n", key="2")).text == "1\n"


async def test_a_long_command_that_was_refused_leaves_no_file(node, sandbox):
    with pytest.raises(UnknownUser):
        await sandbox.run_shell("#" * 5000, user="app")
    assert list((node.root / "journal/steps" / sandbox.id).iterdir()) == []


async def test_more_results_than_can_run_at_once_are_adopted(new_node, launch):
    node = new_node(shards=1)
    with small_disk(node.root / "journal", "1m") as disk:
        async with node.start().client() as client:
            sandbox = await launch(client)
            fill(disk)
            results = [await sandbox.run(["date", "+%N"], key=str(key)) for key in range(300)]
            gated = asyncio.create_task(sandbox.run_shell(GATED))
            await until_waiting(sandbox)
            restart(node)
            await sandbox.write_file("/go", "")
            assert (await gated).text == "1\n"
            for key, result in enumerate(results):
                assert await sandbox.run(["date", "+%N"], key=str(key)) == result
        node.stop()


async def test_output_that_waits_for_a_full_journal_has_a_limit(new_node, launch):
    node = new_node(shards=1)
    with small_disk(node.root / "journal", "1m") as disk:
        async with node.start().client() as client:
            sandbox = await launch(client)
            fill(disk)
            with pytest.raises(DSecError, match="journal") as raised:
                for _ in range(100):
                    await sandbox.run(["head", "-c", "500000", "/dev/zero"])
            assert raised.value.retryable
        node.stop()


async def test_a_long_command_is_not_the_first_to_be_forgotten(new_node, launch):
    """Its caller could not repeat it, after a lost connection, without running it again."""
    node = new_node(shards=1, **{"journal.size_mb": 1}).start()
    async with node.client() as client:
        sandbox = await launch(client)
        gated, shell = asyncio.create_task(sandbox.run_shell(GATED)), await sandbox.session()
        await until_waiting(sandbox)
        for _ in range(500):
            await shell.run_shell("printf %900s #" + "x" * 900)
        await sandbox.write_file("/go", "")
        result = await gated
        for _ in range(10):
            await shell.run_shell("printf %900s #" + "x" * 900)
        first, second, *_ = await sandbox.trajectory()
        assert (first.number, first.result) == (1, result)
        assert second.number > 2


async def test_a_replayed_write_does_not_undo_later_edits(node, sandbox, tmp_path):
    for _ in range(2):
        (tmp_path / "file").write_text("uploaded\n")
        os.utime(tmp_path / "file", (0, len(await sandbox.trajectory())))
        await sandbox.write_file("/written", "written\n", key="write")
        await sandbox.upload(tmp_path, "/tree", key="upload")
        await sandbox.run_shell("echo edited | tee -a /written /tree/file", key="edit")
    assert await sh(sandbox, "cat /written /tree/file") == "written\nedited\nuploaded\nedited"
    assert [step.path for step in await sandbox.trajectory()][:3] == ["/written", "/tree", None]
    with pytest.raises(KeyConflict):
        await sandbox.write_file("/written", "other", key="write")
    (tmp_path / "file").write_text("replaced\n")
    with pytest.raises(KeyConflict):
        await sandbox.upload(tmp_path, "/tree", key="upload")
    for _ in range(2):
        with pytest.raises(NotADirectoryError):
            await sandbox.write_file("/written/below", "", key="fails")


@pytest.mark.parametrize("key", ["", "é" * 129])
async def test_a_key_has_a_length(client, sandbox, key):
    with pytest.raises(InvalidArgument, match="256"):
        await sandbox.run(["true"], key=key)
    with pytest.raises(InvalidArgument, match="256"):
        await client.run_container(DSecContainerRunArgs("debian"), key=key)


async def test_creates_with_one_key_make_one_sandbox(node, client, request):
    labels = {"test": request.node.name}
    args, key = DSecContainerRunArgs("debian", labels=labels), request.node.name
    async with node.client() as other:
        made = [each.run_container(args, key=key) for each in [client, other] * 8]
        [id] = {sandbox.id for sandbox in await asyncio.gather(*made)}
    with pytest.raises(KeyConflict):
        await client.run_container(DSecContainerRunArgs("debian"), key=key)
    assert await client.stop(labels=labels) == 1
    assert (await client.run_container(args, key=key)).id == id
    assert await client.list(labels=labels) == []


async def test_a_create_that_failed_leaves_its_key_free(client, request):
    with pytest.raises(UnknownUser):
        await client.run_container(
            DSecContainerRunArgs("debian", init_user="x"), key=request.node.name
        )
    async with await client.run_container(
        DSecContainerRunArgs("debian"), key=request.node.name
    ) as made:
        assert await sh(made, "echo up") == "up"
