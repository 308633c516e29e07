"""What a client says when there is no node to talk to."""

import asyncio
import socket
import threading
from contextlib import contextmanager

import pytest

import libdsec
from libdsec import DSecError, InvalidArgument, Unauthenticated, Unavailable, sync
from libdsec._endpoint import Endpoint

pytestmark = pytest.mark.timeout(60)


@pytest.fixture(params=["async", "sync"])
def connect(request):
    async def open_async(endpoint):
        async with libdsec.DSecClient(endpoint):
            pass

    if request.param == "sync":
        return lambda endpoint: sync.DSecClient(endpoint).open()
    return lambda endpoint: asyncio.run(open_async(endpoint))


@contextmanager
def server_that_answers(*answers):
    def serve():
        for answer in answers:
            with listener.accept()[0] as peer:
                peer.recv(4096)
                peer.sendall(answer)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        yield f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        thread.join()


def test_a_missing_socket_says_how_to_start_a_node(connect, tmp_path):
    with pytest.raises(Unavailable, match=r"no node is running .* dsec serve") as raised:
        connect(f"unix://{tmp_path}/none")
    assert raised.value.retryable


def test_a_port_that_nobody_listens_on(connect):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(Unavailable, match="no node is running"):
            connect(f"tcp://127.0.0.1:{reserved.getsockname()[1]}")


def test_a_silent_peer_times_out(connect, monkeypatch):
    for module in "_endpoint", "_blocking":
        monkeypatch.setattr(f"libdsec.{module}.CONNECT_TIMEOUT_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        endpoint = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(Unavailable, match="did not answer"):
            connect(endpoint)


def test_a_peer_that_hangs_up_gets_one_more_try(connect):
    with server_that_answers(b"", b"") as endpoint, pytest.raises(Unavailable, match="was lost"):
        connect(endpoint)


def test_a_peer_that_speaks_another_protocol(connect):
    with (
        server_that_answers(b"HTTP/1.1 400 Bad Request\r\n\r\n") as endpoint,
        pytest.raises(DSecError, match="oversized frame") as raised,
    ):
        connect(endpoint)
    assert not raised.value.retryable


def test_a_forbidden_socket_says_how_to_get_access():
    error = Endpoint.resolve("unix:///some/socket").unreachable(PermissionError())
    assert isinstance(error, Unauthenticated)
    assert "socket_group" in str(error)


@pytest.mark.parametrize(
    "endpoint",
    [
        *("", "/run/dsec.sock", "localhost:7000", "http://localhost:7000", "unix://", "unix://\0"),
        *("tcp://localhost", "tcp://:7000", "tcp://localhost:x", "tcp://localhost:70000"),
        *("tcp://localhost:7000/path", "tcp://me@localhost:7000", "tcp://[::1:7000", 7000),
    ],
)
def test_a_malformed_endpoint_is_refused(endpoint):
    with pytest.raises(InvalidArgument, match="unix://PATH or tcp://HOST:PORT"):
        libdsec.DSecClient(endpoint)


def test_an_ipv6_address_goes_in_brackets():
    assert Endpoint.resolve("tcp://[::1]:7000").address == ("::1", 7000)


def test_the_argument_beats_the_environment_which_beats_the_default(monkeypatch):
    monkeypatch.setenv("DSEC_ENDPOINT", "unix:///from/env")
    assert "unix:///given" in repr(libdsec.DSecClient("unix:///given"))
    assert "unix:///from/env" in repr(libdsec.DSecClient())
    monkeypatch.setenv("DSEC_ENDPOINT", "")
    assert "unix:///run/dsec/dsec.sock" in repr(libdsec.DSecClient())


def test_a_closed_client_refuses_calls_until_it_is_opened(tmp_path):
    client = sync.DSecClient(f"unix://{tmp_path}/none")
    client.close()
    with pytest.raises(DSecError, match="closed") as raised:
        client.list()
    assert not raised.value.retryable
    with pytest.raises(Unavailable):
        client.open()


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf"), "60", None])
def test_a_bad_retry_timeout_is_refused(seconds):
    with pytest.raises(InvalidArgument, match="retry_timeout"):
        libdsec.DSecClient(retry_timeout=seconds)


def test_a_client_that_never_reached_its_node_does_not_wait(tmp_path):
    endpoint = f"unix://{tmp_path}/none"
    with pytest.raises(Unavailable, match=r"^no node is running"):
        sync.DSecClient(endpoint, retry_timeout=3600).list()
    with pytest.raises(Unavailable, match=r"^no node is running"):
        asyncio.run(libdsec.DSecClient(endpoint, retry_timeout=3600).list())
