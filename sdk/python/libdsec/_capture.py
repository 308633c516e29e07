"""A command's output in bounded memory, whatever its sandbox sends."""

from typing import cast

from ._native import Chunk, Exit
from ._types import Result, Status


class Capture:
    """Keeps the first and the last half of `limit_bytes` of each stream."""

    __slots__ = ("_limit_bytes", "_stderr", "_stdout", "_truncated")

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._stdout = bytearray()
        self._stderr = bytearray()
        self._truncated = False

    def add(self, chunk: Chunk) -> None:
        kept = self._stderr if chunk.is_stderr else self._stdout
        kept += chunk.data
        # A cut moves the whole tail, so let enough gather to pay for it.
        if len(kept) > 2 * self._limit_bytes:
            self._cut(kept)

    def result(self, exit: Exit) -> Result:
        self._cut(self._stdout)
        self._cut(self._stderr)
        return Result(
            stdout=bytes(self._stdout),
            stderr=bytes(self._stderr),
            exit_code=exit.exit_code,
            status=cast(Status, exit.status),
            truncated=exit.truncated or self._truncated,
            duration=exit.duration_s,
            cpu_seconds=exit.cpu_s,
            stalled_seconds=exit.stalled_s,
            max_rss_bytes=exit.max_rss_bytes,
            shell_replaced=exit.shell_replaced,
            pids_limit_reached=exit.pids_limit_reached,
            shared_gpu=exit.shared_gpu,
        )

    def _cut(self, kept: bytearray) -> None:
        if (excess := len(kept) - self._limit_bytes) > 0:
            head = self._limit_bytes // 2
            del kept[head : head + excess]
            self._truncated = True
