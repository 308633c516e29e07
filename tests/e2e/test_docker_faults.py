"""`dsec docker` when the platform fails, and when its clients do."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from docker.errors import APIError, ImageNotFound, NotFound
from harness import docker_front, processes, tars
from harness.docker_front import sh
from harness.timing import wait_until


@pytest.fixture
def own_node(new_node):
    return new_node(scratch_size_mb=8192).start()


@pytest.fixture
def daemon(site, own_node):
    with docker_front.daemon(site, own_node.endpoint) as daemon:
        yield daemon


@pytest.mark.parametrize("count", [20, pytest.param(1000, marks=pytest.mark.slow)])
def test_containers_outlive_the_daemon_and_the_engine(daemon, own_node, count):
    def make(name):
        sh(daemon.sleeper(name=name, labels={"own": name}), f"echo {name} >/name")

    def check(name):
        container = daemon.client.containers.get(name)
        assert (container.status, container.labels) == ("running", {"own": name})
        assert sh(container, "cat /name") == name

    names = [f"kept-{number}" for number in range(count)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(make, names))
        for kills in (
            [daemon.restart],
            [own_node.kill_engine],
            [own_node.kill_engine, daemon.restart],
        ):
            for kill in kills:
                kill()
            list(pool.map(check, names))
    assert len(daemon.api.containers()) == count


def test_what_ended_while_the_daemon_was_away_has_its_code_and_its_logs(daemon, own_node):
    script = "echo before; until [ -e /go ]; do sleep 0.01; done; echo after; exit 9"
    run = daemon.client.containers.run
    container = run("debian", ["sh", "-c", script], detach=True, network_mode="none")
    daemon.kill()
    sandbox = own_node.cli("ps", "-q").stdout.strip()
    own_node.cli("exec", sandbox, "--", "touch", "/go", expect=None)
    daemon.restart()
    assert (container.wait()["StatusCode"], container.logs()) == (9, b"before\nafter\n")


def test_an_exec_streams_on_through_a_kill_of_the_engine(daemon, own_node):
    script = "for n in $(seq 300); do echo $n; sleep 0.003; done; exit 4"
    started = daemon.api.exec_create(daemon.sleeper().id, ["sh", "-c", script])
    output = daemon.api.exec_start(started, stream=True)
    first = next(output)
    own_node.kill_engine()
    assert (first + b"".join(output)).split() == [b"%d" % n for n in range(1, 301)]
    assert daemon.api.exec_inspect(started)["ExitCode"] == 4


@pytest.mark.parametrize("tty", [False, True])
@pytest.mark.parametrize("victim", ["sandbox", "daemon"])
def test_a_fault_in_the_middle_of_a_stream_raises(daemon, own_node, victim, tty):
    container = daemon.sleeper()
    started = daemon.api.exec_create(container.id, ["sh", "-c", "echo begun; sleep 1000"], tty=tty)
    with ThreadPoolExecutor() as pool:
        calls = [
            pool.submit(daemon.api.exec_start, started, tty=tty),
            pool.submit(container.wait),
        ]
        wait_until(lambda: daemon.api.exec_inspect(started)["Pid"], "it runs")
        os.kill(*own_node.agents() if victim == "sandbox" else [daemon.process.pid], signal.SIGKILL)
        assert [isinstance(call.exception(), OSError) for call in calls] == [True, True]
    if victim == "sandbox":
        for call in lambda: daemon.api.exec_inspect(started), lambda: container.exec_run("true"):
            with pytest.raises(APIError) as raised:
                call()
            assert raised.value.is_server_error()
        container.remove()


def test_the_loss_of_a_neighbour_is_no_exit_code_either(daemon, own_node):
    daemon.client.networks.create("pair", internal=True)
    client, before = daemon.sleeper(network="pair"), set(own_node.agents())
    database = daemon.sleeper(network="pair")
    os.kill(*set(own_node.agents()) - before, signal.SIGKILL)
    with pytest.raises(requests.RequestException):
        database.wait()
    with pytest.raises(OSError):
        client.exec_run("false")


def test_nor_is_the_loss_of_a_volume(daemon, own_node):
    daemon.client.volumes.create("data")
    [holder] = own_node.agents()
    container = daemon.sleeper(volumes=["data:/data"])
    os.kill(holder, signal.SIGKILL)
    wait_until(lambda: len(own_node.cli("ps", "-q").stdout.split()) == 1, "the node has noticed")
    with pytest.raises(OSError):
        container.exec_run("touch /data/file")


def post(path, body=b"", length=None, more=""):
    headers = f"Host: docker\r\n{more}Content-Length: {length or len(body)}\r\n"
    return f"POST {path} HTTP/1.1\r\n{headers}\r\n".encode() + body


BAD_REQUESTS = [
    (b"\x16\x03\x01 not HTTP\r\n\r\n", 400, ""),
    (post("/containers/create", b"{"), 400, "JSON"),
    (post("/containers/create", b"[" * 100_000), 400, "JSON"),
    (post("/containers/create", b'{"Image": 5}'), 400, "Image"),
    (post("/containers/create", b'{"Image": "debian", "Cmd": "true", "Novel": 1}'), 400, "Novel"),
    (post("/containers/create?name=../up", b'{"Image": "debian"}'), 400, "name"),
    (post("/containers/create", length=1 << 30), 413, "limit"),
    (post("/containers/create", more=f"X: {'x' * (1 << 20)}\r\n"), 431, ""),
    (post("/volumes/create", b'{"Name": "../up"}'), 400, "name"),
    (post("/build", b"no tar"), 400, "tar"),
    (post("/plugins/pull"), 501, "plugins"),
]


def test_a_bad_request_gets_its_cause(daemon, own_node):
    for request, status, cause in BAD_REQUESTS:
        with daemon.send(request) as connection:
            head, _, body = connection.recv(1 << 16).partition(b"\r\n\r\n")
        assert int(head.split()[1]) == status, (request[:80], body)
        assert not cause or cause in json.loads(body)["message"], request[:80]
    assert own_node.cli("ps", "-q").stdout == ""


def test_a_client_that_vanishes_leaves_nothing_behind(daemon, own_node):
    baseline, container = daemon.descriptors(), daemon.sleeper()
    flood = daemon.api.exec_create(container.id, ["head", "-c", "200M", "/dev/zero"])["Id"]
    tar = tars.content([tars.file("first", b"x"), tars.file("second", bytes(1 << 20))])
    upload = post(f"/containers/{container.id}/archive?path=/tmp", tar[:4096], len(tar))
    upgrade = "Connection: Upgrade\r\nUpgrade: tcp\r\n"
    stalled = [
        daemon.send(request)
        for request in (
            b"GET /containers/js",
            upload.replace(b"POST", b"PUT"),
            post(f"/exec/{flood}/start", b"{}", more=upgrade),
            post(f"/containers/{container.id}/attach?stream=1&stdout=1", more=upgrade),
            post(f"/containers/{container.id}/wait"),
            post(f"/containers/{container.id}/archive?path=/usr").replace(b"POST", b"GET"),
            post(f"/containers/{container.id}/logs?follow=1&stdout=1").replace(b"POST", b"GET"),
            post("/events").replace(b"POST", b"GET"),
        )
    ]
    wait_until(lambda: daemon.api.exec_inspect(flood)["Pid"], "the flood has begun")
    assert sh(container, "echo answers") == "answers"
    for connection in stalled:
        connection.close()
    wait_until(lambda: daemon.api.exec_inspect(flood)["ExitCode"] == 0, "the flood has ended")
    assert sh(container, "ls /tmp") == ""
    daemon.api.close()
    wait_until(lambda: daemon.descriptors() <= baseline, "the connections are closed")
    assert processes.peak_memory_mb(daemon.process.pid) < 150


@pytest.mark.slow
def test_a_client_that_stalls_in_a_body_is_told_so(daemon):
    with daemon.send(post("/containers/create", b"{", 100)) as connection:
        assert connection.recv(1 << 16).startswith(b"HTTP/1.1 408")


@pytest.mark.cluster
def test_a_project_reaches_nothing_of_another(site, new_cluster):
    cluster = new_cluster(etcd=True)
    cluster.add_node(), cluster.add_node()
    gateway = cluster.add_gateway()
    tokens = gateway.project("owner"), gateway.project("stranger", "--offline", "true")
    with (
        docker_front.daemon(site, gateway.endpoint, token=tokens[0]) as owner,
        docker_front.daemon(site, gateway.endpoint, token=tokens[1]) as stranger,
    ):
        owner.client.networks.create("own", internal=True)
        pair = [
            owner.sleeper(name=name, network="own", volumes=["own:/own"]) for name in ("one", "two")
        ]
        sh(pair[0], "touch /own/file")
        assert sh(pair[1], "ls /own") == "file"
        assert sh(pair[0], "getent hosts two").endswith("two")
        pair[0].commit("private")
        # Not even under the same name.
        stranger.argv += ["--name", json.loads(owner.log().splitlines()[-1])["name"]]
        stranger.restart()
        assert stranger.api.containers(all=True) == stranger.client.volumes.list() == []
        with pytest.raises(NotFound):
            stranger.api.get_archive(pair[0].id, "/etc/passwd")
        with pytest.raises(NotFound):
            stranger.sleeper(network="own")
        with pytest.raises(ImageNotFound):
            stranger.client.containers.create("private", network_mode="none")
        with pytest.raises(APIError, match="offline"):
            stranger.sleeper(network_mode=None)
