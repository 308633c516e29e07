"""A full VM's screen, keyboard, pointer and serial console."""

from __future__ import annotations

from collections.abc import Sequence
from io import BytesIO

from ._input import as_bytes
from ._native import MAX_SCREENSHOT_BYTES, Console, Done, Request
from ._sandbox import Sandbox
from ._types import Button, ConsoleOutput

DEFAULT_CONSOLE_TIMEOUT_S = 60.0


class FullVM(Sandbox):
    """A sandbox that is a whole computer. These calls work whether or not it has the agent.

    Input is not repeated after a lost connection: it raises `Unavailable`.
    """

    async def __aenter__(self) -> FullVM:
        return self

    async def screenshot(self) -> bytes:
        """Its screen, as a PNG."""
        png = BytesIO()
        await self._fetch(Request.screenshot(self._id), "the screen", png, MAX_SCREENSHOT_BYTES)
        return png.getvalue()

    async def type_text(self, text: str) -> None:
        """Types as on a US keyboard."""
        await self._send_once(Request.type_text(self._id, text))

    async def press(self, *keys: str) -> None:
        """One after another. Each is a key, or several that are held together: `"ctrl+alt+f2"`."""
        await self._send_once(Request.press_keys(self._id, keys))

    async def move_pointer(self, x: int, y: int, *, holding: Sequence[Button] = ()) -> None:
        """To a pixel of the screen. There, the buttons in `holding` go down, and all others up."""
        await self._send_once(Request.move_pointer(self._id, x, y, holding))

    async def click(self, x: int, y: int, button: Button = "left") -> None:
        """Presses a button there, and lets it go."""
        await self.move_pointer(x, y, holding=[button])
        await self.move_pointer(x, y)

    async def read_console(
        self,
        offset: int = 0,
        *,
        until: bytes | str | None = None,
        timeout: float = DEFAULT_CONSOLE_TIMEOUT_S,
    ) -> ConsoleOutput:
        """What its serial console has shown from `offset`, as far as the last MiB has it.

        With `until`, that ends with the first such text, or else comes after `timeout` seconds.
        """
        wanted = None if until is None else as_bytes("until", until)
        request = Request.read_console(self._id, offset, wanted, timeout)
        output = await self._channel.ask(request, Console)
        return ConsoleOutput(output.data, output.end)

    async def write_console(self, data: bytes | str) -> None:
        """Types on its serial console."""
        await self._send_once(Request.write_console(self._id, as_bytes("data", data)))

    async def fork(  # type: ignore[override]
        self, count: int, *, processes: bool = False, timeout: float | None = None
    ) -> list[FullVM]:
        """Boots `count` copies of its disk as it is now."""
        copies = await super().fork(count, processes=processes, timeout=timeout)
        return [FullVM(self._channel, copy.id) for copy in copies]

    async def _send_once(self, request: Request) -> None:
        with await self._channel.call(request) as call:
            await call.expect(Done)
