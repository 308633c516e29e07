"""etcd's three members and a gateway, with the shipped options and the guide's certificate.

Each is in a network namespace of its own, and looks names up as a pod does.
"""

import socket
import socketserver
import struct
import threading
from contextlib import ExitStack
from ipaddress import ip_address
from itertools import count

import pytest
from harness import deploy
from harness.cluster import NODE_TOKEN, OPERATOR, Lan
from harness.node import Service, binary, run
from harness.timing import wait_until

pytestmark = pytest.mark.cluster

A, PTR = 1, 12
NAME_SERVER = "10.77.0.53"
MEMBERS = ["etcd-0", "etcd-1", "etcd-2"]


def encode(name):
    return b"".join(bytes([len(label)]) + label.encode() for label in name.split(".")) + b"\0"


class ClusterDns(socketserver.UDPServer):
    """Like a cluster's, it knows full names alone, and leads an address back to one."""

    def __init__(self):
        super().__init__((NAME_SERVER, 53), None)
        self.records, self.answered = {}, set()

    def add(self, name, address):
        self.records[encode(name)] = A, socket.inet_aton(address)
        self.records[encode(ip_address(address).reverse_pointer)] = PTR, encode(name)

    def finish_request(self, request, client):
        query, end = request[0], request[0].index(b"\0", 12) + 1
        name, wanted = query[12:end], int.from_bytes(query[end : end + 2], "big")
        kind, data = self.records.get(name.lower(), (None, b""))
        header = struct.pack("!5H", 0x8580 if kind else 0x8583, 1, kind == wanted, 0, 0)
        reply = query[:2] + header + query[12 : end + 4]
        if kind == wanted:
            reply += name + struct.pack("!HHIH", kind, 1, 30, len(data)) + data
            self.answered.add(kind)
        self.socket.sendto(reply, client)


class Pods:
    def __init__(self, stack, folder, domain):
        self.stack, self.folder, self.domain, self.lan = stack, folder, domain, Lan(stack)
        self.lan.hub.ip(f"address add {NAME_SERVER}/32 dev lo")
        self.dns, self.numbers = stack.enter_context(ClusterDns()), count()
        threading.Thread(target=self.dns.serve_forever, args=[0.02]).start()
        stack.callback(self.dns.shutdown)

        (folder / "etc").mkdir()
        search = f"search dsec.svc.{domain} svc.{domain} {domain}"
        (folder / "etc/resolv.conf").write_text(
            f"{search}\nnameserver {NAME_SERVER}\noptions ndots:5\n"
        )
        (folder / "etc/nsswitch.conf").write_text("hosts: files dns\n")

    def place(self, name):
        """Gives what runs a program in a new pod."""
        address, _, _, enter = self.lan.host()
        self.dns.add(f"{name}.dsec.svc.{self.domain}", address)
        # The host's nscd would carry look-ups out of the namespace.
        script = 'mount -t overlay -o "lowerdir=$0:/etc" e /etc; mount -t tmpfs r /run; exec "$@"'
        return [*enter, "unshare", "--mount", "sh", "-ec", script, self.folder / "etc"]

    def start(self, place, program, kind, env=None, **values):
        """Folders of the test's take the place of the volumes."""
        own = self.folder / f"pod-{next(self.numbers)}"
        own.mkdir()
        arguments = deploy.arguments(deploy.manifest(kind), **values)
        for volume, folder in ("=/tls", self.folder), ("=/data", own), ("=unix:///tmp", own):
            there = f"{volume.rpartition('/')[0]}{folder}"
            arguments = [argument.replace(volume, there) for argument in arguments]
        pod = Service([*place, program, *arguments], own / "log", env)
        self.stack.callback(lambda: print(pod.log()[-1500:]))
        self.stack.callback(pod.kill)
        return pod.spawn()


@pytest.mark.parametrize(
    "domain", ["cluster.local", pytest.param("k8s.example", marks=pytest.mark.slow)]
)
def test_the_members_elect_a_leader_and_a_gateway_uses_them(tmp_path, domain):
    run(["sh", "-ec", deploy.commands("subjectAltName")], cwd=tmp_path)
    with ExitStack() as stack:
        pods = Pods(stack, tmp_path, domain)
        places = {name: pods.place(f"{name}.etcd") for name in MEMBERS}
        members = [pods.start(places[name], "etcd", "StatefulSet", NAME=name) for name in MEMBERS]
        for member in members:
            member.until(lambda it=member: "elected leader" in it.log(), "it knows a leader")
        assert pods.dns.answered == {A, PTR}

        tokens = {"DSEC_TOKEN": OPERATOR, "DSEC_NODE_TOKEN": NODE_TOKEN}
        gateway = pods.start(pods.place("gateway"), binary(), "Deployment", tokens)
        trainer = [*pods.place("trainer"), binary()]
        env = {"DSEC_ENDPOINT": "tls://gateway.dsec.svc:7600", "DSEC_TOKEN": OPERATOR}
        env["DSEC_TLS_CA"] = tmp_path / "ca.crt"

        def dsec(*arguments, **options):
            return run([*trainer, *arguments], env=env, **options)

        gateway.until(lambda: dsec("node", "ls", expect=None).returncode == 0, "it answers")
        dsec("iam", "project", "create", "written")
        wait_until(lambda: "written" in dsec("iam", "project", "ls").stdout, "etcd has it")
