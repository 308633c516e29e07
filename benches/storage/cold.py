"""One sandbox, on a node that has never seen its image."""

import asyncio
import json
import os
import time
from pathlib import Path
from statistics import median

from benches.arms import docker
from benches.arms.base import check_exit_code
from benches.processes import run
from benches.results import Experiment, Row
from benches.storage import bucket, registry
from benches.storage.corpus import BASE
from benches.storage.rig import MIB, Rig, create, fetched_bytes, succeed

# Reads ahead count too, and may still be under way when the command ends.
SETTLE_S = 1
REQUEST_LATENCY_S = 0.02


async def python_start(rig: Rig) -> Experiment:
    async with rig.emulated_store() as store, rig.cold_node(store) as client:
        await succeed(await create(client, BASE), "python3", "-c", "pass")
        await asyncio.sleep(SETTLE_S)
        fetched = fetched_bytes(store)
    [layer] = json.loads((rig.corpus.store / f"images/default/{BASE}.json").read_text())["layers"]
    return Experiment(
        "A cold `python3 -c pass` (emulated store)",
        [
            Row("the image", layer["size_bytes"] / MIB, "MiB"),
            Row("the image, compressed in the store", layer["stored_bytes"] / MIB, "MiB"),
            Row("fetched, compressed", fetched / MIB, "MiB"),
            Row("share fetched", 100 * fetched / layer["stored_bytes"], "%", at_most=12),
        ],
    )


async def first_command(rig: Rig) -> Experiment:
    emulated, local, pulled = [], [], []
    with rig.folder() as work:
        async with registry.start(work) as address, docker.start(work, rig.rootfs) as arms:
            daemon, reference = arms["docker-bare"], f"{address}/{BASE}"
            await daemon.run_once()
            await daemon.call("POST", f"/images/{BASE}/tag?repo={reference}")
            await registry.transfer(daemon, f"/images/{reference}/push?tag=latest")
            for _ in range(rig.rounds):
                pulled.append(await pull_and_run(daemon, reference))
                async with rig.emulated_store() as store:
                    emulated.append(await create_and_run(rig, store))
                with rig.local_store() as store:
                    local.append(await create_and_run(rig, store))
    return Experiment(
        "Cold time to the end of a first `true`",
        [
            Row("docker pull and run, unthrottled registry", median(pulled) * 1e3, "ms"),
            Row("dsec, local store", median(local) * 1e3, "ms"),
            Row("dsec, emulated store", median(emulated) * 1e3, "ms"),
            Row("dsec's lead, local store", median(pulled) / median(local), "x", at_least=20),
            Row("dsec's lead, emulated store", median(pulled) / median(emulated), "x", at_least=20),
        ],
    )


async def first_command_from_a_bucket(rig: Rig) -> Experiment:
    pulled, first, second, fetched = [], [], [], []
    with rig.folder() as work:
        async with (
            registry.start(work) as address,
            bucket.seaweedfs() as server,
            bucket.link_to(address, REQUEST_LATENCY_S) as to_registry,
            bucket.link_to(server, REQUEST_LATENCY_S) as to_bucket,
            docker.start(work, rig.rootfs) as arms,
        ):
            daemon, source = arms["docker-bare"], work / "store"
            await daemon.run_once()
            await daemon.call("POST", f"/images/{BASE}/tag?repo={address}/{BASE}")
            await registry.transfer(daemon, f"/images/{address}/{BASE}/push?tag=latest")
            await daemon.call("DELETE", f"/images/{address}/{BASE}")
            await daemon.call("POST", f"/images/{BASE}/tag?repo={to_registry.address}/{BASE}")
            await run(rig.dsec, "image", "import", "--store", source, rig.rootfs, BASE)
            for turn in range(rig.rounds):
                pulled.append(await pull_and_run(daemon, f"{to_registry.address}/{BASE}"))
                store = f"s3://dsec/{turn}"
                os.environ["AWS_ENDPOINT_URL"] = f"http://{server}"
                await run(rig.dsec, "store", "copy", source, store)
                os.environ["AWS_ENDPOINT_URL"] = f"http://{to_bucket.address}"
                to_bucket.fetched_bytes = 0
                first.append(await create_and_run(rig, store))
                fetched.append(to_bucket.fetched_bytes)
                second.append(await create_and_run(rig, store))
        [layer] = json.loads((source / f"images/default/{BASE}.json").read_text())["layers"]
    return Experiment(
        f"Cold time to a first `true`, with {REQUEST_LATENCY_S * 1e3:g} ms added to each request",
        [
            Row("docker pull and run", median(pulled) * 1e3, "ms"),
            Row("dsec on S3", median(first) * 1e3, "ms"),
            Row("dsec on S3, second node", median(second) * 1e3, "ms"),
            Row("dsec's lead", median(pulled) / median(first), "x", at_least=15),
            Row("the image, compressed in the store", layer["stored_bytes"] / MIB, "MiB"),
            Row("share fetched", 100 * max(fetched) / layer["stored_bytes"], "%", at_most=8),
        ],
        {"servers": "a real SeaweedFS and registry on the same cores, at an emulated distance"},
    )


async def create_and_run(rig: Rig, store: Path | str) -> float:
    async with rig.cold_node(store) as client:
        os.sync()
        began = time.perf_counter()
        async with await create(client, BASE) as sandbox:
            await succeed(sandbox, "true")
            return time.perf_counter() - began


async def pull_and_run(daemon: docker.Docker, reference: str) -> float:
    for name in BASE, reference:
        await daemon.call("DELETE", f"/images/{name}")
    if await daemon.call("GET", "/images/json?all=1"):
        raise RuntimeError("Docker still has an image, so its pull would not be cold")
    os.sync()
    began = time.perf_counter()
    await registry.transfer(daemon, f"/images/create?fromImage={reference}&tag=latest")
    await daemon.call("POST", f"/images/{reference}/tag?repo={BASE}")
    container = await daemon.launch("true")
    check_exit_code((await daemon.call("POST", f"/containers/{container}/wait"))["StatusCode"])
    seconds = time.perf_counter() - began
    await daemon.stop(container)
    return seconds
