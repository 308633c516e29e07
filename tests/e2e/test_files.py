"""Files and folders, in both directions."""

import asyncio
import errno
import os
import random

import pytest
from harness.inside import sh

from libdsec import FileError, InvalidArgument, UnknownUser


def listing(root):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        contents = path.read_bytes() if path.is_file() else None
        return path.stat().st_mode, int(path.stat().st_mtime), contents

    return {path.relative_to(root): describe(path) for path in [root, *root.rglob("*")]}


@pytest.fixture
def tree(tmp_path):
    root = tmp_path / "tree"
    (root / "empty").mkdir(parents=True)
    (root / "deep" / ("long" * 50)).mkdir(parents=True)
    for name, mode in {"run": 0o755, "secret": 0o600, "deep/naïve name": 0o444}.items():
        (root / name).write_bytes(random.Random(name).randbytes(700_000))
        (root / name).chmod(mode)
    (root / "link").symlink_to("run")
    (root / "dangling").symlink_to("/no/where")
    return root


@pytest.mark.parametrize("size", [0, 1, 65_536, 20_000_001])
async def test_a_file_comes_back_exactly(sandbox, size):
    data = random.Random(size).randbytes(size)
    await sandbox.write_file("/new/parents/file", data)
    assert await sh(sandbox, "stat -c %s /new/parents/file") == str(size)
    assert await sandbox.read_file("/new/parents/file") == data


async def test_a_write_replaces_the_contents_and_keeps_the_mode_unless_told(sandbox):
    await sandbox.write_file("/tmp/plain", "text")
    await sandbox.write_file("/tmp/tool", "a long first version", mode=0o777)
    await sandbox.write_file("/tmp/tool", "#!/bin/sh\necho é")
    assert await sh(sandbox, "stat -c %a /tmp/plain /tmp/tool; /tmp/tool") == "644\n777\né"


async def test_relative_paths_start_from_the_workdir(create):
    sandbox = await create(workdir="/job")
    await sandbox.write_file("in/file", "text")
    assert await sandbox.read_file("/job/in/file") == await sandbox.read_file("in/file") == b"text"


async def test_file_calls_act_as_the_sandboxs_user(create, tree):
    sandbox = await create(init_user="nobody")
    await sandbox.write_file("/tmp/made/file", "text")
    await sandbox.upload(tree, "/tmp/tree")
    assert await sh(sandbox, "find /tmp/made /tmp/tree -printf '%u\\n' | sort -u") == "nobody"

    for call in (
        lambda **user: sandbox.read_file("/etc/shadow", **user),
        lambda **user: sandbox.write_file("/etc/new", "text", **user),
        lambda **user: sandbox.upload(tree, "/opt/tree", **user),
        lambda **user: sandbox.download("/etc/shadow", tree / "shadow", **user),
    ):
        with pytest.raises(PermissionError):
            await call()
        with pytest.raises(UnknownUser):
            await call(user="stranger")
        await call(user="root")


@pytest.mark.parametrize(
    ("path", "error", "number"),
    [
        ("/absent", FileNotFoundError, errno.ENOENT),
        ("/etc", IsADirectoryError, errno.EISDIR),
        ("/etc/passwd/below", NotADirectoryError, errno.ENOTDIR),
        ("/" + "n" * 300, OSError, errno.ENAMETOOLONG),
    ],
    ids=["absent", "folder", "below a file", "long name"],
)
async def test_a_failed_read_is_the_usual_os_error(sandbox, path, error, number):
    with pytest.raises(error, match=path[:50]) as raised:
        await sandbox.read_file(path)
    assert isinstance(raised.value, FileError)
    assert (raised.value.errno, raised.value.retryable) == (number, False)


async def test_a_refused_write_returns_however_much_is_left_to_send(sandbox):
    with pytest.raises(IsADirectoryError):
        await sandbox.write_file("/etc", bytes(20 << 20))


@pytest.mark.parametrize("path", ["/tmp/fifo", "/dev/zero"])
async def test_what_might_never_end_is_refused(sandbox, path, tmp_path):
    await sh(sandbox, "mkfifo /tmp/fifo")
    with pytest.raises(FileError):
        await sandbox.read_file(path)
    with pytest.raises(FileError):
        await sandbox.download(path, tmp_path / "copy")


async def test_a_file_that_claims_no_size_is_read(sandbox):
    assert await sandbox.read_file("/proc/sys/kernel/hostname") == b"sandbox\n"


async def test_what_is_too_large_is_refused(sandbox, tmp_path):
    await sh(sandbox, "truncate -s 2G /tmp/huge")
    with pytest.raises(FileError) as reading:
        await sandbox.read_file("/tmp/huge")
    with pytest.raises(FileError) as downloading:
        await sandbox.download("/tmp/huge", tmp_path / "copy", max_bytes=1 << 20)
    assert reading.value.errno == downloading.value.errno == errno.EFBIG
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize(("path", "mode"), [("", None), ("a\0b", None), ("/tmp/file", 0o10000)])
async def test_a_malformed_path_or_mode_is_refused(sandbox, path, mode):
    with pytest.raises(InvalidArgument):
        await sandbox.write_file(path, "text", mode=mode)


@pytest.mark.kvm_ci
async def test_a_folder_survives_both_ways(sandbox, tree, tmp_path):
    await sandbox.upload(tree, "/new/copy")
    modes = await sh(sandbox, "stat -c '%a %F' run secret empty; readlink link", cwd="/new/copy")
    assert modes.splitlines() == ["755 regular file", "600 regular file", "755 directory", "run"]

    await sandbox.download("/new/copy", tmp_path / "new" / "back")
    assert listing(tmp_path / "new" / "back") == listing(tree)


async def test_a_single_file_survives_both_ways(sandbox, tree, tmp_path):
    await sandbox.upload(str(tree / "secret"), "/tmp/renamed")
    await sandbox.download("/tmp/renamed", str(tmp_path / "back"))
    assert listing(tmp_path / "back") == listing(tree / "secret")


async def test_an_upload_merges_into_a_folder(sandbox, tree):
    await sh(sandbox, "mkdir /copy; echo old >/copy/run; echo kept >/copy/other")
    await sandbox.upload(tree, "/copy")
    assert await sandbox.read_file("/copy/run") == (tree / "run").read_bytes()
    assert await sandbox.read_file("/copy/other") == b"kept\n"


async def test_a_download_of_nothing_leaves_nothing(sandbox, tmp_path):
    with pytest.raises(FileNotFoundError):
        await sandbox.download("/absent", tmp_path / "copy")
    assert list(tmp_path.iterdir()) == []


async def test_links_resolve_inside_the_sandbox(sandbox, tmp_path):
    on_host = tmp_path / "file"
    on_host.write_text("the host's")
    await sh(sandbox, f"mkdir -p {tmp_path}; ln -s {on_host} /tmp/link")
    with pytest.raises(FileNotFoundError):
        await sandbox.read_file("/tmp/link")
    await sandbox.write_file("/tmp/link", "the sandbox's")
    assert await sandbox.read_file(f"/../..{on_host}") == b"the sandbox's"
    assert on_host.read_text() == "the host's"


async def test_a_cancelled_transfer_leaves_the_connection_usable(sandbox):
    writing = asyncio.create_task(sandbox.write_file("/tmp/large", bytes(64 << 20)))
    await asyncio.sleep(0)
    writing.cancel()
    assert await sh(sandbox, "echo usable") == "usable"
    assert writing.cancelled()
