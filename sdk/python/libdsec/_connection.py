"""The calls on one connection. A subclass brings the socket and the way to wait."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from copy import copy
from typing import Any, Protocol, TypeVar

from ._errors import DSecError, Unavailable, blamed
from ._native import CHUNK_BYTES, Done, Mux, Part, Request

T = TypeVar("T")

READ_BYTES = 4 * CHUNK_BYTES

# What follows a request. `None` is the end of the input.
Piece = bytes | Part | None

# Takes a call's messages as they arrive, so that only the last one wakes the caller. It ends the
# call early by returning the last message, or by raising a `DSecError`.
Sink = Callable[[object], object]


class DeadlinePassed(Exception):
    """A call has used the time that `Call.allow` gave it."""


class Waiter(Protocol):
    """As much of `asyncio.Future` as a call needs."""

    def done(self) -> bool: ...
    def set_result(self, result: None, /) -> None: ...
    def __await__(self) -> Generator[Any, None, None]: ...


class Connection(ABC):
    def __init__(self, token: str | None) -> None:
        self.mux = Mux(token)
        self.calls: dict[int, Call] = {}
        self.established = False
        self.failure: DSecError | None = None

    @abstractmethod
    def waiter(self, deadline: float | None) -> Waiter:
        """One that finishes by itself when `time.monotonic` reaches `deadline`."""

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Sends what the socket takes now, and the rest later. The calls' windows bound that."""

    @abstractmethod
    def disconnect(self) -> None: ...

    @abstractmethod
    def disown(self) -> None:
        """In a forked child: lets go of the socket without disturbing the parent's use of it."""

    def open(self, request: Request, sink: Sink | None = None, *, flush: bool = True) -> Call:
        """Without `flush`, the request shares a write with what the caller sends at once."""
        if self.failure:
            raise copy(self.failure)
        call = Call(self, self.mux.open(request), sink, request.outlives_client)
        self.calls[call.id] = call
        if flush:
            self.flush()
        return call

    async def ask(self, request: Request, answer: type[T]) -> T:
        with self.open(request) as call:
            return await call.expect(answer)

    def flush(self) -> None:
        if (data := self.mux.take_outgoing()) and not self.failure:
            self.write(data)

    def receive(self, data: bytes) -> None:
        for call_id, message, cost in self.mux.receive(data):
            if call := self.calls.get(call_id):
                call.deliver(message, cost)
            elif call_id == 0 and isinstance(message, DSecError):
                self.fail(message)
            elif call_id == 0:
                self.established = True

    def fail(self, error: DSecError) -> None:
        """Ends the connection and all its calls. The first reason stands."""
        if not self.failure:
            self.failure = error
            for call in list(self.calls.values()):
                call.end(error)
            self.disconnect()

    def close(self) -> None:
        """Cancels outright what the node would otherwise keep for a moment, awaiting a repeat."""
        for call in self.calls.values():
            if not call.outlives_client:
                self.mux.cancel(call.id)
        self.flush()
        self.fail(closed())

    def after_fork(self) -> None:
        if not self.failure:
            self.failure = Unavailable("the call was made before a fork, and belongs to the parent")
            for call in self.calls.values():
                call.last = self.failure
            self.disown()


class Call:
    """One exchange. Leaving its `with` block cancels it, if it is still open."""

    __slots__ = (
        "_connection",
        "_deadline",
        "_inbox",
        "_sink",
        "_waiters",
        "id",
        "last",
        "outlives_client",
    )

    def __init__(
        self, connection: Connection, id: int, sink: Sink | None, outlives_client: bool
    ) -> None:
        self.id = id
        self.outlives_client = outlives_client
        self.last: object = None
        self._connection = connection
        self._sink = sink
        self._deadline: float | None = None
        self._inbox: deque[tuple[object, int]] = deque()
        self._waiters: list[Waiter] = []

    def __enter__(self) -> Call:
        return self

    def __exit__(self, *_: object) -> None:
        if self.last is None:
            self._cancel(blamed("caller", DSecError("the call was cancelled")))

    def deliver(self, message: object, cost: int | None) -> None:
        if message is None:
            self._wake()
        elif cost is None:
            self.end(message)
        elif isinstance(message, DSecError):
            self._cancel(message)
        elif self._sink:
            self._feed_sink(self._sink, message, cost)
        else:
            self._inbox.append((message, cost))
            self._wake()

    def allow(self, seconds: float | None) -> None:
        """From `seconds` on, whatever would wait raises `DeadlinePassed`."""
        self._deadline = None if seconds is None else time.monotonic() + seconds

    def divert(self, sink: Sink) -> None:
        """Gives `sink` the messages that are unread, and all later ones but the last."""
        self._sink = sink
        while self._inbox:
            message, cost = self._inbox.popleft()
            if self.last is None:
                self._feed_sink(sink, message, cost)

    def end(self, last: object) -> None:
        self.last = last
        del self._connection.calls[self.id]
        self._wake()

    def confirm(self) -> None:
        """Ends the call from this side, with success."""
        self._raise_if_failed()
        if self.last is None:
            self._connection.mux.confirm(self.id)
            self.end(True)
            self._connection.flush()

    async def receive(self) -> object:
        """The next message. The last one is given again and again, or raised if it is an error."""
        while not self._inbox:
            if self.last is not None:
                self._raise_if_failed()
                return self.last
            await self._change()
        message, cost = self._inbox.popleft()
        self._consumed(cost)
        return message

    async def expect(self, kind: type[T]) -> T:
        return expected(await self.receive(), kind)

    async def next_item(self, kind: type[T]) -> T | None:
        """The next of a series, or None after the last."""
        message = await self.receive()
        return None if isinstance(message, Done) else expected(message, kind)

    async def send(self, data: bytes) -> None:
        await self.send_all(chunks(data))

    async def end_input(self) -> None:
        await self.send_all([None])

    async def send_all(self, pieces: Iterable[Piece]) -> None:
        """Drops what is left when the node ends the call: a command need not read all its input."""
        connection = self._connection
        for piece in pieces:
            while self.last is None and not connection.mux.can_send(self.id):
                connection.flush()
                # A write that fails has ended the call already.
                if self.last is None:
                    await self._change()
            if self.last is not None:
                self._raise_if_failed()
                return
            connection.mux.send(self.id, piece)
        connection.flush()

    def _feed_sink(self, sink: Sink, message: object, cost: int) -> None:
        try:
            last = sink(message)
        except DSecError as error:
            last = error
        if last is None:
            self._consumed(cost)
        else:
            self._cancel(last)

    def _consumed(self, cost: int) -> None:
        self._connection.mux.consumed(self.id, cost)
        self._connection.flush()

    def _cancel(self, last: object) -> None:
        self._connection.mux.cancel(self.id)
        self.end(last)
        self._connection.flush()

    def _raise_if_failed(self) -> None:
        if isinstance(self.last, DSecError):
            # One error may end many calls, and each needs its own traceback.
            raise copy(self.last)

    async def _change(self) -> None:
        if self._deadline is not None and time.monotonic() >= self._deadline:
            raise DeadlinePassed
        waiter = self._connection.waiter(self._deadline)
        self._waiters.append(waiter)
        try:
            await waiter
        finally:
            self._waiters.remove(waiter)

    def _wake(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)


def closed() -> DSecError:
    return blamed("caller", DSecError("the client is closed"))


def chunks(data: bytes) -> Iterator[bytes]:
    for start in range(0, len(data), CHUNK_BYTES):
        yield data[start : start + CHUNK_BYTES]


def expected(message: object, kind: type[T]) -> T:
    if isinstance(message, kind):
        return message
    raise DSecError(f"the node sent {type(message).__name__} where {kind.__name__} was due")
