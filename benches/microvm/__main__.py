"""Measures microVMs' memory, and their start, pause and fork. Use `benches/run microvm`."""

import argparse
import asyncio
import sys
import tarfile
import tempfile
from pathlib import Path

from benches import host, results
from benches.microvm import lifecycle, memory
from benches.microvm.rig import Rig
from benches.processes import run

EXPERIMENTS = {"lifecycle": lifecycle.measure, "memory": memory.measure}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benches/run microvm", description=__doc__)
    add, names = parser.add_argument, list(EXPERIMENTS)
    add("--dsec", type=Path, required=True, help="the binary to measure")
    add("--rootfs", type=Path, required=True, help="the root tar of every sandbox")
    add("--kernel", type=Path, required=True, help="the guests' vmlinux")
    add("--repository", type=Path, required=True, help="a tar of CPython's test package")
    add("--emulated", action="store_true", help="the host's own processor is emulated")
    add("--vms", type=int, default=8, metavar="N", help="in each arm (%(default)s)")
    add("--rounds", type=int, default=3, metavar="N", help="of the memory arms (%(default)s)")
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--only", nargs="+", default=names, choices=names, metavar="NAME", help=", ".join(names))
    return parser.parse_args()


async def measure(arguments: argparse.Namespace) -> None:
    # `confine` removes it, once nothing can be mounted there.
    work = Path(tempfile.mkdtemp())
    rig = Rig(
        arguments.dsec.resolve(), arguments.kernel.resolve(), work, arguments.vms, arguments.rounds
    )
    with tarfile.open(work / "toolkit.tar", "w") as toolkit:
        toolkit.add(arguments.repository, memory.ARCHIVE)
    for name, source in ("debian", arguments.rootfs), (memory.TOOLKIT, work / "toolkit.tar"):
        await run(rig.dsec, "image", "import", "--store", rig.store, source, name)

    times = "emulated, and say nothing of hardware" if arguments.emulated else "measured"
    notes, experiments = {"host": host.describe(), "memory": "measured", "times": times}, []
    for name in arguments.only:
        print(f"Measuring {name}", file=sys.stderr)
        experiments += await EXPERIMENTS[name](rig)
    (results.print_json if arguments.json else results.print_table)(notes, experiments)


if __name__ == "__main__":
    asyncio.run(measure(parse_arguments()))
