"""A private Docker daemon, over its HTTP API on persistent connections."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp

from benches.arms.base import Arm, Runner, check_exit_code
from benches.processes import daemon

# Neither waits out the grace period of a stop.
PLAIN: dict[str, Any] = {
    "Image": "debian",
    "StopSignal": "SIGKILL",
    "HostConfig": {"NetworkMode": "none"},
}
BARE: dict[str, Any] = PLAIN | {
    "NetworkDisabled": True,
    "HostConfig": {"NetworkMode": "none", "LogConfig": {"Type": "none"}},
}
GVISOR: dict[str, Any] = PLAIN | {"HostConfig": {"NetworkMode": "none", "Runtime": "runsc"}}
VARIANTS = {
    "docker": (PLAIN, "as `docker run --network none`"),
    "docker-bare": (BARE, "with its network code and logs turned off, which only the API can do"),
    "gvisor": (GVISOR, "as `docker run --network none --runtime runsc`"),
}

DAEMON_CONFIG = {"runtimes": {"runsc": {"path": "runsc", "runtimeArgs": ["--network=none"]}}}

# The `opt` plugin would make a folder in the host's /opt.
CONTAINERD_CONFIG = """\
version = 2
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
"""


class Docker(Arm[str], Runner):
    idle_count = 50
    # Trying others would take minutes.
    in_flight_per_core = (4,)

    def __init__(self, http: aiohttp.ClientSession, container: dict[str, Any]) -> None:
        self.http = http
        self.container = container

    async def call(self, method: str, path: str, **options: Any) -> Any:
        async with self.http.request(method, path, **options) as response:
            body = await response.read()
        if not response.ok:
            raise RuntimeError(f"Docker answered {method} {path} with {response.status}: {body!r}")
        return json.loads(body) if body and response.content_type == "application/json" else None

    async def launch(self, *argv: str) -> str:
        created = await self.call("POST", "/containers/create", json=self.container | {"Cmd": argv})
        await self.call("POST", f"/containers/{created['Id']}/start")
        return str(created["Id"])

    async def create(self) -> str:
        return await self.launch("sleep", "infinity")

    async def run_true(self, sandbox: str) -> None:
        command = {"Cmd": ["true"], "AttachStdout": True, "AttachStderr": True}
        created = await self.call("POST", f"/containers/{sandbox}/exec", json=command)
        # Docker streams the output on this connection, and closes it when the command ends.
        await self.call("POST", f"/exec/{created['Id']}/start", json={"Detach": False})
        while (state := await self.call("GET", f"/exec/{created['Id']}/json"))["Running"]:
            pass
        check_exit_code(state["ExitCode"])

    async def run_shell(self, sandbox: str, script: str) -> tuple[int, str]:
        """Gives the exit code and the output, which on a terminal comes without frames."""
        command = {"Cmd": ["bash", "-c", script], "AttachStdout": True, "Tty": True}
        created = await self.call("POST", f"/containers/{sandbox}/exec", json=command)
        async with self.http.post(f"/exec/{created['Id']}/start", json={"Tty": True}) as response:
            output = await response.read()
        while (state := await self.call("GET", f"/exec/{created['Id']}/json"))["Running"]:
            pass
        return state["ExitCode"], output.decode(errors="replace")

    async def stop(self, sandbox: str) -> None:
        await self.call("DELETE", f"/containers/{sandbox}?force=1")

    async def run_once(self) -> None:
        check_exit_code(await self.run_to_end("true"))

    async def run_python(self, code: str) -> int:
        return await self.run_to_end("python3", "-c", code)

    async def run_to_end(self, *argv: str) -> int:
        container = await self.launch(*argv)
        ended = await self.call("POST", f"/containers/{container}/wait")
        await self.stop(container)
        return int(ended["StatusCode"])


@asynccontextmanager
async def start(
    work: Path, rootfs_tar: Path, has_network: bool = False
) -> AsyncIterator[dict[str, Docker]]:
    """Gives an arm for each variant, all on one daemon. No bridge leads out of `confine`."""
    socket, containerd_socket = work / "docker.sock", work / "containerd.sock"
    (work / "containerd.toml").write_text(CONTAINERD_CONFIG)
    (work / "daemon.json").write_text(json.dumps(DAEMON_CONFIG))
    containerd = [
        "containerd",
        f"--config={work}/containerd.toml",
        f"--root={work}/containerd",
        f"--address={containerd_socket}",
    ]
    dockerd = [
        "dockerd",
        f"--config-file={work}/daemon.json",
        f"--data-root={work}/data",
        f"--host=unix://{socket}",
        f"--containerd={containerd_socket}",
        "--storage-driver=overlay2",
        "--exec-opt=native.cgroupdriver=cgroupfs",
        *([] if has_network else ["--bridge=none"]),
        "--iptables=false",
        "--ip6tables=false",
        "--log-level=error",
    ]
    async with (
        daemon(*containerd, socket=containerd_socket),
        daemon(*dockerd, socket=socket),
        aiohttp.ClientSession(
            "http://docker", connector=aiohttp.UnixConnector(str(socket))
        ) as http,
    ):
        arms = {name: Docker(http, container) for name, (container, _) in VARIANTS.items()}
        version = (await arms["docker"].call("GET", "/version"))["Version"]
        for name, (_, how) in VARIANTS.items():
            arms[name].description = f"Docker {version} over its API, overlay2, {how}"
        with rootfs_tar.open("rb") as tar:
            await arms["docker"].call("POST", "/images/create?fromSrc=-&repo=debian", data=tar)
        yield arms
