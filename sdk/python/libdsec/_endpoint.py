"""Where a node is, and what to tell a user who cannot reach it."""

import os
import re
import socket
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from urllib.parse import urlsplit

from ._errors import Disconnected, DSecError, HungUp, InvalidArgument, Unauthenticated

DEFAULT_URL = "unix:///run/dsec/dsec.sock"

# For connecting and the handshake together.
CONNECT_TIMEOUT_S = 30.0
_FAILOVER_TIMEOUT_S = 3.0

# A peer that vanishes without a word is noticed within a minute, or in 8 s if there are others.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_FAILOVER = {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 8000}


@dataclass(frozen=True)
class Endpoint:
    url: str
    address: str | tuple[str, int]
    is_one_of_several: bool = False

    @staticmethod
    def resolve(url: object) -> "Endpoint":
        if not (isinstance(url, str) and (address := _parse(url))):
            kinds = "unix://PATH or tcp://HOST:PORT or tls://HOST:PORT"
            raise InvalidArgument(f"endpoint must be {kinds}, not {url!r}")
        return Endpoint(url, address)

    @staticmethod
    def resolve_all(urls: str | Sequence[str] | None) -> tuple["Endpoint", ...]:
        if urls is None:
            urls = os.environ.get("DSEC_ENDPOINT") or DEFAULT_URL
        if isinstance(urls, str):
            # A path may hold commas too.
            urls = re.split(r"\s*,\s*(?=\w+://)", urls.strip())
            urls = [url if url.startswith("unix://") else url.rstrip(", ") for url in urls]
        if not (isinstance(urls, list | tuple) and urls):
            return (Endpoint.resolve(urls),)
        several = len(urls) > 1
        return tuple(replace(Endpoint.resolve(url), is_one_of_several=several) for url in urls)

    @property
    def connect_timeout_s(self) -> float:
        return _FAILOVER_TIMEOUT_S if self.is_one_of_several else CONNECT_TIMEOUT_S

    @property
    def tls(self) -> ssl.SSLContext | None:
        return _trust(os.environ.get("DSEC_TLS_CA")) if self.url.startswith("tls://") else None

    def tune(self, connected: socket.socket) -> None:
        if connected.family != socket.AF_UNIX:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in (_FAILOVER if self.is_one_of_several else _KEEPALIVE).items():
                if option := getattr(socket, name, None):
                    connected.setsockopt(socket.IPPROTO_TCP, option, value)

    def unreachable(self, cause: OSError) -> DSecError:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return Unauthenticated(
                f"{self.url}: its certificate is not trusted: {cause.verify_message};"
                " DSEC_TLS_CA names the authorities to trust"
            )
        if isinstance(cause, PermissionError) and isinstance(self.address, str):
            return Unauthenticated(
                f"permission denied for {self.url}: run as root, or join the group that owns"
                " the socket (`socket_group` in the node's configuration)"
            )
        if isinstance(cause, FileNotFoundError | ConnectionRefusedError):
            return Disconnected(
                f"no node is running at {self.url}: start one with `sudo dsec serve`,"
                " or set DSEC_ENDPOINT to where one listens"
            )
        if isinstance(cause, ConnectionResetError | BrokenPipeError):
            return self.lost(cause)
        if isinstance(cause, TimeoutError):
            return Disconnected(
                f"{self.url} did not answer within {self.connect_timeout_s:g} s:"
                " check that it is a dsec node, and that no firewall is in the way"
            )
        return Disconnected(f"cannot connect to {self.url}: {cause}")

    def lost(self, cause: Exception | None) -> DSecError:
        reason = cause or "the node closed it"
        return HungUp(f"the connection to {self.url} was lost: {reason}")


@cache
def _trust(authorities: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=authorities or None)
    except OSError as cause:
        raise InvalidArgument(f"cannot read certificates from {authorities!r}: {cause}") from None


def _parse(url: str) -> str | tuple[str, int] | None:
    if url.startswith("unix://") and "\0" not in url:
        return url.removeprefix("unix://")
    try:
        parts = urlsplit(url)
        is_bare = url in (f"tcp://{parts.netloc}", f"tls://{parts.netloc}")
        if is_bare and parts.hostname and parts.port and "@" not in url:
            return parts.hostname.encode("idna").decode(), parts.port
    except ValueError:
        pass
    return None
