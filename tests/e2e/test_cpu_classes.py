"""Sandboxes are best effort unless they ask otherwise, and the node comes before them all."""

import asyncio
import ctypes
import errno
import json
import warnings
from pathlib import Path

import pytest
from harness import fncalls, processes
from harness.cgroups import PURE_V2
from harness.inside import python, sh
from harness.node import binary, run
from harness.swap import cgroup_file
from harness.timing import scaled

from libdsec import Unavailable

PR_SCHED_CORE = 62

pytestmark = [pytest.mark.lab, pytest.mark.filterwarnings("ignore:latency_sensitive")]

COOKIE = f"""
import ctypes
cookie = ctypes.c_uint64()
assert ctypes.CDLL(None).prctl({PR_SCHED_CORE}, 0, 0, 0, ctypes.byref(cookie)) == 0
print(cookie.value)
"""


def core_scheduling():
    libc, cookie = ctypes.CDLL(None, use_errno=True), ctypes.c_uint64()
    if libc.prctl(PR_SCHED_CORE, 0, 0, 0, ctypes.byref(cookie)) == 0:
        return "present"
    return "needless" if ctypes.get_errno() == errno.ENODEV else "absent"


def cpu_cgroup(pid):
    lines = (line.split(":", 2) for line in processes.read(pid, "cgroup").splitlines())
    wanted = "" if PURE_V2 else "cpu"
    return next(Path(path) for _, names, path in lines if wanted in names.split(","))


def cpu_seconds(node, sandbox):
    stat = cgroup_file(node, sandbox, "cgroup.freeze").with_name("cpu.stat")
    return int(stat.read_text().split()[1]) / 1e6


async def test_a_sandbox_is_best_effort_unless_it_asks(node, create):
    for keywords, idle in ({}, "1\n"), ({"latency_sensitive": True}, "0\n"):
        sandbox = await create(**keywords)
        assert (await sandbox.info()).latency_sensitive == bool(keywords)
        assert cgroup_file(node, sandbox, "cpu.idle").read_text() == idle


async def test_function_calls_are_not_best_effort(new_node):
    node = new_node().start()
    async with node.client() as client:
        assert await fncalls.output(client, "print(1)") == "1"
        classes = [path / "cpu.idle" for path in node.enclosure.descendants()]
        assert {path.read_text() for path in classes if path.exists()} == {"0\n"}


async def test_the_node_comes_before_its_sandboxes(node, sandbox):
    sandboxes = cgroup_file(node, sandbox, "cpu.idle").parent.parent
    if PURE_V2:
        weights = {
            path.parent.name: int(path.read_text())
            for path in sandboxes.parent.glob("*/cpu.weight")
        }
        assert weights["node"] == weights["agents"] >= 10 * weights["sandboxes"]
    else:
        # The idle class counts only among siblings.
        for pid in node.supervisor, node.engine, *node.launchers(), *node.agents():
            assert cpu_cgroup(pid).name == sandboxes.name


async def test_best_effort_work_gives_way(node, create):
    spin = "for core in $(seq $(nproc)); do while :; do :; done >/dev/null 2>&1 & done"
    sensitive = await create(latency_sensitive=True, cpu_cores_limit=4096)
    best_effort = await create(cpu_cores_limit=4096)
    for sandbox in best_effort, sensitive:
        await sh(sandbox, spin)

    # Shares of whatever the host gives the node, so its other work does not matter.
    before = [cpu_seconds(node, sandbox) for sandbox in (sensitive, best_effort)]
    await asyncio.sleep(scaled(1.5))
    after = [cpu_seconds(node, sandbox) for sandbox in (sensitive, best_effort)]
    await sensitive.stop()
    assert after[0] - before[0] > 4 * (after[1] - before[1])


async def test_a_sandbox_that_fills_every_core_starves_nobody(client, create):
    hog = await create(cpu_cores_limit=4096)
    await sh(
        hog, "for n in $(seq $((16 * $(nproc)))); do while :; do :; done >/dev/null 2>&1 & done"
    )
    assert await sh(await create(), "echo served") == "served"
    assert await fncalls.output(client, "print('served')") == "served"


@pytest.mark.two_threads
async def test_each_latency_sensitive_sandbox_has_its_own_cookie(create):
    if core_scheduling() != "present":
        pytest.skip(f"core scheduling is {core_scheduling()} on this host")
    sandboxes = [await create(latency_sensitive=asks) for asks in (False, True, True)]
    cookies = [await python(sandbox, COOKIE) for sandbox in sandboxes]
    assert len(set(cookies)) == 3
    assert await python(sandboxes[1], COOKIE) == cookies[1]


async def test_what_is_not_in_force_is_said(new_node, create):
    is_absent = core_scheduling() == "absent"
    with warnings.catch_warnings(action="ignore"):
        sensitive = await create(latency_sensitive=True)
    said = (await sensitive.info()).warnings
    assert ["core scheduling" in warning for warning in said] == [True] * is_absent
    assert not (await (await create()).info()).warnings

    doctor = run(new_node().enclosure.command([binary(), "doctor", "--json"]))
    statuses = {check["check"]: check["status"] for check in json.loads(doctor.stdout)}
    assert statuses["core scheduling"] == ("low" if is_absent else "ok")
    assert {"swap", "memory pressure"} <= set(statuses)


@pytest.mark.skipif(
    not Path("/proc/pressure").exists(), reason="the kernel has no pressure figures"
)
@pytest.mark.slow
async def test_a_timeout_without_a_core_to_run_on_is_no_result(create):
    spin = "while :; do :; done"
    starved, capped = await create(), await create(cpu_cores_limit=0.01)
    # Its own limit is the sandbox's own doing.
    assert (await capped.run_shell(spin, timeout=scaled(1))).status == "timed_out"

    hog = await create(latency_sensitive=True, cpu_cores_limit=4096)
    pinned = f'for core in $(seq $(nproc)); do taskset -c $((core - 1)) sh -c "{spin}" & done'
    await sh(hog, f"exec &>/dev/null; {pinned}; {pinned}")
    with pytest.raises(Unavailable, match="overloaded") as raised:
        await starved.run_shell(spin, timeout=0.5)
    assert raised.value.blame == "platform"
