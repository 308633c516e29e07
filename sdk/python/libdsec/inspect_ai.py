"""The sandbox `dsec` for Inspect AI, which finds this module through an entry point."""

import errno
import hashlib
import os
import shlex
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal, overload

from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUserUnsupportedError,
    is_dockerfile,
    sandboxenv,
)
from pydantic import BaseModel, ConfigDict

from ._client import DSecClient
from ._errors import FileError, InvalidArgument, UnknownUser, Unsupported
from ._harness import CANNOT_EXECUTE, OPEN_NETWORK, build_task_image, not_started
from ._native import MAX_OUTPUT_BYTES
from ._sandbox import Sandbox
from ._types import DSecContainerRunArgs

__all__ = ["DsecConfig", "DsecSandboxEnvironment"]

# What Inspect gives a task under Docker that names no image.
DEFAULT_IMAGE = "python:3.12-bookworm"
LABELS = {"harness": "inspect_ai"}


class DsecConfig(BaseModel):
    """A sample's sandbox, where the name of an image or a Dockerfile is not enough."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    image: str = DEFAULT_IMAGE
    """An image's name, or the path of a Dockerfile."""
    sandbox: dict[str, Any] = {}
    """Further fields of `DSecContainerRunArgs`."""
    build_network_rules: dict[str, bool] = OPEN_NETWORK

    # Inspect keeps configurations in sets.
    def __hash__(self) -> int:
        return hash(self.image)


_built: dict[DsecConfig, str] = {}


@sandboxenv(name="dsec")
class DsecSandboxEnvironment(SandboxEnvironment):
    """One container for each sample.

    A fault is raised as the `DSecError` that it is, which fails the sample. Inspect would show a
    `SandboxUnavailableError` to the model, and go on to score it.
    """

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()
        self.sandbox = sandbox

    @classmethod
    def config_files(cls) -> list[str]:
        # A Compose file must be found to be refused, or the task would run on the wrong image.
        compose = [f"{a}compose.{b}" for a in ("", "docker-") for b in ("yaml", "yml")]
        return [*compose, "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return DsecConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        settings = _resolve(config)
        _run_args(settings, task_name)
        await _client().open()
        if is_dockerfile(settings.image):
            dockerfile, rules = Path(settings.image).absolute(), settings.build_network_rules
            # The store is shared, so the same path on another machine needs another name.
            origin = repr((socket.gethostname(), dockerfile, dockerfile.read_bytes(), rules))
            name = f"inspect/{hashlib.sha256(origin.encode()).hexdigest()[:32]}"
            _built[settings] = await build_task_image(_client(), dockerfile, name, rules)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        args = _run_args(_resolve(config), task_name)
        return {"default": cls(await _client().run_container(args))}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls).sandbox.stop()

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        if id is None:
            await _client().stop(labels=LABELS)
        else:
            await (await _client().attach(id)).stop()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit_bytes = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
        if limit_bytes > MAX_OUTPUT_BYTES:
            limit_bytes, limit = MAX_OUTPUT_BYTES, f"{MAX_OUTPUT_BYTES >> 20} MiB"
        try:
            result = await self.sandbox.run(
                cmd,
                stdin=input,
                cwd=cwd,
                env=env,
                user=user,
                timeout=timeout or None,
                max_output_bytes=limit_bytes,
            )
        except UnknownUser as error:
            raise SandboxUserUnsupportedError(str(error)) from error
        except InvalidArgument as error:
            result = not_started(error)

        stdout, stderr = result.text, result.stderr.decode(errors="replace")
        if result.status == "timed_out":
            message = f"the command timed out after {timeout} s"
            raise SandboxTimeoutError(message, stdout + stderr, reason="command")
        if result.truncated:
            raise OutputLimitExceededError(limit, stdout + stderr)
        if result.exit_code == CANNOT_EXECUTE and cmd:
            denied = os.strerror(errno.EACCES)
            if stderr.startswith(f"dsec: {cmd[0]}: {denied}"):
                raise PermissionError(errno.EACCES, denied, cmd[0])
        return ExecResult(result.exit_code == 0, result.exit_code, stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with _file_errors(file):
            await self.sandbox.write_file(file, contents, user=user)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        limit_bytes = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            with _file_errors(file):
                data = await self.sandbox.read_file(file, user=user, max_bytes=limit_bytes)
        except FileError as error:
            if error.errno != errno.EFBIG:
                raise
            limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
            raise OutputLimitExceededError(limit, None) from error
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        command = ["dsec", "shell", *([f"--user={user}"] if user else []), self.sandbox.id]
        return SandboxConnection(type="dsec", command=shlex.join(command))


def _client() -> DSecClient:
    """All samples share a connection. Inspect may load these variables from a task's `.env`."""
    return _client_for(os.environ.get("DSEC_ENDPOINT"), os.environ.get("DSEC_TOKEN"))


@cache
def _client_for(*_variables: str | None) -> DSecClient:
    return DSecClient()


def _resolve(config: SandboxEnvironmentConfigType | None) -> DsecConfig:
    if config is None or isinstance(config, str):
        config = DsecConfig(image=config or DEFAULT_IMAGE)
    if isinstance(config, DsecConfig) and not config.image.endswith((".yaml", ".yml")):
        return config
    if not isinstance(config, DsecConfig | ComposeConfig):
        raise InvalidArgument(f"the sandbox dsec takes a DsecConfig, not {type(config).__name__}")
    raise Unsupported(
        "dsec does not run Compose files: name an image or a Dockerfile, as in --sandbox dsec:IMAGE"
    )


def _run_args(config: DsecConfig, task_name: str) -> DSecContainerRunArgs:
    labels = {"task": task_name, **config.sandbox.get("labels", {}), **LABELS}
    fields: dict[str, Any] = {**config.sandbox, "labels": labels}
    return DSecContainerRunArgs(_built.get(config, config.image), **fields)


@contextmanager
def _file_errors(file: str) -> Iterator[None]:
    try:
        yield
    except UnknownUser as error:
        raise SandboxUserUnsupportedError(str(error)) from error
    except InvalidArgument as error:
        if file and "\0" not in file:
            raise
        # The model chose the name, so this must be an error that Inspect shows to it.
        raise FileNotFoundError(errno.ENOENT, str(error), file) from error
