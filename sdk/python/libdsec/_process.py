"""A command that is watched while it runs."""

from __future__ import annotations

from signal import SIGKILL

from ._capture import Capture
from ._channel import Channel
from ._connection import Call, expected
from ._errors import Disconnected, InvalidArgument
from ._input import as_bytes
from ._native import Chunk, Done, Exit, Request
from ._types import Output, Result


class Process:
    """A running command, from `Sandbox.start`. Iterate over it for its output.

    The command is held up while its output goes unread. Leaving a `with` block kills it.
    """

    def __init__(
        self, channel: Channel, sandbox: str, job: int, call: Call, capture: Capture, stdin: bool
    ) -> None:
        self._channel = channel
        self._sandbox = sandbox
        self._job = job
        self._call = call
        self._capture = capture
        self._stdin_is_open = stdin

    async def __aenter__(self) -> Process:
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        # Cancelling the call kills it too, and unlike a signal does not wait for the node.
        with self._call:
            if failure is None and self._call.last is None:
                await self.kill()
                await self.wait()

    def __aiter__(self) -> Process:
        return self

    async def __anext__(self) -> Output:
        message = await self._call.receive()
        if isinstance(message, Exit):
            raise StopAsyncIteration
        chunk = expected(message, Chunk)
        return Output("stderr" if chunk.is_stderr else "stdout", chunk.data)

    async def write(self, data: bytes | str) -> None:
        """Sends input, waiting while the command is behind. Input after its exit is dropped."""
        if not self._stdin_is_open:
            raise InvalidArgument("stdin is closed, or the command was started without stdin=True")
        await self._call.send(as_bytes("data", data))

    async def close_stdin(self) -> None:
        """Lets the command read to the end of its input."""
        if self._stdin_is_open:
            await self._call.end_input()
            self._stdin_is_open = False

    async def resize(self, rows: int, columns: int) -> None:
        """Changes the size of the command's terminal, unless it has ended."""
        request = Request.resize(self._sandbox, self._job, rows, columns)
        if self._call.last is None:
            await self._channel.ask(request, Done)

    async def signal(self, number: int) -> None:
        """Signals the command's process group, unless it has ended."""
        # A command outlives the engine that it was started by.
        if self._call.last is None or isinstance(self._call.last, Disconnected):
            await self._channel.ask(Request.signal(self._sandbox, self._job, number), Done)

    async def kill(self) -> None:
        """Kills the command and all that it started, unless it has ended."""
        await self.signal(SIGKILL)

    async def wait(self) -> Result:
        """Waits for the end. The result holds the output that was not iterated over.

        Cancelling the wait leaves the command running.
        """
        while isinstance(message := await self._call.receive(), Chunk):
            self._capture.add(message)
        return self._capture.result(expected(message, Exit))
