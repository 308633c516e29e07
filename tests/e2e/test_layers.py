"""A base, a workspace and toolkits, each an image of its own, merged at create."""

import asyncio
import json
import uuid

import pytest
from harness import oci, tars
from harness.inside import sh
from harness.tars import file, folder

from libdsec import BadImage, ImageNotFound, InvalidArgument

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@pytest.fixture
def image(node, tmp_path):
    def image(entries, *options, name=None):
        name = name or f"part-{uuid.uuid4().hex[:8]}"
        node.cli("image", "import", *options, tars.write(tmp_path / "part.tar", entries), name)
        return name

    return image


def program(path, output):
    return file(path, f"#!/bin/sh\necho {output}\n".encode(), 0o755)


async def test_later_parts_win_and_directories_merge(create, image):
    workspace, first, second = (
        image([file("opt/who", part.encode()), file(f"opt/{part}")]) for part in ("w", "t1", "t2")
    )
    sandbox = await create(workspace=workspace, toolkits=[first, second])
    assert (await sh(sandbox, "ls /opt; cat /opt/who")).split() == ["t1", "t2", "w", "who", "t2"]
    swapped = await create(workspace=workspace, toolkits=[second, first])
    assert await swapped.read_file("/opt/who") == b"t1"


async def test_a_toolkit_changes_without_the_rest(create, image):
    toolkit = image([program("usr/bin/tool", "old")])
    old = await create(toolkits=[toolkit])
    image([program("usr/bin/tool", "new")], name=toolkit)
    assert await sh(await create(toolkits=[toolkit]), "tool") == "new"
    assert await sh(old, "tool") == "old"


async def test_how_settings_merge(create, image):
    workspace = image([file("w/x")], "-w", "/w", "-u", "7", "-e", "A=w", "-e", "B=w")
    first = image([program("t1/tool", "one")], "-e", "PATH=/t1:/usr/bin", "-e", "B=t", "-w", "/t1")
    second = image([program("t2/tool", "two")], "-e", "PATH=/t2", "-u", "9")
    sandbox = await create(workspace=workspace, toolkits=[first, second])
    seen = await sh(sandbox, "tool; id -u; echo $PWD $A $B $PATH")
    assert seen.split() == ["two", "7", "/w", "w", "t", f"/t2:/t1:{DEFAULT_PATH}"]


async def test_an_implied_directory_keeps_what_is_below(create, image):
    workspace = image([folder("w", 0o750, uid=5, gid=6)])
    toolkit = image([file("tmp/x"), file("w/x"), program("bin/tool", "found"), file("lib/t/x")])
    creates = (create(workspace=workspace, toolkits=[toolkit]) for _ in range(12))
    script = "stat -c '%a %u:%g' /tmp /w; readlink /bin; /usr/bin/tool; ls /usr/lib/t /tmp/x"
    for sandbox in await asyncio.gather(*creates):
        expected = "1777 0:0 750 5:6 usr/bin found /tmp/x /usr/lib/t: x"
        assert (await sh(sandbox, script)).split() == expected.split()


async def test_a_part_may_have_layers_delete_and_repeat(node, create, tmp_path):
    layers = [[file("etc/.wh.debian_version"), file("tmp/a")], [tars.hard_link("b", "tmp/a")]]
    node.cli("image", "import", oci.layout(layers).write(tmp_path / "layout"), "layered")
    sandbox = await create(workspace="debian", toolkits=["layered", "scratch", "layered"])
    script = "test ! -e /etc/debian_version; test /b -ef /tmp/a; stat -c %a /tmp"
    assert await sh(sandbox, script) == "1777"


async def test_a_snapshot_with_renames_is_a_base_like_any_other(create, image):
    sandbox = await create()
    await sh(sandbox, "chmod 711 /var/lib/dpkg; mv /var/lib /moved; mv /var/log /var/kept")
    snapshot = await sandbox.pack_diff(f"snapshot-{uuid.uuid4().hex[:8]}")
    toolkit = image([file("moved/dpkg/x"), file("var/kept/x"), file("var/lib/x")])
    script = (
        "stat -c %a /moved/dpkg; test -s /moved/dpkg/status; test -d /var/kept/apt; ls /var/lib"
    )
    assert await sh(await create(snapshot, toolkits=[toolkit]), script) == "711\nx"


async def test_scratch_has_no_layers(node, create, image, tmp_path):
    sandbox = await create("scratch")
    await sandbox.write_file("/new", "text")
    assert await sandbox.read_file("/new") == b"text"
    assert await sh(await create("scratch", workspace="debian"), "echo up") == "up"
    tar = tars.write(tmp_path / "x.tar", [file("x")])
    assert "no layers" in node.cli("image", "import", tar, "scratch", expect=1).stderr


async def test_bad_parts(create, image):
    with pytest.raises(ImageNotFound, match="absent-workspace"):
        await create(workspace="absent-workspace")
    with pytest.raises(ImageNotFound, match="absent-toolkit"):
        await create(toolkits=["debian", "absent-toolkit"])
    with pytest.raises(InvalidArgument, match="toolkits"):
        await create(toolkits=["debian"] * 65)
    with pytest.raises(BadImage, match="leads to no directory"):
        await create(workspace=image([file("usr/bin/sh/x")]))


async def test_a_fix_up_goes_when_its_parts_do(site, node, image, new_node, launch):
    def fixups():
        records = (json.loads(path.read_text()) for path in site.store.glob("images/.composed/*"))
        return {layer["digest"] for record in records for layer in record["layers"]}

    before, toolkit = fixups(), image([program("bin/tool", uuid.uuid4())])
    other = new_node().start()
    async with other.client() as client:
        await (await launch(client, toolkits=[toolkit])).stop()
    assert other.stop() == 0
    [fixup] = fixups() - before
    node.cli("image", "gc")
    assert (site.store / "layers" / fixup).exists()

    node.cli("image", "rm", toolkit)
    node.cli("image", "gc")
    assert fixup not in fixups()
    assert not (site.store / "layers" / fixup).exists()
