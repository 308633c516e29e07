"""Nodes on one store, and their processes."""

import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from benches.processes import daemon
from libdsec import DSecClient, Sandbox

MIB = 2**20
PATIENCE_S = 120


@dataclass(frozen=True)
class Node:
    client: DSecClient
    supervisor: int

    def engine(self) -> int:
        [engine] = (
            pid for pid in pids_running("internal", "engine") if parent(pid) == self.supervisor
        )
        return engine


@dataclass(frozen=True)
class Rig:
    dsec: Path
    work: Path
    pid_max: int
    live: int
    goal: int
    linked: int

    @property
    def store(self) -> Path:
        return self.work / "store"

    @asynccontextmanager
    async def node(self, settings: str = "") -> AsyncIterator[Node]:
        folder = Path(tempfile.mkdtemp(dir=self.work))
        socket, config = folder / "node.sock", folder / "config.toml"
        config.write_text(settings)
        options = f"--root={folder}/root", f"--store={self.store}", f"--config={config}"
        serve = daemon(self.dsec, "serve", *options, f"--listen=unix://{socket}", socket=socket)
        async with serve as supervisor, DSecClient(f"unix://{socket}") as client:
            yield Node(client, supervisor)


def pids_running(*words: str) -> Iterator[int]:
    """The processes that have these arguments in a row. `confine` hides all but our own."""
    for cmdline in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(FileNotFoundError, ProcessLookupError):
            if "\0".join(words).encode() in cmdline.read_bytes():
                yield int(cmdline.parent.name)


def stat(pid: int) -> list[str]:
    """The fields of /proc/PID/stat from the third on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def parent(pid: int) -> int:
    return int(stat(pid)[1])


async def output_of(sandbox: Sandbox, *argv: str) -> str:
    result = await sandbox.run(argv, timeout=PATIENCE_S)
    if result.exit_code != 0:
        raise RuntimeError(f"{argv[0]} failed in a sandbox: {result}")
    return result.text
