"""Hosts that lack something, and what a node inherits from whatever starts it."""

import asyncio
import errno
import json
import re
import sys

import pytest
from harness import processes
from harness.cgroups import MOUNTS, PURE_V2
from harness.inside import sh
from harness.node import binary, run, started
from harness.swap import limit_memory
from harness.timing import PATIENCE_S, eventually

from libdsec import DSecError

# Runs a program in which one system call fails.
FAILING = """
import ctypes, os, struct, sys
call, error = map(int, sys.argv[1:3])
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, call), (6, 0, 0, 0x50000 | error), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program = struct.pack("HP", len(steps), ctypes.addressof(code))
assert ctypes.CDLL(None).prctl(22, ctypes.c_ulong(2), program) == 0
os.execvp(sys.argv[3], sys.argv[3:])
"""
IO_URING_SETUP, FSOPEN = 425, 430


def failing(call, error):
    return [sys.executable, "-c", FAILING, str(call), str(error)]


def after(script, namespace="--mount"):
    return ["unshare", namespace, "sh", "-ec", f'{script}; exec "$@"', "sh"]


def lacks(node, wrapper):
    """Each with what was found, once `serve` and `doctor` are seen to agree."""
    node.argv = [*wrapper, *node.argv]
    first, _, rest = node.refusal().partition("\n")
    assert first == "dsec: this host cannot run a node:"
    assert not node.root.exists() and not node.enclosure.descendants()

    report = run(node.enclosure.command([*wrapper, binary(), "doctor", "--json"]), expect=1)
    missing = [check for check in json.loads(report.stdout) if check["status"] == "missing"]
    assert rest == "".join("  {check}: {detail}\n    fix: {fix}\n".format(**it) for it in missing)
    assert all(check["fix"] for check in missing)
    return {check["check"]: check["detail"] for check in missing}


OLD_KERNEL = ["setarch", "--uname-2.6"]
FEW_FILES = ["prlimit", "--nofile=100"]
NO_DEVICES = after("mount -t tmpfs dev /dev; mknod /dev/null c 1 3")
NO_PROGRAMS = ["env", "PATH=/nonexistent"]


@pytest.mark.lab
@pytest.mark.parametrize(
    ("wrapper", "expected"),
    [
        (OLD_KERNEL, {"kernel": r"2\.6\..* is older than 6\.8"}),
        (FEW_FILES, {"open files": "is 100, and a node needs 256"}),
        (["prlimit", "--fsize=1000000"], {"file size": "1000000 bytes"}),
        (NO_PROGRAMS, {"mkfs.btrfs": "No such file"}),
        (NO_DEVICES, {"loop devices": "/dev/loop", "fuse": "/dev/fuse"}),
        (after(f"umount --lazy {MOUNTS}"), {"cgroups": "version 2: it is not mounted"}),
        (failing(IO_URING_SETUP, errno.EPERM), {"io_uring": "not permitted"}),
        (
            failing(FSOPEN, errno.ENODEV),
            dict.fromkeys(["overlay", "erofs", "btrfs"], "the kernel does not have it"),
        ),
        (
            [*OLD_KERNEL, *FEW_FILES, *NO_PROGRAMS],
            dict.fromkeys(["kernel", "open files", "mkfs.btrfs"], ""),
        ),
    ],
)
def test_all_that_a_host_lacks_is_named_and_nothing_is_changed(new_node, wrapper, expected):
    found = lacks(new_node(), wrapper)
    assert set(found) == set(expected)
    assert all(re.search(expected[name], found[name]) for name in found), found


@pytest.mark.lab
def test_a_missing_controller_is_named(new_node):
    node = new_node()
    if PURE_V2:
        # A cgroup that is handed all but one.
        [own] = node.enclosure.folders
        script = f"""mkdir {own}/part; echo 0 >{own}/part/cgroup.procs
            echo +cpu +pids >{own}/cgroup.subtree_control"""
    else:
        script = f"umount --lazy {MOUNTS}/memory"
    node.argv = [*after(script), *node.argv]
    assert re.search(r"cgroups: .*(controllers|not) memory\n +fix: .*Delegate=yes", node.refusal())


def test_a_rootless_container_and_its_limit_on_namespaces_are_named(new_node):
    found = lacks(new_node(), after("echo 0 >/proc/sys/user/max_net_namespaces", "--map-root-user"))
    assert found["root"] == "only of a user namespace"
    assert found["namespaces"] == "user.max_net_namespaces is 0"


def with_tasks(node, most):
    [cgroup] = [folder for folder in node.enclosure.folders if PURE_V2 or "pids" in folder.parts]
    return after(f"echo {most} >{cgroup}/pids.max")


@pytest.mark.lab
def test_a_limit_on_tasks_is_named(new_node):
    node = new_node()
    assert lacks(node, with_tasks(node, 10)) == {"tasks": "the limit is 10, and a node needs 64"}


async def test_the_lowest_limits_that_are_accepted_run_a_sandbox(new_node, launch):
    node = new_node(shards=2)
    node.argv = [*with_tasks(node, 64), "prlimit", "--nofile=256", *node.argv]
    async with node.start().client() as client:
        assert await sh(await launch(client), "echo it runs") == "it runs"


async def test_a_lack_does_not_keep_a_node_from_adopting_sandboxes(new_node, launch):
    node = new_node().start()
    async with node.client() as client:
        sandbox = await launch(client)
        node.kill_supervisor()
        node.argv = [*NO_PROGRAMS, *node.argv]
        await asyncio.to_thread(node.start)
        assert await sh(sandbox, "echo adopted") == "adopted"


@pytest.mark.lab
async def test_in_a_pod_a_shortage_of_memory_kills_one_sandbox(new_node, launch):
    """The node starts as the kubelet leaves it. A limit on its cgroup stands for the host's."""
    node = new_node()
    group = node.enclosure.folders[0] / "memory.oom.group"
    node.argv = ["choom", "-n", "996", "--", *node.argv]
    if PURE_V2:
        node.argv = [*after(f"echo 1 >{group}"), *node.argv]
    async with node.start().client() as client:
        own = [node.supervisor, node.engine, *started(node.supervisor, "cache")]
        hog, bystander = [await launch(client, memory_limit_mb=2048) for _ in range(2)]
        limit_memory(node, 400)
        with pytest.raises(DSecError) as raised:
            await hog.run(["tail", "/dev/zero"], timeout=PATIENCE_S)
        assert raised.value.blame == "platform"
        assert await sh(bystander, "cat /proc/self/oom_score_adj") == "500"
        assert [processes.read(pid, "oom_score_adj") for pid in own] == ["0\n"] * 3
        assert node.engine == own[1]
    if PURE_V2:
        # As when the runtime updates the container.
        group.write_text("1")
        await eventually(lambda: group.read_text() == "0\n", "it is off again")
