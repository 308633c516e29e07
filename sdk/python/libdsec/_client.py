"""The entry point: finds a node, and makes and finds sandboxes on it."""

from __future__ import annotations

import builtins
import json
import os
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import cast

from ._asyncio import AsyncioChannel
from ._channel import DEFAULT_RETRY_TIMEOUT_S, Channel, Settings, identified
from ._checkpoint import id_of, list_checkpoints, read_marks
from ._create import create
from ._endpoint import Endpoint
from ._errors import InvalidArgument, warn
from ._fncall import run_fncall
from ._fullvm import FullVM
from ._group import Group
from ._native import MAX_SECONDS, Build, Compose, Done, Found, Info, Request, Stopped
from ._pause import pause
from ._sandbox import Sandbox
from ._search import Changes, Filters, Summary, any_of, read_changes, search, summary_of
from ._trajectory import read_trajectory
from ._types import (
    Checkpoint,
    ComposeFile,
    DSecContainerRunArgs,
    DSecFnCallArgs,
    DSecFullVMRunArgs,
    DSecMicroVMRunArgs,
    FnCallResult,
    Mark,
    Paused,
    RunArgs,
    Step,
)


class DSecClient:
    """A connection to a node, shared by any number of calls and remade when it is lost.

    `endpoint` is `unix://PATH`, `tcp://HOST:PORT` or `tls://HOST:PORT`, or those of several
    gateways, in a list or with commas. The defaults are `DSEC_ENDPOINT` and `DSEC_TOKEN` from the
    environment, and then the local node's socket.

    After a lost connection, a call waits up to `retry_timeout` seconds in all for the node, and is
    repeated in such a way that nothing runs twice. 0 turns that off.
    """

    _new_channel: Callable[[Settings], Channel] = AsyncioChannel

    def __init__(
        self,
        endpoint: str | Sequence[str] | None = None,
        token: str | None = None,
        *,
        retry_timeout: float = DEFAULT_RETRY_TIMEOUT_S,
    ) -> None:
        if not (isinstance(retry_timeout, int | float) and 0 <= retry_timeout <= MAX_SECONDS):
            most = f"{MAX_SECONDS:.0f} seconds"
            raise InvalidArgument(f"retry_timeout must be from 0 to {most}, not {retry_timeout!r}")
        self._channel = self._new_channel(
            Settings(Endpoint.resolve_all(endpoint), token, retry_timeout)
        )

    # A copy gets a connection of its own, because it may be closed.
    def __getstate__(self) -> Settings:
        return self._channel.settings

    def __setstate__(self, settings: Settings) -> None:
        self._channel = self._new_channel(settings)

    def __repr__(self) -> str:
        return f"<DSecClient {self._channel.url}>"

    async def __aenter__(self) -> DSecClient:
        await self.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def open(self) -> None:
        """Connects now, so that a wrong endpoint or token shows before the first call."""
        await self._channel.open()

    async def close(self) -> None:
        """Ends the calls in flight, and refuses more until `open`.

        Sandboxes live on, and so do commands that have a `key`. Other commands are killed.
        """
        await self._channel.close()

    async def run_container(
        self, args: DSecContainerRunArgs, timeout: float | None = None, key: str | None = None
    ) -> Sandbox:
        """Makes a container, or finds the one that `key` made.

        Raises `Overloaded` if there is no room within `timeout` seconds.
        """
        if not isinstance(args, DSecContainerRunArgs):
            raise InvalidArgument(f"args must be DSecContainerRunArgs, not {type(args).__name__}")
        return await self.run_sandbox(args, timeout, key)

    async def run_microvm(
        self, args: DSecMicroVMRunArgs, timeout: float | None = None, key: str | None = None
    ) -> Sandbox:
        """Like `run_container`, for a sandbox with a kernel of its own.

        Raises `Unsupported`, with the reason, if the node cannot run one.
        """
        if not isinstance(args, DSecMicroVMRunArgs):
            raise InvalidArgument(f"args must be DSecMicroVMRunArgs, not {type(args).__name__}")
        return await self.run_sandbox(args, timeout, key)

    async def run_fullvm(
        self, args: DSecFullVMRunArgs, timeout: float | None = None, key: str | None = None
    ) -> FullVM:
        """Like `run_container`, for a disk with a whole operating system.

        Raises `BootFailed` if that has not booted within `timeout` seconds.
        """
        if not isinstance(args, DSecFullVMRunArgs):
            raise InvalidArgument(f"args must be DSecFullVMRunArgs, not {type(args).__name__}")
        return FullVM(self._channel, (await self.run_sandbox(args, timeout, key)).id)

    async def run_sandbox(
        self, args: RunArgs, timeout: float | None = None, key: str | None = None
    ) -> Sandbox:
        """Like `run_container`, on the backend that the class of `args` is for."""
        if not isinstance(args, RunArgs) or not hasattr(args, "_backend"):
            raise InvalidArgument(f"args must be a DSec...RunArgs, not {type(args).__name__}")
        request = identified(Request.create(args, timeout), key)
        handle = FullVM if isinstance(args, DSecFullVMRunArgs) else Sandbox
        return handle(self._channel, (await create(self._channel, request)).id)

    async def run_compose(
        self,
        path: ComposeFile | Sequence[ComposeFile],
        timeout: float | None = None,
        key: str | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        network_rules: Mapping[str, bool] | None = None,
        build_network_rules: Mapping[str, bool] | None = None,
        env: Mapping[str, str] | None = None,
        profiles: Sequence[str] = (),
        directory: str | PathLike[str] | None = None,
        volume_limit_mb: int | None = None,
        ttl_running_stop: float | None = None,
        ttl_paused_stop: float | None = None,
    ) -> Group:
        """Builds or pulls a Compose file's images, and returns once all its services are healthy.

        `path` may be a folder, a file's contents as a mapping, or a list in which later ones go
        over earlier ones. `timeout` counts from when the images are there. Raises `StartFailed`
        if a service ends or does not get healthy, and then leaves nothing.
        """
        compose = Compose(
            timeout,
            labels,
            network_rules,
            build_network_rules,
            env,
            profiles,
            directory,
            volume_limit_mb,
            ttl_running_stop,
            ttl_paused_stop,
        )
        several = isinstance(path, Sequence) and not isinstance(path, str)
        for file in cast(Sequence[ComposeFile], path if several else [path]):
            if isinstance(file, Mapping):
                compose.add_text("<mapping>", _as_json(file))
            else:
                compose.add_file(file)
        request, warnings = await self._channel.run_job(compose)
        for message in warnings:
            warn(message)
        info = await create(self._channel, identified(request, key), is_group=True)
        return Group(self._channel, info)

    async def run_fncall(self, args: DSecFnCallArgs, timeout: float | None = None) -> FnCallResult:
        """Runs a program in a container that nothing has used. `timeout` limits its run step."""
        return await run_fncall(self._channel, args, timeout)

    async def attach(self, id: str) -> Sandbox:
        """A handle on a sandbox that exists already."""
        return self._sandbox(await self._channel.ask(Request.inspect(id), Info))

    async def attach_group(self, id: str) -> Group:
        """A handle on the group that has this id, or that the sandbox with this id is in."""
        if (group := (await self._channel.ask(Request.inspect(id), Info)).group) is None:
            raise InvalidArgument(f"sandbox {id} is in no group")
        return Group(self._channel, await self._channel.ask(Request.inspect(group), Info))

    async def list(
        self, *, labels: Mapping[str, str] | None = None, ended: bool = False
    ) -> builtins.list[Sandbox]:
        """The sandboxes that have all of `labels`.

        With `ended`, also those that have ended and that their nodes still remember, oldest first.
        The `info`, `trajectory` and `changes` of such a handle work after its end.
        """
        if ended:
            found = await search(self._channel, Filters(labels=labels))
            return [self._sandbox(each)._even_if_ended() for each in reversed(found)]
        live = await self._channel.collect(Request.list(labels), Info)
        return [self._sandbox(info) for info in live]

    async def search(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        id_prefix: str | None = None,
        image: str | None = None,
        state: str | Sequence[str] | None = None,
        outcome: str | Sequence[str] | None = None,
        blame: str | None = None,
        parent: str | None = None,
        group: str | None = None,
        since: float | None = None,
        until: float | None = None,
        limit: int | None = None,
    ) -> builtins.list[Summary]:
        """The live and ended sandboxes that fit all that is given, newest first.

        Of several states or outcomes, any one fits. `since` and `until` are seconds since the Unix
        epoch, between which it was alive.
        """
        filters = Filters(
            labels=labels,
            id_prefix=id_prefix,
            image=image,
            state=any_of(state),
            outcome=any_of(outcome),
            blame=blame,
            parent=parent,
            group=group,
            since=since,
            until=until,
        )
        return [summary_of(found) for found in await search(self._channel, filters, limit)]

    async def changes(self, id: str) -> Changes:
        """The files of a sandbox that differ from its image or, if it has ended, that did then."""
        return await read_changes(self._channel, id)

    async def trajectory(self, id: str) -> builtins.list[Step]:
        """The commands of a sandbox and their results in order, also after it has ended."""
        return await read_trajectory(self._channel, id)

    async def marks(self, id: str) -> builtins.list[Mark]:
        """Where a sandbox came from, and its checkpoints, rollbacks and moves, in order."""
        return await read_marks(self._channel, id)

    async def restore(self, checkpoint: Checkpoint | str, timeout: float | None = None) -> Sandbox:
        """A new sandbox from a checkpoint or its id. That of a durable one may be on any node."""
        request = identified(Request.restore(id_of(checkpoint), timeout), None)
        return self._sandbox(await create(self._channel, request))

    async def restore_group(
        self, checkpoint: Checkpoint | str, timeout: float | None = None
    ) -> Group:
        """Like `restore`, for the checkpoint of a group."""
        request = identified(Request.restore(id_of(checkpoint), timeout), None)
        return Group(self._channel, await create(self._channel, request, is_group=True))

    async def checkpoints(self) -> builtins.list[Checkpoint]:
        """The project's durable checkpoints, oldest first."""
        return await list_checkpoints(self._channel, None)

    async def remove_checkpoint(self, checkpoint: Checkpoint | str) -> None:
        """Does nothing if it has gone. Sandboxes that were made from it live on."""
        await self._channel.ask(Request.remove_checkpoint(id_of(checkpoint)), Done)

    async def pause(self, *, labels: Mapping[str, str]) -> Paused:
        """Pauses the sandboxes that have all of `labels`, which may not be empty."""
        return await pause(self._channel, Request.pause_matching(labels))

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
        secrets: Mapping[str, str | bytes] | None = None,
        target: str | None = None,
        no_cache: bool = False,
        network_rules: Mapping[str, bool] | None = None,
    ) -> str:
        """Builds the image `name` from the Dockerfile in the folder `context`, and gives that name.

        Each `RUN` reaches what `network_rules` allows. `secrets` are for `--mount=type=secret`.
        Raises `BuildFailed` if the Dockerfile is wrong or one of its commands fails.
        """
        values: dict[str, bytes | bytearray] = {
            id: os.fsencode(value) for id, value in (secrets or {}).items()
        }
        build = Build(
            context, name, dockerfile, build_args, values, target, bool(no_cache), network_rules
        )
        return await self._channel.run_job(build)

    def _sandbox(self, info: Info | Found) -> Sandbox:
        return (FullVM if info.is_fullvm else Sandbox)(self._channel, info.id)


def _as_json(document: Mapping[str, object]) -> str:
    try:
        return json.dumps(dict(document), indent=1, ensure_ascii=False, default=os.fspath)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"a Compose mapping holds only plain values: {error}") from None
