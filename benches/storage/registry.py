"""A registry on loopback, and Docker's way to it."""

import asyncio
import fcntl
import json
import socket
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from benches.arms.docker import Docker
from benches.processes import START_TIMEOUT_S, daemon

# `confine` gives the benchmark a network namespace, so any port is free.
HOST, PORT = "127.0.0.1", 5000

SIOCSIFFLAGS, IFF_UP = 0x8914, 0x1


@asynccontextmanager
async def start(work: Path) -> AsyncIterator[str]:
    """Gives its address."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    config = work / "registry.yml"
    settings = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": str(work / "registry")}},
        "http": {"addr": f"{HOST}:{PORT}"},
    }
    config.write_text(json.dumps(settings))
    # It makes no file to wait for, so its port is waited for instead.
    async with daemon("docker-registry", "serve", config, socket=config):
        await asyncio.wait_for(until_listening(), START_TIMEOUT_S)
        yield f"{HOST}:{PORT}"


async def until_listening() -> None:
    while True:
        try:
            return socket.create_connection((HOST, PORT)).close()
        except ConnectionRefusedError:
            await asyncio.sleep(0.05)


async def transfer(docker: Docker, path: str, **options: Any) -> None:
    """A push, a pull or an import. Docker reports its failure among the lines of progress."""
    no_credentials = {"X-Registry-Auth": "e30="}
    async with docker.http.post(path, headers=no_credentials, **options) as response:
        progress = await response.text()
    if not response.ok or '"errorDetail"' in progress:
        raise RuntimeError(f"Docker failed at {path}: {progress[-500:]}")
