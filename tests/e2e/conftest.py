"""The tests run as root, against the binary `DSEC_BIN` and the Debian tar `DSEC_TEST_ROOTFS`."""

import tempfile
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import cluster, disks, docker_front  # noqa: E402
from harness.builds import build, context, name  # noqa: E402, F401
from harness.fixtures import *  # noqa: E402, F403
from harness.groups import project, up  # noqa: E402, F401
from harness.stores import Store  # noqa: E402
from harness.timing import PATIENCE_S  # noqa: E402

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
    *("pause", "survival", "pack", "fork", "layers", "blame", "fair_clock", "main_process"),
    *("checkpoints", "sites", "changes"),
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
def module_daemon(site, networked_node):
    with docker_front.daemon(site, networked_node.endpoint) as daemon:
        yield daemon


@pytest.fixture
def daemon(module_daemon):
    """A `dsec docker`, whose containers are removed after the test."""
    yield module_daemon
    module_daemon.clear()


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
