"""Measures how images are imported, fetched and packed. Start it with `benches/run storage`."""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

from benches import host, results
from benches.storage import bursts, chain, cold, corpus, writing
from benches.storage.rig import Rig

EXPERIMENTS = {
    "burst": bursts.images,
    "workspace": bursts.workspaces,
    "python": cold.python_start,
    "cold": cold.first_command,
    "s3": cold.first_command_from_a_bucket,
    "import": writing.import_time,
    "import-memory": writing.import_memory,
    "pack": writing.pack,
    "chain": chain.measure,
}

IMAGES = 16
ROUNDS = 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benches/run storage", description=__doc__)
    add = parser.add_argument
    add("--dsec", type=Path, required=True, help="the binary to measure")
    add("--rootfs", type=Path, required=True, help="the root tar that every image starts from")
    add("--suite", type=Path, required=True, help="CPython's test suite, as Debian installs it")
    add("--cache", type=Path, default=Path(".cache/storage"), help="where the images are kept")
    add("--bandwidth", type=float, default=500, metavar="MB/S", help="of the store (%(default)s)")
    add("--latency", type=float, default=1, metavar="MS", help="of the store (%(default)s)")
    add("--small", action="store_true", help="only show that it runs: 2 images, a tenth the bytes")
    add("--json", action="store_true", help="print JSON in place of the table")
    names = ", ".join(EXPERIMENTS)
    add("--only", nargs="+", default=EXPERIMENTS, choices=EXPERIMENTS, metavar="NAME", help=names)
    arguments = parser.parse_args()
    if not (arguments.bandwidth > 0 and arguments.latency >= 0):
        parser.error("the bandwidth must be above 0, and the latency at least 0")
    return arguments


async def measure(arguments: argparse.Namespace) -> None:
    machine = host.describe()
    images, rounds, scale = (2, 1, 0.1) if arguments.small else (IMAGES, ROUNDS, 1)
    # `confine` removes it, once nothing can be mounted there.
    work = Path(tempfile.mkdtemp())
    dsec, rootfs = arguments.dsec.resolve(), arguments.rootfs.resolve()
    made = await corpus.prepare(
        arguments.cache.resolve(), rootfs, arguments.suite, dsec, images, work
    )
    rig = Rig(dsec, rootfs, work, made, arguments.bandwidth, arguments.latency, rounds, scale)

    experiments = []
    for name in arguments.only:
        print(f"Measuring {name}", file=sys.stderr)
        experiments.append(await EXPERIMENTS[name](rig))

    notes = {
        "host": machine,
        "emulated store": f"{rig.bandwidth_mb_s:g} MB/s in all and {rig.latency_ms:g} ms "
        "a request, through a FUSE pass-through that runs on the same cores",
        "images": "each is one layer of its own, with Debian and CPython's test suite; "
        f"each sandbox runs {', '.join(corpus.TESTS)}",
        "pre-cached": "on the node's disk, not in its memory",
        "second node": "has an empty cache, and the first node's record of what was read",
        "written": "all writes to the node's disk meanwhile, other programs' too",
        "samples": f"one of each burst; other times are medians of {rounds}",
    }
    if arguments.small:
        notes["warning"] = "--small is below the sizes that the targets are for"
    (results.print_json if arguments.json else results.print_table)(notes, experiments)


if __name__ == "__main__":
    asyncio.run(measure(parse_arguments()))
