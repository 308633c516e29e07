"""What a measurement gives, and how timed ones share the machine."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

Entrant = TypeVar("Entrant")

PAUSE_S = 0.1


@dataclass(frozen=True)
class Reading:
    value: float
    samples: int


@dataclass(frozen=True)
class Target:
    """What dsec must reach: a lead over another arm, or a value of its own."""

    lead: float | None = None
    over: str = "docker"
    at_most: float | None = None


@dataclass(frozen=True)
class Figure:
    title: str
    unit: str
    readings: dict[str, Reading]
    higher_is_better: bool = False
    targets: Sequence[Target] = ()

    def lead_over(self, arm: str) -> float | None:
        """How many times better dsec did than `arm`. Below 1, it did worse."""
        if "dsec" not in self.readings or arm not in self.readings:
            return None
        ours, theirs = self.readings["dsec"].value, self.readings[arm].value
        # A neighbour that frees memory can push a host-wide reading below zero.
        if min(ours, theirs) <= 0:
            return None
        return ours / theirs if self.higher_is_better else theirs / ours

    def meets(self, target: Target) -> bool | None:
        """None if this run cannot tell."""
        if self.lead_over("dsec") is None:
            return None
        if target.at_most is not None:
            return self.readings["dsec"].value <= target.at_most
        lead = self.lead_over(target.over)
        return None if lead is None or target.lead is None else lead >= target.lead


async def turns(arms: Mapping[str, Entrant], rounds: int) -> AsyncIterator[tuple[str, Entrant]]:
    """Gives every arm once a round, every other round in reverse."""
    order = list(arms.items())
    for _ in range(rounds):
        for turn in order:
            # The kernel frees namespaces late, and that is the last arm's cost.
            await asyncio.sleep(PAUSE_S)
            yield turn
        order.reverse()
