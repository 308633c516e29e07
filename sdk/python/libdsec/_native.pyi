from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, TypeAlias, final

from ._errors import DSecError
from ._types import (
    DSecContainerRunArgs,
    DSecFnCallArgs,
    DSecFullVMRunArgs,
    DSecMicroVMRunArgs,
    Status,
)

__all__ = [
    "CHUNK_BYTES",
    "DEFAULT_OUTPUT_BYTES",
    "MAX_FNCALL_DATA_BYTES",
    "MAX_FNCALL_FILES",
    "MAX_FORKS",
    "MAX_READ_FILE_BYTES",
    "MAX_SCREENSHOT_BYTES",
    "MAX_SECONDS",
    "Build",
    "Chunk",
    "Connected",
    "Console",
    "Done",
    "EndOfInput",
    "Exit",
    "Forwarder",
    "Image",
    "Info",
    "Mux",
    "Opened",
    "Part",
    "Pausing",
    "Request",
    "Started",
    "Stepped",
    "Stopped",
    "pack",
    "unpack",
]

CHUNK_BYTES: int
DEFAULT_OUTPUT_BYTES: int
MAX_FNCALL_DATA_BYTES: int
MAX_FNCALL_FILES: int
MAX_FORKS: int
MAX_READ_FILE_BYTES: int
MAX_SCREENSHOT_BYTES: int
MAX_SECONDS: float

@final
class Build:
    def __new__(
        cls,
        context: str | PathLike[str],
        name: str,
        dockerfile: str | PathLike[str] | None,
        build_args: Mapping[str, str] | None,
        target: str | None,
        no_cache: bool,
        network_rules: Mapping[str, bool] | None,
    ) -> Build: ...
    def run(self, endpoint: str, token: str | None) -> str: ...
    def cancel(self) -> None: ...

@final
class Chunk:
    is_stderr: bool
    data: bytes

@final
class Connected: ...

@final
class Console:
    data: bytes
    end: int

@final
class Done: ...

@final
class EndOfInput: ...

@final
class Exit:
    status: Status
    exit_code: int
    duration_s: float
    truncated: bool
    shell_replaced: bool
    pids_limit_reached: bool

@final
class Forwarder:
    def __new__(
        cls, endpoint: str, token: str | None, sandbox: str, port: int, local_port: int
    ) -> Forwarder: ...
    @property
    def port(self) -> int: ...
    def close(self) -> None: ...

@final
class Image:
    name: str

@final
class Info:
    fields: dict[str, Any]
    boot: tuple[bool, bool, int | None, str | None] | None

@final
class Opened:
    number: int

@final
class Part:
    @property
    def kind(self) -> str: ...
    @property
    def path(self) -> str | None: ...
    @staticmethod
    def stdin() -> Part: ...
    @staticmethod
    def file(path: str) -> Part: ...

@final
class Pausing:
    count: int
    reclaimed_bytes: int
    resident_bytes: int
    has_swap: bool

@final
class Started:
    job: int

@final
class Stepped:
    fields: dict[str, Any]
    refusals: list[tuple[Any, str, int, float]]
    exit: Exit | None
    max_output_bytes: int

@final
class Stopped:
    count: int

_Reply: TypeAlias = (
    Chunk
    | Connected
    | Console
    | Done
    | EndOfInput
    | Exit
    | Image
    | Info
    | Opened
    | Part
    | Pausing
    | Started
    | Stepped
    | Stopped
    | DSecError
)

@final
class Request:
    @staticmethod
    def create(args: DSecContainerRunArgs, timeout: float | None) -> Request: ...
    @staticmethod
    def create_microvm(args: DSecMicroVMRunArgs, timeout: float | None) -> Request: ...
    @staticmethod
    def create_fullvm(args: DSecFullVMRunArgs, timeout: float | None) -> Request: ...
    @staticmethod
    def screenshot(sandbox: str) -> Request: ...
    @staticmethod
    def type_text(sandbox: str, text: str) -> Request: ...
    @staticmethod
    def press_keys(sandbox: str, keys: Sequence[str]) -> Request: ...
    @staticmethod
    def move_pointer(sandbox: str, x: int, y: int, holding: Sequence[str]) -> Request: ...
    @staticmethod
    def read_console(sandbox: str, offset: int, until: bytes | None, timeout: float) -> Request: ...
    @staticmethod
    def write_console(sandbox: str, data: bytes) -> Request: ...
    @staticmethod
    def fork(sandbox: str, count: int, timeout: float | None) -> Request: ...
    def identify(self, key: str | None, made_up: str) -> None: ...
    @property
    def outlives_client(self) -> bool: ...
    def digest_stdin(self, data: bytes) -> None: ...
    @staticmethod
    def inspect(id: str) -> Request: ...
    @staticmethod
    def stop(sandbox: str) -> Request: ...
    @staticmethod
    def list(labels: Mapping[str, str] | None) -> Request: ...
    @staticmethod
    def stop_matching(labels: Mapping[str, str]) -> Request: ...
    @staticmethod
    def pause(sandbox: str) -> Request: ...
    @staticmethod
    def pause_matching(labels: Mapping[str, str]) -> Request: ...
    @staticmethod
    def resume(sandbox: str) -> Request: ...
    @staticmethod
    def set_network_rules(sandbox: str, rules: Mapping[str, bool]) -> Request: ...
    @staticmethod
    def read_trajectory(id: str) -> Request: ...
    @staticmethod
    def exec(
        sandbox: str,
        command: str | Sequence[str],
        timeout: float | None,
        cwd: str | None,
        env: Mapping[str, str] | None,
        user: str | None,
        max_output_bytes: int,
        shell: bool,
        stdin: bool,
    ) -> Request: ...
    def streamed(self) -> None: ...
    def on_terminal(self, size: tuple[int, int]) -> None: ...
    def in_session(self, number: int) -> None: ...
    @staticmethod
    def resize(sandbox: str, job: int, rows: int, columns: int) -> Request: ...
    @staticmethod
    def open_session(
        sandbox: str, cwd: str | None, env: Mapping[str, str] | None, user: str | None
    ) -> Request: ...
    @staticmethod
    def close_session(sandbox: str, session: int) -> Request: ...
    @staticmethod
    def connect(sandbox: str, port: int) -> Request: ...
    @staticmethod
    def fncall(args: DSecFnCallArgs, timeout: float | None) -> Request: ...
    @staticmethod
    def pack_diff(sandbox: str, name: str, paths: Sequence[str] | None) -> Request: ...
    @staticmethod
    def signal(sandbox: str, job: int, number: int) -> Request: ...
    @staticmethod
    def read_file(sandbox: str, path: str, user: str | None) -> Request: ...
    @staticmethod
    def write_file(sandbox: str, path: str, user: str | None, mode: int | None) -> Request: ...
    @staticmethod
    def download(sandbox: str, path: str, user: str | None) -> Request: ...
    @staticmethod
    def upload(sandbox: str, path: str, user: str | None) -> Request: ...

@final
class Mux:
    def __new__(cls, token: str | None) -> Mux: ...
    def open(self, request: Request) -> int: ...
    def can_send(self, call: int) -> bool: ...
    def send(self, call: int, piece: bytes | Part | None) -> None: ...
    def confirm(self, call: int) -> None: ...
    def cancel(self, call: int) -> None: ...
    def consumed(self, call: int, cost: int) -> None: ...
    def take_outgoing(self) -> bytes: ...
    def receive(self, bytes: bytes) -> list[tuple[int, _Reply | None, int | None]]: ...

def pack(local: str | PathLike[str], spool: str) -> None: ...
def unpack(spool: str, local: str | PathLike[str]) -> None: ...
