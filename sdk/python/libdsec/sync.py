"""`libdsec` without `await`. Each method is described on its namesake there.

One client may be used from many threads, and inside a running event loop, which it then blocks.
`KeyboardInterrupt` cancels the call that it interrupts.
"""

from __future__ import annotations

import builtins
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import cast

from . import (
    BadImage,
    BuildFailed,
    DiskFull,
    DSecContainerRunArgs,
    DSecError,
    DSecFnCallArgs,
    DSecMicroVMRunArgs,
    DSecWarning,
    FileError,
    FnCallResult,
    Forbidden,
    HttpResponse,
    ImageNotFound,
    InvalidArgument,
    KeyConflict,
    Output,
    Overloaded,
    Paused,
    Refusal,
    Result,
    ResultExpired,
    SandboxInfo,
    SandboxLost,
    SandboxNotFound,
    ServiceError,
    SessionNotFound,
    Step,
    Unauthenticated,
    Unavailable,
    UnknownUser,
    Unsupported,
    _client,
    _process,
    _sandbox,
    _session,
)
from ._blocking import BlockingChannel
from ._channel import DEFAULT_RETRY_TIMEOUT_S
from ._http import DEFAULT_HTTP_BYTES, DEFAULT_HTTP_TIMEOUT_S
from ._native import DEFAULT_OUTPUT_BYTES
from ._sandbox import DEFAULT_DOWNLOAD_BYTES

__all__ = [
    "BadImage",
    "BuildFailed",
    "DSecClient",
    "DSecContainerRunArgs",
    "DSecError",
    "DSecFnCallArgs",
    "DSecMicroVMRunArgs",
    "DSecWarning",
    "DiskFull",
    "FileError",
    "FnCallResult",
    "Forbidden",
    "HttpResponse",
    "ImageNotFound",
    "InvalidArgument",
    "KeyConflict",
    "Output",
    "Overloaded",
    "Paused",
    "Process",
    "Refusal",
    "Result",
    "ResultExpired",
    "Sandbox",
    "SandboxInfo",
    "SandboxLost",
    "SandboxNotFound",
    "ServiceError",
    "Session",
    "SessionNotFound",
    "Step",
    "Unauthenticated",
    "Unavailable",
    "UnknownUser",
    "Unsupported",
]


class _Client(_client.DSecClient):
    _new_channel = BlockingChannel


class DSecClient:
    """The blocking form of `libdsec.DSecClient`."""

    def __init__(
        self,
        endpoint: str | None = None,
        token: str | None = None,
        *,
        retry_timeout: float = DEFAULT_RETRY_TIMEOUT_S,
    ) -> None:
        self._inner = _Client(endpoint, token, retry_timeout=retry_timeout)

    @property
    def _channel(self) -> BlockingChannel:
        return cast(BlockingChannel, self._inner._channel)

    def __repr__(self) -> str:
        return repr(self._inner)

    def __enter__(self) -> DSecClient:
        self.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(self) -> None:
        self._channel.run(self._inner.open())

    def close(self) -> None:
        self._channel.run(self._inner.close())

    def run_container(
        self, args: DSecContainerRunArgs, timeout: float | None = None, key: str | None = None
    ) -> Sandbox:
        creating = self._inner.run_container(args, timeout, key)
        return Sandbox(self._channel, self._channel.run(creating))

    def run_microvm(
        self, args: DSecMicroVMRunArgs, timeout: float | None = None, key: str | None = None
    ) -> Sandbox:
        creating = self._inner.run_microvm(args, timeout, key)
        return Sandbox(self._channel, self._channel.run(creating))

    def run_fncall(self, args: DSecFnCallArgs, timeout: float | None = None) -> FnCallResult:
        return self._channel.run(self._inner.run_fncall(args, timeout))

    def attach(self, id: str) -> Sandbox:
        return Sandbox(self._channel, self._channel.run(self._inner.attach(id)))

    def list(self, *, labels: Mapping[str, str] | None = None) -> builtins.list[Sandbox]:
        found = self._channel.run(self._inner.list(labels=labels))
        return [Sandbox(self._channel, sandbox) for sandbox in found]

    def trajectory(self, id: str) -> builtins.list[Step]:
        return self._channel.run(self._inner.trajectory(id))

    def pause(self, *, labels: Mapping[str, str]) -> Paused:
        return self._channel.run(self._inner.pause(labels=labels))

    def stop(self, *, labels: Mapping[str, str]) -> int:
        return self._channel.run(self._inner.stop(labels=labels))

    def build_image(
        self,
        context: str | PathLike[str],
        name: str,
        *,
        dockerfile: str | PathLike[str] | None = None,
        build_args: Mapping[str, str] | None = None,
        target: str | None = None,
        no_cache: bool = False,
        network_rules: Mapping[str, bool] | None = None,
    ) -> str:
        building = self._inner.build_image(
            context,
            name,
            dockerfile=dockerfile,
            build_args=build_args,
            target=target,
            no_cache=no_cache,
            network_rules=network_rules,
        )
        return self._channel.run(building)


class Sandbox:
    """The blocking form of `libdsec.Sandbox`."""

    def __init__(self, channel: BlockingChannel, inner: _sandbox.Sandbox) -> None:
        self._channel = channel
        self._inner = inner

    def __repr__(self) -> str:
        return repr(self._inner)

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def id(self) -> str:
        return self._inner.id

    def info(self) -> SandboxInfo:
        return self._channel.run(self._inner.info())

    def stop(self) -> None:
        self._channel.run(self._inner.stop())

    def pause(self) -> Paused:
        return self._channel.run(self._inner.pause())

    def resume(self) -> None:
        self._channel.run(self._inner.resume())

    def set_network_rules(self, rules: Mapping[str, bool]) -> None:
        self._channel.run(self._inner.set_network_rules(rules))

    def trajectory(self) -> list[Step]:
        return self._channel.run(self._inner.trajectory())

    def run(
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
    ) -> Result:
        return self._channel.run(
            self._inner._run(argv, False, timeout, stdin, cwd, env, user, key, max_output_bytes)
        )

    def run_shell(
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
    ) -> Result:
        return self._channel.run(
            self._inner._run(script, True, timeout, stdin, cwd, env, user, key, max_output_bytes)
        )

    def start(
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
    ) -> Process:
        starting = self._inner.start(
            command,
            timeout=timeout,
            stdin=stdin,
            pty=pty,
            cwd=cwd,
            env=env,
            user=user,
            max_output_bytes=max_output_bytes,
        )
        return Process(self._channel, self._channel.run(starting))

    def session(
        self,
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        key: str | None = None,
    ) -> Session:
        opening = self._inner.session(cwd=cwd, env=env, user=user, key=key)
        return Session(self._channel, self._channel.run(opening.__aenter__()))

    def http(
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
        asking = self._inner.http(
            port,
            method,
            path,
            headers=headers,
            body=body,
            json=json,
            timeout=timeout,
            max_bytes=max_bytes,
        )
        return self._channel.run(asking)

    def read_file(self, path: str, *, user: str | None = None) -> bytes:
        return self._channel.run(self._inner.read_file(path, user=user))

    def write_file(
        self, path: str, data: bytes | str, *, mode: int | None = None, user: str | None = None
    ) -> None:
        self._channel.run(self._inner.write_file(path, data, mode=mode, user=user))

    def upload(self, local: str | PathLike[str], path: str, *, user: str | None = None) -> None:
        self._channel.run(self._inner.upload(local, path, user=user))

    def download(
        self,
        path: str,
        local: str | PathLike[str],
        *,
        user: str | None = None,
        max_bytes: int = DEFAULT_DOWNLOAD_BYTES,
    ) -> None:
        self._channel.run(self._inner.download(path, local, user=user, max_bytes=max_bytes))

    def pack_diff(self, name: str, paths: Sequence[str] | None = None) -> str:
        return self._channel.run(self._inner.pack_diff(name, paths))

    def fork(self, count: int, *, timeout: float | None = None) -> list[Sandbox]:
        copies = self._channel.run(self._inner.fork(count, timeout=timeout))
        return [Sandbox(self._channel, copy) for copy in copies]


class Process:
    """The blocking form of `libdsec.Process`. One thread may write while another reads."""

    def __init__(self, channel: BlockingChannel, inner: _process.Process) -> None:
        self._channel = channel
        self._inner = inner

    def __enter__(self) -> Process:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._channel.run(self._inner.__aexit__(failure))

    def __iter__(self) -> Process:
        return self

    def __next__(self) -> Output:
        try:
            return self._channel.run(self._inner.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def write(self, data: bytes | str) -> None:
        self._channel.run(self._inner.write(data))

    def close_stdin(self) -> None:
        self._channel.run(self._inner.close_stdin())

    def resize(self, rows: int, columns: int) -> None:
        self._channel.run(self._inner.resize(rows, columns))

    def signal(self, number: int) -> None:
        self._channel.run(self._inner.signal(number))

    def kill(self) -> None:
        self._channel.run(self._inner.kill())

    def wait(self) -> Result:
        return self._channel.run(self._inner.wait())


class Session:
    """The blocking form of `libdsec.Session`."""

    def __init__(self, channel: BlockingChannel, inner: _session.Session) -> None:
        self._channel = channel
        self._inner = inner

    def __repr__(self) -> str:
        return repr(self._inner)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run_shell(
        self,
        script: str,
        *,
        timeout: float | None = None,
        stdin: bytes | str | None = None,
        key: str | None = None,
        max_output_bytes: int = DEFAULT_OUTPUT_BYTES,
    ) -> Result:
        running = self._inner.run_shell(
            script, timeout=timeout, stdin=stdin, key=key, max_output_bytes=max_output_bytes
        )
        return self._channel.run(running)

    def close(self) -> None:
        self._channel.run(self._inner.close())
