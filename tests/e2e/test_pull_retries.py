"""Pulls from registries that limit their rate, cut connections or stall."""

import asyncio
import json
import time
from contextlib import ExitStack

import pytest
from harness import oci
from harness.registry import TOKEN, Relay, free_host, mock_registry, node_environment, serving
from harness.timing import PATIENCE_S, eventually, scaled
from test_pull import layers_of, mock, name, name_in, public, sending, serve

from libdsec import DSecContainerRunArgs, ImageNotFound, Unavailable

__all__ = ["mock", "name", "public"]


@pytest.fixture
def node(new_node, tmp_path):
    return new_node(env=node_environment(free_host(), tmp_path)).start()


@pytest.fixture
def relay(public, name, tmp_path):
    public.push(oci.layout(layers_of(name)).write(tmp_path / "layout"), name)
    with serving(Relay(public)) as relay:
        yield relay


async def names_in(client, image, count):
    async def one():
        args = DSecContainerRunArgs(image)
        async with await client.run_container(args, scaled(600)) as sandbox:
            return await name_in(sandbox)

    return await asyncio.gather(*(one() for _ in range(count)))


@pytest.mark.parametrize("count", [20, pytest.param(500, marks=pytest.mark.slow)])
async def test_a_burst_of_creates_makes_one_pull(node, client, relay, public, name, count):
    relay.is_quick = count < 500
    assert await names_in(client, f"{relay.host}/{name}", count) == [name] * count
    assert node.log().count('"pulled"') == 1
    assert relay.too_soon == []
    assert relay.passed[f"/v2/{name}/manifests/latest"] == 1
    # Each byte came once, though the largest blob took several connections.
    blobs = {
        path.rpartition(":")[2]: sent for path, sent in relay.sent.items() if "/blobs/" in path
    }
    stored = {data.parent.name: data.stat().st_size for data in public.folder.rglob("data/**/data")}
    assert len(blobs) == 3
    assert blobs.items() <= stored.items()
    assert max(relay.passed.values()) > 5


@pytest.mark.slow
async def test_nodes_that_share_a_store_pull_at_most_once_each(
    site, new_node, relay, name, tmp_path
):
    nodes = [new_node(env=node_environment(relay.host, tmp_path)).start() for _ in range(3)]
    before = set(site.store.glob("layers/*"))
    async with nodes[0].client() as first, nodes[1].client() as second:
        found = await asyncio.gather(
            *(names_in(it, f"{relay.host}/{name}", 20) for it in (first, second))
        )
    assert found == [[name] * 20] * 2
    assert relay.passed[f"/v2/{name}/manifests/latest"] <= 2
    assert len(set(site.store.glob("layers/*")) - before) == 2

    requests = relay.passed.total()
    async with nodes[2].client() as late:
        assert await names_in(late, f"{relay.host}/{name}", 1) == [name]
    assert relay.passed.total() == requests


async def test_each_kind_of_request_is_tried_again(create, mock, name):
    reference, layer = serve(mock, name)
    mock.token, mock.is_public = TOKEN, True
    tar = mock.layout.blobs[layer]
    mock.once["token"] = sending(b"", 429)
    mock.once["latest"] = sending(b"", 503)
    # The mock ignores `Range`, and so starts again.
    mock.once[layer] = sending(tar[:100_000], **{"Content-Length": len(tar)})
    assert await name_in(await create(reference)) == name
    assert mock.once == {}
    assert mock.count(layer) == 2


async def test_a_long_wait_holds_for_all_images_of_the_registry(node, create, mock, name):
    reference, _ = serve(mock, name)
    mock.once["latest"] = sending(b"", 429, **{"Retry-After": 600})
    for image in reference, f"{reference}-other":
        with pytest.raises(Unavailable, match=r"limits the rate.* \d\d\d s") as raised:
            await create(image)
        assert raised.value.retryable
    assert "limits the rate" in node.cli("image", "pull", reference, expect=1).stderr
    assert len(mock.requests) == 1


async def test_a_failure_is_remembered_until_a_pull_is_asked_for(node, create, mock, name):
    for _ in range(3):
        with pytest.raises(ImageNotFound, match="does not have"):
            await create(f"{mock.host}/{name}")
    assert len(mock.requests) == 1
    reference, _ = serve(mock, name)
    node.cli("image", "pull", reference)
    node.cli("image", "rm", reference)
    assert await name_in(await create(reference)) == name


@pytest.mark.slow
async def test_a_registry_that_is_down_is_asked_again_later(create, mock, name):
    with pytest.raises(Unavailable, match="unreachable") as raised:
        await create(f"{free_host()}/{name}")
    assert raised.value.retryable

    reference, _ = serve(mock, name)
    mock.always("latest", sending(b"", 503))
    with pytest.raises(Unavailable, match="503"):
        await create(reference)
    assert mock.count("/latest") == 5
    mock.once.clear()

    async def creates():
        try:
            return await create(reference)
        except Unavailable as error:
            assert "remembers" in str(error)

    assert await name_in(await eventually(creates, "the failure is forgotten")) == name


@pytest.mark.slow
async def test_answers_that_trickle_or_stall_end(create, name):
    def trickle(start):
        def answer(handler):
            handler.wfile.write(start)
            while not handler.server.released.is_set():
                handler.wfile.write(b" ")
                time.sleep(1)

        return answer

    body = trickle(b"HTTP/1.0 200 OK\r\n\r\n")
    cases = [("latest", body), ("token", body), ("config", body)]
    cases += [("latest", trickle(b"HTTP/1.0 200 OK\r\nSlow:"))]
    cases += [("latest", lambda handler: handler.server.released.wait())]

    async def refused(mock, part, answer):
        reference, _ = serve(mock, name)
        manifest = json.loads(mock.layout.blobs[mock.layout.tags["latest"]["digest"]])
        mock.token, mock.is_public = TOKEN, True
        mock.always(manifest["config"]["digest"] if part == "config" else part, answer)
        with pytest.raises(Unavailable, match="too slow"):
            await create(reference, timeout=60 + PATIENCE_S)

    with ExitStack() as mocks:
        await asyncio.gather(*(refused(mocks.enter_context(mock_registry()), *it) for it in cases))
