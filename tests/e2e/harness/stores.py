"""A store of a test's own, which it may damage or stall."""

import ctypes
import errno
import hashlib
import json
import os
import random
import struct
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

from . import tars
from .node import binary, run

CHUNK = 256 << 10


def import_layer(node, name):
    """One that `make` has unpacked from packages. The lab sees it where the host has it."""
    node.cli("image", "import", Path(__file__).parents[3] / ".cache" / f"{name}.tar", name)


def noise(seed, size):
    """Bytes that do not compress."""
    return random.Random(seed).randbytes(size)


def md5(data):
    return hashlib.md5(data).hexdigest()


class Store:
    """Starts with the image `debian`, as no node has seen it."""

    def __init__(self, site, folder):
        self.path = folder / "store"
        self.site = SimpleNamespace(**vars(site) | {"store": self.path})
        for part in "layers", "images/default", "tmp", "condemned":
            (self.path / part).mkdir(parents=True)
        for name in "store.json", "images/default/debian.json":
            (self.path / name).write_bytes((site.store / name).read_bytes())
        os.link(site.store / "layers" / self.digest("debian"), self.blob("debian"))

    def add(self, name, files):
        """Makes an image of Debian and one more layer."""
        tar = tars.write(self.path.parent / "layer.tar", [tars.file(*f) for f in files.items()])
        run([binary(), "image", "import", "--store", self.path, tar, name])
        record = self.record(name)
        record["layers"][:0] = self.record("debian")["layers"]
        self._record_path(name).write_text(json.dumps(record))

    def record(self, name):
        return json.loads(self._record_path(name).read_text())

    def digest(self, name):
        """Of the image's top layer."""
        return self.record(name)["layers"][-1]["digest"]

    def blob(self, name):
        return self.path / "layers" / self.digest(name)

    def _record_path(self, name):
        return self.path / "images/default" / f"{name}.json"


def flip_byte(path, offset):
    with path.open("r+b") as file:
        [byte] = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte ^ 0xFF]), offset)


class Gate:
    """A FUSE server of one file, whose reads wait while it is shut."""

    FORGET, GETATTR, OPEN, READ, INIT = 2, 3, 14, 15, 26

    def __init__(self, device, content):
        self.device, self.content = device, content
        self.held, self._is_shut, self._lock = [], False, threading.Lock()

    def shut(self):
        self._is_shut = True

    def open(self):
        with self._lock:
            self._is_shut = False
            while self.held:
                self._reply(*self.held.pop())

    def serve(self):
        with suppress(OSError):
            while request := os.read(self.device, 1 << 20):
                _, operation, unique = struct.unpack_from("<IIQ", request)
                with self._lock:
                    self._answer(operation, unique, request[40:])

    def _answer(self, operation, unique, body):
        if operation == self.INIT:
            read_ahead, asynchronous_reads = 128 << 10, 1
            fields = 7, 31, read_ahead, asynchronous_reads, 1024, 1024, 4096
            self._reply(unique, struct.pack("<4I2HI40x", *fields))
        elif operation == self.GETATTR:
            fields = 3600, 1, len(self.content), 0o100400, 1
            self._reply(unique, struct.pack("<Q8xQQ44xII20x", *fields))
        elif operation == self.OPEN:
            self._reply(unique, bytes(16))
        elif operation == self.READ:
            offset, size = struct.unpack_from("<8xQI", body)
            self.held.append((unique, self.content[offset : offset + size]))
            if not self._is_shut:
                self._reply(*self.held.pop())
        elif operation != self.FORGET:
            self._reply(unique, b"", errno.ENOSYS)

    def _reply(self, unique, data, error=0):
        with suppress(FileNotFoundError):
            os.write(self.device, struct.pack("<IiQ", 16 + len(data), -error, unique) + data)


@contextmanager
def gated(path):
    """Puts a `Gate` over a file, for the nodes that start meanwhile."""
    libc, force_and_detach = ctypes.CDLL(None, use_errno=True), 3
    with open("/dev/fuse", "r+b", buffering=0) as device:
        gate = Gate(device.fileno(), path.read_bytes())
        options = f"fd={device.fileno()},rootmode=100000,user_id=0,group_id=0".encode()
        assert libc.mount(b"gate", bytes(path), b"fuse", 0, options) == 0, ctypes.get_errno()
        server = threading.Thread(target=gate.serve)
        server.start()
        try:
            yield gate
        finally:
            libc.umount2(bytes(path), force_and_detach)
            server.join()
