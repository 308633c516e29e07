"""Web sites that share one address of the small internet, as behind a CDN, and a proxy there."""

import select
import socket
import ssl
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

from .cluster import make_certificates
from .network import SHARED, serving

HTTP_PORTS, TLS_PORTS, PROXY_PORT = (80, 8080), (443, 8443), 3128
#: A server there speaks first, and then echoes.
BANNER_PORT = 2222


@contextmanager
def shared_sites(internet, folder):
    """A site answers with its name, but for the paths in `files`. `asked` has every name seen."""
    names = "DNS:*.mirror.example,DNS:tenant.example"
    authority, certificate, key = make_certificates(folder, names)
    sites = SimpleNamespace(authority=authority, files={}, asked=[])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    context.sni_callback = lambda _, name, __: sites.asked.append(name)
    # No client guesses this curve, so each is asked for a second ClientHello.
    context.set_ecdh_curve("secp384r1")

    with ExitStack() as stack:
        servers = []
        for port in *HTTP_PORTS, *TLS_PORTS, PROXY_PORT, BANNER_PORT:
            server = stack.enter_context(internet.far.call(_Server, (SHARED, port), _Site))
            server.sites, server.far = sites, internet.far
            server.context = context if port in TLS_PORTS else None
            servers.append(server)
        stack.enter_context(serving(servers))
        yield sites


class _Server(ThreadingHTTPServer):
    def server_bind(self):
        """Without the look-up of its own name."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)

    def finish_request(self, peer, address):
        with suppress(OSError):
            if self.server_address[1] == BANNER_PORT:
                peer.sendall(b"welcome\n")
                _join(peer, peer)
            elif self.context:
                with self.context.wrap_socket(peer, server_side=True) as secured:
                    super().finish_request(secured, address)
            else:
                super().finish_request(peer, address)


class _Site(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        target = urlsplit(self.path)
        name = target.hostname or self.headers.get("Host", "default").split(":")[0]
        self.server.sites.asked.append(name)
        if self.headers.get("Upgrade") == "echo":
            self.send_response(101)
            self.end_headers()
            return self.join(self.connection)
        body = name.encode() if target.path == "/" else self.server.sites.files.get(target.path)
        self.answer(body)

    def do_POST(self):
        self.server.sites.asked.append(self.headers["Host"])
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "Transfer-Encoding" in self.headers:
            chunk = self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]
            if not chunk:
                break
            body += chunk
        self.answer(body if self.path == "/" else None)

    def do_CONNECT(self):
        name, port = self.path.split(":")
        self.server.sites.asked.append(name)
        with self.server.far.call(socket.create_connection, (SHARED, int(port))) as site:
            self.send_response(200)
            self.end_headers()
            self.join(site)

    def answer(self, body):
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Type", "text/html" if self.path.endswith("/") else "text/plain")
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        self.wfile.write(body or b"")

    def join(self, other):
        self.close_connection = True
        _join(self.connection, other)

    def log_message(self, *_):
        pass


def _join(one, other):
    """Copies between them until either ends."""
    while data := (source := select.select([one, other], [], [])[0][0]).recv(1 << 16):
        (other if source is one else one).sendall(data)
