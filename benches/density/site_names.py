"""What a download costs under a rule for its site's name, beside one for its address."""

import statistics
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from benches.density.rig import MIB, PATIENCE_S, Node, output_of
from benches.processes import daemon, run
from benches.results import Row
from libdsec import DSecContainerRunArgs

# In a namespace of its own, since no name opens one of the node's addresses.
NAME, SITE, NEAR_END = "mirror.example", "198.51.100.10", "198.51.100.1"
PORTS = {"HTTP": 80, "TLS": 443}
ROUNDS = 15
DOWNLOAD_MIB = 256

SERVER = f"""
import socket, ssl, sys, threading
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer

class Zeros(BaseHTTPRequestHandler):
    def do_GET(self, zeros=bytes({MIB})):
        self.send_response(200)
        self.end_headers()
        for _ in range({DOWNLOAD_MIB}):
            self.wfile.write(zeros)

    def log_message(self, *_):
        pass

plain, secure = (TCPServer(("{SITE}", port), Zeros) for port in {list(PORTS.values())})
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(sys.argv[1], sys.argv[2])
secure.socket = context.wrap_socket(secure.socket, server_side=True)
threading.Thread(target=plain.serve_forever).start()
ready = socket.create_server(sys.argv[3], family=socket.AF_UNIX)
secure.serve_forever()
"""

# Prints the MiB that it receives in a second, from before it connects.
CLIENT = f"""
import socket, ssl, sys, time

context = ssl.create_default_context(cafile="/site.pem")
began, received, buffer = time.perf_counter(), 0, bytearray({MIB})
peer = socket.create_connection((sys.argv[1], sys.argv[2]))
if sys.argv[2] == "{PORTS["TLS"]}":
    peer = context.wrap_socket(peer, server_hostname="{NAME}")
peer.sendall(b"GET / HTTP/1.1\\r\\nHost: {NAME}\\r\\n\\r\\n")
while count := peer.recv_into(buffer):
    received += count
assert received > {DOWNLOAD_MIB * MIB}
print({DOWNLOAD_MIB} / (time.perf_counter() - began))
"""


async def beside_address(node: Node, work: Path) -> list[Row]:
    """The two take turns in one sandbox, and each ratio is the median of the rounds' own."""

    async def download(host: str, port: int) -> float:
        await sandbox.set_network_rules({host: True})
        return float(await output_of(sandbox, "python3", "-c", CLIENT, host, str(port)))

    rows = []
    async with (
        site(work) as certificate,
        await node.client.run_container(DSecContainerRunArgs("debian"), PATIENCE_S) as sandbox,
    ):
        await sandbox.upload(certificate, "/site.pem")
        for protocol, port in PORTS.items():
            speeds: dict[str, list[float]] = {NAME: [], SITE: []}
            for number in range(ROUNDS):
                for host in sorted(speeds, reverse=number % 2 == 1):
                    speeds[host].append(await download(host, port))
            ratio = statistics.median(a / b for a, b in zip(*speeds.values(), strict=True))
            title = f"{protocol} download"
            rows += [
                Row(f"{title}, by address", statistics.median(speeds[SITE]), "MiB/s"),
                Row(f"{title}, by name", statistics.median(speeds[NAME]), "MiB/s"),
                Row(f"{title}, by name against by address", ratio, "x", at_least=0.9),
            ]
    return rows


@asynccontextmanager
async def site(work: Path) -> AsyncIterator[Path]:
    """Gives its certificate. `confine` throws away the namespace, and what is written to /etc."""
    for command in [
        "netns add site",
        "link add near type veth peer name far netns site",
        f"address add {NEAR_END}/24 dev near",
        "link set near up",
        f"-n site address add {SITE}/24 dev far",
        "-n site link set far up",
    ]:
        await run("ip", *command.split())
    # Replaced and not written to, in case it is a link that leads out of /etc.
    Path("/etc/hosts.new").write_text(f"127.0.0.1 localhost\n{SITE} {NAME}\n")
    Path("/etc/hosts.new").replace("/etc/hosts")

    certificate, key, ready = work / "site.pem", work / "site.key", work / "site.sock"
    new = f"req -x509 -nodes -newkey rsa:2048 -subj /CN=site -addext subjectAltName=DNS:{NAME}"
    await run("openssl", *new.split(), "-keyout", key, "-out", certificate)
    serve = "ip", "netns", "exec", "site", sys.executable, "-c", SERVER
    async with daemon(*serve, certificate, key, ready, socket=ready):
        yield certificate
