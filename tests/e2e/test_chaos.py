"""The engine is killed at random moments, under clients that must never notice.

`DSEC_TEST_SEED` chooses the work and the pauses between kills.
"""

import asyncio
import os
import random
import signal
from contextlib import suppress

import pytest
from harness.census import MIB, assert_returns_to, settled_census
from harness.inside import output_of, sh
from harness.node import started
from harness.stores import md5, noise
from harness.timing import eventually, scaled

from libdsec import DSecContainerRunArgs

SEED = int(os.environ.get("DSEC_TEST_SEED", "1"))
TRAINERS = 4
# Larger than the cache, so that reads of it never stop missing.
DATA = noise(1, 32 * MIB)
COUNT = "echo >>/counter; wc -l </counter"


class Rollout:
    """A sandbox, and what its client has been told of it."""

    def __init__(self, sandbox, dice):
        self.sandbox, self.dice = sandbox, dice
        self.steps = []

    async def count(self, before="", prints="", **options):
        """Each command prints how many have run, so one that is lost or doubled shows at once."""
        number = len(self.steps) + 1
        key = self.dice.choice([None, f"step-{number}"])
        script, expected = before + COUNT, f"{prints}{number}"
        result = await self.sandbox.run_shell(script, key=key, **options)
        assert output_of(result) == expected, (self.sandbox, key, script)
        self.steps.append((key, script, expected))

    async def sleep(self):
        await self.count(f"sleep {self.dice.uniform(0, 0.3):.2f}; ")

    async def read(self):
        start = self.dice.randrange(30)
        script = f"dd if=/data bs=1M skip={start} count=2 iflag=nocache status=none | md5sum; "
        await self.count(script, f"{md5(DATA[start * MIB : (start + 2) * MIB])}  -\n")

    async def feed(self):
        data = self.dice.randbytes(self.dice.randrange(MIB))
        await self.count("md5sum; ", f"{md5(data)}  -\n", stdin=data)

    async def flood(self):
        await self.count("seq 50000; ", "".join(f"{line}\n" for line in range(1, 50001)))

    async def pause(self):
        assert (await self.sandbox.pause()).count == 1
        assert (await self.sandbox.info()).state == "paused"

    async def act(self):
        actions = [self.count, self.count, self.sleep, self.read, self.feed, self.flood, self.pause]
        await self.dice.choice(actions)()

    async def check_trajectory(self):
        trajectory = await self.sandbox.trajectory()
        assert [step.error for step in trajectory] == [None] * len(self.steps), self.sandbox
        assert [(s.key, s.script, output_of(s.result)) for s in trajectory] == self.steps


@pytest.mark.parametrize(
    "kills", [pytest.param(2, marks=pytest.mark.lab), 8, pytest.param(100, marks=pytest.mark.slow)]
)
async def test_kills_lose_nothing_and_repeat_nothing(own_store, new_own_node, launch, kills):
    async def begin(dice):
        key = dice.choice([None, f"rollout-{dice.getrandbits(64)}"])
        rollout = Rollout(await client.run_container(DSecContainerRunArgs("data"), key=key), dice)
        rollouts.append(rollout)
        return rollout

    async def train(dice):
        """Works in one sandbox from start to end, and in one short-lived one after another."""
        lasting = await begin(dice)
        while not over.is_set():
            brief = await begin(dice)
            for _ in range(dice.randrange(4)):
                await dice.choice([lasting, brief]).act()
            await brief.sandbox.stop()
        return lasting

    def commands():
        return sum(len(rollout.steps) for rollout in rollouts)

    async def kill(dice):
        for number in range(kills):
            if number % 5 == 4:
                # The supervisor backs off while engines keep dying within a second.
                await client.list()
                await asyncio.sleep(1)
            # Most engines get some work done, however slow the machine. Some die while they adopt.
            goal = commands() + dice.choice([0, 1, 4, 12])
            await eventually(lambda goal=goal: commands() >= goal, "commands are run")
            await asyncio.sleep(scaled(0.05) * dice.random())
            [engine] = await eventually(
                lambda: started(node.supervisor, "engine"), "there is an engine"
            )
            with suppress(ProcessLookupError):
                os.kill(engine, signal.SIGKILL)
            await eventually(
                lambda e=engine: e not in started(node.supervisor, "engine"), "it has died"
            )
        over.set()

    print(f"DSEC_TEST_SEED={SEED}")
    own_store.add("data", {"data": DATA})
    node, over, rollouts = new_own_node(cache_size_mb=16).start(), asyncio.Event(), []
    async with node.client() as client:
        async with await launch(client, "data") as sandbox:
            await sh(sandbox, "true")
        before = await settled_census(node)

        async with asyncio.TaskGroup() as tasks:
            trainers = [
                tasks.create_task(train(random.Random(f"{SEED} {n}"))) for n in range(TRAINERS)
            ]
            tasks.create_task(kill(random.Random(SEED)))

        survivors = [trainer.result() for trainer in trainers]
        assert {each.id for each in await client.list()} == {each.sandbox.id for each in survivors}
        for rollout in survivors:
            await rollout.count()
            await rollout.sandbox.stop()
        assert len({rollout.sandbox.id for rollout in rollouts}) == len(rollouts)
        for rollout in rollouts:
            await rollout.check_trajectory()
        print(f"{len(rollouts)} sandboxes, {commands()} commands")
        await assert_returns_to(before, node)
