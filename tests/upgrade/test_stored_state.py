"""The release's store and root open whole under the new build."""

import json
from types import SimpleNamespace

import pytest
from harness import stored

pytestmark = pytest.mark.fullvm


@pytest.fixture(scope="module", params=["upgraded", "restarted", "restarted with other shards"])
def filled(request, old_node, old, new):
    node = old_node()
    listing = old.call(stored.fill, node.endpoint)
    identity = json.loads((node.root / "node.json").read_text())
    if request.param == "upgraded":
        node.upgrade(new.program)
    else:
        assert node.stop() == 0
        if "shards" in request.param:
            node.argv[node.argv.index("--shards") + 1] = "3"
        node.install(new.program)
        node.start()
    assert json.loads((node.root / "node.json").read_text()) == identity
    yield SimpleNamespace(endpoint=node.endpoint, listing=listing)
    assert node.stop() == 0


def test_images(filled):
    stored.check_images(filled.endpoint, filled.listing)


def test_disks(filled):
    stored.check_disks(filled.endpoint)


def test_trajectories(filled, sdk):
    sdk.call(stored.check_trajectories, filled.endpoint, filled.listing)


def test_keys(filled, sdk):
    sdk.call(stored.check_keys, filled.endpoint, filled.listing)
