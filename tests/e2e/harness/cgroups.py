"""A cgroup for each node, beneath pytest's own, as a service manager would give it.

Version 2 requires that. Elsewhere too it tells one node's processes and cgroups from all others.
"""

import errno
import os
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from .timing import wait_until

CONTROLLERS = ["cpu", "memory", "pids"]
AGAIN = "again-"
MOUNTS = Path("/sys/fs/cgroup")
PURE_V2 = (MOUNTS / "cgroup.controllers").exists()


def own_cgroups():
    """This process's cgroup in each hierarchy that dsec uses, version 2 first."""
    folders = []
    for line in sorted(Path("/proc/self/cgroup").read_text().splitlines()):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            folders.append(MOUNTS / ("" if PURE_V2 else "unified") / path.lstrip("/"))
        elif set(controllers.split(",")) & {*CONTROLLERS, "cpuacct"}:
            folders.append(MOUNTS / controllers / path.lstrip("/"))
    return folders


@contextmanager
def delegated():
    """Gives the cgroups beneath which nodes may have theirs."""
    parents = own_cgroups()
    if not PURE_V2:
        yield parents
        return

    # A cgroup hands controllers down only while no process is in it.
    [parent] = parents
    leaf, switch = parent / f"pytest-{os.getpid()}", parent / "cgroup.subtree_control"
    missing = [name for name in CONTROLLERS if name not in switch.read_text().split()]
    leaf.mkdir()
    try:
        (leaf / "cgroup.procs").write_text("0")
        try:
            switch.write_text(" ".join(f"+{name}" for name in missing))
        except OSError as error:
            advice = "run it under `systemd-run --scope -p Delegate=yes`"
            pytest.exit(f"pytest needs {parent} to itself ({error}): {advice}", returncode=1)
        try:
            yield parents
        finally:
            switch.write_text(" ".join(f"-{name}" for name in missing))
    finally:
        (parent / "cgroup.procs").write_text("0")
        leaf.rmdir()


class Enclosure:
    def __init__(self, parents):
        name = f"e2e-{uuid.uuid4().hex[:8]}"
        self.folders = [parent / name for parent in parents]

    def command(self, argv):
        """`argv`, wrapped so that it starts in these cgroups."""
        folders = self.folders
        if self.pids():
            # A killed node's sandboxes are there. Like a new scope, this is beside them.
            folders = [folder / f"{AGAIN}{uuid.uuid4().hex[:8]}" for folder in folders]
        elif PURE_V2:
            # What a killed node left would keep a new one out. A service manager clears it too.
            self.remove()
        for folder in folders:
            folder.mkdir(exist_ok=True)
        join = 'until [ "$1" = -- ]; do echo 0 >"$1/cgroup.procs"; shift; done; shift; exec "$@"'
        return ["sh", "-ec", join, "sh", *folders, "--", *argv]

    def descendants(self):
        below = [path for folder in self.folders for path in _tree(folder)[:-1]]
        return [path for path in below if not path.name.startswith(AGAIN)]

    def pids(self):
        found = set()
        for cgroup in _tree(self.folders[0]):
            with suppress(OSError):
                found.update(map(int, (cgroup / "cgroup.procs").read_text().split()))
        return found

    def remove(self):
        """Ends whatever a failed test left in here."""
        if self.pids():
            (self.folders[0] / "cgroup.kill").write_text("1")
        for folder in self.folders:
            wait_until(lambda folder=folder: _try_to_remove(folder), f"{folder} is empty")


def _tree(folder):
    """Children come before their parents."""
    return [Path(path) for path, _, _ in os.walk(folder, topdown=False)]


def _try_to_remove(folder):
    try:
        for cgroup in _tree(folder):
            cgroup.rmdir()
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.ENOENT):
            raise
    return not folder.exists()
