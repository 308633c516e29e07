"""The tests run as root, against the binary `DSEC_BIN` and the Debian tar `DSEC_TEST_ROOTFS`."""

import os
import shutil
import tempfile
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.register_assert_rewrite("harness")

from harness import cgroups, cluster, disks, network  # noqa: E402
from harness.node import Node, binary, run  # noqa: E402
from harness.stores import Store  # noqa: E402
from harness.timing import PATIENCE_S, scaled  # noqa: E402

from libdsec import DSecClient, DSecContainerRunArgs, DSecFullVMRunArgs, DSecMicroVMRunArgs, sync  # noqa: E402

DEBIAN_DISK = "debian-disk"

# How to make a sandbox of each backend.
BACKENDS = {
    "container": (DSecClient.run_container, DSecContainerRunArgs),
    # Smaller than by default, since an emulator takes long over each page and each processor.
    "microvm": (
        DSecClient.run_microvm,
        partial(DSecMicroVMRunArgs, memory_limit_mb=512, cpu_cores_limit=1),
    ),
    "fullvm": (
        DSecClient.run_fullvm,
        partial(DSecFullVMRunArgs, memory_limit_mb=512, cpu_cores_limit=1),
    ),
}

# What a sandbox does is tested in microVMs too. The node around it is tested with containers.
IN_MICROVMS = {
    *("commands", "output", "streaming", "sessions", "terminals", "files", "http", "machine"),
    *("limits", "network", "protected_paths", "containment", "refusals", "rewards"),
    *("pause", "survival", "pack", "fork", "compose"),
}
# A stock system has files and walls of its own, so only what the agent does is tested there.
IN_FULLVMS = {"commands", "output", "streaming", "sessions", "terminals", "files", "http"}

# Takes from a full VM what the last test has left.
TIDY = """
[ -c /dev/null ] || { rm -f /dev/null; mknod -m 666 /dev/null c 1 3; }
cgroup=/sys/fs/cgroup/system.slice/dsec-agent.service/commands
kill -9 $(find $cgroup -name cgroup.procs -exec cat {} + | grep -vx $$) 2>/dev/null
[ -e /run/born ] || { ls / >/run/born; cp -l /bin/bash /var/bash; }
[ -e /bin/bash ] || cp -l /var/bash /bin/bash
cd / && ls | grep -vxFf /run/born | xargs -rd '\\n' rm -rf && rm -rf /tmp/*
"""


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    topic = metafunc.module.__name__.removeprefix("test_")
    backends = ["container"]
    for backend, topics in ("microvm", IN_MICROVMS), ("fullvm", IN_FULLVMS):
        excuses = "containers_only", f"not_in_{backend}"
        if topic in topics and not any(map(metafunc.definition.get_closest_marker, excuses)):
            backends.append(pytest.param(backend, marks=getattr(pytest.mark, backend)))
    metafunc.parametrize("backend", backends)


def pytest_collection_modifyitems(items):
    for item in items:
        limit_s = 1800 if item.get_closest_marker("slow") else 180
        item.add_marker(pytest.mark.timeout(scaled(limit_s)))


@pytest.fixture(scope="session")
def site():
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
def session_node(site):
    node = Node(site, scratch_size_mb=8192, env={"NODE_SECRET": "for the node alone"})
    try:
        yield node.start()
        assert node.stop() == 0, node.log()
    finally:
        node.destroy()


@pytest.fixture
def node(session_node):
    """The shared node, whose engine must carry on through whatever a test does."""
    engine, logged = session_node.engine, len(session_node.log())
    yield session_node
    print(session_node.log()[logged:][-4000:])
    assert session_node.engine == engine, "the engine was restarted"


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


@pytest.fixture
def new_cluster(site):
    with ExitStack() as clusters:
        yield lambda **options: clusters.enter_context(cluster.cluster(site, **options))


@pytest.fixture
def own_store(site):
    """For a test that watches or harms its store."""
    with tempfile.TemporaryDirectory(dir=site.folder) as folder:
        yield Store(site, Path(folder))


@pytest.fixture
def new_own_node(own_store, new_node):
    """Like `new_node`, on `own_store`."""
    return partial(new_node, own_store.site)


@pytest.fixture(scope="module")
def internet():
    with network.internet() as internet:
        yield internet


@pytest.fixture(scope="module")
def networked_node(site, internet):
    """The only kind of node whose sandboxes may be given rules that allow something."""
    node = internet.house(Node(site, scratch_size_mb=8192, **network.SETTINGS))
    try:
        yield node.start()
        assert node.stop() == 0, node.log()
    finally:
        node.destroy()
        print(node.log()[-4000:])


@pytest.fixture
async def client(node):
    async with node.client() as client:
        yield client


@pytest.fixture
def launchers():
    """For each backend, a function that makes a sandbox through any client."""

    async def launch(backend, client, image="debian", timeout=PATIENCE_S, **keywords):
        run_sandbox, run_args = BACKENDS[backend]
        if backend == "fullvm":
            image, timeout = {"debian": DEBIAN_DISK}.get(image, image), disks.BOOT_PATIENCE_S
        return await run_sandbox(client, run_args(image, **keywords), timeout)

    return {backend: partial(launch, backend) for backend in BACKENDS}


@pytest.fixture
def launch(request, backend, launchers):
    if backend == "fullvm":
        request.getfixturevalue("debian_disk")
    return launchers[backend]


@pytest.fixture
async def create(client, launch):
    """Makes sandboxes on the shared node, which are stopped after the test."""

    async def create(image="debian", **keywords):
        return await sandboxes.enter_async_context(await launch(client, image, **keywords))

    async with AsyncExitStack() as sandboxes:
        yield create


@pytest.fixture(scope="session")
def debian_disk(site):
    disks.import_debian_with_agent(site.store, site.folder, DEBIAN_DISK)


@pytest.fixture(scope="session")
def booted_fullvm(session_node, debian_disk):
    """Gives its id. A boot takes too long for each test to have one, but a few stop theirs."""
    labels = {"shared": "by the tests"}
    args = BACKENDS["fullvm"][1](DEBIAN_DISK, ttl_running_stop=86_400, labels=labels)
    with sync.DSecClient(session_node.endpoint) as client:

        def find_or_boot():
            found = client.list(labels=labels)
            return (found[0] if found else client.run_fullvm(args, disks.BOOT_PATIENCE_S)).id

        yield find_or_boot
        client.stop(labels=labels)


@pytest.fixture
async def shared_fullvm(client, booted_fullvm):
    vm = await client.attach(booted_fullvm())
    assert (await vm.run_shell(TIDY, timeout=PATIENCE_S)).exit_code == 0
    return vm


@pytest.fixture
async def new_sandbox(create):
    return await create()


@pytest.fixture
def sandbox(request, launch):
    is_fullvm = getattr(launch, "args", None) == ("fullvm",)
    return request.getfixturevalue("shared_fullvm" if is_fullvm else "new_sandbox")
