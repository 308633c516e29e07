"""Nodes whose store is a bucket of a real SeaweedFS."""

import asyncio
import itertools
import shutil
import socket
import ssl
import tempfile
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import disks, processes, s3, tars
from harness.census import MIB
from harness.cluster import make_certificates
from harness.inside import sh
from harness.node import SHARDS, binary, run
from harness.stores import Store, md5, noise
from harness.timing import PATIENCE_S, eventually, scaled

from libdsec import DSecContainerRunArgs, DSecFullVMRunArgs

pytestmark = pytest.mark.skipif(
    not shutil.which("weed"), reason="needs SeaweedFS, which `make seaweedfs` installs"
)

BIG, UNREAD = noise(1, 24 * MIB), noise(2, 8 * MIB)
# A create may have to outlast the restart of the server.
CREATE_S = scaled(120)


@pytest.fixture(scope="module")
def server(site):
    with tempfile.TemporaryDirectory(dir=site.folder) as folder:
        server = s3.SeaweedFS(folder)
        server.start()
        yield server
        server.kill()


@pytest.fixture
def proxy(server):
    with s3.proxy_to(server.url) as proxy:
        yield proxy


def copy_to_a_bucket(server, folder):
    prefix = uuid.uuid4().hex
    url = f"s3://dsec/{prefix}"
    said = run([binary(), "store", "copy", folder, url], env=s3.variables(server.url)).stdout
    return SimpleNamespace(url=url, prefix=prefix, said=said)


@pytest.fixture(scope="module")
def bucket(site, server):
    """Has `debian`, and that with one more layer as `big` and `unread`. Tests leave it so."""
    with tempfile.TemporaryDirectory(dir=site.folder) as folder:
        store = Store(site, Path(folder))
        store.add("big", {"big": BIG})
        store.add("unread", {"unread": UNREAD})
        bucket = copy_to_a_bucket(server, store.path)
    assert "copied 3 records and 3 layers" in bucket.said
    return bucket


@pytest.fixture
def node_on(site, new_node, proxy):
    def make(store, shards=SHARDS, **variables):
        env = s3.variables(proxy.url) | variables
        return new_node(SimpleNamespace(**vars(site) | {"store": store}), shards=shards, env=env)

    return make


async def create(client, image, **keywords):
    return await client.run_container(DSecContainerRunArgs(image, **keywords), CREATE_S)


async def cli(node, *arguments):
    return await asyncio.to_thread(node.cli, *arguments)


@pytest.mark.parametrize("rounds", [2, pytest.param(40, marks=pytest.mark.slow)])
async def test_two_nodes_work_at_once_through_faults_and_a_restart(
    server, proxy, bucket, node_on, tmp_path, rounds
):
    nodes = [node_on(bucket.url).start() for _ in range(2)]
    proxy.fault_rate, has_restarted, has_begun = 0.15, False, asyncio.Event()

    async def work(number, here, there):
        async with here.client() as client, there.client() as other:
            for turn in itertools.count():
                # All workers add and free the same few layers. One of them goes up in parts.
                data = noise(turn % 3, 9 * MIB if turn % 3 == 1 else MIB)
                tar = tars.write(tmp_path / f"{number}.tar", [tars.file("data", data)])
                name, packed = f"data-{number}", f"packed-{number}"
                await cli(here, "image", "import", tar, name)
                has_begun.set()
                async with await create(other, "debian", toolkits=[name]) as sandbox:
                    await cli(here, "image", "rm", name)
                    await sh(sandbox, f"echo {number} {turn} >/work")
                    await sandbox.pack_diff(packed)
                await cli(there, "image", "gc")
                async with await create(client, packed) as sandbox:
                    await cli(there, "image", "rm", packed)
                    seen = await sandbox.run_shell("cat /work; md5sum </data", timeout=CREATE_S)
                    assert seen.text == f"{number} {turn}\n{md5(data)}  -\n"
                if turn + 1 >= rounds and has_restarted:
                    return

    async def collect(node):
        while not workers.done():
            await cli(node, "image", "gc")
            await asyncio.sleep(0.2)

    async def restart():
        nonlocal has_restarted
        await has_begun.wait()
        await asyncio.to_thread(lambda: (server.kill(), server.start()))
        has_restarted = True

    pairs = [nodes, nodes[::-1]] * 2
    workers = asyncio.gather(*(work(number, *pair) for number, pair in enumerate(pairs)))
    await asyncio.gather(workers, restart(), *map(collect, nodes))
    assert set(proxy.faults) >= set(s3.FAULTS) - {"late"}

    proxy.fault_rate = 0
    async with nodes[0].client() as client, await create(client, "big") as sandbox:
        assert await sh(sandbox, "md5sum </big") == f"{md5(BIG)}  -"
    assert [node.stop() for node in nodes] == [0, 0]
    node_on(bucket.url).start().cli("image", "gc")
    left = [key.split("/")[0] for key in server.keys(bucket.prefix) if "profiles/" not in key]
    left = [folder for folder in left if folder != "used"]
    assert left == ["images"] * 3 + ["layers"] * 3 + ["store.json"]


async def test_a_start_fetches_little_and_a_burst_shares_its_lookups(
    server, proxy, own_store, node_on
):
    own_store.add("big", {"big": BIG})
    bucket = copy_to_a_bucket(server, own_store.path)
    # Each shard asks once.
    async with node_on(bucket.url, shards=2).start().client() as client:
        async with await create(client, "big") as sandbox:
            await sh(sandbox, "true")
        assert proxy.fetched_bytes < len(BIG) / 2

        proxy.is_open.clear()
        proxy.requests.clear()
        burst = asyncio.gather(*(create(client, "debian") for _ in range(20)))
        await eventually(lambda: proxy.requests, "the record is asked for")
        await asyncio.sleep(0.5)
        assert proxy.requests["GET", f"/dsec/{bucket.prefix}/images/default/debian.json"] <= 2
        proxy.is_open.set()
        await burst


async def test_sandboxes_work_and_outlive_their_engine_while_the_bucket_hangs(
    proxy, bucket, node_on
):
    node = node_on(bucket.url).start()
    async with node.client() as client:
        waiting, other = await create(client, "unread"), await create(client, "debian")
        await sh(other, "md5sum /bin/sh")
        await sh(waiting, "md5sum /bin/sh")
        proxy.is_open.clear()
        read = asyncio.create_task(
            waiting.run_shell("md5sum </unread", timeout=PATIENCE_S, key="read")
        )
        await sh(other, "md5sum /bin/sh")
        node.kill_engine()
        await sh(other, "md5sum /bin/sh")
        await other.stop()
        assert not read.done()
        proxy.is_open.set()
        assert (await read).text == f"{md5(UNREAD)}  -\n"


async def test_a_build_cache_and_a_checkpoint_serve_another_node(
    server, own_store, node_on, context
):
    url = copy_to_a_bucket(server, own_store.path).url
    first, second = node_on(url).start(), node_on(url).start()
    (context / "Dockerfile").write_text(
        "FROM debian\nRUN cat /proc/sys/kernel/random/uuid >/made\n"
    )
    async with first.client() as client, second.client() as other:
        await client.build_image(context, "here")
        await other.build_image(context, "there")
        sandbox = await create(client, "here")
        made = await sh(sandbox, "cat /made | tee /kept")
        assert await sh(await create(other, "there"), "cat /made") == made
        point = await sandbox.checkpoint(durable=True)
        assert first.stop() == 0
        assert await sh(await other.restore(point.id), "cat /kept") == made


@pytest.mark.fullvm
async def test_a_disk_loads_lazily(server, node_on, tmp_path):
    disks.import_disk(tmp_path / "store", disks.counter(tmp_path), "counter")
    async with node_on(copy_to_a_bucket(server, tmp_path / "store").url).start().client() as client:
        args = DSecFullVMRunArgs("counter", **disks.COUNTER)
        async with await client.run_fullvm(args, disks.BOOT_PATIENCE_S) as vm:
            assert await disks.boots(vm) == 1


async def test_only_the_supervisor_and_the_engine_have_the_credentials(bucket, node_on):
    node = node_on(bucket.url).start()
    async with node.client() as client, await create(client, "debian"):
        holders = {pid for pid in node.enclosure.pids() if "AWS_" in processes.read(pid, "environ")}
        assert holders == {node.supervisor, node.engine}


async def test_a_server_with_tls_is_used_if_its_authority_is_known(
    server, bucket, node_on, tmp_path
):
    authority, certificate, key = make_certificates(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with s3.proxy_to(server.url, tls) as proxy:
        node = node_on(bucket.url, AWS_ENDPOINT_URL=proxy.url, SSL_CERT_FILE=authority).start()
        async with node.client() as client, await create(client, "debian") as sandbox:
            assert await sh(sandbox, "echo works") == "works"
        assert node.stop() == 0


def test_what_is_wrong_with_a_bucket_is_named_at_start(server, proxy, node_on):
    assert (
        "AWS_SECRET_ACCESS_KEY are wrong"
        in node_on("s3://dsec/p", AWS_SECRET_ACCESS_KEY="no").refusal()
    )
    assert (
        "AWS_SECRET_ACCESS_KEY are wrong"
        in node_on("s3://dsec/p", AWS_ACCESS_KEY_ID="no").refusal()
    )
    assert 'the bucket "absent" does not exist' in node_on("s3://absent/p").refusal()
    assert (
        "must start with https://"
        in node_on("s3://dsec/p", AWS_ENDPOINT_URL="127.0.0.1:1").refusal()
    )
    assert "use a folder, or s3://BUCKET/PREFIX" in node_on("s3:/dsec/p").refusal()
    for header in "If-None-Match", "If-Match":
        proxy.overlooked = [header]
        assert "lacks conditional writes" in node_on("s3://dsec/p").refusal()
    assert server.keys("p") == []


@pytest.mark.slow
def test_a_server_that_is_not_there_is_named_at_start(node_on):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        said = node_on("s3://dsec/p", AWS_ENDPOINT_URL=url).refusal()
    assert "Connection refused" in said and "Check AWS_ENDPOINT_URL" in said


@pytest.mark.slow
async def test_a_pack_expires_but_not_while_another_node_uses_it(server, own_store, node_on):
    def keys():
        folders = "images/", "layers/", "expiring/", "unnamed/", "removals/"
        return [key for key in server.keys(bucket.prefix) if key.startswith(folders)]

    async def only_the_busy_one_is_left():
        return [image.name for image in await client.list_images()] == ["busy", "debian"]

    bucket = copy_to_a_bucket(server, own_store.path)
    before, (here, there) = keys(), (node_on(bucket.url).start() for _ in range(2))
    async with here.client() as client, there.client() as other:
        async with await create(client, "debian") as episode:
            await sh(episode, "echo work >/work")
            user = await create(other, await episode.pack_diff("busy", ttl=scaled(2)))
            await episode.pack_diff("idle", ttl=scaled(2))
        await eventually(only_the_busy_one_is_left, "the idle image has expired")
        assert await sh(user, "cat /work") == "work"
        await user.stop()
    await eventually(lambda: keys() == before, "the bucket is as it was")
