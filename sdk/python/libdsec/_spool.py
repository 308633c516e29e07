"""The temporary file that a copy passes through."""

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import NamedTemporaryFile
from typing import IO

from ._errors import DiskFull, DSecError


@contextmanager
def spool_file() -> Iterator[IO[bytes]]:
    """Its failures are the platform's, and must not pass for a file that the sandbox lacks."""
    try:
        with NamedTemporaryFile(prefix="dsec-") as spool:
            yield spool
    except DSecError:
        raise
    except OSError as error:
        raise DiskFull(f"cannot use a temporary file in TMPDIR: {error}") from error
