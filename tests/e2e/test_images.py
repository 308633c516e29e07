"""What an image holds is what a sandbox sees."""

import gzip
import json
import random
import shutil
import struct
import tarfile
import uuid

import pytest
from harness import tars
from harness.inside import output_of, python, sh
from harness.node import run

from libdsec import ImageNotFound

BINARY_VALUE = b"\0\xff\n=\x80"
# Revision 2, effective, with CAP_NET_BIND_SERVICE permitted.
CAPABILITY = struct.pack("<5I", 0x02000001, 1 << 10, 0, 0, 0)
LONG_PATH = "/".join(["long" * 40] * 3)

PASSWD = b"root:x:0:0::/root:/bin/sh\napp:x:1234:50::/home/app:/bin/sh\n"
GROUP = b"root:x:0:\nstaff:x:50:\nextra:x:77:other,app\n"

SMALL = [
    tars.file("etc/greeting", b"hello"),
    tars.file("noise", random.Random(0).randbytes(1 << 18)),
]


@pytest.fixture(scope="module")
def custom(site, session_node):
    """Debian with settings of its own, and with awkward entries added."""
    additions = [
        tars.file("etc/passwd", PASSWD),
        tars.file("etc/group", GROUP),
        tars.folder("w"),
        tars.file("opt/t/bin/hi", b'#!/bin/sh\necho "$PWD $A"\n', 0o755),
        tars.folder("home/u", 0o700, uid=1000, gid=1000),
        tars.file("odd/setuid", mode=0o4755),
        tars.folder("odd/shared", 0o3775, gid=77),
        tars.file("odd/noted", xattrs={"user.binary": BINARY_VALUE}),
        tars.file("odd/capable", mode=0o755, xattrs={"security.capability": CAPABILITY}),
        tars.file("odd/old", b"linked", mtime=86_400),
        tars.entry("odd/hard", tarfile.LNKTYPE, linkname="odd/old", mtime=86_400),
        tars.entry("odd/soft", tarfile.SYMTYPE, linkname=f"/{LONG_PATH}"),
        tars.entry("odd/fifo", tarfile.FIFOTYPE),
        tars.file(LONG_PATH, b"far down"),
        tars.file("odd/naïve name", b"unusual"),
    ]
    tar = tars.write(shutil.copy(site.rootfs, site.folder / "custom.tar"), additions, "a")
    settings = ["-e", "PATH=/opt/t/bin:/usr/bin:/bin", "-e", "A=x=y z", "-w", "/w", "-u", "app"]
    session_node.cli("image", "import", "--store", site.store, *settings, tar, "custom")
    tar.unlink()
    return "custom"


@pytest.fixture
def name():
    return f"image-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def small(tmp_path):
    return tars.write(tmp_path / "small.tar", SMALL)


def image_names(node):
    return {image["name"] for image in json.loads(node.cli("image", "ls", "--json").stdout)}


async def test_the_images_path_variables_and_workdir(create, custom):
    assert output_of(await (await create(custom)).run(["hi"])) == "/w x=y z"


async def test_the_call_beats_the_sandbox_which_beats_the_image(create, custom):
    sandbox = await create(custom, env={"A": "sandbox", "B": "kept"}, workdir="/tmp")
    assert await sh(sandbox, "hi") == "/tmp sandbox"
    assert await sh(sandbox, "hi; echo $B", env={"A": "call"}, cwd="/") == "/ call\nkept"
    assert (await sandbox.run(["hi"], env={"PATH": "/bin"})).exit_code == 127


async def test_no_other_variables_come_along(create, custom):
    lines = output_of(await (await create(custom)).run(["env"])).splitlines()
    usual = {"PATH", "HOME", "HOSTNAME", "USER", "LOGNAME"}
    assert {line.partition("=")[0] for line in lines} <= {"A", *usual}


async def test_the_images_user_agrees_with_its_files(create, custom):
    identity = await sh(await create(custom), "id; echo $HOME")
    assert identity == "uid=1234(app) gid=50(staff) groups=50(staff),77(extra)\n/home/app"


async def test_a_numeric_user_needs_no_entry_and_owns_a_new_workdir(create, custom):
    sandbox = await create(custom, init_user="4321", workdir="/fresh")
    assert await sh(sandbox, "id -u; touch file; stat -c %u file") == "4321\n4321"


async def test_owners_modes_links_and_names(create, custom):
    script = """
        stat -c '%u:%g %a' /home/u setuid shared
        stat -c '%h %Y' old; test old -ef hard; test -p fifo
        cat soft; echo; cat 'naïve name'
    """
    seen = await sh(await create(custom), script, cwd="/odd")
    expected = ["1000:1000 700", "0:0 4755", "0:77 3775", "2 86400", "far down", "unusual"]
    assert seen.splitlines() == expected


@pytest.mark.parametrize("change", ["true", "touch /odd/noted /odd/capable"])
async def test_attributes_read_back_as_written(create, custom, change):
    sandbox = await create(custom, init_user="root")
    await sh(sandbox, change)
    read = """
        import os
        print(os.getxattr("/odd/noted", "user.binary").hex())
        print(os.getxattr("/odd/capable", "security.capability").hex())
    """
    assert (await python(sandbox, read)).split() == [BINARY_VALUE.hex(), CAPABILITY.hex()]


@pytest.mark.parametrize("form", ["tar", "gzip", "zstd", "folder", "stdin"])
async def test_each_form_of_source(node, create, small, name, tmp_path, form):
    source, options = tmp_path / "source", {}
    if form == "tar":
        source = small
    elif form == "gzip":
        source.write_bytes(gzip.compress(small.read_bytes()))
    elif form == "zstd":
        source.write_bytes(stored_as_zstd(small.read_bytes()))
    elif form == "folder":
        source.mkdir()
        run(["tar", "-xf", small, "-C", source])
    else:
        source, options = "-", {"input": small.read_bytes(), "text": False}

    node.cli("image", "import", source, name, **options)
    assert await (await create(name)).read_file("/etc/greeting") == b"hello"


def stored_as_zstd(data):
    """One frame of raw blocks, which takes no compressor."""
    size = 1 << 16
    frame = b"\x28\xb5\x2f\xfd\x00\x58"
    for start in range(0, len(data), size):
        block, is_last = data[start : start + size], start + size >= len(data)
        frame += (len(block) << 3 | is_last).to_bytes(3, "little") + block
    return frame


async def test_an_image_with_no_shell_still_takes_calls(node, create, small, name):
    node.cli("image", "import", small, name)
    sandbox = await create(name)
    await sandbox.write_file("/new", "text")
    assert await sandbox.read_file("/new") == b"text"
    assert (await sandbox.run_shell("true")).exit_code == 127


async def test_a_sandbox_keeps_its_image_when_the_name_moves_or_goes(node, create, small, name):
    node.cli("image", "import", small, name)
    old = await create(name)
    node.cli("image", "import", tars.write(small, [tars.file("etc/greeting", b"again")]), name)
    new = await create(name)
    assert name in image_names(node)

    node.cli("image", "rm", name)
    assert name not in image_names(node)
    with pytest.raises(ImageNotFound):
        await create(name)
    assert await old.read_file("/etc/greeting") == b"hello"
    assert await new.read_file("/etc/greeting") == b"again"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        pytest.param(lambda tar: tar[:100_000], "truncated", id="cut in a file"),
        pytest.param(lambda tar: tar[:1024], "truncated", id="cut between entries"),
        pytest.param(lambda tar: gzip.compress(tar)[:100_000], "truncated", id="cut gzip"),
        pytest.param(lambda tar: b"", "empty", id="empty"),
        pytest.param(lambda tar: b"some text\n" * 200, "not a tar", id="text"),
    ],
)
def test_a_damaged_tar_is_refused_and_leaves_nothing(
    own_store, new_own_node, small, name, damage, cause
):
    node = new_own_node().start()
    small.write_bytes(damage(small.read_bytes()))
    before = {path for path in own_store.path.rglob("*") if path.is_file()}
    assert cause in node.cli("image", "import", small, name, expect=1).stderr
    assert {path for path in own_store.path.rglob("*") if path.is_file()} == before


def test_an_entry_above_the_root_is_refused(node, tmp_path, name):
    tar = tars.write(tmp_path / "above.tar", [tars.file("../above")])
    assert "../above" in node.cli("image", "import", tar, name, expect=1).stderr
    assert name not in image_names(node)


@pytest.mark.parametrize("name", ["", "../up", "a b"])
def test_a_malformed_name_is_refused(node, small, name):
    assert "name" in node.cli("image", "import", small, name, expect=1).stderr
