"""Calls on checkpoints, which sandboxes, groups and the client share."""

from ._channel import Channel, identified
from ._errors import InvalidArgument
from ._native import Marked, Request, Saved
from ._types import Checkpoint, Mark


async def take(channel: Channel, sandbox: str, durable: bool, ttl: float | None) -> Checkpoint:
    if ttl is not None and not durable:
        raise InvalidArgument("ttl is for a durable checkpoint: any other ends with its sandbox")
    request = identified(Request.take_checkpoint(sandbox, durable, ttl), None)
    return Checkpoint(**(await channel.ask(request, Saved)).fields)


async def list_checkpoints(channel: Channel, sandbox: str | None) -> list[Checkpoint]:
    found = await channel.collect(Request.list_checkpoints(sandbox), Saved)
    return sorted((Checkpoint(**each.fields) for each in found), key=lambda it: it.created_at)


async def read_marks(channel: Channel, sandbox: str) -> list[Mark]:
    return [Mark(**it.fields) for it in await channel.collect(Request.read_marks(sandbox), Marked)]


def id_of(checkpoint: Checkpoint | str) -> str:
    if not isinstance(checkpoint, Checkpoint | str):
        kind = type(checkpoint).__name__
        raise InvalidArgument(f"checkpoint must be a Checkpoint or its id, not {kind}")
    return checkpoint if isinstance(checkpoint, str) else checkpoint.id
