"""A small RL rollout: each sandbox tries one fix for a bug, and the tests give its reward.

A list of edits stands in for the policy. What an edit does to the tests is a result, and is scored.
What the platform fails to do is a DSecError, and is retried or dropped but never scored.
"""

import asyncio
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from libdsec import DSecClient, DSecContainerRunArgs, DSecError

REPOSITORY = Path(__file__).parent / "intervals"
BUG = b"min(last, end)"
EDITS = [
    "max(last, end)",
    "end",
    "last",
    "end if end > last else last",
    "max(last, end",
    "max(iter(lambda: end, None))",  # Never returns.
]
EPISODES_PER_EDIT = 2
ATTEMPTS = 3
TEST_TIMEOUT_S = 3


@dataclass(frozen=True)
class Outcome:
    reward: float | None
    reason: str


async def play(client: DSecClient, args: DSecContainerRunArgs, edit: str) -> Outcome:
    async with await client.run_container(args, timeout=60) as sandbox:
        await sandbox.upload(REPOSITORY, "/repo")
        source = await sandbox.read_file("/repo/intervals.py")
        await sandbox.write_file("/repo/intervals.py", source.replace(BUG, edit.encode()))
        tests = await sandbox.run_shell("python3 -m unittest", cwd="/repo", timeout=TEST_TIMEOUT_S)

    if tests.status != "exited":
        return Outcome(0.0, tests.status)
    verdict = tests.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return Outcome(float(tests.exit_code == 0), verdict)


async def play_with_retries(client: DSecClient, labels: dict[str, str], edit: str) -> Outcome:
    args = DSecContainerRunArgs("debian", memory_limit_mb=256, labels=labels | {"edit": edit})
    for attempt in range(ATTEMPTS):
        await asyncio.sleep(attempt)
        try:
            return await play(client, args, edit)
        except DSecError as error:
            unscored = Outcome(None, f"not scored: {error}")
            if not error.retryable:
                break
    return unscored


async def main() -> int:
    labels = {"rollout": uuid.uuid4().hex[:12]}
    batch = EDITS * EPISODES_PER_EDIT

    started = time.perf_counter()
    async with DSecClient() as client:
        try:
            outcomes = await asyncio.gather(*(play_with_retries(client, labels, e) for e in batch))
        finally:
            await client.stop(labels=labels)
    elapsed_s = time.perf_counter() - started

    print(f"{'reward':8}{'edit':32}tests")
    for edit, outcome in zip(batch, outcomes, strict=True):
        print(f"{'-' if outcome.reward is None else outcome.reward:<8}{edit:32}{outcome.reason}")
    rewards = [outcome.reward for outcome in outcomes if outcome.reward is not None]
    print(f"\nScored {len(rewards)} of {len(batch)} episodes. Total reward: {sum(rewards):g}.")
    print(f"That took {elapsed_s:.1f} s, with {TEST_TIMEOUT_S} s allowed for tests that hang.")
    return 0 if len(rewards) == len(batch) else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
