"""Sandboxes on a dsec node, for asyncio. `libdsec.sync` offers the same without `await`."""

from ._client import DSecClient
from ._errors import (
    BadImage,
    BuildFailed,
    DiskFull,
    DSecError,
    DSecWarning,
    FileError,
    Forbidden,
    ImageNotFound,
    InvalidArgument,
    KeyConflict,
    Overloaded,
    SandboxLost,
    SandboxNotFound,
    ServiceError,
    SessionNotFound,
    Unauthenticated,
    Unavailable,
    UnknownUser,
    Unsupported,
)
from ._http import HttpResponse
from ._process import Process
from ._sandbox import Sandbox
from ._session import Session
from ._types import (
    DSecContainerRunArgs,
    DSecFnCallArgs,
    FnCallResult,
    Output,
    Paused,
    Result,
    SandboxInfo,
    Step,
)

__all__ = [
    "BadImage",
    "BuildFailed",
    "DSecClient",
    "DSecContainerRunArgs",
    "DSecError",
    "DSecFnCallArgs",
    "DSecWarning",
    "DiskFull",
    "FileError",
    "FnCallResult",
    "Forbidden",
    "HttpResponse",
    "ImageNotFound",
    "InvalidArgument",
    "KeyConflict",
    "Output",
    "Overloaded",
    "Paused",
    "Process",
    "Result",
    "Sandbox",
    "SandboxInfo",
    "SandboxLost",
    "SandboxNotFound",
    "ServiceError",
    "Session",
    "SessionNotFound",
    "Step",
    "Unauthenticated",
    "Unavailable",
    "UnknownUser",
    "Unsupported",
]
