"""The floor: bare system calls, made and timed by floor.rs."""

import asyncio
import itertools
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from benches.arms.base import Arm


class Floor(Arm[int]):
    description = "the bare system calls for six namespaces, three cgroups and an id-mapped overlay"
    idle_count = 200

    def __init__(self, process: Process) -> None:
        self.process = process
        self.numbers = itertools.count()
        self.turn = asyncio.Lock()

    async def ask(self, request: str, sandbox: int) -> float:
        assert self.process.stdin and self.process.stdout
        async with self.turn:
            self.process.stdin.write(f"{request} {sandbox}\n".encode())
            return float(await self.process.stdout.readline())

    async def create(self) -> int:
        return (await self.time_create_and_run())[0]

    async def time_create_and_run(self) -> tuple[int, float]:
        sandbox = next(self.numbers)
        return sandbox, await self.ask("create", sandbox)

    async def run_true(self, sandbox: int) -> None:
        await self.time_true(sandbox)

    async def time_true(self, sandbox: int) -> float:
        return await self.ask("true", sandbox)

    async def stop(self, sandbox: int) -> None:
        await self.ask("stop", sandbox)


@asynccontextmanager
async def start(work: Path, rootfs: Path, program: Path) -> AsyncIterator[Floor]:
    process = await asyncio.create_subprocess_exec(program, rootfs, work, stdin=PIPE, stdout=PIPE)
    try:
        yield Floor(process)
    finally:
        await process.communicate(b"")
