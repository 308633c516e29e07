"""A create, which the node undoes unless the client confirms that it has the sandbox's id."""

from ._channel import Channel
from ._connection import Call, Connection, expected
from ._errors import BootFailed, DSecError, warn
from ._native import Chunk, Info, Request


async def create(channel: Channel, request: Request) -> str:
    async def attempt(connection: Connection) -> str:
        with connection.open(request) as call:
            fields = (await created(call)).fields
            # Before confirming: if a filter makes a warning an error, no sandbox is left behind.
            for message in fields["warnings"]:
                warn(message)
            call.confirm()
        id: str = fields["id"]
        if not request.outlives_client:
            await await_confirmation_or_stop(channel, connection, [id])
        return id

    return await channel.repeat(attempt)


async def created(call: Call) -> Info:
    """A full VM that did not boot sends its last screen ahead of the error."""
    screen = bytearray()
    try:
        while isinstance(answer := await call.receive(), Chunk):
            screen += answer.data
    except BootFailed as failure:
        failure.screenshot = bytes(screen) or None
        raise
    return expected(answer, Info)


async def await_confirmation_or_stop(
    channel: Channel, connection: Connection, sandboxes: list[str]
) -> None:
    """If the caller is cancelled meanwhile, nobody else would know of them."""
    try:
        await await_confirmation(connection, sandboxes[0])
    except DSecError:
        raise
    except BaseException:
        for sandbox in sandboxes:
            channel.tell(Request.stop(sandbox))
        raise


async def await_confirmation(connection: Connection, sandbox: str) -> None:
    """A confirmation has no answer, and if it were lost unnoticed the handle would be a dead one.

    An answer to a later request shows that it arrived.
    """
    await connection.ask(Request.inspect(sandbox), Info)
