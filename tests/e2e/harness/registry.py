"""Registries on loopback: Debian's docker-registry, and a mock for what that one will not do."""

import base64
import json
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from . import oci
from .node import free_tcp_endpoint
from .timing import PATIENCE_S, wait_until

USER, PASSWORD = "trainer", "s3cret-word"
PASSWORD_BCRYPT = "$2b$04$sWCOQQ6VQ/D1OS2IC2wt8eobf9JljTuIkTn.X5Vt6VE80C4MjxZ2O"
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
TOKEN = "t0ken-of-the-mock"


def free_host():
    return free_tcp_endpoint().removeprefix("tcp://")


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

    def count(self, ending):
        return sum(path.endswith(ending) for path, _ in self.requests)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        with suppress(ConnectionError):
            self.route(self.server, self.headers["Authorization"], self.path.rpartition("/")[2])

    def route(self, mock, authorization, name):
        mock.requests.append((self.path, authorization))
        if self.path.startswith("/token"):
            if authorization == f"Basic {BASIC}":
                self.answer(200, json.dumps({"token": mock.token}).encode())
            else:
                self.answer(401, b'{"errors": [{"code": "UNAUTHORIZED"}]}')
        elif mock.token and authorization != f"Bearer {mock.token}":
            challenge = f'Bearer realm="http://{mock.host}/token",service="mock"'
            self.answer(401, b"", {"WWW-Authenticate": challenge})
        elif answer := mock.once.pop(name, None):
            answer(self)
        elif mock.storage and "/blobs/" in self.path:
            self.answer(307, b"", {"Location": mock.storage + self.path})
        else:
            data = mock.layout.blobs.get(mock.layout.tags.get(name, {"digest": name})["digest"])
            self.answer(404 if data is None and name else 200, data or b"")

    def answer(self, status, data, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(data)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def mock_registry(certificate=None):
    """`certificate` is a file with a key too, for serving HTTPS."""
    with Mock() as mock:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            mock.socket = context.wrap_socket(mock.socket, server_side=True)
        mock.url = f"{'https' if certificate else 'http'}://{mock.host}"
        threading.Thread(target=mock.serve_forever, args=[0.02]).start()
        try:
            yield mock
        finally:
            mock.released.set()
            mock.shutdown()
