"""How long one call takes, with nothing else in flight."""

import statistics
from collections.abc import Awaitable, Callable, Mapping
from time import perf_counter
from typing import Any

from benches.arms.base import Arm, Arms, check_exit_code, timed
from benches.arms.dsec import DSec
from benches.figures.base import Entrant, Figure, Reading, Target, turns
from libdsec import Sandbox, Session

ROUNDS = 10
TURN_S = 0.4
MIN_SAMPLES_PER_TURN = 3
TARGETS = Target(lead=40), Target(lead=1 / 1.5, over="floor")


async def create(arms: Arms) -> list[Figure]:
    async def time_one(arm: Arm[Any]) -> float:
        sandbox, elapsed_s = await arm.time_create_and_run()
        await arm.stop(sandbox)
        return elapsed_s

    samples = await sample(arms, time_one)
    return [
        percentile("Create plus first command", samples, 50, *TARGETS),
        percentile("Create plus first command", samples, 99),
    ]


async def command(arms: Arms) -> list[Figure]:
    sandboxes = {arm: await arm.create_and_run() for arm in arms.values()}
    samples = await sample(arms, lambda arm: arm.time_true(sandboxes[arm]))
    for arm, sandbox in sandboxes.items():
        await arm.stop(sandbox)
    return [percentile("`true` in a live sandbox", samples, 50, *TARGETS)]


async def session(arms: Mapping[str, DSec]) -> list[Figure]:
    """dsec against itself: a persistent shell, and a fresh one for each command."""

    async def run_true(shell: Sandbox | Session) -> None:
        check_exit_code((await shell.run_shell("true")).exit_code)

    if "dsec" not in arms:
        return []
    async with await arms["dsec"].create() as sandbox, sandbox.session() as persistent:
        shells: dict[str, Sandbox | Session] = {"dsec": persistent, "fresh-shell": sandbox}
        samples = await sample(shells, lambda shell: timed(run_true(shell)))
    return [percentile("`true` in a session", samples, 50, Target(lead=1, over="fresh-shell"))]


async def once(arms: Arms) -> list[Figure]:
    """The peers' best case: `true` is the sandbox's main process, so they need no exec."""
    samples = await sample(arms, lambda arm: timed(arm.run_once()))
    return [percentile("Create, run `true` and remove", samples, 50)]


async def sample(
    arms: Mapping[str, Entrant], time_one: Callable[[Entrant], Awaitable[float]]
) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {name: [] for name in arms}
    async for name, arm in turns(arms, ROUNDS):
        deadline = perf_counter() + TURN_S
        enough = len(samples[name]) + MIN_SAMPLES_PER_TURN
        while perf_counter() < deadline or len(samples[name]) < enough:
            samples[name].append(await time_one(arm))
    return samples


def percentile(title: str, samples: dict[str, list[float]], rank: int, *targets: Target) -> Figure:
    readings = {}
    for name, times_s in samples.items():
        cuts_s = statistics.quantiles(times_s, n=100, method="inclusive")
        readings[name] = Reading(cuts_s[rank - 1] * 1000, len(times_s))
    return Figure(f"{title}, p{rank}", "ms", readings, targets=targets)
