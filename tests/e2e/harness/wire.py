"""A connection with no client on it, for saying what the SDK would not."""

import socket
from contextlib import contextmanager

from libdsec._native import Mux

from .timing import PATIENCE_S


class Wire:
    def __init__(self, connected):
        self.socket = connected
        self.mux = Mux(None)

    def flush(self):
        self.socket.sendall(self.mux.take_outgoing())

    def messages(self):
        """What the node sends, until it hangs up."""
        while data := self._read():
            yield from (message for _, message, _ in self.mux.receive(data))

    def _read(self):
        try:
            return self.socket.recv(1 << 16)
        except ConnectionResetError:
            return b""


@contextmanager
def connect(node, greet=True):
    with socket.socket(socket.AF_UNIX) as connected:
        connected.settimeout(PATIENCE_S)
        connected.connect(str(node.door))
        wire = Wire(connected)
        if greet:
            wire.flush()
            next(wire.messages())
        yield wire
