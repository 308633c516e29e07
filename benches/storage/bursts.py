"""Many sandboxes at once, each with files of its own, and each running a repository's tests."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from benches.results import Experiment, Row
from benches.storage.corpus import BASE, TESTS
from benches.storage.rig import MIB, Rig, create, fetched_bytes, forget_pages, succeed
from libdsec import DSecClient, Sandbox

Start = Callable[[DSecClient, Path, int], Awaitable[Sandbox]]


@dataclass(frozen=True)
class Cost:
    seconds: float
    written_bytes: int
    fetched_bytes: int

    def rows(self, arm: str) -> list[Row]:
        return [
            Row(f"{arm}: time", self.seconds, "s"),
            Row(f"{arm}: written", self.written_bytes / MIB, "MiB"),
            Row(f"{arm}: fetched", self.fetched_bytes / MIB, "MiB"),
        ]


async def burst(rig: Rig, store: Path, root: Path, start: Start, fetch: str = "lazy") -> Cost:
    """From the first create until the last test has passed, on a node that has just started."""

    async def rollout(number: int) -> Sandbox:
        sandbox = await start(client, store, number)
        await succeed(sandbox, "python3", "-m", "unittest", *TESTS)
        return sandbox

    forget_pages(root)
    async with rig.node(store, root, fetch) as client:
        written, fetched, began = rig.written_bytes(), fetched_bytes(store), time.perf_counter()
        sandboxes = await asyncio.gather(*map(rollout, range(rig.corpus.count)))
        seconds = time.perf_counter() - began
        # Before the stops, which would discard what the sandboxes have yet to write.
        cost = Cost(seconds, rig.written_bytes() - written, fetched_bytes(store) - fetched)
        await asyncio.gather(*(sandbox.stop() for sandbox in sandboxes))
    return cost


async def images(rig: Rig) -> Experiment:
    async def start(client: DSecClient, store: Path, number: int) -> Sandbox:
        return await create(client, rig.corpus.image(number))

    async with rig.emulated_store() as store:
        with rig.folder() as root:
            eager = await burst(rig, store, root, start, "eager")
            cached = await burst(rig, store, root, start, "eager")
    async with rig.emulated_store() as store:
        with rig.folder() as first_root, rig.folder() as second_root:
            lazy = await burst(rig, store, first_root, start)
            profiled = await burst(rig, store, second_root, start)

    saved = 100 * (1 - lazy.written_bytes / eager.written_bytes)
    return Experiment(
        f"A burst on {rig.corpus.count} distinct images (emulated store)",
        [
            *cached.rows("pre-cached"),
            *eager.rows("eager"),
            *lazy.rows("on demand"),
            *profiled.rows("on demand, second node"),
            Row(
                "on demand over pre-cached: time", lazy.seconds / cached.seconds, "x", at_most=1.15
            ),
            Row("on demand writes less than eager by", saved, "%", at_least=57),
        ],
    )


async def workspaces(rig: Rig) -> Experiment:
    async def as_layer(client: DSecClient, store: Path, number: int) -> Sandbox:
        return await create(client, BASE, rig.corpus.workspace(number))

    async def as_archive(client: DSecClient, store: Path, number: int) -> Sandbox:
        download = asyncio.to_thread((store / rig.corpus.archive(number)).read_bytes)
        sandbox, archive = await asyncio.gather(create(client, BASE), download)
        await succeed(sandbox, "tar", "--extract", "--gzip", "--directory=/", stdin=archive)
        return sandbox

    async def over_cached_base(start: Start) -> Cost:
        async with rig.emulated_store() as store:
            with rig.folder() as root:
                async with rig.node(store, root, "eager") as client:
                    await (await create(client, BASE)).stop()
                return await burst(rig, store, root, start)

    layer, archive = await over_cached_base(as_layer), await over_cached_base(as_archive)
    return Experiment(
        f"{rig.corpus.count} distinct workspaces over a cached base (emulated store)",
        [
            *layer.rows("layer"),
            *archive.rows("tar.gz"),
            Row("tar.gz over layer: time", archive.seconds / layer.seconds, "x"),
            Row("tar.gz over layer: written", archive.written_bytes / layer.written_bytes, "x"),
        ],
    )
