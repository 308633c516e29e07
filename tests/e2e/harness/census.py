"""Counts what a node holds, so that a test can see it all given back."""

import asyncio
import os
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

from . import processes
from .node import run
from .timing import PATIENCE_S, POLL_S

MIB = 1 << 20


def loop_devices(folder):
    """Those that are backed by a file in `folder`."""
    # Once its node has been killed, a device shows only the path within its file system.
    tail = str(folder).removeprefix("/var/tmp")
    found = []
    for backing in Path("/sys/block").glob("loop*/loop/backing_file"):
        with suppress(OSError):
            if tail in backing.read_text():
                found.append(backing.parts[3])
    return found


def host_mounts(folder):
    return [
        line for line in processes.read("self", "mountinfo").splitlines() if str(folder) in line
    ]


def disk_use_mb(node):
    run(["sync", "--file-system", node.scratch])
    return (node.root / "scratch.img").stat().st_blocks * 512 / MIB


def scratch_use_mb(node):
    run(["sync", "--file-system", node.scratch])
    return shutil.disk_usage(node.scratch).used / MIB


def census(node):
    def descriptors(*pids):
        return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)

    # Neither is a leak: a shard starts its launcher late, and keeps a spare for a while.
    engine, launchers = node.engine, node.launchers()
    for spare in node.spares()[: len(launchers)]:
        with suppress(ProcessLookupError):
            os.kill(spare, signal.SIGKILL)
    return {
        "descriptors of the supervisor": descriptors(node.supervisor),
        "descriptors of the engine": descriptors(engine) - len(launchers),
        "descriptors of a launcher": max(map(descriptors, launchers), default=0),
        "mounts": len(processes.read(node.supervisor, "mountinfo").splitlines()),
        "mounts on the host": len(host_mounts(node.folder)),
        "cgroups": len(node.enclosure.descendants()),
        "processes": len(node.enclosure.pids()) - len(launchers),
        "children of the engine": len(processes.children(engine)) - len(launchers),
        "zombies of the supervisor": sum(
            map(processes.is_zombie, processes.children(node.supervisor))
        ),
        "sockets of sandboxes": len(list(node.scratch.glob(".*/*"))),
        "loop devices": len(loop_devices(node.folder)),
        "scratch folders": len(os.listdir(node.scratch)),
    }


async def settled_census(node):
    """A count that is not raised by a clean-up still under way."""
    previous = None
    while (current := census(node)) != previous:
        previous = current
        await asyncio.sleep(5 * POLL_S)
    return current


async def assert_returns_to(baseline, node):
    def excess():
        counts = census(node).items()
        return {name: (baseline[name], count) for name, count in counts if count > baseline[name]}

    deadline = time.monotonic() + PATIENCE_S
    while (leaked := excess()) and time.monotonic() < deadline:
        await asyncio.sleep(POLL_S)
    assert not leaked, f"(before, after): {leaked}"
