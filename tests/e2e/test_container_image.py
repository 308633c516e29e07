"""deploy/Dockerfile, built and run by a real Docker that has no route out.

No registry is asked, so both base images are made from the tests' Debian. The first has a `cargo`
that hands over the binary under test. All else is built as it is for users, CRIU too.
"""

import os
import re
import shlex
import shutil
import signal
import tempfile
import threading
from contextlib import ExitStack, closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
from harness import deploy, processes
from harness.checkpoints import count, start_counter
from harness.inside import sh
from harness.network import Namespace
from harness.node import Service, answers, binary, run
from harness.timing import PATIENCE_S, scaled, wait_until

from libdsec import DSecClient

pytestmark = pytest.mark.slow

PEERS = deploy.CHECKOUT / ".cache/peers"
PATH = f"{PEERS}/usr/sbin:{PEERS}/usr/bin:{os.environ['PATH']}"
BUILD_TIMEOUT_S = scaled(1500)

# What the tests' Debian has beyond the real image could hide a package that the Dockerfile forgets.
SLIM = """
FROM tests
RUN SUDO_FORCE_REMOVE=yes apt-get purge --yes --autoremove git make procps python3 sudo tmux
"""
RUST = """
FROM tests
COPY dsec /
RUN printf '#!/bin/sh\\ninstall -D /dsec target/release/dsec\\n' >/bin/cargo && chmod +x /bin/cargo
"""

# For `--privileged`, Docker 20.10 asks for every capability, and runc fails if the host lacks one.
# Later versions ask only for those that there are, and so does this.
CAP_SYS_RESOURCE = 24
RUNC_WITHOUT_IT = """#!/bin/sh
for argument; do
    case $option in --bundle) spec=$argument/config.json ;; --process) spec=$argument ;; esac
    option=$argument
done
[ -z "$spec" ] || sed -i 's/"CAP_SYS_RESOURCE",//g' "$spec"
exec runc "$@"
"""


class AptProxy(BaseHTTPRequestHandler):
    """The one way out of Docker's namespace, which leads only to this host's apt sources."""

    def do_GET(self):
        if not self.path.startswith(self.server.sources):
            return self.send_error(403)
        try:
            with urlopen(self.path, timeout=PATIENCE_S) as reply:
                body = reply.read()
        except HTTPError as error:
            return self.send_error(error.code)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def apt_proxy(namespace):
    with namespace.call(ThreadingHTTPServer, ("127.0.0.1", 0), AptProxy) as server:
        listed = run(["apt-get", "indextargets", "--format", "$(REPO_URI)"])
        server.sources = tuple(set(listed.stdout.split()))
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Docker(Service):
    def __init__(self, folder, namespace):
        self.folder, socket = folder, f"unix://{folder}/docker.sock"
        self.client = ["docker", f"--host={socket}", f"--config={folder}"]
        (folder / "daemon.json").write_text("{}")
        dockerd = ["dockerd", f"--host={socket}", f"--config-file={folder}/daemon.json"]
        dockerd += [f"--data-root={folder}/data", "--exec-opt=native.cgroupdriver=cgroupfs"]
        dockerd += ["--iptables=false", "--ip6tables=false"]
        if not int(processes.status("self")["CapBnd"], 16) >> CAP_SYS_RESOURCE & 1:
            (folder / "runtime").write_text(RUNC_WITHOUT_IT)
            (folder / "runtime").chmod(0o755)
            dockerd += [f"--add-runtime=lesser={folder}/runtime", "--default-runtime=lesser"]
        # Its containerd would make a folder in the host's /opt.
        inside = f"mount -t tmpfs opt /opt; exec nsenter --net=/dev/fd/9 {shlex.join(dockerd)}"
        confined = [deploy.CHECKOUT / "benches/confine", "sh", "-ec", inside]
        argv = ["sh", "-c", 'exec "$@" 9<"$0"', namespace.path, *confined]
        super().__init__(argv, folder / "log", {"PATH": PATH})

    def __call__(self, *arguments, **options):
        env = {"PATH": PATH, "DOCKER_BUILDKIT": 1}
        return run([*self.client, *arguments], env=env, timeout=BUILD_TIMEOUT_S, **options)

    def stop(self):
        os.killpg(self.process.pid, signal.SIGTERM)
        self.process.wait(PATIENCE_S)


@pytest.fixture
def docker():
    needed = [["apt-install", "libdevmapper1.02.1", "libseccomp2"]]
    needed += [["apt-unpack", PEERS, "bubblewrap", "containerd", "docker.io", "runc", "tini"]]
    for script, *arguments in needed:
        run([deploy.CHECKOUT / "scripts" / script, *arguments], timeout=BUILD_TIMEOUT_S)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        namespace = stack.enter_context(closing(Namespace()))
        namespace.ip("link set lo up")
        docker = Docker(folder, namespace)
        docker.proxy = stack.enter_context(apt_proxy(namespace))
        stack.callback(docker.spawn().stop)
        yield docker.until(lambda: docker("version", expect=None).returncode == 0, "Docker is up")


def as_in_the_guide(start):
    block = deploy.commands(start)
    [line] = [line for line in block.splitlines() if line.startswith(start)]
    return line.replace("$host", re.search(r'host="(.*)"', block)[1]).split()[1:]


async def test_the_image_runs_a_sandbox_and_rolls_back_its_processes(docker, launch):
    rootfs, context, sockets = os.environ["DSEC_TEST_ROOTFS"], *map(docker.folder.joinpath, "cs")
    lines = (deploy.DEPLOY / "Dockerfile").read_text().splitlines()
    bases = [line.split()[1] for line in lines if line.startswith("FROM ")]
    context.mkdir()
    shutil.copy(binary(), context / "dsec")
    docker("import", rootfs, "tests")
    for name, text in zip(bases, [RUST, SLIM], strict=True):
        docker("build", "--network=none", "--file=-", "--tag", name, context, input=text)

    through_the_proxy = ["--network=host", f"--build-arg=http_proxy={docker.proxy}"]
    docker(*as_in_the_guide("docker build"), *through_the_proxy, cwd=deploy.CHECKOUT)
    report = docker(*as_in_the_guide("docker run --rm")).stdout
    assert ["CRIU", "ok"] in [line.split()[:2] for line in report.splitlines()], report

    # The test's own ways in.
    volumes = [f"--volume={sockets}:/run/dsec", f"--volume={Path(rootfs).resolve()}:/debian.tar:ro"]
    command, *options = as_in_the_guide("docker run --detach")
    docker(command, *volumes, "--env=DSEC_REGISTRY=none", *options)
    endpoint = f"unix://{sockets}/dsec.sock"
    try:
        wait_until(lambda: answers(endpoint), "the node is ready")
        docker("exec", "node", "dsec", "image", "import", "/debian.tar", "debian")
        async with DSecClient(endpoint) as client:
            sandbox = await launch(client, memory_limit_mb=128)
            assert (await sandbox.run(["tail", "/dev/zero"])).status == "out_of_memory"
            await start_counter(sandbox)
            assert await count(sandbox) == 1
            point = await sandbox.checkpoint()
            assert await count(sandbox) == 2
            await sandbox.rollback(point)
            assert await count(sandbox) == 2
            assert sandbox.id[:12] in docker(*as_in_the_guide("docker exec")).stdout
        # As when a pod crashes. The next node finds what this one has left in its root.
        docker("kill", "node")
        docker("start", "node")
        wait_until(lambda: answers(endpoint), "the next node is ready")
        async with DSecClient(endpoint) as client:
            assert await sh(await launch(client), "echo again") == "again"
        docker("stop", "node")
        assert docker("wait", "node").stdout == "0\n"
    finally:
        print(docker("logs", "node").stderr[-4000:])
    assert "etcd Version" in docker("run", "--rm", "--entrypoint=etcd", "dsec", "--version").stdout
