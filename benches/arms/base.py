"""What the benchmark asks of a system."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable
from time import perf_counter
from typing import Any, Generic, TypeVar

Sandbox = TypeVar("Sandbox")


class System:
    #: How it is driven, for the report.
    description: str


class Runner(System, ABC):
    """A way to run a Python program in a process of its own."""

    #: The loads to try, of which it is measured at the best.
    in_flight_per_core: tuple[int, ...] = (1, 2, 4, 8)

    @abstractmethod
    async def run_python(self, code: str) -> int:
        """Gives the exit code."""


class Arm(System, ABC, Generic[Sandbox]):
    """A way to make sandboxes that live from one command to the next."""

    #: Over how many sandboxes its memory is measured. Slow systems get fewer.
    idle_count: int

    @abstractmethod
    async def create(self) -> Sandbox:
        """Starts a sandbox that waits for commands."""

    @abstractmethod
    async def run_true(self, sandbox: Sandbox) -> None:
        """Runs `true` in it, and checks the exit code."""

    @abstractmethod
    async def stop(self, sandbox: Sandbox) -> None:
        """Ends it and removes what it held."""

    async def create_and_run(self) -> Sandbox:
        sandbox = await self.create()
        await self.run_true(sandbox)
        return sandbox

    async def time_create_and_run(self) -> tuple[Sandbox, float]:
        started = perf_counter()
        sandbox = await self.create_and_run()
        return sandbox, perf_counter() - started

    async def time_true(self, sandbox: Sandbox) -> float:
        return await timed(self.run_true(sandbox))

    async def run_once(self) -> None:
        """Runs `true` in a new sandbox and removes it, by the system's shortest way."""
        await self.stop(await self.create_and_run())


Arms = dict[str, Arm[Any]]


def check_exit_code(exit_code: int) -> None:
    if exit_code != 0:
        raise RuntimeError(f"`true` exited with {exit_code}")


async def timed(call: Awaitable[None]) -> float:
    started = perf_counter()
    await call
    return perf_counter() - started
