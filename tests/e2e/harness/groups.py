"""Compose projects, and the groups that they make."""

from contextlib import AsyncExitStack
from textwrap import dedent

import pytest

from .inside import python
from .timing import FOREVER, PATIENCE_S

# Every file may use these.
PRELUDE = f"""\
x-idle: &idle {{image: debian, command: sleep {FOREVER}}}
x-server: &server
  image: debian
  command: [python3, -m, http.server, "80", --directory, /etc]
  healthcheck: {{test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/80"], interval: 1h}}
"""

FETCH = """
    import socket, sys, urllib.request
    for host in sys.stdin.read().split():
        try:
            print(urllib.request.urlopen(f"http://{host}/hostname", timeout=30).read().decode())
        except OSError as error:
            cause = getattr(error, "reason", None)
            print("no-name" if isinstance(cause, socket.gaierror) else "closed")
"""


@pytest.fixture
def project(tmp_path):
    """Writes a Compose file and those that go with it, and gives its path."""

    def project(text, files=None):
        for name, content in ({"compose.yaml": PRELUDE + dedent(text)} | (files or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(dedent(content))
        return tmp_path / "compose.yaml"

    return project


@pytest.fixture
async def up(client, project):
    """Starts groups on the shared node, which are stopped after the test."""

    async def up(text, files=None, timeout=PATIENCE_S, **options):
        group = await client.run_compose(project(text, files), timeout, **options)
        return await groups.enter_async_context(group)

    async with AsyncExitStack() as groups:
        yield up


async def fetch(sandbox, *hosts):
    """For each, the host name of the `server` that answers, or else `closed` or `no-name`."""
    return (await python(sandbox, FETCH, stdin=" ".join(hosts))).split()
