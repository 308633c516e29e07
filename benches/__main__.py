"""Measures dsec beside Docker, gVisor, runc, bubblewrap and no sandbox, for `make bench`."""

import argparse
import asyncio
import resource
import sys
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from benches import host, lineup, page
from benches.arms.base import Arm, Runner, System
from benches.arms.dsec import DSec
from benches.figures import humaneval, latency, memory, throughput
from benches.figures.base import Figure
from benches.report import Report

# Each with the kind of system that takes part. Memory goes first, before other figures leave
# daemons with spare heap to hand out.
FIGURES: dict[str, tuple[type[System], Callable[[Any], Awaitable[list[Figure]]]]] = {
    "memory": (Arm, memory.measure),
    "create": (Arm, latency.create),
    "command": (Arm, latency.command),
    "session": (DSec, latency.session),
    "once": (Arm, latency.once),
    "throughput": (Arm, throughput.measure),
    "humaneval": (Runner, humaneval.measure),
}

# The figures that each of these arms takes part in, unless it is asked for by name.
VARIANTS = {
    "dsec-1-shard": {"throughput"},
    "dsec-network": {"create", "once", "throughput"},
    "gvisor": {"create", "command"},
    "floor": {"create", "command"},
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benches/run", description=__doc__)
    parser.add_argument("--dsec", type=Path, required=True, help="the binary to measure")
    parser.add_argument("--rootfs", type=Path, required=True, help="the root tar of every arm")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument(
        "--only",
        nargs="+",
        default=[],
        choices=[*lineup.NAMES, *FIGURES],
        metavar="NAME",
        help=f"arms ({', '.join(lineup.NAMES)}) and figures ({', '.join(FIGURES)}) to keep",
    )
    return parser.parse_args()


async def measure(arguments: argparse.Namespace) -> Report:
    figure_names = [name for name in FIGURES if name in arguments.only] or list(FIGURES)
    arm_names = [name for name in lineup.NAMES if name in arguments.only] or lineup.NAMES
    machine = host.describe()

    async with AsyncExitStack() as stack:
        # `confine` removes it, once nothing can be mounted there.
        work = Path(tempfile.mkdtemp())
        print(f"Starting {', '.join(arm_names)}", file=sys.stderr)
        arms = await lineup.start(
            stack, arm_names, work, arguments.rootfs.resolve(), arguments.dsec.resolve()
        )
        figures = []
        for name in figure_names:
            print(f"Measuring {name}", file=sys.stderr)
            kind, measure_figure = FIGURES[name]
            entrants = {label: arm for label, arm in arms.items() if isinstance(arm, kind)}
            for variant, concerned in VARIANTS.items():
                if name not in concerned and variant not in arguments.only:
                    entrants.pop(variant, None)
            figures += await measure_figure(entrants)
    return Report(machine, {name: arm.description for name, arm in arms.items()}, figures)


def main() -> None:
    arguments = parse_arguments()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if sys.version_info < (3, 12):
        # The default is a thread for each child, whose memory would count against the peers.
        asyncio.set_child_watcher(asyncio.PidfdChildWatcher())
    report = asyncio.run(measure(arguments))
    if arguments.json:
        report.print_json()
    else:
        report.print_table()
    if not arguments.only:
        page.write(report)
        print(f"Rewrote the figures in {page.PAGE} and README.md", file=sys.stderr)


if __name__ == "__main__":
    main()
