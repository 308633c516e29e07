"""An environment for Harbor: `harbor run --env libdsec.harbor:DsecEnvironment`."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from harbor.constants import MAIN_SERVICE_NAME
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
from harbor.environments.docker.compose_env import legacy_log_mount_env_vars
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from pydantic import Field

from ._client import DSecClient
from ._errors import BuildFailed, DSecError, InvalidArgument, SandboxNotFound, Unsupported
from ._group import Group
from ._harness import OPEN_NETWORK, not_started, start_container
from ._native import MAX_OUTPUT_BYTES
from ._sandbox import Sandbox
from ._types import ComposeFile, DSecContainerRunArgs

__all__ = ["DsecEnvironment", "DsecOptions", "RuntimeRequestError"]

# By number, so that an agent cannot hold up its grading by editing /etc/passwd.
ROOT = "0"
# What Harbor's Docker environment hands to an image's entrypoint.
KEEP_ALIVE = ["sh", "-c", "sleep infinity"]
NETWORK_SERVICE = "harbor-network"
# Harbor's own limit comes first, and it has a multiplier that is not passed on.
START_TIMEOUT_S = 86_400

# By trial, since a verifier with an environment of its own must know of the agent's fault.
_faults: dict[object, str] = {}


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
    """A container from the task's image or its Dockerfile, or a group from its Compose file."""

    options_model = DsecOptions
    options: DsecOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._sandbox: Sandbox | None = None
        self._group: Group | None = None
        # An error raised here would end the whole job, so `start` raises it for this trial alone.
        self._refusal: Exception | None = None
        try:
            super().__init__(*args, **kwargs)
        except Exception as error:
            # Harbor checks the job's own options before it has a logger, and the task after.
            if not hasattr(self, "logger"):
                raise
            self._refusal = error
        self._client = DSecClient()

    @staticmethod
    def type() -> str:
        return "dsec"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            docker_compose=True,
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

    @property
    def group(self) -> Group | None:
        """The same for all the services of a task that has a Compose file."""
        return self._group

    @property
    def _uses_compose(self) -> bool:
        return bool(self._compose_files())

    def _validate_definition(self) -> None:
        if self._host_mounts:
            raise Unsupported("dsec does not mount the host's folders: leave out --mounts")
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    def validate_network_policy_support(self, network_policy: NetworkPolicy | None = None) -> None:
        try:
            super().validate_network_policy_support(network_policy)
            _rules(network_policy or self.network_policy)
        except (ValueError, Unsupported) as error:
            if self._sandbox:
                raise
            self._refusal = error

    async def start(self, force_build: bool) -> None:
        if self._refusal:
            raise self._refusal
        try:
            with self._watch():
                await self._client.open()
                start = self._start_group if self._uses_compose else self._start_container
                self._sandbox = await start(self._prebuilt_image(force_build))
                # It is that of commands alone. An entrypoint starts in the image's.
                if workdir := self.task_env_config.workdir:
                    await self.sandbox.run(["mkdir", "-p", "--", workdir], user=ROOT)
        except BuildFailed as failure:
            raise SandboxBuildFailedError(str(failure)) from failure
        await self._upload_environment_dir_after_start()
        made = await self.ensure_dirs(self._mount_targets(writable_only=True))
        if made and made.return_code != 0:
            raise RuntimeError(f"cannot make Harbor's folders in the sandbox: {made.stderr}")

    async def stop(self, delete: bool) -> None:
        whole, main = self._group or self._sandbox, self._sandbox
        self._group = self._sandbox = None
        try:
            if whole and delete:
                await whole.stop()
            elif whole:
                await whole.pause()
                self.logger.info(f"The sandbox is kept: dsec shell {(main or whole).id}")
        finally:
            await self._client.close()

    async def stop_service(self, service: str) -> None:
        with self._watch():
            await self._service(service).stop_processes()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        env, user = self._merge_env(env), self._resolve_user(user)
        cwd = cwd or self.task_env_config.workdir
        return await self._run(self.sandbox, command, cwd, env, timeout_sec, user)

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        # The task's user and variables are those of the main service alone.
        return await self._run(self._service(service), command, cwd, env, timeout_sec, user)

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
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        await self.service_download_dir(source_path, target_path, service=service)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        with self._watch():
            await self._service(service).download(source_dir, target_dir, user=ROOT)

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        with self._watch():
            await (self._group or self.sandbox).set_network_rules(_rules(network_policy))

    def _service(self, name: str | None) -> Sandbox:
        if self.is_main_service(name):
            return self.sandbox
        if not self._group or name not in self._group.services:
            raise ValueError(f"the task has no service {name!r}")
        return self._group[name]

    async def _run(
        self,
        sandbox: Sandbox,
        command: str,
        cwd: str | None,
        env: dict[str, str] | None,
        timeout_sec: int | None,
        user: str | int | None,
    ) -> ExecResult:
        with self._watch():
            try:
                result = await sandbox.run_shell(
                    command,
                    cwd=cwd,
                    env=env,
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

    def _prebuilt_image(self, force_build: bool) -> str | None:
        image: str | None = self.task_env_config.docker_image
        is_used = should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=image, force_build=force_build
        )
        return image if is_used else None

    def _compose_files(self) -> list[Path]:
        own = self.environment_dir / COMPOSE_FILE_NAME
        return [*([own] if own.exists() else []), *self.extra_docker_compose_paths]

    def _labels(self) -> dict[str, str]:
        job = self.trial_paths.trial_dir.absolute().parent.name
        task, session = self.environment_name, self.session_id
        return {"harness": "harbor", "job": job, "task": task, "session": session}

    async def _start_container(self, image: str | None) -> Sandbox:
        if image is None:
            dockerfile, rules = (
                self.environment_dir / DOCKERFILE_NAME,
                self.options.build_network_rules,
            )
            name = f"harbor/{self.environment_id}"
            image = await self._client.build_image(
                dockerfile.parent, name, dockerfile=dockerfile, network_rules=rules
            )
        args = DSecContainerRunArgs(
            image,
            command=KEEP_ALIVE,
            cpu_cores_limit=self._effective_cpus,
            memory_limit_mb=self._effective_memory_mb,
            disk_limit_mb=self._effective_storage_mb,
            env=self._startup_env(),
            network_rules=_rules(self.network_policy),
            labels=self._labels(),
            toolkits=self.options.toolkits,
            pids_limit=self.options.pids_limit,
            ttl_running_stop=self.options.ttl_running_stop,
        )
        return await start_container(self._client, args, START_TIMEOUT_S)

    def _shared_network(self) -> dict[str, dict[str, Any]]:
        """Under a network policy, Docker's services that name no network share one `localhost`."""
        policies = self.network_policy, *self._phase_network_policies
        if all(policy.network_mode == NetworkMode.PUBLIC for policy in policies):
            return {}
        keys: dict[str, set[str]] = {MAIN_SERVICE_NAME: set()}
        for path in self._compose_files():
            # What is wrong with a file is for `run_compose` to say, with its place.
            with suppress(yaml.YAMLError, AttributeError, TypeError):
                for name, service in yaml.safe_load(path.read_bytes()).get("services", {}).items():
                    keys.setdefault(name, set()).update(service)
        names = [name for name in keys if not keys[name] & {"networks", "network_mode"}]
        owner = {
            "image": "scratch",
            "hostname": MAIN_SERVICE_NAME,
            "networks": {"default": {"aliases": names}},
        }
        sharers = {name: {"network_mode": f"service:{NETWORK_SERVICE}"} for name in names}
        return {NETWORK_SERVICE: owner, **sharers} if len(names) > 1 else {}

    async def _start_group(self, image: str | None) -> Sandbox:
        """With the files of Harbor's Docker environment around the task's, and its variables."""
        cpus, memory_mb = self._effective_cpus, self._effective_memory_mb
        memory = memory_mb and f"{memory_mb}M"
        before = {
            **({"image": image, "pull_policy": "missing"} if image else {"build": "."}),
            "command": KEEP_ALIVE,
            "cpus": cpus,
            "mem_limit": memory,
            "pids_limit": self.options.pids_limit,
            "x-dsec": {
                "disk_limit_mb": self._effective_storage_mb,
                "toolkits": self.options.toolkits,
            },
        }
        env = self._startup_env()
        after: dict[str, dict[str, Any]] = {MAIN_SERVICE_NAME: {}, **self._shared_network()}
        after[MAIN_SERVICE_NAME]["environment"] = env
        files: list[ComposeFile] = [
            {"services": {MAIN_SERVICE_NAME: before}},
            *self._compose_files(),
        ]
        variables = {
            "MAIN_IMAGE_NAME": f"hb__{self.environment_id}",
            "CONTEXT_DIR": self.environment_dir.resolve(),
            "PREBUILT_IMAGE_NAME": image,
            "CPUS": cpus,
            "MEMORY": memory,
            **legacy_log_mount_env_vars(self._mounts, host_value="source"),
        }
        self._group = await self._client.run_compose(
            [*files, {"services": after}],
            START_TIMEOUT_S,
            labels=self._labels(),
            network_rules=_rules(self.network_policy),
            build_network_rules=self.options.build_network_rules,
            env=env | {name: str(value) for name, value in variables.items() if value},
            directory=self.environment_dir,
            volume_limit_mb=self._effective_storage_mb,
            ttl_running_stop=self.options.ttl_running_stop,
        )
        return self._group[MAIN_SERVICE_NAME]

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
