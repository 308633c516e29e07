"""Creates and forks. The node undoes either unless the client confirms that it has the ids."""

from ._channel import Channel, identified
from ._connection import Call, Connection, expected
from ._errors import BootFailed, DSecError, InvalidArgument, Unsupported, warn
from ._native import MAX_FORKS, Chunk, Info, Request


async def create(channel: Channel, request: Request, *, is_group: bool = False) -> Info:
    async def attempt(connection: Connection) -> Info:
        with connection.open(request) as call:
            info = await _created(call)
            # Before confirming, so that nothing is left. A filter can make a warning an error.
            if is_group != bool(info.services):
                raise _wrong_kind(request, is_group)
            for message in info.warnings:
                warn(message)
            call.confirm()
        if not request.outlives_client:
            await _await_confirmation(channel, connection, [info.id])
        return info

    return await channel.repeat(attempt)


async def fork(
    channel: Channel, sandbox: str, count: int, processes: bool, timeout: float | None
) -> list[Info]:
    if not isinstance(count, int) or not 1 <= count <= MAX_FORKS:
        raise InvalidArgument(f"count must be an int from 1 to {MAX_FORKS}, not {count!r}")
    request = identified(Request.fork(sandbox, count, processes, timeout), None)

    async def attempt(connection: Connection) -> list[Info]:
        with connection.open(request) as call:
            copies = [await _created(call) for _ in range(count)]
            call.confirm()
        await _await_confirmation(channel, connection, [copy.id for copy in copies])
        return copies

    return await channel.repeat(attempt)


def _wrong_kind(request: Request, is_group: bool) -> DSecError:
    if not request.is_restore:
        return Unsupported("the node is too old to run groups")
    kind, method = ("sandbox", "restore") if is_group else ("group", "restore_group")
    return InvalidArgument(f"the checkpoint is of a {kind}: use `{method}`")


async def _created(call: Call) -> Info:
    """A full VM that did not boot sends its last screen ahead of the error."""
    screen = bytearray()
    try:
        while isinstance(answer := await call.receive(), Chunk):
            screen += answer.data
    except BootFailed as failure:
        failure.screenshot = bytes(screen) or None
        raise
    return expected(answer, Info)


async def _await_confirmation(
    channel: Channel, connection: Connection, sandboxes: list[str]
) -> None:
    """A confirmation has no answer, and if it were lost unnoticed the handles would be dead ones.

    An answer to a later request shows that it arrived.
    """
    try:
        await connection.ask(Request.inspect(sandboxes[0]), Info)
    except DSecError:
        raise
    except BaseException:
        # The caller was cancelled, and nobody else knows of them.
        for sandbox in sandboxes:
            channel.send_and_forget(Request.stop(sandbox))
        raise
