"""A small internet of two network namespaces, joined by a cable and with no route out.

Nodes run in the near one. The far one has a name server and a few hosts, which this process serves.
"""

import ctypes
import io
import ipaddress
import json
import os
import selectors
import socket
import socketserver
import struct
import threading
import zipfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from http.server import BaseHTTPRequestHandler

from .inside import python
from .node import run
from .timing import PATIENCE_S

CLONE_NEWNET = 0x40000000

NODE, NODE_6 = "192.0.2.1", "2001:db8::1"
NAME_SERVER = "192.0.2.53"
INDEX, INDEX_6 = "192.0.2.10", "2001:db8::10"
OTHER, OTHER_6 = "192.0.2.200", "2001:db8::200"
#: Of the sites in `sites.py`.
SHARED = "192.0.2.80"
LINK_LOCAL = "169.254.7.7"
NAMES = {
    "index.test": [INDEX, INDEX_6],
    "files.index.test": [INDEX, INDEX_6],
    "a.b.index.test": [INDEX, INDEX_6],
    "other.test": [OTHER, OTHER_6],
    "otherindex.test": [OTHER, OTHER_6],
    "tenant.example": [SHARED],
    **{f"{name}.mirror.example": [SHARED] for name in ["pypi", "npm", "apt", "proxy"]},
    # Names that lead where only an address may.
    "node.index.test": [NODE],
    "loopback.index.test": ["127.0.0.1"],
    "link-local.index.test": [LINK_LOCAL],
}
# Every address, the node's too, echoes on the first two over TCP and UDP.
ECHO, SECOND_ECHO, UNUSED_PORT = 7007, 7008, 7009
SETTINGS = {"network.services.pypi": ["index.test"], "network.services.npm": ["other.test"]}
PACKAGE = "greeting"

PROBE = """
    import errno, json, socket, sys

    def probe(kind, host, port):
        family = socket.AF_INET6 if kind.endswith("6") or ":" in host else socket.AF_INET
        style = socket.SOCK_DGRAM if kind.startswith("udp") else socket.SOCK_STREAM
        try:
            address = socket.getaddrinfo(host, int(port), family, style)[0][4]
        except socket.gaierror:
            return "no name"
        with socket.socket(family, style) as peer:
            peer.settimeout(PATIENCE_S)
            try:
                peer.connect(address)
                peer.send(b"hello")
                return "open" if peer.recv(5) == b"hello" else "cut"
            except TimeoutError:
                return "silent"
            except OSError:
                return "closed"

    print(json.dumps({target: probe(*target.split()) for target in json.load(sys.stdin)}))
""".replace("PATIENCE_S", str(PATIENCE_S / 4))


HOLD = f"""
import os, socket, sys
peer = socket.create_connection((sys.argv[1], {ECHO}), {PATIENCE_S})
for _ in sys.stdin:
    try:
        peer.send(b"x")
        os.write(1, b"open\\n" if peer.recv(1) else b"cut\\n")
    except ConnectionError:
        os.write(1, b"cut\\n")
"""


async def assert_reach(sandbox, *, open=(), closed=(), no_name=()):
    """A target is as `tcp index.test`, `udp6 index.test` or `tcp 192.0.2.10 7008`."""
    outcomes = {"open": open, "closed": closed, "no name": no_name}
    expected = {
        target if target.count(" ") == 2 else f"{target} {ECHO}": outcome
        for outcome, targets in outcomes.items()
        for target in targets
    }
    assert json.loads(await python(sandbox, PROBE, stdin=json.dumps(list(expected)))) == expected


@asynccontextmanager
async def held_connection(sandbox, host):
    """Gives a function that says whether a connection, made once, still echoes."""

    async def echoes():
        await process.write(b"\n")
        return (await anext(lines)).data == b"open\n"

    async with await sandbox.start(["python3", "-uc", HOLD, host], stdin=True) as process:
        lines = aiter(process)
        assert await echoes()
        yield echoes


def every_way(*hosts):
    """Over both protocols, and for a name over both versions of IP."""
    kinds = {True: ["tcp", "udp", "tcp6", "udp6"], False: ["tcp", "udp"]}
    return [f"{kind} {host}" for host in hosts for kind in kinds[host.endswith(".test")]]


class Namespace:
    """A thread lives in it, and does there what it is given."""

    def __init__(self):
        self._thread = ThreadPoolExecutor(1)
        self.path = self.call(self._enter)

    @staticmethod
    def _enter():
        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), "cannot make a network namespace")
        return f"/proc/{os.getpid()}/task/{threading.get_native_id()}/ns/net"

    def call(self, function, *arguments, **options):
        return self._thread.submit(function, *arguments, **options).result()

    @contextmanager
    def visit(self):
        """Moves the caller's own thread there."""

        def enter(namespace):
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET) != 0:
                raise OSError(ctypes.get_errno(), "cannot enter a network namespace")

        with open("/proc/thread-self/ns/net") as home, open(self.path) as there:
            enter(there)
            try:
                yield
            finally:
                enter(home)

    def ip(self, *lines):
        return self.call(run, ["ip", "-batch", "-"], input="\n".join(lines) + "\n").stdout

    def plug_in(self, device, addresses):
        suffixes = {True: "/64 nodad", False: "/24"}
        added = [f"address add {each}{suffixes[':' in each]} dev {device}" for each in addresses]
        self.ip("link set lo up", *added, f"link set {device} up")

    def close(self):
        self._thread.shutdown()


class Internet:
    def __init__(self, near, far):
        self.near, self.far = near, far
        #: How many connections and datagrams each address has had, and look-ups each name.
        self.visits = defaultdict(int)

    def house(self, node):
        """Has a node that is not yet started run in the near namespace, with our name server."""
        etc = node.folder / "etc"
        etc.mkdir()
        (etc / "resolv.conf").write_text(f"nameserver {NAME_SERVER}\n")
        (etc / "hosts").write_text("127.0.0.1 localhost\n")
        # Neither systemd-resolved nor nscd may carry a look-up out of the namespace.
        (etc / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files dns\n")
        script = """
            mount -t overlay -o "lowerdir=$0:/etc" etc /etc
            if [ -d /run/nscd ]; then mount -t tmpfs nscd /run/nscd; fi
            exec "$@"
        """
        enter = ["nsenter", f"--net={self.near.path}", "unshare", "--mount"]
        node.argv = [*enter, "sh", "-ec", script, etc, *node.argv]
        return node


@contextmanager
def internet():
    with ExitStack() as stack:
        near, far = Namespace(), Namespace()
        stack.callback(near.close)
        stack.callback(far.close)
        near.ip(f"link add near type veth peer name far netns {far.path}")
        hosts = [INDEX, INDEX_6, OTHER, OTHER_6, SHARED, LINK_LOCAL]
        near.plug_in("near", [NODE, NODE_6])
        far.plug_in("far", [NAME_SERVER, *hosts])
        near.ip(f"route add {LINK_LOCAL} dev near")
        made = Internet(near, far)

        def serve(namespace, kind, address, port, handler):
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            settings = {"address_family": family, "request_queue_size": 1024}
            server_type = type("Server", (kind,), settings | {"daemon_threads": True})
            server = stack.enter_context(namespace.call(server_type, (address, port), handler))
            server.visits = made.visits
            servers.append(server)

        servers = []
        tcp, udp = socketserver.ThreadingTCPServer, socketserver.UDPServer
        for namespace, addresses in (far, hosts), (near, [NODE, NODE_6, "127.0.0.1"]):
            for address in addresses:
                for port in ECHO, SECOND_ECHO:
                    serve(namespace, tcp, address, port, _StreamEcho)
                    serve(namespace, udp, address, port, _DatagramEcho)
        for address in INDEX, INDEX_6:
            serve(far, tcp, address, 80, _Index)
        serve(far, udp, NAME_SERVER, 53, _NameServer)
        stack.enter_context(serving(servers))
        yield made


@contextmanager
def serving(servers):
    """All on one thread, which sleeps while nothing comes."""

    def serve():
        while stop not in (ready := [key.fileobj for key, _ in selector.select()]):
            for server in ready:
                server.handle_request()

    stop, stopper = socket.socketpair()
    with stop, selectors.DefaultSelector() as selector:
        for source in stop, *servers:
            selector.register(source, selectors.EVENT_READ)
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield
        finally:
            stopper.close()
            thread.join()


class _StreamEcho(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.visits[self.server.server_address[0]] += 1
        with suppress(OSError):
            while data := self.request.recv(1 << 16):
                self.request.sendall(data)


class _DatagramEcho(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.visits[self.server.server_address[0]] += 1
        data, sender = self.request
        sender.sendto(data, self.client_address)


class _NameServer(socketserver.BaseRequestHandler):
    def handle(self):
        query, sender = self.request
        labels, end = [], 12
        while length := query[end]:
            labels.append(query[end + 1 : end + 1 + length].decode().lower())
            end += 1 + length
        name, (kind,) = ".".join(labels), struct.unpack_from("!H", query, end + 1)
        self.server.visits[name] += 1
        addresses = [ipaddress.ip_address(each).packed for each in NAMES.get(name, [])]
        # Each names the question by a pointer to it.
        answers = [
            struct.pack("!HHHIH", 0xC00C, kind, 1, 60, len(address)) + address
            for address in addresses
            if len(address) == {1: 4, 28: 16}.get(kind)
        ]
        flags = 0x8180 if name in NAMES else 0x8183
        header = query[:2] + struct.pack("!5H", flags, 1, len(answers), 0, 0)
        sender.sendto(header + query[12 : end + 5] + b"".join(answers), self.client_address)


class _Index(BaseHTTPRequestHandler):
    """A simple repository, as in PEP 503, with one package."""

    WHEEL = f"{PACKAGE}-1.0-py3-none-any.whl"

    def do_GET(self):
        page = f'<!DOCTYPE html><a href="/{self.WHEEL}">{self.WHEEL}</a>'.encode()
        body = {f"/simple/{PACKAGE}/": page, f"/{self.WHEEL}": wheel()}.get(self.path)
        if body is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Type", "text/html" if body is page else "application/zip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def wheel():
    info = f"{PACKAGE}-1.0.dist-info"
    files = {
        f"{PACKAGE}.py": "TEXT = 'from the index'\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return packed.getvalue()
