"""The host's memory under VMs that mostly idle, with and without pmem and DAMON."""

import asyncio
import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

from benches.microvm.rig import PATIENCE_S, Node, Rig, kinds_mib
from benches.results import Experiment, Row
from libdsec import Sandbox

ARMS = {
    "block only": ("block", False),
    "pmem": ("pmem", False),
    "DAMON with reporting": ("block", True),
    "both": ("pmem", True),
}
PEAK_TARGETS = {"pmem": 40.2}
MEAN_TARGETS = {"DAMON with reporting": 21.2}

TOOLKIT, ARCHIVE = "repository", "opt/repository.tar"
UNPACK = f"mkdir /repo && tar -xf /{ARCHIVE} -C /repo"
TEST = "cd /repo/test && python3 -m unittest test_textwrap test_shlex test_fnmatch"
RUNS = 3
LIFE_PER_BUSY_TIME = 10


async def work(sandbox: Sandbox, run: int) -> float:
    """Gives the seconds that it took."""
    script = f"{UNPACK} && {TEST}" if run == 0 else TEST
    result = await sandbox.run_shell(script, timeout=PATIENCE_S)
    if result.exit_code != 0:
        raise RuntimeError(f"the workload failed: {result.stderr.decode(errors='replace')[-2000:]}")
    return result.duration


async def arm(node: Node, vms: int, life_s: float) -> tuple[list[dict[str, float]], float]:
    """Gives samples of the memory in use, and the share of their lives that the VMs idled."""

    async def until(share_of_life: float) -> None:
        await asyncio.sleep(began + share_of_life * life_s - perf_counter())

    async def live(number: int) -> float:
        # They start in turn over the first period.
        birth, busy_s = number / vms / RUNS, 0.0
        await until(birth)
        async with await node.create([TOOLKIT]) as sandbox:
            for run in range(RUNS):
                await until(birth + run / RUNS)
                async with cores:
                    busy_s += await work(sandbox, run)
            await until(birth + 1)
        return 1 - busy_s / life_s

    # A VM waits, idle, for a core. Sharing one would stretch its work over its idle time.
    cores = asyncio.Semaphore(len(os.sched_getaffinity(0)))
    node.evict_files()
    before, began, samples = kinds_mib(), perf_counter(), []
    lives = asyncio.gather(*map(live, range(vms)))
    while not lives.done():
        samples.append({kind: mib - before[kind] for kind, mib in kinds_mib().items()})
        await asyncio.sleep(life_s / 500)
    return samples, statistics.mean(lives.result())


@dataclass(frozen=True)
class Figures:
    peak_mib: float
    mean_mib: float
    idle_share: float
    kinds_at_peak_mib: dict[str, float]


def with_range(name: str, values: list[float], unit: str) -> list[Row]:
    return [
        Row(name, statistics.median(values), unit),
        Row(f"{name}, the least", min(values), unit),
        Row(f"{name}, the most", max(values), unit),
    ]


def describe(name: str, rounds: list[Figures], base: list[Figures]) -> list[Row]:
    def saved(figure: Callable[[Figures], float]) -> float:
        ours, theirs = (statistics.median(map(figure, each)) for each in (rounds, base))
        return 100 - 100 * ours / theirs

    middle = sorted(rounds, key=lambda each: each.peak_mib)[len(rounds) // 2]
    return [
        *with_range("peak", [each.peak_mib for each in rounds], "MiB"),
        Row("peak, down by", saved(lambda each: each.peak_mib), "%", None, PEAK_TARGETS.get(name)),
        *(
            Row(f"at the peak, {kind}", mib, "MiB")
            for kind, mib in middle.kinds_at_peak_mib.items()
        ),
        *with_range("mean over time", [each.mean_mib for each in rounds], "MiB"),
        Row("mean, down by", saved(lambda each: each.mean_mib), "%", None, MEAN_TARGETS.get(name)),
        Row("idle", 100 * statistics.mean(each.idle_share for each in rounds), "%"),
    ]


async def measure(rig: Rig) -> list[Experiment]:
    # On a node of its own, which would otherwise begin its arm with the layers in memory.
    async with rig.node(*ARMS["block only"]) as node, await node.create([TOOLKIT]) as first:
        life_s = LIFE_PER_BUSY_TIME * sum([await work(first, run) for run in range(RUNS)])
    figures: dict[str, list[Figures]] = {name: [] for name in ARMS}
    for name, settings in [*ARMS.items()] * rig.rounds:
        async with rig.node(*settings) as node:
            # This boots the template.
            await (await node.create([TOOLKIT])).stop()
            samples, idle_share = await arm(node, rig.vms, life_s)
        totals = [sum(sample.values()) for sample in samples]
        at_peak = samples[totals.index(max(totals))]
        figures[name].append(Figures(max(totals), statistics.mean(totals), idle_share, at_peak))
        print(f"{name}: {figures[name][-1]}, each VM living {life_s:.0f} s", file=sys.stderr)
    return [
        Experiment(f"{rig.vms} VMs, {name}", describe(name, rounds, figures["block only"]))
        for name, rounds in figures.items()
    ]
