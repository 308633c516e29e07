"""Runs episodes whose rewards are known through faults, and fails if a reward is wrong."""

import argparse
import asyncio
import json
import os
import random
import shutil
import sys
import tarfile
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benches import host, results
from benches.arms import docker as docker_arm
from benches.campaign import docker, episodes, node
from benches.campaign.episodes import Episode
from benches.campaign.faults import FAULTS, LABELS, OVERLOAD, Fault, Harm, Target
from benches.processes import daemon, run
from benches.results import Experiment, Row
from benches.storage import slow_store
from libdsec import DSecClient, DSecContainerRunArgs, DSecError

CORES = len(os.sched_getaffinity(0))
STORE_BYTES_PER_S, STORE_LATENCY_S = 50e6, 0.02
RAISED = "raised"

Player = Callable[[Episode], Awaitable[str]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benches/run campaign", description=__doc__)
    add = parser.add_argument
    add("--dsec", type=Path, required=True, help="the binary to measure")
    add("--rootfs", type=Path, required=True, help="the root tar of every sandbox")
    add("--episodes", type=int, default=2000, metavar="N", help="over all faults (%(default)s)")
    add("--seed", type=int, default=0, help="draws the episodes and the faults (%(default)s)")
    add("--without-docker", action="store_true", help="leave out the peer")
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--only", nargs="+", default=list(FAULTS), choices=list(FAULTS), metavar="FAULT")
    return parser.parse_args()


async def play(client: DSecClient, episode: Episode) -> str:
    args = DSecContainerRunArgs(
        "debian", workspace="data", memory_limit_mb=episodes.MEMORY_MB, labels=LABELS
    )
    try:
        async with await client.run_container(args) as sandbox:
            await sandbox.write_file("/test.py", episode.program)
            result = await sandbox.run(["python3", "/test.py"], timeout=episodes.TIMEOUT_S)
            reward = episodes.reward_of(result)
            if reward != episode.reward:
                print(f"Not {episode.reward}: {result}", file=sys.stderr)
            return reward
    except DSecError as error:
        if error.blame != "platform":
            return repr(error)
        # As a trainer would, or one second of refusals could use up all the episodes.
        await asyncio.sleep(1)
        return RAISED


async def play_all(player: Player, drawn: list[Episode], at_once: int) -> list[str]:
    slots = asyncio.Semaphore(at_once)

    async def in_turn(episode: Episode) -> str:
        async with slots:
            return await player(episode)

    return await asyncio.gather(*map(in_turn, drawn))


def tally(title: str, drawn: list[Episode], rewards: list[str], is_ours: bool) -> Experiment:
    pairs = [(episode.reward, reward) for episode, reward in zip(drawn, rewards, strict=True)]
    wrong = [(right, given) for right, given in pairs if given not in (right, RAISED)]
    raised_at_most = 0 if title == OVERLOAD else None
    rows = [
        Row("episodes", len(drawn), ""),
        Row("wrong rewards", len(wrong), "", at_most=0 if is_ours else None),
        Row("raised", 100 * rewards.count(RAISED) / len(drawn), "%", at_most=raised_at_most),
    ]
    kinds = ", ".join(f"{right} came as {given}" for right, given in sorted(set(wrong)))
    return Experiment(title, rows, {title: kinds} if wrong else {})


@dataclass(frozen=True)
class Rig:
    dsec: Path
    work: Path

    @property
    def store(self) -> Path:
        return self.work / "store"

    async def prepare(self, rootfs: Path) -> None:
        (self.work / "data").write_bytes(episodes.data())
        with tarfile.open(self.work / "data.tar", "w") as tar:
            tar.add(self.work / "data", "data")
        for source, name in (rootfs, "debian"), (self.work / "data.tar", "data"):
            await run(self.dsec, "image", "import", "--store", self.store, source, name)

    def blob(self) -> Path:
        [layer] = json.loads((self.store / "images/default/data.json").read_text())["layers"]
        return self.store / "layers" / str(layer["digest"])

    @asynccontextmanager
    async def store_for(self, fault: Fault) -> AsyncIterator[Path]:
        # Or each node would prefetch what the last one read.
        shutil.rmtree(self.store / "profiles", ignore_errors=True)
        if not fault.has_slow_store:
            yield self.store
            return
        slow = Path(tempfile.mkdtemp(dir=self.work))
        ready, link = slow.with_suffix(".ready"), map(str, (STORE_BYTES_PER_S, STORE_LATENCY_S))
        program = sys.executable, "-m", slow_store.__name__
        async with daemon(*program, self.store, slow, ready, *link, socket=ready):
            try:
                yield slow
            finally:
                await run("umount", "--lazy", slow)

    async def endure(self, fault: Fault, drawn: list[Episode], rng: random.Random) -> list[str]:
        async def repeat(harm: Harm, target: Target) -> None:
            rest_s = 0.3
            while not (await asyncio.wait([playing], timeout=rest_s))[0]:
                with suppress(DSecError):
                    await harm(target)
                rest_s = target.rng.uniform(0.3, fault.rest_s)

        async with self.store_for(fault) as store, node.running(self.dsec, self.work, store) as it:
            playing = asyncio.create_task(
                play_all(partial(play, it.client), drawn, fault.per_core * CORES)
            )
            targets = (Target(it, self.blob(), random.Random(rng.random())) for _ in fault.harms)
            await asyncio.gather(playing, *map(repeat, fault.harms, targets))
            return playing.result()


async def main(arguments: argparse.Namespace) -> int:
    def draw() -> list[Episode]:
        return [episodes.draw(rng) for _ in range(-(-arguments.episodes // len(FAULTS)))]

    # `confine` removes it, once nothing can be mounted there.
    rig, rng = (
        Rig(arguments.dsec.resolve(), Path(tempfile.mkdtemp())),
        random.Random(arguments.seed),
    )
    await rig.prepare(arguments.rootfs)
    experiments = []
    for name in arguments.only:
        print(f"Measuring {name}", file=sys.stderr)
        drawn = draw()
        experiments.append(tally(name, drawn, await rig.endure(FAULTS[name], drawn, rng), True))

    if not arguments.without_docker:
        (rig.work / "docker").mkdir()
        async with docker_arm.start(rig.work / "docker", arguments.rootfs) as arms:
            player, drawn = partial(docker.play, arms["docker"], str(rig.work / "data")), draw()
            for title, at_once in (
                ("one at a time", 1),
                (OVERLOAD, FAULTS[OVERLOAD].per_core * CORES),
            ):
                print(f"Measuring Docker, {title}", file=sys.stderr)
                rewards = await play_all(player, drawn, at_once)
                experiments.append(tally(f"Docker, {title}", drawn, rewards, False))

    notes = {"host": host.describe(), "seed": str(arguments.seed)}
    (results.print_json if arguments.json else results.print_table)(notes, experiments)
    return any(row.target_met() is False for each in experiments for row in each.rows)


if __name__ == "__main__":
    sys.exit(asyncio.run(main(parse_arguments())))
