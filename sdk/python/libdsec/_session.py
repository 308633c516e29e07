"""A shell that lasts from one command to the next."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import suppress
from typing import Any

from ._channel import Channel
from ._command import run_command
from ._errors import SandboxNotFound, SessionNotFound
from ._native import DEFAULT_OUTPUT_BYTES, Done, Opened, Request
from ._types import Result


class Session:
    """A persistent shell, from `Sandbox.session`. Leaving a `with` block closes it."""

    def __init__(self, channel: Channel, sandbox: str, number: int) -> None:
        self._channel = channel
        self._sandbox = sandbox
        self._number = number

    def __repr__(self) -> str:
        return f"<Session {self._number} of {self._sandbox}>"

    async def __aenter__(self) -> Session:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def run_shell(
        self,
        script: str,
        *,
        timeout: float | None = None,
        stdin: bytes | str | None = None,
        key: str | None = None,
        max_output_bytes: int = DEFAULT_OUTPUT_BYTES,
    ) -> Result:
        """Runs a script with the directory, variables and functions that earlier ones left."""
        piped, cap = stdin is not None, max_output_bytes
        request = Request.exec(self._sandbox, script, timeout, None, None, None, cap, True, piped)
        request.in_session(self._number)
        return await run_command(self._channel, request, stdin, key, cap)

    async def close(self) -> None:
        """Ends the shell. Does nothing if it or its sandbox has gone."""
        with suppress(SessionNotFound, SandboxNotFound):
            await self._channel.ask(Request.close_session(self._sandbox, self._number), Done)


class OpeningSession:
    """Gives a `Session` to `await` or to `async with`."""

    _session: Session

    def __init__(self, channel: Channel, sandbox: str, request: Request) -> None:
        self._channel = channel
        self._sandbox = sandbox
        self._request = request

    def __await__(self) -> Generator[Any, None, Session]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Session:
        opened = await self._channel.ask(self._request, Opened)
        self._session = Session(self._channel, self._sandbox, opened.number)
        return self._session

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()
