"""Starts on the generations of a long chain of packs."""

import itertools
import random
from statistics import mean, median
from time import perf_counter

from benches.results import Experiment, Row
from benches.storage.corpus import BASE
from benches.storage.rig import Rig, create, succeed
from libdsec import DSecClient

GENERATIONS = 1000
FILE_BYTES = 64 << 10
#: The number of layers rises and falls, so each figure is over so many generations in a row.
WINDOW = 7
STARTS = 30


async def start_ms(client: DSecClient, image: str) -> float:
    began = perf_counter()
    async with await create(client, image) as sandbox:
        await succeed(sandbox, "true")
        return 1000 * (perf_counter() - began)


async def measure(rig: Rig) -> Experiment:
    last, packs_ms = max(int(GENERATIONS * rig.scale), 10 + WINDOW), []
    windows = {end: [f"chain-{n}" for n in range(end - WINDOW + 1, end + 1)] for end in (10, last)}
    warm: dict[int, list[float]] = {end: [] for end in windows}
    cold: dict[int, list[float]] = {end: [] for end in windows}
    with rig.local_store() as store:
        async with rig.cold_node(store) as client:
            image = BASE
            for number in range(1, last + 1):
                async with await create(client, image) as sandbox:
                    await sandbox.write_file(f"/work/{number}", random.randbytes(FILE_BYTES))
                    began = perf_counter()
                    image = await sandbox.pack_diff(f"chain-{number}")
                    packs_ms.append(1000 * (perf_counter() - began))
            images = await client.list_images()
            for _, place, end in itertools.product(range(STARTS), range(WINDOW), windows):
                warm[end].append(await start_ms(client, windows[end][place]))
        for place, end in itertools.product(range(WINDOW), windows):
            async with rig.cold_node(store) as client:
                await start_ms(client, BASE)
                cold[end].append(await start_ms(client, windows[end][place]))
        stored = sum(each.stat().st_size for each in (store / "layers").iterdir())
    [base] = [each.stored_bytes for each in images if each.name == BASE]

    def compared(name: str, times: dict[int, list[float]]) -> list[Row]:
        early, late = median(times[10]), median(times[last])
        return [
            Row(f"{name}, at generation 10", early, "ms"),
            Row(f"{name}, at generation {last}", late, "ms"),
            Row("the later over the earlier", late / early, "x"),
        ]

    return Experiment(
        f"A chain of {last} packs, each of one new file",
        [
            *compared("create and `true`", warm),
            *compared("on a node that has only the base", cold),
            Row("the most layers", max(len(each.layers) for each in images), ""),
            Row("a pack, mean", mean(packs_ms), "ms"),
            Row("a pack, the slowest", max(packs_ms), "ms"),
            Row("stored over written, with all kept", (stored - base) / last / FILE_BYTES, "x"),
        ],
    )
