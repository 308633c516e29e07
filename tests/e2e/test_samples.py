"""What the latest release stored opens whole. `tests/upgrade/make-samples` wrote the samples.

This is the quick form of `make test-upgrade`.
"""

import json
import os
import time
from pathlib import Path

import pytest
from harness import network, projects, stored
from harness.node import run
from harness.stores import CHUNK, flip_byte, md5
from harness.timing import wait_until

from libdsec import DSecContainerRunArgs, SandboxLost, sync

SAMPLES = Path(__file__).parents[1] / "upgrade" / "samples"


@pytest.fixture
def listing():
    return json.loads((SAMPLES / "node.json").read_text())


@pytest.fixture
def store(own_store):
    """The sample, and Debian."""
    run(["tar", "--extract", "--file", SAMPLES / "store.tar.gz", "--directory", own_store.path])
    return own_store


@pytest.fixture
def node(store, new_own_node, internet):
    """On the sample of a root, and not yet started."""
    node = internet.house(new_own_node(**network.SETTINGS))
    node.root.mkdir()
    run(["tar", "--extract", "--file", SAMPLES / "root.tar.gz", "--directory", node.root])
    return node


def test_images(store, new_own_node, listing):
    stored.check_images(new_own_node().start().endpoint, listing)


@pytest.mark.fullvm
@pytest.mark.fullvm_ci
def test_disks(store, new_own_node):
    stored.check_disks(new_own_node().start().endpoint)


@pytest.mark.parametrize("shards", ["2", "3"], ids=["as many shards", "more shards"])
def test_trajectories_and_keys(node, listing, shards):
    node.argv[node.argv.index("--shards") + 1] = shards
    # The second time, it reads what it has written itself.
    for _ in range(2):
        stored.check_trajectories(node.start().endpoint, listing)
        stored.check_keys(node.endpoint, listing)
        assert node.stop() == 0


def test_a_sandbox_that_went_with_its_host_is_lost(node, listing):
    with sync.DSecClient(node.start().endpoint) as client:
        sandbox = stored.create(client, stored.LOST, "lost")
        assert sandbox.id == listing["lost"]
        assert sandbox.run_shell("echo before", key="before").text == "before\n"
        with pytest.raises(SandboxLost):
            sandbox.run(["true"])
        # The node has kept its id.
        assert stored.create(client, DSecContainerRunArgs("debian")).id[20:28] == sandbox.id[20:28]


def test_the_cache_is_used(store, node):
    """The first chunk in the blob is one that the release has read."""
    flip_byte(store.blob("large"), 10)
    with sync.DSecClient(node.start().endpoint) as client:
        assert md5(stored.create(client, stored.LOST).read_file("/large")) == md5(stored.LARGE_FILE)


def test_a_profile_is_prefetched(store, new_own_node):
    node, read_by_the_release = new_own_node().start(), stored.LARGE_FILE[CHUNK : 2 * CHUNK]
    with sync.DSecClient(node.endpoint) as client:
        stored.create(client, stored.LOST)
    cached = node.root / "cache/v1" / store.digest("large")
    wait_until(lambda: read_by_the_release in cached.read_bytes(), "the chunks have come")


def test_a_lease_holds_its_layer_until_it_runs_out(store, new_own_node):
    node, blob = new_own_node().start(), store.blob("large")
    [lease] = store.path.glob(f"leases/*.{blob.name}")
    lease.touch()
    node.cli("image", "rm", "large")
    assert blob.exists()
    os.utime(lease, (0, time.time() - 11 * 60))
    node.cli("image", "gc")
    assert not blob.exists()


@pytest.mark.cluster
def test_etcds_records(new_cluster):
    listing = json.loads((SAMPLES / "etcd.json").read_text())
    cluster = new_cluster(etcd=True, lan=True)
    cluster.etcd.put(listing["records"])
    # The member had the next address, at which nothing may answer in its place.
    address, port, *_ = cluster.network.host()
    node, gateway = cluster.add_node(), cluster.add_gateway()
    members = {each["id"]: (each["endpoint"], each["state"]) for each in gateway.json("node", "ls")}
    assert members.keys() == {listing["member"], node.id}
    assert members[listing["member"]] == (f"tcp://{address}:{port}", "unreachable")
    projects.check(gateway, listing)
