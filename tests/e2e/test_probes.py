"""The inside of a container is as under Docker, but for the differences that the docs list."""

import json
from pathlib import Path

import probes
import pytest
from harness.stores import import_layer
from harness.timing import PATIENCE_S

from libdsec import DSecContainerRunArgs, sync

DOCKER = json.loads(probes.RECORDED.read_text())["values"]
COMMANDS = probes.commands()
OF_RUNTIMES = [name for name in COMMANDS if name.startswith(("java-", "go-", "node-"))]
GUIDE = Path(__file__).parents[2] / "docs/reference/docker.md"

# What dsec gives instead, with the name of the guide's row that says why.
DIFFERENCES = {
    "id-highest-chown": ("cannot", "Ids"),
    "id-map": ("shifted", "Ids"),
    "env-names": ("HOME HOSTNAME LOGNAME PATH PWD SHLVL USER _", "Variables"),
    "env-session": ("0 1", "Sessions"),
    "env-oom-score": ("500", "Out of memory"),
    "limit-core-hard": ("0", "Core dumps"),
    "limit-nproc": ("the limit", "`nproc`"),
    "proc-1-environment": ("cannot", "Process 1"),
    "proc-1-stdout": ("cannot", "Process 1"),
    "proc-cmdline": ("empty", "`/proc`"),
    "proc-kallsyms": ("empty", "`/proc`"),
    "sys-interfaces": ("lo", "Network interfaces"),
    "net-own-address": ("1", "Network interfaces"),
    "dev-names": (DOCKER["dev-names"].replace("fd", "dsec fd").replace(" mqueue", ""), "`/dev`"),
    "dev-shm-size": ("256", "`/dev/shm`"),
    "dev-shm-exec": ("can", "`/dev/shm`"),
    "dev-mknod-kind": ("socket", "`mknod`"),
    "fs-has-inodes": ("False", "Inodes"),
    "call-no-aslr": ("can", "`setarch -R`"),
}


def assert_as_under_docker(node, names, toolkits=()):
    expected = DOCKER | {name: value for name, (value, _) in DIFFERENCES.items()}
    limits = {"memory_limit_mb": probes.MEMORY_MB, "cpu_cores_limit": probes.CORES}
    args = DSecContainerRunArgs("debian", toolkits=toolkits, pids_limit=probes.PIDS, **limits)
    with sync.DSecClient(node.endpoint) as client, client.run_container(args) as sandbox:
        results = {name: sandbox.run(COMMANDS[name], timeout=PATIENCE_S) for name in names}
    found = {name: probes.value(result.text) for name, result in results.items()}
    wrong = [name for name in names if found[name] != expected[name]]
    assert not wrong, "".join(
        f"\n{name}: {found[name]!r}, not {expected[name]!r}" for name in wrong
    )


@pytest.mark.lab
@pytest.mark.lab_ci
def test_the_system_is_as_under_docker(node):
    names = [name for name in COMMANDS if name not in OF_RUNTIMES]
    assert len(names) >= 150
    assert_as_under_docker(node, names)


@pytest.mark.lab
def test_java_go_and_node_size_themselves_as_under_docker(node):
    for layer in probes.LAYERS:
        import_layer(node, layer)
    # Debian's libuv is older than 1.45, and looks for no limit of cgroup v2, in any container.
    blind = (
        ["node-heap", "node-memory"] if Path("/sys/fs/cgroup/cgroup.controllers").exists() else []
    )
    assert_as_under_docker(node, [name for name in OF_RUNTIMES if name not in blind], probes.LAYERS)


@pytest.mark.lab
@pytest.mark.slow
def test_a_current_node_sizes_itself_as_under_docker(node):
    import_layer(node, "node")
    assert_as_under_docker(node, ["node-heap", "node-memory"], ["node"])


def test_each_difference_is_one_and_has_its_reason_in_the_docs():
    for name, (value, row) in DIFFERENCES.items():
        assert value != DOCKER[name]
        assert f"\n| {row} |" in GUIDE.read_text()
