"""`SIGUSR2` has the supervisor start the binary that is now at its path."""

import asyncio
import os
import shutil
import signal
from pathlib import Path

import pytest
from harness.inside import gated_count, sh
from harness.node import binary, free_tcp_endpoint, post_json
from harness.timing import eventually


@pytest.fixture
def node(new_node):
    address = free_tcp_endpoint().removeprefix("tcp://")
    node = new_node(program=binary(), http=address, **{"http.image": "debian"})
    node.url = f"http://{address}/run_code"
    node.install(shutil.copy(binary(), node.folder / "first"))
    return node.start()


def releases(node):
    pids = [node.engine, *node.launchers(), *node.http_servers()]
    return {Path(os.readlink(f"/proc/{pid}/exe")).name for pid in pids}


async def run_code(node):
    body = {"code": "echo served", "language": "bash"}
    return (await asyncio.to_thread(post_json, node.url, body))["run_result"]["stdout"]


@pytest.mark.lab
async def test_sandboxes_and_commands_carry_on(site, node, client, launch):
    sandbox = await launch(client)
    leases = set(site.store.glob("leases/*"))
    async with sandbox.session() as shell:
        await shell.run_shell("kept=yes")
        async with gated_count(sandbox):
            await asyncio.to_thread(node.upgrade, shutil.copy(binary(), node.folder / "second"))
        assert (await shell.run_shell("echo $kept")).text == "yes\n"
    assert await run_code(node) == "served\n"
    assert releases(node) == {"second"}
    assert set(site.store.glob("leases/*")) == leases
    assert await sh(await launch(client), "echo new") == "new"

    node.kill_engine()
    assert await sh(sandbox, "echo still") == "still"
    assert releases(node) == {"second"}
    assert (node.stop(), node.enclosure.descendants()) == (0, [])


BROKEN = {
    "missing": None,
    "no program": "\0",
    "exits": "#!/bin/sh\nexit 1",
    "of another interface": '#!/bin/sh\nDSEC_KEEPER_INTERFACE=0 exec "{binary}" "$@"',
}


@pytest.mark.parametrize("flaw", BROKEN)
async def test_a_build_that_does_not_come_up_is_given_up(node, client, launch, flaw):
    release, sandbox = node.folder / "broken", await launch(client)
    if BROKEN[flaw]:
        release.write_text(BROKEN[flaw].format(binary=binary()))
        release.chmod(0o755)
    # The build that worked is needed no more under any name.
    (node.folder / "first").unlink()
    async with gated_count(sandbox):
        node.install(release)
        node.process.send_signal(signal.SIGUSR2)
        await eventually(lambda: "the upgrade failed" in node.log(), "the supervisor has given up")
    assert releases(node) == {"first (deleted)"}
    assert ("restart the node to upgrade" in node.log()) == (flaw == "of another interface")
    assert await run_code(node) == "served\n"
