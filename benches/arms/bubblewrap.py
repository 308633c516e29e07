"""bubblewrap: namespaces and a shared read-only root, with no cgroups and no seccomp.

It cannot start a command in a live sandbox, so a shell inside reads commands from a pipe.
"""

import asyncio
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from benches.arms.base import Arm, Runner, check_exit_code
from benches.arms.shells import Shells, locate
from benches.processes import run


class Bubblewrap(Arm[Process], Runner):
    idle_count = 200

    def __init__(self, rootfs: Path, description: str) -> None:
        self.description = description
        self.argv = [locate("bwrap"), "--unshare-all", "--ro-bind", str(rootfs), "/"]
        self.argv += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
        self.shells = Shells(rootfs, ["/bin/sh"], self.argv)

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

    async def run_python(self, code: str) -> int:
        return await self.shells.run_python(code)


@asynccontextmanager
async def start(rootfs: Path) -> AsyncIterator[Bubblewrap]:
    version = await run("bwrap", "--version")
    arm = Bubblewrap(rootfs, f"{version}, a shared read-only root, no cgroups, a shell on a pipe")
    async with aclosing(arm.shells):
        yield arm
