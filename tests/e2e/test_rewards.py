"""A platform fault is never a result, and a workload cannot turn its own result into a fault."""

import asyncio
from contextlib import suppress

import pytest
from harness import cgroups
from harness.inside import python, sh
from harness.timing import PATIENCE_S, eventually, scaled

from libdsec import FileError, SandboxLost


@pytest.mark.lab
@pytest.mark.lab_ci
@pytest.mark.containers_only
async def test_a_kill_for_the_nodes_own_memory_taints_the_sandbox_and_no_other(new_node, launch):
    node = new_node().start()
    async with node.client() as client:
        sandbox, bystander = await launch(client, memory_limit_mb=128), await launch(client)
        # A kill of its own before must not make the next look like one.
        hungry = "python3 -c 'b\"a\" * ({} << 20)'"
        assert (await sandbox.run_shell(hungry.format(200))).status == "out_of_memory"
        name = "memory.max" if cgroups.PURE_V2 else "memory.limit_in_bytes"
        own = [path for path in node.enclosure.descendants() if path.name == sandbox.id]
        [limit] = [path.parent / name for path in own if (path / name).exists()]
        limit.write_text("64M")
        with pytest.raises(SandboxLost, match="node ran out of memory") as raised:
            await sandbox.run_shell(hungry.format(100) + "; true")
        assert raised.value.blame == "platform"
        for call in sandbox.run(["true"]), sandbox.read_file("/etc/passwd"), sandbox.fork(1):
            with pytest.raises(SandboxLost):
                await call
        assert await sh(bystander, "echo unharmed") == "unharmed"


async def test_a_result_tells_what_its_command_used(sandbox):
    code = "import time; held = b'a' * (64 << 20)\nwhile time.process_time() < 0.3: pass"
    result = await sandbox.run(["python3", "-c", code], timeout=PATIENCE_S)
    assert 0.29 < result.cpu_seconds < result.duration + 0.1
    assert 64 << 20 < result.max_rss_bytes < 128 << 20
    small = await sandbox.run(["true"])
    assert small.cpu_seconds < 0.29 and small.max_rss_bytes < 64 << 20
    [step, _] = await sandbox.trajectory()
    assert vars(step.result) == vars(result)


async def test_output_through_tee_is_whole(sandbox):
    for _ in range(10):
        assert await sh(sandbox, "exec > >(tee /tmp/log) 2>&1; echo PASSED") == "PASSED"


async def test_a_traced_command_still_times_out(sandbox):
    # It attaches with PTRACE_SEIZE, and then never waits for what it traces.
    tracer = """import ctypes, time
pid = int(open("/tmp/pid").read())
open("/tmp/attached", "w").write(str(ctypes.CDLL(None).ptrace(0x4206, pid, 0, 0)))
time.sleep(1e5)"""
    # PR_SET_PTRACER lets anyone attach, on hosts with Yama.
    traced = """import ctypes, os, time
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)
print(os.getpid(), file=open("/tmp/pid", "w"))
time.sleep(1e5)"""
    await sh(sandbox, 'mkfifo /tmp/pid; python3 -c "$TRACER" &>/dev/null &', env={"TRACER": tracer})
    result = await sandbox.run(["python3", "-c", traced], timeout=scaled(2))
    assert result.status == "timed_out"
    assert await sandbox.read_file("/tmp/attached") == b"0"


async def test_a_broken_user_database_gives_results(create):
    sandbox = await create(init_user="nobody")
    long_home = 'echo "nobody:x:65534:65534::/$(printf %0140000d 0):/bin/sh" >/etc/passwd'
    await sh(sandbox, long_home, user="root")
    assert await sh(sandbox, "echo $HOME") == "/"
    await sh(sandbox, ": >/etc/passwd", user="root")
    assert (await sandbox.run(["true"])).exit_code == 126


async def test_root_cannot_lower_the_namespaces_own_settings(sandbox):
    result = await sandbox.run_shell(": >>/proc/sys/kernel/pid_max")
    # Before Linux 6.14 it is the host's, and so is not root's to begin with.
    assert b"Read-only file system" in result.stderr or b"Permission denied" in result.stderr


async def test_a_file_call_that_a_command_stops_does_not_hang(sandbox):
    await sh(sandbox, "truncate -s 20M /large")
    # It lets its own shell exit first.
    stopper = "while kill -0 $$; do :; done; while :; do kill -STOP -1 || :; done"
    await sh(sandbox, f"({stopper}) &>/dev/null &")

    async def was_interrupted():
        with suppress(FileError):
            await asyncio.wait_for(sandbox.read_file("/large"), PATIENCE_S)
            return False
        return True

    await eventually(was_interrupted, "a read is caught by the signal")


async def test_a_program_can_lead_its_own_process_group(sandbox):
    code = "import os; os.setpgrp(); print(os.getpgrp() == os.getpid())"
    assert await python(sandbox, code) == "True"
