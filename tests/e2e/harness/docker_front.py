"""A real `dsec docker`, and Docker's own clients, which are pointed at nothing else."""

import io
import os
import shutil
import socket
import tarfile
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import docker

from .node import COMMAND_TIMEOUT_S, Service, binary, run
from .timing import FOREVER

NOBODY = 65534
SLEEP = ["sleep", str(FOREVER)]
NO_CLI = "needs docker and docker-compose, which `make docker-cli` gets with micromamba"

# conda-forge's build gives its version as "dev", which Inspect refuses.
COMPOSE_PLUGIN = """#!/bin/sh
[ "$*" = "compose version --format json" ] && exec echo '{"version": "5.0.0"}'
exec docker-compose "$@"
"""


def has_cli():
    return shutil.which("docker") and shutil.which("docker-compose")


class Daemon(Service):
    def __init__(self, site, endpoint, token=None, user=None):
        self.folder = Path(tempfile.mkdtemp(prefix="docker-", dir=site.folder))
        self.socket = self.folder / "docker.sock"
        self.host = f"unix://{self.socket}"
        argv = [binary(), "docker", "--listen", self.host]
        if user is not None:
            os.chown(self.folder, user, user)
            # The checkout may be where other users cannot look.
            argv[0] = shutil.copy(binary(), self.folder)
            argv = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", *argv]
        env = {"DSEC_ENDPOINT": endpoint} | ({"DSEC_TOKEN": token} if token else {})
        super().__init__(argv, self.folder / "log", env)
        self.client = docker.DockerClient(self.host, "1.44", COMMAND_TIMEOUT_S, max_pool_size=64)
        self.api = self.client.api

    def start(self):
        before = self.log().count('"ready"')
        return self.spawn().until(lambda: self.log().count('"ready"') > before, "it is ready")

    def restart(self):
        self.kill()
        self.api.close()
        self.start()

    def sleeper(self, image="debian", **settings):
        settings = {"network_mode": "none"} | settings if "network" not in settings else settings
        return self.client.containers.run(image, SLEEP, detach=True, **settings)

    def variables(self):
        """With a configuration that has no credentials, and no plugin but Compose."""
        plugin = self.folder / "config/cli-plugins/docker-compose"
        if not plugin.exists():
            plugin.parent.mkdir(parents=True)
            plugin.write_text(COMPOSE_PLUGIN)
            plugin.chmod(0o755)
        return {
            "DOCKER_HOST": self.host,
            "DOCKER_CONFIG": plugin.parent.parent,
            "DOCKER_CONTEXT": "",
        }

    def cli(self, *arguments, **options):
        return run(["docker", *arguments], env=self.variables(), **options)

    def send(self, request):
        """Sends what may be only the start of a request, and reads nothing."""
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(COMMAND_TIMEOUT_S)
        connection.connect(str(self.socket))
        with suppress(BrokenPipeError):
            connection.sendall(request)
        return connection

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def clear(self):
        for container in self.api.containers(all=True, quiet=True):
            with suppress(docker.errors.NotFound):
                self.api.remove_container(container, v=True, force=True)
        self.api.prune_networks()
        self.api.prune_volumes({"all": True})


@contextmanager
def daemon(site, endpoint, **options):
    made = Daemon(site, endpoint, **options)
    try:
        yield made.start()
    finally:
        made.client.close()
        made.kill()
        print(made.log()[-4000:])
        shutil.rmtree(made.folder)


def sh(container, script, **options):
    exit_code, output = container.exec_run(["sh", "-ec", script], **options)
    assert exit_code == 0, output
    return output.decode().strip()


def read(container, path):
    """Through Docker's archive call, which needs no process."""
    with tarfile.open(fileobj=io.BytesIO(b"".join(container.get_archive(path)[0]))) as tar:
        return tar.extractfile(tar.next()).read()
