"""Blocking handles on started commands and persistent shells."""

from __future__ import annotations

from .. import _process, _session
from .._blocking import BlockingChannel
from .._native import DEFAULT_OUTPUT_BYTES
from .._types import Output, Result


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
