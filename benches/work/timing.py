"""A node with default settings, and the time of a job in a sandbox."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from benches.arms import docker, dsec
from benches.processes import daemon
from benches.work.jobs import Job
from libdsec import DSecClient

Shell = dsec.DSec | docker.Docker

# The clock is read inside, so that no system's way of starting a command counts.
TIMED = """
mkdir -p /w; cd /w; began=${{EPOCHREALTIME/.}}
(set -eo pipefail; {}) >/dev/shm/log 2>&1 </dev/null
(($? == 0)) || {{ tail -30 /dev/shm/log; exit 1; }}
echo $((${{EPOCHREALTIME/.}} - began))
"""


async def seconds(arm: Shell, sandbox: Any, job: Job) -> float:
    exit_code, output = await arm.run_shell(sandbox, TIMED.format(job.script))
    if exit_code != 0:
        raise RuntimeError(f"{job.title} failed in {arm.description}:\n{output}")
    return int(output) / 1e6


@asynccontextmanager
async def node(binary: Path, store: Path, root: Path) -> AsyncIterator[dsec.DSec]:
    """One with default settings. No profile tells it what will be read."""
    for profile in store.glob("profiles/*"):
        profile.unlink()
    socket = Path(tempfile.mkdtemp()) / "node.sock"
    options = f"--root={root}", f"--store={store}", f"--listen=unix://{socket}"
    async with (
        daemon(binary, "serve", *options, socket=socket),
        DSecClient(f"unix://{socket}") as client,
    ):
        yield dsec.DSec(client, {}, "dsec")
