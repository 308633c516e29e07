"""Registries on loopback: Debian's docker-registry, a relay that makes it unreliable, and a mock
for what neither will do."""

import base64
import json
import socket
import ssl
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from email.utils import formatdate
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

from . import oci
from .node import free_tcp_endpoint
from .timing import PATIENCE_S, wait_until

USER, PASSWORD = "trainer", "s3cret-word"
PASSWORD_BCRYPT = "$2b$04$sWCOQQ6VQ/D1OS2IC2wt8eobf9JljTuIkTn.X5Vt6VE80C4MjxZ2O"
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
TOKEN = "t0ken-of-the-mock"
IDENTITY_TOKEN = "an identity+token&more"


def free_host():
    return free_tcp_endpoint().removeprefix("tcp://")


def node_environment(default, folder):
    """Docker's configuration is in `folder`. No name can lead the node beyond loopback."""
    proxy = dict.fromkeys(["https_proxy", "HTTPS_PROXY"], f"http://{free_host()}")
    proxy |= {"no_proxy": "", "NO_PROXY": ""}
    return proxy | {"DSEC_REGISTRY": default, "DOCKER_CONFIG": folder}


def log_in(folder, *hosts, **entry):
    auths = dict.fromkeys(hosts, entry or {"auth": BASIC})
    (folder / "config.json").write_text(json.dumps({"auths": auths}))


class Registry:
    def __init__(self, folder):
        self.folder, self.host = folder, free_host()

    def push(self, layout, name, *options):
        login = ["--dest-tls-verify=false", "--dest-creds", f"{USER}:{PASSWORD}"]
        source, target = f"oci:{layout}:latest", f"docker://{self.host}/{name}"
        oci.skopeo_copy("--all", *login, *options, source, target)

    def downloads(self, name):
        """The blobs of a repository that have been asked for, once for each time."""
        lines = (self.folder / "access.log").read_text().splitlines()
        marker = f'"GET /v2/{name}/blobs/'
        return [line.partition(marker)[2].split()[0] for line in lines if marker in line]

    def listens(self):
        with suppress(ConnectionRefusedError):
            socket.create_connection(self.host.split(":")).close()
            return True
        return False


@contextmanager
def docker_registry(folder, *, private=False):
    registry = Registry(folder)
    config = {
        "version": 0.1,
        "log": {"level": "error"},
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": registry.host},
    }
    if private:
        (folder / "htpasswd").write_text(f"{USER}:{PASSWORD_BCRYPT}\n")
        config["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}}
    (folder / "config.yml").write_text(json.dumps(config))
    argv = ["docker-registry", "serve", folder / "config.yml"]
    with (folder / "access.log").open("w") as log, subprocess.Popen(argv, stdout=log) as process:
        try:
            wait_until(registry.listens, "the registry listens")
            yield registry
        finally:
            process.kill()


class Mock(ThreadingHTTPServer):
    """Serves a layout under every repository name."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.layout = oci.Layout()
        # Each is a path and its Authorization header.
        self.requests = []
        # If set, USER gets this token, and nothing is served without it.
        self.token = None
        # Whether anyone else gets it too.
        self.is_public = False
        self.realm = f"http://{self.host}/token"
        # The fields of each form that was posted.
        self.forms = []
        # If set, requests for blobs are redirected to this URL.
        self.storage = None
        # By tag or digest: a function that answers in the mock's place, once.
        self.once = {}
        self.holding, self.released = threading.Event(), threading.Event()

    def hold(self, blob):
        """Stops halfway through a blob, until `released` is set."""

        def answer(handler):
            data = self.layout.blobs[blob]
            handler.answer(200, data[: len(data) // 2], {"Content-Length": len(data)})
            self.holding.set()
            self.released.wait(PATIENCE_S)
            handler.wfile.write(data[len(data) // 2 :])

        self.once[blob] = answer

    def always(self, name, answer):
        def again(handler):
            self.once[name] = again
            answer(handler)

        self.once[name] = again

    def count(self, ending):
        return sum(path.endswith(ending) for path, _ in self.requests)


class Answers(BaseHTTPRequestHandler):
    def answer(self, status, data, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(data)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


class Handler(Answers):
    def do_GET(self):
        name = self.path.partition("?")[0].rpartition("/")[2]
        with suppress(ConnectionError):
            self.route(self.server, self.headers["Authorization"], name)

    do_HEAD = do_POST = do_GET

    def route(self, mock, authorization, name):
        mock.requests.append((self.path, authorization))
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()))
        mock.forms += [form] if form else []
        if name != "token" and mock.token and authorization != f"Bearer {mock.token}":
            self.challenge(mock.realm)
        elif answer := mock.once.pop(name, None):
            answer(self)
        elif name == "token":
            self.grant(mock, authorization, form)
        elif mock.storage and "/blobs/" in self.path:
            self.answer(307, b"", {"Location": mock.storage + self.path})
        else:
            data = mock.layout.blobs.get(mock.layout.tags.get(name, {"digest": name})["digest"])
            self.answer(404 if data is None and name else 200, data or b"")

    def challenge(self, realm):
        self.answer(401, b"", {"WWW-Authenticate": f'Bearer realm="{realm}",service="mock"'})

    def grant(self, mock, authorization, form):
        if form.get("refresh_token") == IDENTITY_TOKEN:
            self.answer(200, json.dumps({"access_token": mock.token}).encode())
        elif authorization == f"Basic {BASIC}" or mock.is_public:
            self.answer(200, json.dumps({"token": mock.token}).encode())
        else:
            self.answer(400 if form else 401, b'{"errors": [{"code": "UNAUTHORIZED"}]}')


class Relay(ThreadingHTTPServer):
    """Before a registry. It answers each path's first request with 429, and cuts each download."""

    request_queue_size = 1024
    WAIT_S, CUT_BYTES = 1, 100_000

    def __init__(self, registry):
        super().__init__(("127.0.0.1", 0), RelayHandler)
        self.host, self.registry = f"127.0.0.1:{self.server_port}", registry
        self.lock = threading.Lock()
        # Each 429 costs a second or two, so a quick test has only the manifest's.
        self.is_quick = False
        # By path: when its 429 ends, the requests that were passed on, and the bytes sent.
        self.limited_until, self.passed, self.sent = {}, Counter(), Counter()
        # The paths that were asked for before their 429 had ended.
        self.too_soon = []


class RelayHandler(Answers):
    def do_GET(self):
        relay, path = self.server, self.path
        with relay.lock:
            is_first = path not in relay.limited_until
            wait_s = 0 if relay.is_quick and "/blobs/" in path else relay.WAIT_S
            until = relay.limited_until.setdefault(path, time.monotonic() + wait_s)
        if time.monotonic() < until:
            relay.too_soon += [] if is_first else [path]
            # A date is rounded down, and the answer's own `Date` may be a tick later.
            date = formatdate(time.time() + relay.WAIT_S + 1, usegmt=True)
            self.answer(429, b"", {"Retry-After": date if "/blobs/" in path else relay.WAIT_S})
            return
        upstream = HTTPConnection(relay.registry.host)
        upstream.request("GET", path, headers=dict(self.headers))
        with upstream.getresponse() as response:
            data = response.read()[: relay.CUT_BYTES]
        upstream.close()
        with relay.lock:
            relay.passed[path] += 1
            relay.sent[path] += len(data)
        self.answer(response.status, data, dict(response.headers))


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def mock_registry(certificate=None):
    """`certificate` is a file with a key too, for serving HTTPS."""
    mock = Mock()
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate)
        mock.socket = context.wrap_socket(mock.socket, server_side=True)
    mock.url = f"{'https' if certificate else 'http'}://{mock.host}"
    with serving(mock):
        try:
            yield mock
        finally:
            mock.released.set()
