"""Commands and files in one sandbox."""

from __future__ import annotations

import errno
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from io import BytesIO
from os import PathLike
from typing import IO

from . import _images
from ._capture import Capture
from ._channel import Channel, identified
from ._checkpoint import id_of, list_checkpoints, read_marks, take
from ._command import run_command
from ._connection import Connection
from ._create import fork
from ._errors import FileError, InvalidArgument, warn
from ._forward import Forward
from ._http import DEFAULT_HTTP_BYTES, DEFAULT_HTTP_TIMEOUT_S, Exchange, HttpResponse, perform
from ._input import as_bytes
from ._native import (
    CHUNK_BYTES,
    DEFAULT_OUTPUT_BYTES,
    MAX_LOG_BYTES,
    MAX_READ_FILE_BYTES,
    Chunk,
    Done,
    Exit,
    Forwarder,
    Info,
    MainState,
    Request,
    Started,
    Stopped,
    fingerprint,
    pack,
    unpack,
)
from ._pause import pause
from ._process import Process
from ._search import Changes, Summary, read_changes, read_summary
from ._session import OpeningSession
from ._spool import spool_file
from ._trajectory import read_trajectory
from ._types import Checkpoint, Mark, Paused, Result, SandboxInfo, Step

DEFAULT_DOWNLOAD_BYTES = 4 << 30
DEFAULT_TERMINAL_SIZE = (24, 80)


class Sandbox:
    """A handle on a sandbox, from a `DSecClient`. Leaving a `with` block stops the sandbox.

    It can be pickled, and then works in another process without a client.
    """

    _may_have_ended = False

    def __init__(self, channel: Channel, id: str) -> None:
        self._channel = channel
        self._id = id

    def __repr__(self) -> str:
        return f"<Sandbox {self._id}>"

    async def __aenter__(self) -> Sandbox:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    @property
    def id(self) -> str:
        """What `DSecClient.attach` and the command line know it by."""
        return self._id

    async def info(self) -> SandboxInfo:
        """Its state and limits, from the node."""
        if self._may_have_ended:
            return (await self.summary()).info
        info = await self._channel.ask(Request.inspect(self._id), Info)
        return SandboxInfo._from_wire(info.fields())

    async def summary(self) -> Summary:
        """Its state, and how its commands went, also after it has ended."""
        return await read_summary(self._channel, self._id)

    async def changes(self) -> Changes:
        """The files that differ from its image or, if it has ended, that did then."""
        return await read_changes(self._channel, self._id)

    def _even_if_ended(self) -> Sandbox:
        self._may_have_ended = True
        return self

    async def stop(self) -> None:
        """Ends its processes and frees all that it holds. Does nothing if it has gone."""
        await self._channel.ask(Request.stop(self._id), Stopped)

    async def pause(self) -> Paused:
        """Freezes it and reclaims its memory. The next command or file call resumes it."""
        return await pause(self._channel, Request.pause(self._id))

    async def resume(self) -> None:
        """Lets its processes run again. Does nothing if it is not paused."""
        await self._channel.ask(Request.resume(self._id), Done)

    async def set_network_rules(self, rules: Mapping[str, bool]) -> None:
        """Replaces all its rules, and cuts the connections that the new ones do not allow."""
        info = await self._channel.ask(Request.set_network_rules(self._id, rules), Info)
        for message in info.warnings:
            warn(message)

    async def logs(self) -> bytes:
        """What its main process has written to both streams: the first MiB and the last."""
        logs = BytesIO()
        await self._fetch(Request.read_logs(self._id), "the log", logs, MAX_LOG_BYTES)
        return logs.getvalue()

    async def wait(self, timeout: float | None = None) -> int | None:
        """Its main process's exit code, or None if that still runs after `timeout` seconds."""
        request = Request.await_main(self._id, False, timeout)
        return (await self._channel.ask(request, MainState)).exit_code

    async def wait_until_healthy(self, timeout: float | None = None) -> bool:
        """False if the main process ends, its check runs out of retries, or the time is up."""
        request = Request.await_main(self._id, True, timeout)
        return (await self._channel.ask(request, MainState)).is_healthy

    async def stop_processes(self) -> None:
        """As `docker stop`: asks the main process to end, and kills all. The files stay."""
        await self._channel.ask(Request.stop_processes(self._id), MainState)

    async def trajectory(self) -> list[Step]:
        """Its commands and their results in order, also after it has ended."""
        return await read_trajectory(self._channel, self._id)

    async def run(
        self,
        argv: Sequence[str],
        *,
        timeout: float | None = None,
        stdin: bytes | str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        key: str | None = None,
        max_output_bytes: int = DEFAULT_OUTPUT_BYTES,
        merge_output: bool = False,
    ) -> Result:
        """Runs a program, with no shell, until its main process exits.

        With a `key` it runs only once in this sandbox: a later call joins it, or gets its result.
        With `merge_output`, both streams are in `stdout`, in the order written.
        """
        return await self._run(
            argv, False, timeout, stdin, cwd, env, user, key, max_output_bytes, merge_output
        )

    async def run_shell(
        self,
        script: str,
        *,
        timeout: float | None = None,
        stdin: bytes | str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        key: str | None = None,
        max_output_bytes: int = DEFAULT_OUTPUT_BYTES,
        merge_output: bool = False,
    ) -> Result:
        """Runs a script in a fresh shell, until the shell exits. The options are as for `run`."""
        return await self._run(
            script, True, timeout, stdin, cwd, env, user, key, max_output_bytes, merge_output
        )

    async def start(
        self,
        command: str | Sequence[str],
        *,
        timeout: float | None = None,
        stdin: bool = False,
        pty: bool | tuple[int, int] = False,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        max_output_bytes: int = DEFAULT_OUTPUT_BYTES,
        merge_output: bool = False,
    ) -> Process:
        """Starts a script (a str) or a program (a list). With `stdin`, it can be written to.

        With `pty`, which may be `(rows, columns)`, its input and all its output are a terminal.
        """
        if not isinstance(stdin, bool):
            raise InvalidArgument("stdin must be a bool here: send input with Process.write")
        shell, cap = isinstance(command, str), max_output_bytes
        stdin = stdin or pty is not False
        request = Request.exec(self._id, command, timeout, cwd, env, user, cap, shell, stdin)
        request.streamed()
        request.merge_output(merge_output)
        if pty is not False:
            request.on_terminal(DEFAULT_TERMINAL_SIZE if pty is True else pty)
        with ExitStack() as unless_started:
            call = unless_started.enter_context(await self._channel.call(request))
            started = await call.expect(Started)
            unless_started.pop_all()
        return Process(self._channel, self._id, started.job, call, Capture(cap), stdin)

    def session(
        self,
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        key: str | None = None,
    ) -> OpeningSession:
        """Opens a persistent shell, or finds the one that `key` opened.

        Use it with `await` or with `async with`.
        """
        request = identified(Request.open_session(self._id, cwd, env, user), key)
        return OpeningSession(self._channel, self._id, request)

    async def http(
        self,
        port: int,
        method: str,
        path: str,
        *,
        headers: Mapping[str, str] | None = None,
        body: bytes | str | None = None,
        json: object = None,
        timeout: float | None = DEFAULT_HTTP_TIMEOUT_S,
        max_bytes: int = DEFAULT_HTTP_BYTES,
    ) -> HttpResponse:
        """Sends one request to a port on its loopback.

        Raises `ServiceError` unless a whole response, with a body of at most `max_bytes`, comes
        within `timeout` seconds, counted as a command's are.
        """
        connect = Request.connect(self._id, port, timeout)
        exchange = Exchange(port, method, path, headers, body, json, max_bytes)
        return await perform(self._channel, self._id, connect, exchange, timeout)

    async def forward(self, port: int, local_port: int = 0) -> Forward:
        """Leads a port of this machine to one of its own, for programs such as `adb` and `ssh`."""
        url, token = self._channel.url, self._channel.token
        start = partial(Forwarder, url, token, self._id, port, local_port)
        return Forward(await self._channel.offload(start))

    async def read_file(
        self, path: str, *, user: str | None = None, max_bytes: int = MAX_READ_FILE_BYTES
    ) -> bytes:
        """The contents of a regular file of at most `max_bytes`, and never over 1 GiB."""
        _check_max_bytes(max_bytes)
        contents = BytesIO()
        request = Request.read_file(self._id, path, user)
        await self._fetch(request, path, contents, min(max_bytes, MAX_READ_FILE_BYTES))
        return contents.getvalue()

    async def write_file(
        self,
        path: str,
        data: bytes | str,
        *,
        mode: int | None = None,
        user: str | None = None,
        key: str | None = None,
    ) -> None:
        """Writes a file, making its parent folders. With a `key` it does that only once."""
        request, contents = Request.write_file(self._id, path, user, mode), as_bytes("data", data)
        if key is None:
            await self._send(request, BytesIO(contents), Done)
        else:
            await run_command(self._channel, request.as_command(), contents, key, 0)

    async def upload(
        self,
        local: str | PathLike[str],
        path: str,
        *,
        user: str | None = None,
        key: str | None = None,
    ) -> None:
        """Makes `path` a copy of a local file or folder. A folder is merged into one there.

        With a `key` it does that only once.
        """
        request = Request.upload(self._id, path, user)
        with spool_file() as spool:
            await self._channel.offload(lambda: pack(local, spool.name))
            if key is None:
                await self._send(request, spool, Done)
            else:
                command = identified(request.as_command(), key)
                contents = await self._channel.offload(lambda: fingerprint(local))
                command.digest_stdin(contents.encode())
                await self._send(command, spool, Exit)

    async def download(
        self,
        path: str,
        local: str | PathLike[str],
        *,
        user: str | None = None,
        max_bytes: int = DEFAULT_DOWNLOAD_BYTES,
    ) -> None:
        """Makes `local` a copy of a file or folder, unless its archive is over `max_bytes`."""
        _check_max_bytes(max_bytes)
        request = Request.download(self._id, path, user)
        with spool_file() as spool:
            await self._fetch(request, path, spool, max_bytes)
            spool.flush()
            await self._channel.offload(lambda: unpack(spool.name, local))

    async def pack_diff(
        self,
        name: str,
        paths: Sequence[str] | None = None,
        *,
        ttl: float | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> str:
        """Saves its files as the image `name`, and gives that name. The sandbox carries on.

        With `paths` the image holds only those, for use as a workspace. With `ttl` the name is
        removed once nothing has used it for so many seconds. `labels` go over its image's own.
        """
        return await _images.pack(self._channel, self._id, name, paths, ttl, labels)

    async def checkpoint(self, durable: bool = False, *, ttl: float | None = None) -> Checkpoint:
        """Saves its files, processes and sessions as of one instant. It runs on.

        The checkpoint ends with the sandbox. A durable one is in the store for `ttl` seconds, or
        for a week. Raises `CheckpointFailed`, which names the process, if one cannot be saved.
        """
        return await take(self._channel, self._id, durable, ttl)

    async def rollback(self, checkpoint: Checkpoint | str) -> None:
        """Brings it back to a checkpoint of its own, or to the one that it was restored from.

        Calls that are under way in it fail. Its id, its network rules and its trajectory stay.
        """
        request = identified(Request.rollback(self._id, id_of(checkpoint)), None)
        await self._channel.ask(request, Info)

    async def checkpoints(self) -> list[Checkpoint]:
        """Those that it has taken and that are left, oldest first."""
        return await list_checkpoints(self._channel, self._id)

    async def marks(self) -> list[Mark]:
        """Where it came from, and its checkpoints, rollbacks and moves, in order."""
        return await read_marks(self._channel, self._id)

    async def fork(
        self, count: int, *, processes: bool = False, timeout: float | None = None
    ) -> list[Sandbox]:
        """Starts `count` sandboxes with its files, limits, rules and labels.

        With `processes`, and always for a microVM, they have its processes and sessions too.
        Otherwise only a main process that still runs is started anew in each.
        If any cannot be made, or has no room within `timeout` seconds, none is left.
        """
        copies = await fork(self._channel, self._id, count, processes, timeout)
        return [Sandbox(self._channel, copy.id) for copy in copies]

    async def _run(
        self,
        command: str | Sequence[str],
        shell: bool,
        timeout: float | None,
        stdin: bytes | str | None,
        cwd: str | None,
        env: Mapping[str, str] | None,
        user: str | None,
        key: str | None,
        max_output_bytes: int,
        merge_output: bool,
    ) -> Result:
        piped, cap = stdin is not None, max_output_bytes
        request = Request.exec(self._id, command, timeout, cwd, env, user, cap, shell, piped)
        request.merge_output(merge_output)
        return await run_command(self._channel, request, stdin, key, cap)

    async def _send(self, request: Request, source: IO[bytes], answer: type) -> None:
        async def send(connection: Connection) -> None:
            source.seek(0)
            with connection.open(request) as call:
                while call.last is None and (data := source.read(CHUNK_BYTES)):
                    await call.send(data)
                await call.end_input()
                await call.expect(answer)

        await self._channel.repeat(send)

    async def _fetch(self, request: Request, path: str, into: IO[bytes], limit_bytes: int) -> None:
        async def fetch(connection: Connection) -> None:
            into.seek(0)
            into.truncate()
            total_bytes = 0
            with connection.open(request) as call:
                while chunk := await call.next_item(Chunk):
                    total_bytes += len(chunk.data)
                    if total_bytes > limit_bytes:
                        reason = f"{path}: over the limit of {limit_bytes} bytes"
                        raise FileError(errno.EFBIG, reason)
                    into.write(chunk.data)

        await self._channel.repeat(fetch)


def _check_max_bytes(max_bytes: object) -> None:
    if not isinstance(max_bytes, int):
        raise InvalidArgument(f"max_bytes must be an int, not {type(max_bytes).__name__}")
