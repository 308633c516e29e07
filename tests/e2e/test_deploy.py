"""The files in deploy/, before the real kube-apiserver and systemd. Neither starts anything."""

import re
import shutil
from pathlib import Path

import pytest
import requests
from harness.cluster import Etcd, Loopback, make_certificates
from harness.node import Service, binary, run

pytestmark = pytest.mark.cluster

DEPLOY = Path(__file__).parents[2] / "deploy"
TOKEN = "of-the-tests"


@pytest.fixture
def kubernetes(tmp_path):
    """Gives a function that submits one object."""
    program = shutil.which("kube-apiserver")
    if not program:
        pytest.skip("it needs kube-apiserver, which `make test-cluster` fetches")
    authority, certificate, key = make_certificates(tmp_path)
    (tmp_path / "tokens").write_text(f"{TOKEN},tests,1,system:masters\n")
    etcd, (address, port, *_) = Etcd(tmp_path, Loopback().host()), Loopback().host()
    argv = [program, "--etcd-servers", etcd.url, "--bind-address", address, "--secure-port", port]
    argv += ["--advertise-address", address, "--endpoint-reconciler-type", "none"]
    argv += ["--tls-cert-file", certificate, "--tls-private-key-file", key]
    argv += ["--service-account-key-file", certificate, "--service-account-signing-key-file", key]
    argv += ["--service-account-issuer", "tests", "--service-cluster-ip-range", "198.18.0.0/24"]
    argv += ["--token-auth-file", tmp_path / "tokens", "--allow-privileged"]
    server, session = Service(argv, tmp_path / "log"), requests.Session()
    session.trust_env, session.verify = False, authority
    session.headers.update({"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/yaml"})

    def is_ready():
        try:
            return session.get(f"https://{address}:{port}/readyz").ok
        except requests.ConnectionError:
            return False

    def submit(text):
        version, kind = (
            re.search(rf"(?m)^{name}: (\S+)", text)[1] for name in ("apiVersion", "kind")
        )
        path = f"{'apis' if '/' in version else 'api'}/{version}/namespaces"
        path += "" if kind == "Namespace" else f"/dsec/{kind.lower()}s"
        return session.post(
            f"https://{address}:{port}/{path}?fieldValidation=Strict", text.encode()
        )

    try:
        etcd.start()
        server.spawn().until(is_ready, "kube-apiserver is ready")
        yield submit
    finally:
        server.kill()
        etcd.kill()


def objects():
    files = sorted(DEPLOY.glob("kubernetes/*.yaml"))
    return [text for path in files for text in path.read_text().split("\n---\n")]


def test_kubernetes_accepts_the_manifests(kubernetes):
    replies = [kubernetes(text) for text in objects()]
    for reply in replies:
        assert reply.status_code == 201 and "Warning" not in reply.headers, reply.text
    assert {"DaemonSet", "Deployment", "StatefulSet"} <= {reply.json()["kind"] for reply in replies}
    misspelt = kubernetes(objects()[-1].replace("nodeSelector", "nodeSelecter"))
    assert misspelt.status_code == 400 and "nodeSelecter" in misspelt.text


def test_the_programs_know_every_option_in_the_manifests():
    commands = {
        "- gateway\n": [binary(), "gateway"],
        "- serve\n": [binary(), "serve"],
        "[etcd]": ["etcd"],
    }
    for mark, command in commands.items():
        [text] = [text for text in objects() if mark in text]
        shown = run([*command, "--help"], expect=None)
        used = set(re.findall(r"- (--[\w-]+)", text))
        assert used and used <= set(re.findall(r"--[\w-]+", shown.stdout + shown.stderr))


@pytest.mark.parametrize("unit", ["dsec-node.service", "dsec-gateway.service"])
def test_systemd_accepts_the_unit(tmp_path, unit):
    if not shutil.which("systemd-analyze"):
        pytest.skip("it needs systemd, which `make test-cluster` installs")
    text = (DEPLOY / "systemd" / unit).read_text()
    (tmp_path / unit).write_text(text.replace("/usr/local/bin/dsec", binary()))
    assert unit not in run(["systemd-analyze", "verify", tmp_path / unit]).stderr
