"""A command that is run to its end."""

from itertools import chain

from ._capture import Capture
from ._channel import Channel, identified
from ._connection import Connection, chunks, expected
from ._input import as_bytes
from ._native import Chunk, Exit, Request
from ._types import Result


async def run_command(
    channel: Channel,
    request: Request,
    stdin: bytes | str | None,
    key: str | None,
    max_output_bytes: int,
) -> Result:
    request = identified(request, key)
    data = None if stdin is None else as_bytes("stdin", stdin)
    if data is not None and key is not None:
        request.digest_stdin(data)

    async def run(connection: Connection) -> Result:
        capture = Capture(max_output_bytes)

        def keep(message: object) -> None:
            capture.add(expected(message, Chunk))

        with connection.open(request, keep, flush=data is None) as call:
            if data is not None:
                await call.send_all(chain(chunks(data), [None]))
            return capture.result(await call.expect(Exit))

    return await channel.repeat(run)
