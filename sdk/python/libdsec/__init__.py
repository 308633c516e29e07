"""Sandboxes on a dsec node, for asyncio. `libdsec.sync` offers the same without `await`."""

from ._client import DSecClient
from ._errors import (
    BadImage,
    BuildFailed,
    DiskFull,
    DSecError,
    DSecWarning,
    FileError,
    ImageNotFound,
    InvalidArgument,
    Overloaded,
    SandboxLost,
    SandboxNotFound,
    Unauthenticated,
    Unavailable,
    UnknownUser,
    Unsupported,
)
from ._process import Process
from ._sandbox import Sandbox
from ._types import DSecContainerRunArgs, Output, Result, SandboxInfo

__all__ = [
    "BadImage",
    "BuildFailed",
    "DSecClient",
    "DSecContainerRunArgs",
    "DSecError",
    "DSecWarning",
    "DiskFull",
    "FileError",
    "ImageNotFound",
    "InvalidArgument",
    "Output",
    "Overloaded",
    "Process",
    "Result",
    "Sandbox",
    "SandboxInfo",
    "SandboxLost",
    "SandboxNotFound",
    "Unauthenticated",
    "Unavailable",
    "UnknownUser",
    "Unsupported",
]
