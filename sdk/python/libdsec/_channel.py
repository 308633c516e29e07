"""A client's way to its node, across lost connections and forks."""

from __future__ import annotations

import os
import secrets
import time
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Protocol, TypeVar

from ._connection import Call, Connection, closed
from ._endpoint import Endpoint
from ._errors import Disconnected, DSecError, HungUp, Unavailable
from ._native import Request

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

DEFAULT_RETRY_TIMEOUT_S = 60.0

# The longest is well within the second for which a node keeps a command whose caller was lost.
_BACKOFF_S = (0.0, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)


def backoff_s(earlier_failures: int) -> float:
    return _BACKOFF_S[min(earlier_failures, len(_BACKOFF_S) - 1)]


def most_informative(failures: list[DSecError]) -> DSecError:
    """Of those of several endpoints. A refusal says more than a silence."""
    return min(failures, key=lambda failure: failure.retryable)


def identified(request: Request, key: str | None) -> Request:
    """Makes a request safe to repeat. With no state, no fork or pickle can make a key up twice."""
    request.identify(key, int.from_bytes(os.urandom(16), "little"))
    return request


@dataclass(frozen=True)
class Settings:
    """All that a pickle holds of a client."""

    endpoints: tuple[Endpoint, ...]
    token: str | None = field(repr=False)
    """Only one that was passed in. Each process reads `DSEC_TOKEN` for itself."""
    retry_timeout_s: float


class Job(Protocol[T_co]):
    """Long work of the native module's, on a connection of its own."""

    def run(self, endpoint: str, token: str | None) -> T_co: ...

    def cancel(self) -> None: ...


class Channel(ABC):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.url = ",".join(endpoint.url for endpoint in settings.endpoints)
        # From a random one, so that clients spread over the gateways.
        self._endpoints = deque(settings.endpoints)
        self._endpoints.rotate(secrets.randbelow(len(self._endpoints)))
        self.token = settings.token
        if self.token is None:
            self.token = os.environ.get("DSEC_TOKEN") or None
        self.closed = False
        self._has_reached_node = False
        self._jobs: set[Job[object]] = set()
        _channels.add(self)

    def __reduce__(self) -> tuple[object, ...]:
        return _shared, (type(self), self.settings)

    @abstractmethod
    def current(self) -> Connection | None:
        """The connection to use, if there is one that works."""

    @abstractmethod
    async def connect(self) -> Connection: ...

    @abstractmethod
    async def reconnect(self, deadline: float) -> Connection:
        """Dials, once for all who wait, until the node answers or the monotonic `deadline`."""

    @abstractmethod
    async def disconnect(self) -> None: ...

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def offload(self, work: Callable[[], T]) -> T:
        """Does blocking work without holding up other calls."""

    async def offload_for_long(self, work: Callable[[], T]) -> T:
        """The same for work that may take hours, and so must not hold a shared thread."""
        return await self.offload(work)

    @abstractmethod
    def after_fork(self) -> None: ...

    def endpoints_round_robin(self) -> Iterator[Endpoint]:
        """Each once. The last that is taken comes last next time, which is for having lost it."""
        for endpoint in tuple(self._endpoints):
            self._endpoints.rotate(-1)
            yield endpoint

    async def open(self) -> None:
        self.closed = False
        if not self.current():
            await self._connect_first()
        self._has_reached_node = True

    async def _connect_first(self) -> Connection:
        """If an engine dies in the greeting, the next one takes a second try."""
        with suppress(*([HungUp] if self.settings.retry_timeout_s else [])):
            return await self.connect()
        return await self.connect()

    async def close(self) -> None:
        self.closed = True
        for job in list(self._jobs):
            job.cancel()
        await self.disconnect()

    async def repeat(self, exchange: Callable[[Connection], Awaitable[T]]) -> T:
        """Runs `exchange`, and again from its start whenever the connection is lost under it.

        Only the time between attempts counts against the limit, so a command may take any time.
        """
        left_s, losses = self.settings.retry_timeout_s, 0
        while not self.closed:
            if not (connection := self.current()):
                began = time.monotonic()
                if self._has_reached_node and self.settings.retry_timeout_s:
                    connection = await self.reconnect(began + left_s)
                    left_s -= time.monotonic() - began
                else:
                    connection = await self._connect_first()
            self._has_reached_node = True
            pause_s = backoff_s(losses)
            try:
                return await exchange(connection)
            except Disconnected as loss:
                if left_s <= pause_s:
                    raise self.gave_up(loss) from None
            if pause_s:
                await self.sleep(pause_s)
            left_s, losses = left_s - pause_s, losses + 1
        raise closed()

    async def ask(self, request: Request, answer: type[T]) -> T:
        return await self.repeat(lambda connection: connection.ask(request, answer))

    async def collect(self, request: Request, item: type[T]) -> list[T]:
        async def read(connection: Connection) -> list[T]:
            items = []
            with connection.open(request) as call:
                while each := await call.next_item(item):
                    items.append(each)
            return items

        return await self.repeat(read)

    async def call(self, request: Request) -> Call:
        """Waits for the node like any other, but is sent only once."""

        async def open(connection: Connection) -> Call:
            return connection.open(request)

        return await self.repeat(open)

    def send_and_forget(self, request: Request) -> None:
        """For a cancelled call, which may not wait: nobody reads the answer."""
        with suppress(DSecError, RuntimeError):
            if connection := self.current():
                connection.open(request)

    def gave_up(self, cause: DSecError | None) -> Unavailable:
        reason = str(cause or f"{self.url} does not answer")
        if limit_s := self.settings.retry_timeout_s:
            reason = f"gave up after the retry_timeout of {limit_s:g} s: {reason}"
        return Unavailable(reason)

    async def run_job(self, job: Job[T]) -> T:
        if self.closed:
            raise closed()
        self._jobs.add(job)
        try:
            return await self.offload_for_long(lambda: job.run(self.url, self.token))
        finally:
            job.cancel()
            self._jobs.discard(job)


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


@cache
def _shared(kind: type[Channel], settings: Settings) -> Channel:
    """Unpickled handles have no client to close, so those of a process share a connection."""
    return kind(settings)


def _after_fork() -> None:
    # At once, not at the next call: while a child holds the socket, the node cannot see the parent
    # go, and its commands would run on.
    for channel in _channels:
        channel.after_fork()


os.register_at_fork(after_in_child=_after_fork)
