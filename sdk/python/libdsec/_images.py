"""Calls on images, which sandboxes and the client share."""

from collections.abc import Mapping, Sequence

from ._channel import Channel
from ._connection import Connection, expected
from ._errors import ImageNotFound, Unsupported
from ._native import Collected, Done, Image, Request
from ._types import ImageInfo, Pruned


async def pack(
    channel: Channel,
    sandbox: str,
    name: str,
    paths: Sequence[str] | None,
    ttl: float | None,
    labels: Mapping[str, str] | None,
) -> str:
    request = Request.pack_diff(sandbox, name, paths, ttl, labels)
    image = ImageInfo(**(await channel.ask(request, Image)).fields)
    if (ttl is not None and image.ttl is None) or not image.labels.keys() >= set(labels or ()):
        await remove(channel, image)
        raise Unsupported("the node or its gateway is too old to give an image a ttl or labels")
    return image.name


async def remove(channel: Channel, image: ImageInfo | str) -> None:
    request, tries = Request.remove_image(name_of(image)), 0

    async def once(connection: Connection) -> None:
        nonlocal tries
        tries += 1
        try:
            await connection.ask(request, Done)
        except ImageNotFound:
            # A try whose connection was lost may have done it.
            if tries == 1:
                raise

    await channel.repeat(once)


async def prune(channel: Channel, request: Request) -> Pruned:
    async def read(connection: Connection) -> Pruned:
        images = []
        with connection.open(request) as call:
            while isinstance(message := await call.receive(), Image):
                images.append(ImageInfo(**message.fields))
        return Pruned(images=images, freed_bytes=expected(message, Collected).stored_bytes)

    return await channel.repeat(read)


def name_of(image: ImageInfo | str) -> str:
    return image.name if isinstance(image, ImageInfo) else image
