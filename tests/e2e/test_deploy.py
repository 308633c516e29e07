"""The files in deploy/: before the real kube-apiserver and systemd, and around a real node."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import requests
from harness import deploy, oci, tars
from harness.cluster import Etcd, Loopback, make_certificates
from harness.deploy import DEPLOY, objects
from harness.inside import sh
from harness.node import Service, binary, run
from harness.registry import BASIC, TOKEN, mock_registry
from harness.timing import FOREVER

from libdsec import ImageNotFound

pytestmark = pytest.mark.cluster


@pytest.fixture
def kubernetes(tmp_path):
    """Gives a function that submits one object, or a patch of it."""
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

    def submit(text, patch=None):
        version, kind = (
            re.search(rf"(?m)^{name}: (\S+)", text)[1] for name in ("apiVersion", "kind")
        )
        path = f"{'apis' if '/' in version else 'api'}/{version}/namespaces"
        path += "" if kind == "Namespace" else f"/dsec/{kind.lower()}s"
        url, strictly = f"https://{address}:{port}/{path}", {"fieldValidation": "Strict"}
        if not patch:
            return session.post(url, text.encode(), params=strictly)
        name = re.search(r"name: (\w+)", text)[1]
        headers = {"Content-Type": "application/strategic-merge-patch+json"}
        body = json.loads(patch.read_text())
        return session.patch(f"{url}/{name}", json=body, params=strictly, headers=headers)

    try:
        etcd.start()
        server.spawn().until(is_ready, "kube-apiserver is ready")
        yield submit
    finally:
        server.kill()
        etcd.kill()


def test_kubernetes_accepts_the_manifests(kubernetes):
    replies = [kubernetes(text) for text in objects()]
    for reply in replies:
        assert reply.status_code == 201 and "Warning" not in reply.headers, reply.text
    assert {"DaemonSet", "Deployment", "StatefulSet"} <= {reply.json()["kind"] for reply in replies}
    misspelt = kubernetes(objects()[-1].replace("nodeSelector", "nodeSelecter"))
    assert misspelt.status_code == 400 and "nodeSelecter" in misspelt.text

    patched = kubernetes(deploy.manifest("DaemonSet"), DEPLOY / "kubernetes/patches/s3.json")
    assert patched.ok, patched.text
    pod = patched.json()["spec"]["template"]["spec"]
    [node] = pod["containers"]
    assert "--store=$(STORE)" in node["args"] and "STORE" not in json.dumps(node["env"])
    assert node["envFrom"] == [{"secretRef": {"name": "dsec-s3"}}]
    assert "/mnt" not in json.dumps(pod)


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


def credentials_of_the_unit():
    """Gives its variables, and the file that `sudo docker login` writes."""
    unit = (DEPLOY / "systemd/dsec-node.service").read_text()
    return re.findall(r"(?m)^Environment=(.*)", unit), Path("/root/.docker/config.json")


def credentials_of_the_pod():
    """Gives its variables, and the file that the secret appears as."""
    pod = deploy.manifest("DaemonSet")
    folder = re.search(r"name: registries, mountPath: ([^,}]+)", pod)[1]
    name = re.search(r"key: .dockerconfigjson, path: ([^,}]+)", pod)[1]
    return list(map("=".join, deploy.variables(pod).items())), Path(folder, name)


@pytest.mark.parametrize("shipped", [credentials_of_the_unit, credentials_of_the_pod])
def test_a_deployed_node_finds_its_registry_credentials(new_node, own_store, tmp_path, shipped):
    (variables, file), node = shipped(), new_node(own_store.site)
    top, copy = Path(*file.parts[:2]), tmp_path.joinpath(*file.parts[2:])
    with mock_registry() as registry:
        registry.token, registry.layout = TOKEN, oci.layout([[tars.file("name", b"private")]])
        copy.parent.mkdir(parents=True)
        copy.write_text(json.dumps({"auths": {registry.host: {"auth": BASIC}}}))
        script = f'mount -t overlay -o lowerdir={tmp_path}:{top} file {top}; exec env -i "$@"'
        variables += [f"PATH={os.environ['PATH']}", f"DSEC_REGISTRY={registry.host}"]
        node.argv = ["unshare", "--mount", "sh", "-ec", script, "sh", *variables, *node.argv]
        node.start().cli("image", "pull", "private")
        assert f"Basic {BASIC}" in [sent for _, sent in registry.requests]


async def test_the_pod_sees_a_store_that_is_mounted_again(site, new_node, launch, tmp_path):
    """One mount namespace is the machine's, and one beneath it has the DaemonSet's volume."""
    pod = deploy.manifest("DaemonSet")
    source = re.search(r"name: mounts\n +hostPath: \{path: ([^,}]+)", pod)[1]
    *_, (target, rest) = re.findall(r"name: mounts, mountPath: ([^,}]+)(.*)", pod)
    propagation = "rslave" if "mountPropagation: HostToContainer" in rest else "rprivate"
    mount = "mount --mkdir -t tmpfs store /mnt/shared; mkdir /mnt/shared/dsec"
    boot = f"mount -t tmpfs --make-shared mnt /mnt; {mount}; echo up; exec sleep {FOREVER}"
    machine = Service(["unshare", "--mount", "sh", "-ec", boot], tmp_path / "log")
    try:
        machine.spawn().until(lambda: "up" in machine.log(), "the store is mounted")
        on_it, node = ["nsenter", "--mount", f"--target={machine.process.pid}"], new_node()
        node.argv[node.argv.index(site.store)] = deploy.variables(pod)["STORE"]
        bind = f'mount --rbind {source} {target}; mount --make-{propagation} {target}; exec "$@"'
        in_pod = ["unshare", "--mount", "--propagation=slave", "sh", "-ec", bind, "sh"]
        node.argv = [*on_it, *in_pod, *node.argv]
        async with node.start().client() as client:
            with pytest.raises(ImageNotFound):
                await launch(client)
            again = f"umount --lazy /mnt/shared; {mount}; mount --bind $0 /mnt/shared/dsec"
            run([*on_it, "sh", "-ec", again, site.store])
            assert await sh(await launch(client), "echo found") == "found"
    finally:
        machine.kill()
