"""How much of a working set a pause gives back to the host."""

from time import perf_counter

from benches.density.rig import MIB, Rig, output_of
from benches.figures.memory import settled_use_kib
from benches.results import Experiment, Row
from libdsec import DSecContainerRunArgs

WORKING_SET_MIB = 256

# Random bytes, which no swap can compress. Whoever reads /tmp/digests gets one for each MiB.
HOLDER = f"""
import hashlib, os
blocks = [os.urandom({MIB}) for _ in range({WORKING_SET_MIB})]
while True:
    with open("/tmp/digests", "w") as reader:
        os.remove("/tmp/digests")
        os.mkfifo("/tmp/digests")
        print(*(hashlib.sha256(block).hexdigest() for block in blocks), file=reader)
"""


async def working_set(rig: Rig) -> Experiment:
    async def digests() -> tuple[list[str], float]:
        began = perf_counter()
        return (await output_of(sandbox, "cat", "/tmp/digests")).split(), perf_counter() - began

    async with (
        rig.node(f"memory.swap_size_mb = {4 * WORKING_SET_MIB}") as node,
        await node.client.run_container(DSecContainerRunArgs("debian")) as sandbox,
    ):
        start = 'mkfifo /tmp/digests; python3 -c "$0" >/dev/null 2>&1 &'
        await output_of(sandbox, "sh", "-c", start, HOLDER)
        await digests()
        before, warm_s = await digests()
        running_kib = await settled_use_kib()
        began = perf_counter()
        paused = await sandbox.pause()
        pause_s = perf_counter() - began
        freed_mib = (running_kib - await settled_use_kib()) / 1024
        after, cold_s = await digests()

    intact = sum(old == new for old, new in zip(before, after, strict=True))
    return Experiment(
        f"A pause of a {WORKING_SET_MIB} MiB working set, with swap",
        [
            Row("freed, by the host's totals", 100 * freed_mib / WORKING_SET_MIB, "%", at_least=90),
            Row("reclaimed, by the node's count", paused.reclaimed_bytes / MIB, "MiB"),
            Row("still resident, by the node's count", paused.resident_bytes / MIB, "MiB"),
            Row("intact afterwards", intact, "MiB", at_least=WORKING_SET_MIB),
            Row("the pause", pause_s, "s"),
            Row("resume and read it all", cold_s, "s"),
            Row("read it all, before the pause", warm_s, "s"),
        ],
        {"freed": "includes the interpreter's own memory, and whatever else the host was doing"},
    )
