"""What a checkpoint and a rollback cost, beside a create, `docker commit` and bare CRIU."""

import argparse
import asyncio
import os
import shutil
import signal
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable
from pathlib import Path
from typing import TypeVar

from benches.arms import docker, dsec
from benches.arms.base import check_exit_code
from benches.processes import run
from libdsec import DSecContainerRunArgs, Sandbox

T = TypeVar("T")

WRITE = "head -c 1M /dev/urandom >/file"
SERVER = """
    set -e
    python3 -m http.server 8000 &>/dev/null &
    until grep -q :1F40 /proc/net/tcp; do sleep 0.05; done
"""
DATABASE = """
    export PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
    initdb -A trust -U me /tmp/db >/dev/null
    pg_ctl -w -D /tmp/db -o '-k /tmp -h 127.0.0.1' -l /dev/null start >/dev/null
    SHELL=/bin/sh tmux new-session -d 'psql -h 127.0.0.1 -U me postgres'
    until pgrep -f '^postgres: me' >/dev/null; do sleep 0.05; done
"""
TREES = {"A web server": SERVER, "PostgreSQL, tmux and a web server": SERVER + DATABASE}


class Times(defaultdict[str, list[float]]):
    def __init__(self) -> None:
        super().__init__(list)

    async def take(self, name: str, work: Awaitable[T]) -> T:
        began = time.perf_counter()
        outcome = await work
        self[name].append(time.perf_counter() - began)
        return outcome

    def ms(self, name: str, part: slice = slice(1, None)) -> float:
        """The median. The first round is left out."""
        return statistics.median(self[name][part]) * 1000


async def cycle(times: Times, ours: dsec.DSec, sandbox: Sandbox) -> None:
    await sandbox.run_shell(WRITE)
    point = await times.take("checkpoint", sandbox.checkpoint())
    await times.take("rollback", sandbox.rollback(point))
    await ours.client.remove_checkpoint(point)


async def without_processes(ours: dsec.DSec, theirs: docker.Docker, rounds: int) -> None:
    async def commit_and_start(container: str) -> str:
        image = await theirs.call("POST", f"/commit?container={container}", json={})
        return await docker.Docker(theirs.http, docker.PLAIN | {"Image": image["Id"]}).create()

    times, sandbox = Times(), await ours.create()
    for _ in range(1 + rounds):
        await ours.stop(await times.take("create", ours.create()))
        await cycle(times, ours, sandbox)
        container = await theirs.launch("sh", "-c", f"{WRITE}; exec sleep infinity")
        await theirs.stop(await times.take("docker", commit_and_start(container)))
        await theirs.stop(container)
    create, other = times.ms("create"), times.ms("docker")
    print(f"No processes: a create takes {create:.1f} ms, a commit and a start {other:.0f} ms")
    for name in "checkpoint", "rollback":
        own = times.ms(name)
        print(f"  {name}: {own:.1f} ms, {own / create:.1f} creates, {other / own:.0f}x Docker")


class BareTree:
    """The same programs in a plain folder, with namespaces for pids and IPC alone."""

    def __init__(self, criu: Path, root: Path, script: str) -> None:
        self.criu, self.images, self.ready = criu, root.with_name("images"), root / "tmp/ready"
        nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups"
        start = f"""
            set -e; mount -t proc proc /proc; {nobody} bash -c "$0"; umount /proc
            # CRIU mounts a /proc of its own through the first process.
            cd /tmp; touch ready; exec {nobody} --{{inh,ambient}}-caps=+sys_admin sleep 1d
        """
        argv = ["unshare", "--pid", "--ipc", "--fork", "setsid", "chroot", str(root)]
        null = subprocess.DEVNULL
        self.parent = subprocess.Popen(
            [*argv, "bash", "-c", start, script], stdin=null, stdout=null, stderr=null
        )

    async def until_ready(self) -> None:
        while not self.ready.exists():
            if self.parent.poll() is not None:
                raise RuntimeError("the programs did not start outside a sandbox")
            await asyncio.sleep(0.05)
        self.pid = int(Path(f"/proc/{self.parent.pid}/task/{self.parent.pid}/children").read_text())

    async def call(self, *arguments: str | Path) -> None:
        common = ["--tcp-established", "--file-locks", "--network-lock=skip", "--unprivileged"]
        # With the real ids of its processes, it can read their limits on any host.
        criu = "setpriv", "--ruid=65534", "--rgid=65534", "--keep-groups", self.criu
        env = os.environ | {"XDG_RUNTIME_DIR": "/run"}
        await run(*criu, *arguments, *common, "--manage-cgroups=ignore", "-D", self.images, env=env)

    async def cycle(self, times: Times) -> None:
        self.images.mkdir()
        dump = self.call("dump", "--leave-running", f"--tree={self.pid}", "--ghost-limit=1G")
        await times.take("dump", dump)
        await times.take("restore", self.replace())
        self.pid = int((self.images / "pid").read_text())
        shutil.rmtree(self.images)

    async def replace(self) -> None:
        await self.kill()
        await self.call("restore", "--restore-detached", "--pidfile", self.images / "pid")

    async def kill(self) -> None:
        ended, process = asyncio.Event(), os.pidfd_open(self.pid)
        signal.pidfd_send_signal(process, signal.SIGKILL)
        asyncio.get_running_loop().add_reader(process, ended.set)
        await ended.wait()
        asyncio.get_running_loop().remove_reader(process)
        os.close(process)


async def with_processes(ours: dsec.DSec, criu: Path, root: Path, rounds: int) -> None:
    for name, script in TREES.items():
        sandbox = await ours.client.run_container(DSecContainerRunArgs("debian", toolkits=["db"]))
        check_exit_code((await sandbox.run_shell(script, user="nobody", timeout=60)).exit_code)
        times, bare = Times(), BareTree(criu, root, script)
        await bare.until_ready()
        for _ in range(1 + rounds):
            await cycle(times, ours, sandbox)
            await bare.cycle(times)
        await asyncio.gather(sandbox.stop(), bare.kill())
        bare.ready.unlink()
        print(name)
        for ours_name, theirs in ("checkpoint", "dump"), ("rollback", "restore"):
            own, other = times.ms(ours_name), times.ms(theirs)
            print(f"  {ours_name}: {own:.0f} ms, CRIU {other:.0f} ms, {own / other:.2f}x")


async def wear(ours: dsec.DSec, cycles: int) -> None:
    times, sandbox = Times(), await ours.create()
    await sandbox.run_shell(SERVER)
    for _ in range(cycles):
        await cycle(times, ours, sandbox)
    print(f"The first and the last 20 of {cycles} cycles, with a web server")
    for name in "checkpoint", "rollback":
        first, last = times.ms(name, slice(20)), times.ms(name, slice(-20, None))
        print(f"  {name}: {first:.0f} ms, then {last:.0f} ms")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dsec", type=Path, required=True)
    parser.add_argument("--rootfs", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--cycles", type=int, default=200)
    options = parser.parse_args()
    work, databases = Path(tempfile.mkdtemp()), options.rootfs.with_name("databases.tar")
    (root := work / "bare").mkdir()
    for tar in options.rootfs, databases:
        await run("tar", "--extract", "--keep-directory-symlink", "-C", root, "--file", tar)
    await run("mount", "--rbind", "/dev", root / "dev")
    await run("mount", "-t", "tmpfs", "shm", root / "dev/shm")
    await run("ip", "link", "set", "lo", "up")
    async with dsec.start(work, options.rootfs, options.dsec, os.cpu_count() or 1, {}) as ours:
        env = os.environ | {"DSEC_ENDPOINT": f"unix://{work}/node.sock"}
        await run(options.dsec, "image", "import", databases, "db", env=env)
        async with docker.start(work, options.rootfs) as theirs:
            os.sync()
            await without_processes(ours, theirs["docker"], options.rounds)
        await with_processes(ours, options.dsec.with_name("criu"), root, options.rounds)
        await wear(ours, options.cycles)


if __name__ == "__main__":
    asyncio.run(main())
