"""What a sandbox was refused, as a reward function reads it. The network's are tested with it."""

import json
import time
from contextlib import suppress
from textwrap import dedent

import pytest
from harness.inside import refusals, sh, succeeds
from harness.timing import PATIENCE_S, eventually, scaled

from libdsec import FileError

pytestmark = pytest.mark.lab

# With null arguments it does nothing, even where it is let through.
BPF = "perl -e 'syscall(321, 0, 0, 0)'"
REFUSED_BPF = {("system_call", "bpf"): 1}


async def test_each_is_under_the_command_that_tried_it(node, sandbox):
    began = time.time()
    await sh(sandbox, "ls /; cp /etc/passwd /tmp/; apt-get check; su nobody -s /bin/true")
    await sandbox.run_shell(f"{BPF}; {BPF}; unshare --user true")
    async with sandbox.session() as shell:
        await shell.run_shell(BPF)
    await sh(sandbox, "true")
    await sandbox.stop()
    second = {("system_call", "bpf"): 2, ("system_call", "unshare CLONE_NEWUSER"): 1}
    assert await refusals(sandbox) == [{}, second, REFUSED_BPF, {}]
    assert began < (await sandbox.trajectory())[1].refusals[0].at < time.time()

    assert "refused system_call bpf (2x)" in node.cli("log", sandbox.id).stdout
    line = node.cli("log", "--json", sandbox.id).stdout.splitlines()[2]
    assert [(each["target"], each["count"]) for each in json.loads(line)["refusals"]] == [
        ("bpf", 1)
    ]


@pytest.mark.parametrize(
    ("limits", "script", "name"),
    [
        ({"memory_limit_mb": 32}, "tail /dev/zero; true", "memory"),
        (
            {"pids_limit": 4},
            "perl -e 'for (1..8) { $child = fork // last; $child or sleep }'",
            "pids",
        ),
        ({"disk_limit_mb": 8}, "head -c 32M /dev/zero >/large", "disk"),
        ({"memory_limit_mb": 64}, "head -c 64M /dev/zero >/dev/shm/large", "shared_memory"),
    ],
    ids=["memory", "pids", "disk", "shared_memory"],
)
async def test_a_limit_that_is_reached_is_named(create, limits, script, name):
    sandbox = await create(**limits)
    assert not await succeeds(sandbox, "false")
    await sandbox.run_shell(script, timeout=PATIENCE_S)
    await sh(sandbox, "true")
    before, during, after = await refusals(sandbox)
    assert (before, set(during), after) == ({}, {("limit", name)}, {})


@pytest.mark.parametrize("ending", ["stop", "pause", "expiry"])
async def test_those_of_the_background_are_kept_to_the_end(client, create, ending):
    sandbox = await create(ttl_running_stop=scaled(2) if ending == "expiry" else None)
    await sh(sandbox, f"(until [ -e /go ]; do sleep 0.02; done; {BPF}; touch /done) &>/dev/null &")
    await sandbox.write_file("/go", b"")

    async def is_done():
        with suppress(FileError):
            return await sandbox.read_file("/done") == b""

    async def has_ended():
        return sandbox.id not in [each.id for each in await client.list()]

    await eventually(is_done, "it has tried")
    await (
        eventually(has_ended, "it expires") if ending == "expiry" else getattr(sandbox, ending)()
    )
    assert await refusals(sandbox) == [REFUSED_BPF]
    if ending == "pause":
        assert (await sandbox.info()).state == "paused"


async def test_a_flood_is_counted_and_slows_only_its_own_process(create):
    sandbox, neighbour = await create(), await create()
    flood = "import ctypes\nwhile True: ctypes.CDLL(None).syscall(321, 0, 0, 0)"
    began = time.monotonic()
    async with await sandbox.start(["python3", "-c", flood]):

        async def count():
            return (await refusals(sandbox))[0].get(("system_call", "bpf"), 0)

        async def is_flooding():
            return await count() > 300

        await eventually(is_flooding, "the flood has begun")
        assert await sh(sandbox, "echo served") == await sh(neighbour, "echo served")
        assert await count() <= 100 + 1000 * (time.monotonic() - began)


async def test_a_32_bit_call_is_refused_and_recorded_too(sandbox):
    # mov eax, 357 (bpf); xor ecx, ecx; xor edx, edx; int 0x80; ret
    program = """
        import ctypes, mmap
        code = mmap.mmap(-1, 4096, prot=7)
        code.write(bytes.fromhex("b865010000 31c9 31d2 cd80 c3"))
        print(ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(code)))())
    """
    result = await sandbox.run(["python3", "-c", dedent(program)])
    if result.status == "signaled":
        pytest.skip("this kernel runs no 32-bit programs")
    assert (result.text, await refusals(sandbox)) == ("-1\n", [REFUSED_BPF])


async def test_they_outlive_an_engine_and_are_counted_once(new_node, launch):
    node = new_node().start()
    async with node.client() as client:
        sandbox = await launch(client)
        await sh(sandbox, BPF)
        node.kill_engine()
        assert await refusals(sandbox) == [REFUSED_BPF]
        await sh(sandbox, BPF)
        await sandbox.stop()
        node.kill_engine()
        assert await refusals(sandbox) == [REFUSED_BPF] * 2
