"""Starts the chosen arms, all on the same root file system."""

from contextlib import AsyncExitStack
from pathlib import Path

from benches.arms import bubblewrap, docker, dsec, floor, runc, unsandboxed
from benches.arms.base import Arm, System
from benches.processes import run

# The shards of each node, and the network rules of its sandboxes.
NODES: dict[str, tuple[int, dict[str, bool]]] = {
    "dsec": (2, {}),
    "dsec-1-shard": (1, {}),
    "dsec-network": (2, {"*.example.com:443": True, "192.0.2.0/24": True}),
}
NAMES = [*NODES, *docker.VARIANTS, "runc", "bubblewrap", "floor", "unsandboxed"]


async def start(
    stack: AsyncExitStack, names: list[str], work: Path, rootfs_tar: Path, dsec_binary: Path
) -> dict[str, System]:
    rootfs = work / "rootfs"
    if {"runc", "bubblewrap", "floor", "unsandboxed"} & set(names):
        rootfs.mkdir()
        await run("tar", "--extract", "--file", rootfs_tar, "--directory", rootfs)

    arms: dict[str, System] = {}
    dockers: dict[str, docker.Docker] = {}
    for name in names:
        folder = work / name
        folder.mkdir()
        match name:
            case "docker" | "docker-bare" | "gvisor":
                dockers = dockers or await stack.enter_async_context(
                    docker.start(folder, rootfs_tar)
                )
                arms[name] = dockers[name]
            case "runc":
                arms[name] = await runc.start(folder, rootfs)
            case "bubblewrap":
                arms[name] = await stack.enter_async_context(bubblewrap.start(rootfs))
            case "floor":
                program = dsec_binary.parent / "examples" / "floor"
                arms[name] = await stack.enter_async_context(floor.start(folder, rootfs, program))
            case "unsandboxed":
                arms[name] = await stack.enter_async_context(unsandboxed.start(rootfs))
            case _:
                node = dsec.start(folder, rootfs_tar, dsec_binary, *NODES[name])
                arms[name] = await stack.enter_async_context(node)
        # No figure should pay for a cold cache.
        if isinstance(arm := arms[name], Arm):
            await arm.run_once()
            await arm.stop(await arm.create_and_run())

    # Nor for writing back what was just unpacked.
    await run("sync", "--file-system", work)
    return arms
