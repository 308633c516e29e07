"""How many calls a second, with several in flight. The client shares the machine's cores."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any

from benches.arms.base import Arm, Arms
from benches.figures.base import Figure, Reading, Target, turns

ROUNDS = 3
TURN_S = 1.0
IN_FLIGHT = 8

#: One call to an arm, by the worker with this number.
Call = Callable[[Arm[Any], int], Awaitable[None]]


async def measure(arms: Arms) -> list[Figure]:
    title = "Creates (each runs `true` and is removed)"
    creates = await rate(title, arms, lambda arm, _: arm.run_once(), lead=1)

    live = {arm: [await arm.create_and_run() for _ in range(IN_FLIGHT)] for arm in arms.values()}
    commands = await rate(
        "Commands", arms, lambda arm, worker: arm.run_true(live[arm][worker]), lead=0.7
    )
    for arm, sandboxes in live.items():
        await asyncio.gather(*map(arm.stop, sandboxes))
    return [creates, commands]


async def rate(title: str, arms: Arms, call: Call, lead: float) -> Figure:
    async def work(arm: Arm[Any], worker: int, deadline: float) -> int:
        done = 0
        while perf_counter() < deadline:
            await call(arm, worker)
            done += 1
        return done

    calls = Counter[str]()
    elapsed_s = defaultdict[str, float](float)
    async for name, arm in turns(arms, ROUNDS):
        started = perf_counter()
        workers = (work(arm, worker, started + TURN_S) for worker in range(IN_FLIGHT))
        calls[name] += sum(await asyncio.gather(*workers))
        elapsed_s[name] += perf_counter() - started

    readings = {name: Reading(calls[name] / elapsed_s[name], calls[name]) for name in arms}
    title, targets = f"{title}, {IN_FLIGHT} in flight", [Target(lead=lead, over="bubblewrap")]
    return Figure(title, "/s", readings, higher_is_better=True, targets=targets)
