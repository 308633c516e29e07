"""The release's sandboxes go on under the new build, in both of the ways that keep them."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import episodes
import pytest
from harness import disks, stored, tars
from harness.fncalls import output
from harness.inside import refusals, sh
from harness.network import INDEX, OTHER, assert_reach, every_way
from harness.node import post_json
from harness.stores import md5, noise
from harness.timing import PATIENCE_S, wait_until
from test_worker import endpoint_of

from libdsec import (
    DSecClient,
    DSecContainerRunArgs,
    DSecFullVMRunArgs,
    Forbidden,
    Unsupported,
    sync,
)

# In the node's own network namespace.
HTTP = "127.0.0.1:8080"
DATA = noise(1, 16 << 20)

# For each kind of sandbox: its backend, its options, and whether it is paused.
CONTAINERS = {
    "running": ("container", {}, False),
    "paused": ("container", {}, True),
    "worker": ("container", {"worker": True}, False),
    "with rules": ("container", {"network_rules": {"pypi": True, "npm": False}}, False),
    "protected": ("container", {"protected_paths": ["/etc/passwd"]}, False),
    "unread layer": ("container", {"toolkits": ["data"]}, False),
}
MICROVMS = {
    "running microVM": ("microvm", stored.SMALL_VM, False),
    "paused microVM": ("microvm", stored.SMALL_VM, True),
}


def by_signal(node, new):
    """The supervisor, the router and the agents stay those of the release."""
    node.upgrade(new.program)


def by_new_supervisor(node, new):
    """Only the agents stay."""
    node.kill_supervisor()
    node.install(new.program)
    node.start()


# A lazy layer ends with the release's supervisor.
FETCH = {by_signal: "lazy", by_new_supervisor: "eager"}


@pytest.fixture(scope="module", params=FETCH)
def upgrade(request):
    return request.param


def assert_stops_cleanly(node):
    was_the_releases = "upgraded" in node.log()
    assert node.stop() == 0
    # The release's supervisor does not know of the empty cgroups that a new engine leaves there.
    left = node.enclosure.descendants()
    assert [path for path in left if not (was_the_releases and "cpuacct" in path.parts)] == []


@pytest.fixture(scope="module")
def upgraded(old_node, old, new, upgrade, tmp_path_factory):
    """A node with an episode of each kind for each SDK, and one more for a test of its own."""
    node = old_node(fetch=FETCH[upgrade], http=HTTP, **{"http.image": "debian"})
    tar = tars.write(tmp_path_factory.mktemp("data") / "tar", [tars.file("data", DATA)])
    node.cli("image", "import", tar, "data")
    begun = {
        (kind, user): old.call(episodes.begin, node.endpoint, f"{kind} {index}", *CONTAINERS[kind])
        for kind in CONTAINERS
        for index, user in enumerate([old, new, None])
    }
    leases = set(os.listdir(node.store / "leases"))
    upgrade(node, new)
    yield SimpleNamespace(node=node, episodes=begun, leases=leases)
    assert_stops_cleanly(node)


@pytest.fixture
def node(upgraded):
    return upgraded.node


@pytest.fixture
def attach(upgraded, client):
    return lambda kind: client.attach(upgraded.episodes[kind, None]["id"])


def test_the_new_build_runs_the_node_and_holds_its_leases(upgraded, node, new):
    for pid in node.engine, *node.http_servers():
        assert Path(f"/proc/{pid}/exe").samefile(new.program)
    assert len(upgraded.leases) >= 2
    assert upgraded.leases <= set(os.listdir(node.store / "leases"))


@pytest.mark.parametrize("kind", CONTAINERS)
def test_an_episode_goes_on(upgraded, node, sdk, kind):
    sdk.call(episodes.finish, node.endpoint, upgraded.episodes[kind, sdk])


async def test_rules_still_bind_and_can_be_changed(attach):
    sandbox = await attach("with rules")
    await assert_reach(
        sandbox,
        open=every_way("index.test", INDEX),
        no_name=every_way("other.test"),
        closed=every_way(OTHER),
    )
    assert ("lookup", "other.test") in (await refusals(sandbox))[-1]
    await sandbox.set_network_rules({"npm": True})
    await assert_reach(sandbox, open=every_way("other.test"), closed=every_way(INDEX))


async def test_an_old_agent_refuses_what_it_would_overlook(attach):
    sandbox = await attach("running")
    async with sandbox.session() as session:
        for call in sandbox.run_shell(">/ran", merge_output=True), session.interact(">/ran"):
            with pytest.raises(Unsupported):
                await call
    assert await sh(sandbox, "test ! -e /ran; echo on") == "on"


async def test_a_path_is_still_protected(attach):
    assert (await (await attach("protected")).run_shell("echo >>/etc/passwd")).exit_code == 1


async def test_a_layer_is_read_for_the_first_time(node, attach):
    """Its lease alone keeps it in the store."""
    node.cli("image", "rm", "data")
    node.cli("image", "gc")
    assert await sh(await attach("unread layer"), "md5sum </data") == f"{md5(DATA)}  -"


async def test_a_worker_has_its_socket_and_its_bounds(node, attach):
    worker, stranger = await attach("worker"), await attach("running")
    async with DSecClient(endpoint_of(node, worker, node.folder)) as inside:
        async with await inside.run_container(DSecContainerRunArgs("debian")) as own:
            assert (await own.info()).labels == {"dsec.worker": worker.id}
        with pytest.raises(Forbidden):
            await inside.attach(stranger.id)
    assert await sh(worker, 'test -S "${DSEC_ENDPOINT#unix://}"; echo there') == "there"


async def test_function_calls_and_run_code_answer(internet, client):
    assert await output(client, "print(6 * 7)") == "42"
    body = {"code": "print(6 * 7)", "language": "python"}
    answer = await asyncio.to_thread(internet.near.call, post_json, f"http://{HTTP}/run_code", body)
    assert (answer["status"], answer["run_result"]["stdout"]) == ("Success", "42\n")


def test_the_releases_command_line_works(node, old):
    old_cli = lambda *arguments: old.call(stored.cli, node.endpoint, *arguments)  # noqa: E731
    id = old_cli("run", "--detach", "debian").strip()
    assert old_cli("exec", id, "--", "echo", "hello") == "hello\n"
    assert id in old_cli("ps", "--json") and id in old_cli("top", "--json")
    assert "| hello" in old_cli("log", id)
    old_cli("stop", id)
    assert id not in old_cli("ps", "--json")


def test_commands_under_way_run_once_for_the_trainers_that_wait(old_node, old, new, upgrade):
    node = old_node(fetch=FETCH[upgrade])
    ways = [("step", False), ("step", True), (None, False)]
    with sync.DSecClient(node.endpoint) as client, ThreadPoolExecutor(len(ways)) as trainers:
        sandboxes = [client.run_container(DSecContainerRunArgs("debian")) for _ in ways]
        calls = [
            trainers.submit(old.call, episodes.run_gated, node.endpoint, sandbox.id, *way)
            for sandbox, way in zip(sandboxes, ways, strict=True)
        ]
        for sandbox in sandboxes:
            sandbox.run_shell("until [ -e /runs ]; do sleep 0.02; done", timeout=PATIENCE_S)
        upgrade(node, new)
        for sandbox in sandboxes:
            sandbox.write_file("/go", "")
        assert [call.result() for call in calls] == ["1"] * len(ways)
    for sandbox, way in zip(sandboxes[:2], ways, strict=False):
        assert new.call(episodes.run_gated, node.endpoint, sandbox.id, *way) == "1"
    assert_stops_cleanly(node)


@pytest.mark.microvm
def test_microvms_go_on(old_node, old, new, upgrade):
    """The paused one is restored by a new monitor, and the running one is saved by an old one."""
    node = old_node(fetch=FETCH[upgrade])
    begun = [old.call(episodes.begin, node.endpoint, kind, *MICROVMS[kind]) for kind in MICROVMS]
    upgrade(node, new)
    for episode, sdk in zip(begun, [old, new], strict=True):
        sdk.call(episodes.finish, node.endpoint, episode)
    new.call(episodes.begin, node.endpoint, "another", *MICROVMS["paused microVM"])
    assert_stops_cleanly(node)


@pytest.mark.fullvm
def test_full_vms_go_on(old_node, new, upgrade, tmp_path):
    node = old_node(fetch=FETCH[upgrade])
    node.cli("image", "import", disks.counter(tmp_path), "counter")
    with sync.DSecClient(node.endpoint) as client:
        args = DSecFullVMRunArgs("counter", **disks.COUNTER)
        vms = _, paused = [client.run_fullvm(args, disks.BOOT_PATIENCE_S) for _ in range(2)]
        paused.pause()
        upgrade(node, new)
        wait_until(lambda: [vm.info().state for vm in vms] == ["running", "paused"], "adopted")
        for vm in vms:
            vm.type_text("typed")
            shown = vm.read_console(until="typed", timeout=PATIENCE_S).data
            assert shown.count(b"boot ") == 1 and shown.endswith(b"typed")
    assert_stops_cleanly(node)
