"""A latency-sensitive task, alone and beside best-effort load on every core."""

import asyncio
import ctypes
import json
import os
import statistics
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from benches.density.rig import Rig, output_of, pids_running
from benches.figures.base import turns
from benches.results import Experiment, Row
from libdsec import DSecContainerRunArgs, Sandbox

ROUNDS = 8
STEPS_PER_TURN = 60
LOADS_PER_CORE = 2
SPREAD_S = 0.2

# A step is timed from when it was due, so the wait for a core counts.
TASK = f"""
import time
input()
steps = []
for _ in range({STEPS_PER_TURN}):
    due = time.perf_counter() + 0.005
    time.sleep(0.005)
    for _ in range(400_000): pass
    steps.append(time.perf_counter() - due)
print(steps)
"""
LOAD = "while True: pass"

PR_SCHED_CORE, GET, SHARE_TO, THREAD = 62, 0, 2, 0
libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Arm:
    sandbox: Sandbox
    is_loaded: bool = True
    keeps_cookies: bool = False


async def beside_load(rig: Rig) -> Experiment:
    async def create(latency_sensitive: bool) -> Sandbox:
        args = DSecContainerRunArgs(
            "debian", cpu_cores_limit=cores, latency_sensitive=latency_sensitive
        )
        sandbox = await node.client.run_container(args)
        await output_of(sandbox, "python3", "-c", "import time")
        return sandbox

    cores, lack = len(os.sched_getaffinity(0)), lack_of_core_scheduling()
    async with rig.node() as node:
        sensitive = await create(True)
        loads = [await create(False) for _ in range(LOADS_PER_CORE * cores)]
        arms = {
            "alone": Arm(sensitive, is_loaded=False),
            "unprotected": Arm(await create(False)),
            "latency-sensitive": Arm(sensitive),
        }
        if not lack:
            arms["with core scheduling"] = Arm(sensitive, keeps_cookies=True)
        steps_s: dict[str, list[float]] = {name: [] for name in arms}
        async for name, arm in turns(arms, ROUNDS):
            steps_s[name] += await take_turn(arm, loads, has_cookies=not lack)

    mean_ms = {name: statistics.fmean(each) * 1000 for name, each in steps_s.items()}
    rows = [Row(f"{name}: a step", ms, "ms") for name, ms in mean_ms.items()]
    # Where cores are shared, SCHED_IDLE alone cannot keep load off a task's sibling thread.
    best = [*arms][-1]
    for name in [*arms][1:]:
        slowdown = 100 * (mean_ms[name] / mean_ms["alone"] - 1)
        rows.append(Row(f"{name}: slower by", slowdown, "%", at_most=10 if name == best else None))
    notes = {
        "a step": f"a fixed loop after 5 ms asleep, from when it was due; the mean of "
        f"{ROUNDS * STEPS_PER_TURN}, in {ROUNDS} turns",
        "unprotected": "the same task in a best-effort sandbox",
    }
    if lack:
        notes["core scheduling"] = f"cannot be measured here: {lack}"
    return Experiment(f"A task beside {len(loads)} busy sandboxes on {cores} cores", rows, notes)


async def take_turn(arm: Arm, loads: list[Sandbox], has_cookies: bool) -> list[float]:
    async with AsyncExitStack() as stack:
        for load in loads if arm.is_loaded else []:
            await stack.enter_async_context(await load.start(["python3", "-c", LOAD]))
        task = await arm.sandbox.start(["python3", "-c", TASK], stdin=True)
        await stack.enter_async_context(task)
        await asyncio.sleep(SPREAD_S)
        if has_cookies and not arm.keeps_cookies:
            for pid in *pids_running("-c", LOAD), *pids_running("-c", TASK):
                take_cookie_from(pid)
        await task.write("\n")
        steps_s: list[float] = json.loads((await task.wait()).stdout)
        return steps_s


def lack_of_core_scheduling() -> str | None:
    smt = Path("/sys/devices/system/cpu/smt/active")
    if not smt.exists() or smt.read_text().strip() != "1":
        return "this host has no SMT"
    if sched_core(GET, 0, ctypes.byref(ctypes.c_uint64())) != 0:
        return "this kernel has no PR_SCHED_CORE"
    return None


def take_cookie_from(pid: int) -> None:
    """Gives it our own, which is none."""
    if sched_core(SHARE_TO, pid, ctypes.c_ulong(0)) != 0:
        raise OSError(ctypes.get_errno(), f"cannot clear the core-scheduling cookie of {pid}")


def sched_core(operation: int, pid: int, cookie: object) -> int:
    return int(libc.prctl(PR_SCHED_CORE, *map(ctypes.c_ulong, (operation, pid, THREAD)), cookie))
