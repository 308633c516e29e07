"""A node that can be killed and started again, on a disk that can be filled."""

import asyncio
import subprocess
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from benches.processes import in_own_cgroup, run
from libdsec import DSecClient

DISK_MB = 2048
CONFIG = "scratch_size_mb = 1024\ncache_size_mb = 512\n"


class Node:
    def __init__(self, dsec: Path, folder: Path, store: Path) -> None:
        self.root, self.log = folder / "root", folder / "log"
        endpoint, config = f"unix://{folder}/node.sock", folder / "config.toml"
        config.write_text(CONFIG)
        options = f"--root={self.root}", f"--store={store}", f"--config={config}"
        self.argv = str(dsec), "serve", *options, f"--listen={endpoint}"
        self.client = DSecClient(endpoint)
        self.engines_killed = 0

    async def start(self) -> None:
        killed_before = self.engines_killed
        with self.log.open("ab") as log:
            logged = log.tell()
            self.process = subprocess.Popen(
                in_own_cgroup(*self.argv), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        while b'"listening"' not in (said := self.log.read_bytes()[logged:]):
            if self.process.poll() is not None:
                # A node with no sandboxes ends with its first engine, and its unit starts it again.
                if self.engines_killed > killed_before:
                    return await self.start()
                raise RuntimeError(f"the node did not start: {said.decode(errors='replace')}")
            await asyncio.sleep(0.05)


@asynccontextmanager
async def running(dsec: Path, work: Path, store: Path) -> AsyncIterator[Node]:
    node = Node(dsec, Path(tempfile.mkdtemp(dir=work)), store)
    node.root.mkdir()
    await run("mount", "-t", "tmpfs", "-o", f"size={DISK_MB}m,mode=700", "root", node.root)
    try:
        await node.start()
        async with node.client:
            yield node
    finally:
        node.process.terminate()
        node.process.wait()
        await run("umount", "--lazy", node.root)
