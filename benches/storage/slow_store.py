"""Shows a folder through FUSE with the bandwidth and latency of a shared store, and counts reads.

Usage: python -m benches.storage.slow_store FOLDER MOUNT_POINT READY_FILE BYTES_PER_S LATENCY_S
"""

import errno
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

#: An xattr of the mount's root.
READ_BYTES = "user.read_bytes"

STAT_FIELDS = ("st_mode", "st_nlink", "st_uid", "st_gid", "st_size")
TIME_FIELDS = ("st_atime", "st_mtime", "st_ctime")


class Link:
    """Requests wait out their latency side by side, and share the bandwidth in turn."""

    def __init__(self, bytes_per_s: float, latency_s: float) -> None:
        self.bytes_per_s, self.latency_s = bytes_per_s, latency_s
        self.lock = threading.Lock()
        self.free_at = 0.0

    def carry(self, size_bytes: int = 0) -> None:
        now = time.monotonic()
        with self.lock:
            self.free_at = max(self.free_at, now) + size_bytes / self.bytes_per_s
            arrival = self.free_at + self.latency_s
        time.sleep(arrival - now)


class SlowStore:
    """The operations of libfuse, on paths beneath `folder`."""

    use_ns = True

    def __init__(self, folder: str, link: Link, ready: Path) -> None:
        self.folder, self.wire, self.ready = folder, link, ready
        self.read_bytes = 0

    def remote(self, operation: Callable[..., Any], path: str, *arguments: Any) -> Any:
        self.wire.carry()
        return operation(self.folder + path, *arguments)

    def init(self, path: str) -> None:
        self.ready.touch()

    def getattr(self, path: str | None, handle: int | None = None) -> dict[str, int]:
        status = os.fstat(handle) if handle else self.remote(os.lstat, str(path))
        times = {field: getattr(status, f"{field}_ns") for field in TIME_FIELDS}
        return {field: getattr(status, field) for field in STAT_FIELDS} | times

    def getxattr(self, path: str, name: str, position: int = 0) -> bytes:
        if name != READ_BYTES:
            raise OSError(errno.ENODATA, name)
        return str(self.read_bytes).encode()

    def readdir(self, path: str, handle: int) -> list[str]:
        return [".", "..", *self.remote(os.listdir, path)]

    def open(self, path: str, flags: int) -> Any:
        return self.remote(os.open, path, flags & ~os.O_DIRECT)

    def create(self, path: str, mode: int, flags: int = os.O_RDWR) -> Any:
        return self.remote(os.open, path, flags | os.O_CREAT, mode)

    def read(self, path: str, size: int, offset: int, handle: int) -> bytes:
        data = os.pread(handle, size, offset)
        with self.wire.lock:
            self.read_bytes += len(data)
        self.wire.carry(len(data))
        return data

    def write(self, path: str, data: bytes, offset: int, handle: int) -> int:
        self.wire.carry(len(data))
        return os.pwrite(handle, data, offset)

    def release(self, path: str, handle: int) -> None:
        os.close(handle)

    def mkdir(self, path: str, mode: int) -> None:
        self.remote(os.mkdir, path, mode)

    def rmdir(self, path: str) -> None:
        self.remote(os.rmdir, path)

    def unlink(self, path: str) -> None:
        self.remote(os.unlink, path)

    def rename(self, old: str, new: str) -> None:
        self.remote(os.rename, old, self.folder + new)

    def link(self, new: str, old: str) -> None:
        self.remote(os.link, old, self.folder + new)

    def truncate(self, path: str, length: int, handle: int | None = None) -> None:
        self.remote(os.truncate, path, length)

    def utimens(self, path: str, times: tuple[int, int] | None = None) -> None:
        self.remote(os.utime, path)


def main() -> None:
    # Imported here, since it loads libfuse.
    import mfusepy  # type: ignore[import-untyped]

    folder, mount_point, ready, bytes_per_s, latency_s = sys.argv[1:]
    link = Link(float(bytes_per_s), float(latency_s))
    store: Any = SlowStore(os.path.abspath(folder), link, Path(ready))
    # With direct I/O the kernel neither caches nor reads ahead, so every read is the node's own.
    mfusepy.FUSE(store, mount_point, foreground=True, direct_io=True, max_threads=64)


if __name__ == "__main__":
    main()
