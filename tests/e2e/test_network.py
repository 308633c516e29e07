"""What network rules let a sandbox reach, on a node whose namespace has no route out."""

import asyncio
import json

import pytest
from harness import packages
from harness.inside import python, refusals, sh, succeeds
from harness.network import (
    ECHO,
    HOLD,
    INDEX,
    INDEX_6,
    LINK_LOCAL,
    NAME_SERVER,
    NODE,
    NODE_6,
    OTHER,
    OTHER_6,
    PACKAGE,
    SECOND_ECHO,
    UNUSED_PORT,
    assert_reach,
    every_way,
    held_connection,
)
from harness.timing import FOREVER, PATIENCE_S, eventually
from test_worker import endpoint_of

from libdsec import (
    BuildFailed,
    DSecClient,
    DSecContainerRunArgs,
    DSecWarning,
    Forbidden,
    InvalidArgument,
    sync,
)

pytestmark = pytest.mark.lab

PYPI = {"pypi": True}
EVERYTHING = {"0.0.0.0/0": True, "::/0": True}
CONNECT = f"exec 3<>/dev/tcp/index.test/{ECHO}"


@pytest.fixture
def node(networked_node):
    return networked_node


async def give_pip(sandbox, folder):
    await packages.give_pip(sandbox, folder)
    settings = "[global]\nindex-url = http://index.test/simple\ntrusted-host = index.test\n"
    settings += "break-system-packages = true\ndisable-pip-version-check = true\n"
    await sandbox.write_file("/etc/pip.conf", settings + "retries = 0\nno-cache-dir = true\n")


async def test_pip_installs_from_the_index_and_reaches_nothing_else(internet, create, tmp_path):
    sandbox = await create(network_rules={"pypi": True, "npm": False})
    neighbour = await create(network_rules={"npm": True})
    await give_pip(sandbox, tmp_path)
    await sh(sandbox, f"pip install {PACKAGE}")
    assert await python(sandbox, f"import {PACKAGE}; print({PACKAGE}.TEXT)") == "from the index"

    # That the other host answers, and that the router knows its addresses, changes nothing.
    await assert_reach(neighbour, open=every_way("other.test", OTHER, OTHER_6))
    internet.visits.clear()
    await assert_reach(
        sandbox,
        open=every_way("index.test", INDEX, INDEX_6),
        no_name=every_way("other.test"),
        closed=every_way(OTHER, OTHER_6),
    )
    assert set(internet.visits) <= {"index.test", INDEX, INDEX_6}

    await sandbox.set_network_rules({})
    internet.visits.clear()
    await assert_reach(
        sandbox,
        no_name=every_way("index.test", "other.test"),
        closed=every_way(INDEX, INDEX_6, OTHER, OTHER_6),
    )
    again = await sandbox.run(["pip", "install", "--force-reinstall", PACKAGE], timeout=PATIENCE_S)
    assert again.exit_code == 1 and b"No matching distribution" in again.stderr
    assert not internet.visits
    await assert_reach(neighbour, open=["tcp other.test"])


@pytest.mark.lab_ci
async def test_a_withdrawn_rule_cuts_its_connections_and_no_others(create):
    sandbox = await create(network_rules={"pypi": True, OTHER: True})
    async with held_connection(sandbox, "index.test") as index:
        async with held_connection(sandbox, OTHER) as other:
            await sandbox.set_network_rules(PYPI)
            assert (await index(), await other()) == (True, False)
        await sandbox.set_network_rules({})
        assert not await index()


@pytest.mark.parametrize(
    ("rules", "reach"),
    [
        (
            {"*.index.test": True},
            {
                "open": ["tcp files.index.test", "udp6 a.b.index.test", "tcp FILES.Index.Test."],
                "no_name": ["tcp index.test", "tcp otherindex.test", "tcp absent.index.test"],
            },
        ),
        (
            {"*.test": True, "other.test": False},
            {"open": ["tcp index.test"], "no_name": ["tcp other.test"], "closed": [f"tcp {OTHER}"]},
        ),
        # An address is admitted by looking its name up.
        ({"index.test": True}, {"closed": every_way(INDEX, INDEX_6)}),
        (
            {"192.0.2.0/25": True, "2001:db8::200/120": True},
            {
                "open": every_way(INDEX, OTHER_6),
                "closed": every_way(OTHER, INDEX_6),
                "no_name": ["tcp index.test"],
            },
        ),
        (
            {"192.0.2.0/24": True, OTHER: False},
            {"open": every_way(INDEX), "closed": every_way(OTHER)},
        ),
        (
            {f"index.test:{ECHO}": True, f"[{OTHER_6}]:{SECOND_ECHO}": True},
            {
                "open": [*every_way("index.test"), f"tcp {OTHER_6} {SECOND_ECHO}"],
                "closed": [f"tcp index.test {SECOND_ECHO}", f"udp {OTHER_6}"],
            },
        ),
        (
            {"index.test/tcp": True, f"{OTHER}:{ECHO}/udp": True},
            {
                "open": ["tcp index.test", f"udp {OTHER}"],
                "closed": ["udp index.test", f"tcp {OTHER}", f"udp {OTHER} {SECOND_ECHO}"],
            },
        ),
        # A connection is made only if the host took it.
        ({INDEX: True}, {"closed": [f"tcp {INDEX} {UNUSED_PORT}"]}),
    ],
    ids=str,
)
async def test_a_rule_allows_what_it_names(create, rules, reach):
    await assert_reach(await create(network_rules=rules), **reach)


async def test_a_sandbox_without_rules_has_no_link_until_it_gets_some(create):
    sandbox = await create()
    devices = "tail -n +3 /proc/net/dev | cut -d : -f 1 | xargs"
    assert (await sh(sandbox, devices), (await sandbox.info()).address) == ("lo", None)
    await assert_reach(sandbox, no_name=["tcp index.test"], closed=every_way(INDEX))

    await sandbox.set_network_rules(PYPI)
    await assert_reach(sandbox, open=every_way("index.test"))
    info = await sandbox.info()
    assert (info.network_rules, info.warnings) == (PYPI, ())
    assert info.address in (await sh(sandbox, "hostname -I")).split()
    assert await sh(sandbox, devices) == "lo eth0"


async def test_the_node_and_link_local_addresses_are_closed_unless_named(internet, create):
    sandbox = await create(network_rules=EVERYTHING | {"*.index.test": True})
    names = ["tcp node.index.test", "tcp loopback.index.test", "tcp link-local.index.test"]
    internet.visits.clear()
    await assert_reach(
        sandbox, open=every_way(OTHER), closed=every_way(NODE, NODE_6, LINK_LOCAL), no_name=names
    )
    assert not {NODE, NODE_6, LINK_LOCAL, "127.0.0.1"} & set(internet.visits)

    await sandbox.set_network_rules({f"{NODE}:{ECHO}": True, LINK_LOCAL: True})
    await assert_reach(
        sandbox, open=every_way(NODE, LINK_LOCAL), closed=[f"tcp {NODE} {SECOND_ECHO}"]
    )


async def test_another_sandbox_is_closed_unless_named(create):
    server, visitor = await create(network_rules=PYPI), await create(network_rules=EVERYTHING)
    serve = f"""
import socket
listener = socket.create_server(("", {ECHO}))
print(flush=True)
while peer := listener.accept()[0]:
    peer.send(peer.recv(5))
"""
    address = (await server.info()).address
    async with await server.start(["python3", "-c", serve]) as serving:
        await anext(aiter(serving))
        await assert_reach(visitor, closed=[f"tcp {address}"])
        await visitor.set_network_rules({f"{address}:{ECHO}": True})
        await assert_reach(visitor, open=[f"tcp {address}"])


async def test_another_name_server_is_closed(internet, create):
    sandbox = await create(network_rules=PYPI)
    await sandbox.write_file("/etc/resolv.conf", f"nameserver {NAME_SERVER}\n")
    internet.visits.clear()
    await assert_reach(sandbox, no_name=["tcp other.test"])
    assert not internet.visits


async def test_refusals_enter_the_trajectory_under_their_commands(create):
    sandbox = await create(network_rules=PYPI)
    await sh(sandbox, CONNECT)
    await assert_reach(sandbox, closed=[f"tcp {OTHER}", f"udp {OTHER_6}"])
    await assert_reach(sandbox, no_name=["tcp other.test"])
    await sandbox.stop()
    assert await refusals(sandbox) == [
        {},
        {("connection", f"tcp {OTHER}:{ECHO}"): 1, ("connection", f"udp [{OTHER_6}]:{ECHO}"): 1},
        {("lookup", "other.test"): 1},
    ]


async def test_the_same_refusal_is_counted_for_each_command(create):
    sandbox = await create(network_rules=PYPI)
    for _ in range(20):
        await sandbox.run_shell(f"exec 3<>/dev/tcp/{OTHER}/{ECHO}")
    assert await refusals(sandbox) == [{("connection", f"tcp {OTHER}:{ECHO}"): 1}] * 20


async def test_a_flood_is_limited_and_harms_no_neighbour(create):
    flooder, neighbour = await create(network_rules=PYPI), await create(network_rules=PYPI)
    flood = f"""
import itertools, socket
peer = socket.socket(type=socket.SOCK_DGRAM)
for count in itertools.count():
    peer.sendto(b"x", ("{OTHER}", 1024 + count % 60000))
    if count == 20000:
        print(flush=True)
"""
    async with await flooder.start(["python3", "-c", flood]) as flooding:
        await anext(aiter(flooding))
        await assert_reach(neighbour, open=every_way("index.test"))
    [refused] = await refusals(flooder)
    assert ("limit", "refusal_rate") in refused and len(refused) < 100
    assert await refusals(neighbour) == [{}]


async def test_a_rule_that_allows_nothing_still_has_attempts_recorded(create):
    sandbox = await create(network_rules={"*": False})
    ping = f"""
        import socket
        peer = socket.socket(type=socket.SOCK_DGRAM, proto=socket.IPPROTO_ICMP)
        peer.sendto(bytes([8, 0, 0, 0, 0, 0, 0, 0]), ("{OTHER}", 0))
        socket.getnameinfo(("{OTHER}", 0), 0)
    """
    await python(sandbox, ping)
    await assert_reach(sandbox, no_name=["tcp other.test"])
    assert await refusals(sandbox) == [
        {("connection", f"icmp {OTHER}"): 1},
        {("lookup", "other.test"): 1},
    ]


async def test_a_large_datagram_arrives_and_a_closed_port_says_so(create):
    code = f"""
        import socket
        peer = socket.socket(type=socket.SOCK_DGRAM)
        peer.connect(("{INDEX}", {ECHO}))
        peer.send(bytes(8000))
        print(len(peer.recv(9000)))
    """
    sandbox = await create(network_rules={INDEX: True})
    assert await python(sandbox, code) == "8000"
    await assert_reach(sandbox, closed=[f"udp {INDEX} {UNUSED_PORT}"])
    assert await refusals(sandbox) == [{}, {}]


async def test_a_sandbox_has_only_so_many_connections(create):
    greedy, neighbour = await create(network_rules=PYPI), await create(network_rules=PYPI)
    hoard = f"""
import socket, time
held = []
while (peer := socket.socket()).connect_ex(("{INDEX}", {ECHO})) == 0:
    held.append(peer)
print(len(held), end="", flush=True)
time.sleep({FOREVER})
"""
    await sh(greedy, "getent ahostsv4 index.test")
    async with await greedy.start(["python3", "-c", hoard]) as hoarding:
        assert (await anext(aiter(hoarding))).data == b"512"
        await assert_reach(neighbour, open=every_way("index.test"))
    assert (await refusals(greedy))[1] == {("limit", "connections"): 1}
    await eventually(lambda: succeeds(greedy, CONNECT), "its connections are given back")


async def test_much_data_arrives_whole_and_each_half_closes_alone(create):
    code = f"""
        import random, socket, threading
        data = random.Random(1).randbytes(16 << 20)
        peer = socket.create_connection(("index.test", {ECHO}))
        threading.Thread(target=lambda: (peer.sendall(data), peer.shutdown(socket.SHUT_WR))).start()
        print(peer.makefile("rb").read() == data)
    """
    assert await python(await create(network_rules=PYPI), code) == "True"


async def test_rules_change_while_paused_and_it_stays_so(create):
    sandbox = await create()
    await sandbox.pause()
    await sandbox.set_network_rules(PYPI)
    assert (await sandbox.info()).state == "paused"
    async with held_connection(sandbox, "index.test") as echoes:
        await sandbox.pause()
        await sandbox.resume()
        assert await echoes()
        await sandbox.pause()
        await sandbox.set_network_rules({"npm": True})
        await sandbox.resume()
        assert not await echoes()


async def test_of_changes_at_once_one_holds_whole(create):
    sandbox = await create()
    choices = [{INDEX: True}, {OTHER: True}] * 10
    await asyncio.gather(*map(sandbox.set_network_rules, choices))
    [allowed] = (await sandbox.info()).network_rules
    [other] = {INDEX, OTHER} - {allowed}
    await assert_reach(sandbox, open=[f"tcp {allowed}"], closed=[f"tcp {other}"])


async def test_an_undefined_service_allows_nothing_and_says_how_to_define_it(create):
    sandbox = await create(network_rules=PYPI)
    with pytest.warns(DSecWarning, match=r"crates.*\[network\.services\]") as caught:
        await sandbox.set_network_rules({"crates": True, "maven": False})
    assert (await sandbox.info()).warnings == (str(caught[0].message),)
    await assert_reach(sandbox, no_name=["tcp index.test"])
    await sandbox.set_network_rules(PYPI)
    assert (await sandbox.info()).warnings == ()


@pytest.mark.parametrize(
    "rules",
    [
        {"": True},
        {"https://index.test/simple": True},
        {"index.test:65536": True},
        {"192.0.2.0/33": False},
        {"a.*.test": True},
        {"a" * 300 + ".test": True},
        {f"host-{number}.test": True for number in range(257)},
    ],
    ids=lambda rules: f"{next(iter(rules)):.30}",
)
async def test_a_bad_rule_is_refused_and_changes_nothing(create, rules):
    with pytest.raises(InvalidArgument, match="rule"):
        await create(network_rules=rules)
    sandbox = await create(network_rules=PYPI)
    with pytest.raises(InvalidArgument, match="rule"):
        await sandbox.set_network_rules(rules)
    assert (await sandbox.info()).network_rules == PYPI


async def test_as_many_long_rules_as_are_allowed_work(create):
    long = ".".join(["x" * 60] * 3)
    rules = {f"{long}.host-{number}.test": True for number in range(255)}
    await assert_reach(await create(network_rules=rules | PYPI), open=["tcp index.test"])


async def test_a_fork_has_the_latest_rules_and_an_address_of_its_own(create):
    sandbox = await create(network_rules={"npm": True})
    await sandbox.set_network_rules(PYPI)
    [copy] = await sandbox.fork(1)
    async with copy:
        await assert_reach(copy, open=["tcp index.test"], no_name=["tcp other.test"])
        assert (await copy.info()).address not in (None, (await sandbox.info()).address)


async def test_a_worker_gives_no_more_than_it_has(node, client):
    def args(rules, **keywords):
        return DSecContainerRunArgs("debian", network_rules=rules, **keywords)

    own = {"pypi": True, "192.0.2.0/24": True, OTHER: False}
    async with (
        await client.run_container(args(own, worker=True)) as worker,
        DSecClient(endpoint_of(node, worker, node.folder)) as inside,
        await inside.run_container(args(PYPI)) as sandbox,
    ):
        await assert_reach(sandbox, open=["tcp index.test"])
        for rules in {"npm": True}, {"192.0.0.0/16": True}, {NODE: True}:
            with pytest.raises(Forbidden, match="network"):
                await inside.run_container(args(rules))
            with pytest.raises(Forbidden, match="network"):
                await sandbox.set_network_rules(rules)
        await sandbox.set_network_rules({"192.0.2.0/24": True})
        await assert_reach(sandbox, open=[f"tcp {INDEX}"], closed=[f"tcp {OTHER}"])

        await worker.set_network_rules({})
        with pytest.raises(Forbidden, match="network"):
            await inside.run_container(args(PYPI))


async def test_a_build_reaches_what_its_rules_allow(client, create, tmp_path):
    async def build(*lines, **options):
        (tmp_path / "Dockerfile").write_text("\n".join(["FROM debian", shell, *lines]))
        return await client.build_image(tmp_path, "built-with-a-network", **options)

    shell = 'SHELL ["bash", "-c"]'
    fetch = f"{CONNECT}; echo fetched >&3; head -n 1 <&3 >/result"
    sandbox = await create(await build(f"RUN {fetch}", network_rules=PYPI))
    assert await sandbox.read_file("/result") == b"fetched\n"
    assert (await sandbox.info()).network_rules == {}

    # Nor does the cache give what these could not fetch.
    with pytest.raises(BuildFailed, match="no network"):
        await build(f"RUN {fetch}")
    with pytest.raises(BuildFailed, match="no network"):
        await build(f"RUN --network=none {fetch}", network_rules=PYPI)
    with pytest.raises(BuildFailed, match=r"refused index\.test"):
        await build(f"RUN {fetch}", network_rules={"npm": True})
    with pytest.raises(BuildFailed, match=r"network\.services"):
        await build(f"RUN {fetch}", network_rules={"crates": True})


async def test_the_command_line_takes_rules(node, client, tmp_path):
    run = "run", "--allow", "*.test", "--deny", "npm", "debian", "getent", "ahostsv4"
    assert node.cli(*run, "index.test").stdout.startswith(INDEX)
    node.cli(*run, "other.test", expect=2)
    assert "network.services" in node.cli("run", "--allow", "crates", "debian", "true").stderr

    (tmp_path / "Dockerfile").write_text("FROM debian\nRUN getent hosts index.test")
    node.cli("image", "build", "--allow", "pypi", tmp_path, "built-with-a-network")

    id = node.cli("run", "--detach", "--allow", "pypi", "debian").stdout.strip()
    async with await client.attach(id) as sandbox:
        [listed] = [
            each for each in json.loads(node.cli("ps", "--json").stdout) if each["id"] == id
        ]
        assert (listed["network_rules"], listed["address"]) == (
            PYPI,
            (await sandbox.info()).address,
        )


async def test_the_blocking_client_changes_rules(node, sandbox):
    with sync.DSecClient(node.endpoint) as blocking:
        blocking.attach(sandbox.id).set_network_rules(PYPI)
    await sh(sandbox, CONNECT)


async def test_a_restored_sandbox_has_its_rules_and_outside_connections_are_reset(client, create):
    sandbox = await create(network_rules={INDEX: True})
    await sandbox.write_file("/hold.py", HOLD)
    await sh(sandbox, f"mkfifo /in /out; python3 /hold.py {INDEX} <>/in 1<>/out 2>/dev/null &")

    def echoes(it):
        return sh(it, "echo >/in; head -1 /out")

    assert await echoes(sandbox) == "open"
    point = await sandbox.checkpoint()
    assert await echoes(sandbox) == "open"
    async with await client.restore(point) as restored:
        await sandbox.set_network_rules({OTHER: True})
        await sandbox.rollback(point)
        assert [await echoes(sandbox), await echoes(restored)] == ["cut", "cut"]
        await assert_reach(restored, open=[f"tcp {INDEX}"], closed=[f"tcp {OTHER}"])
        await assert_reach(sandbox, open=[f"tcp {OTHER}"], closed=[f"tcp {INDEX}"])
