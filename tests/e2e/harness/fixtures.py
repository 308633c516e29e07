"""The nodes that tests share, and their time limits. A conftest imports all of it."""

import os
import shutil
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from . import cgroups, network
from .node import Node, binary, run
from .timing import scaled

__all__ = [
    "client",
    "internet",
    "networked_node",
    "new_node",
    "node",
    "pytest_collection_modifyitems",
    "session_node",
    "site",
]


def pytest_collection_modifyitems(items):
    for item in items:
        limit_s = 1800 if item.get_closest_marker("slow") else 180
        item.add_marker(pytest.mark.timeout(scaled(limit_s)))


@contextmanager
def temporary_site():
    """What all nodes share: a folder, a store with the image `debian`, and parent cgroups."""
    if os.geteuid() != 0 or not {"DSEC_BIN", "DSEC_TEST_ROOTFS"} <= set(os.environ):
        pytest.exit("these tests need root, DSEC_BIN and DSEC_TEST_ROOTFS: use `make test`", 1)
    # Not /tmp, which is often in memory.
    folder = Path(tempfile.mkdtemp(prefix="dsec-e2e-", dir="/var/tmp"))
    try:
        folder.chmod(0o755)
        store, rootfs = folder / "store", Path(os.environ["DSEC_TEST_ROOTFS"])
        run([binary(), "image", "import", "--store", store, rootfs, "debian"])
        with cgroups.delegated() as parents:
            yield SimpleNamespace(folder=folder, store=store, rootfs=rootfs, cgroups=parents)
    finally:
        shutil.rmtree(folder)


@pytest.fixture(scope="session")
def site():
    with temporary_site() as site:
        yield site


@pytest.fixture
def new_node(site):
    """Makes nodes, not yet started, for a test that needs settings of its own or does harm."""

    def finish(node):
        node.destroy()
        print(node.log()[-4000:])
        shutil.rmtree(node.folder)

    def make(site=site, **settings):
        node = Node(site, **settings)
        nodes.callback(finish, node)
        return node

    with ExitStack() as nodes:
        yield make


@pytest.fixture(scope="session")
def session_node(site):
    node = Node(site, scratch_size_mb=8192, env={"NODE_SECRET": "for the node alone"})
    with node.serving():
        yield node


@pytest.fixture
def node(session_node):
    """The shared node, whose engine must carry on through whatever a test does."""
    engine, logged = session_node.engine, len(session_node.log())
    yield session_node
    print(session_node.log()[logged:][-4000:])
    assert session_node.engine == engine, "the engine was restarted"


@pytest.fixture(scope="module")
def internet():
    with network.internet() as internet:
        yield internet


@pytest.fixture(scope="module")
def networked_node(site, internet):
    """The only kind of node whose sandboxes may be given rules that allow something."""
    node = internet.house(Node(site, scratch_size_mb=8192, **network.SETTINGS))
    with node.serving():
        yield node


@pytest.fixture
async def client(node):
    async with node.client() as client:
        yield client
