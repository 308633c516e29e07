"""The host's memory under VMs that mostly idle, with and without pmem and DAMON."""

import asyncio
import os
import statistics
import sys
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


async def measure(rig: Rig) -> list[Experiment]:
    life_s, figures = 0.0, {}
    for name, settings in ARMS.items():
        async with rig.node(*settings) as node:
            # This boots the template. In the first arm it also sets the timetable for all.
            async with await node.create([TOOLKIT]) as first:
                if not life_s:
                    life_s = LIFE_PER_BUSY_TIME * sum([await work(first, n) for n in range(RUNS)])
            samples, idle_share = await arm(node, rig.vms, life_s)
            totals = [sum(sample.values()) for sample in samples]
            at_peak = samples[totals.index(max(totals))]
            figures[name] = max(totals), statistics.mean(totals), idle_share, at_peak
            print(f"{name}: {figures[name]}, each VM living {life_s:.0f} s", file=sys.stderr)

    base_peak, base_mean, *_ = figures["block only"]
    return [
        Experiment(
            f"{rig.vms} VMs, {name}",
            [
                Row("peak", peak, "MiB"),
                Row(
                    "peak, down by", 100 - 100 * peak / base_peak, "%", None, PEAK_TARGETS.get(name)
                ),
                *(Row(f"at the peak, {kind}", mib, "MiB") for kind, mib in at_peak.items()),
                Row("mean over time", mean, "MiB"),
                Row(
                    "mean, down by", 100 - 100 * mean / base_mean, "%", None, MEAN_TARGETS.get(name)
                ),
                Row("idle", 100 * idle_share, "%"),
            ],
        )
        for name, (peak, mean, idle_share, at_peak) in figures.items()
    ]
