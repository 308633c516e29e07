"""The walls of a container. Each guard is shown by a harmless call that it refuses."""

import errno
import os
import socket

import pytest
from harness import processes
from harness.inside import python, sh, sleepers, until_sleepers
from harness.timing import FOREVER

NAMESPACES = ["cgroup", "ipc", "mnt", "net", "pid", "user", "uts"]

# Numbers on x86-64. With null arguments none does anything, even where it is let through.
FILTERED_CALLS = {
    "mount": 165,
    "init_module": 175,
    "add_key": 248,
    "keyctl": 250,
    "perf_event_open": 298,
    "open_by_handle_at": 304,
    "bpf": 321,
    "userfaultfd": 323,
    "io_uring_setup": 425,
    "fsopen": 430,
}

NEEDED = {"chown", "dac_override", "fowner", "kill", "setgid", "setuid", "net_bind_service"}
WITHHELD = {"sys_admin", "sys_module", "sys_rawio", "sys_boot", "sys_time", "net_admin", "bpf"}


@pytest.mark.lab
async def test_every_namespace_is_its_own(create):
    links = [f"/proc/self/ns/{kind}" for kind in NAMESPACES]
    seen = [os.readlink(link) for link in links]
    for sandbox in await create(), await create():
        # The sleep keeps the command's cgroup namespace alive, so that its number is not reused.
        seen += (await sh(sandbox, f"readlink {' '.join(links)}; sleep 1000 &")).split()
    assert len(set(seen)) == 3 * len(NAMESPACES)


@pytest.mark.lab
async def test_root_inside_is_not_root_on_the_host(node, sandbox):
    inside, outside, count = map(int, (await sh(sandbox, "cat /proc/self/uid_map")).split()[:3])
    assert (inside, count) == (0, 65_536)
    assert outside >= 65_536

    await sh(sandbox, f"sleep {FOREVER} &")
    await until_sleepers(sandbox, 1)
    [pid] = [pid for pid in node.enclosure.pids() if processes.read(pid, "comm") == "sleep\n"]
    assert processes.status(pid)["Uid"].split() == [str(outside)] * 4


async def test_sandboxes_share_no_files_or_processes(create):
    first, second = await create(), await create()
    await sh(first, f"touch /tmp/mine /dev/shm/mine; rm /etc/passwd; sleep {FOREVER} &")
    await until_sleepers(first, 1)
    for other in second, await create():
        assert await sh(other, "find /tmp /dev/shm -mindepth 1; ls /etc/passwd") == "/etc/passwd"
        assert await sleepers(other) == 0


async def test_nothing_of_the_node_shows_inside(node, sandbox):
    assert "NODE_SECRET" not in await sh(sandbox, "env; cat /proc/*/environ 2>/dev/null || true")
    assert str(node.folder) not in await sh(sandbox, "cat /proc/self/mountinfo")
    assert await sh(sandbox, "find / -xdev -type s -o -name '*dsec*'") == ""
    # The fourth is the one through which `ls` reads the folder.
    assert (await sandbox.run(["ls", "/proc/self/fd"])).text.split() == ["0", "1", "2", "3"]


async def test_the_network_is_loopback_alone(sandbox):
    assert await sh(sandbox, "cat /sys/class/net/lo/flags") == "0x9"
    with socket.create_server(("127.0.0.1", 0)) as on_host:
        connect = f"import socket; print(socket.socket().connect_ex({on_host.getsockname()}))"
        assert int(await python(sandbox, connect)) == errno.ECONNREFUSED
    assert await sh(sandbox, "tail -n +2 /proc/net/route") == ""


async def test_root_has_reduced_capabilities_and_others_none(sandbox):
    async def capabilities(kind, user):
        mask = f"$(sed -n 's/^Cap{kind}:\\s*//p' /proc/self/status)"
        decoded = await sh(sandbox, f"/usr/sbin/capsh --decode={mask}", user=user)
        return set(decoded.partition("=")[2].replace("cap_", "").split(",")) - {""}

    assert await capabilities("Eff", "root") >= NEEDED
    assert not await capabilities("Bnd", "root") & WITHHELD
    assert await capabilities("Prm", "nobody") == await capabilities("Amb", "root") == set()


@pytest.mark.lab
async def test_the_filter_refuses_calls_that_no_workload_needs(sandbox):
    assert await sh(sandbox, "grep ^Seccomp: /proc/self/status") == "Seccomp:\t2"
    attempt = f"""
        import ctypes
        libc = ctypes.CDLL(None, use_errno=True)
        for name, number in {FILTERED_CALLS}.items():
            outcome = libc.syscall(number, *[ctypes.c_long(0)] * 5)
            print(name, ctypes.get_errno() if outcome == -1 else 0)
    """
    outcomes = dict(line.split() for line in (await python(sandbox, attempt)).splitlines())
    refused = {name for name in outcomes if int(outcomes[name]) in (errno.EPERM, errno.ENOSYS)}
    assert refused == set(FILTERED_CALLS), outcomes


@pytest.mark.parametrize(
    "script",
    [
        "unshare --user true",
        "unshare --mount true",
        "nsenter --mount=/proc/self/ns/mnt true",
        "mount -t tmpfs none /mnt",
        "mknod /tmp/zero c 1 5 && head -c 1 /tmp/zero",
        "hostname other",
        # Opened for appending, and nothing is written.
        ": >>/proc/sys/vm/swappiness",
        "mkdir /sys/fs/cgroup/pids/mine",
        "ls /proc/1/fd/ /proc/1/root/",
    ],
)
async def test_root_is_refused(sandbox, script):
    result = await sandbox.run_shell(script)
    assert result.exit_code not in (0, 127), result


async def test_the_limits_can_be_read_and_not_written(create):
    sandbox = await create(pids_limit=77)
    limit = await sh(sandbox, "find /sys/fs/cgroup -maxdepth 2 -name pids.max")
    assert await sh(sandbox, f"cat {limit}") == "77"
    assert (await sandbox.run_shell(f"echo 77 >{limit}")).exit_code != 0


async def test_dev_has_only_harmless_devices(sandbox):
    devices = await sh(sandbox, "find /dev -type b -o -type c -not -path '/dev/pts/*'")
    harmless = {"full", "null", "random", "tty", "urandom", "zero"}
    assert set(devices.split()) == {f"/dev/{name}" for name in harmless}


async def test_a_workload_that_kills_all_it_can_keeps_its_sandbox(sandbox):
    # Its own pid namespace is checked first, since there "all" is only its own processes.
    assert await sh(sandbox, "readlink /proc/self/ns/pid") != os.readlink("/proc/self/ns/pid")
    await sh(sandbox, f"sleep {FOREVER} &")
    await until_sleepers(sandbox, 1)
    await sandbox.run_shell("kill -9 -1; kill -9 1")
    await until_sleepers(sandbox, 0)
