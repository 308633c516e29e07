"""Runs the client's coroutines on its callers' own threads, with no event loop.

A coroutine runs only under the channel's lock, so the code that is shared with asyncio needs no
locks of its own. Where it must wait it yields a blocking step, which is run outside the lock.

Of the threads that wait for the node, one polls the socket for all and the others sleep. A write
never blocks: what the socket does not take is left for the poller, who also reads.
"""

from __future__ import annotations

import select
import socket
import ssl
import threading
import time
import types
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any, TypeVar, cast

from ._channel import Channel, Settings, backoff_s, most_informative
from ._connection import READ_BYTES, Connection, Waiter, closed
from ._endpoint import CONNECT_TIMEOUT_S, Endpoint
from ._errors import Disconnected, DSecError

T = TypeVar("T")

# `poll` takes milliseconds in a C int, which the longest timeouts overflow.
MAX_POLL_S = 86_400


class BlockingChannel(Channel):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._lock = threading.RLock()
        self._redialling = threading.RLock()
        self._connection: BlockingConnection | None = None

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """The coroutine gets a step's `DSecError`. Anything else, as on Ctrl-C, closes it."""
        resume: Callable[[Any], Any] = coroutine.send
        outcome: object = None
        try:
            while True:
                with self._lock:
                    step = resume(outcome)
                try:
                    resume, outcome = coroutine.send, step()
                except DSecError as failure:
                    resume, outcome = coroutine.throw, failure
        except StopIteration as returned:
            return cast(T, returned.value)
        finally:
            with self._lock:
                coroutine.close()
            if connection := self._connection:
                connection.drain()

    def current(self) -> Connection | None:
        if connection := self._connection:
            connection.catch_up()
        return None if not connection or connection.failure else connection

    async def connect(self) -> Connection:
        return await self.offload(lambda: self._dial(CONNECT_TIMEOUT_S))

    async def reconnect(self, deadline: float) -> Connection:
        return await self.offload(lambda: self._redial_exclusively(deadline))

    async def sleep(self, seconds: float) -> None:
        await self.offload(lambda: time.sleep(seconds))

    async def disconnect(self) -> None:
        if self._connection:
            self._connection.close()

    async def offload(self, work: Callable[[], T]) -> T:
        return await _outside_lock(work)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._redialling = threading.RLock()
        if self._connection:
            self._connection.after_fork()
            self._connection = None

    def _dial(self, timeout_s: float) -> Connection:
        fresh = self._dial_any(timeout_s)
        with self._lock:
            if self.closed:
                fresh.close()
            elif from_another_thread := self.current():
                fresh.disconnect()
                return from_another_thread
            self._connection = fresh
            return fresh

    def _dial_any(self, timeout_s: float) -> BlockingConnection:
        failures = []
        for endpoint in self.endpoints_round_robin():
            try:
                limit_s = min(timeout_s, endpoint.connect_timeout_s)
                return BlockingConnection(endpoint, self.token, self._lock, limit_s)
            except DSecError as failure:
                failures.append(failure)
        raise most_informative(failures)

    def _redial_exclusively(self, deadline: float) -> Connection:
        """The first thread dials. Those behind it find its connection, or take over."""
        lock = self._redialling
        if not lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
            raise self.gave_up(None)
        try:
            return self._redial(deadline)
        finally:
            lock.release()

    def _redial(self, deadline: float) -> Connection:
        failures, last_failure = 0, None
        while not self.closed:
            with self._lock:
                if connection := self.current():
                    return connection
            if (left_s := deadline - time.monotonic()) <= 0:
                raise self.gave_up(last_failure)
            try:
                return self._dial(min(left_s, CONNECT_TIMEOUT_S))
            except Disconnected as failure:
                # A dial that the deadline cut short says nothing about the node.
                if time.monotonic() < deadline:
                    last_failure = failure
            time.sleep(min(backoff_s(failures), left_s))
            failures += 1
        raise closed()


@types.coroutine
def _outside_lock(step: Callable[[], T]) -> Generator[Callable[[], T], T, T]:
    return (yield step)


class BlockingConnection(Connection):
    def __init__(
        self, endpoint: Endpoint, token: str | None, lock: threading.RLock, timeout_s: float
    ) -> None:
        """Blocks until the handshake is over."""
        super().__init__(token)
        self._endpoint = endpoint
        self._lock = lock
        self._buffer = memoryview(bytearray(READ_BYTES))
        self._backlog = bytearray()
        self._poller: int | None = None
        self._sleepers: dict[ThreadWaiter, threading.Condition] = {}
        try:
            self._socket = self._dial(timeout_s)
        except OSError as cause:
            raise self._endpoint.unreachable(cause) from None
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        for end in self._socket, self._wakeup_reader, self._wakeup_writer:
            end.setblocking(False)

    def _dial(self, timeout_s: float) -> socket.socket:
        deadline = time.monotonic() + timeout_s
        address = self._endpoint.address
        if isinstance(address, str):
            dialled = socket.socket(socket.AF_UNIX)
        else:
            dialled = socket.create_connection(address, timeout_s)
        try:
            if isinstance(address, str):
                dialled.settimeout(timeout_s)
                dialled.connect(address)
            elif tls := self._endpoint.tls:
                dialled = tls.wrap_socket(dialled, server_hostname=address[0])
            self._endpoint.tune(dialled)
            dialled.sendall(self.mux.take_outgoing())
            self._await_welcome(dialled, deadline)
        except BaseException:
            dialled.close()
            raise
        return dialled

    def _await_welcome(self, dialled: socket.socket, deadline: float) -> None:
        while not self.established:
            if (left_s := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            dialled.settimeout(left_s)
            if not (data := dialled.recv(READ_BYTES)):
                raise self._endpoint.lost(None)
            for _, message, _ in self.mux.receive(data):
                if isinstance(message, DSecError):
                    raise message
                self.established = True

    def waiter(self, deadline: float | None) -> Waiter:
        return ThreadWaiter(self, deadline)

    def write(self, data: bytes) -> None:
        self._backlog += data
        self._transfer(self._send)
        if self._backlog:
            self._alert_poller()

    def disconnect(self) -> None:
        self._backlog.clear()
        # Descriptors are not closed under a poll: the poller does it when it leaves.
        if self._poller is None:
            self.disown()
        else:
            self._interrupt_poll()

    def disown(self) -> None:
        for end in self._socket, self._wakeup_reader, self._wakeup_writer:
            end.close()

    def catch_up(self) -> None:
        """Nobody reads an idle connection, so its loss is found here and not by the next call."""
        if self._poller is None:
            self._transfer(self._read)

    def drain(self) -> None:
        """The last thread to leave writes the backlog, as there is nobody to do it later."""

        def may_leave() -> bool:
            others = self._sleepers or self._poller not in (None, threading.get_ident())
            return bool(others) or not self._backlog

        if self._backlog:
            self.block(ThreadWaiter(self, None), may_leave)

    def wake(self, waiter: ThreadWaiter) -> None:
        if sleeper := self._sleepers.get(waiter):
            sleeper.notify()
        else:
            self._alert_poller()

    def block(self, waiter: ThreadWaiter, done: Callable[[], bool]) -> None:
        me = threading.get_ident()
        # A signal handler that makes a call has interrupted this thread's own poll.
        nested = self._poller == me
        try:
            while True:
                with self._lock:
                    while not done() and self._poller not in (None, me):
                        self._sleep(waiter)
                    if done():
                        return
                    self._poller = me
                self._poll(waiter.left_s())
        finally:
            with self._lock:
                if nested:
                    self._interrupt_poll()
                elif self._poller in (None, me):
                    self._stop_polling()

    def _sleep(self, waiter: ThreadWaiter) -> None:
        try:
            self._sleepers.setdefault(waiter, threading.Condition(self._lock)).wait(waiter.left_s())
        finally:
            self._sleepers.pop(waiter, None)

    def _stop_polling(self) -> None:
        self._poller = None
        if self.failure:
            self.disown()
        elif self._sleepers:
            # The newest, since an older one may be suspended beneath a signal handler.
            next(reversed(self._sleepers.values())).notify()

    def _poll(self, timeout_s: float | None) -> None:
        poll = select.poll()
        poll.register(self._socket, select.POLLIN | (select.POLLOUT if self._backlog else 0))
        poll.register(self._wakeup_reader, select.POLLIN)
        ready = dict(poll.poll(None if timeout_s is None else min(timeout_s, MAX_POLL_S) * 1000))
        with self._lock:
            if self._wakeup_reader.fileno() in ready:
                with suppress(BlockingIOError):
                    self._wakeup_reader.recv(4096)
            self._transfer(self._read)
            if self._backlog:
                self._transfer(self._send)

    def _alert_poller(self) -> None:
        if self._poller not in (None, threading.get_ident()):
            self._interrupt_poll()

    def _interrupt_poll(self) -> None:
        with suppress(BlockingIOError):
            self._wakeup_writer.send(b"!")

    def _transfer(self, move: Callable[[], None]) -> None:
        try:
            if not self.failure:
                move()
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass
        except OSError as cause:
            self.fail(self._endpoint.lost(cause))
        except BaseException:
            # Bytes may have moved without being counted, so the stream cannot be trusted.
            self.fail(Disconnected("the connection was dropped after an interrupt"))
            raise

    def _read(self) -> None:
        if length := self._socket.recv_into(self._buffer):
            self.receive(self._buffer[:length].tobytes())
        else:
            self.fail(self._endpoint.lost(None))

    def _send(self) -> None:
        del self._backlog[: self._socket.send(self._backlog)]


class ThreadWaiter:
    __slots__ = ("_connection", "_deadline", "_done")

    def __init__(self, connection: BlockingConnection, deadline: float | None) -> None:
        self._connection = connection
        self._deadline = deadline
        self._done = False

    def left_s(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    def done(self) -> bool:
        return self._done or self.left_s() == 0

    def set_result(self, result: None, /) -> None:
        self._done = True
        self._connection.wake(self)

    def __await__(self) -> Generator[Callable[[], None], None, None]:
        yield lambda: self._connection.block(self, self.done)
