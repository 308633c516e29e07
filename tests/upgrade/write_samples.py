"""Run with the release's binary and SDK, it prints a tar of one kind of sample.

`make-samples` runs it. Nothing of Debian's layer is kept, since that is large.
"""

import io
import json
import sys
import tarfile
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

from harness import cluster as clusters
from harness import network, projects, stored, tars
from harness.fixtures import temporary_site
from harness.node import Node, run

from libdsec import DSecMicroVMRunArgs, sync

Files = dict[str, bytes]

# The rest of a root is large, or names the cgroups and the loop device of a running node.
KEPT_OF_ROOT = ["node.json", "journal", "cache"]


def node(site: SimpleNamespace) -> Files:
    """A store, and the root of a node that lost its host with one sandbox paused."""
    record = json.loads((site.store / "images/default/debian.json").read_text())
    debian = ["debian.json", record["layers"][0]["digest"]]
    with network.internet() as internet:
        node = internet.house(Node(site, env=_clock_ahead(site), **network.SETTINGS))
        try:
            listing = stored.fill(node.start().endpoint)
            # This saves the profiles.
            assert node.stop() == 0
            with sync.DSecClient(node.start().endpoint) as client:
                sandbox = stored.create(client, stored.LOST, "lost")
                sandbox.run_shell("echo before", key="before")
                sandbox.pause()
                listing["lost"] = sandbox.id
            node.kill_all()
        finally:
            node.destroy()
    return {
        "store.tar.gz": _archive(site.store, ["."], debian),
        "root.tar.gz": _archive(node.root, KEPT_OF_ROOT, debian),
        "node.json": _json(listing),
    }


def etcd(site: SimpleNamespace) -> Files:
    with clusters.cluster(site, etcd=True, lan=True) as cluster:
        member = cluster.add_node()
        listing = projects.fill(cluster.add_gateway())
        return {
            "etcd.json": _json(listing | {"member": member.id, "records": cluster.etcd.records()})
        }


def snapshot(site: SimpleNamespace) -> Files:
    """The manifest and the state of a paused microVM, without its memory and its disk."""
    node = Node(site)
    try:
        with sync.DSecClient(node.start().endpoint) as client:
            vm = stored.create(client, DSecMicroVMRunArgs("debian", **stored.SMALL_VM))
            assert not vm.info().emulated
            vm.pause()
        folder = node.scratch / ".machines" / vm.id / "paused"
        files = {"manifest": folder / "manifest", "state": next(folder.glob("state.*"))}
        return {f"snapshot/{name}": path.read_bytes() for name, path in files.items()}
    finally:
        node.destroy()


def _clock_ahead(site: SimpleNamespace) -> dict[str, Path]:
    """Or the sample would expire: a journal keeps an ended sandbox for 30 days at most."""
    library = site.folder / "clock_ahead.so"
    run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("clock_ahead.c")])
    return {"LD_PRELOAD": library}


def _archive(folder: Path, names: list[str], left_out: list[str]) -> bytes:
    """A tar, since git keeps neither empty folders nor the modes that the cache goes by."""

    def keep(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if entry.name.endswith(tuple(left_out)) else entry

    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name in names:
            tar.add(folder / name, name, filter=keep)
    return packed.getvalue()


def _json(value: object) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"


if __name__ == "__main__":
    make = {"node": node, "etcd": etcd, "snapshot": snapshot}[sys.argv[1]]
    # The harness prints logs, which must not get into the tar.
    with redirect_stdout(io.StringIO()), temporary_site() as site:
        files = make(site)
    sys.stdout.buffer.write(tars.content([tars.file(*file) for file in files.items()]))
