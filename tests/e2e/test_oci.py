"""Images of several layers, from archives: a sandbox sees what umoci unpacks."""

import json
import random
import subprocess
import uuid
from pathlib import Path

import pytest
from harness import listing, oci, tars
from harness.inside import python, sh
from harness.node import binary, environment, run
from harness.tars import file, folder, hard_link, symlink
from harness.timing import wait_until

# Lowest layer first.
STACKS = {
    "whiteouts and an opaque marker that comes last": [
        [file("a"), file("d/old")],
        [file(".wh.a"), file("d/new"), file("d/.wh..wh..opq")],
    ],
    "an implied parent": [
        [folder("tmp", 0o1777), folder("u", 0o700, uid=7, gid=8, xattrs={"user.a": b"\0\xff"})],
        [file("tmp/x"), file("u/deep/y")],
    ],
    "an implied parent over a symlink": [
        [file("usr/bin/sh"), file("usr/bin/old"), symlink("bin", "usr/bin"), symlink("b", "/bin")],
        [file("bin/x", b"x" * 3_000_000), hard_link("bin/y", "bin/x"), file("bin/.wh.old")],
        [file("b/sub/z", b"z")],
    ],
    "a named directory over a symlink": [
        [file("usr/bin/sh"), symlink("bin", "usr/bin")],
        [folder("bin"), file("bin/x")],
    ],
    "a hard link to a lower file": [
        [file("d/a", b"shared", 0o4755, uid=3), hard_link("d/b", "d/a"), symlink("e", "d")],
        [hard_link("c", "d/a"), hard_link("f", "e/b")],
        [file("d/.wh.b")],
    ],
    "deleted and made anew": [
        [folder("d", 0o700), file("d/old"), file("f", b"old")],
        [file(".wh.d"), file("d/new"), file(".wh.f"), file("f", b"new")],
    ],
    "a whiteout of nothing": [[file("a")], [folder("d"), file("d/.wh.absent"), file("d/x")]],
    "kinds that change": [
        [file("a"), file("b/x"), file("c/x")],
        [folder("a"), file("b"), symlink("c", "a")],
        [folder("b")],
    ],
    "an opaque root": [[file("a"), file("d/old")], [file(".wh..wh..opq"), file("d/new")]],
    "the same layer twice": [
        [file("a", b"1"), file(".wh.b")],
        [file("a", b"2"), file("b"), file("c")],
        [file("a", b"1"), file(".wh.b")],
    ],
    "empty layers, and one with no end marker": [
        [file("a")],
        bytes(1024),
        tars.content([file("b", b"abc")])[: 512 + 3],
        bytes(1024),
    ],
    "120 layers": [
        [file(f"d/{n % 119}"), file("top", b"%d" % (n % 119)), file(f"d/.wh.{n % 119 - 50}")]
        for n in range(120)
    ],
}

AS_ROOT = {"user": "root", "env": {"PYTHONDONTWRITEBYTECODE": "1"}}
SMALL = [[file("a", b"1"), file("gone")], [file("b", b"2"), file(".wh.gone")], [file("a", b"3")]]


@pytest.fixture
def name():
    return f"image-{uuid.uuid4().hex[:8]}"


def record(site, name):
    return json.loads((site.store / f"images/default/{name}.json").read_text())


async def assert_like_umoci(node, create, name, layout):
    """Looks through the agent's root, as these images have no program to run."""
    others = set(node.agents())
    await create(name)
    [agent] = set(node.agents()) - others
    seen = listing.listing(f"/proc/{agent}/root")
    seen.pop("etc")
    assert seen == listing.listing(oci.unpack(layout))


@pytest.mark.parametrize("stack", STACKS)
async def test_the_tree_is_what_umoci_unpacks(node, create, name, tmp_path, stack):
    layout = oci.layout(STACKS[stack]).write(tmp_path / "layout")
    node.cli("image", "import", layout, name)
    await assert_like_umoci(node, create, name, layout)


def random_entry(choose, top):
    parent = "/".join([top, *(choose(["a", "b"]) for _ in range(choose([0, 1, 1, 2])))])
    child = choose(["a", "b"])
    return choose(
        [
            file(f"{parent}/{choose('fg')}", choose([b"", b"1", b"2"])),
            file(f"{parent}/{choose('fg')}", b"3", 0o600, uid=5),
            folder(f"{parent}/{child}", choose([0o700, 0o1777]), gid=choose([0, 9])),
            symlink(f"{parent}/{child}", f"/{top}/real"),
            folder(f"{top}/{child}"),
            file(f"{top}/.wh.{child}"),
            file(f"{top}/real/.wh.{choose('abfg')}"),
            file(f"{top}/real/.wh..wh..opq"),
        ]
    )


async def test_random_stacks(node, create, name, tmp_path):
    """Each of 200 folders has a history of its own."""
    choose, tops = random.Random(1).choice, [f"t{n}" for n in range(200)]
    layers = [[folder(f"{top}/real", 0o750) for top in tops]]
    layers += [[random_entry(choose, top) for top in tops] for _ in range(10)]
    layout = oci.layout([*layers, layers[3]]).write(tmp_path / "layout")
    node.cli("image", "import", layout, name)
    await assert_like_umoci(node, create, name, layout)


@pytest.mark.slow
async def test_debian_with_changes_and_settings(site, node, create, name, tmp_path):
    changes = [file("bin/hi", b'#!/bin/sh\necho "$PWD $A $B $(id -u)"\n', 0o755), file("tmp/x")]
    layers = [site.rootfs.read_bytes(), changes, [file("usr/share/.wh.doc"), folder("w")]]
    settings = {"Env": ["A=x=y z", "B=own"], "WorkingDir": "/w", "User": "1234"}
    layout = oci.layout(layers, compress=False, **settings).write(tmp_path / "layout")
    node.cli("image", "import", "-e", "B=given", layout, name)
    sandbox = await create(name)
    assert await sh(sandbox, "hi; stat -c %a /tmp") == "/w x=y z given 1234\n1777"

    script = Path(listing.__file__).read_text()
    await python(
        sandbox, f"import sys; sys.stdout = open('/dev/shm/out', 'w')\n{script}", **AS_ROOT
    )
    seen = json.loads(await sandbox.read_file("/dev/shm/out"))
    assert seen == listing.listing(oci.unpack(layout))


@pytest.mark.parametrize(
    "form", ["docker-archive", "oci-archive", "zstd", "gzip of docker-archive"]
)
async def test_each_form_of_archive(site, node, create, name, tmp_path, form):
    layers = [[file("mine", name.encode())], *SMALL, SMALL[0]]
    settings = {"Cmd": ["x"], "ExposedPorts": {"80/tcp": {}}, "Labels": {"k": "v"}}
    layout, source = oci.layout(layers, **settings).write(tmp_path / "layout"), tmp_path / "source"
    if form == "zstd":
        oci.skopeo_copy("--dest-compress-format=zstd", f"oci:{layout}", f"oci:{source}:latest")
        assert any(b.read_bytes()[:2] == b"\x28\xb5" for b in source.glob("blobs/sha256/*"))
    else:
        oci.skopeo_copy(f"oci:{layout}", f"{form.split()[-1]}:{source}:app:1")
    if form.startswith("gzip"):
        run(["gzip", source])
        source = source.with_suffix(".gz")

    node.cli("image", "import", source, name)
    await assert_like_umoci(node, create, name, layout)
    config = record(site, name)["config"]
    assert [config[key] for key in ("cmd", "exposed_ports", "labels")] == [
        ["x"],
        ["80/tcp"],
        {"k": "v"},
    ]


def test_images_share_layers_and_need_no_fix_up_as_a_rule(site, node, name, tmp_path):
    for count in 2, 3:
        layout = oci.layout(SMALL[:count], compress=count == 2).write(tmp_path / str(count))
        node.cli("image", "import", layout, f"{name}-{count}")
    two, three = (record(site, f"{name}-{count}")["layers"] for count in (2, 3))
    assert (three[:2], len(three)) == (two, 3)


async def test_the_name_picks_one_of_several_images(node, create, name, tmp_path):
    layout = oci.Layout()
    layout.tags = {tag: layout.image([[file("tag", tag.encode())]]) for tag in ("one", "two")}
    source = layout.write(tmp_path / "layout")
    assert "one, two" in node.cli("image", "import", source, name, expect=1).stderr
    node.cli("image", "import", source, f"{name}:two")
    assert await (await create(f"{name}:two")).read_file("/tag") == b"two"


async def test_an_archive_cannot_set_the_xattrs_of_overlayfs(node, create, name, tmp_path):
    layers = [[file("d/old", b"kept")], [folder("d", xattrs={"trusted.overlay.opaque": b"y"})]]
    node.cli("image", "import", oci.layout(layers).write(tmp_path / "layout"), name)
    assert await (await create(name)).read_file("/d/old") == b"kept"


@pytest.mark.slow
async def test_as_many_layers_as_overlayfs_takes(node, create, name, tmp_path):
    layout = oci.layout([[file(f"f{n}")] for n in range(499)]).write(tmp_path / "layout")
    node.cli("image", "import", layout, name)
    await assert_like_umoci(node, create, name, layout)


def test_a_killed_import_publishes_nothing(own_store, new_own_node, name, tmp_path):
    node = new_own_node().start()
    layout = oci.layout([[file("noise", random.Random(name).randbytes(4 << 20))]])
    oci.skopeo_copy(f"oci:{layout.write(tmp_path / 'layout')}", f"docker-archive:{tmp_path}/saved")
    argv = [binary(), "image", "import", "--store", own_store.path, "-", name]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, bufsize=0, env=environment()) as importing:
        importing.stdin.write((tmp_path / "saved").read_bytes()[: 3 << 20])
        wait_until(lambda: list(own_store.path.glob("tmp/.*")), "it is writing")
        importing.kill()
    assert name not in node.cli("image", "ls").stdout
    node.cli("image", "gc")
    assert list(own_store.path.glob("tmp/.*")) == []


def nested(layout, depth):
    return layout.index(nested(layout, depth - 1)) if depth else layout.image(SMALL)


def without_its_layer(layout):
    image = layout.image([[file("absent")]], compress=False)
    del layout.blobs[oci.digest(tars.content([file("absent")]))]
    return image


def artifact(layout):
    config, chart = layout.blob("config.v1+json", b"{}"), layout.blob("chart", b"text")
    return layout.document("manifest", config=config, layers=[chart])


REFUSED = {
    "limit of 499": lambda layout: layout.image([[file(f"f{n}")] for n in range(500)]),
    "4 nested indexes": lambda layout: nested(layout, 5),
    "4 MiB": lambda layout: layout.image(SMALL, Labels={"a": "x" * (4 << 20)}),
    "256 KiB": lambda layout: layout.image(SMALL, Labels={"a": "x" * (256 << 10)}),
    "only for [linux/s390x]": lambda layout: layout.image(SMALL, architecture="s390x"),
    "not match its digest": lambda layout: layout.image(SMALL[:1], diff_ids=[oci.digest(b"?")]),
    "configuration lists 1": lambda layout: layout.image(SMALL, diff_ids=[oci.digest(b"?")]),
    "64 hex digits": lambda layout: layout.image(SMALL[:1], diff_ids=["sha256:../../x"]),
    "NUL": lambda layout: layout.image(SMALL, Env=["A=\0"]),
    "lacks the file": without_its_layer,
    "not a tar": artifact,
    "climbs out": lambda layout: layout.image([[file("fine")], [file("../x")]]),
    "whiteout of no name": lambda layout: layout.image([[file("d/.wh..")]]),
    "no earlier file": lambda layout: layout.image([[file("fine")], [hard_link("a", "b")]]),
    "leads to no directory": lambda layout: layout.image([[symlink("a", "a")], [file("a/x")]]),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_image_is_refused_and_leaves_nothing(site, node, name, tmp_path, cause):
    layout = oci.Layout()
    layout.tags["latest"] = REFUSED[cause](layout)
    source = layout.write(tmp_path / "layout")
    before = set(site.store.glob("layers/*"))
    assert cause in node.cli("image", "import", source, name, expect=1).stderr
    assert set(site.store.glob("layers/*")) <= before
    assert name not in node.cli("image", "ls").stdout
