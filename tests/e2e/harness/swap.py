"""Swap and memory in tests. Swap is the whole host's, so only a node's own file is ever touched."""

import ctypes
import os
from contextlib import contextmanager
from pathlib import Path

from . import processes
from .cgroups import PURE_V2
from .inside import sh

MIB = 1 << 20

# Holds random bytes, and prints their digest each time that it is asked.
HOLDER = """
import hashlib, mmap, os, sys
size = int(sys.argv[1]) << 20
data = mmap.mmap(-1, size, flags=getattr(mmap, sys.argv[2]))
for _ in range(size >> 20):
    data.write(os.urandom(1 << 20))
while True:
    with open("/tmp/digest", "w") as pipe:
        print(hashlib.md5(data).hexdigest(), file=pipe)
    open("/tmp/heard").read()
"""


def swap_file(node):
    return node.root / "swap.img"


def swaps():
    """The size in MiB of each of the host's swap areas."""
    rows = [line.split() for line in Path("/proc/swaps").read_text().splitlines()[1:]]
    return {row[0]: round(int(row[2]) / 1024) for row in rows}


def own_swap_mb(node):
    # The path may be as another mount namespace has it.
    suffix = f"{node.folder.name}/root/swap.img"
    return sum(size for path, size in swaps().items() if path.endswith(suffix))


@contextmanager
def swapping(node):
    """Turns the node's swap off afterwards, if the test has kept the node from doing so."""
    try:
        yield node
    finally:
        try:
            node.destroy()
        finally:
            if own_swap_mb(node):
                assert ctypes.CDLL(None).swapoff(os.fsencode(swap_file(node))) == 0


async def hold(sandbox, size_mb, sharing="MAP_PRIVATE"):
    """Starts a service with a working set. Gives its digest."""
    await sandbox.write_file("/tmp/holder.py", HOLDER.encode())
    await sh(
        sandbox,
        f"""
        mkfifo /tmp/digest /tmp/heard
        python3 /tmp/holder.py {size_mb} {sharing} >/dev/null 2>&1 &
        """,
    )
    return await digest(sandbox)


async def digest(sandbox):
    return await sh(sandbox, "cat /tmp/digest; : >/tmp/heard")


def cgroup_file(node, sandbox, name):
    folders = (path for path in node.enclosure.descendants() if path.name == sandbox.id)
    return next(folder / name for folder in folders if (folder / name).exists())


def resident_mb(node, sandbox):
    """As the host sees it, so that asking wakes nothing."""
    name = "memory.current" if PURE_V2 else "memory.usage_in_bytes"
    return int(cgroup_file(node, sandbox, name).read_text()) / MIB


def swapped_mb(node, sandbox):
    if PURE_V2:
        return int(cgroup_file(node, sandbox, "memory.swap.current").read_text()) / MIB
    lines = cgroup_file(node, sandbox, "memory.stat").read_text().splitlines()
    return int(dict(map(str.split, lines))["swap"]) / MIB


def processes_of(node, sandbox):
    return [pid for pid in node.enclosure.pids() if sandbox.id in processes.read(pid, "cgroup")]


def is_microvm(node, sandbox):
    return (node.scratch / ".machines" / sandbox.id).exists()


def is_frozen(node, sandbox):
    if is_microvm(node, sandbox):
        return not processes_of(node, sandbox)
    return cgroup_file(node, sandbox, "cgroup.freeze").read_text() == "1\n"


def limit_memory(node, size_mb):
    """Of a whole node that is running."""
    name = "memory.max" if PURE_V2 else "memory.limit_in_bytes"
    [limit] = [folder / name for folder in node.enclosure.folders if (folder / name).exists()]
    limit.write_text(str(size_mb * MIB))
