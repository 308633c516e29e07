"""Clients that are slow or silent, many at once, hold up no other.

Each test has them fill something that all share. They are dropped after 10 s or more in any case,
so a test shows that some are still connected when the good client has been served.
"""

import resource
import socket
import ssl
import threading
from contextlib import ExitStack, contextmanager, suppress

import pytest
import requests
from harness import schema
from harness.cluster import OPERATOR
from harness.fncalls import output
from harness.node import free_tcp_endpoint
from harness.timing import PATIENCE_S, eventually, wait_until
from test_gateway import scrape
from test_run_code import MAX_BODY_BYTES, MIB, Front, head

from libdsec import DSecClient, DSecContainerRunArgs

DESCRIPTORS = 200


@pytest.fixture
def crowd():
    """Opens connections that each send the same bytes, and then neither send nor read."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))

    def crowd(url, count, said=b""):
        if count + 1000 > limits[1]:
            pytest.skip(f"{count} connections need more descriptors than this host allows")
        address = "127.0.0.1", int(url.rpartition(":")[2])
        peers = []
        for index in range(count):
            # One address runs short of ports.
            source = f"127.0.0.{1 + index // 2000}", 0
            peers.append(stack.enter_context(socket.create_connection(address, PATIENCE_S, source)))
            with suppress(ConnectionError):
                peers[-1].sendall(said.encode() if isinstance(said, str) else said)
        return peers

    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        yield crowd


def is_open(peer):
    established = 1
    return peer.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == established


@contextmanager
def trickling(peers):
    def trickle():
        while not done.wait(0.1):
            for peer in peers:
                with suppress(OSError):
                    peer.send(b" ")

    done, thread = threading.Event(), threading.Thread(target=trickle)
    thread.start()
    try:
        yield peers
    finally:
        done.set()
        thread.join()


def limit_descriptors(gateway):
    resource.prlimit(gateway.process.pid, resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))


@pytest.fixture
def front(new_own_node):
    front = Front(new_own_node)
    assert front.run()["status"] == "Success"
    return front


def test_bodies_that_are_only_announced_take_no_memory(front, crowd):
    with trickling(crowd(front.url, 50, head(MAX_BODY_BYTES))) as slow:
        assert front.run(stdin="a" * MIB)["status"] == "Success"
        assert all(map(is_open, slow))


def test_a_reply_that_comes_before_its_body_says_that_the_connection_ends(front, crowd):
    """Or the client would send its next request there."""
    start = head(9).replace("/run_code", "/process.Process/Start").replace("/json", "/connect+json")
    [peer] = crowd(front.url, 1, start.replace("Host:", "E2b-Sandbox-Id: gone\r\nHost:"))
    assert b"\r\nconnection: close\r\n" in peer.recv(4096).lower()


@pytest.mark.slow
def test_bodies_that_stall_give_up_their_memory(front, crowd):
    nearly_all = head(MAX_BODY_BYTES).encode() + b" " * (MAX_BODY_BYTES - 10_000)
    with trickling(crowd(front.url, 8, nearly_all)) as slow:
        assert front.run(stdin="a" * MIB)["status"] == "Success"
        assert 0 < sum(map(is_open, slow)) < 8


@pytest.mark.slow
def test_requests_that_stall_give_up_their_places(front, crowd):
    slow = crowd(front.url, 8192, head(100))
    assert front.run()["status"] == "Success"
    wait_until(lambda: not is_open(slow[0]), "the oldest is dropped")
    assert front.run()["status"] == "Success"
    assert is_open(slow[-1])


@pytest.mark.slow
def test_silent_connections_make_way_at_the_http_server(front, crowd):
    silent = crowd(front.url, 16_384)
    with trickling(crowd(front.url, 20, "POST /run_code HTTP/1.1\r\nPadding:")) as slow:
        assert front.run()["status"] == "Success"
        assert not is_open(silent[0]) and is_open(slow[-1])
    assert '"short_of":"connections"' in front.node.log()


@pytest.mark.cluster
def test_slow_connections_give_up_their_descriptors(new_cluster, crowd):
    cluster = new_cluster()
    cluster.add_node()
    gateway = cluster.add_gateway()
    limit_descriptors(gateway)
    with trickling(crowd(gateway.url, DESCRIPTORS, "POST /run_code HTTP/1.1\r\nPadding:")) as slow:
        job = {"code": "print(1)", "language": "python"}
        url = f"{gateway.url}/run_code?image=debian"
        reply = requests.post(url, json=job, proxies={"http": ""}, timeout=PATIENCE_S)
        assert reply.json()["status"] == "Success"
        assert not is_open(slow[0]) and is_open(slow[-1])


def half_a_tls_handshake():
    sent = ssl.MemoryBIO()
    session = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), sent, server_hostname="a")
    with suppress(ssl.SSLWantReadError):
        session.do_handshake()
    return sent.read()


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("count", "descriptors"),
    [(DESCRIPTORS + 50, DESCRIPTORS), pytest.param(16_384 + 50, None, marks=pytest.mark.slow)],
)
async def test_silent_connections_make_way_at_a_gateway(
    new_cluster, crowd, monkeypatch, count, descriptors
):
    cluster = new_cluster(tls=True)
    cluster.add_node()
    gateway, hello = cluster.add_gateway(), half_a_tls_handshake()
    monkeypatch.setenv("DSEC_TLS_CA", str(cluster.trust["DSEC_TLS_CA"]))
    async with gateway.client() as idle:
        await idle.list()
        if descriptors:
            limit_descriptors(gateway)
        silent = crowd(gateway.endpoint, 20, hello) + crowd(gateway.endpoint, 20, hello[:50])
        silent += crowd(gateway.endpoint, count - 40)
        async with gateway.client(retry_timeout=0) as client:
            assert await output(client, "print(1)") == "1"
        assert not any(map(is_open, silent[:40])) and is_open(silent[-1])
        assert await idle.list() == []


@pytest.mark.slow
async def test_silent_connections_make_way_at_a_node(new_node, crowd):
    endpoint = free_tcp_endpoint()
    new_node(listen=[endpoint], token=OPERATOR).start()
    silent = crowd(endpoint, 8192 + 50)
    async with DSecClient(endpoint, OPERATOR, retry_timeout=0) as client:
        assert await client.list() == []
    assert is_open(silent[-1]) and not is_open(silent[0])


def greeting():
    return schema.frame(0, "Hello", {"min_version": 1, "max_version": 1, "token": OPERATOR})


def fncall(number, code, is_whole):
    request = schema.frame(number, "FnCall", {"image": "debian", "language": "bash", "code": code})
    return request + schema.frame(number, "EndOfInput", {}) * is_whole


@pytest.mark.cluster
async def test_a_slow_caller_holds_no_permit_for_function_calls(new_cluster, crowd):
    cluster = new_cluster()
    cluster.add_node(**{"fncall.max_running": 1})
    gateway = cluster.add_gateway()
    calls = fncall(1, "true", is_whole=False) + fncall(2, "head -c 5M /dev/zero", is_whole=True)
    [slow] = crowd(gateway.endpoint, 1, greeting() + calls)
    await eventually(lambda: scrape(gateway)("gateway_buffered_bytes") > 64 << 10, "output waits")
    async with gateway.client() as client:
        assert await output(client, "print(1)", queue_timeout=PATIENCE_S) == "1"
    assert is_open(slow) and scrape(gateway)("gateway_buffered_bytes") > 64 << 10


@pytest.mark.slow
@pytest.mark.cluster
async def test_many_small_slow_clients_go_before_a_large_good_one(new_cluster, crowd):
    cluster = new_cluster()
    cluster.add_node()
    gateway = cluster.add_gateway("--max-buffered-mb", "16")
    async with gateway.client(retry_timeout=0) as good:
        sandbox = await good.run_container(DSecContainerRunArgs("debian"))
        # A script is held for as long as its call is open.
        script = "until test -e /go; do sleep 0.1; done #" + "a" * 100_000
        waiting = [await sandbox.start(["sh", "-c", script]) for _ in range(20)]
        unfinished = (8 * MIB).to_bytes(4, "little") + bytes(MIB)
        slow = crowd(gateway.endpoint, 30, greeting() + unfinished)
        await eventually(lambda: sum(map(is_open, slow)) < 16, "slow clients are dropped")
        await sandbox.write_file("/go", b"")
        assert [(await each.wait()).exit_code for each in waiting] == [0] * 20
