"""The commands that a sandbox was given, and what came of them."""

from ._capture import Capture
from ._channel import Channel
from ._connection import Connection, expected
from ._native import Chunk, Done, Request, Stepped
from ._types import Refusal, Step


async def read_trajectory(channel: Channel, sandbox: str) -> list[Step]:
    request = Request.read_trajectory(sandbox)

    async def read(connection: Connection) -> list[Step]:
        steps = []
        with connection.open(request) as call:
            message = await call.receive()
            while not isinstance(message, Done):
                step = expected(message, Stepped)
                capture = Capture(step.max_output_bytes)
                while isinstance(message := await call.receive(), Chunk):
                    capture.add(message)
                result = capture.result(step.exit) if step.exit else None
                refusals = tuple(Refusal(**fields) for fields in step.refusals)
                steps.append(Step(**step.fields, result=result, refusals=refusals))
        return steps

    return await channel.repeat(read)
