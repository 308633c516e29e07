"""A shell that lasts from one command to the next."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import suppress
from typing import Any

from ._channel import Channel
from ._command import run_command
from ._errors import InvalidArgument, SandboxNotFound, SessionNotFound
from ._native import DEFAULT_OUTPUT_BYTES, Done, Opened, Request
from ._types import Action, Result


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
        merge_output: bool = False,
    ) -> Result:
        """Runs a script with the directory, variables and functions that earlier ones left."""
        piped, cap = stdin is not None, max_output_bytes
        request = Request.exec(self._sandbox, script, timeout, None, None, None, cap, True, piped)
        request.in_session(self._number)
        request.merge_output(merge_output)
        return await run_command(self._channel, request, stdin, key, cap)

    async def interact(
        self,
        script: str,
        *,
        timeout: float | None = None,
        key: str | None = None,
        max_output_bytes: int = DEFAULT_OUTPUT_BYTES,
    ) -> Result:
        """Starts a script on a terminal, and returns once it has ended or waits for input.

        The status is then `"waiting"`, or `"running"` if the timeout came first, which kills
        nothing. The calls below go on from there. Each returns in the same way, with new output.
        """
        return await self._act("interact", script, timeout, key, max_output_bytes)

    async def send(
        self,
        text: str,
        *,
        end: str = "\n",
        timeout: float | None = None,
        key: str | None = None,
        max_output_bytes: int = DEFAULT_OUTPUT_BYTES,
    ) -> Result:
        """Types `text` and `end`. Of several lines, each is typed when the command waits for it."""
        if not (isinstance(text, str) and isinstance(end, str)):
            raise InvalidArgument("text and end must each be a str")
        return await self._act("send", text + end, timeout, key, max_output_bytes)

    async def send_eof(
        self,
        *,
        timeout: float | None = None,
        key: str | None = None,
        max_output_bytes: int = DEFAULT_OUTPUT_BYTES,
    ) -> Result:
        """Ends the input, as Ctrl-D does."""
        return await self._act("send_eof", "", timeout, key, max_output_bytes)

    async def interrupt(
        self,
        *,
        timeout: float | None = None,
        key: str | None = None,
        max_output_bytes: int = DEFAULT_OUTPUT_BYTES,
    ) -> Result:
        """Interrupts the interactive command, as Ctrl-C does."""
        return await self._act("interrupt", "", timeout, key, max_output_bytes)

    async def wait(
        self,
        *,
        timeout: float | None = None,
        key: str | None = None,
        max_output_bytes: int = DEFAULT_OUTPUT_BYTES,
    ) -> Result:
        """Waits longer for an interactive command that is still running."""
        return await self._act("wait", "", timeout, key, max_output_bytes)

    async def kill(
        self, *, key: str | None = None, max_output_bytes: int = DEFAULT_OUTPUT_BYTES
    ) -> Result:
        """Kills the interactive command, if any, and all that it started. The shell is kept."""
        return await self._act("kill", "", None, key, max_output_bytes)

    async def close(self) -> None:
        """Ends the shell. Does nothing if it or its sandbox has gone."""
        with suppress(SessionNotFound, SandboxNotFound):
            await self._channel.ask(Request.close_session(self._sandbox, self._number), Done)

    async def _act(
        self, action: Action, text: str, timeout: float | None, key: str | None, cap: int
    ) -> Result:
        request = Request.exec(self._sandbox, text, timeout, None, None, None, cap, True, False)
        request.in_session(self._number)
        request.act(action)
        return await run_command(self._channel, request, None, key, cap)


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
