"""What a client does for `fork`: limits carry over, and a failure leaves nothing."""

import json

import pytest

from libdsec import DSecContainerRunArgs, InvalidArgument, Overloaded, sync


def temporary_names(node):
    listed = json.loads(node.cli("image", "ls", "--all", "--json").stdout)
    return {image["name"] for image in listed if image["name"].startswith("_tmp/")}


def test_copies_have_the_originals_settings(node):
    limits = {"memory_limit_mb": 100, "cpu_cores_limit": 0.5, "pids_limit": 50, "disk_limit_mb": 70}
    settings = limits | {"ttl_running_stop": 99, "labels": {"forked": "yes"}}
    args = DSecContainerRunArgs("debian", env={"A": "b"}, workdir="/w", init_user="7", **settings)
    before = temporary_names(node)
    with sync.DSecClient(node.endpoint) as client:
        with client.run_container(args) as original:
            copies = original.fork(3)
        for copy in copies:
            assert {name: getattr(copy.info(), name) for name in settings} == settings
            assert copy.run_shell("echo $A $PWD $(id -u)").text == "b /w 7\n"
        assert client.stop(labels={"forked": "yes"}) == 3
    assert temporary_names(node) == before


async def test_a_fork_with_too_little_room_leaves_nothing(new_node, launch):
    node = new_node(max_sandboxes=3).start()
    before = temporary_names(node)
    async with node.client() as client:
        original = await launch(client)
        with pytest.raises(Overloaded):
            await original.fork(3, timeout=2)
        assert [sandbox.id for sandbox in await client.list()] == [original.id]
        assert temporary_names(node) == before
        assert len(await original.fork(2)) == 2


@pytest.mark.parametrize("count", [0, -1, 257, 1.5, "2"])
async def test_the_count_has_limits(sandbox, count):
    with pytest.raises(InvalidArgument, match="1 to 256"):
        await sandbox.fork(count)
