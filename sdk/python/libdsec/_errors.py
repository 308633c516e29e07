"""Calls that have no result. How a command ended is a result, never one of these."""

import errno
import inspect
import warnings
from typing import Literal, TypeVar

Blame = Literal["platform", "workload", "caller"]


class DSecError(Exception):
    """A call that has no result."""

    blame: Blame = "platform"
    """The platform's (drop or retry the sample), the workload's (score it) or the caller's."""
    retryable: bool = False
    """Whether the same call can succeed later."""


E = TypeVar("E", bound=DSecError)


def blamed(blame: Blame, error: E) -> E:
    error.blame = blame
    return error


class InvalidArgument(DSecError):
    """A value is of the wrong type, out of range or malformed."""

    blame = "caller"


class ImageNotFound(DSecError):
    """The node's store has no image of that name."""

    blame = "caller"


class BadImage(DSecError):
    """A stored layer of the image is damaged."""


class UnknownUser(DSecError):
    """The sandbox has no such user or group."""

    blame = "caller"


class SandboxNotFound(DSecError):
    """The sandbox was stopped, its time to live ran out, or it never existed."""

    blame = "caller"


class SandboxLost(DSecError):
    """The sandbox has died, or may have seen a fault. Repeat the rollout in a new one."""


class BootFailed(DSecError):
    """A full VM's disk did not boot. The message has its console's last lines."""

    blame = "caller"

    screenshot: bytes | None = None
    """Its last screen, as a PNG."""


class StartFailed(DSecError):
    """A service of a group ended, or did not get healthy. The message has its last output."""

    blame = "caller"


class CheckpointNotFound(DSecError):
    """The checkpoint was removed, has expired, or has ended with its sandbox."""

    blame = "caller"


class CheckpointFailed(DSecError):
    """A process, which the message names, cannot be saved. The sandbox runs on."""

    blame = "workload"


class BadCheckpoint(DSecError):
    """The checkpoint is damaged, or is for another kind of processor or a newer release."""


class SessionNotFound(DSecError):
    """The persistent shell was closed."""

    blame = "caller"


class KeyConflict(DSecError):
    """The key was used for another request."""

    blame = "caller"


class ResultExpired(DSecError):
    """The key's command has run, but the node no longer keeps its output."""


class Forbidden(DSecError):
    """The token, or a worker's socket, does not reach that far."""

    blame = "caller"


class Overloaded(DSecError):
    """The node had no capacity within the timeout, or has too many calls at once."""

    retryable = True


class QuotaExceeded(Overloaded):
    """The project, or one above it, has no room for the sandbox."""


class DiskFull(DSecError):
    """The node's own disk is full, or a copy has no room in this machine's `TMPDIR`."""

    retryable = True


class Unavailable(DSecError):
    """The node cannot be reached, or the connection was lost. A command may have had effects."""

    retryable = True


class Disconnected(Unavailable):
    """The connection was lost under a call that cannot be repeated, such as a `Process`'s.

    Any other call is repeated after this failure, and after no other.
    """


class HungUp(Disconnected):
    """It had taken the connection, as an engine does that then dies."""


class Unauthenticated(DSecError):
    """The token is missing or wrong, or this user may not open the node's socket."""

    blame = "caller"


class Unsupported(DSecError):
    """The node or its host lacks the feature."""

    blame = "caller"


class FileError(DSecError, OSError):
    """A path could not be read or written. Also the `OSError` that fits its `errno`."""

    blame = "workload"


class FileNotFound(FileError, FileNotFoundError): ...


class FileExists(FileError, FileExistsError): ...


class PermissionDenied(FileError, PermissionError): ...


class IsADirectory(FileError, IsADirectoryError): ...


class NotADirectory(FileError, NotADirectoryError): ...


class ServiceError(DSecError, ConnectionError):
    """A service inside a sandbox gave no good answer: the sandbox's doing, as `errno` tells."""

    blame = "workload"


class BuildFailed(Exception):
    """A Dockerfile is wrong, or one of its commands failed. Not a `DSecError`.

    `exit_code` and `output`, the last 8 KiB of both streams, are those of a `RUN`.
    """

    def __init__(self, message: str, line: int, exit_code: int | None, output: bytes) -> None:
        super().__init__(message, line, exit_code, output)
        self.line = line
        self.exit_code = exit_code
        self.output = output

    def __str__(self) -> str:
        return f"{self.args[0]}\n{self.output.decode(errors='replace')}".rstrip()


class DSecWarning(UserWarning):
    """Something that was asked for is not in force."""


_BY_CODE: dict[str | None, type[DSecError]] = {
    "BadCheckpoint": BadCheckpoint,
    "BadImage": BadImage,
    "BootFailed": BootFailed,
    "CheckpointFailed": CheckpointFailed,
    "CheckpointNotFound": CheckpointNotFound,
    "DiskFull": DiskFull,
    "Forbidden": Forbidden,
    "ImageNotFound": ImageNotFound,
    "InvalidArgument": InvalidArgument,
    "KeyConflict": KeyConflict,
    "Overloaded": Overloaded,
    "QuotaExceeded": QuotaExceeded,
    "ResultExpired": ResultExpired,
    "SandboxLost": SandboxLost,
    "SandboxNotFound": SandboxNotFound,
    "SessionNotFound": SessionNotFound,
    "StartFailed": StartFailed,
    "Unauthenticated": Unauthenticated,
    "Unavailable": Unavailable,
    "UnknownUser": UnknownUser,
    "Unsupported": Unsupported,
}

# Only those about paths. A sandbox picks the number, and must not be able to raise what the caller
# takes for its own timeout or broken pipe.
_BY_ERRNO: dict[int, type[FileError]] = {
    errno.EACCES: PermissionDenied,
    errno.EEXIST: FileExists,
    errno.EISDIR: IsADirectory,
    errno.ENOENT: FileNotFound,
    errno.ENOTDIR: NotADirectory,
    errno.EPERM: PermissionDenied,
}


def from_fault(
    code: str | None,
    message: str,
    retryable: bool,
    number: int,
    is_loss: bool = False,
    blame: Blame = "platform",
) -> DSecError:
    """Called by the native module. `code` is None if it is newer than this build.

    `is_loss` says that a gateway has lost its connection to the node.
    """
    error: DSecError
    if code == "File":
        error = _BY_ERRNO.get(number, FileError)(number, message)
    elif code == "Service":
        error = ServiceError(number, message)
    elif is_loss:
        error = Disconnected(message)
    else:
        error = _BY_CODE.get(code, DSecError)(message)
    error.retryable = retryable
    return blamed(blame, error)


def warn(message: str) -> None:
    """Points at the user's line, which is further up the stack in `libdsec.sync`."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("libdsec."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DSecWarning, stacklevel=level)
