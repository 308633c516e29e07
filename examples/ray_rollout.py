"""A step of RL as verl lays it out: Ray actors roll out a group of episodes for each prompt,
another scores them, and each advantage is relative to its group.

It needs `ray`, and a node with an image named "debian". Scripts stand in for the policy. An episode
that the platform failed has no reward, and takes no part in its group's mean.
"""

import asyncio
import sys
from dataclasses import dataclass
from statistics import fmean

import ray

from libdsec import DSecClient, DSecContainerRunArgs, DSecError, DSecFnCallArgs

WORKERS = 2
TIMEOUT_S = 3


@dataclass(frozen=True)
class Prompt:
    name: str
    example: tuple[str, str]
    """An input and its output, which the policy sees."""
    hidden: dict[str, str]
    drafts: list[list[str]]
    """For each episode, the programs that the policy writes until one passes the example."""


@dataclass(frozen=True)
class Episode:
    turns: int
    program: str


PROMPTS = [
    Prompt(
        "sum",
        ("1 2", "3"),
        {"-5 5": "0", "10 20 30": "60"},
        [
            ["print(sum(map(int, input().split())))"],
            ["print(sum(input().split()))", "print(sum(map(int, input().split())))"],
            ["a, b = map(int, input().split()); print(a + b)"],
            ["print(3)"],
        ],
    ),
    Prompt(
        "reverse",
        ("ab", "ba"),
        {"level": "level", "stressed": "desserts"},
        [["while True: pass", "print(input()[::-1])"], ["print(input())"]],
    ),
]


class RolloutWorker:
    """Its episodes run at once, each in a sandbox of its own, and share one connection."""

    def __init__(self, client: DSecClient, image: str) -> None:
        self.client = client
        self.args = DSecContainerRunArgs(image, memory_limit_mb=256, ttl_running_stop=300)

    async def generate(self, prompt: Prompt, drafts: list[str]) -> Episode:
        stdin, expected = prompt.example
        turns = 0
        async with await self.client.run_container(self.args) as sandbox:
            for draft in drafts:
                turns += 1
                await sandbox.write_file("main.py", draft)
                seen = await sandbox.run(["python3", "main.py"], stdin=stdin, timeout=TIMEOUT_S)
                if seen.text.strip() == expected:
                    break
        return Episode(turns, draft)


class RewardWorker:
    """Each hidden test is a function call, in a container that the policy has never touched."""

    def __init__(self, client: DSecClient, image: str) -> None:
        self.client = client
        self.image = image

    async def compute_score(self, prompt: Prompt, episode: Episode) -> float:
        async def passes(stdin: str, expected: str) -> bool:
            args = DSecFnCallArgs(self.image, episode.program, stdin=stdin)
            result = await self.client.run_fncall(args, timeout=TIMEOUT_S)
            return result.exit_code == 0 and result.text.strip() == expected

        return fmean(await asyncio.gather(*(passes(*case) for case in prompt.hidden.items())))


async def step(image: str) -> int:
    # A client is pickled as its settings, so each actor connects by itself.
    client = DSecClient()
    rollouts = [ray.remote(RolloutWorker).remote(client, image) for _ in range(WORKERS)]
    rewards = ray.remote(RewardWorker).remote(client, image)

    async def play(prompt: Prompt, number: int) -> tuple[int, float] | None:
        try:
            worker = rollouts[number % WORKERS]
            episode = await worker.generate.remote(prompt, prompt.drafts[number])
            return episode.turns, await rewards.compute_score.remote(prompt, episode)
        except DSecError as fault:  # Ray raises it here too.
            print(f"{prompt.name} {number}: not scored: {type(fault).__name__}", file=sys.stderr)
            return None

    groups = await asyncio.gather(
        *(asyncio.gather(*(play(p, n) for n in range(len(p.drafts)))) for p in PROMPTS)
    )
    print("prompt   turns  reward  advantage")
    for prompt, group in zip(PROMPTS, groups, strict=True):
        scored = [outcome for outcome in group if outcome]
        for turns, reward in scored:
            advantage = reward - fmean(reward for _, reward in scored)
            print(f"{prompt.name:9}{turns:<7}{reward:<8.2f}{advantage:+.2f}")
    return 0 if all(map(all, groups)) else 1


if __name__ == "__main__":
    ray.init(include_dashboard=False)
    sys.exit(asyncio.run(step(sys.argv[1] if sys.argv[1:] else "debian")))
