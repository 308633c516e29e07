"""A network through crashes and shortages, none of which may pass for a command's result."""

import asyncio
import os
import resource
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from harness import network, processes
from harness.inside import refusals, sh, succeeds
from harness.network import ECHO, INDEX, OTHER, assert_reach, held_connection
from harness.node import SHARDS
from harness.timing import eventually, scaled

from libdsec import DSecWarning, Unavailable, Unsupported

pytestmark = pytest.mark.lab

PYPI = {"pypi": True}
WAIT = "touch /waiting; until [ -e /go ]; do sleep 0.02; done"


@pytest.fixture
def node(new_node, internet):
    return internet.house(new_node(**network.SETTINGS)).start()


async def kill_router(node):
    [router] = node.routers()
    os.kill(router, signal.SIGKILL)
    await eventually(lambda: router not in node.routers(), "the router is dead")


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


async def test_it_runs_only_when_needed_without_root_and_leaves_the_host_alone(
    internet, node, create
):
    def host():
        return internet.near.ip("address", "route show table all", "neighbour show nud permanent")

    await sh(await create(), "true")
    assert node.routers() == []
    # The kernel adds a route once it has checked the new link's own address.
    await eventually(lambda: "tentative" not in host(), "the host's addresses have settled")
    before = host().count("\n")
    await assert_reach(await create(network_rules=PYPI), open=["tcp index.test"])
    [router] = node.routers()
    threads = [f"{router}/task/{thread.name}" for thread in Path(f"/proc/{router}/task").iterdir()]
    # An idle one may end meanwhile.
    for status in filter(None, map(processes.status, threads)):
        assert status["Uid"].split() == [str(processes.NOBODY)] * 4
        assert int(status["CapPrm"], 16) in (0, 1 << 12)
    assert host().count("\n") == before


async def test_connections_rules_and_refusals_outlive_an_engine(node, create):
    sandbox = await create(network_rules={"npm": True})
    await sandbox.set_network_rules(PYPI)
    await assert_reach(sandbox, no_name=["tcp other.test"])
    await sandbox.set_network_rules(PYPI)
    hold = f"exec 3<>/dev/tcp/index.test/{ECHO}; {WAIT}; echo still >&3; head -n 1 <&3"
    holding = asyncio.create_task(sh(sandbox, hold))
    await sh(sandbox, "until [ -e /waiting ]; do sleep 0.02; done")
    address, routers = (await sandbox.info()).address, node.routers()

    node.kill_engine()
    await sandbox.write_file("/go", b"")
    assert await holding == "still"
    info = await sandbox.info()
    assert (info.network_rules, info.address, node.routers()) == (PYPI, address, routers)
    assert (await refusals(sandbox))[0] == {("lookup", "other.test"): 1}
    assert (await (await create(network_rules=PYPI)).info()).address != address


async def test_a_routers_death_is_a_fault_of_the_commands_that_had_a_network(node, create):
    rules = PYPI, {"*": False}, None
    linked, *others = sandboxes = [await create(network_rules=each) for each in rules]
    calls = [asyncio.create_task(each.run_shell(WAIT)) for each in sandboxes]
    for each in sandboxes:
        await sh(each, "until [ -e /waiting ]; do sleep 0.02; done")
    await kill_router(node)
    for each in sandboxes:
        await each.write_file("/go", b"")

    with pytest.raises(Unavailable, match="router") as raised:
        await calls[0]
    assert raised.value.retryable
    assert [(await call).exit_code for call in calls[1:]] == [0] * len(others)
    await assert_reach(linked, open=network.every_way("index.test"), closed=[f"tcp {OTHER}"])


@pytest.mark.parametrize("with_engine", [False, True])
async def test_a_death_between_two_calls_on_an_interactive_command_is_raised_once(
    node, create, with_engine
):
    sandbox = await create(network_rules=PYPI)
    async with sandbox.session() as session:
        assert (await session.interact("cat")).status == "waiting"
        await kill_router(node)
        # The engine may learn of the death only now. After this there is a new router.
        with suppress(Unavailable):
            await sh(sandbox, "true")
        await assert_reach(sandbox, open=["tcp index.test"])
        if with_engine:
            node.kill_engine()
        with pytest.raises(Unavailable, match="router"):
            await session.send("lost")
        assert (await session.send("again")).text == "again\n"
        assert (await session.send_eof()).exit_code == 0
        assert (await session.interact("true")).exit_code == 0


async def test_a_command_that_outlives_engine_and_router_is_not_scored(node, create):
    sandbox = await create(network_rules=PYPI)
    call = asyncio.create_task(sandbox.run_shell(WAIT))
    await sh(sandbox, "until [ -e /waiting ]; do sleep 0.02; done")
    processes.suspend(node.engine)
    await kill_router(node)
    node.kill_engine()
    await sandbox.write_file("/go", b"")
    with pytest.raises(Unavailable, match="router"):
        await call
    await assert_reach(sandbox, open=["tcp index.test"])


async def test_a_new_supervisor_links_the_sandboxes_that_it_adopts(new_node, internet, launch):
    node = internet.house(new_node(fetch="eager", **network.SETTINGS)).start()
    async with node.client() as client:
        id = (await launch(client, network_rules=PYPI)).id
    [router] = node.routers()
    node.kill_supervisor()
    await eventually(lambda: not processes.read(router, "cmdline"), "the router has gone too")
    async with node.start().client() as client:
        await assert_reach(
            await client.attach(id), open=["tcp index.test"], closed=[f"tcp {OTHER}"]
        )


async def test_a_shortage_in_the_router_is_a_fault(node, create):
    sandbox, neighbour = [await create(network_rules={INDEX: True}) for _ in range(2)]
    [router] = node.routers()

    def limit(most):
        # Without CAP_SYS_RESOURCE, only its own user can.
        processes.become_nobody()
        return resource.prlimit(router, resource.RLIMIT_NOFILE, (most, hard))[0]

    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with held_connection(neighbour, INDEX) as echoes:
        usual = processes.in_forked_child(lambda: limit(3))
        with pytest.raises(Unavailable, match="open files"):
            await sandbox.run_shell(f"exec 3<>/dev/tcp/{INDEX}/{ECHO} || true")
        assert await echoes()
    processes.in_forked_child(lambda: limit(usual))
    assert await succeeds(sandbox, f"exec 3<>/dev/tcp/{INDEX}/{ECHO}")


async def test_links_leave_nothing_behind(node, create):
    async def cycle():
        async with await create(network_rules=PYPI) as sandbox:
            opened = f"exec 3<>/dev/tcp/index.test/{ECHO} 4<>/dev/udp/index.test/{ECHO}"
            await sh(sandbox, f"{opened}; echo >&4; sleep {scaled(600)} &")

    await asyncio.gather(*(cycle() for _ in range(4)))
    [router] = node.routers()
    before = descriptors(router)
    await asyncio.gather(*(cycle() for _ in range(16)))
    # A shard that had no link yet makes its three connections.
    assert descriptors(router) <= before + 3 * min(SHARDS - 1, 16)


async def test_a_host_that_cannot_route_refuses_rules_that_allow(new_node, launch):
    node = new_node()
    without_taps = 'mount -t tmpfs none /dev/net; exec "$@"'
    node.argv = ["unshare", "--mount", "--net", "sh", "-ec", without_taps, "sh", *node.argv]
    async with node.start().client() as client:
        with pytest.raises(Unsupported, match="/dev/net/tun"):
            await launch(client, network_rules={INDEX: True})
        assert await client.list() == []
        with pytest.warns(DSecWarning, match="not recorded"):
            await launch(client, network_rules={"*": False})


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"network.services.pypi": ["https://index.test/simple"]}, 'write "index.test"'),
        ({"network.services.PyPI": ["index.test"]}, "lower-case"),
        ({"network.pypi": ["index.test"]}, "services"),
    ],
)
def test_a_bad_service_stops_the_node_from_starting(new_node, setting, cause):
    assert cause in new_node(**setting).refusal()
