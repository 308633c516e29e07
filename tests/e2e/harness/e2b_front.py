"""A node that serves E2B's API, and the ways to it that the SDK does not have."""

import json
import socket
import struct

import e2b
import requests

from . import processes
from .node import free_tcp_endpoint
from .timing import FOREVER, PATIENCE_S, wait_until

ANY_KEY = "e2b_00"
STREAM = "application/connect+json"


def key_for(token):
    return f"e2b_{token.encode().hex()}"


def envelope(message):
    text = json.dumps(message).encode()
    return struct.pack(">BI", 0, len(text)) + text


def messages(stream):
    """Those of a Connect stream, as they come. The last says how it ended."""
    while head := stream.read(5):
        yield json.loads(stream.read(struct.unpack(">BI", head)[1]))


def way_to(sandbox, port=49983):
    token = sandbox.connection_config.sandbox_headers["X-Access-Token"]
    route = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}
    return route | {"X-Access-Token": token}


class Server:
    """The SDK's default is a public host, so each call gets these `options`."""

    def __init__(self, url, key=ANY_KEY):
        self.url = url
        self.options = {"api_url": url, "sandbox_url": url, "api_key": key}

    def create(self, template="debian", **settings):
        return e2b.Sandbox.create(template, **self.options | settings)

    def ids(self, limit=None, **query):
        pages, found = e2b.Sandbox.list(e2b.SandboxQuery(**query), limit, **self.options), []
        while pages.has_next:
            found += [info.sandbox_id for info in pages.next_items()]
        return found

    def build(self, template, name, **settings):
        return e2b.Template.build(template, name, **self.options | settings)

    def send(self, method, path, headers, **body):
        with requests.Session() as session:
            session.trust_env = False
            url = self.url + path
            return session.request(method, url, headers=headers, timeout=PATIENCE_S, **body)

    def api(self, method, path, **body):
        return self.send(method, path, {"X-API-Key": self.options["api_key"]}, **body)

    def begin(self, line, headers, body=b""):
        """Sends what may be only the start of a request, and reads nothing."""
        host, port = self.url.removeprefix("http://").split(":")
        connection = socket.create_connection((host, port), timeout=2 * PATIENCE_S)
        headers = {"Host": "localhost", "Content-Length": len(body)} | headers
        fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        connection.sendall(f"{line} HTTP/1.1\r\n{fields}\r\n".encode() + body)
        return connection


class Front(Server):
    def __init__(self, make, host="127.0.0.1", key=ANY_KEY, **settings):
        port = free_tcp_endpoint().rpartition(":")[2]
        super().__init__(f"http://127.0.0.1:{port}", key)
        self.node = make(http=f"{host}:{port}", **settings).start()

    def calls(self, sandbox):
        """How many the node has under way for it."""
        with_id = lambda info: info["id"] == sandbox.sandbox_id  # noqa: E731
        return next(filter(with_id, self.all_sandboxes()))["running_calls"]

    def all_sandboxes(self):
        return json.loads(self.node.cli("ps", "--json").stdout)

    def until_sleepers(self, count):
        def sleepers():
            commands = [processes.read(pid, "cmdline") for pid in self.node.enclosure.pids()]
            return commands.count(f"sleep\0{FOREVER}\0")

        wait_until(lambda: sleepers() == count, f"{count} programs sleep")
