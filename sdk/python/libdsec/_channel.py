"""A client's way to its node, across lost connections and forks."""

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

from ._connection import Call, Connection, Sink
from ._endpoint import Endpoint
from ._errors import DSecError
from ._native import Build, Request

T = TypeVar("T")

CLOSED = "the client is closed"


class Channel(ABC):
    def __init__(self, endpoint: Endpoint, token: str | None) -> None:
        self.endpoint = endpoint
        self.token = token
        self.closed = False
        self._builds: set[Build] = set()
        _channels.add(self)

    @abstractmethod
    def current(self) -> Connection | None:
        """The connection to use, if there is one that works."""

    @abstractmethod
    async def connect(self) -> Connection: ...

    @abstractmethod
    async def disconnect(self) -> None: ...

    @abstractmethod
    async def offload(self, work: Callable[[], T]) -> T:
        """Does blocking work without holding up other calls."""

    async def offload_for_long(self, work: Callable[[], T]) -> T:
        """The same for work that may take hours, and so must not hold a shared thread."""
        return await self.offload(work)

    @abstractmethod
    def after_fork(self) -> None: ...

    async def open(self) -> None:
        self.closed = False
        if not self.current():
            await self.connect()

    async def close(self) -> None:
        self.closed = True
        for build in list(self._builds):
            build.cancel()
        await self.disconnect()

    async def call(self, request: Request, sink: Sink | None = None, *, flush: bool = True) -> Call:
        if self.closed:
            raise DSecError(CLOSED)
        return (self.current() or await self.connect()).open(request, sink, flush)

    async def ask(self, request: Request, answer: type[T]) -> T:
        with await self.call(request) as call:
            return await call.expect(answer)

    async def build(self, build: Build) -> str:
        if self.closed:
            raise DSecError(CLOSED)
        self._builds.add(build)
        try:
            return await self.offload_for_long(lambda: build.run(self.endpoint.url, self.token))
        finally:
            build.cancel()
            self._builds.discard(build)


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


def _after_fork() -> None:
    # At once, not at the next call: while a child holds the socket, the node cannot see the parent
    # go, and its commands would run on.
    for channel in _channels:
        channel.after_fork()


os.register_at_fork(after_in_child=_after_fork)
