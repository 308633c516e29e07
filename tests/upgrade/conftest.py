"""An upgrade from a real build of the latest release. `make test-upgrade` runs these."""

import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.register_assert_rewrite("harness")

from builds import Build  # noqa: E402
from harness import network  # noqa: E402
from harness.fixtures import *  # noqa: E402, F403
from harness.node import Node, run  # noqa: E402


@pytest.fixture(scope="session")
def old():
    if "DSEC_TEST_RELEASE" not in os.environ:
        pytest.exit("these tests need DSEC_TEST_RELEASE: use `make test-upgrade`", 1)
    return Build.release()


@pytest.fixture(scope="session")
def new():
    return Build.current()


@pytest.fixture(params=["old", "new"], ids="{} SDK".format)
def sdk(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def old_site(site, old):
    """A function that gives a site whose store no other build has written to."""

    def make():
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=site.folder)))
        run([old.program, "image", "import", "--store", folder / "store", site.rootfs, "debian"])
        return SimpleNamespace(**vars(site) | {"store": folder / "store"})

    with ExitStack() as stack:
        yield make


@pytest.fixture(scope="module")
def old_node(old_site, old, internet):
    """A function that starts a node of the release, with a store of its own and no route out."""

    def finish(node):
        node.destroy()
        print(node.log()[-4000:])
        shutil.rmtree(node.folder)

    def start(**settings):
        site = old_site()
        node = Node(site, program=old.program, scratch_size_mb=8192, **network.SETTINGS | settings)
        node.store = site.store
        stack.callback(finish, node)
        return internet.house(node).start()

    with ExitStack() as stack:
        yield start
