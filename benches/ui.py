"""What an open web page costs a busy node: its rate of episodes with the page, over that without.

A browser would take the node's cores, and is usually on another machine. So a real Chromium's calls
are recorded first, and then replayed at the same pace. The page slows down when answers do, so they
are recorded before the node is busy.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
from playwright.sync_api import Request

from benches import host
from benches.processes import daemon, run
from libdsec import DSecClient, DSecContainerRunArgs
from scripts.chromium import chromium

# `confine` gives it a network of its own.
ADDRESS = "127.0.0.1:8080"
ARGS = DSecContainerRunArgs("debian", memory_limit_mb=64, labels={"job": "bench", "task": "7"})
WORKERS = 8
COMMANDS = 5
WATCHED_STEPS = 100
# Every period of the page divides it.
RECORDED_S = 12
WINDOW_S = 1
CROWD = 10


@dataclass(frozen=True)
class Call:
    at_s: float
    url: str
    body: bytes


def record(views: list[str]) -> list[Call]:
    """What those views ask for, once they have loaded."""
    calls: list[Call] = []

    def note(request: Request) -> None:
        calls.append(Call(time.monotonic() - began, request.url, request.post_data_buffer or b""))

    with chromium() as browser:
        pages = [browser.new_page() for _ in views]
        for page, view in zip(pages, views, strict=True):
            page.goto(f"http://{ADDRESS}{view}")
            page.locator("tbody tr, .output").first.wait_for()
        began = time.monotonic()
        for page in pages:
            page.on("request", note)
        pages[0].wait_for_timeout(RECORDED_S * 1000)
    return [call for call in calls if call.at_s < RECORDED_S]


class Trainer:
    """Keeps the node's cores full."""

    def __init__(self, client: DSecClient) -> None:
        self.client, self.calls, self.is_done = client, 0, False

    async def work(self) -> None:
        while not self.is_done:
            async with await self.client.run_container(ARGS, timeout=60) as sandbox:
                self.calls += 1
                for _ in range(COMMANDS):
                    await sandbox.run(["true"])
                    self.calls += 1
            self.calls += 1

    async def rate_during(self, others: list[Coroutine[Any, Any, None]]) -> float:
        """In episodes a second. It counts calls, since few whole episodes fit into a window."""
        calls, began = self.calls, time.perf_counter()
        await asyncio.gather(asyncio.sleep(WINDOW_S), *others)
        return (self.calls - calls) / (COMMANDS + 2) / (time.perf_counter() - began)


async def replay(http: aiohttp.ClientSession, call: Call, delay_s: float) -> None:
    await asyncio.sleep(delay_s)
    async with http.post(call.url, data=call.body) as reply:
        await reply.read()


async def measure(client: DSecClient, calls: list[Call], rounds: int) -> dict[int, list[float]]:
    """The rates of each window, by the number of viewers. These take turns."""
    rates: dict[int, list[float]] = {0: [], 1: [], CROWD: []}
    trainer = Trainer(client)
    workers = asyncio.gather(*(trainer.work() for _ in range(WORKERS)))
    async with aiohttp.ClientSession(headers={"Dsec-Page": "1"}, raise_for_status=True) as http:
        await trainer.rate_during([])
        for number in range(rounds):
            for viewers in sorted(rates, reverse=number % 2 == 1):
                starts = [number * WINDOW_S + each * RECORDED_S / CROWD for each in range(viewers)]
                due = [(call, (call.at_s - at) % RECORDED_S) for at in starts for call in calls]
                replays = [replay(http, call, delay) for call, delay in due if delay < WINDOW_S]
                rates[viewers].append(await trainer.rate_during(replays))
    trainer.is_done = True
    await workers
    return rates


def report(rates: dict[int, list[float]]) -> None:
    print("| Viewers, each with three tabs | Episodes a second | Ratio to none |\n|---|---|---|")
    for viewers, own in rates.items():
        ratios = [one / other for one, other in zip(own, rates[0], strict=True)]
        error = statistics.stdev(ratios) / len(ratios) ** 0.5
        ratio = f"{sum(own) / sum(rates[0]):.3f} ± {error:.3f}" if viewers else ""
        print(f"| {viewers} | {statistics.mean(own):.1f} | {ratio} |")
    cost = (1 - sum(rates[CROWD]) / sum(rates[0])) / CROWD
    print(f"\nA viewer costs {cost:.1%}, derived from the last row. The target is under 5%.")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dsec", type=Path, required=True)
    parser.add_argument("--rootfs", type=Path, required=True)
    parser.add_argument("--idle", type=int, default=500, help="live sandboxes beside the work")
    parser.add_argument("--rounds", type=int, default=16)
    options = parser.parse_args()
    print(host.describe())
    await run("ip", "link", "set", "lo", "up")
    work = Path(tempfile.mkdtemp())
    socket = work / "node.sock"
    endpoint = f"unix://{socket}"
    serve = f"--root={work}/root", f"--listen={endpoint}", f"--http={ADDRESS}"
    async with daemon(options.dsec, "serve", *serve, socket=socket), DSecClient(endpoint) as client:
        env = os.environ | {"DSEC_ENDPOINT": endpoint}
        await run(options.dsec, "image", "import", options.rootfs, "debian", env=env)
        for _ in range(1 + options.idle):
            watched = await client.run_container(ARGS, timeout=60)
        for _ in range(WATCHED_STEPS):
            await watched.run(["ls", "/etc"])
        views = ["/ui", "/ui/search?q=job%3Dbench", f"/ui/sandboxes/{watched.id}"]
        calls = await asyncio.to_thread(record, views)
        print(f"The overview, a search and a live rollout: {len(calls)} calls in {RECORDED_S} s\n")
        report(await measure(client, calls, options.rounds))


if __name__ == "__main__":
    asyncio.run(main())
