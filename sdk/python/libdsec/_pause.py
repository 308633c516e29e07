"""A pause, of one sandbox or of many."""

from ._channel import Channel
from ._native import Pausing, Request
from ._types import Paused


async def pause(channel: Channel, request: Request) -> Paused:
    answer = await channel.ask(request, Pausing)
    return Paused(
        count=answer.count,
        reclaimed_bytes=answer.reclaimed_bytes,
        resident_bytes=answer.resident_bytes,
        has_swap=answer.has_swap,
    )
