"""Nodes that run microVMs, and what they cost the host."""

import os
import re
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from benches import host
from benches.processes import daemon
from libdsec import DSecClient, DSecMicroVMRunArgs, Sandbox

PATIENCE_S = 1800
TEMPLATE_CACHED_S = 2


@dataclass(frozen=True)
class Node:
    client: DSecClient
    supervisor: int
    root: Path

    @staticmethod
    def args(toolkits: list[str] | None = None, memory_limit_mb: int = 512) -> DSecMicroVMRunArgs:
        return DSecMicroVMRunArgs(
            "debian",
            toolkits=toolkits,
            memory_limit_mb=memory_limit_mb,
            cpu_cores_limit=1,
            disk_limit_mb=512,
        )

    async def create(self, toolkits: list[str] | None = None) -> Sandbox:
        return await self.client.run_microvm(self.args(toolkits), PATIENCE_S)

    @property
    def machines(self) -> Path:
        return Path(f"/proc/{self.supervisor}/root{self.root}/run/scratch/.machines")

    def evict_files(self) -> None:
        """Drops the layers and templates from the host's memory, so that they count once used."""
        for path in [*self.root.glob("cache/**/*"), *self.machines.glob("**/*")]:
            with suppress(OSError), path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        # The node takes a template that it has just used to be in memory still.
        time.sleep(TEMPLATE_CACHED_S)


@dataclass(frozen=True)
class Rig:
    dsec: Path
    kernel: Path
    work: Path
    vms: int
    rounds: int

    @property
    def store(self) -> Path:
        return self.work / "store"

    @asynccontextmanager
    async def node(self, layers_on: str = "pmem", reclaim: bool = True) -> AsyncIterator[Node]:
        # One root for all, so that the layers are fetched once.
        folder = Path(tempfile.mkdtemp(dir=self.work))
        socket, config, root = folder / "node.sock", folder / "config.toml", self.work / "root"
        settings = 'fetch = "eager"', f'microvm.layers_on = "{layers_on}"'
        config.write_text("\n".join([*settings, f"microvm.reclaim = {str(reclaim).lower()}"]))
        options = [f"--root={root}", f"--store={self.store}", f"--config={config}"]
        options += [f"--kernel={self.kernel}", f"--listen=unix://{socket}"]
        async with (
            daemon(self.dsec, "serve", *options, socket=socket) as supervisor,
            DSecClient(f"unix://{socket}") as client,
        ):
            yield Node(client, supervisor, root)


def used_mib() -> float:
    """All of the host's memory that is not free, cached files included."""
    figures = host.meminfo_kib()
    return (figures["MemTotal"] - figures["MemFree"] - host.per_cpu_free_kib()) / 1024


def kinds_mib() -> dict[str, float]:
    """The memory that is not free, by its use."""
    figures = host.meminfo_kib()
    guests, files = figures["AnonPages"] / 1024, (figures["Cached"] + figures["Buffers"]) / 1024
    return {"anonymous": guests, "cached files": files, "kernel": used_mib() - guests - files}


def overhead_mib(monitor: int) -> tuple[float, float]:
    """A monitor's share of what it maps, and all of that, but for the guest's memory and layers."""
    totals = {"Pss": 0, "Rss": 0}
    mappings = re.split(r"(?m)^(?=\w+-\w+ )", Path(f"/proc/{monitor}/smaps").read_text())[1:]
    for mapping in mappings:
        # Only the guest's memory is advised to be read at random.
        if mapping.split()[1] != "r--s" and "rr" not in mapping.partition("VmFlags:")[2].split():
            for name in totals:
                totals[name] += int(mapping.partition(f"\n{name}:")[2].split()[0])
    return totals["Pss"] / 1024, totals["Rss"] / 1024
