"""A real SeaweedFS on loopback, and a link that stands for the distance to a server."""

import asyncio
import os
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts/seaweedfs"
READ_BYTES = 1 << 20


@dataclass
class Link:
    address: str = ""
    fetched_bytes: int = 0


@asynccontextmanager
async def seaweedfs() -> AsyncIterator[str]:
    """Gives its address. Programs that start from now on have its key, and look for no other."""
    os.environ.update(AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="secret")
    pipe = subprocess.PIPE
    server = await asyncio.create_subprocess_exec(SCRIPT, stdin=pipe, stdout=pipe)
    assert server.stdin and server.stdout
    try:
        url = (await server.stdout.readline()).decode().strip()
        if not url:
            raise RuntimeError("SeaweedFS did not start")
        yield url.removeprefix("http://")
    finally:
        server.stdin.close()
        await server.wait()


@asynccontextmanager
async def link_to(address: str, latency_s: float) -> AsyncIterator[Link]:
    """Holds back each request, which suits those that come in one piece. Answers flow freely."""
    link, (host, port) = Link(), address.split(":")

    async def carry(
        source: asyncio.StreamReader, sink: asyncio.StreamWriter, is_answer: bool
    ) -> None:
        with suppress(ConnectionError):
            while data := await source.read(READ_BYTES):
                if is_answer:
                    link.fetched_bytes += len(data)
                else:
                    await asyncio.sleep(latency_s)
                sink.write(data)
                await sink.drain()
        sink.close()

    async def serve(requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        answers, server = await asyncio.open_connection(host, port, limit=READ_BYTES)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(carry(requests, server, False), carry(answers, client, True))

    listener = await asyncio.start_server(serve, host)
    link.address = f"{host}:{listener.sockets[0].getsockname()[1]}"
    try:
        yield link
    finally:
        listener.close()
