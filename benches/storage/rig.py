"""Stores and nodes that start cold, and the meters on them."""

import os
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benches.processes import daemon, run
from benches.storage import slow_store
from benches.storage.corpus import Corpus
from libdsec import DSecClient, DSecContainerRunArgs, Sandbox

MIB = 2**20
PATIENCE_S = 600

# The cache has room for every image, so no arm evicts.
NODE_CONFIG = """\
fetch = "{fetch}"
cache_size_mb = 32768
scratch_size_mb = 16384
"""


@dataclass(frozen=True)
class Rig:
    dsec: Path
    rootfs: Path
    work: Path
    corpus: Corpus
    bandwidth_mb_s: float
    latency_ms: float
    rounds: int
    #: The share of their full size that the large import and the pack have.
    scale: float

    @contextmanager
    def folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.work) as folder:
            yield Path(folder)

    @contextmanager
    def local_store(self) -> Iterator[Path]:
        """A copy of the corpus, in which no node has yet recorded what it read."""
        with self.folder() as folder:
            same_disk = folder.stat().st_dev == self.corpus.store.stat().st_dev
            copy = os.link if same_disk else shutil.copy
            yield shutil.copytree(self.corpus.store, folder / "store", copy_function=copy)

    @asynccontextmanager
    async def emulated_store(self) -> AsyncIterator[Path]:
        with self.local_store() as store:
            mount_point, ready = store.with_name("mount"), store.with_name("ready")
            mount_point.mkdir()
            link = str(self.bandwidth_mb_s * 1e6), str(self.latency_ms / 1e3)
            program = sys.executable, "-m", slow_store.__name__
            async with daemon(*program, store, mount_point, ready, *link, socket=ready):
                try:
                    yield mount_point
                finally:
                    await run("umount", "--lazy", mount_point)

    @asynccontextmanager
    async def node(
        self, store: Path | str, root: Path, fetch: str = "lazy"
    ) -> AsyncIterator[DSecClient]:
        with self.folder() as folder:
            socket, config = folder / "node.sock", folder / "config.toml"
            config.write_text(NODE_CONFIG.format(fetch=fetch))
            options = f"--root={root}", f"--store={store}", f"--config={config}"
            async with (
                daemon(self.dsec, "serve", *options, f"--listen=unix://{socket}", socket=socket),
                DSecClient(f"unix://{socket}") as client,
            ):
                await client.list()
                yield client

    @asynccontextmanager
    async def cold_node(self, store: Path | str) -> AsyncIterator[DSecClient]:
        with self.folder() as root:
            async with self.node(store, root) as client:
                yield client

    def written_bytes(self) -> int:
        """All that anyone has written to the disk that the nodes are on."""
        os.sync()
        device = self.work.stat().st_dev
        counters = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")
        if not counters.exists():
            raise RuntimeError(f"cannot count writes: {self.work} is not on one block device")
        return int(counters.read_text().split()[6]) * 512


def fetched_bytes(emulated_store: Path) -> int:
    return int(os.getxattr(emulated_store, slow_store.READ_BYTES))


def forget_pages(folder: Path) -> None:
    """Drops the folder's files from the page cache, and nobody else's."""
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def create(client: DSecClient, image: str, workspace: str | None = None) -> Sandbox:
    return await client.run_container(DSecContainerRunArgs(image, workspace=workspace), PATIENCE_S)


async def succeed(sandbox: Sandbox, *argv: str, stdin: bytes | None = None) -> None:
    result = await sandbox.run(argv, stdin=stdin, timeout=PATIENCE_S)
    if result.exit_code != 0:
        raise RuntimeError(f"{argv[0]} failed in a sandbox: {result}")
