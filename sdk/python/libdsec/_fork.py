"""Copies of a sandbox. The node clones a microVM, and those of a container are made from a
snapshot that has a name only while they start."""

import secrets
import time
from contextlib import ExitStack, suppress

from ._channel import Channel, identified
from ._connection import Connection
from ._create import await_confirmation, await_confirmation_or_stop
from ._errors import DSecError, ImageNotFound, InvalidArgument
from ._native import MAX_FORKS, TEMPORARY_PREFIX, Done, Image, Info, Request, Stopped
from ._types import DSecContainerRunArgs

# The variables, directory and user are in the snapshot.
_INHERITED = (
    "memory_limit_mb",
    "cpu_cores_limit",
    "pids_limit",
    "disk_limit_mb",
    "ttl_running_stop",
    "ttl_paused_stop",
    "latency_sensitive",
    "labels",
    "network_rules",
    "protected_paths",
)


async def fork(channel: Channel, sandbox: str, count: int, timeout: float | None) -> list[str]:
    """Gives the ids of the copies."""
    if not isinstance(count, int) or not 1 <= count <= MAX_FORKS:
        raise InvalidArgument(f"count must be an int from 1 to {MAX_FORKS}, not {count!r}")
    original = (await channel.ask(Request.inspect(sandbox), Info)).fields
    if original["backend"] == "microvm":
        return await _clone(channel, identified(Request.fork(sandbox, count, timeout), None), count)
    name = f"{TEMPORARY_PREFIX}{int(time.time())}-{secrets.token_hex(8)}"
    args = DSecContainerRunArgs(name, **{field: original[field] for field in _INHERITED})
    requests = [identified(Request.create(args, timeout), None) for _ in range(count)]
    copies: dict[int, str] = {}

    async def start_copies(connection: Connection) -> None:
        # The node removes what is not confirmed, so even a client that dies here leaves no copies.
        with ExitStack() as stack:
            calls = [stack.enter_context(connection.open(request)) for request in requests]
            for index, call in enumerate(calls):
                copies[index] = (await call.expect(Info)).fields["id"]
            for call in calls:
                call.confirm()
        for copy in copies.values():
            await await_confirmation(connection, copy)

    try:
        await channel.ask(Request.pack_diff(sandbox, name, None), Image)
        await channel.repeat(start_copies)
        with suppress(ImageNotFound):
            await channel.ask(Request.remove_image(name), Done)
    except DSecError:
        # Not repeated: the node may have been waited for already.
        if connection := channel.current():
            for copy in copies.values():
                with suppress(DSecError):
                    await connection.ask(Request.stop(copy), Stopped)
            with suppress(DSecError):
                await connection.ask(Request.remove_image(name), Done)
        raise
    except BaseException:
        for copy in copies.values():
            channel.tell(Request.stop(copy))
        channel.tell(Request.remove_image(name))
        raise
    return list(copies.values())


async def _clone(channel: Channel, request: Request, count: int) -> list[str]:
    async def attempt(connection: Connection) -> list[str]:
        with connection.open(request) as call:
            clones: list[str] = [(await call.expect(Info)).fields["id"] for _ in range(count)]
            call.confirm()
        await await_confirmation_or_stop(channel, connection, clones)
        return clones

    return await channel.repeat(attempt)
