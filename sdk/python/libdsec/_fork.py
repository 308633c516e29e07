"""Copies of a sandbox. The node clones a microVM, and those of any other are made from a
snapshot that has a name only while they start."""

import secrets
import time
from contextlib import ExitStack, suppress

from ._channel import Channel, identified
from ._connection import Connection
from ._create import await_confirmation, await_confirmation_or_stop, created
from ._errors import DSecError, ImageNotFound, InvalidArgument
from ._native import MAX_FORKS, TEMPORARY_PREFIX, Done, Image, Info, Request, Stopped
from ._types import DSecContainerRunArgs, DSecFullVMRunArgs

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
)


async def fork(channel: Channel, sandbox: str, count: int, timeout: float | None) -> list[str]:
    """Gives the ids of the copies."""
    if not isinstance(count, int) or not 1 <= count <= MAX_FORKS:
        raise InvalidArgument(f"count must be an int from 1 to {MAX_FORKS}, not {count!r}")
    original = await channel.ask(Request.inspect(sandbox), Info)
    if original.fields["backend"] == "microvm":
        return await _clone(channel, identified(Request.fork(sandbox, count, timeout), None), count)
    name = f"{TEMPORARY_PREFIX}{int(time.time())}-{secrets.token_hex(8)}"
    requests = [identified(_create_like(original, name, timeout), None) for _ in range(count)]
    copies: dict[int, str] = {}

    async def start_copies(connection: Connection) -> None:
        # The node removes what is not confirmed, so even a client that dies here leaves no copies.
        with ExitStack() as stack:
            calls = [stack.enter_context(connection.open(request)) for request in requests]
            for index, call in enumerate(calls):
                copies[index] = (await created(call)).fields["id"]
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


def _create_like(original: Info, image: str, timeout: float | None) -> Request:
    inherited = {field: original.fields[field] for field in _INHERITED}
    if not original.boot:
        protected = original.fields["protected_paths"]
        args = DSecContainerRunArgs(image, protected_paths=protected, **inherited)
        return Request.create(args, timeout)
    agent, uefi, port, text = original.boot
    if not agent:
        del inherited["pids_limit"]
    boot = DSecFullVMRunArgs(
        image, agent=agent, uefi=uefi, ready_port=port, ready_text=text, **inherited
    )
    return Request.create_fullvm(boot, timeout)


async def _clone(channel: Channel, request: Request, count: int) -> list[str]:
    async def attempt(connection: Connection) -> list[str]:
        with connection.open(request) as call:
            clones: list[str] = [(await call.expect(Info)).fields["id"] for _ in range(count)]
            call.confirm()
        await await_confirmation_or_stop(channel, connection, clones)
        return clones

    return await channel.repeat(attempt)
