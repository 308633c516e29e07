"""How soon three light services are up, beside `docker compose up --wait` on the same file."""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from benches.arms import docker, dsec
from benches.processes import run
from libdsec import DSecClient

SERVICE = """\
x-service: &service
  image: debian
  init: true
  command: [sh, -c, "touch /up && exec sleep infinity"]
  stop_signal: SIGKILL
"""
CHAIN = """\
  healthcheck: {test: [CMD, test, -e, /up], interval: 100ms}
services:
  db: *service
  cache: *service
  web:
    <<: *service
    depends_on: {db: {condition: service_healthy}, cache: {condition: service_healthy}}
"""
# The interval is short, so that Docker's time is not that of its usual 30 s.
FILES = {
    "With no order and no health checks": SERVICE
    + "services: {db: *service, cache: *service, web: *service}",
    "One waits until two are healthy": SERVICE + CHAIN,
}

Stop = Callable[[], Awaitable[object]]


async def seconds_until_up(start: Callable[[], Awaitable[Stop]]) -> float:
    began = time.perf_counter()
    stop = await start()
    seconds = time.perf_counter() - began
    await stop()
    return seconds


async def compare(client: DSecClient, work: Path, path: Path, rounds: int) -> tuple[float, float]:
    """The two medians. The arms take turns, and the first round of each is left out."""
    env = os.environ | {"DOCKER_HOST": f"unix://{work}/docker.sock", "DOCKER_CONFIG": str(work)}
    compose: list[str | Path] = ["docker-compose", "--project-name", "bench", "--file", path]

    async def with_dsec() -> Stop:
        return (await client.run_compose(path)).stop

    async def with_docker() -> Stop:
        await run(*compose, "up", "--wait", env=env)
        return lambda: run(*compose, "down", env=env)

    times = [
        (await seconds_until_up(with_dsec), await seconds_until_up(with_docker))
        for _ in range(1 + rounds)
    ]
    ours, theirs = zip(*times[1:], strict=True)
    return statistics.median(ours), statistics.median(theirs)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dsec", type=Path, required=True)
    parser.add_argument("--rootfs", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    work = Path(tempfile.mkdtemp())
    async with (
        dsec.start(work, options.rootfs, options.dsec, os.cpu_count() or 1, {}) as ours,
        docker.start(work, options.rootfs, has_network=True) as theirs,
    ):
        print(
            theirs["docker"].description.split(" over")[0],
            await run("docker-compose", "version"),
            sep=", ",
        )
        print("| Three services | dsec | Docker Compose | Ratio |\n|---|---|---|---|")
        for name, text in FILES.items():
            (path := work / "compose.yaml").write_text(text)
            own, other = await compare(ours.client, work, path, options.rounds)
            print(f"| {name} | {own * 1000:.0f} ms | {other * 1000:.0f} ms | {other / own:.0f}x |")


if __name__ == "__main__":
    asyncio.run(main())
