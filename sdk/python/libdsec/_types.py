"""The plain values that go into calls and come out of them.

A sandbox's option is a field of its `RunArgs`, and of `SandboxInfo`. Each travels in the schema's
field of the same name, or of the name that `_WIRE_NAMES` gives.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cache
from os import PathLike
from typing import Any, ClassVar, Literal, NamedTuple

from ._errors import DSecError
from ._native import DEFAULT_OUTPUT_BYTES

Status = Literal["exited", "signaled", "timed_out", "out_of_memory", "waiting", "running"]
Action = Literal["run", "interact", "send", "send_eof", "interrupt", "wait", "kill", "other"]
ComposeFile = str | PathLike[str] | Mapping[str, Any]
Button = Literal["left", "middle", "right", "wheel_up", "wheel_down"]

_WIRE_NAMES = {
    "container_image": "image",
    "created_at": "created_unix_s",
    "init_user": "user",
    "stop_timeout": "stop_timeout_s",
    "ttl_paused_stop": "ttl_paused_stop_s",
    "ttl_running_stop": "ttl_running_stop_s",
    "vm_image": "image",
}


class _Table:
    """A dataclass that stands for a table of the schema."""

    @classmethod
    @cache
    def _wire_names(cls) -> list[tuple[str, str]]:
        """Each field's name here and there, but for those that a user's subclass has added."""
        own: Any = next(base for base in cls.__mro__ if base.__module__ == __name__)
        return [(each.name, _WIRE_NAMES.get(each.name, each.name)) for each in fields(own)]


@dataclass(frozen=True, kw_only=True)
class RunArgs(_Table):
    """The options that every backend has. What is left out takes the image's or node's default."""

    _backend: ClassVar[str]

    memory_limit_mb: int | None = None
    cpu_cores_limit: float | None = None
    ttl_running_stop: float | None = None
    """The seconds that it may be idle before it is stopped."""
    network_rules: Mapping[str, bool] | None = None
    """Services, domains and ranges of addresses, each allowed or denied. All else is denied."""
    init_user: str | None = None
    """Whom commands and file calls act as: `name`, `uid` or `user:group`."""
    env: Mapping[str, str] | None = None
    workdir: str | None = None
    labels: Mapping[str, str] | None = None
    disk_limit_mb: int | None = None
    pids_limit: int | None = None
    ttl_paused_stop: float | None = None
    """The seconds that it may be paused before it is stopped."""
    latency_sensitive: bool = False
    """Whether it goes before other sandboxes when cores are short."""


@dataclass(frozen=True)
class HealthCheck:
    """As Docker's, with times in seconds. What is left out is the image's."""

    test: str | Sequence[str]
    """A script or a program, which exits with 0 once the main process is healthy."""
    _: KW_ONLY
    interval: float | None = None
    timeout: float | None = None
    retries: int | None = None
    start_period: float | None = None
    start_interval: float | None = None


@dataclass(frozen=True)
class _LayeredRunArgs(RunArgs):
    container_image: str
    _: KW_ONLY
    workspace: str | None = None
    """An image whose layers go over those of `container_image`."""
    toolkits: Sequence[str] | None = None
    """Images whose layers go over the workspace, in order."""
    worker: bool = False
    """Whether a client inside it may make sandboxes of its own."""
    protected_paths: Mapping[str, Literal["read_only", "unreadable"]] | Sequence[str] | None = None
    """What no command can change, or read, while file calls still can. A list is read-only."""
    entrypoint: Sequence[str] | None = None
    """In place of the image's, which otherwise runs. `[]` turns that off."""
    command: Sequence[str] | None = None
    """Starts a main process, even with no entrypoint. `[]` stands for the image's `CMD`."""
    health_check: HealthCheck | None = None
    stop_signal: str | None = None
    stop_timeout: float | None = None
    """The seconds that `stop` gives the main process after its stop signal."""
    restart: str | None = None
    """`no`, `always`, `on-failure` or `on-failure:N`."""


@dataclass(frozen=True)
class DSecContainerRunArgs(_LayeredRunArgs):
    """The container to make."""

    _backend = "container"

    _: KW_ONLY
    allow_namespaces: bool = False
    """Whether programs may make user namespaces, as browsers do."""
    gpus: int = 0
    """It has them alone, for as long as it lives."""


@dataclass(frozen=True)
class DSecMicroVMRunArgs(_LayeredRunArgs):
    """The microVM to make, from the same images as a container. It cannot be a worker."""

    _backend = "microvm"

    _: KW_ONLY
    privileged: bool = False
    """Whether root is the guest's real root, so that Docker runs in it."""


@dataclass(frozen=True)
class DSecFullVMRunArgs(RunArgs):
    """The full VM to boot. `disk_limit_mb` bounds what it may write over its image."""

    _backend = "fullvm"

    vm_image: str
    """An image that was imported from a disk, or packed from a full VM."""
    _: KW_ONLY
    agent: bool = True
    """Whether the disk has dsec's agent. Without it there are no commands and no files."""
    uefi: bool = False
    """In place of a BIOS."""
    ready_port: int | None = None
    """It has booted only once this port of its network card takes a connection."""
    ready_text: str | None = None
    """It has booted only once its serial console has shown this."""


@dataclass(frozen=True)
class DSecFnCallArgs:
    """The program to run. A limit that is left out takes the node's default."""

    container_image: str
    code: str
    _: KW_ONLY
    language: str = "python"
    """A name in the node's language table."""
    stdin: bytes | str | None = None
    files: Mapping[str, bytes | str] | None = None
    """Written before the first step, by their paths in the work folder."""
    fetch_files: Sequence[str] = ()
    """Paths in the work folder, to be read after the last step."""
    compile_timeout: float | None = None
    queue_timeout: float | None = None
    """The seconds that it may wait to start, which count against no other timeout."""
    memory_limit_mb: int | None = None
    compile_memory_limit_mb: int | None = None
    cpu_cores_limit: float | None = None
    pids_limit: int | None = None
    max_output_bytes: int = DEFAULT_OUTPUT_BYTES
    gpus: int = 0
    """Its run gets them, once it has compiled. It shares them with other calls."""
    gpu_exclusive: bool = False
    """Whether it has them alone, as timing needs."""


@dataclass(frozen=True, kw_only=True)
class SandboxInfo(_Table):
    """A sandbox as the node sees it, with the limits that are in force."""

    id: str
    backend: str
    emulated: bool
    """Whether it is a VM on an emulated processor, which is many times slower."""
    image: str
    workspace: str | None
    toolkits: tuple[str, ...]
    state: str
    labels: Mapping[str, str]
    created_at: float
    """Seconds since the Unix epoch."""
    memory_limit_mb: int
    cpu_cores_limit: float
    pids_limit: int
    disk_limit_mb: int
    ttl_running_stop: float
    ttl_paused_stop: float
    latency_sensitive: bool
    worker: bool
    network_rules: Mapping[str, bool]
    address: str | None
    """By which another sandbox's rules can name it, once it has had a rule of its own."""
    protected_paths: Mapping[str, Literal["read_only", "unreadable"]]
    running_calls: int
    warnings: tuple[str, ...]
    """What was asked for and is not in force."""
    project: str = "default"
    allow_namespaces: bool = False
    privileged: bool = False
    gpus: int = 0
    command: tuple[str, ...] = ()
    """All that its main process runs, with the entrypoint."""
    main_exit_code: int | None = None
    """Once that has ended."""
    group: str | None = None
    """The id of the group that it is, or is in."""
    service: str | None = None
    """Its name in that group."""
    parent: str | None = None
    """Of a fork or a restore, the id of the sandbox that it is a copy of."""

    @classmethod
    def _from_wire(cls, values: Mapping[str, Any]) -> "SandboxInfo":
        return cls(**{name: values[wire_name] for name, wire_name in cls._wire_names()})


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a command did."""

    stdout: bytes
    stderr: bytes
    exit_code: int
    """128 + n after signal n, and -1 while it has not ended."""
    status: Status
    """Only a session's interactive command can be `"waiting"` for input, or still `"running"`."""
    truncated: bool
    """Whether the middle of either stream was left out."""
    duration: float
    """Seconds on the wall clock, outside pauses."""
    # Results that differ only in these measurements are equal.
    cpu_seconds: float = field(default=0.0, compare=False)
    stalled_seconds: float = field(default=0.0, compare=False)
    """For how long the platform held it back. Its timeout did not count that."""
    max_rss_bytes: int = field(default=0, compare=False)
    """Of its largest process."""
    shell_replaced: bool = False
    """Whether a session's shell ended, so that its next command gets a new one."""
    pids_limit_reached: bool = False
    """Whether a function call was refused a process or a thread."""
    shared_gpu: bool = field(default=False, compare=False)
    """Whether another function call had one of its GPUs meanwhile."""

    @property
    def text(self) -> str:
        """`stdout` as UTF-8, with U+FFFD for what is not."""
        return self.stdout.decode(errors="replace")


@dataclass(frozen=True, kw_only=True)
class FnCallResult(Result):
    """What a function call did. The fields of `Result` are those of the last step that ran."""

    compile: Result | None
    """None if the language has no such step."""
    run: Result | None
    """None if the compile step failed."""
    files: dict[str, bytes]
    """Those of `fetch_files` that were regular files."""


@dataclass(frozen=True)
class Refusal:
    """Something that a sandbox tried and was not let to do."""

    kind: Literal["connection", "lookup", "system_call", "limit", "other"]
    target: str
    """What was tried, in printable ASCII, or `(others)` for all that there was no room to name."""
    count: int
    at: float
    """The first time, in seconds since the Unix epoch."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """One command of a trajectory. With neither `result` nor `error`, it is still running."""

    number: int
    """Rises from 1 in the order that the commands were started."""
    started_at: float
    """Seconds since the Unix epoch."""
    key: str | None
    script: str | None
    argv: tuple[str, ...] | None
    path: str | None = None
    """In place of both, for a write or an upload that has a key."""
    cwd: str | None
    env: Mapping[str, str]
    user: str | None
    session: int | None
    """The same for the commands of one persistent shell."""
    action: Action = "run"
    """For a call on a session's interactive command, the name of the call."""
    input: str | None = None
    """What a `send` typed."""
    merge_output: bool = False
    timeout: float | None
    result: Result | None
    error: DSecError | None
    """What its call raised."""
    incomplete: bool
    """Whether the node lacks its output, or has only the start of a long command."""
    refusals: tuple[Refusal, ...] = ()
    """What the sandbox was refused from the start of this command to that of the next."""


@dataclass(frozen=True, kw_only=True)
class Paused:
    """What a pause achieved, summed over its sandboxes."""

    count: int
    reclaimed_bytes: int
    resident_bytes: int
    """What they still hold in memory."""
    has_swap: bool
    """Without swap, only cached files can be reclaimed."""


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The files, processes and sessions of a sandbox or a group, as of one instant."""

    id: str
    sandbox: str
    """The id of the sandbox or the group."""
    parent: str | None
    """The checkpoint that its sandbox had last taken, or had last been brought back to."""
    created_at: float
    has_processes: bool
    """Whether anything was running."""
    expires_at: float | None
    """Of a durable one. Any other ends with its sandbox."""
    stored_bytes: int
    """What it added to the store."""

    @property
    def durable(self) -> bool:
        return self.expires_at is not None


@dataclass(frozen=True, kw_only=True)
class ImageInfo:
    """An image in the store. Times are Unix times."""

    name: str
    size_bytes: int
    stored_bytes: int
    """What its layers take in the store, compressed. Images may share layers."""
    layers: tuple[str, ...]
    """Their digests, lowest first."""
    labels: dict[str, str]
    created_at: float
    last_used_at: float | None
    """On any node. None if it has never been used."""
    in_use: bool
    """Whether a live or paused sandbox, or a function call, uses it."""
    ttl: float | None
    """Its name is removed once it has been unused for so many seconds."""
    shared: bool
    """It is the operator's, so the project cannot remove it, and sees only its own uses of it."""


@dataclass(frozen=True, kw_only=True)
class Pruned:
    """What `prune_images` removed."""

    images: list[ImageInfo]
    freed_bytes: int
    """Of their layers. Nodes free later what a sandbox or another node still holds."""


@dataclass(frozen=True, kw_only=True)
class Mark:
    """A place in a trajectory where the state was saved or replaced, or where it came from."""

    kind: Literal["fork", "restore", "checkpoint", "rollback", "move", "other"]
    after_step: int
    """The number of the last step that had begun by then, or 0."""
    at: float
    checkpoint: str | None
    """The one that it took, or that it was made from or brought back to."""
    parent: str | None
    """Of a fork or a restore, the sandbox that it is a copy of. Of a checkpoint, its parent."""
    node: str | None
    """The node that it has moved to."""


class Output(NamedTuple):
    """A piece of a running command's output. It may end inside a line or a character."""

    stream: Literal["stdout", "stderr"]
    data: bytes


class ConsoleOutput(NamedTuple):
    """A part of what a serial console has shown."""

    data: bytes
    end: int
    """The `offset` at which to read on."""
