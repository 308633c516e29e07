"""The CPU time of the stages that all of a node's files pass through, and their ceilings."""

import argparse
import asyncio
import fcntl
import os
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benches.arms import dsec
from benches.markdown import rewrite, table
from benches.page import PAGE
from benches.processes import run
from benches.work.timing import node

#: What `engine/cache` starts on a node of 190 cores, at most.
FUSE_THREADS, FILLING_THREADS = 32, 64
VOLUMES = 3000
# From linux/btrfs.h.
SUBVOL_CREATE, SNAP_DESTROY, QGROUP_LIMIT = 0x5000940E, 0x5000940F, 0x8030942B

# Reads each file of /usr and leaves none of it in memory.
READ = """python3 -c '
import os
total = 0
for folder, _, names in os.walk("/usr"):
    for path in (f"{folder}/{name}" for name in names):
        if os.path.islink(path) or not os.path.getsize(path):
            continue
        with open(path, "rb", 0) as file:
            total += len(file.read())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
print(total)'"""


def threads(proc: Path, prefix: str) -> set[Path]:
    def is_named(thread: Path) -> bool:
        try:
            return (thread / "comm").read_text().startswith(prefix)
        except OSError:
            return False

    return set(filter(is_named, proc.glob("[0-9]*/task/*")))


def cpu_s(group: set[Path]) -> float:
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in group) / 1e9


def process_cpu_s(thread: Path) -> float:
    """This also counts its threads that have ended."""
    fields = (thread.parents[1] / "stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def cache(arm: dsec.DSec) -> str:
    sandbox = await arm.create()
    fuse, shards = threads(Path("/proc"), "fuser-"), threads(Path("/proc"), "shard-")

    def clocks() -> list[float]:
        return [cpu_s(fuse), process_cpu_s(min(fuse)) - cpu_s(fuse), process_cpu_s(min(shards))]

    async def read() -> tuple[list[float], float]:
        before = clocks()
        exit_code, output = await arm.run_shell(sandbox, READ)
        if exit_code != 0:
            raise RuntimeError("could not read the image")
        spent = [now - then for now, then in zip(clocks(), before, strict=True)]
        return spent, int(output) / 1e9

    (_, filling_s, shard_s), missed_gb = await read()
    (hit_s, *_), hit_gb = await read()
    await arm.stop(sandbox)

    def row(stage: str, s_per_gb: float, width: int, unit: str) -> tuple[str, ...]:
        return stage, f"{s_per_gb:.2f} s", f"{width} {unit}", f"{width / s_per_gb:.1f} GB/s"

    return table(
        ("The cache", "CPU for a GB (measured)", "At once, on 190 cores", "Ceiling (derived)"),
        row("Answering hits", hit_s / hit_gb, FUSE_THREADS, "threads"),
        row("Verifying and storing misses", filling_s / missed_gb, FILLING_THREADS, "threads"),
        row("Fetching the misses of one layer", shard_s / missed_gb, 1, "shard"),
    )


def scratch(folder: Path, cleaner: set[Path], committer: set[Path]) -> str:
    """Makes and removes volumes by the calls that a launcher and a shard make."""
    disk = os.open(folder, os.O_DIRECTORY)
    names = [f".bench-{number}" for number in range(VOLUMES)]
    spent = dict.fromkeys([SUBVOL_CREATE, QGROUP_LIMIT, SNAP_DESTROY], 0.0)

    def call(target: int, request: int, argument: bytes) -> None:
        buffer, began = bytearray(argument), time.thread_time()
        fcntl.ioctl(target, request, buffer)
        spent[request] += time.thread_time() - began

    def since(group: set[Path]) -> Callable[[], float]:
        before = cpu_s(group)
        return lambda: cpu_s(group) - before

    cleaning_s, committing_s = since(cleaner), since(committer)
    for name in names:
        call(disk, SUBVOL_CREATE, struct.pack("q4088s", 0, name.encode()))
        for part in "upper", "work":
            (folder / name / part).mkdir()
        volume = os.open(folder / name, os.O_DIRECTORY)
        call(volume, QGROUP_LIMIT, struct.pack("6Q", 0, 1, 1 << 30, 0, 0, 0))
        os.close(volume)
    # Real sandboxes live through a commit.
    time.sleep(5)
    for name in names:
        call(disk, SNAP_DESTROY, struct.pack("q4088s", 0, name.encode()))
    os.close(disk)
    time.sleep(8)
    last_s = -1.0
    while cleaning_s() - last_s > 0.005:
        last_s = cleaning_s()
        time.sleep(4)

    stages = {
        "Making and deleting its subvolume, under the folder's lock": (
            spent[SUBVOL_CREATE] + spent[SNAP_DESTROY]
        ),
        "Setting its limit, under the quotas' lock": spent[QGROUP_LIMIT],
        "Commits, on one kernel thread": committing_s(),
        "Freeing it, on another": cleaning_s(),
    }
    return table(
        ("The scratch disk", "CPU for a sandbox (measured)", "Ceiling (derived)"),
        *(
            (name, f"{s / VOLUMES * 1e6:.0f} µs", f"{VOLUMES / s:,.0f}/s")
            for name, s in stages.items()
        ),
    )


async def main() -> None:
    parser = argparse.ArgumentParser("benches/run stages", description=__doc__)
    parser.add_argument("--dsec", type=Path, required=True, help="the binary to measure")
    parser.add_argument("--rootfs", type=Path, required=True, help="the tar to read")
    parser.add_argument("--host-proc", type=Path, required=True, help="shows the kernel's threads")
    options = parser.parse_args()
    binary, work = options.dsec.resolve(), Path(tempfile.mkdtemp())
    await run(binary, "image", "import", "--store", work / "store", options.rootfs, "debian")
    others = threads(options.host_proc, "btrfs-")
    async with node(binary, work / "store", work / "root") as arm:
        kernel = [threads(options.host_proc, f"btrfs-{job}") - others for job in ("clean", "trans")]
        tables = [await cache(arm)]
        engine = min(threads(Path("/proc"), "shard-"))
        tables.append(scratch(engine / f"root{work}/root/run/scratch", *kernel))
    print(*tables, sep="\n\n")
    rewrite(PAGE, "file-stages", *tables)
    print(f"Rewrote that in {PAGE}", file=sys.stderr)


if __name__ == "__main__":
    asyncio.run(main())
