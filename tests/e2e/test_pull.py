"""Pulling, from registries on loopback."""

import asyncio
import json
import os
import random
import signal
import uuid

import pytest
from harness import oci, tars
from harness.node import run
from harness.registry import (
    BASIC,
    IDENTITY_TOKEN,
    PASSWORD,
    TOKEN,
    USER,
    docker_registry,
    log_in,
    mock_registry,
    node_environment,
)
from harness.tars import file
from harness.timing import eventually

from libdsec import BadImage, DSecClient, DSecError, ImageNotFound, Overloaded, Unavailable


@pytest.fixture(scope="module")
def public(tmp_path_factory):
    with docker_registry(tmp_path_factory.mktemp("public")) as registry:
        yield registry


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    with docker_registry(tmp_path_factory.mktemp("private"), private=True) as registry:
        yield registry


@pytest.fixture
def mock():
    with mock_registry() as mock:
        yield mock


@pytest.fixture
def docker_config(tmp_path):
    return tmp_path / "config.json"


@pytest.fixture
def node(new_node, public, tmp_path):
    path = f"{tmp_path}:{os.environ['PATH']}"
    env = node_environment(public.host, tmp_path) | {"PATH": path}
    return new_node(env=env).start()


@pytest.fixture
def name():
    return f"image-{uuid.uuid4().hex[:8]}"


def layers_of(name):
    """No other test has them, so none is in the store."""
    return [[file("noise", random.Random(name).randbytes(1 << 19))], [file("name", name.encode())]]


def serve(mock, name):
    """Returns the image's reference, and the digest of its larger layer."""
    mock.layout = oci.layout(layers_of(name), compress=False)
    return f"{mock.host}/{name}", oci.digest(tars.content(layers_of(name)[0]))


def sending(data, status=200, **headers):
    return lambda handler: handler.answer(status, data, headers)


async def name_in(sandbox):
    return (await sandbox.read_file("/name")).decode()


@pytest.mark.parametrize("option", ["--format=oci", "--format=v2s2", "--dest-compress-format=zstd"])
async def test_a_missing_image_is_pulled_once(public, create, name, tmp_path, option):
    public.push(oci.layout(layers_of(name)).write(tmp_path / "layout"), name, option)
    sandboxes = await asyncio.gather(*(create(name + tag) for tag in ["", ":latest"] * 12))
    assert {await name_in(sandbox) for sandbox in sandboxes} == {name}
    downloads = public.downloads(name)
    assert len(downloads) == len(set(downloads)) == 3


async def test_only_new_layers_are_downloaded(public, node, create, name, tmp_path):
    public.push(oci.layout(layers_of(name)).write(tmp_path / "old"), name)
    await create(name)
    newer = oci.layout([*layers_of(name), [file("name", f"new {name}".encode())]])
    public.push(newer.write(tmp_path / "new"), name)
    assert await name_in(await create(name)) == name

    node.cli("image", "pull", name)
    assert await name_in(await create(name)) == f"new {name}"
    assert len(public.downloads(name)) == 3 + 2


async def test_an_index_by_tag_and_by_digest(public, create, name, tmp_path):
    layout = oci.Layout()
    other = layout.image([[file("name", b"other")]], architecture="s390x")
    index = layout.tags["latest"] = layout.index(other, layout.image(layers_of(name)))
    public.push(layout.write(tmp_path / "layout"), f"team/{name}:1", "--preserve-digests")
    for reference in f"team/{name}:1", f"{public.host}/team/{name}@{index['digest']}":
        assert await name_in(await create(reference)) == name
    with pytest.raises(BadImage, match="s390x"):
        await create(f"team/{name}@{other['digest']}")


async def test_what_the_registry_lacks_is_not_found(public, create):
    for absent in "absent", "Capital", f"absent@{oci.digest(b'')}":
        with pytest.raises(ImageNotFound, match=absent):
            await create(absent)


async def test_with_no_default_registry_only_a_request_pulls(session_node, launch, mock, name):
    reference, _ = serve(mock, name)
    async with session_node.client() as client:
        with pytest.raises(ImageNotFound):
            await launch(client, reference)
    assert "DSEC_REGISTRY" in session_node.cli("image", "pull", name, expect=1).stderr
    assert mock.requests == []
    session_node.cli("image", "pull", reference)
    assert reference in session_node.cli("image", "ls").stdout


@pytest.mark.slow
async def test_a_mirror_serves_docker_hubs_names(public, create, name, tmp_path):
    public.push(oci.layout(layers_of(name)).write(tmp_path / "official"), f"library/{name}:1")
    for start in "", "library/", "docker.io/", "docker.io/library/", "index.docker.io/library/":
        assert await name_in(await create(f"{start}{name}:1")) == name

    own = oci.layout([*layers_of(name), [file("name", b"own")]])
    public.push(own.write(tmp_path / "own"), f"{name}:2")
    public.push(tmp_path / "official", f"library/{name}:2")
    assert await name_in(await create(f"{name}:2")) == "own"


@pytest.mark.parametrize("source", ["auths", "credHelpers"])
async def test_a_password(private, node, create, docker_config, name, tmp_path, source):
    private.push(oci.layout(layers_of(name)).write(tmp_path / "layout"), name)
    reference = f"{private.host}/{name}"
    docker_config.write_text(json.dumps({"auths": {"other.example": {"auth": BASIC}}}))
    with pytest.raises(ImageNotFound, match="needs credentials"):
        await create(f"{reference}:anonymous")
    wrong = {"username": USER, "password": "wrong"}
    docker_config.write_text(json.dumps({"auths": {private.host: wrong}}))
    with pytest.raises(ImageNotFound, match="refused"):
        await create(f"{reference}:wrong")

    helper = tmp_path / "docker-credential-tests"
    answer = json.dumps({"Username": USER, "Secret": PASSWORD})
    helper.write_text(f"#!/bin/sh\ntest \"$(cat)\" = {private.host} && echo '{answer}'\n")
    helper.chmod(0o755)
    entry = {"auth": BASIC} if source == "auths" else "tests"
    docker_config.write_text(json.dumps({source: {private.host: entry}}))
    assert await name_in(await create(reference)) == name
    assert PASSWORD not in node.log()
    assert BASIC not in node.log()


async def test_a_token_does_not_follow_a_redirect(node, create, mock, docker_config, name):
    reference, layer = serve(mock, name)
    mock.token = TOKEN
    with pytest.raises(ImageNotFound, match="needs credentials"):
        await create(f"{reference}:anonymous")

    docker_config.write_text(json.dumps({"auths": {mock.host: {"auth": BASIC}}}))
    with mock_registry() as storage:
        storage.layout, mock.storage = mock.layout, storage.url
        assert await name_in(await create(reference)) == name
    assert storage.count(layer) == 1
    assert {authorization for _, authorization in storage.requests} == {None}
    assert TOKEN not in node.log()

    mock.token = "two\nlines"
    with pytest.raises(Unavailable, match="malformed token"):
        await create(f"{reference}:other")


def test_an_identity_token(node, mock, name, tmp_path):
    reference, layer = serve(mock, name)
    mock.token = TOKEN
    log_in(tmp_path, mock.host, identitytoken="expired")
    assert "refused the node's" in node.cli("image", "pull", reference, expect=1).stderr

    def expire(handler):
        mock.token += "-new"
        handler.challenge(mock.realm)

    log_in(tmp_path, mock.host, identitytoken=IDENTITY_TOKEN)
    mock.once[layer] = expire
    node.cli("image", "pull", reference)
    grant = {"grant_type": "refresh_token", "refresh_token": IDENTITY_TOKEN, "client_id": "dsec"}
    assert mock.forms[-1] == grant | {"service": "mock", "scope": f"repository:{name}:pull"}
    assert IDENTITY_TOKEN not in node.log()


def test_only_the_registry_says_where_credentials_go(node, mock, name, tmp_path):
    reference, _ = serve(mock, name)
    mock.token = TOKEN
    with mock_registry() as other:
        other.token = "its own"
        moved = lambda handler: handler.answer(307, b"", {"Location": other.url + handler.path})  # noqa: E731
        for entry in {"auth": BASIC}, {"identitytoken": IDENTITY_TOKEN}:
            log_in(tmp_path, mock.host, **entry)
            for part in "latest", "token":
                mock.once[part] = moved
                node.cli("image", "pull", reference, expect=1)
    assert [authorization for _, authorization in other.requests] == [None] * 4
    assert other.forms == []


def test_no_error_quotes_another_host(node, mock, name):
    reference, _ = serve(mock, name)
    with mock_registry() as inner:
        for status in 200, 400, 418:
            inner.once["page"] = sending(b'{"manifests": "for the node alone"}', status)
            mock.once["latest"] = sending(b"", 302, Location=f"{inner.url}/page")
            assert "alone" not in node.cli("image", "pull", reference, expect=1).stderr
        assert inner.count("/page") == 3


def test_a_layer_is_never_fetched_from_its_own_urls(node, mock, name):
    reference, layer = serve(mock, name)
    manifest = json.loads(mock.layout.blobs[mock.layout.tags["latest"]["digest"]])
    with mock_registry() as other:
        other.layout.blobs[layer] = mock.layout.blobs.pop(layer)
        manifest["layers"][0]["urls"] = [f"{other.url}/{layer}"]
        mock.layout.tags["latest"] = mock.layout.document("manifest", **manifest)
        assert "lacks its blob" in node.cli("image", "pull", reference, expect=1).stderr
    assert other.requests == []


def test_https_needs_a_trusted_certificate(session_node, new_node, mock, name, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=tests"
    request += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    run([*request.split(), "-keyout", key, "-out", certificate])
    key.write_text(key.read_text() + certificate.read_text())
    reference, layer = serve(mock, name)
    with mock_registry(key) as storage:
        storage.layout, mock.storage = mock.layout, storage.url
        assert "certificate" in session_node.cli("image", "pull", reference, expect=1).stderr
        assert storage.requests == []
        new_node(env={"SSL_CERT_FILE": certificate}).start().cli("image", "pull", reference)
    assert storage.count(layer) == 1


def test_loopback_is_not_reached_through_a_proxy(new_node, mock, name):
    with mock_registry() as proxy:
        env = {"http_proxy": proxy.url, "no_proxy": "", "NO_PROXY": ""}
        new_node(env=env).start().cli("image", "pull", serve(mock, name)[0])
    assert proxy.requests == []


async def test_a_pull_outlives_the_creates_that_gave_up(client, launch, create, mock, name):
    reference, layer = serve(mock, name)
    mock.hold(layer)
    cancelled = asyncio.create_task(launch(client, reference))
    await eventually(mock.holding.is_set, "the layer is on its way")
    patient = asyncio.create_task(create(reference))
    cancelled.cancel()
    with pytest.raises(Overloaded, match="still being fetched"):
        await launch(client, reference, timeout=0.2)
    await create("debian")

    mock.released.set()
    assert await name_in(await patient) == name
    assert (mock.count("/latest"), mock.count(layer)) == (1, 1)


async def test_a_killed_pull_publishes_nothing(site, node, launch, mock, name):
    client = DSecClient(node.endpoint, retry_timeout=0)
    reference, layer = serve(mock, name)
    node.cli("image", "gc")
    before = set(site.store.glob("layers/*"))
    mock.hold(layer)
    creating = asyncio.create_task(launch(client, reference))
    await eventually(lambda: set(site.store.glob("layers/*")) - before, "one layer is stored")
    await eventually(mock.holding.is_set, "the other is on its way")
    os.kill(node.engine, signal.SIGKILL)
    with pytest.raises(DSecError):
        await creating
    await client.close()

    await eventually(node.answers, "the engine is back")
    assert name not in node.cli("image", "ls").stdout
    node.cli("image", "gc")
    assert set(site.store.glob("layers/*")) <= before
    # The node's own records are there for a moment each.
    await eventually(lambda: not any(site.store.glob("tmp/.*")), "nothing is left of the pull")
    node.cli("image", "pull", reference)


def endless(status=200):
    def answer(handler):
        handler.answer(status, b"{", {"Content-Length": 1 << 40})
        while True:
            handler.wfile.write(b" " * 65536)

    return answer


async def test_wrong_and_oversized_answers_are_refused(node, create, mock, name):
    reference, layer = serve(mock, name)
    nested = mock.layout.tags["latest"]
    manifest, tar = nested["digest"], mock.layout.blobs[layer]
    config = json.loads(mock.layout.blobs[manifest])["config"]["digest"]
    for _ in range(5):
        nested = mock.layout.tags["nested"] = mock.layout.index(nested)
    cases = [
        ("", "latest", endless(), "4 MiB"),
        ("", "latest", sending(b"<html>"), "malformed"),
        ("", "latest", sending(b'{"schemaVersion": 1}'), "schema 1"),
        (f"@{manifest}", manifest, sending(mock.layout.blobs[manifest] + b" "), "not match"),
        (":nested", "nested", None, "4 nested indexes"),
        ("", config, endless(), "larger than its manifest"),
        ("", layer, sending(tar[:1000] + b"other" + tar[1005:]), "not match"),
        ("", layer, sending(tar + bytes(1 << 20)), "larger than its manifest"),
    ]
    for number, (suffix, part, answer, cause) in enumerate(cases):
        mock.once[part] = answer
        with pytest.raises(BadImage, match=cause):
            await create(f"{reference}-{number}{suffix}")

    mock.token, mock.is_public = TOKEN, True
    cases = [
        ("token", endless(), "256 KiB"),
        ("token", endless(418), "status 418"),
        ("latest", endless(418), "status 418"),
        (config, endless(418), "status 418"),
        ("latest", sending(b"", 307, Location="latest"), "more than 10 times"),
    ]
    for number, (part, answer, cause) in enumerate(cases):
        mock.once.clear()
        mock.always(part, answer)
        with pytest.raises(Unavailable, match=cause):
            await create(f"{reference}-unavailable-{number}")
    assert name not in node.cli("image", "ls").stdout
