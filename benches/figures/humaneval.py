"""How many of HumanEval's programs a second, each in a fresh process, with every verdict checked.

The clock starts and stops while calls are in full flow. So a pool that filled between turns is no
gift, and no arm pays for idle cores at the end.
"""

import asyncio
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import cycle, islice
from time import perf_counter

from benches.arms.base import Runner
from benches.figures.base import Figure, Reading, Target, turns
from tests.e2e.harness.humaneval import programs

ROUNDS = 5
TURN_S = 3.0
TRIAL_S = 1.0
LEAD_IN_S = 0.5
WRONG_PROGRAMS = 4


async def measure(runners: Mapping[str, Runner]) -> list[Figure]:
    right, wrong = programs(raising=False), programs(raising=True)
    in_flight = {}
    for name, runner in runners.items():
        for code in wrong[:WRONG_PROGRAMS]:
            if (exit_code := await runner.run_python(code)) != 1:
                raise RuntimeError(f"in {name}, a program that raises exited with {exit_code}")
        in_flight[name] = await best_in_flight(runner, right)
        print(f"  {name} runs with {in_flight[name]} in flight", file=sys.stderr)

    calls = Counter[str]()
    elapsed_s = defaultdict[str, float](float)
    async for name, runner in turns(runners, ROUNDS):
        # A slow arm spends all its time on its first pass.
        if elapsed_s[name] < ROUNDS * TURN_S:
            stream = await flow(runner, right, in_flight[name], TURN_S)
            calls[name] += stream.calls
            elapsed_s[name] += stream.elapsed_s

    readings = {name: Reading(calls[name] / elapsed_s[name], calls[name]) for name in runners}
    targets = [Target(lead=3.5, over="unsandboxed")]
    return [Figure("HumanEval, sustained", "/s", readings, higher_is_better=True, targets=targets)]


class Stream:
    """Deals out programs in a ring, and times whole passes, since they differ much in cost."""

    def __init__(self, ring: list[str], at_least_s: float) -> None:
        self.calls = 0
        self.elapsed_s = 0.0
        self.programs = self.deal(ring, at_least_s)

    def deal(self, ring: list[str], at_least_s: float) -> Iterator[str]:
        endless = cycle(ring)
        lead_in_ends = perf_counter() + LEAD_IN_S
        while perf_counter() < lead_in_ends:
            yield next(endless)
        started = perf_counter()
        while self.elapsed_s < at_least_s:
            yield from islice(endless, len(ring))
            self.calls += len(ring)
            self.elapsed_s = perf_counter() - started


async def flow(runner: Runner, ring: list[str], in_flight: int, at_least_s: float) -> Stream:
    async def work() -> None:
        for code in stream.programs:
            if exit_code := await runner.run_python(code):
                raise RuntimeError(f"{runner.description}: exit code {exit_code} from\n{code}")

    stream = Stream(ring, at_least_s)
    await asyncio.gather(*(work() for _ in range(in_flight)))
    return stream


async def best_in_flight(runner: Runner, ring: list[str]) -> int:
    async def rate(in_flight: int) -> float:
        stream = await flow(runner, ring, in_flight, TRIAL_S)
        return stream.calls / stream.elapsed_s

    choices = [each * len(os.sched_getaffinity(0)) for each in runner.in_flight_per_core]
    if len(choices) == 1:
        return choices[0]
    # The first pass pays for what is done once, such as writing the files.
    await rate(choices[-1])
    return max([(await rate(in_flight), in_flight) for in_flight in choices])[1]
