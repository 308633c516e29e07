"""The blocking handle on a full VM."""

from __future__ import annotations

from collections.abc import Sequence

from .. import _fullvm
from .._fullvm import DEFAULT_CONSOLE_TIMEOUT_S
from .._types import Button, ConsoleOutput
from .sandbox import Sandbox


class FullVM(Sandbox):
    """The blocking form of `libdsec.FullVM`."""

    _inner: _fullvm.FullVM

    def __enter__(self) -> FullVM:
        return self

    def screenshot(self) -> bytes:
        return self._channel.run(self._inner.screenshot())

    def type_text(self, text: str) -> None:
        self._channel.run(self._inner.type_text(text))

    def press(self, *keys: str) -> None:
        self._channel.run(self._inner.press(*keys))

    def move_pointer(self, x: int, y: int, *, holding: Sequence[Button] = ()) -> None:
        self._channel.run(self._inner.move_pointer(x, y, holding=holding))

    def click(self, x: int, y: int, button: Button = "left") -> None:
        self._channel.run(self._inner.click(x, y, button))

    def read_console(
        self,
        offset: int = 0,
        *,
        until: bytes | str | None = None,
        timeout: float = DEFAULT_CONSOLE_TIMEOUT_S,
    ) -> ConsoleOutput:
        return self._channel.run(self._inner.read_console(offset, until=until, timeout=timeout))

    def write_console(self, data: bytes | str) -> None:
        self._channel.run(self._inner.write_console(data))

    def fork(self, count: int, *, timeout: float | None = None) -> list[FullVM]:  # type: ignore[override]
        copies = self._channel.run(self._inner.fork(count, timeout=timeout))
        return [FullVM(self._channel, copy) for copy in copies]
