"""Where a node is, and what to tell a user who cannot reach it."""

import os
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from ._errors import Disconnected, DSecError, InvalidArgument, Unauthenticated

DEFAULT_URL = "unix:///run/dsec/dsec.sock"

# For connecting and the handshake together.
CONNECT_TIMEOUT_S = 30.0

# A peer that vanishes without a word is noticed within a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


@dataclass(frozen=True)
class Endpoint:
    url: str
    address: str | tuple[str, int]

    @staticmethod
    def resolve(url: str | None) -> "Endpoint":
        if url is None:
            url = os.environ.get("DSEC_ENDPOINT") or DEFAULT_URL
        address = _parse(url) if isinstance(url, str) else None
        if not address:
            raise InvalidArgument(f"endpoint must be unix://PATH or tcp://HOST:PORT, not {url!r}")
        return Endpoint(url, address)

    def unreachable(self, cause: OSError) -> DSecError:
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
        if isinstance(cause, TimeoutError):
            return Disconnected(
                f"{self.url} did not answer within {CONNECT_TIMEOUT_S:g} s:"
                " check that it is a dsec node, and that no firewall is in the way"
            )
        return Disconnected(f"cannot connect to {self.url}: {cause}")

    def lost(self, cause: Exception | None) -> DSecError:
        reason = cause or "the node closed it"
        return Disconnected(f"the connection to {self.url} was lost: {reason}")


def tune(connected: socket.socket) -> None:
    if connected.family != socket.AF_UNIX:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if option := getattr(socket, name, None):
                connected.setsockopt(socket.IPPROTO_TCP, option, value)


def _parse(url: str) -> str | tuple[str, int] | None:
    if url.startswith("unix://") and "\0" not in url:
        return url.removeprefix("unix://")
    try:
        parts = urlsplit(url)
        if url == f"tcp://{parts.netloc}" and parts.hostname and parts.port and "@" not in url:
            return parts.hostname.encode("idna").decode(), parts.port
    except ValueError:
        pass
    return None
