"""What only a microVM has. It runs on our monitor where KVM works, and otherwise emulated."""

import asyncio
import json
import os
import signal
import time
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from harness import oci, processes
from harness.census import assert_returns_to, settled_census
from harness.inside import gated_count, python, sh
from harness.node import binary, run
from harness.stores import flip_byte, md5, noise
from harness.swap import MIB, processes_of
from harness.tars import file
from harness.timing import eventually, scaled

from libdsec import (
    BadImage,
    DiskFull,
    DSecMicroVMRunArgs,
    InvalidArgument,
    SandboxLost,
    Unavailable,
    Unsupported,
)

pytestmark = [pytest.mark.microvm, pytest.mark.lab]

HAS_KVM = any(Path("/sys/module", name).exists() for name in ("kvm_amd", "kvm_intel"))

# Adds what it is sent to a number that is only in its memory.
COUNTER = """
mkfifo /in /out
(count=0; while read step </in; do echo $((count += step)) >/out; done) &>/dev/null &
"""


@pytest.fixture
def launch(launchers):
    return launchers["microvm"]


async def add(sandbox, step):
    return int(await sh(sandbox, f"echo {step} >/in; cat /out"))


async def assert_clock_is_right(sandbox):
    before, inside, after = time.time(), float(await sh(sandbox, "date +%s.%N")), time.time()
    # It was set by a message, which took a moment to arrive.
    assert before - scaled(0.25) - 1 < inside < after + 0.25


def folder_of(node, sandbox):
    return node.scratch / ".machines" / sandbox.id


def monitor_of(node, sandbox):
    [pid] = [pid for pid in processes_of(node, sandbox) if "dsec" in processes.read(pid, "comm")]
    return pid


@pytest.mark.lab_ci
async def test_a_counter_goes_on_separately_in_each_of_four_forks(sandbox):
    await sh(sandbox, COUNTER)
    assert await add(sandbox, 100) == 100
    async with AsyncExitStack() as stack:
        clones = [await stack.enter_async_context(each) for each in await sandbox.fork(4)]
        family = [sandbox, *clones]
        for turn in 1, 2:
            counts = [await add(each, step) for step, each in enumerate(family)]
            assert counts == [100 + turn * step for step in range(5)]

        identity = "cat /proc/sys/kernel/random/boot_id; head -c 16 /dev/urandom | base64"
        seen = [await sh(each, f"{identity}; echo {each.id} >>/own") for each in family]
        assert len(set(" ".join(seen).split())) == 2 * len(family)
        await sandbox.stop()
        for clone in clones:
            assert await clone.read_file("/own") == f"{clone.id}\n".encode()
            await assert_clock_is_right(clone)


@pytest.mark.kvm_ci
async def test_a_pause_ends_the_process_and_any_call_brings_it_back(node, sandbox):
    assert (await sandbox.info()).backend == "microvm"
    assert (await sandbox.info()).emulated is not HAS_KVM
    digest = await sh(sandbox, f"{COUNTER}\nhead -c 4M /dev/urandom | tee /file | md5sum")
    async with await sandbox.start(["cat"], stdin=True) as process:
        for turn in 1, 2:
            paused = await sandbox.pause()
            assert processes_of(node, sandbox) == []
            assert paused.resident_bytes < paused.reclaimed_bytes
            await asyncio.sleep(2)
            assert await add(sandbox, 1) == turn
        await assert_clock_is_right(sandbox)
        await process.write("still there")
        await process.close_stdin()
        assert (await process.wait()).text == "still there"
    assert await sh(sandbox, "md5sum </file") == digest


async def test_a_command_under_way_goes_on_in_the_original_and_in_its_clone(sandbox):
    async with sandbox.session() as shell, gated_count(sandbox):
        await shell.run_shell("kept=yes")
        [clone] = await sandbox.fork(1)
        assert (await shell.run_shell("echo $kept")).text == "yes\n"
    async with clone:
        await sh(clone, "touch /go; while [ -e /go ]; do sleep 0.02; done")

        async def result():
            return (await clone.trajectory())[0].result

        assert (await eventually(result, "the clone's own run has ended")).text == "1\n"


@pytest.mark.two_threads
async def test_it_has_a_kernel_processors_and_memory_of_its_own(create):
    sandbox = await create(cpu_cores_limit=2, memory_limit_mb=3200)
    assert await sh(sandbox, "cat /proc/sys/kernel/random/boot_id") not in (
        Path("/proc/sys/kernel/random/boot_id").read_text()
    )
    look = "import os; print(os.cpu_count(), os.sysconf('SC_PHYS_PAGES') >> 8 > 3200)"
    expected = f"{min(2, len(os.sched_getaffinity(0)))} True"
    assert await python(sandbox, look) == expected
    await sandbox.pause()
    on_each = "for core in $(seq 0 $(($(nproc) - 1))); do taskset -c $core sleep 0.1; done"
    await sh(sandbox, on_each)
    assert await python(sandbox, look) == expected


async def test_only_the_first_of_a_shape_boots(node, create):
    first = await create()
    boots = node.log().count("booted a template")
    second = await create()
    assert node.log().count("booted a template") == boots
    random = "head -c 16 /dev/urandom | base64"
    assert await sh(first, random) != await sh(second, random)
    await assert_clock_is_right(second)


async def test_an_image_has_up_to_255_layers(node, create, tmp_path):
    for count in 254, 255:
        layout = oci.layout([[file(f"many/{n}", b"%d " % n)] for n in range(count)])
        node.cli("image", "import", layout.write(tmp_path / str(count)), f"layers-{count}")
    sandbox = await create(toolkits=["layers-254"])
    assert await sh(sandbox, "cat /many/{0..253}") == " ".join(map(str, range(254)))
    with pytest.raises(InvalidArgument, match="layers"):
        await create(toolkits=["layers-255"])


async def test_the_monitor_is_jailed(node, create):
    sandboxes = [await create(), await create()]
    users = set()
    for sandbox in sandboxes:
        monitor = monitor_of(node, sandbox)
        for pid in processes_of(node, sandbox):
            for thread in os.listdir(f"/proc/{pid}/task"):
                status = processes.status(f"{pid}/task/{thread}")
                assert (int(status["CapPrm"], 16), status["NoNewPrivs"]) == (0, "1")
                assert status["Seccomp"] == "2" or (pid == monitor and not HAS_KVM)
                users.update(status["Uid"].split())
        for kind in "net", "pid", "ipc":
            assert os.readlink(f"/proc/{monitor}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")
        assert not HAS_KVM or os.listdir(f"/proc/{monitor}/root") == []
    assert len(users) == 2 and "0" not in users


async def test_a_killed_monitor_is_a_lost_sandbox(node, create):
    sandbox, neighbour = await create(), await create()
    call = asyncio.create_task(sandbox.run_shell("touch /started; sleep 1000"))
    await sh(sandbox, "until [ -e /started ]; do sleep 0.02; done")
    os.kill(monitor_of(node, sandbox), signal.SIGKILL)
    with pytest.raises(SandboxLost, match="the monitor was killed"):
        await call
    await eventually(lambda: not folder_of(node, sandbox).exists(), "it is removed")
    assert await sh(neighbour, "echo unharmed") == "unharmed"


async def test_a_panic_is_reported_with_the_consoles_last_lines(new_node, launch):
    node = new_node()
    place = node.argv.index("--kernel") + 1
    # It looks for its first program under another name.
    kernel = Path(node.argv[place]).read_bytes().replace(b"/init\0", b"/none\0")
    node.argv[place] = node.folder / "vmlinux"
    node.argv[place].write_bytes(kernel)
    node.argv = [each for each in node.argv if not HAS_KVM or each != "--allow-emulation"]
    async with node.start().client() as client:
        with pytest.raises((Unavailable, Unsupported), match=r"(?s)panicked.*Kernel panic"):
            await launch(client)


@pytest.mark.parametrize("name", ["manifest", "memory.*", "disk.*"])
async def test_a_damaged_snapshot_is_refused(node, sandbox, name):
    await sandbox.pause()
    # The newest is its own, and not its template's.
    files = (folder_of(node, sandbox) / "paused").glob(name)
    with max(files, key=lambda path: path.stat().st_mtime_ns).open("r+b") as damaged:
        damaged.write(b"damage")
    with pytest.raises(SandboxLost, match="damaged"):
        await sandbox.run(["true"])


@pytest.mark.parametrize("layers_on", ["pmem", "block"])
async def test_layers_load_on_demand_and_a_bad_chunk_is_no_result(
    own_store, new_own_node, launch, layers_on
):
    data = noise(1, 32 * MIB)
    own_store.add("data", {"data": data})
    flip_byte(own_store.blob("data"), 30 * MIB)
    async with new_own_node(**{"microvm.layers_on": layers_on}).start().client() as client:
        sandbox = await launch(client, "data")
        assert await sh(sandbox, "head -c 1M /data | md5sum") == f"{md5(data[:MIB])}  -"
        with pytest.raises((BadImage, SandboxLost)):
            await sandbox.run_shell("cat /data >/dev/null; true")


async def test_a_full_node_is_no_result(new_node, launch):
    async with new_node(scratch_size_mb=384).start().client() as client:
        sandbox = await launch(client, disk_limit_mb=384)
        with pytest.raises((DiskFull, SandboxLost)):
            await sandbox.run_shell("dd if=/dev/zero of=/large bs=1M count=380 oflag=direct; true")


async def test_a_paused_vm_alone_outlives_its_supervisor(new_node, launch):
    node = new_node().start()
    async with node.client() as client:
        sandbox = await launch(client)
        await sh(sandbox, "echo kept >/dev/shm/file")
        await sandbox.pause()
        node.kill_supervisor()
        # Long enough for a cache that sees no sandbox to leave.
        await asyncio.sleep(1.5)
        node.start()
        assert await sh(sandbox, "cat /dev/shm/file; python3 -c 'import json'") == "kept"


async def test_a_failed_pause_leaves_it_running(node, sandbox):
    await sh(sandbox, COUNTER)
    in_the_way = folder_of(node, sandbox) / "spare"
    in_the_way.touch()
    async with gated_count(sandbox):
        with pytest.raises(Unavailable, match="spare"):
            await sandbox.pause()
        assert (await sandbox.info()).state == "running"
    in_the_way.unlink()
    assert await add(sandbox, 1) == 1
    await sandbox.pause()
    assert await add(sandbox, 1) == 2


async def test_running_and_paused_ones_outlive_an_engine(new_node, launch):
    node = new_node().start()
    async with node.client() as client:
        running, paused = await launch(client), await launch(client)
        for each in running, paused:
            await sh(each, COUNTER)
            await add(each, 1)
        await paused.pause()
        monitor = monitor_of(node, running)
        async with gated_count(running):
            node.kill_engine()
        assert (monitor_of(node, running), processes_of(node, paused)) == (monitor, [])
        assert (await paused.info()).state == "paused"
        await running.pause()
        assert [await add(each, 1) for each in (running, paused)] == [2, 2]


async def test_they_leave_nothing_behind(node, create):
    async def cycle():
        async with await create() as sandbox:
            [clone] = await sandbox.fork(1)
            await clone.pause()
            await clone.stop()

    await create()
    await cycle()
    before = await settled_census(node)
    await cycle()
    await assert_returns_to(before, node)


@pytest.mark.slow
async def test_files_come_through_more_snapshots_than_a_disk_has_layers(node, sandbox):
    for number in range(36):
        await sh(sandbox, f"echo {number} | dd of=/file-{number} conv=fsync; sleep 0.1")
        await sandbox.pause()
    assert len(list((folder_of(node, sandbox) / "paused").glob("disk.*"))) <= 32
    assert await sh(sandbox, "cat /file-{0..35} | xargs") == " ".join(map(str, range(36)))


async def test_a_node_says_why_it_cannot_run_one(new_node, launch):
    node = new_node()
    without_kernel = node.argv[: node.argv.index("--kernel")]
    hide_kvm = '[ ! -e /dev/kvm ] || mount --bind /dev/null /dev/kvm; exec "$@"'
    without_kvm = [each for each in node.argv if each != "--allow-emulation"]
    without_kvm = ["unshare", "--mount", "sh", "-ec", hide_kvm, "sh", *without_kvm]
    for node.argv, reason in (without_kernel, "--kernel"), (without_kvm, "--allow-emulation"):
        async with node.start().client() as client:
            with pytest.raises(Unsupported, match=reason):
                await launch(client)
        assert node.stop() == 0


async def test_what_no_microvm_can_be_is_refused(client):
    for keywords, cause in ({"worker": True}, "worker"), ({"memory_limit_mb": 1 << 20}, "256 GiB"):
        with pytest.raises(InvalidArgument, match=cause):
            await client.run_microvm(DSecMicroVMRunArgs("debian", **keywords))


async def test_the_command_line_starts_one(node, client):
    options = "--microvm", "--memory-mb", "512", "--cpus", "1"
    id = node.cli("run", "--detach", *options, "debian").stdout.strip()
    async with await client.attach(id):
        [listed] = [
            each for each in json.loads(node.cli("ps", "--json").stdout) if each["id"] == id
        ]
    assert (listed["backend"], listed["emulated"]) == ("microvm", not HAS_KVM)


@pytest.mark.skipif(
    Path("/sys/fs/cgroup/cgroup.controllers").exists() and not Path("/run/systemd/system").exists(),
    reason="on cgroup v2 only systemd can give its node a cgroup; `make test-lab-host` has that",
)
def test_doctor_takes_a_guest_through_its_life_and_leaves_nothing(new_node):
    place = new_node()
    place.root.mkdir()
    options = place.argv[place.argv.index("--kernel") :][:2]
    argv = [binary(), "doctor", "--vm", "--json", "--allow-emulation", *options]
    steps = json.loads(run(place.enclosure.command(argv), env={"DSEC_ROOT": place.root}).stdout)
    assert [step["step"] for step in steps[2:]] == ["snapshot", "restore", "fork"]
    assert {step["processor"] for step in steps} == {"KVM" if HAS_KVM else "emulated"}
    assert all(step["time_s"] > 0 for step in steps) and list(place.root.iterdir()) == []


@pytest.mark.skipif(not HAS_KVM, reason="emulated guests share no memory; the lab has KVM")
async def test_guests_share_a_template_that_had_left_the_hosts_cache(node, create):
    async def own_kib():
        async with await create() as sandbox:
            await sh(sandbox, "true")
            return int(processes.status(monitor_of(node, sandbox))["RssAnon"].split()[0])

    await own_kib()
    cached = await own_kib()
    for path in node.scratch.glob(".machines/stock/templates/*/memory.*"):
        with path.open("rb") as memory:
            os.fsync(memory.fileno())
            os.posix_fadvise(memory.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        os.utime(path.parent, (0, 0))
    assert await own_kib() < 1.2 * cached


@pytest.mark.skipif(
    not HAS_KVM, reason="an emulator's own memory hides the guest's; the lab has KVM"
)
async def test_an_idle_guest_gives_back_what_its_last_command_has_freed(node, sandbox):
    def own_mib():
        return int(processes.status(monitor_of(node, sandbox))["RssAnon"].split()[0]) >> 10

    await sh(sandbox, "true")
    before = own_mib()
    await python(sandbox, "held = b'x' * (40 << 20)")
    await eventually(lambda: own_mib() < before + 10, "the host has it back")


@pytest.mark.slow
@pytest.mark.skipif(not HAS_KVM, reason="each emulator takes too much memory; the lab has KVM")
async def test_a_hundred_run_at_once_and_outlive_an_engine(new_node, launch):
    node = new_node().start()
    async with node.client() as client:
        vms = []
        for number in range(100):
            vms.append(await launch(client, memory_limit_mb=64, disk_limit_mb=16))
            await sh(vms[-1], f"echo {number} >/dev/shm/number")
        monitors = [monitor_of(node, vm) for vm in vms]
        node.kill_engine()
        assert [int(await sh(vm, "cat /dev/shm/number")) for vm in vms] == list(range(100))
        assert [monitor_of(node, vm) for vm in vms] == monitors
