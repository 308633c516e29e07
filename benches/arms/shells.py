"""The cheapest way to start programs: files written in advance, and shells that wait on pipes."""

import asyncio
import shlex
import shutil
import subprocess
import tempfile
from asyncio.subprocess import PIPE, Process
from collections.abc import Sequence
from pathlib import Path

ENVIRONMENT = {"PATH": "/usr/bin:/bin"}


class Shells:
    """Runs `python3 main.py` from `rootfs`, behind `wrapper`, in shells started by `shell`."""

    def __init__(self, rootfs: Path, shell: Sequence[str], wrapper: Sequence[str] = ()) -> None:
        self.rootfs = rootfs
        self.shell = shell
        self.wrapper = wrapper
        self.lines: dict[str, bytes] = {}
        self.idle: list[Process] = []

    async def run_python(self, code: str) -> int:
        shell = self.idle.pop() if self.idle else await self.start_shell()
        assert shell.stdin and shell.stdout
        shell.stdin.write(self.lines.get(code) or self.prepare(code))
        exit_code = int(await shell.stdout.readline())
        self.idle.append(shell)
        return exit_code

    def prepare(self, code: str) -> bytes:
        # A folder each, since Python lists a script's folder at its first import.
        file = Path(tempfile.mkdtemp(dir=self.rootfs / "srv")) / "main.py"
        file.write_text(code)
        argv = [*self.wrapper, "/usr/bin/python3", f"/{file.relative_to(self.rootfs)}"]
        # The shell's stderr is /dev/null.
        self.lines[code] = f"{shlex.join(argv)} <&2 >&2; echo $?\n".encode()
        return self.lines[code]

    async def start_shell(self) -> Process:
        return await asyncio.create_subprocess_exec(
            *self.shell, env=ENVIRONMENT, stdin=PIPE, stdout=PIPE, stderr=subprocess.DEVNULL
        )

    async def aclose(self) -> None:
        for shell in self.idle:
            await shell.communicate(b"exit\n")


def locate(program: str) -> str:
    """The shells have a `PATH` of their own."""
    if path := shutil.which(program):
        return path
    raise RuntimeError(f"{program} is not on the PATH")
