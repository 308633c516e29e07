"""`dsec docker`, through the real Docker CLI and Compose."""

import json
import os
import pty
import signal
import socket
import subprocess
from urllib.request import ProxyHandler, build_opener

import pytest
from harness import docker_front
from harness.node import environment
from harness.timing import PATIENCE_S, wait_until

pytestmark = pytest.mark.skipif(not docker_front.has_cli(), reason=docker_front.NO_CLI)


@pytest.fixture
def docker(daemon):
    return lambda *arguments, **options: daemon.cli(*arguments, **options).stdout.strip()


def test_run_passes_streams_and_the_exit_code(daemon, docker):
    script = "tr a-z A-Z; echo error >&2; exit 3"
    done = daemon.cli("run", "--rm", "-i", "debian", "sh", "-c", script, input="in\n", expect=3)
    assert (done.stdout, done.stderr) == ("IN\n", "error\n")
    assert docker("ps", "-aq") == ""
    daemon.cli("run", "--rm", "debian", "no-such-program", expect=127)
    assert "Privileged" in daemon.cli("run", "--privileged", "debian", "true", expect=125).stderr


def test_a_run_that_cannot_start_ends_and_removes_itself(daemon, docker):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = f"{taken.getsockname()[1]}:80"
        assert (
            "allocated"
            in daemon.cli("run", "--rm", "-p", port, "debian", "true", expect=125).stderr
        )
    assert docker("ps", "-aq") == ""


def test_run_has_a_terminal(daemon):
    ours, theirs = pty.openpty()
    with open(ours, "r+b", 0) as keys, open(theirs, "r+b", 0) as terminal:
        keys.write(b"tty; exit 6\n")
        assert (
            "/dev/pts/"
            in daemon.cli("run", "-it", "--rm", "debian", "sh", stdin=terminal, expect=6).stdout
        )


def test_a_container_from_run_to_rm(docker, tmp_path):
    script = "echo up; exec sleep infinity"
    docker("run", "-d", "--name", "box", "--label", "task=1", "debian", "sh", "-c", script)
    assert (
        docker("ps", "--filter", "label=task=1", "--format", "{{.Names}} {{.State}}")
        == "box running"
    )
    (tmp_path / "given").write_text("text\n")
    docker("cp", tmp_path / "given", "box:/tmp/renamed")
    docker("exec", "-i", "box", "sh", "-c", "cat >>/tmp/renamed", input="more\n")
    docker("cp", "box:/tmp", tmp_path / "back")
    assert (tmp_path / "back/renamed").read_text() == "text\nmore\n"
    assert docker("logs", "box") == "up"
    docker("commit", "box", "boxed:1")
    docker("rm", "-f", "box")
    assert docker("run", "--rm", "boxed:1", "cat", "/tmp/renamed") == "text\nmore"
    docker("rmi", "boxed:1")
    assert "boxed" not in docker("images", "--format", "{{.Repository}}")


def test_build_needs_no_other_variable(docker, tmp_path):
    (tmp_path / "given").write_text("copied")
    (tmp_path / "Dockerfile").write_text("""
        FROM debian
        ARG WORD
        COPY given /
        RUN --mount=type=tmpfs,target=/scratch echo " $WORD" >>/given
        CMD ["cat", "/given"]
    """)
    docker("build", "-t", "built", "--build-arg", "WORD=and run", tmp_path)
    assert docker("run", "--rm", "built") == "copied and run"


COMPOSE = """
services:
  store:
    image: debian
    command: python3 -m http.server -d /shared 8000
    volumes: [shared:/shared]
    ports: ["8000"]
    stop_signal: SIGKILL
    healthcheck:
      test: [CMD, python3, -c, "import socket; socket.create_connection(('localhost', 8000))"]
      interval: 100ms
      retries: 100
  main:
    build: .
    command: sleep infinity
    volumes: [shared:/shared, ./logs:/logs]
    depends_on: {store: {condition: service_healthy}}
volumes: {shared: {}}
"""


def test_compose_goes_up_and_down(docker, networked_node, tmp_path):
    (tmp_path / "compose.yaml").write_text(COMPOSE)
    (tmp_path / "Dockerfile").write_text("FROM debian\nRUN echo stock >/stock")
    compose = lambda *arguments: docker("compose", "-p", "shop", *arguments, cwd=tmp_path)  # noqa: E731
    compose("up", "--build", "--wait")
    states = map(json.loads, compose("ps", "--format", "json").splitlines())
    assert {each["Service"]: each["Health"] for each in states} == {"main": "", "store": "healthy"}
    fetch = "import urllib.request as r; r.urlretrieve('http://store:8000/stock', '/logs/got')"
    compose("exec", "-T", "main", "sh", "-c", f'cp /stock /shared && python3 -c "{fetch}"')
    assert (tmp_path / "logs/got").read_text() == "stock\n"
    with build_opener(ProxyHandler({})).open(
        f"http://{compose('port', 'store', '8000')}/stock"
    ) as page:
        assert page.read() == b"stock\n"
    assert "GET /stock" in compose("logs", "store")
    compose("down", "--volumes", "--rmi", "local")
    assert docker("volume", "ls", "-q") == networked_node.cli("ps", "-q").stdout == ""


@pytest.mark.parametrize("command", [("run", "--rm", "debian"), ("exec", "box")])
def test_a_fault_is_reported_as_the_daemons(daemon, networked_node, command):
    if "box" in command:
        daemon.sleeper(name="box")
    with subprocess.Popen(
        ["docker", *command, "sh", "-c", "echo begun; sleep 1000"],
        env=environment(**daemon.variables()),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as client:
        assert client.stdout.readline() == b"begun\n"
        os.kill(*networked_node.agents(), signal.SIGKILL)
        assert b"error from daemon in stream" in client.communicate(timeout=PATIENCE_S)[1]
    wait_until(lambda: not networked_node.agents(), "it has gone")
