"""The sandboxes of one Compose project, as one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ._channel import Channel
from ._create import fork
from ._native import Info
from ._sandbox import Sandbox
from ._types import Paused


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

    async def fork(self, count: int, *, timeout: float | None = None) -> list[Group]:
        """Starts `count` groups with its files and volumes, all as of one instant.

        Their services start anew, in order. If any cannot, no copy is left.
        """
        copies = await fork(self._channel, self.id, count, timeout)
        return [Group(self._channel, copy) for copy in copies]
