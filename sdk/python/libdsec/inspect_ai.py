"""The sandbox `dsec` for Inspect AI, which finds this module through an entry point."""

import asyncio
import errno
import hashlib
import os
import shlex
import socket
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal, overload

from inspect_ai.log._samples import sample_active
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
from ._errors import FileError, InvalidArgument, UnknownUser
from ._group import Group
from ._harness import CANNOT_EXECUTE, OPEN_NETWORK, not_started, start_container
from ._native import MAX_OUTPUT_BYTES
from ._sandbox import Sandbox
from ._types import ComposeFile, DSecContainerRunArgs

__all__ = ["DsecConfig", "DsecSandboxEnvironment"]

# What Inspect gives a task under Docker that names no image.
DEFAULT_IMAGE = "python:3.12-bookworm"
KEEP_ALIVE = ["tail", "-f", "/dev/null"]
LABELS = {"harness": "inspect_ai"}


class DsecConfig(BaseModel):
    """A sample's sandbox, where the name of an image or a Dockerfile is not enough."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    image: str = DEFAULT_IMAGE
    """An image's name, or the path of a Dockerfile or a Compose file."""
    sandbox: dict[str, Any] = {}
    """Further fields of `DSecContainerRunArgs`, or keywords of `run_compose`."""
    build_network_rules: dict[str, bool] = OPEN_NETWORK

    # Inspect keeps configurations in sets.
    def __hash__(self) -> int:
        return hash(self.image)


_built: dict[DsecConfig, str] = {}


@sandboxenv(name="dsec")
class DsecSandboxEnvironment(SandboxEnvironment):
    """A sample's container, or one service of its group.

    A fault is raised as the `DSecError` that it is, which fails the sample. Inspect would show a
    `SandboxUnavailableError` to the model, and go on to score it.
    """

    def __init__(self, sandbox: Sandbox, group: Group | None = None) -> None:
        super().__init__()
        self.sandbox = sandbox
        self.group = group

    @classmethod
    def config_files(cls) -> list[str]:
        compose = [f"{a}compose.{b}" for a in ("", "docker-") for b in ("yaml", "yml")]
        return [*compose, "Dockerfile"]

    @classmethod
    def is_docker_compatible(cls) -> bool:
        return True

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return ComposeConfig(**config) if "services" in config else DsecConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        """An error here would end the evaluation, so what one sample has wrong is left to it."""
        settings = _resolve(config)
        if _compose_file(config, settings) is None:
            _run_args(settings, settings.image, task_name)
        _built.pop(settings, None)
        await _client().open()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        settings = _resolve(config)
        if (file := _compose_file(config, settings)) is None:
            args = _run_args(settings, await _image(settings), task_name)
            return {"default": cls(await start_container(_client(), args))}

        # Under Docker a service has the network, unless its file says otherwise.
        options: dict[str, Any] = {"network_rules": OPEN_NETWORK, **settings.sandbox}
        variables = {
            f"SAMPLE_METADATA_{name.replace(' ', '_').upper()}": str(value)
            .encode(errors="replace")
            .decode()
            for name, value in metadata.items()
        }
        options |= {
            "labels": _labels(settings, task_name),
            "env": variables | options.get("env", {}),
        }
        group = await _client().run_compose(
            file, build_network_rules=settings.build_network_rules, **options
        )
        async with AsyncExitStack() as unless_found:
            await unless_found.enter_async_context(group)
            first = await _default_service(group)
            unless_found.pop_all()
        return {name: cls(group[name], group) for name in (first, *group)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        owns = [environment.as_type(cls) for environment in environments.values()]
        for whole in {own.group or own.sandbox for own in owns}:
            await whole.stop()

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
    if config is None or isinstance(config, ComposeConfig):
        return DsecConfig()
    if isinstance(config, str):
        return DsecConfig(image=config or DEFAULT_IMAGE)
    if not isinstance(config, DsecConfig):
        raise InvalidArgument(f"the sandbox dsec takes a DsecConfig, not {type(config).__name__}")
    return config


def _compose_file(
    config: SandboxEnvironmentConfigType | None, settings: DsecConfig
) -> ComposeFile | None:
    if isinstance(config, ComposeConfig):
        return dict(config.model_dump(mode="json", by_alias=True, exclude_none=True))
    return settings.image if settings.image.endswith((".yaml", ".yml")) else None


async def _default_service(group: Group) -> str:
    infos = await asyncio.gather(*(sandbox.info() for sandbox in group.services.values()))
    marked = [info.service for info in infos if info.labels.get("x-default") == "true"]
    name = marked[-1] if marked else "default"
    if name not in group.services:
        raise InvalidArgument("name a service `default`, or give one `x-default: true`")
    return name


async def _image(config: DsecConfig) -> str:
    if is_dockerfile(config.image) and config not in _built:
        dockerfile, rules = Path(config.image).absolute(), config.build_network_rules
        # The store is shared, so the same path on another machine needs another name.
        origin = repr((socket.gethostname(), dockerfile, dockerfile.read_bytes(), rules))
        name = f"inspect/{hashlib.sha256(origin.encode()).hexdigest()[:32]}"
        _built[config] = await _client().build_image(
            dockerfile.parent, name, dockerfile=dockerfile, network_rules=rules
        )
    return _built.get(config, config.image)


def _labels(config: DsecConfig, task_name: str) -> dict[str, str]:
    job = {"job": sample.run_id} if (sample := sample_active()) else {}
    return {**job, "task": task_name, **config.sandbox.get("labels", {}), **LABELS}


def _run_args(config: DsecConfig, image: str, task_name: str) -> DSecContainerRunArgs:
    labels = _labels(config, task_name)
    fields: dict[str, Any] = {"command": KEEP_ALIVE, **config.sandbox, "labels": labels}
    return DSecContainerRunArgs(image, **fields)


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
