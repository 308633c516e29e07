"""For `make record-probes`: runs the probes in a private Docker, and rewrites docker.json."""

import asyncio
import json
import subprocess
import tempfile
from pathlib import Path

from benches.arms import docker

from . import CORES, LAYERS, MEMORY_MB, PIDS, RECORDED, commands, value


async def main():
    work = Path(tempfile.mkdtemp())

    def cli(*arguments, check=True, **options):
        argv = ["docker", f"--host=unix://{work}/docker.sock", f"--config={work}", *arguments]
        return subprocess.run(
            argv, check=check, stdout=subprocess.PIPE, text=True, **options
        ).stdout

    async with docker.start(work, Path(".cache/debian.tar"), has_network=True):
        limits = [f"--memory={MEMORY_MB}m", f"--cpus={CORES}", f"--pids-limit={PIDS}"]
        cli("create", "--name=probed", "--init", *limits, "debian", "sleep", "infinity")
        for layer in LAYERS:
            with open(f".cache/{layer}.tar") as tar:
                cli("cp", "-", "probed:/", stdin=tar)
        cli("start", "probed")
        values = {
            name: value(cli("exec", "probed", *argv, check=False))
            for name, argv in commands().items()
        }
        version = cli("version", "--format={{.Server.Version}}").strip()
        cli("rm", "--force", "probed")
    RECORDED.write_text(json.dumps({"docker": version, "values": values}, indent=2) + "\n")


asyncio.run(main())
