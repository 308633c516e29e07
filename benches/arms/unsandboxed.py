"""No sandbox at all: the image's own interpreter and libraries, as plain child processes.

The shells that start them have changed their root once, so a program pays nothing for that.
"""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from benches.arms.base import Runner
from benches.arms.shells import Shells, locate
from benches.processes import run


class Unsandboxed(Runner):
    def __init__(self, shells: Shells, description: str) -> None:
        self.shells = shells
        self.description = description

    async def run_python(self, code: str) -> int:
        return await self.shells.run_python(code)


@asynccontextmanager
async def start(rootfs: Path) -> AsyncIterator[Unsandboxed]:
    version = await run("chroot", rootfs, "/usr/bin/python3", "--version")
    async with aclosing(Shells(rootfs, [locate("chroot"), str(rootfs), "/bin/sh"])) as shells:
        yield Unsandboxed(shells, f"the image's {version} as `python3 main.py`, output discarded")
