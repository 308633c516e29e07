"""Fills a store and a journal, and checks that a later build finds all of it.

The release's SDK runs `fill`, so that may use only the calls that the release has.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pytest

from libdsec import (
    DSecContainerRunArgs,
    DSecFullVMRunArgs,
    DSecMicroVMRunArgs,
    KeyConflict,
    SandboxNotFound,
    sync,
)

from . import disks, oci, tars
from .network import ECHO, INDEX, OTHER
from .node import binary, run
from .stores import CHUNK, md5
from .timing import FOREVER, PATIENCE_S, wait_until

#: What `fill` made, as the release's command line showed it.
Listing = dict[str, Any]

# Each chunk differs from the others, and compresses to almost nothing.
LARGE_FILE = b"".join(bytes([number]) * CHUNK for number in range(1, 13))

LAYERS = [
    [
        tars.folder("app"),
        tars.file("app/kept", b"first", 0o640, uid=7, xattrs={"user.note": b"noted"}),
        tars.file("app/deleted"),
        tars.file("app/replaced", b"old"),
    ],
    [tars.file("app/.wh.deleted"), tars.file("app/replaced", b"new")],
    # A hard link to a lower file needs a fix-up layer.
    [tars.hard_link("app/link", "app/kept"), tars.symlink("app/symlink", "kept")],
]

# A key's digest covers the request, so every option is given.
LIMITS: dict[str, Any] = {
    "memory_limit_mb": 256,
    "cpu_cores_limit": 1.0,
    "disk_limit_mb": 100,
    "ttl_running_stop": 5000,
    "ttl_paused_stop": 6000,
    "latency_sensitive": True,
    "labels": {"job": "stored", "episode": "1"},
    "network_rules": {INDEX: True, "other.test": False},
}
OPTIONS: dict[str, Any] = LIMITS | {
    "pids_limit": 100,
    "init_user": "root",
    "workdir": "/job",
    "env": {"B": "2", "A": "1"},
    "workspace": "workspace",
    "toolkits": ["layered", "large"],
    "protected_paths": {"/etc/passwd": "read_only", "/etc/shadow": "unreadable"},
}
CREATES: dict[str, Any] = {
    "stopped": DSecContainerRunArgs("debian", worker=True, **OPTIONS),
    "expired": DSecContainerRunArgs("debian", ttl_running_stop=0.5),
    "fullvm": DSecFullVMRunArgs("counter", agent=False, ready_text="boot ", **LIMITS),
}

LOST = DSecContainerRunArgs("debian", toolkits=["large"])
SMALL_VM: dict[str, Any] = {"memory_limit_mb": 512, "cpu_cores_limit": 1}

# The output is random, so a second run would show.
RANDOM = "head -c {} /dev/urandom | base64 -w0"
KEYED_COMMANDS: dict[str, dict[str, Any]] = {
    "short": {"script": RANDOM.format(12)},
    "long output": {"script": f"{RANDOM.format(3000)}; {RANDOM.format(1500)} >&2"},
    "long command": {"script": f"{RANDOM.format(12)} # {'long ' * 400}"},
    "truncated": {"script": RANDOM.format(3000), "max_output_bytes": 100},
    "with options": {
        "script": "echo $(cat) $(whoami) $PWD $A $C; exit 3",
        "stdin": "input",
        "cwd": "/tmp",
        "env": {"C": "3"},
        "user": "nobody",
    },
    "timed out": {"script": f"sleep {FOREVER}", "timeout": 0.1},
    "refused": {
        "script": "perl -e 'syscall(321, 0, 0, 0)'; getent hosts other.test; "
        f"echo >/dev/tcp/{OTHER}/{ECHO}"
    },
}


def create(client: sync.DSecClient, args: Any, key: str | None = None) -> sync.Sandbox:
    run_sandbox = {
        DSecContainerRunArgs: client.run_container,
        DSecMicroVMRunArgs: client.run_microvm,
        DSecFullVMRunArgs: client.run_fullvm,
    }[type(args)]
    return run_sandbox(args, disks.BOOT_PATIENCE_S, key=key)


def cli(endpoint: str, *arguments: object) -> str:
    return run([binary(), *arguments], env={"DSEC_ENDPOINT": endpoint}).stdout


def fill(endpoint: str) -> Listing:
    """The node must be in a `network.internet`, and able to run VMs. No sandbox is left on it."""
    with sync.DSecClient(endpoint) as client:
        _import_images(endpoint)
        _pack_images(client)
        ids = {}
        for key, args in CREATES.items():
            sandbox = create(client, args, key)
            ids[key] = sandbox.id
            if key == "expired":
                wait_until(lambda: not client.list(), "it has expired")
                continue
            if key == "stopped":
                _run_commands(sandbox)
            elif key == "fullvm":
                sandbox.pack_diff("counted")
            sandbox.stop()
    return {"images": images(endpoint), "ids": ids, "logs": logs(endpoint, ids)}


def _import_images(endpoint: str) -> None:
    with TemporaryDirectory() as name:
        folder = Path(name)
        layered = oci.layout(LAYERS, Env=["FROM=the image"], WorkingDir="/app")
        sources = {
            "layered": layered.write(folder / "layered"),
            "large": tars.write(folder / "large.tar", [tars.file("large", LARGE_FILE)]),
            "counter": disks.counter(folder),
        }
        for image, source in sources.items():
            cli(endpoint, "image", "import", source, image)


def _pack_images(client: sync.DSecClient) -> None:
    """Neither has a layer of Debian, which is too large for a sample."""
    with create(client, DSecContainerRunArgs("layered", env={"PACKED": "yes"})) as sandbox:
        sandbox.write_file("/app/replaced", "packed")
        sandbox.write_file("/work/answer", "42")
        sandbox.pack_diff("packed")
        sandbox.pack_diff("workspace", ["/work"])


def _run_commands(sandbox: sync.Sandbox) -> None:
    for key, command in KEYED_COMMANDS.items():
        sandbox.run_shell(**command, key=key)
    sandbox.run(["head", "-c", str(2 * CHUNK), "/large"], max_output_bytes=8)
    sandbox.pause()
    sandbox.set_network_rules({OTHER: True})
    with sandbox.session(key="shell") as shell:
        shell.run_shell("printf '\\xff'", key="in a session")
    with sandbox.start("echo streamed") as process:
        process.wait()


def images(endpoint: str) -> dict[str, Any]:
    listed = json.loads(cli(endpoint, "image", "ls", "--json"))
    return {image["name"]: image for image in listed if image["name"] != "debian"}


def logs(endpoint: str, ids: dict[str, str]) -> dict[str, list[Any]]:
    lines = {key: cli(endpoint, "log", "--json", id).splitlines() for key, id in ids.items()}
    return {key: [json.loads(line) for line in lines[key]] for key in ids}


def as_known_to(earlier: Any, later: Any) -> Any:
    """`later`, without the fields that `earlier` lacks, since a later build may add some."""
    if isinstance(earlier, dict) and isinstance(later, dict):
        return {name: as_known_to(earlier[name], later[name]) for name in earlier if name in later}
    if isinstance(earlier, list) and isinstance(later, list) and len(earlier) == len(later):
        return list(map(as_known_to, earlier, later))
    return later


@contextmanager
def _over_debian(client: sync.DSecClient, *toolkits: str) -> Iterator[sync.Sandbox]:
    with create(client, DSecContainerRunArgs("debian", toolkits=toolkits)) as sandbox:
        yield sandbox


def check_images(endpoint: str, listing: Listing) -> None:
    assert as_known_to(listing["images"], images(endpoint)) == listing["images"]
    look = """
        cd /app; ls | xargs; cat kept link symlink replaced; echo; stat -c '%a %u %h' kept
        python3 -c 'import os; print(os.getxattr("kept", "user.note").decode())'
    """
    with sync.DSecClient(endpoint) as client:
        for image, replaced in ("layered", "new"), ("packed", "packed"):
            with _over_debian(client, image) as sandbox:
                assert sandbox.run_shell(look, timeout=PATIENCE_S).text.splitlines() == [
                    "kept link replaced symlink",
                    f"firstfirstfirst{replaced}",
                    "640 7 2",
                    "noted",
                ]
        # It has no shell, but a relative path shows that it has its workdir.
        with create(client, DSecContainerRunArgs("packed")) as sandbox:
            assert sandbox.read_file("replaced") == b"packed"
        with _over_debian(client, "workspace", "large") as sandbox:
            assert sandbox.read_file("/work/answer") == b"42"
            assert md5(sandbox.read_file("/large")) == md5(LARGE_FILE)


def check_disks(endpoint: str) -> None:
    """The disk counts its boots, and `counted` was packed after the first."""
    with sync.DSecClient(endpoint) as client:
        for image, boots in ("counter", b"boot 1"), ("counted", b"boot 2"):
            with create(client, DSecFullVMRunArgs(image, **disks.COUNTER)) as vm:
                shown = vm.read_console(until="boot ", timeout=PATIENCE_S)
                digit = vm.read_console(shown.end, until=".", timeout=PATIENCE_S).data[:1]
                assert b"boot " + digit == boots


def check_trajectories(endpoint: str, listing: Listing) -> None:
    found = logs(endpoint, listing["ids"])
    assert as_known_to(listing["logs"], found) == listing["logs"]

    steps = {step["key"]: step for step in found["stopped"]}
    assert [step["number"] for step in found["stopped"]] == list(range(1, 11))
    assert not any(step["incomplete"] for step in found["stopped"])
    assert [len(steps["long output"][stream]) for stream in ("stdout", "stderr")] == [4000, 2000]
    assert steps["long command"]["script"] == KEYED_COMMANDS["long command"]["script"]
    assert steps["with options"]["stdout"] == "input nobody /tmp 1 3\n"
    assert steps["timed out"]["status"] == "timed_out"
    assert steps["in a session"]["stdout_base64"] == "/w=="
    kinds = {refusal["kind"] for step in found["stopped"] for refusal in step["refusals"]}
    assert kinds == {"system_call", "lookup", "connection", "limit"}


def check_keys(endpoint: str, listing: Listing) -> None:
    """Each key still gives what it gave, and still knows which request it was for."""
    with sync.DSecClient(endpoint) as client:
        sandboxes = {key: create(client, args, key) for key, args in CREATES.items()}
        assert {key: sandbox.id for key, sandbox in sandboxes.items()} == listing["ids"]
        for key, args in CREATES.items():
            with pytest.raises(KeyConflict):
                create(client, replace(args, memory_limit_mb=300), key)
        for key, why in ("stopped", "stopped"), ("expired", "idle"):
            with pytest.raises(SandboxNotFound, match=why):
                sandboxes[key].run(["true"])

        steps = {step["key"]: step for step in listing["logs"]["stopped"]}
        for key, command in KEYED_COMMANDS.items():
            result = sandboxes["stopped"].run_shell(**command, key=key)
            saved = [steps[key][field] for field in ("stdout", "stderr", "exit_code")]
            assert [result.text, result.stderr.decode(), result.exit_code] == saved
            with pytest.raises(KeyConflict):
                sandboxes["stopped"].run_shell("another", key=key)
