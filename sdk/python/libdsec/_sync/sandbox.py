"""The blocking handle on a sandbox."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os import PathLike

from .. import _sandbox
from .._blocking import BlockingChannel
from .._forward import Forward
from .._http import DEFAULT_HTTP_BYTES, DEFAULT_HTTP_TIMEOUT_S, HttpResponse
from .._native import DEFAULT_OUTPUT_BYTES, MAX_READ_FILE_BYTES
from .._sandbox import DEFAULT_DOWNLOAD_BYTES
from .._types import Paused, Result, SandboxInfo, Step
from .commands import Process, Session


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

    def forward(self, port: int, local_port: int = 0) -> Forward:
        return self._channel.run(self._inner.forward(port, local_port))

    def read_file(
        self, path: str, *, user: str | None = None, max_bytes: int = MAX_READ_FILE_BYTES
    ) -> bytes:
        return self._channel.run(self._inner.read_file(path, user=user, max_bytes=max_bytes))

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
