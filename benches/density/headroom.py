"""What a crowd uses up, and how much of each it must leave to the rest of the host."""

import os
import resource
import shutil
from dataclasses import dataclass
from pathlib import Path

from benches import host
from benches.density.rig import MIB, Node, Rig

RESERVED_SHARE = 0.2
RESERVED_DISK_MIB = 2048


@dataclass(frozen=True)
class Supply:
    unit: str
    left: float
    #: Of what is left.
    reserved: float


def supplies(rig: Rig, node: Node) -> dict[str, Supply]:
    # Unlike the folders of /proc, this counts the threads of every pid namespace.
    threads = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
    most_threads = min(rig.pid_max, int(Path("/proc/sys/kernel/threads-max").read_text()))
    kib, engine = host.meminfo_kib(), node.engine()
    most_files, _ = resource.prlimit(engine, resource.RLIMIT_NOFILE)
    files = len(os.listdir(f"/proc/{engine}/fd"))
    return {
        "the host's pids": Supply("", most_threads - threads, most_threads * RESERVED_SHARE),
        "the host's memory": Supply(
            "MiB", kib["MemAvailable"] / 1024, kib["MemTotal"] / 1024 * RESERVED_SHARE
        ),
        "the host's disk": Supply("MiB", shutil.disk_usage(rig.work).free / MIB, RESERVED_DISK_MIB),
        # Running out of these harms only our own node, which should refuse in good order.
        "the engine's descriptors": Supply("", most_files - files, 0),
    }


def first_short(rig: Rig, node: Node) -> str | None:
    short = (name for name, each in supplies(rig, node).items() if each.left < each.reserved)
    return next(short, None)
