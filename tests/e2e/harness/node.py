"""A real `dsec serve`, and the command line."""

import json
import os
import re
import signal
import socket
import subprocess
import tempfile
from collections import deque
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from libdsec import DSecClient, DSecError, sync

from . import processes
from .cgroups import Enclosure
from .timing import PATIENCE_S, scaled, wait_until

# Importing Debian is the longest thing that a command does.
COMMAND_TIMEOUT_S = scaled(90)

# The kernel may offer one again that its taker has yet to bind.
_PORTS_GIVEN = deque(maxlen=256)


# Whether clients reach each node through a gateway of its own.
THROUGH_GATEWAY = bool(os.environ.get("DSEC_TEST_GATEWAY"))

# Of each node whose test does not say.
SHARDS = int(os.environ.get("DSEC_TEST_SHARDS", "2"))


def binary():
    return os.environ["DSEC_BIN"]


def environment(**variables):
    """Without the user's own settings, so that no test reaches a node or a registry that it did
    not start."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("DSEC_")}
    inherited |= {name: os.environ[name] for name in ["DSEC_CRIU"] if name in os.environ}
    sealed = {"DSEC_REGISTRY": "none", "DOCKER_CONFIG": "/nonexistent"}
    return inherited | sealed | {name: str(value) for name, value in variables.items()}


def run(argv, *, expect=0, env=None, text=True, timeout=COMMAND_TIMEOUT_S, **options):
    """Runs a program on the host. `expect` is its exit code, or None for any."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    done = subprocess.run(
        [str(item) for item in argv],
        env=environment(**(env or {})),
        capture_output=True,
        text=text,
        timeout=timeout,
        **options,
    )
    assert expect in (None, done.returncode), done
    return done


def free_tcp_endpoint():
    while True:
        with socket.create_server(("127.0.0.1", 0)) as reserved:
            if (port := reserved.getsockname()[1]) not in _PORTS_GIVEN:
                _PORTS_GIVEN.append(port)
                return f"tcp://127.0.0.1:{port}"


def post_json(url, body, token=None):
    """Gives the JSON of the answer. No proxy is used, whatever the environment names."""
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    if token:
        request.add_header("Authorization", f"Bearer {token}")
    with build_opener(ProxyHandler({})).open(request, timeout=PATIENCE_S) as response:
        return json.load(response)


def started(parent, role):
    children = processes.children(parent)
    return [pid for pid in children if f"internal\0{role}" in processes.read(pid, "cmdline")]


def answers(endpoint):
    with suppress(DSecError), sync.DSecClient(endpoint, retry_timeout=0) as client:
        client.list()
        return True
    return False


class Service:
    """A process with a log, in a session of its own."""

    def __init__(self, argv, log, env=None):
        self.argv, self.process, self._env, self._log = argv, None, env or {}, log

    def spawn(self):
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [str(item) for item in self.argv],
                env=environment(**self._env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self

    def until(self, check, what):
        wait_until(lambda: check() or self.process.poll() is not None, what)
        assert self.process.poll() is None, self.log()
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def log(self):
        return self._log.read_text(errors="replace") if self._log.exists() else ""


class Node:
    def __init__(
        self,
        site,
        *,
        program=None,
        shards=SHARDS,
        listen=(),
        http=None,
        env=None,
        defaults=None,
        **config,
    ):
        """With `program`, it runs that build, through a link that `install` can point elsewhere."""
        self.folder = Path(tempfile.mkdtemp(prefix="node-", dir=site.folder))
        self.folder.chmod(0o755)
        self.program = self.folder / "dsec" if program else binary()
        if program:
            self.install(program)
        self.root = self.folder / "root"
        self.socket = self.folder / "node.sock"
        #: The socket that clients use.
        self.door = self.folder / "gateway.sock" if THROUGH_GATEWAY else self.socket
        self.endpoint, self.own_endpoint = f"unix://{self.door}", f"unix://{self.socket}"
        gateway = [self.program, "gateway", "--listen", self.endpoint, "--node", self.own_endpoint]
        # More than a node's queue of function calls holds, so that tests reach the node's limit.
        gateway += ["--node-timeout", scaled(10), "--max-buffered-mb", "2048"]
        gateway += ["--socket-group", config["socket_group"]] if "socket_group" in config else []
        self._gateway = Service(gateway, self.folder / "gateway.log")
        self.enclosure = Enclosure(site.cgroups)
        self.process = None
        self._env = env or {}
        self._log = self.folder / "log"

        config = {"scratch_size_mb": 2048} | config
        config |= {f"defaults.{name}": value for name, value in (defaults or {}).items()}
        config_file = self.folder / "config.toml"
        config_file.write_text("".join(f"{name} = {json.dumps(config[name])}\n" for name in config))
        self.argv = [self.program, "serve", "--root", self.root, "--store", site.store]
        self.argv += ["--shards", str(shards), "--config", config_file, "--allow-emulation"]
        for endpoint in self.own_endpoint, *listen:
            self.argv += ["--listen", endpoint]
        if Path(kernel := os.environ.get("DSEC_KERNEL", "")).is_file():
            self.argv += ["--kernel", kernel]
        if http:
            self.argv += ["--http", http]

    def start(self):
        self._spawn()
        wait_until(lambda: self.answers() or self.process.poll() is not None, "the node is ready")
        if self.process.poll() is not None:
            pytest.fail(f"the node exited with {self.process.returncode}:\n{self.log()}")
        if THROUGH_GATEWAY:
            if not self._gateway.process:
                self._gateway.spawn()
            self._gateway.until(lambda: answers(self.endpoint), "the gateway is ready")
        return self

    def refusal(self):
        """What a node says that must not start."""
        self._spawn()
        assert self.process.wait(PATIENCE_S) not in (0, 101), self.log()
        assert not self.socket.exists()
        return self.log()

    def stop(self):
        self.process.terminate()
        return self.process.wait(PATIENCE_S)

    def install(self, program):
        """Puts another build at the node's path. What runs already is not affected."""
        link = self.folder / "dsec"
        link.unlink(missing_ok=True)
        link.symlink_to(program)

    def upgrade(self, program):
        """Has the supervisor start an engine of another build, and waits until that is ready."""
        logged = len(self.log())
        self.install(program)
        self.process.send_signal(signal.SIGUSR2)
        ended = lambda: re.search('"upgraded"|the upgrade failed', self.log()[logged:])  # noqa: E731
        assert wait_until(ended, "the upgrade has ended")[0] == '"upgraded"', self.log()[logged:]

    def kill_engine(self):
        """Returns once it is dead, which may be before there is another."""
        engine = self.engine
        os.kill(engine, signal.SIGKILL)
        wait_until(lambda: engine not in started(self.supervisor, "engine"), "the engine is dead")

    def kill_supervisor(self):
        self.process.kill()
        self.process.wait(PATIENCE_S)

    def kill_cache(self):
        """The supervisor then starts over."""
        logged = len(self.log())
        os.kill(*started(self.supervisor, "cache"), signal.SIGKILL)
        wait_until(lambda: '"listening"' in self.log()[logged:], "the node has started over")

    def kill_all(self):
        """As a reboot does, but for the files that were not yet on the disk."""
        self.enclosure.remove()
        self.process.wait(PATIENCE_S)

    def destroy(self):
        self._gateway.kill()
        try:
            if self.process:
                with suppress(subprocess.TimeoutExpired):
                    self.stop()
        finally:
            self.enclosure.remove()
            if self.process:
                self.process.wait()

    @contextmanager
    def serving(self):
        """For a node that several tests share. It must stop cleanly after them."""
        try:
            yield self.start()
            assert self.stop() == 0, self.log()
        finally:
            self.destroy()
            print(self.log()[-4000:])

    def answers(self):
        return answers(self.own_endpoint)

    def client(self):
        return DSecClient(self.endpoint)

    def cli(self, *arguments, **options):
        return run([self.program, *arguments], env={"DSEC_ENDPOINT": self.endpoint}, **options)

    def log(self):
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    @property
    def supervisor(self):
        return self.process.pid

    @property
    def engine(self):
        [engine] = started(self.supervisor, "engine")
        return engine

    def http_servers(self):
        """The HTTP server's process, unless it is between two lives."""
        return started(self.supervisor, "http")

    def routers(self):
        """The router's process, once a sandbox has needed it."""
        return started(self.supervisor, "router")

    @property
    def scratch(self):
        return Path(f"/proc/{self.supervisor}/root{self.root}/run/scratch")

    def launchers(self):
        """A container's first process has its launcher's command line until it executes."""
        found = {pid: processes.status(pid) for pid in started(self.engine, "launcher")}
        return [pid for pid in found if not found[pid].get("NSpid", "\t1").endswith("\t1")]

    def agents(self):
        """Adopted ones too, which are not the engine's children."""
        return self._first_processes("dsec-agent")

    def spares(self):
        return self._first_processes("dsec-spare")

    def _first_processes(self, name):
        found = {pid: processes.status(pid) for pid in self.enclosure.pids()}
        firsts = [pid for pid in found if found[pid].get("NSpid", "").endswith("\t1")]
        return [pid for pid in firsts if found[pid]["Name"] == name]

    def _spawn(self):
        # In a session of its own, so that Ctrl-C reaches pytest, which then stops it in order.
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                self.enclosure.command(self.argv),
                env=environment(**self._env),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                start_new_session=True,
            )
