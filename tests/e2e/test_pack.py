"""`pack_diff` and `fork`: a running sandbox's files become an image."""

import asyncio
import json
import os
import signal
from uuid import uuid4

import pytest
from harness.inside import python, sh, until_sleepers
from harness.timing import FOREVER, eventually

from libdsec import DSecClient, ImageNotFound, InvalidArgument, SandboxNotFound, Unavailable

# Every name under some folders, with all that a layer keeps of it.
DESCRIBE = """
    import hashlib, os, stat
    names = {}
    for top in %r:
        for folder, folders, files in os.walk(os.fsencode(top)):
            folders.sort()
            for path in sorted(os.path.join(folder, name) for name in folders + files):
                s = os.lstat(path)
                xattrs = sorted(os.listxattr(path, follow_symlinks=False))
                facts = [path, oct(s.st_mode), s.st_uid, s.st_gid, s.st_mtime_ns]
                facts += [(x, os.getxattr(path, x, follow_symlinks=False)) for x in xattrs]
                if stat.S_ISREG(s.st_mode):
                    facts += [hashlib.md5(open(path, "rb").read()).hexdigest()]
                    facts += [names.setdefault((s.st_dev, s.st_ino), path)]
                if stat.S_ISLNK(s.st_mode):
                    facts += [os.readlink(path)]
                print(ascii(facts))
"""

ODD_FILES = """
    import os, struct
    os.makedirs("/odd/empty")
    os.chdir("/odd")
    for name in b"plain", b"\\xff\\xfe\\n", b"n" * 255, b".wh.plain", b"capable", b"shared":
        open(name, "wb").write(name)
    os.link("plain", "empty/../same")
    os.symlink("/etc/shadow", "absolute")
    os.symlink("../../../../../..", "climbing")
    os.mkfifo("fifo")
    with open("sparse", "wb") as file:
        file.seek(20 << 20)
        file.write(b"middle")
        file.truncate(30 << 20)
    os.chown("plain", 1234, 77)
    os.chmod("plain", 0o4755)
    os.utime("plain", ns=(0, -1_500_000_001))
    os.setxattr("plain", "user.a=b%3D", b"\\0\\n\\xff")
    os.setxattr("capable", "security.capability", struct.pack("<5I", 0x2000001, 1 << 13, 0, 0, 0))
    rules = [(1, 6, -1), (2, 6, 1234), (4, 4, -1), (8, 4, 77), (16, 6, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *rule) for rule in rules)
    os.setxattr("shared", "system.posix_acl_access", acl)
    os.setxattr("empty", "system.posix_acl_default", acl)
"""

# Enough that a pack is still under way when a test has seen its snapshot.
BULK = "head -c 300M /dev/urandom > /bulk"


@pytest.fixture
def name():
    return f"packed-{uuid4().hex}"


async def describe(sandbox, *folders):
    return (await python(sandbox, DESCRIBE % (folders,))).splitlines()


def layers(site, image):
    record = site.store / "images/default" / f"{image}.json"
    return [layer["digest"] for layer in json.loads(record.read_text())["layers"]]


def snapshots(node):
    return [volume for volume in os.listdir(node.scratch) if "." in volume[1:]]


async def start_packing(node, sandbox, name):
    await sh(sandbox, BULK)
    pack = asyncio.create_task(sandbox.pack_diff(name))
    await eventually(lambda: snapshots(node), "the pack has its snapshot")
    return pack


@pytest.mark.lab
async def test_changes_deletions_and_renames_survive(create, sandbox, name):
    await sh(
        sandbox,
        """
        echo more >> /etc/passwd
        rm /etc/debian_version
        rm -r /etc/apt && mkdir /etc/apt && echo new > /etc/apt/only
        python3 -c 'import os; os.rename("/etc/pam.d", "/opt/pam")'
        mv /etc/dpkg /etc/renamed
        rm /opt/pam/login
        """,
    )
    assert await sandbox.pack_diff(name) == name
    copy = await create(name)
    assert await describe(copy, "/etc", "/opt") == await describe(sandbox, "/etc", "/opt")
    assert await sh(copy, "ls /etc/apt; test -e /opt/pam/other") == "only"


@pytest.mark.parametrize("paths", [None, ["/odd"]])
async def test_every_kind_of_file_survives(create, sandbox, name, paths):
    await python(sandbox, ODD_FILES)
    await sandbox.pack_diff(name, paths)
    copy = await (create(workspace=name) if paths else create(name))
    expected = await describe(sandbox, "/odd")
    assert await describe(copy, "/odd") == expected

    # Now they come from a layer, whose ids are mapped another way.
    await copy.pack_diff(f"{name}-again", ["/odd"])
    assert await describe(await create(workspace=f"{name}-again"), "/odd") == expected


async def test_a_socket_is_left_out_and_still_hides_what_it_replaced(create, sandbox, name):
    await python(
        sandbox,
        """
        import os, socket
        os.mkdir("/sockets")
        os.remove("/etc/debian_version")
        for path in "/sockets/new", "/etc/debian_version":
            socket.socket(socket.AF_UNIX).bind(path)
        """,
    )
    copy = await create(await sandbox.pack_diff(name))
    assert await sh(copy, "ls -A /sockets; test ! -e /etc/debian_version") == ""


async def test_the_sandbox_carries_on_and_later_changes_stay_out(create, sandbox, name):
    await sh(sandbox, f"echo before > /file; sleep {FOREVER} > /dev/null 2>&1 &")
    await until_sleepers(sandbox, 1)
    await sandbox.pack_diff(name)
    assert await sh(sandbox, "echo after > /file; pgrep -c sleep") == "1"
    assert await sh(await create(name), "cat /file") == "before"


@pytest.mark.lab
async def test_a_pack_is_of_one_moment(create, sandbox, name):
    writer = """
import itertools, os
files = [os.open(f"/count-{n}", os.O_WRONLY | os.O_CREAT) for n in range(50)]
for count in itertools.count():
    for file in files:
        os.pwrite(file, b"%12d\\n" % count, 0)
"""
    await sandbox.write_file("/writer.py", writer)
    await sh(sandbox, "python3 /writer.py > /dev/null 2>&1 &\nuntil test -s /count-49; do :; done")
    packed = await asyncio.gather(*(sandbox.pack_diff(f"{name}-{n}") for n in range(3)))
    await sh(sandbox, "pkill python3")
    for image in packed:
        counts = [*map(int, (await sh(await create(image), "cat $(ls -v /count-*)")).split())]
        assert counts == sorted(counts, reverse=True)
        assert counts[0] - counts[-1] <= 1


async def test_the_image_has_the_sandboxs_defaults(create, name):
    sandbox = await create(env={"A": "x=y z"}, workdir="/made", init_user="nobody")
    copy = await create(await sandbox.pack_diff(name))
    assert await sh(copy, 'echo "$A $PWD $(id -un)"') == "x=y z /made nobody"


async def test_no_change_adds_no_layer(site, sandbox, name):
    await sh(sandbox, "cat /etc/hosts; touch /dev/shm/file")
    await sandbox.pack_diff(name)
    assert layers(site, name) == layers(site, "debian")


async def test_an_unchanged_composition_is_packed(create, sandbox, name):
    await sh(sandbox, "echo kept > /file")
    composed = await create(workspace=await sandbox.pack_diff(name, ["/file"]))
    assert await sh(await create(await composed.pack_diff(f"{name}-all")), "cat /file") == "kept"


async def test_what_the_node_provides_stays_out(site, sandbox, name):
    await sh(sandbox, "echo '10.0.0.1 left-over' >> /etc/hosts; echo x > /dev/shm/file")
    await sandbox.pack_diff(name)
    await sh(sandbox, "echo '10.0.0.2 another' >> /etc/hosts")
    await sandbox.pack_diff(f"{name}-again")
    assert layers(site, name) == layers(site, f"{name}-again")


async def test_paths_replace_just_those_over_another_base(site, create, name):
    work = await create(workdir="/repo")
    await sh(
        work,
        """
        mkdir src tests build && echo fixed > src/code && echo cheat > tests/check
        touch build/junk /tmp/kept /tmp/junk && echo more >> /etc/apt/sources.list
        """,
    )
    await work.pack_diff(name, ["src", "gone", "/tmp/kept", "/etc/apt", "/repo/src/code"])
    assert len(layers(site, name)) == 1

    grader = await create()
    await sh(
        grader,
        """
        mkdir -p /repo/src /repo/tests && cd /repo && touch src/stale gone
        echo honest > tests/check && rm -r /etc/apt
        """,
    )
    graded = await create(await grader.pack_diff(f"{name}-base"), workspace=name)
    files = await sh(graded, "find /repo /tmp -type f | sort")
    assert files.split() == ["/repo/src/code", "/repo/tests/check", "/tmp/kept"]
    assert await sh(graded, "cat /repo/src/code /repo/tests/check") == "fixed\nhonest"
    assert await describe(graded, "/etc/apt") == await describe(work, "/etc/apt")
    assert await sh(graded, "stat -c %a /tmp") == "1777"


async def test_a_missing_path_leaves_no_trace_where_the_base_lacks_it_too(create, sandbox, name):
    await sh(sandbox, "mkdir /new; touch /new/kept")
    await sandbox.pack_diff(name, ["/new/kept", "/new/gone"])
    assert await sh(await create(workspace=name), "ls -A /new") == "kept"


async def test_a_link_is_packed_and_never_followed(create, sandbox, name):
    await sh(sandbox, "ln -s /etc /link")
    with pytest.raises(InvalidArgument, match=r"/link/passwd.*symbolic link"):
        await sandbox.pack_diff(name, ["/link/passwd"])
    await sandbox.pack_diff(name, ["/link"])
    assert await sh(await create(workspace=name), "readlink /link") == "/etc"


@pytest.mark.parametrize("paths", [[], [""], ["/"], ["/.."], ["/proc/1"], ["/dev"], ["/etc/hosts"]])
async def test_bad_paths_are_refused(sandbox, name, paths):
    with pytest.raises(InvalidArgument, match=r"paths|cannot pack"):
        await sandbox.pack_diff(name, paths)


async def test_holes_are_packed_and_forked_as_holes(create, sandbox, name):
    script = """
        mkdir /repo; cd /repo; truncate -s 50G big empty
        for at in 0 4095 5000000000 53687091199; do
            printf x | dd of=big bs=1 seek=$at conv=notrunc status=none
        done
    """
    look = """
        cd /repo; stat -c %s big empty
        for at in 0 4094 4999999999 53687091198; do od -An -c -j $at -N 2 big; done
    """
    await sh(sandbox, script)
    await sandbox.pack_diff(name, ["/repo"])
    [fork] = await sandbox.fork(1)
    async with fork:
        assert await sh(fork, look) == await sh(sandbox, look)
    assert await sh(await create(workspace=name), look) == await sh(sandbox, look)


async def test_a_bad_name_is_refused(sandbox):
    with pytest.raises(InvalidArgument, match="name"):
        await sandbox.pack_diff("../up")


@pytest.mark.parametrize(
    ("script", "limit"),
    [
        ("for n in $(seq 80); do truncate -s 15T /$n; echo >>/$n; done", "cannot pack"),
        ("mkdir -p $(printf '/d%.0s' $(seq 300))", "depth"),
    ],
)
async def test_a_tree_over_a_limit_is_refused(node, create, sandbox, name, script, limit):
    await sh(sandbox, script)
    with pytest.raises(InvalidArgument, match=limit) as raised:
        await sandbox.pack_diff(name)
    assert raised.value.blame == "workload"
    assert await sh(sandbox, "echo thawed") == "thawed"
    assert not snapshots(node)
    with pytest.raises(ImageNotFound):
        await create(name)


@pytest.mark.containers_only
async def test_a_cancelled_pack_publishes_nothing(node, create, sandbox, name):
    (await start_packing(node, sandbox, name)).cancel()
    await eventually(lambda: not snapshots(node), "the pack has ended")
    assert await sh(sandbox, "echo thawed") == "thawed"
    with pytest.raises(ImageNotFound):
        await create(name)


@pytest.mark.containers_only
async def test_a_stop_does_not_disturb_a_pack(node, create, sandbox, name):
    pack = await start_packing(node, sandbox, name)
    await sandbox.stop()
    assert await sh(await create(await pack), "stat -c %s /bulk") == str(300 << 20)
    with pytest.raises(SandboxNotFound):
        await sandbox.pack_diff(name)


@pytest.mark.containers_only
async def test_a_killed_pack_leaves_nothing(new_node, launch, name):
    node = new_node().start()
    async with DSecClient(node.endpoint, retry_timeout=0) as client:
        sandbox = await launch(client)
        pack = await start_packing(node, sandbox, name)
        os.kill(node.engine, signal.SIGKILL)
        with pytest.raises(Unavailable):
            await pack
        await eventually(node.answers, "the engine is back")
        assert not snapshots(node)
        assert await sh(sandbox, "echo thawed") == "thawed"
        with pytest.raises(ImageNotFound):
            await launch(client, name)


async def test_time_spent_frozen_is_no_timeout(sandbox, name):
    await sh(sandbox, "touch /file")
    command = asyncio.create_task(sandbox.run(["sleep", FOREVER], timeout=1))
    while not command.done():
        await sandbox.pack_diff(name)
    result = await command
    assert result.status == "timed_out"
    assert result.stalled_seconds > 0 and result.duration > 1


async def test_forks_have_the_files_and_go_their_own_ways(create):
    sandbox = await create(env={"A": "b"})
    await sh(sandbox, "echo shared > /file")
    first, second = await sandbox.fork(2)
    async with first, second:
        await sh(first, "echo mine > /file")
        seen = [await sh(each, "echo $A $(cat /file)") for each in (sandbox, first, second)]
        assert seen == ["b shared", "b mine", "b shared"]


async def test_what_one_node_packs_starts_on_another(new_node, launch, sandbox, name):
    await sh(sandbox, "echo travelled > /file; rm /etc/debian_version")
    await sandbox.pack_diff(name)
    async with new_node().start().client() as client:
        copy = await launch(client, name)
        assert await sh(copy, "test ! -e /etc/debian_version; cat /file") == "travelled"


@pytest.mark.containers_only
async def test_a_chain_of_120_packs(site, client, launch, create, name):
    image = "debian"
    for step in range(119):
        async with await launch(client, image) as sandbox:
            await sandbox.write_file(f"/steps/{step}", "")
            image = await sandbox.pack_diff(f"{name}-{step}")
    assert len(layers(site, image)) <= 9
    await (await create(image)).pack_diff(name, ["/steps"])
    assert await sh(await create(workspace=name), "ls /steps | wc -l") == "119"


@pytest.mark.parametrize("paths", [None, ["/file"]])
async def test_a_sandbox_with_no_layers_is_packed(site, create, name, paths):
    empty = await create("scratch")
    await empty.write_file("/file", "from nothing")
    await empty.pack_diff(name, paths)
    assert len(layers(site, name)) == 1
    assert await sh(await create(toolkits=[name]), "cat /file") == "from nothing"


async def test_too_many_toolkits_are_refused(create):
    with pytest.raises(InvalidArgument, match="number of toolkits"):
        await create(toolkits=["debian"] * 65)
