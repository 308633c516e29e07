"""Small file systems of a test's own, which it may fill."""

from contextlib import contextmanager, suppress

from .node import run


@contextmanager
def small_disk(path, size):
    path.mkdir(parents=True)
    run(["mount", "-t", "tmpfs", "-o", f"size={size},mode=700", "small", path])
    try:
        yield path
    finally:
        run(["umount", "--lazy", path])


def fill(folder):
    with suppress(OSError), (folder / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 16))
