"""`dsec docker` beside Docker, through the same calls of docker-py."""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from docker import DockerClient
from docker.models.containers import Container

from benches.arms import docker, dsec
from benches.arms.base import check_exit_code
from benches.processes import daemon

NETWORKS = {"the default network": "bridge", "no network": "none"}
EXECS_PER_ROUND = 10


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def run_true(container: Container) -> None:
    exit_code = container.exec_run(["true"]).exit_code
    check_exit_code(-1 if exit_code is None else exit_code)


def one_round(client: DockerClient, network: str) -> tuple[float, float]:
    """From the create to the first command's exit code, and a later command."""
    began = time.perf_counter()
    container = client.containers.run(
        "debian", ["sleep", "infinity"], detach=True, network_mode=network
    )
    run_true(container)
    first = time.perf_counter() - began
    later = [seconds(lambda: run_true(container)) for _ in range(EXECS_PER_ROUND)]
    container.remove(force=True)
    return first, statistics.median(later)


def compare(clients: list[DockerClient], rounds: int) -> None:
    """The arms take turns, and the first round of each is left out."""
    print("| Through docker-py | dsec | Docker | Ratio |\n|---|---|---|---|")
    for label, network in NETWORKS.items():
        times = [[one_round(client, network) for client in clients] for _ in range(1 + rounds)][1:]
        for index, name in enumerate(["Create and first command", "An exec"]):
            own, other = (statistics.median(each[arm][index] for each in times) for arm in (0, 1))
            cells = f"{own * 1000:.1f} ms | {other * 1000:.1f} ms | {other / own:.1f}x"
            print(f"| {name}, with {label} | {cells} |")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dsec", type=Path, required=True)
    parser.add_argument("--rootfs", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    work = Path(tempfile.mkdtemp())
    sockets = work / "front.sock", work / "docker.sock"
    front = [options.dsec, "docker", f"--listen=unix://{sockets[0]}"]
    async with (
        dsec.start(work, options.rootfs, options.dsec, os.cpu_count() or 1, {}),
        daemon("env", f"DSEC_ENDPOINT=unix://{work}/node.sock", *front, socket=sockets[0]),
        docker.start(work, options.rootfs, has_network=True) as theirs,
    ):
        print(theirs["docker"].description.split(" over")[0])
        clients = [DockerClient(f"unix://{socket}", version="auto") for socket in sockets]
        await asyncio.to_thread(compare, clients, options.rounds)


if __name__ == "__main__":
    asyncio.run(main())
