"""bubblewrap: namespaces and a shared read-only root, with no cgroups and no seccomp.

It cannot start a command in a live sandbox, so a shell inside reads commands from a pipe.
"""

import asyncio
from asyncio.subprocess import PIPE, Process
from pathlib import Path

from benches.arms.base import Arm, check_exit_code
from benches.processes import run


class Bubblewrap(Arm[Process]):
    idle_count = 200

    def __init__(self, rootfs: Path, description: str) -> None:
        self.description = description
        self.argv = ["bwrap", "--unshare-all", "--ro-bind", str(rootfs), "/"]
        self.argv += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]

    async def create(self) -> Process:
        return await asyncio.create_subprocess_exec(*self.argv, "/bin/sh", stdin=PIPE, stdout=PIPE)

    async def run_true(self, sandbox: Process) -> None:
        assert sandbox.stdin and sandbox.stdout
        # By path, or the shell would use its builtin and start no process.
        sandbox.stdin.write(b"/bin/true; echo $?\n")
        check_exit_code(int(await sandbox.stdout.readline()))

    async def stop(self, sandbox: Process) -> None:
        await sandbox.communicate(b"exit\n")

    async def run_once(self) -> None:
        await run(*self.argv, "/bin/true")


async def start(rootfs: Path) -> Bubblewrap:
    version = await run("bwrap", "--version")
    return Bubblewrap(rootfs, f"{version}, a shared read-only root, no cgroups, a shell on a pipe")
