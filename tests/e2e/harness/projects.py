"""Fills etcd with projects and tokens, and checks that a later build finds all of them."""

from typing import Any

import pytest

from libdsec import DSecContainerRunArgs, QuotaExceeded, Unauthenticated, sync

from .cluster import Gateway
from .stored import Listing, as_known_to
from .timing import PATIENCE_S

LAB = "--sandboxes", "50", "--cpu", "200.5", "--memory-mb", "400000", "--create-rate", "500"


def fill(gateway: Gateway) -> Listing:
    tokens = {"lab": gateway.project("lab", *LAB), "unlimited": gateway.project("unlimited")}
    tokens["lab/small"] = gateway.project("lab/small", "--memory-mb", "64", token=tokens["lab"])
    revoked = gateway.cli("iam", "token", "create", "lab", "--note", "revoked").stdout.strip()
    gateway.cli("iam", "token", "create", "lab", "--note", "with a note")
    gateway.cli("iam", "token", "revoke", revoked.split("_")[1])
    return {"tokens": tokens, "revoked": revoked, "shown": _shown(gateway)}


def _shown(gateway: Gateway) -> dict[str, Any]:
    """Without what is in use, which comes from the nodes."""
    projects = gateway.json("iam", "project", "ls")
    return {
        "projects": [
            {name: each[name] for name in each if "used" not in name} for each in projects
        ],
        "tokens": gateway.json("iam", "token", "ls"),
    }


def check(gateway: Gateway, listing: Listing) -> None:
    assert as_known_to(listing["shown"], _shown(gateway)) == listing["shown"]
    for project, reach in ("lab", ["lab", "lab/small"]), ("lab/small", ["lab/small"]):
        listed = gateway.json("iam", "project", "ls", token=listing["tokens"][project])
        assert [each["name"] for each in listed] == reach
    with pytest.raises(Unauthenticated), sync.DSecClient(gateway.endpoint, listing["revoked"]):
        pass
    with sync.DSecClient(gateway.endpoint, listing["tokens"]["lab/small"]) as client:
        with pytest.raises(QuotaExceeded):
            client.run_container(DSecContainerRunArgs("debian", memory_limit_mb=65), PATIENCE_S)
        args = DSecContainerRunArgs("debian", memory_limit_mb=64)
        with client.run_container(args, PATIENCE_S) as sandbox:
            assert sandbox.info().project == "lab/small"
