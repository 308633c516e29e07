"""What builds leave in a node, its store and its metrics, and what a failed one blames."""

import subprocess

import pytest
from harness.node import binary, environment
from harness.stores import noise
from harness.timing import FOREVER, wait_until
from test_metrics import Target

from libdsec import BuildFailed, ImageNotFound, sync


def test_a_killed_client_s_sandbox_is_removed(node, context, name):
    (context / "Dockerfile").write_text(f"FROM debian\nRUN echo up; sleep {FOREVER}")
    argv = [binary(), "image", "build", context, name]
    env = environment(DSEC_ENDPOINT=node.endpoint)
    with sync.DSecClient(node.endpoint) as client:
        with subprocess.Popen(argv, env=env, stderr=subprocess.PIPE) as building:
            try:
                assert b"up\n" in iter(building.stderr.readline, b"")
                [sandbox] = client.list(labels={"dsec.build": name})
            finally:
                building.kill()
        wait_until(lambda: not client.list(labels={"dsec.build": name}), "the sandbox has gone")
        assert "stopped" in str(sandbox.summary().end_reason)


def test_dropping_the_build_cache_says_what_it_freed(own_store, new_own_node, context):
    def sizes():
        return {blob.name: blob.stat().st_size for blob in (own_store.path / "layers").iterdir()}

    node, before = new_own_node().start(), sizes()
    (context / "data").write_bytes(noise(1, 3 << 20))
    (context / "Dockerfile").write_text("FROM debian\nCOPY data /\nRUN tac /data >/copy")
    node.cli("image", "build", context, "built")
    node.cli("image", "rm", "built")
    cached = sum(sizes().values()) - sum(before.values())

    said = node.cli("image", "gc", "--build-cache").stdout
    assert cached > 6 << 20 and said == f"removed 2 layers ({cached / (1 << 20):.2f} MiB)\n"
    assert sizes() == before


async def test_a_build_s_misses_are_no_faults(new_node, context, name):
    def faults():
        calls = [it for it in target.scrape().samples if it.name == "dsec_calls_total"]
        return {(it.labels["call"], it.labels["code"]) for it in calls if it.labels["code"] != "OK"}

    target = Target(new_node)
    (context / "Dockerfile").write_text(
        f"FROM debian\nRUN --mount=type=cache,id={name},target=/cache touch /{name}\nCOPY . /app"
    )
    async with target.node.client() as client:
        for _ in "misses", "hits":
            await client.build_image(context, name)
        assert faults() == set()
        with pytest.raises(ImageNotFound):
            await client.tag_image("absent", "new")
    assert faults() == {("TagImage", "ImageNotFound")}


@pytest.mark.parametrize("rules", [None, {"*": False}])
@pytest.mark.parametrize(
    ("script", "is_blamed"),
    [
        ("ehco typo", False),
        ("bash -c 'echo >/dev/tcp/127.0.0.1/1'", False),
        ("getent hosts mirror.test", True),
        ("bash -c 'echo >/dev/tcp/192.0.2.1/80'", True),
    ],
)
async def test_a_failed_run_blames_the_network_only_if_it_tried_it(build, rules, script, is_blamed):
    with pytest.raises(BuildFailed, match="RUN exited with") as caught:
        await build(f"FROM debian\nRUN {script}", network_rules=rules)
    assert ("no network" in str(caught.value)) == is_blamed
