"""One HTTP/1.1 exchange with a service inside a sandbox, which is trusted in nothing."""

import errno
import json
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import h11

from ._channel import Channel
from ._connection import Call, DeadlinePassed, chunks, expected
from ._endpoint import CONNECT_TIMEOUT_S
from ._errors import InvalidArgument, ServiceError, Unavailable
from ._input import as_bytes
from ._native import MAX_STRETCH, MIN_STRETCHED_S, Chunk, Connected, EndOfInput, Info, Request

DEFAULT_HTTP_TIMEOUT_S = 60.0
DEFAULT_HTTP_BYTES = 64 << 20
MAX_HEAD_BYTES = 64 << 10
MAX_INTERIM_RESPONSES = 100
# How often a node is checked on, once a request has taken its timeout on the wall clock.
CHECK_PERIOD_S = 1.0

T = TypeVar("T")


class Headers(Mapping[str, str]):
    """Names match in any case. The values of a repeated name are joined by commas."""

    def __init__(self, fields: Iterable[tuple[bytes, bytes]]) -> None:
        values: dict[str, list[str]] = {}
        for name, value in fields:
            values.setdefault(name.decode().lower(), []).append(value.decode("latin-1"))
        self._values = {name: ", ".join(each) for name, each in values.items()}

    def __getitem__(self, name: str) -> str:
        return self._values[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


@dataclass(frozen=True, kw_only=True)
class HttpResponse:
    """What a service answered, whatever the status."""

    status: int
    headers: Mapping[str, str]
    """Names match in any case."""
    body: bytes

    @property
    def text(self) -> str:
        """`body` as UTF-8, with U+FFFD for what is not."""
        return self.body.decode(errors="replace")

    def json(self) -> Any:
        """Raises `ValueError` if `body` is not JSON."""
        try:
            return json.loads(self.body)
        except RecursionError:
            raise ValueError("the JSON is nested too deeply") from None


class Exchange:
    """A request as bytes, and its response as that arrives. Does no I/O."""

    def __init__(
        self,
        port: int,
        method: str,
        path: str,
        headers: Mapping[str, str] | None,
        body: bytes | str | None,
        as_json: object,
        max_bytes: int,
    ) -> None:
        if not isinstance(max_bytes, int) or max_bytes < 0:
            raise InvalidArgument(f"max_bytes must be an int, 0 or more, not {max_bytes!r}")
        self._port = port
        self._max_bytes = max_bytes
        self._http = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEAD_BYTES)
        self._head: h11.Response | None = None
        self._body = bytearray()
        self._interim_responses = 0

        data = _content(body, as_json)
        defaults = {"Host": f"localhost:{port}", "Connection": "close"}
        if as_json is not None:
            defaults["Content-Type"] = "application/json"
        if data is not None or method in ("POST", "PUT", "PATCH"):
            defaults["Content-Length"] = str(len(data or b""))
        events = _head(method, path, headers, defaults), h11.Data(data or b""), h11.EndOfMessage()
        self.request = b"".join(self._http.send(event) or b"" for event in events)

    def add(self, message: object) -> HttpResponse | None:
        """Gives the response once it is whole."""
        if isinstance(message, EndOfInput):
            if not self._head:
                raise self.failure(errno.ECONNRESET, "closed the connection without an answer")
            self._http.receive_data(b"")
        # To h11, no bytes mean the end.
        elif data := expected(message, Chunk).data:
            self._http.receive_data(data)
        try:
            return self._parse()
        except h11.RemoteProtocolError as cause:
            raise self.failure(errno.EPROTO, f"sent bad HTTP: {cause!s:.200}") from None

    def failure(self, number: int, what: str) -> ServiceError:
        return ServiceError(number, f"the service on port {self._port} {what}")

    def _parse(self) -> HttpResponse | None:
        while (event := self._http.next_event()) is not h11.NEED_DATA:
            if isinstance(event, h11.Data):
                if len(self._body) + len(event.data) > self._max_bytes:
                    raise self.failure(errno.EMSGSIZE, f"sent over {self._max_bytes} bytes")
                self._body += event.data
            elif isinstance(event, h11.Response):
                self._head = event
            elif isinstance(event, h11.InformationalResponse):
                self._interim_responses += 1
                if self._interim_responses > MAX_INTERIM_RESPONSES:
                    raise self.failure(errno.EPROTO, "sent too many interim responses")
            elif isinstance(event, h11.EndOfMessage) and self._head:
                status, headers = self._head.status_code, Headers(self._head.headers)
                return HttpResponse(status=status, headers=headers, body=bytes(self._body))
            else:
                raise self.failure(errno.EPROTO, "switched to another protocol")
        return None


def _content(body: bytes | str | None, as_json: object) -> bytes | None:
    if as_json is None:
        return None if body is None else as_bytes("body", body)
    if body is not None:
        raise InvalidArgument("give body or json, not both")
    try:
        return json.dumps(as_json, allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as cause:
        raise InvalidArgument(f"json cannot be encoded: {cause}") from None


def _head(
    method: str, path: str, headers: Mapping[str, str] | None, defaults: Mapping[str, str]
) -> h11.Request:
    if not isinstance(method, str):
        raise InvalidArgument(f"method must be a str, not {type(method).__name__}")
    if not isinstance(path, str) or not path.startswith("/"):
        raise InvalidArgument("path must be a str that starts with '/'")
    if not path.isascii():
        raise InvalidArgument("path must be ASCII: percent-encode it with urllib.parse.quote")
    headers = {} if headers is None else headers
    if not isinstance(headers, Mapping) or not all(
        isinstance(text, str) for field in headers.items() for text in field
    ):
        raise InvalidArgument("headers must be a mapping of str to str")
    given = {name.lower() for name in headers}
    if given & {"content-length", "transfer-encoding"}:
        raise InvalidArgument("headers cannot set Content-Length or Transfer-Encoding: body does")
    fields = [field for field in defaults.items() if field[0].lower() not in given]
    try:
        return h11.Request(method=method, target=path, headers=[*fields, *headers.items()])
    except (h11.LocalProtocolError, UnicodeError) as cause:
        # Without the header's value, which may be a secret.
        reason = "Illegal header value" if "header value" in str(cause) else cause
        raise InvalidArgument(f"method, path or headers cannot be sent as HTTP: {reason}") from None


async def perform(
    channel: Channel, sandbox: str, connect: Request, exchange: Exchange, timeout: float | None
) -> HttpResponse:
    """The node keeps the timeout, since only it knows for how long it held the service back."""
    with await channel.call(connect) as call:
        patience = _Patience(channel, sandbox, call, timeout)
        await patience.expect(Connected)
        # A service may answer while it reads, and wait for that answer to be taken.
        call.divert(exchange.add)
        # No end of input follows: many servers take that for a client that has left.
        for piece in chunks(exchange.request):
            await patience.wait_for(partial(call.send, piece))
        return await patience.expect(HttpResponse)


class _Patience:
    """Waits on a call for as long as its node answers, and may still be counting its timeout."""

    def __init__(self, channel: Channel, sandbox: str, call: Call, timeout: float | None) -> None:
        self._channel, self._sandbox, self._call = channel, sandbox, call
        self._timeout = timeout
        self._since = time.monotonic()
        call.allow(timeout)

    async def expect(self, kind: type[T]) -> T:
        return await self.wait_for(partial(self._call.expect, kind))

    async def wait_for(self, step: Callable[[], Awaitable[T]]) -> T:
        while True:
            with suppress(DeadlinePassed):
                return await step()
            if await self._state() == "paused":
                self._since = time.monotonic()
            longest = max(MAX_STRETCH * (self._timeout or 0), MIN_STRETCHED_S) + CONNECT_TIMEOUT_S
            if time.monotonic() > self._since + longest:
                raise Unavailable(f"the node at {self._channel.url} did not keep the timeout")
            self._call.allow(CHECK_PERIOD_S)

    async def _state(self) -> str:
        with await self._channel.call(Request.inspect(self._sandbox)) as call:
            call.allow(CONNECT_TIMEOUT_S)
            try:
                return str((await call.expect(Info)).fields()["state"])
            except DeadlinePassed:
                raise Unavailable(f"the node at {self._channel.url} does not answer") from None
