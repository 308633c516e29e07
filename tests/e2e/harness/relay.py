"""A proxy before a node, which loses connections at chosen moments."""

import asyncio
from contextlib import asynccontextmanager, suppress

UP, DOWN = "to the node", "to the client"


class Relay:
    def __init__(self, node, path):
        self.endpoint = f"unix://{path}"
        self.dials = 0
        self.cuts = 0
        self.refusing = False
        #: Given each frame's direction and bytes. If true, the connection is cut in its place.
        self.cuts_at = lambda direction, frame: False
        self._node = node
        self._writers = set()
        self._tasks = set()

    def cut_at_frame(self, chosen_direction, number):
        """Once, at the frame that has `number` others before it from now on."""
        remaining = iter(range(number, -1, -1))
        self.cuts_at = lambda direction, _: (
            direction == chosen_direction and next(remaining, 1) == 0
        )

    def cut(self):
        self.cuts += 1
        while self._writers:
            self._writers.pop().close()

    async def _serve(self, client_reader, client_writer):
        self.dials += 1
        if self.refusing:
            client_writer.close()
            return
        self._tasks.add(asyncio.current_task())
        self._writers.add(client_writer)
        node_reader, node_writer = await asyncio.open_unix_connection(self._node.door)
        self._writers.add(node_writer)
        await asyncio.gather(
            self._carry(UP, client_reader, node_writer),
            self._carry(DOWN, node_reader, client_writer),
        )

    async def _carry(self, direction, reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                length = await reader.readexactly(4)
                frame = await reader.readexactly(int.from_bytes(length, "little"))
                if writer.is_closing():
                    break
                if self.cuts_at(direction, frame):
                    self.cut()
                    break
                writer.write(length + frame)
        writer.close()


@asynccontextmanager
async def relay_to(node, path):
    relay = Relay(node, path)
    async with await asyncio.start_unix_server(relay._serve, path):
        try:
            yield relay
        finally:
            relay.cut()
            await asyncio.gather(*relay._tasks)
