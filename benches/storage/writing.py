"""Making layers, from a tar and from a sandbox, in a store on the local disk."""

import copy
import itertools
import os
import subprocess
import tarfile
import time
from collections.abc import Awaitable
from pathlib import Path
from statistics import median
from typing import IO

from benches.arms import docker
from benches.processes import run
from benches.results import Experiment, Row
from benches.storage import registry
from benches.storage.corpus import BASE
from benches.storage.rig import MIB, Rig, create, succeed

LARGE_LAYER_BYTES = 3e9
PACKED_BYTES = 100 * MIB


async def timed(work: Awaitable[object]) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def import_time(rig: Rig) -> Experiment:
    ours, theirs = [], []
    with rig.folder() as work:
        async with docker.start(work, rig.rootfs) as arms:
            daemon = arms["docker-bare"]
            for _ in range(rig.rounds):
                await daemon.call("DELETE", f"/images/{BASE}")
                os.sync()
                with rig.rootfs.open("rb") as tar:
                    path = f"/images/create?fromSrc=-&repo={BASE}"
                    theirs.append(await timed(registry.transfer(daemon, path, data=tar)))
                os.sync()
                with rig.folder() as store:
                    importing = run(rig.dsec, "image", "import", "--store", store, rig.rootfs, BASE)
                    ours.append(await timed(importing))
    return Experiment(
        f"Importing a tar of {rig.rootfs.stat().st_size / 1e6:.0f} MB",
        [
            Row("docker import", median(theirs), "s"),
            Row("dsec image import", median(ours), "s"),
            Row("dsec's lead", median(theirs) / median(ours), "x", at_least=1),
        ],
    )


async def import_memory(rig: Rig) -> Experiment:
    with rig.folder() as work:
        # The kernel's figure for a child of ours would start at our own size.
        meter: list[str | Path] = ["time", "--format=%M", f"--output={work}/peak"]
        argv = [*meter, rig.dsec, "image", "import", f"--store={work}/store", "-", "large"]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as importer:
            assert importer.stdin
            size_bytes = write_files(rig.rootfs, LARGE_LAYER_BYTES * rig.scale, importer.stdin)
        if importer.returncode != 0:
            raise RuntimeError(f"the import exited with {importer.returncode}")
        peak_kib = int((work / "peak").read_text())
    return Experiment(
        f"Importing a layer of {size_bytes / 1e9:.2g} GB",
        [Row("peak resident memory", peak_kib / 1024, "MiB", at_most=256)],
    )


async def pack(rig: Rig) -> Experiment:
    ours, theirs = [], []
    with rig.folder() as work, rig.local_store() as store:
        with (work / "files.tar").open("wb") as tar:
            size_bytes = write_files(rig.rootfs, PACKED_BYTES * rig.scale, tar)
        await run("tar", "--extract", "--file", work / "files.tar", "--directory", work)
        pipeline = 'tar --create --directory "$0" copy-0 | zstd --quiet --force -o "$0/out.zst"'
        async with rig.cold_node(store) as client:
            for number in range(rig.rounds):
                os.sync()
                theirs.append(await timed(run("bash", "-o", "pipefail", "-c", pipeline, work)))
                os.sync()
                # The files are fresh, so the pack pays for their way to the scratch disk.
                async with await create(client, BASE) as sandbox:
                    await succeed(sandbox, "tar", "-xC/", stdin=(work / "files.tar").read_bytes())
                    ours.append(await timed(sandbox.pack_diff(f"packed-{number}")))
    return Experiment(
        f"Packing {size_bytes / MIB:.0f} MiB of new files",
        [
            Row("tar | zstd", median(theirs), "s"),
            Row("pack_diff", median(ours), "s"),
            Row("pack_diff over tar | zstd", median(ours) / median(theirs), "x", at_most=1.5),
        ],
    )


def write_files(rootfs: Path, wanted_bytes: float, out: IO[bytes]) -> int:
    """Writes a tar of the root's regular files, in as many copies as it takes. Gives their size."""
    size_bytes = 0
    with (
        tarfile.open(rootfs) as source,
        tarfile.open(fileobj=out, mode="w|", bufsize=1 << 16) as tar,
    ):
        files = [member for member in source if member.isreg()]
        for number, member in enumerate(itertools.cycle(files)):
            if size_bytes >= wanted_bytes:
                break
            renamed = copy.copy(member)
            renamed.name = os.path.normpath(f"copy-{number // len(files)}/{member.name}")
            renamed.pax_headers = {}
            tar.addfile(renamed, source.extractfile(member))
            size_bytes += member.size
    return size_bytes
