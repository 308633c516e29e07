"""An environment for Harbor: `harbor run --env libdsec.harbor:DsecEnvironment`."""

import asyncio
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    DOCKERFILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from pydantic import Field

from ._client import DSecClient
from ._errors import BuildFailed, DSecError, InvalidArgument, SandboxNotFound, Unsupported
from ._harness import OPEN_NETWORK, build_task_image, not_started
from ._native import MAX_OUTPUT_BYTES
from ._sandbox import Sandbox
from ._types import DSecContainerRunArgs

__all__ = ["DsecEnvironment", "DsecOptions", "RuntimeRequestError"]

# By number, so that an agent cannot hold up its grading by editing /etc/passwd.
ROOT = "0"

# By trial, since a verifier with an environment of its own must know of the agent's fault.
_faults: dict[object, str] = {}
_build_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()


class RuntimeRequestError(DSecError):
    """The platform failed during a trial.

    Harbor goes by an error's name. It grades a trial after one that it does not know, but not
    after this one.
    """


class DsecOptions(EnvironmentOptions):
    """What `--ek` takes."""

    build_network_rules: dict[str, bool] = Field(
        default=OPEN_NETWORK, description="What a Dockerfile's RUN may reach."
    )
    toolkits: list[str] = Field(default=[], description="Images whose layers go over the task's.")
    pids_limit: int | None = Field(default=None, description="Processes and threads.")
    ttl_running_stop: float | None = Field(
        default=None, description="Seconds idle, after which the sandbox is stopped."
    )


class DsecEnvironment(BaseEnvironment):
    """One container, from the task's image or its Dockerfile."""

    options_model = DsecOptions
    options: DsecOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._client = DSecClient()
        self._sandbox: Sandbox | None = None

    @staticmethod
    def type() -> str:
        return "dsec"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            network_allowlist_ipv6_cidrs=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        # A node overcommits, so it caps and never reserves.
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    @property
    def sandbox(self) -> Sandbox:
        """The SDK's handle, for what Harbor has no call for."""
        if self._sandbox is None:
            raise RuntimeError("the environment is not running")
        return self._sandbox

    def _validate_definition(self) -> None:
        if (compose := self.environment_dir / COMPOSE_FILE_NAME).exists():
            raise Unsupported(
                f"dsec does not run Compose files, such as {compose}: "
                "a task needs a Dockerfile or a docker_image alone"
            )
        if self._host_mounts:
            raise Unsupported("dsec does not mount the host's folders: leave out --mounts")
        require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )

    def validate_network_policy_support(self, network_policy: NetworkPolicy | None = None) -> None:
        super().validate_network_policy_support(network_policy)
        _rules(network_policy or self.network_policy)

    async def start(self, force_build: bool) -> None:
        with self._watch():
            await self._client.open()
            args = DSecContainerRunArgs(
                await self._image(force_build),
                cpu_cores_limit=self._effective_cpus,
                memory_limit_mb=self._effective_memory_mb,
                disk_limit_mb=self._effective_storage_mb,
                workdir=self.task_env_config.workdir,
                env=self._startup_env(),
                network_rules=_rules(self.network_policy),
                labels={"harness": "harbor", "session": self.session_id},
                toolkits=self.options.toolkits,
                pids_limit=self.options.pids_limit,
                ttl_running_stop=self.options.ttl_running_stop,
            )
            # Harbor's own limit comes first, and it has a multiplier that is not passed on.
            self._sandbox = await self._client.run_container(args, timeout=86_400)
        await self._upload_environment_dir_after_start()
        made = await self.ensure_dirs(self._mount_targets(writable_only=True))
        if made and made.return_code != 0:
            raise RuntimeError(f"cannot make Harbor's folders in the sandbox: {made.stderr}")

    async def stop(self, delete: bool) -> None:
        sandbox, self._sandbox = self._sandbox, None
        try:
            if sandbox and delete:
                await sandbox.stop()
            elif sandbox:
                await sandbox.pause()
                self.logger.info(f"The sandbox is kept: dsec shell {sandbox.id}")
        finally:
            await self._client.close()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        user = self._resolve_user(user)
        with self._watch():
            try:
                result = await self.sandbox.run_shell(
                    command,
                    cwd=cwd,
                    env=self._merge_env(env),
                    timeout=timeout_sec or None,
                    user=None if user is None else ROOT if user == "root" else str(user),
                    max_output_bytes=MAX_OUTPUT_BYTES,
                )
            except InvalidArgument as error:
                result = not_started(error)

        stdout, stderr = result.text, result.stderr.decode(errors="replace")
        if callback := self._output_callback():
            if stdout:
                await callback(stdout, "stdout")
            if stderr:
                await callback(stderr, "stderr")
        if result.status == "timed_out":
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        return ExecResult(stdout=stdout, stderr=stderr, return_code=result.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        if target_path.endswith("/") or await self.is_dir(target_path, user=ROOT):
            target_path = posixpath.join(target_path, Path(source_path).name)
        await self.upload_dir(source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        with self._watch():
            await self.sandbox.upload(source_dir, target_dir, user=ROOT)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.download_dir(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        with self._watch():
            await self.sandbox.download(source_dir, target_dir, user=ROOT)

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        with self._watch():
            await self.sandbox.set_network_rules(_rules(network_policy))

    async def _image(self, force_build: bool) -> str:
        image: str | None = self.task_env_config.docker_image
        if image and should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=image, force_build=force_build
        ):
            return image
        dockerfile, name = self.environment_dir / DOCKERFILE_NAME, f"harbor/{self.environment_id}"
        rules = self.options.build_network_rules
        # Of the attempts at one task, the first builds and the others find its steps cached.
        async with _build_locks.setdefault(name, asyncio.Lock()):
            try:
                return await build_task_image(self._client, dockerfile, name, rules)
            except BuildFailed as failure:
                raise SandboxBuildFailedError(str(failure)) from failure

    @contextmanager
    def _watch(self) -> Iterator[None]:
        """After a fault every call of the trial fails, since agents and Harbor swallow errors."""
        trial = self.context_id or self
        if fault := _faults.get(trial):
            raise RuntimeRequestError(f"earlier in this trial: {fault}")
        try:
            yield
        except DSecError as error:
            if error.blame != "platform" and not isinstance(error, SandboxNotFound):
                raise
            _faults[trial] = f"{type(error).__name__}: {error}"
            raise RuntimeRequestError(_faults[trial]) from error


def _rules(policy: NetworkPolicy) -> dict[str, bool]:
    if policy.network_mode == NetworkMode.PUBLIC:
        return OPEN_NETWORK
    for host in policy.allowed_hosts:
        # To a node it would be the name of a service, which may stand for any hosts.
        if "." not in host and ":" not in host:
            raise Unsupported(f"dsec cannot allow the host {host!r}, whose name has no dot")
    return dict.fromkeys(policy.allowed_hosts, True)
