"""Real nodes, gateways and etcd: on loopback, or each in a network namespace of its own."""

import json
import shutil
import tempfile
from base64 import b64decode, b64encode
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from libdsec import DSecClient

from .network import Namespace
from .node import Node, Service, binary, free_tcp_endpoint, post_json, run
from .timing import scaled, wait_until

OPERATOR, NODE_TOKEN = "the-operator", "for-nodes-alone"


class Loopback:
    def host(self):
        """An address, a port and a spare one, and what runs a program there."""
        return "127.0.0.1", *(free_tcp_endpoint().rpartition(":")[2] for _ in range(2)), []


class Lan:
    """A hub that routes between its hosts and nowhere else. The caller's thread moves there."""

    def __init__(self, stack):
        self.hub, self._stack, self._numbers = Namespace(), stack, count(1)
        stack.callback(self.hub.close)
        self.hub.call(Path("/proc/sys/net/ipv4/ip_forward").write_text, "1")
        # So that a host whose cable is pulled is silent, and nothing says that it has gone.
        self.hub.ip("link set lo up", "route add blackhole default")
        stack.enter_context(self.hub.visit())

    def host(self):
        number, host = next(self._numbers), Namespace()
        self._stack.callback(host.close)
        self.hub.ip(f"link add cable{number} type veth peer name cable netns {host.path}")
        self.hub.plug_in(f"cable{number}", [f"10.77.{number}.1"])
        host.plug_in("cable", [f"10.77.{number}.2"])
        host.ip(f"route add 10.77.0.0/16 via 10.77.{number}.1")
        return f"10.77.{number}.2", 7600, 7601, ["nsenter", f"--net={host.path}"]

    def set_cable(self, address, state):
        self.hub.ip(f"link set cable{address.split('.')[2]} {state}")


class Etcd(Service):
    def __init__(self, folder, place, certificates=None):
        address, port, peer_port, enter = place
        self.url = f"{'https' if certificates else 'http'}://{address}:{port}"
        self.options, peer = ["--etcd", self.url], f"http://{address}:{peer_port}"
        argv = [*enter, "etcd", "--data-dir", folder / "etcd", f"--initial-cluster=default={peer}"]
        argv += ["--listen-client-urls", self.url, "--advertise-client-urls", self.url]
        argv += ["--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer]
        if certificates:
            authority, certificate, key = certificates
            argv += ["--cert-file", certificate, "--key-file", key, "--client-cert-auth"]
            argv += ["--trusted-ca-file", authority]
            self.options += ["--etcd-ca", authority, "--etcd-cert", certificate, "--etcd-key", key]
        super().__init__(argv, folder / "etcd.log")

    def start(self):
        before = self.log().count("ready to serve client")
        ready = lambda: self.log().count("ready to serve client") > before  # noqa: E731
        return self.spawn().until(ready, "etcd is ready")

    def records(self):
        """Every key with its value, from an etcd without TLS."""
        pairs = self._ask("range", key="\0", range_end="\0").get("kvs", [])
        return {
            b64decode(pair["key"]).decode(): b64decode(pair["value"]).decode() for pair in pairs
        }

    def put(self, records):
        for key, value in records.items():
            self._ask("put", key=key, value=value)

    def _ask(self, call, **fields):
        body = {name: b64encode(value.encode()).decode() for name, value in fields.items()}
        return post_json(f"{self.url}/v3/kv/{call}", body)


class Gateway(Service):
    def __init__(self, cluster, options, program):
        self.address, port, http_port, enter = cluster.network.host()
        self.endpoint = f"{cluster.scheme}://{self.address}:{port}"
        self.url, self._cluster = f"http://{self.address}:{http_port}", cluster
        self.program = program
        members = cluster.etcd.options if cluster.etcd else ["--node", *cluster.listed]
        argv = [*enter, program, "gateway", "--listen", self.endpoint, *members, *cluster.tls]
        argv += ["--http", f"{self.address}:{http_port}", "--node-timeout", scaled(2), *options]
        env = {"DSEC_TOKEN": OPERATOR, "DSEC_NODE_TOKEN": NODE_TOKEN} | cluster.trust
        super().__init__(argv, cluster.folder / f"gateway-{len(cluster.gateways)}.log", env)

    def start(self):
        self.spawn()
        return self.until(lambda: self.cli("node", "ls", expect=None).returncode == 0, "it answers")

    def client(self, token=OPERATOR, **options):
        return DSecClient(self.endpoint, token, **options)

    def cli(self, *arguments, token=OPERATOR, **options):
        env = {"DSEC_ENDPOINT": self.endpoint, "DSEC_TOKEN": token} | self._cluster.trust
        return run([self.program, *arguments], env=env, **options)

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)

    def states(self):
        return {node["id"]: node["state"] for node in self.json("node", "ls")}

    def until_state(self, node, state):
        wait_until(lambda: self.states().get(node.id) == state, f"{node.id} is {state}")

    def project(self, name, *limits, token=OPERATOR):
        """Makes one, and gives a token for it."""
        self.cli("iam", "project", "create", name, *limits, token=token)
        return self.cli("iam", "token", "create", name, token=token).stdout.strip()


class Cluster:
    def __init__(self, site, folder, stack, network, with_etcd, with_tls):
        self.site, self.folder, self.network, self._stack = site, folder, network, stack
        self.nodes, self.gateways, self.listed = [], [], []
        self.scheme, self.tls, self.trust, self.etcd, files = "tcp", [], {}, None, None
        if with_tls:
            files = authority, certificate, key = make_certificates(folder)
            self.scheme, self.trust = "tls", {"DSEC_TLS_CA": authority}
            self.tls = ["--tls-cert", certificate, "--tls-key", key]
        if with_etcd:
            self.etcd = Etcd(folder, network.host(), files)
            stack.callback(self.etcd.kill)
            self.etcd.start()

    def add_node(self, *options, **config):
        address, port, _, enter = self.network.host()
        endpoint = f"{self.scheme}://{address}:{port}"
        node = Node(self.site, listen=[endpoint], token=NODE_TOKEN, **config)
        node.argv = [*enter, *node.argv, *self.tls, *options]
        node.argv += self.etcd.options if self.etcd else []
        self._stack.callback(shutil.rmtree, node.folder)
        self._stack.callback(lambda: print(node.log()[-2000:]))
        self._stack.callback(node.destroy)
        node.start()
        node.address = address
        node.id = f"{json.loads((node.root / 'node.json').read_text())['node_id']:08x}"
        self.nodes.append(node)
        self.listed.append(endpoint)
        for gateway in self.gateways if self.etcd else []:
            gateway.until_state(node, "ready")
        return node

    def add_gateway(self, *options, program=None):
        gateway = Gateway(self, options, program or binary())
        self.gateways.append(gateway)
        self._stack.callback(lambda: print(gateway.log()[-4000:]))
        self._stack.callback(gateway.kill)
        gateway.start()
        for node in self.nodes:
            if node.process.poll() is None:
                wait_until(lambda n=node: gateway.states().get(n.id) in ("ready", "draining"), "up")
        return gateway

    def client(self, token=OPERATOR, **options):
        return DSecClient([gateway.endpoint for gateway in self.gateways], token, **options)

    def node_of(self, sandbox):
        [node] = [node for node in self.nodes if node.id == sandbox.id[20:28]]
        return node


@contextmanager
def cluster(site, *, etcd=False, tls=False, lan=False):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=site.folder)))
        yield Cluster(site, folder, stack, Lan(stack) if lan else Loopback(), etcd, tls)


def make_certificates(folder, subject="IP:127.0.0.1"):
    """An authority's, and one that it has signed for `subject` with its key."""
    names = "authority.pem", "authority.key", "host.pem", "host.key"
    authority, its_key, certificate, key = (folder / name for name in names)
    new = ["openssl", "req", "-x509", "-nodes", "-days", "2", "-newkey", "ec"]
    new += ["-pkeyopt", "ec_paramgen_curve:P-256"]
    signs = ["-addext", "keyUsage=keyCertSign"]
    run([*new, "-subj", "/CN=authority", "-keyout", its_key, "-out", authority, *signs])
    new += ["-subj", "/CN=host", "-CA", authority, "-CAkey", its_key]
    new += ["-addext", f"subjectAltName={subject}", "-addext", "basicConstraints=CA:FALSE"]
    run([*new, "-keyout", key, "-out", certificate])
    return authority, certificate, key
