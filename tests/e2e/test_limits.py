"""A sandbox meets its limits, and survives that."""

import errno
import os

import pytest
from harness.inside import python, sh
from harness.timing import FOREVER, PATIENCE_S, eventually

from libdsec import FileError

HOG = """python3 -c "x=b'a'*(1<<30)" """


@pytest.mark.lab
@pytest.mark.kvm_ci
async def test_out_of_memory_is_told_from_a_plain_kill(create):
    sandbox = await create(memory_limit_mb=128)
    for script in HOG, f"{HOG}; exit $?":
        hog = await sandbox.run_shell(script, timeout=PATIENCE_S)
        assert (hog.status, hog.exit_code) == ("out_of_memory", 137)
        killed = await sandbox.run_shell("kill -9 $$")
        assert (killed.status, killed.exit_code) == ("signaled", 137)
    assert await python(sandbox, "print(len(b'a' * (32 << 20)))") == str(32 << 20)


async def test_a_command_that_outlives_its_hog_keeps_its_own_result(create):
    sandbox = await create(memory_limit_mb=64)
    result = await sandbox.run_shell(f"{HOG}; echo $?", timeout=PATIENCE_S)
    assert (result.status, result.exit_code, result.text) == ("exited", 0, "137\n")


async def test_the_page_cache_and_output_do_not_count_as_a_shortage(create):
    sandbox = await create(memory_limit_mb=32)
    await sh(sandbox, "head -c 100M /dev/zero >/tmp/large; cat /tmp/large")
    assert await sh(sandbox, "stat -c %s /tmp/large") == str(100 << 20)


async def test_a_full_dev_shm_leaves_room_for_commands(create):
    sandbox = await create(memory_limit_mb=64)
    assert (await sandbox.run_shell("head -c 100M /dev/zero >/dev/shm/large")).exit_code != 0
    assert await sh(sandbox, "rm /dev/shm/large; echo freed") == "freed"


async def test_the_smallest_limits_still_run_a_command(create):
    sandbox = await create(memory_limit_mb=16, pids_limit=4, disk_limit_mb=1)
    assert await sh(sandbox, "echo small >/tmp/file; cat /tmp/file") == "small"


@pytest.mark.parametrize(("limit", "cores"), [(0.5, 1), (1, 1), (2, 2), (4096, 4096)])
async def test_nproc_follows_the_cpu_limit(create, limit, cores):
    sandbox = await create(cpu_cores_limit=limit)
    assert int(await sh(sandbox, "nproc")) == min(cores, len(os.sched_getaffinity(0)))


@pytest.mark.lab
async def test_the_cpu_limit_is_a_cap(create):
    sandbox = await create(cpu_cores_limit=0.2)
    spin = """
        import time
        wall, cpu = time.monotonic(), time.process_time()
        while time.monotonic() - wall < 1.5: pass
        print((time.process_time() - cpu) / (time.monotonic() - wall))
    """
    assert float(await python(sandbox, spin)) < 0.35


@pytest.mark.lab
async def test_the_pid_limit_refuses_a_fork_and_a_full_sandbox_takes_commands(create):
    sandbox = await create(pids_limit=16)
    fill = f"""
        import os
        for started in range(100):
            try:
                os.posix_spawn("/bin/sleep", ["sleep", "{FOREVER}"], {{}})
            except BlockingIOError:
                break
        print(started)
    """
    assert 12 <= int(await python(sandbox, fill)) < 16
    # One more takes the place of the interpreter that has left.
    async with await sandbox.start(["sleep", FOREVER]):
        assert (await sandbox.run(["pkill", "--oldest", "sleep"])).exit_code == 0


@pytest.mark.lab
async def test_the_disk_limit_is_the_commands_own_error(create):
    sandbox, neighbour = await create(disk_limit_mb=16), await create(disk_limit_mb=16)
    result = await sandbox.run_shell("head -c 64M /dev/zero >/large", timeout=PATIENCE_S)
    assert (result.status, result.exit_code) == ("exited", 1)
    assert b"Disk quota exceeded" in result.stderr
    assert int(await sh(sandbox, "stat -c %s /large")) <= 16 << 20
    await sh(neighbour, "head -c 8M /dev/zero >/large")

    async def has_room():
        return (await sandbox.run_shell("head -c 4M /dev/zero >/small")).exit_code == 0

    await sh(sandbox, "rm /large")
    await eventually(has_room, "a removed file's room is given back")


async def test_the_disk_limit_holds_for_file_calls(create):
    sandbox = await create(disk_limit_mb=4)
    with pytest.raises(FileError) as raised:
        await sandbox.write_file("/large", bytes(16 << 20))
    assert raised.value.errno == errno.EDQUOT
