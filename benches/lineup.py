"""Starts the chosen arms, all on the same root file system."""

from contextlib import AsyncExitStack
from pathlib import Path

from benches.arms import bubblewrap, docker, dsec, runc
from benches.arms.base import Arms
from benches.processes import run

SHARDS = {"dsec": 2, "dsec-1-shard": 1}
NAMES = [*SHARDS, *docker.VARIANTS, "runc", "bubblewrap"]


async def start(
    stack: AsyncExitStack, names: list[str], work: Path, rootfs_tar: Path, dsec_binary: Path
) -> Arms:
    rootfs = work / "rootfs"
    if "runc" in names or "bubblewrap" in names:
        rootfs.mkdir()
        await run("tar", "--extract", "--file", rootfs_tar, "--directory", rootfs)

    arms: Arms = {}
    dockers: dict[str, docker.Docker] = {}
    for name in names:
        folder = work / name
        folder.mkdir()
        match name:
            case "docker" | "docker-bare":
                dockers = dockers or await stack.enter_async_context(
                    docker.start(folder, rootfs_tar)
                )
                arms[name] = dockers[name]
            case "runc":
                arms[name] = await runc.start(folder, rootfs)
            case "bubblewrap":
                arms[name] = await bubblewrap.start(rootfs)
            case _:
                node = dsec.start(folder, rootfs_tar, dsec_binary, SHARDS[name])
                arms[name] = await stack.enter_async_context(node)
        # No figure should pay for a cold cache.
        await arms[name].run_once()
        await arms[name].stop(await arms[name].create_and_run())

    # Nor for writing back what was just unpacked.
    await run("sync", "--file-system", work)
    return arms
