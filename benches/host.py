"""Facts about the machine, from /proc."""

import mmap
import os
import platform
import re
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
PURE_V2 = (CGROUPS / "cgroup.controllers").exists()


def describe() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cgroups = "v2" if PURE_V2 else "v1"
    return (
        f"{len(os.sched_getaffinity(0))} CPUs ({model[1] if model else platform.machine()}), "
        f"{meminfo_kib()['MemTotal'] / 2**20:.0f} GiB, Linux {platform.release()}, "
        f"cgroup {cgroups}, load {os.getloadavg()[0]:.1f} at the start"
    )


def memory_in_use_kib() -> int:
    """All memory that is neither free nor clean file cache.

    Subtracting counts processes, tmpfs, dirty cache, slab, page tables, kernel stacks, per-CPU and
    vmalloc memory once each, and also what /proc/meminfo has no line for, such as pipe buffers.
    """
    kib = meminfo_kib()
    clean_cache = kib["Active(file)"] + kib["Inactive(file)"] - kib["Dirty"] - kib["Writeback"]
    return kib["MemTotal"] - kib["MemFree"] - per_cpu_free_kib() - clean_cache


def per_cpu_free_kib() -> int:
    """Free pages that CPUs keep at hand. MemFree omits them, and they can be hundreds of MiB."""
    pages = re.findall(r"^\s+count:\s+(\d+)", Path("/proc/zoneinfo").read_text(), re.MULTILINE)
    return sum(map(int, pages)) * mmap.PAGESIZE // 1024


def meminfo_kib() -> dict[str, int]:
    lines = re.findall(r"^(\S+):\s+(\d+) kB", Path("/proc/meminfo").read_text(), re.MULTILINE)
    return {name: int(kib) for name, kib in lines}
