"""What workers and projects' tokens can make a node pull. All registries are on loopback."""

import asyncio
from contextlib import asynccontextmanager

import docker
import pytest
from harness import docker_front, fncalls, oci
from harness.e2b_front import Server, key_for
from harness.registry import TOKEN, free_host, log_in, mock_registry, node_environment
from harness.timing import eventually
from test_pull import layers_of, mock, name, name_in, serve
from test_worker import endpoint_of

from libdsec import (
    BadImage,
    DSecClient,
    DSecContainerRunArgs,
    DSecFullVMRunArgs,
    Forbidden,
    ImageNotFound,
)

__all__ = ["mock", "name"]

ALLOWED, WITH_CREDENTIALS = "registries.allowed", "registries.allowed_with_credentials"


@pytest.fixture
def other():
    with mock_registry() as other:
        yield other


@pytest.fixture
def both_sides(new_node, mock, tmp_path):
    """Starts a node whose default registry is `mock`. Gives it, its operator and a worker."""

    @asynccontextmanager
    async def start(**config):
        node = new_node(env=node_environment(mock.host, tmp_path), **config).start()
        async with node.client() as operator:
            worker = await run(operator, "debian", worker=True)
            async with DSecClient(endpoint_of(node, worker, node.folder)) as inside:
                yield node, operator, inside

    return start


def run(client, image, **keywords):
    return client.run_container(DSecContainerRunArgs(image, **keywords))


def make_private(registry, folder):
    registry.token = TOKEN
    log_in(folder, registry.host)


def secrets_sent(registry):
    return [header for _, header in registry.requests if header]


async def test_a_worker_pulls_only_from_the_default_registry(both_sides, mock, other, name):
    serve(mock, name)
    elsewhere, _ = serve(other, f"{name}-other")
    async with both_sides() as (_, operator, worker):
        assert await name_in(await run(worker, name)) == name
        for call in (
            run(worker, elsewhere),
            run(worker, "debian", workspace=elsewhere),
            run(worker, "debian", toolkits=[elsewhere]),
            fncalls.call(worker, "pass", image=elsewhere),
        ):
            with pytest.raises(Forbidden, match=f"`{ALLOWED}`.* does not list {elsewhere}"):
                await call

        mock.storage = other.url
        with pytest.raises(Forbidden, match=f"sends the node to {other.host}"):
            await run(worker, f"{name}-redirected")
        mock.token, mock.realm = TOKEN, f"{other.url}/token"
        with pytest.raises(Forbidden, match=f"sends the node to {other.host}"):
            await run(worker, f"{name}-with-token")
        assert other.requests == []

        await run(operator, elsewhere)
        assert await name_in(await run(worker, elsewhere)) == f"{name}-other"


async def test_a_worker_gets_nothing_by_the_nodes_credentials(both_sides, mock, name, tmp_path):
    _, layer = serve(mock, name)
    make_private(mock, tmp_path)
    async with both_sides() as (node, operator, worker):
        with pytest.raises(ImageNotFound, match=WITH_CREDENTIALS):
            await run(worker, f"{name}:1")
        assert secrets_sent(mock) == []
        assert mock.count(f"library/{name}/manifests/1") == 0

        mock.hold(layer)
        creating = asyncio.create_task(run(operator, name))
        await eventually(mock.holding.is_set, "the operator's pull is under way")
        with pytest.raises(ImageNotFound, match=WITH_CREDENTIALS):
            await run(worker, name)
        mock.released.set()
        await (await creating).pack_diff(f"{name}-packed")
        await (await run(operator, "debian", toolkits=[name])).pack_diff(f"{name}-composed")
        for image in name, f"{name}-packed", f"{name}-composed":
            with pytest.raises(Forbidden, match=f"is private.*{WITH_CREDENTIALS}"):
                await run(worker, image)

        point = await (await run(operator, name)).checkpoint(durable=True)
        with pytest.raises(Forbidden):
            await worker.restore(point.id)

        # Credentials that a public image did not need hide nothing.
        mock.is_public = True
        node.cli("image", "pull", name)
        assert await name_in(await run(worker, name)) == name


async def test_knowing_a_private_layers_digest_does_not_get_it(both_sides, mock, name, tmp_path):
    _, layer = serve(mock, name)
    make_private(mock, tmp_path)
    async with both_sides() as (_, operator, worker):
        await run(operator, name)
        # A public image that names the layer, in a repository that lacks it.
        mock.is_public = True
        del mock.layout.blobs[layer]
        with pytest.raises(BadImage, match="lacks its blob"):
            await run(worker, f"{name}-public")


async def test_a_rate_limit_does_not_make_a_public_image_private(both_sides, mock, name, tmp_path):
    serve(mock, name)
    make_private(mock, tmp_path)
    mock.is_public, [tag] = True, mock.layout.tags

    def answer(handler):
        if handler.command == "HEAD":
            return handler.answer(429, b"", {"Retry-After": "3600"})
        handler.answer(200, mock.layout.blobs[mock.layout.tags[tag]["digest"]])

    mock.always(tag, answer)
    async with both_sides() as (node, _, _):
        node.cli("image", "pull", name, expect=1)
        assert name not in node.cli("image", "ls").stdout


async def test_the_operator_allows_registries_and_prefixes(both_sides, mock, other, name, tmp_path):
    serve(mock, name), serve(other, name)
    make_private(mock, tmp_path)
    config = {ALLOWED: [other.host], WITH_CREDENTIALS: [f"{mock.host}/team"]}
    async with both_sides(**config) as (_, _, worker):
        for image in name, f"team-b/{name}":
            with pytest.raises(Forbidden, match=ALLOWED):
                await run(worker, image)
        assert mock.requests == []
        mock.storage = other.url
        for image in f"{other.host}/{name}", f"team/{name}", f"team/{name}":
            assert await name_in(await run(worker, image)) == name
        assert secrets_sent(other) == []


def test_a_bad_entry_is_named(new_node):
    refusal = new_node(**{ALLOWED: ["registry.example/team/*"]}).refusal()
    assert "'registry.example/team/*' is not host[:port][/prefix]" in refusal


@pytest.fixture
def gateway(new_cluster, tmp_path):
    cluster = new_cluster(etcd=True)
    cluster.add_node(env=node_environment(free_host(), tmp_path))
    return cluster.add_gateway()


@pytest.mark.cluster
async def test_no_way_in_lets_a_token_choose_the_host(site, gateway, mock, name, tmp_path):
    image, _ = serve(mock, name)
    (tmp_path / "compose.yaml").write_text(f"services: {{app: {{image: '{image}'}}}}")
    (tmp_path / "Dockerfile").write_text(f"FROM {image}")
    (tmp_path / "copy").write_text(f"FROM debian\nCOPY --from={image} /name /")
    for token in gateway.project(name), gateway.cli("iam", "token", "create", "default").stdout:
        token = token.strip()
        async with gateway.client(token) as client:
            for call in (
                run(client, image),
                fncalls.call(client, "pass", image=image),
                client.run_compose(tmp_path / "compose.yaml"),
                client.build_image(tmp_path, name),
                client.build_image(tmp_path, name, dockerfile=tmp_path / "copy"),
            ):
                with pytest.raises(Forbidden, match=ALLOWED):
                    await call
            # A disk is never pulled.
            with pytest.raises(ImageNotFound):
                await client.run_fullvm(DSecFullVMRunArgs(image))
        assert ALLOWED in gateway.cli("image", "pull", image, token=token, expect=1).stderr

    with (
        docker_front.daemon(site, gateway.endpoint, token=token) as daemon,
        pytest.raises(docker.errors.APIError, match=f"403.*{ALLOWED}"),
    ):
        daemon.api.pull(image)
    http = Server(gateway.url, key_for(token))
    assert ALLOWED in http.api("POST", "/sandboxes", json={"templateID": image}).text
    program, bearer = {"code": "pass", "language": "python"}, {"Authorization": f"Bearer {token}"}
    assert ALLOWED in http.send("POST", f"/run_code?image={image}", bearer, json=program).text
    assert mock.requests == []
    gateway.cli("image", "pull", image)


@pytest.mark.cluster
async def test_no_project_sees_what_took_the_nodes_credentials(gateway, mock, name, tmp_path):
    image, _ = serve(mock, name)
    mock.layout = oci.layout(layers_of(name), Labels={"dsec.private-sources": ""})
    make_private(mock, tmp_path)
    (tmp_path / "Dockerfile").write_text(f"FROM {image}\nCOPY Dockerfile /")
    token = gateway.project(name)
    before = gateway.json("image", "ls", "--all", token=token)
    gateway.cli("image", "build", tmp_path, f"{name}-built")
    assert len(gateway.json("image", "ls", "--all")) > len(before) + 2
    assert gateway.json("image", "ls", "--all", token=token) == before

    requests = len(mock.requests)
    async with gateway.client(token) as client:
        with pytest.raises(Forbidden, match=ALLOWED):
            await run(client, image)
    assert len(mock.requests) == requests
