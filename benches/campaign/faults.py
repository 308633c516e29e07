"""What goes wrong. Each fault is one round of harm, which is repeated while episodes run."""

import asyncio
import os
import random
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from benches.campaign.episodes import DATA_BYTES
from benches.campaign.node import Node
from benches.density.rig import parent, pids_running
from libdsec import DSecContainerRunArgs, DSecError

LABELS = {"role": "episode"}


@dataclass(frozen=True)
class Target:
    node: Node
    #: The stored layer that has /data.
    blob: Path
    rng: random.Random


Harm = Callable[[Target], Awaitable[None]]


async def fill_disks(target: Target) -> None:
    async def fill() -> None:
        with suppress(DSecError):
            args = DSecContainerRunArgs("debian", disk_limit_mb=400)
            async with await target.node.client.run_container(args) as neighbour:
                await neighbour.run_shell("cat /dev/zero >/big; sleep 2")

    await asyncio.gather(*(fill() for _ in range(4)))


async def damage_store(target: Target) -> None:
    places = [target.rng.randrange(DATA_BYTES) for _ in range(32)]
    with target.blob.open("r+b") as blob:

        def flip() -> None:
            for place in places:
                [byte] = os.pread(blob.fileno(), 1, place)
                os.pwrite(blob.fileno(), bytes([byte ^ 0xFF]), place)

        flip()
        await asyncio.sleep(2)
        flip()


async def fill_host(target: Target) -> None:
    filler = target.node.root / "filler"

    def fill() -> None:
        with filler.open("wb") as file:
            for size in 1 << 26, 1 << 20, 1 << 12:
                with suppress(OSError):
                    while True:
                        os.posix_fallocate(file.fileno(), filler.stat().st_size, size)

    await asyncio.to_thread(fill)
    await asyncio.sleep(1)
    await asyncio.to_thread(filler.unlink)


async def pause(target: Target) -> None:
    async def pause_one(id: str) -> None:
        with suppress(DSecError):
            sandbox = await target.node.client.attach(id)
            await sandbox.pause()
            await asyncio.sleep(1)
            await sandbox.resume()

    listed = await target.node.client.list(labels=LABELS)
    await asyncio.gather(*(pause_one(each.id) for each in listed[::2]))


async def kill_engine(target: Target) -> None:
    for pid in pids_running("internal", "engine"):
        with suppress(FileNotFoundError, ProcessLookupError):
            if parent(pid) == target.node.process.pid:
                os.kill(pid, signal.SIGKILL)
                target.node.engines_killed += 1


async def kill_node(target: Target) -> None:
    target.node.process.kill()
    target.node.process.wait()
    await asyncio.sleep(0.7)
    await target.node.start()


@dataclass(frozen=True)
class Fault:
    harms: tuple[Harm, ...] = ()
    #: Episodes at once. Each keeps a core busy.
    per_core: int = 2
    has_slow_store: bool = False
    #: The longest pause between two rounds of one harm.
    rest_s: float = 3


HARMS = fill_disks, damage_store, fill_host, pause, kill_engine, kill_node
OVERLOAD = "8× CPU overload"
FAULTS = {
    OVERLOAD: Fault(per_core=8),
    "neighbours fill their disks": Fault((fill_disks,)),
    "a slow store": Fault(has_slow_store=True),
    "a damaged store": Fault((damage_store,)),
    "a full host disk": Fault((fill_host,)),
    "pauses": Fault((pause,)),
    "kills of the engine": Fault((kill_engine,)),
    "kills of dsec serve": Fault((kill_node,)),
    "all at once": Fault(HARMS, per_core=8, has_slow_store=True, rest_s=10),
}
