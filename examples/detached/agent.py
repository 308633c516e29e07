"""The agent loop, which runs in a worker container and prints its outcome as JSON.

Its client finds the socket that the node mounts in a worker, and reaches only the sandboxes that
this worker made. A script stands in for the policy.
"""

import json
import time
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

from libdsec.sync import DSecClient, DSecContainerRunArgs, Result

REPOSITORY = Path(__file__).parent / "intervals"
TEST = "python3 -B -m unittest"
EDITS = ["last", "end", "max(last, end)"]
THINKING_S = 0.3
STEP_TIMEOUT_S = 30


def policy() -> Generator[str, Result, None]:
    """Yields commands, and is sent their results."""
    yield "cd /repo && cp intervals.py /tmp/original.py"
    for edit in EDITS:
        yield f"sed 's/min(last, end)/{edit}/' /tmp/original.py >intervals.py"
        if (yield TEST).exit_code == 0:
            return


def main() -> None:
    args = DSecContainerRunArgs("debian", memory_limit_mb=256)
    with DSecClient() as client, client.run_container(args) as sandbox:
        sandbox.upload(REPOSITORY, "/repo")
        with sandbox.session() as shell, suppress(StopIteration):
            actions = policy()
            action = next(actions)
            while True:
                observation = shell.run_shell(action, timeout=STEP_TIMEOUT_S)
                time.sleep(THINKING_S)
                action = actions.send(observation)
        tests = sandbox.run_shell(TEST, cwd="/repo", timeout=STEP_TIMEOUT_S)
    print(json.dumps({"sandbox": sandbox.id, "reward": float(tests.exit_code == 0)}))


if __name__ == "__main__":
    main()
