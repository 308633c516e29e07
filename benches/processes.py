"""Running other programs: commands that must succeed, and daemons that must stop."""

import asyncio
import os
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

from benches import host

START_TIMEOUT_S = 60


async def run(*argv: str | Path, env: Mapping[str, str] | None = None) -> str:
    """Gives the command's output."""
    process = await asyncio.create_subprocess_exec(
        *argv, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    output = (await process.communicate())[0].decode(errors="replace").strip()
    if process.returncode != 0:
        raise RuntimeError(f"{argv[0]} exited with {process.returncode}: {output}")
    return output


def in_own_cgroup(*argv: str | Path) -> list[str | Path]:
    """On cgroup v2 a daemon can set no limits beneath one that it shares. `confine` removes it."""
    if not host.PURE_V2:
        return [*argv]
    cgroup = tempfile.mkdtemp(dir=host.CGROUPS)
    os.chmod(cgroup, 0o755)
    return ["sh", "-ec", 'echo 0 >"$0/cgroup.procs"; exec "$@"', cgroup, *argv]


@asynccontextmanager
async def daemon(*argv: str | Path, socket: Path) -> AsyncIterator[int]:
    """Keeps a daemon running, from when its socket appears. Gives its pid."""
    log, command = socket.with_suffix(".log"), in_own_cgroup(*argv)
    with log.open("wb") as sink:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink, start_new_session=True
        )
    try:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not socket.exists():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{argv[0]} did not start")
            await asyncio.sleep(0.05)
        yield process.pid
    except Exception as error:
        raise RuntimeError(f"the log of {argv[0]} ends:\n{log.read_text()[-2000:]}") from error
    finally:
        process.terminate()
        process.wait()
