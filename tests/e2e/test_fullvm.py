"""A stock Debian in a full VM. It runs on KVM where that works, and otherwise emulated."""

import asyncio
import os
import signal
import socket
import string

import pytest
from harness import disks, processes
from harness.disks import BOOT_PATIENCE_S, process_of
from harness.inside import gated_count, python, refusals, sh, succeeds
from harness.network import INDEX, OTHER, assert_reach, every_way, held_connection
from harness.timing import FOREVER, PATIENCE_S, eventually, scaled
from test_lazy import fetched
from test_microvm import COUNTER, add, assert_clock_is_right

from libdsec import (
    DSecFullVMRunArgs,
    SandboxLost,
    ServiceError,
    SessionNotFound,
    Unavailable,
    Unsupported,
)

pytestmark = pytest.mark.fullvm

SIZE = {"memory_limit_mb": 512, "cpu_cores_limit": 1}


@pytest.fixture
def launch(launchers, debian_disk):
    return launchers["fullvm"]


async def learn_font(vm):
    """Has the guest show every character, at a place that is known."""
    characters = string.ascii_letters + string.digits + "-+.:/#$|"
    await sh(vm, "cat >/dev/tty1", stdin=f"\x1b[2J\x1b[H{characters}\n")

    async def read_font():
        font = dict(zip(disks.cells(await vm.screenshot())[0], characters, strict=False))
        return len(font) == len(characters) and font

    return await eventually(read_font, "the screen shows each character")


async def until_on_screen(vm, font, line):
    async def is_shown():
        return line in disks.read_screen(await vm.screenshot(), font)

    await eventually(is_shown, f"the screen shows {line!r}")


async def test_debian_boots_cold_survives_all_and_boots_again_on_another_node(
    site, new_node, launch, record_property
):
    node = new_node().start()
    async with node.client() as client:
        vm = await launch(client)
        facts = "cat /proc/1/comm; grep -o 'BOOT_IMAGE=[^ ]*' /proc/cmdline; ls /lib/modules"
        init, image, kernel = (await sh(vm, facts)).splitlines()
        assert (init, image, kernel) == ("systemd", "BOOT_IMAGE=/vmlinuz", await sh(vm, "uname -r"))
        assert (await vm.info()).backend == "fullvm"

        await sh(vm, COUNTER)
        assert await add(vm, 1) == 1
        async with gated_count(vm):
            paused = await vm.pause()
            assert process_of(node, vm, "qemu") is None
            assert paused.resident_bytes < paused.reclaimed_bytes / 4
        assert await add(vm, 1) == 2
        await assert_clock_is_right(vm)

        await sh(vm, "echo 'across an engine' >/first; sync")
        async with gated_count(vm):
            node.kill_engine()
        await vm.pause()
        node.kill_engine()
        assert await add(vm, 1) == 3

        await sh(vm, "echo 'across a kill of QEMU' >/second; sync")
        command = await vm.start(["sleep", FOREVER])
        os.kill(process_of(node, vm, "qemu"), signal.SIGKILL)
        with pytest.raises(SandboxLost, match=r"QEMU has ended.*SIGKILL"):
            await command.wait()
        assert (await vm.info()).state == "halted"
        await vm.pack_diff("salvaged")
        await vm.stop()

    second = new_node().start()
    async with second.client() as client, await launch(client, "salvaged") as vm:
        assert await sh(vm, "cat /first /second") == "across an engine\nacross a kill of QEMU"
    [base, _] = disks.layers(site.store, "salvaged")
    share = fetched(second)["bytes"] / base["stored_bytes"]
    record_property("share of the stored disk that a cold boot fetched", share)
    assert 0 < share < 0.5


async def test_typed_text_shows_in_a_screenshot(sandbox):
    await sh(sandbox, "systemctl stop getty@tty1")
    font = await learn_font(sandbox)
    await sh(sandbox, "systemctl start getty@tty1")
    await until_on_screen(sandbox, font, "sandbox login:")
    await sandbox.type_text("root\n")
    await until_on_screen(sandbox, font, "root sandbox: #")
    await sandbox.type_text("echo Typed-$((6*7))X")
    await sandbox.press("backspace", "enter")
    await until_on_screen(sandbox, font, "Typed-42")

    everything = string.printable.strip() + " and a space"
    await sandbox.type_text(f"cat >/tmp/typed\n{everything}\n")
    await sandbox.press("ctrl+d")
    await eventually(lambda: succeeds(sandbox, "test -s /tmp/typed"), "the line is in its file")
    assert await sandbox.read_file("/tmp/typed") == f"{everything}\n".encode()


async def test_the_guest_sees_the_pointer_where_it_was_put(sandbox):
    listen = """
import glob, struct
device = open(glob.glob("/dev/input/by-id/*Tablet*event-mouse")[0], "rb", buffering=0)
print(flush=True)
place, presses = {}, []
while len(presses) < 2:
    _, _, kind, code, value = struct.unpack("qqHHi", device.read(24))
    if kind == 3:
        place[code] = value
    if kind == 1:
        presses.append((hex(code), value))
print(place[0] * 1280 >> 15, place[1] * 800 >> 15, presses)
"""
    await eventually(lambda: succeeds(sandbox, "ls /dev/input/by-id/*Tablet*"), "there is a tablet")
    assert disks.picture(await sandbox.screenshot()).size == (1280, 800)
    async with await sandbox.start(["python3", "-c", listen], timeout=PATIENCE_S) as listener:
        await anext(listener)
        await sandbox.click(700, 31, "right")
        assert (await listener.wait()).text.strip() == "700 31 [('0x111', 1), ('0x111', 0)]"


async def test_commands_are_the_machines_real_root_and_its_memory_is_their_limit(sandbox):
    await sh(sandbox, "modprobe dummy; mount -t tmpfs none /mnt; umount /mnt; systemctl -q status")
    result = await sandbox.run(["python3", "-c", "b'x' * (450 << 20)"], timeout=PATIENCE_S)
    assert result.status == "out_of_memory"
    assert await sh(sandbox, "echo alive") == "alive"


async def test_qemu_has_no_privileges_and_none_of_the_hosts_files(node, sandbox):
    for name in "qemu", "dsec-monitor":
        pid = process_of(node, sandbox, name)
        for thread in os.listdir(f"/proc/{pid}/task"):
            status = processes.status(f"{pid}/task/{thread}")
            assert not status or (int(status["CapPrm"], 16), status["NoNewPrivs"]) == (0, "1")
        seen = set(os.listdir(f"/proc/{pid}/root"))
        assert seen <= {"bin", "dev", "etc", "lib", "lib64", "proc", "usr"}
        for kind in "net", "pid", "mnt", "ipc":
            assert os.readlink(f"/proc/{pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")
    assert processes.status(process_of(node, sandbox, "qemu"))["Seccomp"] == "2"


async def test_a_reboot_fails_what_was_under_way_and_no_command_runs_twice(new_node, launch):
    node = new_node().start()
    async with node.client() as client, await launch(client, env={"KEPT": "yes"}) as vm:
        shell, boot = await vm.session(), await sh(vm, "cat /proc/sys/kernel/random/boot_id")
        with pytest.raises(Unavailable, match="rebooted"):
            await vm.run_shell("echo >>/runs; sync; reboot -ff")
        after = await vm.run_shell("echo $KEPT; wc -l </runs; cat /proc/sys/kernel/random/boot_id")
        assert after.text.split()[:2] == ["yes", "1"] and boot not in after.text
        await vm.session()
        with pytest.raises(SessionNotFound):
            await shell.run_shell("true")

        # The agent goes while no engine is there to see it.
        script = "echo >>/runs; until [ -e /go ]; do sleep 0.1; done; pkill -9 dsec-agent; sleep 99"
        call = asyncio.create_task(vm.run_shell(script, key="once"))
        await sh(vm, "until [ $(wc -l </runs) = 2 ]; do sleep 0.1; done; (sleep 2; touch /go) &")
        await asyncio.sleep(1)
        processes.suspend(node.engine)
        await asyncio.sleep(scaled(2))
        node.kill_engine()
        with pytest.raises(Unavailable, match="never run it again"):
            await call
        assert await sh(vm, "echo $KEPT; wc -l </runs") == "yes\n2"

        await sh(vm, "echo 'said last' >/last; systemd-run --on-active=1 poweroff")
        await eventually(lambda: has_halted(vm), "it has powered off")
        with pytest.raises(SandboxLost, match="powered off"):
            await vm.run(["true"])


async def has_halted(vm):
    return (await vm.info()).state == "halted"


async def test_network_rules_bind_a_guest_that_was_given_them_late(networked_node, launch):
    async with networked_node.client() as client, await launch(client) as vm:
        assert not await succeeds(vm, f"timeout 5 bash -c 'exec 3<>/dev/tcp/{INDEX}/80'")
        await vm.set_network_rules({"pypi": True})
        await assert_reach(vm, open=["tcp index.test", f"udp {INDEX}"], closed=[f"tcp {OTHER}"])
        await assert_reach(vm, no_name=every_way("other.test"))
        assert any(kind == "connection" for step in await refusals(vm) for kind, _ in step)
        await vm.pause()
        async with held_connection(vm, "index.test") as is_open:
            assert await is_open()
            await vm.set_network_rules({})
            assert not await is_open()


async def test_limits_hold_and_a_fork_boots_what_was_written(create):
    vm = await create(disk_limit_mb=48, pids_limit=20, uefi=True)
    assert await succeeds(vm, "test -d /sys/firmware/efi")
    forks = "import os\ntry:\n  for n in range(99): os.fork() or os.execlp('sleep', 's', '1')\n"
    assert int(await python(vm, forks + "except OSError: print(n)")) < 20
    await sh(vm, "echo unsynced >/note")
    [copy] = await vm.fork(1, timeout=BOOT_PATIENCE_S)
    async with copy:
        assert await copy.read_file("/note") == b"unsynced\n"

    write = "dd if=/dev/urandom of=/big bs=1M oflag=direct count="
    await sh(vm, f"for _ in 1 2 3; do {write}24; rm /big; sync; fstrim /; done")
    assert not await succeeds(vm, f"{write}64")


async def test_a_guest_without_the_agent_has_its_console_and_its_ports(site, client):
    disks.import_disk(site.store, disks.stock_debian(), "stock")
    args = DSecFullVMRunArgs("stock", agent=False, ready_text="login: ", **SIZE)
    async with await client.run_fullvm(args, BOOT_PATIENCE_S) as vm:
        with pytest.raises(Unsupported, match="no agent"):
            await vm.run(["true"])
        await vm.write_console("root\n")
        prompt = await vm.read_console(until="root@sandbox:~# ", timeout=PATIENCE_S)
        await vm.write_console("/lib/systemd/systemd-networkd-wait-online; echo $((6*7))\n")
        answer = await vm.read_console(prompt.end, until="42\r", timeout=PATIENCE_S)
        assert answer.data.endswith(b"42\r")
        with pytest.raises(ServiceError, match="refused"):
            await vm.http(5555, "GET", "/")

        unit = "[Service]\\nExecStart=python3 -u -m http.server -d /etc 5555\\n"
        unit += "[Install]\\nWantedBy=default.target"
        await vm.write_console(f"printf '{unit}' >/etc/systemd/system/web.service\n")
        await vm.write_console("systemctl enable web; sync; echo $((6*8))\n")
        await vm.read_console(prompt.end, until="48\r", timeout=PATIENCE_S)
        await vm.pack_diff("serving")

    args = DSecFullVMRunArgs("serving", agent=False, ready_port=5555, **SIZE)
    async with await client.run_fullvm(args, BOOT_PATIENCE_S) as vm:
        assert (await vm.http(5555, "GET", "/hostname")).text == "sandbox\n"
        with await vm.forward(5555) as forward:
            await vm.pause()
            with socket.create_connection(("127.0.0.1", forward.port), PATIENCE_S) as connection:
                connection.sendall(b"GET /hostname HTTP/1.0\r\n\r\n")
                assert connection.makefile("rb").read().endswith(b"\r\n\r\nsandbox\n")
