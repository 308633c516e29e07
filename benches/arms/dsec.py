"""dsec, through the async Python SDK on one connection."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from benches.arms.base import Arm, Runner, check_exit_code
from benches.processes import daemon, run
from libdsec import DSecClient, DSecContainerRunArgs, DSecFnCallArgs, Sandbox


class DSec(Arm[Sandbox], Runner):
    idle_count = 1000

    def __init__(self, client: DSecClient, rules: Mapping[str, bool], description: str) -> None:
        self.client = client
        self.rules = rules
        self.description = description

    async def create(self) -> Sandbox:
        args = DSecContainerRunArgs(container_image="debian", network_rules=self.rules)
        return await self.client.run_container(args, timeout=60)

    async def run_true(self, sandbox: Sandbox) -> None:
        check_exit_code((await sandbox.run(["true"])).exit_code)

    async def run_shell(self, sandbox: Sandbox, script: str) -> tuple[int, str]:
        """Gives the exit code and the output."""
        result = await sandbox.run(["bash", "-c", script], timeout=600)
        return result.exit_code, result.stdout.decode(errors="replace")

    async def stop(self, sandbox: Sandbox) -> None:
        await sandbox.stop()

    async def run_python(self, code: str) -> int:
        return (await self.client.run_fncall(DSecFnCallArgs("debian", code))).exit_code


@asynccontextmanager
async def start(
    work: Path, rootfs_tar: Path, binary: Path, shards: int, rules: Mapping[str, bool]
) -> AsyncIterator[DSec]:
    socket = work / "node.sock"
    endpoint = f"unix://{socket}"
    options = [f"--root={work}/root", f"--listen={endpoint}", f"--shards={shards}"]
    async with daemon(binary, "serve", *options, socket=socket):
        env = os.environ | {"DSEC_ENDPOINT": endpoint}
        await run(binary, "image", "import", rootfs_tar, "debian", env=env)
        version = await run(binary, "--version")
        async with DSecClient(endpoint=endpoint) as client:
            how = "through libdsec, with a pool for function calls alone"
            how += f", and network_rules={rules}" if rules else ""
            yield DSec(client, rules, f"{version} with --shards {shards}, {how}")
