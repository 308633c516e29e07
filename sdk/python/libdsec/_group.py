"""The sandboxes of one Compose project, as one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ._channel import Channel
from ._create import fork
from ._native import Info
from ._sandbox import Sandbox
from ._types import Checkpoint, Paused


class Group:
    """A handle on a group, from `run_compose`. Leaving a `with` block stops the group.

    `group["web"]` is a service's sandbox. It can be pickled, like a `Sandbox`.
    """

    def __init__(self, channel: Channel, info: Info) -> None:
        self._channel = channel
        # The node takes a call on this for one on the group.
        self._infra = Sandbox(channel, info.id)
        self._services = {name: Sandbox(channel, id) for name, id in info.services}

    def __repr__(self) -> str:
        return f"<Group {self.id}>"

    async def __aenter__(self) -> Group:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    def __getitem__(self, service: str) -> Sandbox:
        return self.services[service]

    def __iter__(self) -> Iterator[str]:
        return iter(self.services)

    @property
    def id(self) -> str:
        """What `DSecClient.attach_group` and the command line know it by."""
        return self._infra.id

    @property
    def services(self) -> dict[str, Sandbox]:
        """By name, in the order that they started in."""
        return dict(self._services)

    async def stop(self) -> None:
        """Ends all its services, and frees all that it holds. Does nothing if it has gone."""
        await self._infra.stop()

    async def pause(self) -> Paused:
        """Freezes all its services. The next command or file call in any resumes them all."""
        return await self._infra.pause()

    async def resume(self) -> None:
        """Lets its processes run again. Does nothing if it is not paused."""
        await self._infra.resume()

    async def set_network_rules(self, rules: Mapping[str, bool]) -> None:
        """Replaces what its services may reach outside it."""
        await self._infra.set_network_rules(rules)

    async def checkpoint(self, durable: bool = False, *, ttl: float | None = None) -> Checkpoint:
        """Like a sandbox's, with all its services, its volumes and the connections among them."""
        return await self._infra.checkpoint(durable, ttl=ttl)

    async def rollback(self, checkpoint: Checkpoint | str) -> None:
        """Brings all of it back to a checkpoint of its own, or to the one it was restored from."""
        await self._infra.rollback(checkpoint)

    async def checkpoints(self) -> list[Checkpoint]:
        """Those that it has taken and that are left, oldest first."""
        return await self._infra.checkpoints()

    async def fork(
        self, count: int, *, processes: bool = False, timeout: float | None = None
    ) -> list[Group]:
        """Starts `count` groups with its files and volumes, all as of one instant.

        With `processes` their services carry on. Otherwise they start anew, in order.
        If any cannot, no copy is left.
        """
        copies = await fork(self._channel, self.id, count, processes, timeout)
        return [Group(self._channel, copy) for copy in copies]
