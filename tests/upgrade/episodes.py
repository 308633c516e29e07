"""An episode whose first half runs before an upgrade, and its second half after it.

Either SDK runs these, so they may use only the calls that the release has.
"""

from typing import Any

import pytest
from harness.inside import output_of
from harness.stored import RANDOM, create
from harness.timing import PATIENCE_S

from libdsec import (
    DSecContainerRunArgs,
    DSecMicroVMRunArgs,
    KeyConflict,
    SandboxNotFound,
    Unsupported,
    sync,
)

#: What the first half was asked for, and what it saw.
Episode = dict[str, Any]

BACKENDS = {"container": DSecContainerRunArgs, "microvm": DSecMicroVMRunArgs}

# Counts requests, in its memory alone.
SERVICE = """
mkfifo /in /out
(count=0; while read </in; do echo $((++count)) >/out; done) &>/dev/null &
"""
ASK_SERVICE = "echo >/in; cat /out"
GATED = "echo >>/runs; until [ -e /go ]; do sleep 0.02; done; wc -l </runs"


def _sh(runner: sync.Sandbox | sync.Session, script: str, key: str | None = None) -> str:
    return output_of(runner.run_shell(script, timeout=PATIENCE_S, key=key))


def _create(client: sync.DSecClient, episode: Episode) -> sync.Sandbox:
    options = {"container_image": "debian", "env": {"TASK": "7"}} | episode["options"]
    return create(client, BACKENDS[episode["backend"]](**options), episode["key"])


def begin(endpoint: str, key: str, backend: str, options: dict[str, Any], pause: bool) -> Episode:
    episode: Episode = {"key": key, "backend": backend, "options": options}
    with sync.DSecClient(endpoint) as client:
        sandbox = _create(client, episode)
        sandbox.write_file("/kept", key)
        _sh(sandbox, SERVICE)
        assert _sh(sandbox, ASK_SERVICE) == "1"
        _sh(sandbox.session(key="shell"), "cd /etc; variable=kept")
        episode |= {"id": sandbox.id, "random": _sh(sandbox, RANDOM.format(3000), "random")}
        if pause:
            sandbox.pause()
        return episode | {"state": sandbox.info().state}


def finish(endpoint: str, episode: Episode, can_fork: bool = True) -> None:
    """Checks that all of the first half is there, and then makes each kind of call."""
    with sync.DSecClient(endpoint) as client:
        assert client.attach(episode["id"]).info().state == episode["state"]
        sandbox = _create(client, episode)
        assert sandbox.id == episode["id"]
        assert _sh(sandbox, RANDOM.format(3000), "random") == episode["random"]
        with pytest.raises(KeyConflict):
            _sh(sandbox, "another", "random")
        assert sandbox.read_file("/kept").decode() == episode["key"]
        assert _sh(sandbox.session(key="shell"), "echo $PWD $variable") == "/etc kept"
        assert _sh(sandbox, ASK_SERVICE) == "2"

        assert sandbox.pause().count == 1
        assert sandbox.info().state == "paused"
        assert [_sh(sandbox, ASK_SERVICE, "later") for _ in range(2)] == ["3", "3"]

        sandbox.write_file("/added", "+")
        look, seen = "echo $(cat /kept /added) $TASK", f"{episode['key']}+ 7"
        if not can_fork:
            with pytest.raises(Unsupported):
                sandbox.fork(2)
        for copy in sandbox.fork(2, timeout=PATIENCE_S) if can_fork else []:
            with copy:
                assert _sh(copy, look) == seen
                assert copy.info().network_rules == sandbox.info().network_rules
                assert episode["backend"] == "container" or _sh(copy, ASK_SERVICE) == "4"
        with create(client, DSecContainerRunArgs(sandbox.pack_diff(sandbox.id))) as packed:
            assert _sh(packed, look) == seen

        sandbox.stop()
        with pytest.raises(SandboxNotFound):
            sandbox.run(["true"])
        steps = sandbox.trajectory()
        assert [step.number for step in steps] == list(range(1, len(steps) + 1))
        assert [step.key for step in steps if step.key] == ["random", "later"]
        assert all(step.result and not step.incomplete for step in steps)


def run_gated(endpoint: str, id: str, key: str | None, in_session: bool) -> str:
    """Waits for the file /go, and gives how often the command has been run."""
    with sync.DSecClient(endpoint, retry_timeout=2 * PATIENCE_S) as client:
        sandbox = client.attach(id)
        runner = sandbox.session(key="shell") if in_session else sandbox
        return output_of(runner.run_shell(GATED, key=key))
