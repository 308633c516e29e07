"""The entry point: finds a node, and makes and finds sandboxes on it."""

from __future__ import annotations

import builtins
import os
from collections.abc import Callable, Mapping
from os import PathLike

from ._asyncio import AsyncioChannel
from ._channel import Channel
from ._endpoint import Endpoint
from ._errors import InvalidArgument, warn
from ._fncall import run_fncall
from ._native import Build, Info, Request, Stopped
from ._sandbox import Sandbox
from ._types import DSecContainerRunArgs, DSecFnCallArgs, FnCallResult


class DSecClient:
    """A connection to a node, shared by any number of calls and remade when it is lost.

    `endpoint` is `unix://PATH` or `tcp://HOST:PORT`. The defaults are `DSEC_ENDPOINT` and
    `DSEC_TOKEN` from the environment, and then the local node's socket.
    """

    _new_channel: Callable[[Endpoint, str | None], Channel] = AsyncioChannel

    def __init__(self, endpoint: str | None = None, token: str | None = None) -> None:
        if token is None:
            token = os.environ.get("DSEC_TOKEN") or None
        self._channel = self._new_channel(Endpoint.resolve(endpoint), token)

    def __repr__(self) -> str:
        return f"<DSecClient {self._channel.endpoint.url}>"

    async def __aenter__(self) -> DSecClient:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def open(self) -> None:
        """Connects now, so that a wrong endpoint or token shows before the first call."""
        await self._channel.open()

    async def close(self) -> None:
        """Cancels the calls in flight, and refuses more until `open`. Sandboxes live on."""
        await self._channel.close()

    async def run_container(
        self, args: DSecContainerRunArgs, timeout: float | None = None
    ) -> Sandbox:
        """Makes a container. Raises `Overloaded` if there is no room within `timeout` seconds."""
        if not isinstance(args, DSecContainerRunArgs):
            raise InvalidArgument(f"args must be DSecContainerRunArgs, not {type(args).__name__}")
        with await self._channel.call(Request.create(args, timeout)) as call:
            info = await call.expect(Info)
            # Before confirming: if a filter makes the warning an error, no sandbox is left behind.
            for message in info.fields["warnings"]:
                warn(message)
            call.confirm()
        return self._sandbox(info)

    async def run_fncall(self, args: DSecFnCallArgs, timeout: float | None = None) -> FnCallResult:
        """Runs a program in a container that nothing has used. `timeout` limits its run step."""
        return await run_fncall(self._channel, args, timeout)

    async def attach(self, id: str) -> Sandbox:
        """A handle on a sandbox that exists already."""
        return self._sandbox(await self._channel.ask(Request.inspect(id), Info))

    async def list(self, *, labels: Mapping[str, str] | None = None) -> builtins.list[Sandbox]:
        """The sandboxes that have all of `labels`."""
        sandboxes = []
        with await self._channel.call(Request.list(labels)) as call:
            while info := await call.next_item(Info):
                sandboxes.append(self._sandbox(info))
        return sandboxes

    async def stop(self, *, labels: Mapping[str, str]) -> int:
        """Stops the sandboxes that have all of `labels`, which may not be empty. Gives how many."""
        return (await self._channel.ask(Request.stop_matching(labels), Stopped)).count

    async def build_image(
        self,
        context: str | PathLike[str],
        name: str,
        *,
        dockerfile: str | PathLike[str] | None = None,
        build_args: Mapping[str, str] | None = None,
        target: str | None = None,
        no_cache: bool = False,
    ) -> str:
        """Builds the image `name` from the Dockerfile in the folder `context`, and gives that name.

        Raises `BuildFailed` if the Dockerfile is wrong or one of its commands fails.
        """
        build = Build(context, name, dockerfile, build_args, target, bool(no_cache))
        return await self._channel.build(build)

    def _sandbox(self, info: Info) -> Sandbox:
        return Sandbox(self._channel, info.fields["id"])
