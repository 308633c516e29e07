"""What the backends for other harnesses share. It imports none of those harnesses."""

import re
from collections.abc import Mapping
from pathlib import Path

from ._client import DSecClient
from ._errors import InvalidArgument, Unsupported
from ._types import Result

CANNOT_EXECUTE = 126
# Tasks are written for Docker, whose builds have the network.
OPEN_NETWORK = {"*": True}


def not_started(reason: InvalidArgument) -> Result:
    """A model must not escape its score by a command with a NUL in it, or one that is too long."""
    return Result(
        stdout=b"",
        stderr=f"dsec: {reason}\n".encode(errors="replace"),
        exit_code=CANNOT_EXECUTE,
        status="exited",
        truncated=False,
        duration=0,
    )


def refuse_entrypoint(dockerfile: Path) -> None:
    """Docker would run it, and a task whose services never start would only score 0."""
    entrypoints: dict[str, str] = {}
    stage = ""
    for line in dockerfile.read_text("utf-8-sig", errors="replace").splitlines():
        if found := re.fullmatch(r"\s*FROM\s+(\S+)(?:\s+AS\s+(\S+))?\s*", line, re.I):
            stage = (found[2] or "").lower()
            entrypoints[stage] = entrypoints.get(found[1].lower(), "")
        elif found := re.fullmatch(r"\s*ENTRYPOINT\s+([^=\s].*)", line, re.I):
            entrypoints[stage] = found[1].strip("[] \t")
    if entrypoints.get(stage):
        raise Unsupported(
            f"{dockerfile} has an ENTRYPOINT, which dsec does not run: "
            "start its services from the task's setup, and remove it"
        )


async def build_task_image(
    client: DSecClient, dockerfile: Path, name: str, rules: Mapping[str, bool]
) -> str:
    """Its context is the Dockerfile's folder."""
    refuse_entrypoint(dockerfile)
    return await client.build_image(
        dockerfile.parent, name, dockerfile=dockerfile, network_rules=rules
    )
