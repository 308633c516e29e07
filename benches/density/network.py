"""Many sandboxes with network rules at once, and what the router costs one connection."""

import asyncio
import socket
import statistics
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from time import perf_counter

from benches import host
from benches.density import site_names
from benches.density.crowd import for_each
from benches.density.rig import MIB, PATIENCE_S, Node, Rig, output_of
from benches.processes import run
from benches.results import Experiment, Row
from libdsec import DSecContainerRunArgs, Sandbox

# On the loopback of the namespace that `confine` makes, which has no other link.
SERVER = "192.0.2.10"
MEETING_PORT, SOURCE_PORT = 7001, 7002
ROUNDS = 5

MEET = f'exec 3<>/dev/tcp/{SERVER}/{MEETING_PORT}; echo "$0" >&3; read -r line <&3; echo "$line"'

# Prints the MiB that it receives in a second, and the median time of a short connection in ms.
CLIENT = f"""
import socket, statistics, time

def fetch(mebibytes, buffer=bytearray({MIB})):
    began, received = time.perf_counter(), 0
    with socket.socket() as peer:
        peer.connect(("{SERVER}", {SOURCE_PORT}))
        peer.sendall(mebibytes.to_bytes(2, "big"))
        while count := peer.recv_into(buffer):
            received += count
    assert received == mebibytes * {MIB}
    return time.perf_counter() - began

print(512 / fetch(512), 1000 * statistics.median(fetch(0) for _ in range(50)))
"""


async def at_once(rig: Rig) -> Experiment:
    await run("ip", "link", "set", "lo", "up")
    await run("ip", "address", "add", SERVER, "dev", "lo")
    async with rig.node() as node:
        async with await create(node) as first:
            rows = await beside_direct(first)
        rows += await site_names.beside_address(node, rig.work)
        rows += await meeting(node, rig.linked)
    return Experiment(f"{rig.linked:,} sandboxes with network rules", rows, {})


async def create(node: Node) -> Sandbox:
    args = DSecContainerRunArgs("debian", network_rules={SERVER: True})
    return await node.client.run_container(args, PATIENCE_S)


async def meeting(node: Node, count: int) -> list[Row]:
    """The server answers nobody until every sandbox is connected to it."""

    async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        names.append(name := await reader.readline())
        if len(names) == count:
            all_here.set()
        await all_here.wait()
        writer.write(name)
        writer.close()

    async def add(_: int) -> None:
        sandboxes.append(await create(node))

    async def meet(sandbox: Sandbox) -> bool:
        return (await output_of(sandbox, "bash", "-c", MEET, sandbox.id)).strip() == sandbox.id

    names: list[bytes] = []
    sandboxes: list[Sandbox] = []
    all_here = asyncio.Event()
    before_kib, began = host.memory_in_use_kib(), perf_counter()
    await for_each(range(count), add)
    creating_s = perf_counter() - began
    each_mib = (host.memory_in_use_kib() - before_kib) / 1024 / count

    async with await asyncio.start_server(greet, SERVER, MEETING_PORT, backlog=count):
        began = perf_counter()
        answered = sum(await asyncio.gather(*map(meet, sandboxes)))
        meeting_s = perf_counter() - began

    began = perf_counter()
    await for_each(sandboxes, Sandbox.stop)
    return [
        Row("made, each second", count / creating_s, ""),
        Row("memory of each", each_mib, "MiB"),
        Row("connected at once, and answered", answered, "", at_least=count),
        Row("until all were answered", meeting_s, "s"),
        Row("stopped, each second", count / (perf_counter() - began), ""),
    ]


async def beside_direct(sandbox: Sandbox) -> list[Row]:
    clients: dict[str, Callable[..., Awaitable[str]]] = {
        "direct": partial(run, sys.executable),
        "relayed": partial(output_of, sandbox, "python3"),
    }
    samples: dict[str, list[list[float]]] = {name: [] for name in clients}
    with source():
        for _ in range(ROUNDS):
            for name, client in clients.items():
                samples[name].append([float(word) for word in (await client("-c", CLIENT)).split()])

    rows = []
    for column, (title, unit) in enumerate([("download", "MiB/s"), ("short connection", "ms")]):
        direct, relayed = (statistics.median(each[column] for each in samples[n]) for n in clients)
        rows += [
            Row(f"{title}, direct", direct, unit),
            Row(f"{title}, from a sandbox", relayed, unit),
            Row(f"{title}, from a sandbox against direct", relayed / direct, "x"),
        ]
    return rows


@contextmanager
def source() -> Iterator[None]:
    """Sends each connection as many MiB as it asks for."""

    def serve() -> None:
        zeros = bytes(MIB)
        with suppress(OSError):
            while True:
                with listener.accept()[0] as peer:
                    for _ in range(int.from_bytes(peer.recv(2, socket.MSG_WAITALL), "big")):
                        peer.sendall(zeros)

    with socket.create_server((SERVER, SOURCE_PORT)) as listener:
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()
