"""Full VMs around a boot sector, which is up in a second: their disks, faults and command line."""

import json
import mmap
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import disks
from harness.census import assert_returns_to, settled_census
from harness.disks import BOOT_PATIENCE_S, BOOT_SIGNATURE, COUNTER, boots, process_of
from harness.node import run
from harness.stores import flip_byte, noise
from harness.timing import PATIENCE_S, eventually, scaled

from libdsec import (
    BadImage,
    BootFailed,
    DSecContainerRunArgs,
    DSecFullVMRunArgs,
    FullVM,
    InvalidArgument,
    SandboxLost,
    Unsupported,
    sync,
)

pytestmark = [pytest.mark.fullvm, pytest.mark.fullvm_ci]

UBLK = Path("/sys/class/ublk-char")
MIB = 1 << 20


@pytest.fixture(scope="module", autouse=True)
def counter(site, tmp_path_factory):
    disk = disks.counter(tmp_path_factory.mktemp("counter"))
    disks.import_disk(site.store, disk, "counter")
    return disk


@pytest.fixture
def launch():
    async def launch(client, image="counter", timeout=BOOT_PATIENCE_S, **keywords):
        image = "counter" if image == "debian" else image
        return await client.run_fullvm(DSecFullVMRunArgs(image, **COUNTER | keywords), timeout)

    return launch


async def assert_echoes(vm, send, text):
    before = (await vm.read_console()).end
    await send(text)
    shown = await vm.read_console(before, until=text, timeout=PATIENCE_S)
    assert shown.data.endswith(text.encode()), shown


@pytest.mark.lab
async def test_a_guest_is_paused_adopted_and_removed_without_a_trace(new_node, launch):
    node = new_node().start()
    async with node.client() as client:
        await (await launch(client)).stop()
        baseline, devices = await settled_census(node), set(UBLK.glob("*"))
        vm = await launch(client)
        assert (await vm.info()).emulated is not Path("/sys/module/kvm_amd").exists()
        await assert_echoes(vm, vm.type_text, "Keys")
        screen = disks.cells(await vm.screenshot())
        await vm.pause()
        assert process_of(node, vm, "qemu") is None
        node.kill_engine()
        vm = await client.attach(vm.id)
        assert isinstance(vm, FullVM) and (await vm.info()).state == "paused"
        assert disks.cells(await vm.screenshot()) == screen
        node.kill_engine()
        await vm.resume()
        await assert_echoes(vm, vm.write_console, "line")
        assert await boots(vm) == 1
        await vm.stop()
        await assert_returns_to(baseline, node)
        assert set(UBLK.glob("*")) == devices
        await launch(client)
    assert node.stop() == 0
    assert set(UBLK.glob("*")) == devices


@pytest.mark.lab
@pytest.mark.lab_ci
@pytest.mark.skipif(not UBLK.exists(), reason="this kernel has no ublk")
async def test_ublk_reads_back_what_was_written_and_so_does_a_packed_disk(node, create, counter):
    margin, size = 8 * MIB, counter.stat().st_size

    def open_device(vm):
        [device] = Path(f"/proc/{process_of(node, vm, 'qemu')}/root/dev").glob("ublkb*")
        return Path("/dev", device.name)

    def exercise(device, model, start):
        """In a MiB of its own, so that several can run at once."""
        choose, descriptor = random.Random(start), os.open(device, os.O_RDWR | os.O_DIRECT)
        for _ in range(150):
            length = choose.choice([1, 3, 8, 64, 1024]) * 512
            at = start + choose.randrange(0, MIB - length + 1, 512)
            buffer, kind = mmap.mmap(-1, length), choose.random()
            if kind < 0.45:
                buffer[:] = model[at : at + length] = choose.randbytes(length)
                assert os.pwrite(descriptor, buffer, margin + at) == length
            elif kind < 0.5:
                zero = choose.choice([[], ["--zeroout"]])
                at, length = at // 4096 * 4096, 4096
                run(["blkdiscard", "-f", *zero, "-o", margin + at, "-l", length, device])
                model[at : at + length] = bytes(length)
            else:
                os.preadv(descriptor, [buffer], margin + at)
                assert buffer[:] == model[at : at + length]
        os.close(descriptor)

    vm, model = await create(), bytearray(counter.read_bytes())
    device = open_device(vm)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda n: exercise(device, model, n * MIB), range(1, size // MIB)))
    for each in vm, await create(await vm.pack_diff("exercised")):
        whole = open_device(each).read_bytes()
        assert whole[:margin] == whole[-margin:] == bytes(margin)
        assert whole[margin + MIB : -margin] == model[MIB:]


@pytest.mark.lab
@pytest.mark.parametrize("cause", ["powered off", "QEMU has ended"])
async def test_a_halted_guest_keeps_its_disk_until_it_is_stopped(new_node, launch, cause):
    node = new_node().start()
    async with node.client() as client, await launch(client) as vm:
        if cause == "powered off":
            await vm.write_console("!")
        else:
            os.kill(process_of(node, vm, "qemu"), signal.SIGKILL)
        with pytest.raises(SandboxLost, match=cause):
            await vm.read_console(until="never", timeout=PATIENCE_S)
        node.kill_engine()
        await vm.pause()
        with pytest.raises(SandboxLost, match=f"(?s){cause}.*boot 1"):
            await vm.press("a")
        assert (await vm.info()).state == "halted"
        async with await launch(client, await vm.pack_diff("halted")) as again:
            assert await boots(again) == 2


@pytest.mark.lab
async def test_a_killed_monitor_is_a_lost_sandbox(node, sandbox):
    os.kill(process_of(node, sandbox, "dsec-monitor"), signal.SIGKILL)

    async def is_lost():
        return sandbox.id not in node.cli("ps", "--quiet").stdout

    await eventually(is_lost, "the node has noticed")
    with pytest.raises(SandboxLost, match=r"(?s)monitor was killed.*SeaBIOS"):
        await sandbox.screenshot()


async def test_a_disk_that_does_not_boot_ends_with_its_screen_and_console(site, client, launch):
    # It hands back to the BIOS.
    dud = b"\xcd\x18".ljust(510, b"\0") + BOOT_SIGNATURE + bytes(MIB - 512)
    disks.import_disk(site.store, "-", "dud", input=dud, text=False)
    with pytest.raises(BootFailed, match=r"(?s)agent=False.*No bootable device") as raised:
        await launch(client, "dud", scaled(2) + 2, agent=True, ready_text=None)
    assert disks.picture(raised.value.screenshot).convert("L").getextrema()[1] > 0
    assert not raised.value.retryable


@pytest.mark.slow
async def test_a_long_chain_is_merged_and_loses_nothing(site, client, launch):
    image, depths = "counter", []
    for count in range(1, 36):
        async with await launch(client, image) as vm:
            assert await boots(vm) == count
            image = await vm.pack_diff("chain")
        depths.append(len(disks.layers(site.store, image)))
    assert depths[:31] == list(range(2, 33)) and max(depths[31:]) <= 20


async def test_a_damaged_layer_ends_the_vm_and_gives_its_guest_no_error(
    own_store, new_own_node, launch, counter, tmp_path
):
    # The guest reads sector after sector, until it finds one that starts with a zero.
    (disk := tmp_path / "long").write_bytes(
        counter.read_bytes()[:512] + noise(1, MIB - 512).replace(b"\0", b"\1") + bytes(MIB)
    )
    disks.import_disk(own_store.path, disk, "long")
    flip_byte(own_store.blob("long"), 300_000)
    async with new_own_node().start().client() as client:
        with pytest.raises(BadImage, match="cannot read layer"):
            await launch(client, "long")


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"memory_limit_mb": 32}, "memory_limit_mb"),
        ({"env": {"A": "b"}}, "without the agent takes no env"),
        ({"ready_port": 0}, "ready_port"),
        ({"ready_port": 70000}, "ready_port"),
        ({"ready_text": ""}, "ready_text"),
    ],
)
async def test_a_create_that_makes_no_sense_says_why(create, keywords, cause):
    with pytest.raises(InvalidArgument, match=cause):
        await create(**keywords)


async def test_disks_and_file_systems_do_not_mix(client, sandbox):
    with pytest.raises(InvalidArgument, match="is no disk"):
        await client.run_fullvm(DSecFullVMRunArgs("debian"))
    for keywords in {}, {"toolkits": ["counter"]}:
        with pytest.raises(InvalidArgument, match="is a disk"):
            image = "debian" if keywords else "counter"
            await client.run_container(DSecContainerRunArgs(image, **keywords))
    with pytest.raises(InvalidArgument, match="no paths"):
        await sandbox.pack_diff("part", ["/etc"])
    async with await client.run_container(DSecContainerRunArgs("debian")) as container:
        with pytest.raises(Unsupported, match="only a full VM"):
            await FullVM(container._channel, container.id).screenshot()


async def test_bad_input_is_refused_whole(sandbox):
    for call, cause in (
        (sandbox.type_text("abc é"), "no key for 'é'"),
        (sandbox.type_text("a" * 20_000), "at most"),
        (sandbox.press("a", "ctrl-c"), "no key is named"),
        (sandbox.move_pointer(720, 0), "off the screen"),
        (sandbox.move_pointer(-1, 0), "x must be"),
        (sandbox.click(1, 1, "thumb"), "a button is one of"),
        (sandbox.read_console(until=""), "until"),
        (sandbox.write_console(bytes(2 * MIB)), "at most"),
    ):
        with pytest.raises(InvalidArgument, match=cause):
            await call
    assert (await sandbox.read_console(until="1.a", timeout=0.3)).data.endswith(b"boot 1.")


async def test_without_kvm_it_takes_the_operators_leave(new_node, launch):
    if Path("/sys/module/kvm_amd").exists() or Path("/sys/module/kvm_intel").exists():
        pytest.skip("this host has KVM")
    node = new_node()
    node.argv.remove("--allow-emulation")
    async with node.start().client() as client:
        with pytest.raises(Unsupported, match="--allow-emulation"):
            await launch(client)


def test_the_command_line_and_the_blocking_client(node, tmp_path):
    id = node.cli("run", "-d", "--fullvm", "--no-agent", "--memory-mb=64", "counter").stdout.strip()
    with sync.DSecClient(node.endpoint) as client, client.attach(id) as vm:
        vm.read_console(until="boot 1.", timeout=PATIENCE_S)
        node.cli("console", "-i", id[:8], input="typed\x1dnot this")
        vm.read_console(until="typed", timeout=PATIENCE_S)
        assert node.cli("console", id).stdout.endswith("boot 1.typed\n")
        node.cli("screenshot", id, tmp_path / "screen.png")
        assert disks.cells((tmp_path / "screen.png").read_bytes()) == disks.cells(vm.screenshot())
    images = json.loads(node.cli("image", "ls", "--json").stdout)
    sizes = {image["name"]: image["disk_bytes"] for image in images}
    assert (sizes["counter"], sizes["debian"]) == (8 * MIB, None)
