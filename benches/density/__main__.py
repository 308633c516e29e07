"""Measures a crowded node, pauses, CPU classes and networking. Use `benches/run density`."""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

from benches import host, results
from benches.density import ceiling, classes, crowd, network, pause
from benches.density.rig import Rig
from benches.processes import run

# Each has a node of its own. They go first: the kernel takes long to free a crowd.
ALONE = {"pause": pause.working_set, "cpu": classes.beside_load, "network": network.at_once}
# These share a crowd, which only grows.
CROWDED = {
    "crowd": crowd.latency,
    "idle": crowd.idle,
    "restart": crowd.restart,
    "beyond": ceiling.approach,
}

LIVE = 3200
GOAL = 10_000
LINKED = 1000


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benches/run density", description=__doc__)
    add, names = parser.add_argument, [*ALONE, *CROWDED]
    add("--dsec", type=Path, required=True, help="the binary to measure")
    add("--rootfs", type=Path, required=True, help="the root tar of every sandbox")
    add("--pid-max", type=int, required=True, help="the host's limit on processes and threads")
    add("--live", type=int, default=LIVE, metavar="N", help="the size of the crowd (%(default)s)")
    add("--goal", type=int, default=GOAL, metavar="N", help="where `beyond` stops (%(default)s)")
    add("--linked", type=int, default=LINKED, metavar="N", help="for `network` (%(default)s)")
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--only", nargs="+", default=names, choices=names, metavar="NAME", help=", ".join(names))
    arguments = parser.parse_args()
    if not crowd.FEW < arguments.live <= arguments.goal:
        parser.error(f"--live must be above {crowd.FEW}, and at most --goal")
    return arguments


async def measure(arguments: argparse.Namespace) -> None:
    def chosen(name: str) -> bool:
        if name in arguments.only:
            print(f"Measuring {name}", file=sys.stderr)
        return name in arguments.only

    notes = {"host": host.describe()}
    if arguments.live < LIVE:
        notes["warning"] = f"--live is below the {LIVE:,} that the targets are for"
    # `confine` removes it, once nothing can be mounted there.
    work = Path(tempfile.mkdtemp())
    sizes = arguments.live, arguments.goal, arguments.linked
    rig = Rig(arguments.dsec.resolve(), work, arguments.pid_max, *sizes)
    await run(rig.dsec, "image", "import", "--store", rig.store, arguments.rootfs, "debian")
    await run("sync", "--file-system", work)

    experiments = [await ALONE[name](rig) for name in ALONE if chosen(name)]
    if CROWDED.keys() & arguments.only:
        print(f"Starting {rig.live:,} containers", file=sys.stderr)
        async with crowd.gather(rig) as gathered:
            experiments += [await CROWDED[name](gathered) for name in CROWDED if chosen(name)]
    (results.print_json if arguments.json else results.print_table)(notes, experiments)


if __name__ == "__main__":
    asyncio.run(measure(parse_arguments()))
