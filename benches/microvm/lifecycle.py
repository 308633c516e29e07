"""What a start, a pause and a fork take, beside a container's on the same node."""

import statistics
from collections.abc import Awaitable
from time import perf_counter
from typing import TypeVar

from benches.density.rig import MIB, output_of, pids_running
from benches.microvm.rig import PATIENCE_S, Rig, overhead_mib, used_mib
from benches.results import Experiment, Row
from libdsec import DSecContainerRunArgs, Sandbox

T = TypeVar("T")

ROUNDS = 3
CLONES = 4
HELD_MIB = 32

HOLD = (
    f"python3 -c 'import os, time; x = os.urandom({HELD_MIB * MIB}); os.fork() or time.sleep(1e6)'"
)


async def timed(work: Awaitable[T]) -> tuple[T, float]:
    began = perf_counter()
    return await work, 1000 * (perf_counter() - began)


async def started(creating: Awaitable[Sandbox]) -> Sandbox:
    await output_of(sandbox := await creating, "true")
    return sandbox


async def measure(rig: Rig) -> list[Experiment]:
    async with rig.node() as node:

        def container() -> Awaitable[Sandbox]:
            return node.client.run_container(DSecContainerRunArgs("debian"), PATIENCE_S)

        await started(container())
        # The first of all also has the node try KVM.
        await (await node.client.run_microvm(node.args(memory_limit_mb=64), PATIENCE_S)).stop()
        vm, boot_ms = await timed(started(node.create()))
        restores, containers = [], []
        before_mib = used_mib()
        for _ in range(ROUNDS):
            restores.append((await timed(started(node.create())))[1])
        idle_mib = (used_mib() - before_mib) / ROUNDS
        for _ in range(ROUNDS):
            containers.append((await timed(started(container())))[1])
        restore_ms, container_ms = statistics.median(restores), statistics.median(containers)

        await output_of(vm, "sh", "-c", HOLD)
        paused, pause_ms = await timed(vm.pause())
        files = (node.machines / vm.id / "paused").iterdir()
        stored = sum(each.stat().st_blocks * 512 for each in files if each.stat().st_nlink == 1)
        _, resume_ms = await timed(output_of(vm, "true"))

        before_mib = used_mib()
        clones, fork_ms = await timed(vm.fork(CLONES, timeout=PATIENCE_S))
        for clone in clones:
            await output_of(clone, "true")
        clone_mib = (used_mib() - before_mib) / CLONES
        shares, mapped = zip(*map(overhead_mib, pids_running("internal", "monitor")), strict=True)

    start = [
        Row("booting a template first", boot_ms, "ms"),
        Row("from a template", restore_ms, "ms"),
        Row("against booting", boot_ms / restore_ms, "x"),
        Row("a container", container_ms, "ms"),
        Row("memory of each further VM", idle_mib, "MiB"),
    ]
    rest = [
        Row("a pause", pause_ms, "ms"),
        Row("memory before it", (paused.reclaimed_bytes + paused.resident_bytes) / MIB, "MiB"),
        Row("memory while paused", paused.resident_bytes / MIB, "MiB"),
        Row("disk while paused", stored / MIB, "MiB"),
        Row("resume and run `true`", resume_ms, "ms"),
        Row(f"a fork into {CLONES}", fork_ms, "ms"),
        Row("memory of each clone", clone_mib, "MiB"),
    ]
    own = [
        Row(f"its share, most of {len(shares)}", max(shares), "MiB", at_most=3),
        Row("with all of the code that they share", max(mapped), "MiB"),
    ]
    return [
        Experiment("Create a microVM and run `true`", start),
        Experiment(f"A microVM that holds {HELD_MIB} MiB", rest),
        Experiment("A monitor's own memory", own),
    ]
