"""Thousands of live containers on one node."""

import asyncio
import os
import signal
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from time import perf_counter
from typing import TypeVar

from benches.density import headroom
from benches.density.rig import PATIENCE_S, Node, Rig, output_of, stat
from benches.results import Experiment, Row
from libdsec import DSecContainerRunArgs, DSecError, Sandbox, Unavailable

T = TypeVar("T")

FEW = 10
IN_FLIGHT = 8
CREATES = 300
COMMANDS = 3200
GROWTH_STEP = 400
CREATE_TIMEOUT_S = 20
SETTLE_S = 3
IDLE_S = 15


@dataclass(frozen=True)
class Latency:
    live: int
    create_p50_ms: float
    command_p99_ms: float

    def rows(self) -> list[Row]:
        return [
            Row(f"create p50 with {self.live:,}", self.create_p50_ms, "ms"),
            Row(f"`true` p99 with {self.live:,}", self.command_p99_ms, "ms"),
        ]


class Crowd:
    with_few: Latency

    def __init__(self, rig: Rig, node: Node) -> None:
        self.rig = rig
        self.node = node
        self.members: list[Sandbox] = []
        self.supplies_when_empty = headroom.supplies(rig, node)

    async def grow(self, size: int) -> str | None:
        """Gives what stopped it short of `size`, if anything did."""

        async def add(_: int) -> None:
            if refusals:
                return
            try:
                sandbox = await self._create()
                await output_of(sandbox, "sh", "-c", 'printf %s "$0" >/tmp/name', sandbox.id)
                self.members.append(sandbox)
            except DSecError as error:
                refusals.append(f"the node, with {type(error).__name__}: {error}")

        refusals: list[str] = []
        while (missing := size - len(self.members)) > 0 and not refusals:
            if short := headroom.first_short(self.rig, self.node):
                return f"{short}, of which only the reserve was left"
            await for_each(range(min(missing, GROWTH_STEP)), add)
        return refusals[0] if refusals else None

    async def roll_call(self) -> int:
        """How many run a command that finds the file which they wrote at their start."""

        node_is_gone, answered = False, 0

        async def call(sandbox: Sandbox) -> None:
            nonlocal node_is_gone, answered
            if node_is_gone:
                return
            try:
                name = await sandbox.run(["cat", "/tmp/name"], timeout=PATIENCE_S)
                answered += name.text == sandbox.id
            except DSecError as error:
                node_is_gone |= isinstance(error, Unavailable)

        await for_each(self.members, call)
        return answered

    async def latency(self) -> Latency:
        """Commands go round the whole crowd, so none finds its sandbox warm."""
        await asyncio.sleep(SETTLE_S)
        commands_ms, creates_ms = [], []
        for sandbox in islice(cycle(self.members), COMMANDS):
            began = perf_counter()
            await output_of(sandbox, "true")
            commands_ms.append((perf_counter() - began) * 1000)
        for _ in range(CREATES):
            began = perf_counter()
            sandbox = await self._create()
            creates_ms.append((perf_counter() - began) * 1000)
            await sandbox.stop()
        p99_ms = statistics.quantiles(commands_ms, n=100, method="inclusive")[98]
        return Latency(len(self.members), statistics.median(creates_ms), p99_ms)

    async def _create(self) -> Sandbox:
        args = DSecContainerRunArgs("debian")
        return await self.node.client.run_container(args, CREATE_TIMEOUT_S)


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[None]]) -> None:
    async def take_turns() -> None:
        for item in remaining:
            await work(item)

    remaining = iter(items)
    await asyncio.gather(*(take_turns() for _ in range(IN_FLIGHT)))


@asynccontextmanager
async def gather(rig: Rig) -> AsyncIterator[Crowd]:
    async def grow(size: int) -> None:
        if obstacle := await crowd.grow(size):
            raise RuntimeError(f"stopped at {len(crowd.members):,} containers by {obstacle}")

    # The default goes by the host's memory, and would be the first thing to give out.
    async with rig.node(f"max_sandboxes = {rig.goal + IN_FLIGHT}") as node:
        crowd = Crowd(rig, node)
        await grow(FEW)
        crowd.with_few = await crowd.latency()
        await grow(rig.live)
        yield crowd


async def latency(crowd: Crowd) -> Experiment:
    few, many = crowd.with_few, await crowd.latency()
    return Experiment(
        f"{many.live:,} live containers, against {FEW}",
        [
            Row("answer a command", await crowd.roll_call(), "", at_least=many.live),
            *few.rows(),
            *many.rows(),
            Row("create p50, ratio", many.create_p50_ms / few.create_p50_ms, "x", at_most=2),
            Row("`true` p99, ratio", many.command_p99_ms / few.command_p99_ms, "x", at_most=2),
        ],
        {"samples": f"{CREATES} creates, and {COMMANDS:,} commands round the crowd, one at a time"},
    )


async def idle(crowd: Crowd) -> Experiment:
    def cpu_s() -> float:
        return sum(map(int, stat(engine)[11:13])) / os.sysconf("SC_CLK_TCK")

    engine = crowd.node.engine()
    await asyncio.sleep(SETTLE_S)
    used_s, began = cpu_s(), perf_counter()
    await asyncio.sleep(IDLE_S)
    share = 100 * (cpu_s() - used_s) / (perf_counter() - began)
    return Experiment(
        f"{len(crowd.members):,} idle containers, for {IDLE_S} s",
        [Row("the engine's share of a core", share, "%", at_most=1)],
    )


async def restart(crowd: Crowd) -> Experiment:
    live, old = len(crowd.members), crowd.node.engine()
    began = perf_counter()
    os.kill(old, signal.SIGKILL)
    listed = await crowd.node.client.list()
    away_s = perf_counter() - began
    if crowd.node.engine() == old:
        raise RuntimeError("the old engine answered after SIGKILL")
    adopted = {each.id for each in listed} & {each.id for each in crowd.members}
    return Experiment(
        f"SIGKILL of an engine with {live:,} containers",
        [
            Row("until a new one lists them", away_s, "s"),
            Row("adopted", len(adopted), "", at_least=live),
            Row("answer a command afterwards", await crowd.roll_call(), "", at_least=live),
        ],
    )
