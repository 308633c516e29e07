"""Times everyday work inside dsec's sandboxes, and in Docker's and gVisor's on the same image."""

import argparse
import asyncio
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from benches import host
from benches.arms import docker
from benches.figures.base import turns
from benches.markdown import rewrite, table
from benches.page import PAGE
from benches.processes import run
from benches.work.jobs import JOBS, READ, Job
from benches.work.timing import Shell, node, seconds

#: Seconds by arm, one for each round.
Times = dict[str, list[float]]

PARTS = ["jobs", "first-read", "gvisor"]
HEADLINE = ["tests", "pip", "build", "sqlite", "copy", "remove"]
JOB_TARGET, FIRST_READ_TARGET = 1.05, 1.5


async def one_round(arms: dict[str, Shell], jobs: list[Job], times: dict[str, Times]) -> None:
    """Each arm gets a new sandbox, and they take turns at each job."""
    sandboxes: dict[str, Any] = {name: await arm.create_and_run() for name, arm in arms.items()}
    for name, arm in arms.items():
        await seconds(arm, sandboxes[name], READ)
    for job in jobs:
        for name, arm in arms.items():
            times[job.title][name].append(await seconds(arm, sandboxes[name], job))
        taken = ", ".join(f"{name} {each[-1]:.2f} s" for name, each in times[job.title].items())
        print(f"{job.title}: {taken}", file=sys.stderr)
    for name, arm in arms.items():
        await arm.stop(sandboxes[name])


async def cold_read(arm: Shell) -> float:
    """With no page, name or inode of any file in memory but those in use."""
    sandbox: Any = await arm.create()
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("3")
    elapsed_s = await seconds(arm, sandbox, READ)
    await arm.stop(sandbox)
    return elapsed_s


async def first_reads(binary: Path, store: Path, peer: Shell, rounds: int) -> dict[str, Times]:
    uncached, cached, theirs = [], [], []
    async for name, _ in turns({"dsec": None, "docker": None}, rounds):
        if name == "docker":
            theirs.append(await cold_read(peer))
            continue
        with tempfile.TemporaryDirectory() as root:
            async with node(binary, store, Path(root)) as arm:
                uncached.append(await cold_read(arm))
                cached.append(await cold_read(arm))
    return {
        "First read of `/usr`, which the node has not cached": {"dsec": uncached, "docker": theirs},
        "The same from the node's cache, with nothing in memory": {
            "dsec": cached,
            "docker": theirs,
        },
    }


def cells(times: Times, target: float) -> list[str]:
    ratios = [ours / theirs for ours, theirs in zip(times["dsec"], times["docker"], strict=True)]
    return [
        *(f"{median(times[name]) * 1000:,.0f} ms" for name in ("dsec", "docker")),
        f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{target}×, {'met' if median(ratios) <= target else 'missed'}",
    ]


def headline(times: dict[str, Times], heading: Sequence[str]) -> str:
    rows = []
    for title in (JOBS[name].title for name in HEADLINE):
        ours, theirs, ratio, _ = cells(times[title], JOB_TARGET)
        rows.append((title, ours, theirs, ratio.split()[0]))
    return table(("Inside a sandbox", *heading[:3]), *rows)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benches/run work", description=__doc__)
    parser.add_argument("--dsec", type=Path, required=True, help="the binary to measure")
    parser.add_argument("--rootfs", type=Path, required=True, help="the root tar of every arm")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", default=PARTS, choices=PARTS, help="parts to measure")
    parser.add_argument(
        "--jobs", nargs="+", choices=JOBS, help="jobs to keep; some need the files of earlier ones"
    )
    return parser.parse_args()


async def main() -> None:
    options = parse_arguments()
    jobs = [job for name, job in JOBS.items() if name in (options.jobs or JOBS)]
    binary, work, machine = options.dsec.resolve(), Path(tempfile.mkdtemp()), host.describe()
    await run(binary, "image", "import", "--store", work / "store", options.rootfs, "debian")

    def show(part: str, *paragraphs: str) -> None:
        print(*paragraphs, sep="\n\n", end="\n\n", flush=True)
        if not options.jobs:
            rewrite(PAGE, f"work-{part}", *paragraphs)
            print(f"Rewrote that in {PAGE}", file=sys.stderr)

    async with docker.start(work, options.rootfs) as peers:
        heading = "dsec", peers["docker"].description.split("+")[0], "dsec's time", "Target"
        async with node(binary, work / "store", work / "root") as ours:
            os.sync()
            if "jobs" in options.only:
                times: dict[str, Times] = defaultdict(lambda: defaultdict(list))
                arms: dict[str, Shell] = {"dsec": ours, "docker": peers["docker"]}
                for _ in range(options.rounds):
                    await one_round(arms, jobs, times)
                    arms = dict(reversed(arms.items()))
                rows = [(title, *cells(each, JOB_TARGET)) for title, each in times.items()]
                how = f"Measured over {options.rounds} rounds on {machine}."
                show("jobs", how, table(("Job", *heading), *rows))
                if not options.jobs:
                    rewrite("README.md", "work", headline(times, heading))
            if "first-read" in options.only:
                times = await first_reads(binary, work / "store", peers["docker"], options.rounds)
                rows = [(title, *cells(each, FIRST_READ_TARGET)) for title, each in times.items()]
                show(
                    "first-read", table((f"Measured over {options.rounds} rounds", *heading), *rows)
                )
            if "gvisor" in options.only:
                times = defaultdict(lambda: defaultdict(list))
                await one_round({"dsec": ours, "gvisor": peers["gvisor"]}, jobs, times)
                rows = [
                    (title, f"{own * 1000:,.0f} ms", f"{other * 1000:,.0f} ms ({other / own:.1f}×)")
                    for title, each in times.items()
                    for own, other in zip(each["dsec"], each["gvisor"], strict=True)
                ]
                show("gvisor", table(("Job, measured once", "dsec", "gVisor"), *rows))


if __name__ == "__main__":
    asyncio.run(main())
