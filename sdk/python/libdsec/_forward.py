"""A port of this machine that leads into a sandbox."""

from __future__ import annotations

from ._native import Forwarder


class Forward:
    """Listens on 127.0.0.1, on a thread, until it is closed or its `with` block ends."""

    def __init__(self, forwarder: Forwarder) -> None:
        self._forwarder = forwarder

    def __repr__(self) -> str:
        return f"<Forward from 127.0.0.1:{self.port}>"

    def __enter__(self) -> Forward:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def port(self) -> int:
        """The one to connect to."""
        return self._forwarder.port

    def close(self) -> None:
        """Also breaks the connections that are open."""
        self._forwarder.close()
