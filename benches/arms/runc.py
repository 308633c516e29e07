"""runc's command line, with its default spec: cgroups, a shared read-only root, no seccomp."""

import asyncio
import itertools
import json
import subprocess
from pathlib import Path

from benches.arms.base import Arm
from benches.processes import run


class Runc(Arm[str]):
    idle_count = 100

    def __init__(self, work: Path, description: str) -> None:
        self.work = work
        self.description = description
        self.names = (f"runc-{number}" for number in itertools.count())

    async def create(self) -> str:
        name = next(self.names)
        # A detached container inherits runc's output, and would never let a pipe close.
        process = await asyncio.create_subprocess_exec(
            *("runc", "run", "--detach", f"--bundle={self.work}/idle", name),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
        if await process.wait() != 0:
            raise RuntimeError(f"runc could not start {name}")
        return name

    async def run_true(self, sandbox: str) -> None:
        await run("runc", "exec", sandbox, "true")

    async def stop(self, sandbox: str) -> None:
        await run("runc", "delete", "--force", sandbox)

    async def run_once(self) -> None:
        await run("runc", "run", f"--bundle={self.work}/once", next(self.names))


async def start(work: Path, rootfs: Path) -> Runc:
    await run("runc", "spec", f"--bundle={work}")
    spec = json.loads((work / "config.json").read_text())
    spec["root"]["path"] = str(rootfs)
    for bundle, argv in {"idle": ["sleep", "infinity"], "once": ["true"]}.items():
        spec["process"] |= {"args": argv, "terminal": False}
        (work / bundle).mkdir()
        (work / bundle / "config.json").write_text(json.dumps(spec))
    version = (await run("runc", "--version")).splitlines()[0]
    return Runc(work, f"{version}, a shared read-only root, no seccomp")
