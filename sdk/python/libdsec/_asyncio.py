"""Connections on asyncio: one for each event loop that uses the client."""

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from itertools import count
from typing import TypeVar, cast

from ._channel import Channel, Settings, backoff_s, most_informative
from ._connection import READ_BYTES, Connection, Waiter, closed
from ._endpoint import Endpoint
from ._errors import Disconnected, DSecError

T = TypeVar("T")


# Buffered, because a plain protocol allocates 256 KiB for every read.
class AsyncioConnection(Connection, asyncio.BufferedProtocol):
    def __init__(self, endpoint: Endpoint, token: str | None) -> None:
        super().__init__(token)
        self._endpoint = endpoint
        self._loop = asyncio.get_running_loop()
        self._buffer = memoryview(bytearray(READ_BYTES))
        self._transport: asyncio.Transport | None = None
        self._settled = asyncio.Event()
        self._timer = self._loop.call_later(
            endpoint.connect_timeout_s, self.fail, endpoint.unreachable(TimeoutError())
        )
        # A task of its own, since all callers share it and any of them may be cancelled.
        self._dialling = self._loop.create_task(self._dial())

    async def handshake(self) -> None:
        await self._settled.wait()
        if self.failure:
            raise copy(self.failure)

    async def _dial(self) -> None:
        address = self._endpoint.address
        try:
            if isinstance(address, str):
                await self._loop.create_unix_connection(lambda: self, address)
            else:
                await self._loop.create_connection(lambda: self, *address, ssl=self._endpoint.tls)
        except OSError as cause:
            self.fail(self._endpoint.unreachable(cause))
        except DSecError as error:
            self.fail(error)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._endpoint.tune(transport.get_extra_info("socket"))
        self.flush()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.receive(self._buffer[:nbytes].tobytes())
        if self.established and not self._settled.is_set():
            self._settle()

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.fail(self._endpoint.lost(exc))

    def waiter(self, deadline: float | None) -> Waiter:
        future: asyncio.Future[None] = self._loop.create_future()
        if deadline is not None:
            timer = self._loop.call_later(deadline - time.monotonic(), _finish, future)
            future.add_done_callback(lambda _: timer.cancel())
        return future

    def write(self, data: bytes) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(data)

    def disconnect(self) -> None:
        self._dialling.cancel()
        self._settle()
        if self._transport:
            self._transport.abort()

    def disown(self) -> None:
        # Closing the transport would change the epoll set, which the parent shares. Closing the
        # descriptor would free a number that the transport still means to close.
        if self._transport and not self._transport.is_closing():
            descriptor = self._transport.get_extra_info("socket").fileno()
            with open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)

    def _settle(self) -> None:
        self._timer.cancel()
        self._settled.set()


def _finish(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class Redial:
    """One task that dials for all the calls of a loop, for as long as any of them waits."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._waiting = 0
        self._last_failure: DSecError | None = None
        self.abandoned = False
        self.task = asyncio.create_task(self._dial())

    async def wait(self, deadline: float) -> Connection:
        self._waiting += 1
        try:
            done, _ = await asyncio.wait([self.task], timeout=deadline - time.monotonic())
        finally:
            self._waiting -= 1
            if not self._waiting:
                self.abandoned = True
                self.task.cancel()
        if not done:
            raise self._channel.gave_up(self._last_failure)
        outcome = closed() if self.task.cancelled() else self.task.result()
        if isinstance(outcome, DSecError):
            raise copy(outcome)
        return outcome

    async def _dial(self) -> Connection | DSecError:
        failures = count()
        while not self._channel.closed:
            try:
                return await self._channel.connect()
            except Disconnected as failure:
                self._last_failure = failure
            except DSecError as refusal:
                return refusal
            await asyncio.sleep(backoff_s(next(failures)))
        return closed()


class AsyncioChannel(Channel):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._connections: dict[asyncio.AbstractEventLoop, AsyncioConnection] = {}
        self._redials: dict[asyncio.AbstractEventLoop, Redial] = {}

    def current(self) -> Connection | None:
        connection = self._connections.get(asyncio.get_running_loop())
        if connection and connection.established and not connection.failure:
            return connection
        return None

    async def connect(self) -> Connection:
        self._forget_closed_loops()
        loop = asyncio.get_running_loop()
        endpoints, failures = self.endpoints_round_robin(), []
        for _ in self.settings.endpoints:
            connection = self._connections.get(loop)
            if not connection or connection.failure:
                connection = AsyncioConnection(next(endpoints), self.token)
                self._connections[loop] = connection
            try:
                await connection.handshake()
                return connection
            except DSecError as failure:
                if self.closed:
                    raise
                failures.append(failure)
        raise most_informative(failures)

    async def reconnect(self, deadline: float) -> Connection:
        loop = asyncio.get_running_loop()
        redial = self._redials.get(loop)
        if not redial or redial.abandoned or redial.task.done():
            redial = self._redials[loop] = Redial(self)
        return await redial.wait(deadline)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def disconnect(self) -> None:
        self._forget_closed_loops()
        while self._redials:
            loop, redial = self._redials.popitem()
            _call_in(loop, redial.task.cancel)
        while self._connections:
            loop, connection = self._connections.popitem()
            _call_in(loop, connection.close)
        # A transport closes its socket in the loop's next turn.
        await asyncio.sleep(0)

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def offload_for_long(self, work: Callable[[], T]) -> T:
        thread = ThreadPoolExecutor(1, "libdsec")
        try:
            return await asyncio.wrap_future(thread.submit(work))
        finally:
            thread.shutdown(wait=False)

    def after_fork(self) -> None:
        self._redials.clear()
        while self._connections:
            self._connections.popitem()[1].after_fork()

    def _forget_closed_loops(self) -> None:
        for loop in [*self._connections, *self._redials]:
            if loop.is_closed():
                self._connections.pop(loop, None)
                self._redials.pop(loop, None)


def _call_in(loop: asyncio.AbstractEventLoop, action: Callable[[], object]) -> None:
    if loop is asyncio.get_running_loop():
        action()
    else:
        loop.call_soon_threadsafe(action)
