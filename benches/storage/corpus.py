"""The images and workspaces: Debian's files, and CPython's own tests as the repository."""

import hashlib
import io
import shutil
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

from benches.processes import run

BASE = "debian"
TESTS = [f"test.test_{name}" for name in ("csv", "difflib", "fractions", "json", "textwrap")]

# Raise it when the corpus changes, so that a cached one is made again.
VERSION = 1


@dataclass(frozen=True)
class Corpus:
    """A store that has `BASE` and, for each number, an image, a workspace and its tar.gz."""

    store: Path
    count: int

    @staticmethod
    def image(number: int) -> str:
        return f"image-{number}"

    @staticmethod
    def workspace(number: int) -> str:
        return f"workspace-{number}"

    @staticmethod
    def archive(number: int) -> str:
        return f"workspace-{number}.tar.gz"


async def prepare(
    cache: Path, rootfs: Path, suite: Path, dsec: Path, count: int, work: Path
) -> Corpus:
    """Makes what `cache` does not have yet."""
    key = f"{VERSION} {rootfs.stat().st_size} {rootfs.stat().st_mtime_ns}"
    folder = cache / hashlib.sha256(key.encode()).hexdigest()[:12]
    corpus = Corpus(folder / "store", count)
    missing = [n for n in range(count) if not (corpus.store / corpus.archive(n)).exists()]
    if not missing:
        return corpus

    print(f"Making {len(missing)} images in {folder}", file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)
    importer: list[str | Path] = [dsec, "image", "import", "--store", corpus.store]
    await run(*importer, rootfs, BASE)
    workspace, image = work / "workspace.tar", work / "image.tar"
    for number in missing:
        await run("tar", "--create", "--file", workspace, "--directory", suite, "usr/lib")
        # With a file of its own it is a layer of its own, of which a node shares nothing.
        add_file(workspace, "revision", f"{number}\n".encode())
        shutil.copy(rootfs, image)
        await run("tar", "--concatenate", "--file", image, workspace)
        await run(*importer, image, corpus.image(number))
        await run(*importer, workspace, corpus.workspace(number))
        await run("gzip", workspace)
        shutil.move(f"{workspace}.gz", folder / "archive")
        (folder / "archive").rename(corpus.store / corpus.archive(number))
    image.unlink()
    return corpus


def add_file(archive: Path, name: str, content: bytes) -> None:
    with tarfile.open(archive, "a") as tar:
        member = tarfile.TarInfo(name)
        member.size = len(content)
        tar.addfile(member, io.BytesIO(content))
