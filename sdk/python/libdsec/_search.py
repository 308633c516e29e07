"""Finding sandboxes that may have ended, and what they changed."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ._channel import Channel
from ._errors import DSecError, InvalidArgument
from ._native import MAX_SEARCH_RESULTS, Changed, Found, Request
from ._types import SandboxInfo

Outcome = Literal[
    "no_command", "running", "succeeded", "failed", "timed_out", "out_of_memory", "faulted", "other"
]


@dataclass(frozen=True, kw_only=True)
class Summary:
    """A sandbox, live or ended, with sums over its trajectory."""

    info: SandboxInfo
    """Once it has ended, its `state` is `stopped` or `lost`."""
    ended_at: float | None
    end_reason: DSecError | None
    """What a call on it now raises."""
    outcome: Outcome
    """Of its last command. `faulted` also stands for a sandbox that was lost."""
    commands: int
    cpu_seconds: float
    stalled_seconds: float

    @property
    def id(self) -> str:
        return self.info.id


@dataclass(frozen=True, kw_only=True)
class ChangedFile:
    """A path at which a sandbox differs from its image."""

    path: str
    """As `os.fsdecode` gives it."""
    difference: Literal["added", "modified", "deleted", "other"]
    mode: int
    """With the kind of file, as in `os.stat`."""
    size_bytes: int
    abridged: bool
    """Whether it is a folder whose contents are left out."""


@dataclass(frozen=True, kw_only=True)
class Changes:
    """What differs from a sandbox's image."""

    files: tuple[ChangedFile, ...]
    """In the order of their paths."""
    abridged: bool
    """Whether they were too many, so that the contents of some folders are left out."""


@dataclass(frozen=True, kw_only=True)
class Filters:
    labels: Mapping[str, str] | None = None
    id_prefix: str | None = None
    image: str | None = None
    state: Sequence[str] = ()
    outcome: Sequence[str] = ()
    blame: str | None = None
    parent: str | None = None
    group: str | None = None
    since: float | None = None
    until: float | None = None


def any_of(choice: str | Sequence[str] | None) -> Sequence[str]:
    return [choice] if isinstance(choice, str) else choice or ()


async def search(channel: Channel, filters: Filters, limit: int | None = None) -> list[Found]:
    if not (limit is None or (isinstance(limit, int) and limit >= 0)):
        raise InvalidArgument(f"limit must be a count, not {limit!r}")
    found: list[Found] = []
    most = sys.maxsize if limit is None else limit
    while (size := min(most - len(found), MAX_SEARCH_RESULTS)) > 0:
        request = Request.search(filters, size, found[-1] if found else None)
        found += (page := await channel.collect(request, Found))
        if len(page) < size:
            break
    return found


def summary_of(found: Found) -> Summary:
    return Summary(info=SandboxInfo._from_wire(found.info()), **found.fields())


async def read_summary(channel: Channel, sandbox: str) -> Summary:
    return summary_of(await channel.ask(Request.summarize(sandbox), Found))


async def read_changes(channel: Channel, sandbox: str) -> Changes:
    changed = await channel.ask(Request.list_changes(sandbox), Changed)
    files = tuple(ChangedFile(**fields) for fields in changed.files)
    return Changes(files=files, abridged=changed.is_abridged)
