"""The web page in a real Chromium, against a real node and a real gateway: `make test-ui`."""

from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("harness", "fronts")

from fronts import Front, Tab, free_address  # noqa: E402
from harness.cluster import OPERATOR, cluster  # noqa: E402
from harness.fixtures import new_node, pytest_collection_modifyitems, site  # noqa: E402, F401
from harness.node import Node  # noqa: E402
from harness.timing import PATIENCE_S  # noqa: E402
from playwright.sync_api import expect  # noqa: E402

from scripts.chromium import chromium  # noqa: E402

expect.set_options(timeout=PATIENCE_S * 1000)


@pytest.fixture(scope="session")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def open_node(site):  # noqa: F811
    """It has no token."""
    address = free_address()
    node = Node(site, http=address)
    node.url = f"http://{address}"
    try:
        yield node.start()
    finally:
        node.destroy()


@pytest.fixture(scope="session")
def gateway(site):  # noqa: F811
    with cluster(site, etcd=True) as members:
        members.add_node()
        members.add_node()
        yield members.add_gateway()


@pytest.fixture
def server():
    """A test's parameter of this name replaces it."""
    return "node"


@pytest.fixture
def front(request, server):
    found = request.getfixturevalue("open_node" if server == "node" else "gateway")
    with Front(found.url, found.endpoint, None if server == "node" else OPERATOR) as front:
        yield front


@pytest.fixture
def new_tab(browser):
    """Each is in a profile of its own."""

    def make(url, token=None, **options):
        context = browser.new_context(viewport={"width": 1400, "height": 1000}, **options)
        stack.callback(context.close)
        context.set_default_timeout(PATIENCE_S * 1000)
        tab = Tab(context, url, token)
        stack.callback(tab.check)
        return tab

    with ExitStack() as stack:
        yield make


@pytest.fixture
def tab(front, new_tab):
    return new_tab(front.url, front.token)
