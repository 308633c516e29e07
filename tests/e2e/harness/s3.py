"""A real SeaweedFS, and a proxy before it that fails as networks and busy servers do."""

import http.client
import random
import re
import socket
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from .node import run

SCRIPT = Path(__file__).parents[3] / "scripts/seaweedfs"
SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"
FAULTS = "503", "503 after the effect", "cut", "cut after the effect", "cut in the body", "late"


def variables(url, secret="secret"):
    """With a key, no client looks for the host's role."""
    return {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": secret}


class SeaweedFS:
    def __init__(self, folder):
        self.folder, self.process, self.url = folder, None, None

    def start(self):
        self.process = subprocess.Popen(
            [SCRIPT, self.folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.url = self.process.stdout.readline().strip()
        assert self.url, "SeaweedFS did not start"

    def kill(self):
        self.process.communicate()

    def keys(self, prefix):
        """By curl's own signing, so that dsec's client has no part in it."""
        signed = "--user", "test:secret", "--aws-sigv4", "aws:amz:us-east-1:s3"
        unhashed = "--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"
        url = f"{self.url}/dsec?list-type=2&prefix={prefix}"
        listed = run(["curl", "--fail", "--noproxy", "*", *signed, *unhashed, url]).stdout
        return re.findall(f"<Key>{prefix}/([^<]*[^</])</Key>", listed)


class Proxy(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.upstream = f"http://127.0.0.1:{self.server_port}", urlsplit(upstream).netloc
        #: The share of requests that meet a fault.
        self.fault_rate, self.random, self.faults = 0, random.Random(22), Counter()
        #: Headers that the server is to overlook. It sees only the signed ones, so this answers.
        self.overlooked = ()
        self.is_open = threading.Event()
        self.is_open.set()
        self.requests, self.fetched_bytes = Counter(), 0

    def handle_error(self, request, address):
        """A client that was killed, or a server."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests[self.command, urlsplit(self.path).path] += 1
        proxy.is_open.wait()
        fault = proxy.random.choice(FAULTS) if proxy.random.random() < proxy.fault_rate else ""
        if fault == "late" and "/layers/" not in self.path:
            fault = "cut"
        proxy.faults[fault] += 1
        if fault in ("cut", "late"):
            self.cut()
        if fault == "late":
            time.sleep(proxy.random.random())
        if fault not in ("503", "cut"):
            status, headers, content = self.ask_server(body)
        if fault.startswith("503"):
            status, headers, content = 503, {}, SLOW_DOWN
        elif fault not in ("", "cut in the body"):
            return self.cut()
        elif status == 412 and any(name in self.headers for name in proxy.overlooked):
            status, headers, content = 200, {"ETag": '"0"'}, b""
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            proxy.fetched_bytes += len(content)
            self.wfile.write(content[: len(content) // 2] if "body" in fault else content)
        if "body" in fault:
            self.cut()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def ask_server(self, body):
        connection = http.client.HTTPConnection(self.server.upstream)
        try:
            connection.request(self.command, self.path, body, dict(self.headers))
            answer = connection.getresponse()
            headers = {
                name: value for name, value in answer.getheaders() if name != "Transfer-Encoding"
            }
            return answer.status, headers, answer.read()
        finally:
            connection.close()

    def cut(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


@contextmanager
def proxy_to(upstream, tls=None):
    with Proxy(upstream) as proxy:
        if tls:
            proxy.socket = tls.wrap_socket(proxy.socket, server_side=True)
            proxy.url = proxy.url.replace("http:", "https:")
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.is_open.set()
            proxy.shutdown()
