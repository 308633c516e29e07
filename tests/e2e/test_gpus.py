"""GPUs for containers and function calls, with stand-in devices."""

import asyncio
import itertools
import json
import os
import runpy
import time
from pathlib import Path

import pytest
from harness import fncalls
from harness.gpus import LIBRARY, Host
from harness.inside import python, sh
from harness.node import Node
from harness.timing import FOREVER, PATIENCE_S, eventually, scaled

from libdsec import (
    DSecContainerRunArgs,
    InvalidArgument,
    Overloaded,
    QuotaExceeded,
    SandboxLost,
    Unavailable,
    Unsupported,
)

LOOK = """
    import ctypes, glob, json, os
    def loads(name):
        try:
            return bool(ctypes.CDLL(name))
        except OSError:
            return False
    devices = sorted(glob.glob("/dev/standin?") + glob.glob("/dev/standin-caps/*"))
    print(json.dumps({
        "devices": {path: os.minor(os.fstat(os.open(path, os.O_RDWR)).st_rdev) for path in devices},
        "env": sorted(name for name in os.environ if name.startswith("STANDIN")),
        "loads": [loads(name) for name in ("libstandin.so", "libstandin.so.1")],
        "tool": os.access("/usr/bin/nvidia-smi", os.X_OK),
    }))
"""
NOTHING = {"devices": {}, "env": [], "loads": [False, False], "tool": False}

# Which GPUs it had, and from when until when.
HOLD = """
    import glob, json, time
    start = time.monotonic()
    time.sleep(%s)
    print(json.dumps([glob.glob("/dev/standin?"), start, time.monotonic()]))
"""

# The tool is the one file that a call shares with the host.
UNTIL_TOLD = """
    import os, time
    while os.stat("/usr/bin/nvidia-smi").st_mtime:
        time.sleep(0.01)
"""

# Its compile fails if it has a GPU.
TWO_STEPS = {
    "fncall.languages.steps.file": "main.py",
    "fncall.languages.steps.compile": ["sh", "-c", f"[ -e {LIBRARY} ] && ! ls /dev/standin?"],
    "fncall.languages.steps.run": ["python3", "main.py"],
}


def view_of(*gpus):
    return {
        "devices": {"/dev/standin-caps/control": 3} | {f"/dev/standin{n}": 5 + 2 * n for n in gpus},
        "env": [*(f"STANDIN_{n}" for n in gpus), "STANDIN_DRIVER"],
        "loads": [True, True],
        "tool": True,
    }


@pytest.fixture(scope="module")
def node(site):
    node = Node(site, **Host(site).settings, **TWO_STEPS)
    with node.serving():
        yield node


def container(client, gpus, timeout=PATIENCE_S, image="debian", **options):
    return client.run_container(DSecContainerRunArgs(image, gpus=gpus, **options), timeout)


async def hold(client, seconds, gpus=1, **options):
    return json.loads(await fncalls.output(client, HOLD % seconds, gpus=gpus, **options))


async def until_shared(client):
    async def has_company():
        return (await fncalls.call(client, "", gpus=1)).shared_gpu

    await eventually(has_company, "a call has shared a GPU")


def overlap(one, other):
    return bool(set(one[0]) & set(other[0])) and one[1] < other[2] and other[1] < one[2]


def status(node):
    [only] = json.loads(node.cli("node", "ls", "--json").stdout)
    return only


async def test_a_container_sees_only_the_gpus_that_it_was_given(client):
    async with (
        await container(client, 1) as first,
        await container(client, 1, init_user="nobody") as second,
        await container(client, 0) as plain,
    ):
        views = [json.loads(await python(each, LOOK)) for each in (first, second, plain)]
        assert views == [view_of(0), view_of(1), NOTHING]
        assert [(await each.info()).gpus for each in (first, plain)] == [1, 0]
        await sh(
            first, f"mknod /dev/more c 1 7; [ ! -c /dev/more ]; [ -L /lib ]; ! echo >>{LIBRARY}"
        )
    async with await container(client, 2) as both:
        assert json.loads(await python(both, LOOK)) == view_of(0, 1)


@pytest.mark.parametrize("language", ["python", "steps"])
async def test_a_call_sees_only_its_gpus_and_only_in_its_run(client, language):
    async def look(gpus, language=language):
        return json.loads(await fncalls.output(client, LOOK, gpus=gpus, language=language))

    assert await look(2) == view_of(0, 1)
    assert await look(0, "python") == NOTHING
    async with await container(client, 1):
        assert await look(1) == view_of(1)


async def test_a_pack_and_a_fork_take_nothing_of_a_gpu_with_them(client):
    async with await container(client, 1) as sandbox:
        await sh(sandbox, "echo kept >/usr/lib/note")
        assert [
            change.path for change in (await sandbox.changes()).files if "standin" in change.path
        ] == []
        image = await sandbox.pack_diff("from-a-gpu", ttl=60)
        [copy] = await sandbox.fork(1)
        async with copy:
            assert json.loads(await python(copy, LOOK)) == view_of(1)
        for refused in sandbox.checkpoint(), sandbox.fork(1, processes=True):
            with pytest.raises(Unsupported, match="state of a GPU"):
                await refused
        with pytest.raises(Unsupported, match="with its copies it needs gpus=3"):
            await sandbox.fork(2)
        await sh(sandbox, "true")
    async with await container(client, 0, image=image) as later:
        assert json.loads(await python(later, LOOK)) == NOTHING
        assert await sh(later, "cat /usr/lib/note") == "kept"


async def test_exclusive_calls_overlap_with_nothing_and_others_share(client):
    kinds = [(1, False)] * 3 + [(1, True), (2, True), (1, True), (2, False)]
    kinds *= 3
    held = await asyncio.gather(
        *(hold(client, 0.1, gpus, gpu_exclusive=alone) for gpus, alone in kinds)
    )
    assert [len(each[0]) for each in held] == [gpus for gpus, _ in kinds]
    for (one, (_, alone)), (other, _) in itertools.permutations(zip(held, kinds, strict=True), 2):
        assert not (alone and overlap(one, other))

    sharer = asyncio.create_task(hold(client, FOREVER, 2))
    await until_shared(client)
    sharer.cancel()


@pytest.mark.parametrize("crowd_is_exclusive", [False, True])
async def test_no_kind_starves_in_an_endless_crowd_of_another(client, crowd_is_exclusive):
    served = 0

    async def crowd():
        nonlocal served
        while True:
            await hold(client, 0.05, gpu_exclusive=crowd_is_exclusive)
            served += 1

    crowds = [asyncio.create_task(crowd()) for _ in range(10)]
    try:
        await eventually(lambda: served > 10, "the crowd is there")
        await hold(client, 0, 2, gpu_exclusive=not crowd_is_exclusive, queue_timeout=PATIENCE_S)
        await (await container(client, 2)).stop()
        assert not any(each.done() for each in crowds)
    finally:
        for each in crowds:
            each.cancel()


async def test_waiting_is_no_part_of_a_timeout_and_holds_up_no_other_work(client):
    async with await container(client, 2):
        # More than the node runs at once.
        waiting = [fncalls.call(client, "print(1)", gpus=1, timeout=1) for _ in range(24)]
        waiting = asyncio.gather(*waiting)
        # Long enough for all that comes before the wait for a GPU.
        create = asyncio.create_task(container(client, 1, timeout=scaled(3)))
        with pytest.raises(Overloaded, match="queue_timeout"):
            await fncalls.call(client, "", gpus=1, queue_timeout=1.5)
        with pytest.raises(Overloaded, match="GPUs are taken"):
            await create
        assert await fncalls.output(client, "print(2)") == "2"
        assert not waiting.done()
    assert {(result.status, result.text) for result in await waiting} == {("exited", "1\n")}


async def test_calls_that_wait_for_a_containers_gpu_leave_the_free_ones_to_others(site, new_node):
    node = new_node(**Host(site, 3).settings, **{"fncall.max_sharing_a_gpu": 2}).start()
    async with node.client() as client:
        async with await container(client, 1) as sandbox:
            # More than the node runs at once.
            waiting = asyncio.gather(*(fncalls.call(client, "", gpus=3) for _ in range(16)))
            await asyncio.gather(*(sandbox.read_file("/etc/passwd") for _ in range(200)))
            for gpus in 1, 2:
                given, *_ = await hold(client, 0, gpus, queue_timeout=PATIENCE_S)
                assert len(given) == gpus and "/dev/standin0" not in given
        await waiting


async def test_a_crash_is_a_result_and_frees_the_gpu_of_all_that_it_left(client):
    crash = "import ctypes, os; os.system('sleep 9999 &'); ctypes.string_at(0)"
    crashed = await fncalls.call(client, crash, gpus=2, gpu_exclusive=True)
    assert (crashed.status, crashed.exit_code) == ("signaled", 139)
    hung = await fncalls.call(client, "while True: pass", gpus=2, gpu_exclusive=True, timeout=0.2)
    assert hung.status == "timed_out"
    await hold(client, 0, 2, gpu_exclusive=True, queue_timeout=PATIENCE_S)


async def test_a_call_that_fails_beside_another_gets_its_result_alone(client):
    neighbour = asyncio.create_task(hold(client, FOREVER, 2))
    await until_shared(client)
    code = "import time; print(time.monotonic()); exit(1)"
    failing = asyncio.create_task(fncalls.call(client, code, gpus=1))
    await asyncio.sleep(1)
    alone_from = time.monotonic()
    neighbour.cancel()
    result = await failing
    assert (result.exit_code, result.shared_gpu) == (1, False)
    assert float(result.text) > alone_from


async def test_a_new_engine_frees_the_gpus_of_calls_and_keeps_those_of_containers(site, new_node):
    node = new_node(**Host(site).settings).start()
    async with node.client() as client:
        kept = await container(client, 1)
        endless = f"import time; time.sleep({FOREVER})"
        call = asyncio.create_task(fncalls.call(client, endless, gpus=1, gpu_exclusive=True))
        await eventually(lambda: status(node)["gpus_wanted"] == 2, "the call has its GPU")
        node.kill_engine()
        call.cancel()
        assert (await hold(client, 0, gpu_exclusive=True))[0] == ["/dev/standin1"]
        assert json.loads(await python(kept, LOOK)) == view_of(0)
        with pytest.raises(Overloaded):
            await container(client, 2, timeout=0.3)
        await kept.stop()
        await hold(client, 0, 2, gpu_exclusive=True)


@pytest.mark.parametrize("harm, cause", [(Host.unplug, "No such device"), (Host.corrupt, "ECC")])
async def test_a_gpu_that_fails_is_the_platforms_fault(site, new_node, harm, cause):
    host = Host(site)
    node = new_node(**host.settings).start()
    async with node.client() as client:
        sandbox = await container(client, 1)
        harm(host, 0)
        with pytest.raises(Unavailable, match=f"gpu=0 has failed.*{cause}") as raised:
            await sandbox.run_shell("true")
        assert raised.value.blame == "platform"
        with pytest.raises(SandboxLost):
            await sandbox.run_shell("true")
        assert (await hold(client, 0))[0] == ["/dev/standin1"]

        call = asyncio.create_task(fncalls.call(client, UNTIL_TOLD, gpus=1, timeout=PATIENCE_S))
        await eventually(lambda: status(node)["gpus_wanted"] == 1, "the call has its GPU")
        harm(host, 1)
        os.utime(host.folder / "nvidia-smi", (0, 0))
        for failing in call, hold(client, 0), container(client, 1):
            with pytest.raises(Unavailable, match=cause):
                await failing
        assert status(node)["gpus_failed"] == 2

        host.repair(0)
        await eventually(lambda: status(node)["gpus_failed"] == 1, "it is back in use")
        assert (await hold(client, 0))[0] == ["/dev/standin0"]


async def test_more_gpus_than_the_node_has_and_other_mistakes(client, node):
    for attempt in container(client, 3), fncalls.call(client, "", gpus=3):
        with pytest.raises(Unsupported, match="gpus=3, but the node has 2 GPUs"):
            await attempt
    for attempt, cause in [
        (container(client, -1), "gpus must be an int"),
        (fncalls.call(client, "", gpu_exclusive=True), "needs gpus"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            await attempt
    assert "standin0" in node.cli("run", "--gpus", "1", "debian", "ls", "/dev").stdout


async def test_a_broken_spec_is_named_and_stops_only_what_needs_it(site, new_node):
    host = Host(site)
    (host.folder / "libstandin.so.1.2").unlink()
    node = new_node(**host.settings).start()
    assert "standin.json" in node.log()
    async with node.client() as client:
        assert await fncalls.output(client, "print(1)") == "1"
        with pytest.raises(Unsupported, match=r"has 0 GPUs.*standin\.json.*libstandin\.so\.1\.2"):
            await container(client, 1)


async def test_the_example_scores_kernels_by_what_they_compute(site, new_node):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/gpu_kernel.py"))
    # A C++ compiler, and a few macros that run each thread in turn, stand in for CUDA.
    header = Path(__file__).parent / "harness/cuda_on_a_cpu.h"
    compile = ["g++", "-x", "c++", "-include", header.name, "-o", "main", "main.cu"]
    node = new_node(**Host(site, 1).settings, **{"fncall.languages.cuda.compile": compile}).start()
    layer = site.rootfs.parent / "compilers.tar"
    node.cli("image", "import", layer, "gpu-compilers")
    async with node.client() as client:
        async with await container(client, 0, toolkits=["gpu-compilers"]) as sandbox:
            await sandbox.write_file(f"/usr/include/{header.name}", header.read_bytes())
            image = await sandbox.pack_diff("cuda-on-a-cpu", ttl=60)
        scores = {
            name: await example["reward"](client, image, kernel)
            for name, kernel in example["CANDIDATES"].items()
        }
    assert scores.pop("right") > 1 and set(scores.values()) == {0}, scores


@pytest.mark.cluster
async def test_a_gateway_finds_the_gpus_and_counts_them_against_a_quota(site, new_cluster):
    cluster = new_cluster(etcd=True)
    cluster.add_node(cdi_dirs=[])
    with_gpus = [cluster.add_node(**Host(site).settings) for _ in range(2)]
    gateway = cluster.add_gateway()
    async with cluster.client(gateway.project("lab", "--gpus", "4")) as client:
        assert [len((await hold(client, 0))[0]) for _ in range(8)] == [1] * 8
        with pytest.raises(Unsupported, match="gpus=3"):
            await container(client, 3)
        pairs = [await container(client, 2) for _ in with_gpus]
        assert {cluster.node_of(pair) for pair in pairs} == set(with_gpus)
        for attempt in container(client, 1), fncalls.call(client, "", gpus=1, queue_timeout=3):
            with pytest.raises(QuotaExceeded, match="4 GPUs"):
                await attempt
        await container(client, 0)
    for node in with_gpus:
        node.kill_supervisor()
    async with cluster.client(retry_timeout=0) as client:
        for node in with_gpus:
            gateway.until_state(node, "unreachable")
        with pytest.raises(Unavailable, match="enough GPUs is away"):
            await fncalls.call(client, "", gpus=1)
