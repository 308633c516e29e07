"""The blocking client."""

from __future__ import annotations

import builtins
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import cast

from .. import _client, _fullvm, _sandbox
from .._blocking import BlockingChannel
from .._channel import DEFAULT_RETRY_TIMEOUT_S
from .._types import (
    DSecContainerRunArgs,
    DSecFnCallArgs,
    DSecFullVMRunArgs,
    DSecMicroVMRunArgs,
    FnCallResult,
    Paused,
    Step,
)
from .fullvm import FullVM
from .sandbox import Sandbox


class _Client(_client.DSecClient):
    _new_channel = BlockingChannel


class DSecClient:
    """The blocking form of `libdsec.DSecClient`."""

    def __init__(
        self,
        endpoint: str | Sequence[str] | None = None,
        token: str | None = None,
        *,
        retry_timeout: float = DEFAULT_RETRY_TIMEOUT_S,
    ) -> None:
        self._inner = _Client(endpoint, token, retry_timeout=retry_timeout)

    @property
    def _channel(self) -> BlockingChannel:
        return cast(BlockingChannel, self._inner._channel)

    def __repr__(self) -> str:
        return repr(self._inner)

    def __enter__(self) -> DSecClient:
        self.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(self) -> None:
        self._channel.run(self._inner.open())

    def close(self) -> None:
        self._channel.run(self._inner.close())

    def run_container(
        self, args: DSecContainerRunArgs, timeout: float | None = None, key: str | None = None
    ) -> Sandbox:
        creating = self._inner.run_container(args, timeout, key)
        return Sandbox(self._channel, self._channel.run(creating))

    def run_microvm(
        self, args: DSecMicroVMRunArgs, timeout: float | None = None, key: str | None = None
    ) -> Sandbox:
        creating = self._inner.run_microvm(args, timeout, key)
        return Sandbox(self._channel, self._channel.run(creating))

    def run_fullvm(
        self, args: DSecFullVMRunArgs, timeout: float | None = None, key: str | None = None
    ) -> FullVM:
        creating = self._inner.run_fullvm(args, timeout, key)
        return FullVM(self._channel, self._channel.run(creating))

    def run_fncall(self, args: DSecFnCallArgs, timeout: float | None = None) -> FnCallResult:
        return self._channel.run(self._inner.run_fncall(args, timeout))

    def attach(self, id: str) -> Sandbox:
        return self._sandbox(self._channel.run(self._inner.attach(id)))

    def list(self, *, labels: Mapping[str, str] | None = None) -> builtins.list[Sandbox]:
        found = self._channel.run(self._inner.list(labels=labels))
        return [self._sandbox(sandbox) for sandbox in found]

    def trajectory(self, id: str) -> builtins.list[Step]:
        return self._channel.run(self._inner.trajectory(id))

    def pause(self, *, labels: Mapping[str, str]) -> Paused:
        return self._channel.run(self._inner.pause(labels=labels))

    def stop(self, *, labels: Mapping[str, str]) -> int:
        return self._channel.run(self._inner.stop(labels=labels))

    def build_image(
        self,
        context: str | PathLike[str],
        name: str,
        *,
        dockerfile: str | PathLike[str] | None = None,
        build_args: Mapping[str, str] | None = None,
        target: str | None = None,
        no_cache: bool = False,
        network_rules: Mapping[str, bool] | None = None,
    ) -> str:
        building = self._inner.build_image(
            context,
            name,
            dockerfile=dockerfile,
            build_args=build_args,
            target=target,
            no_cache=no_cache,
            network_rules=network_rules,
        )
        return self._channel.run(building)

    def _sandbox(self, inner: _sandbox.Sandbox) -> Sandbox:
        return (FullVM if isinstance(inner, _fullvm.FullVM) else Sandbox)(self._channel, inner)
