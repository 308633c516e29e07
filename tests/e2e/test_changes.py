"""The list of the files that a sandbox has changed."""

import json
import os
import random
import stat

import pytest
from harness.inside import sh

from libdsec import ResultExpired

TREE = "mkdir -p /t/{kept,moved/in,emptied/in}; touch /t/{kept,moved/in,emptied/in}/{a,b,c}"
FIND = r"find /t -printf '%p %y %m %s %T@\n'"


def differences(changes):
    return {file.path: file.difference for file in changes.files}


async def test_changes_are_listed_before_and_after_the_end(client, create):
    sandbox = await create()
    assert (await sandbox.changes()).files == ()
    await sh(
        sandbox,
        r"""
        echo 12345 >/new; mkdir -p /made/deep; ln -s /etc /made/deep/link
        echo x >>/etc/debian_version; sed -i s/root/r/ /etc/shadow; chmod 700 /mnt; rm /bin/yes
        touch /tmp/gone $'/tmp/\xff<b>'; rm /tmp/gone; echo x >/dev/shm/x; echo x >>/etc/hosts
        """,
    )
    expected = {
        **dict.fromkeys(["/new", "/made", "/made/deep", "/made/deep/link"], "added"),
        os.fsdecode(b"/tmp/\xff<b>"): "added",
        **dict.fromkeys(["/etc/debian_version", "/etc/shadow", "/mnt"], "modified"),
        "/usr/bin/yes": "deleted",
    }
    live = await sandbox.changes()
    assert (differences(live), live.abridged) == (expected, False)
    [new] = [file for file in live.files if file.path == "/new"]
    assert (new.size_bytes, stat.S_ISREG(new.mode)) == (6, True)

    await sandbox.pause()
    assert await sandbox.changes() == live
    assert (await sandbox.info()).state == "paused"
    await sh(sandbox, "touch /last")
    await sandbox.stop()
    assert differences(await client.changes(sandbox.id)) == expected | {"/last": "added"}


@pytest.mark.containers_only
@pytest.mark.parametrize("seed", range(8))
async def test_the_list_is_what_a_comparison_of_all_files_gives(create, seed):
    maker = await create()
    await sh(maker, TREE)
    sandbox = await create(await maker.pack_diff(f"tree-{maker.id}"))

    async def files():
        lines = [line.split() for line in (await sh(sandbox, FIND)).splitlines()]
        return {path: rest[:2] if rest[0] == "d" else rest for path, *rest in lines}

    choices, before = random.Random(seed), await files()
    for number in range(12):
        now = sorted(set(await files()) - {"/t"}) or ["/t/x"]
        old, other = (
            choices.choice(now),
            choices.choice([*now, *sorted(before)[1:], f"/t/{number}"]),
        )
        scripts = [f"mv -T {old} {other}"] * 3 + [f"rm -r {old}; mkdir {old}", f"rm -r {old}"]
        await sandbox.run_shell(choices.choice([*scripts, f"echo >>{other}", f"mkdir {other}"]))
    after, listed = await files(), differences(await sandbox.changes())

    def has_parent_now(path):
        return after.get(os.path.dirname(path), "-")[0] == "d"

    def those(difference):
        return {path for path in listed if listed[path] == difference}

    assert those("added") == set(after) - set(before)
    assert those("deleted") == set(filter(has_parent_now, set(before) - set(after)))
    # A file that was moved away and back counts too.
    both = set(before) & set(after)
    assert {path for path in both if before[path] != after[path]} <= those("modified") <= both


@pytest.mark.containers_only
async def test_many_files_do_not_hide_the_one_that_matters(new_node, launch):
    node = new_node().start()
    async with node.client() as client:
        sandbox = await launch(client)
        script = """
            mkdir -p /app/{flat,node_modules/{1..60}}; cd /app; touch main.js flat/{1..6000}
            for folder in node_modules/*; do touch $folder/{1..200}; done
        """
        await sh(sandbox, script)
        await sandbox.stop()
        changes = await sandbox.changes()
        files = {file.path: file for file in changes.files}
        assert (len(files), changes.abridged, "/app/main.js" in files) == (10_000, True, True)
        assert (files["/app/flat"].abridged, "/app/flat/1" in files) == (True, False)
        assert not files["/app/node_modules"].abridged

        node.stop()
        node.start()
        assert await sandbox.changes() == changes
        (node.root / "journal/steps" / sandbox.id / "0.output").unlink()
        with pytest.raises(ResultExpired, match="does not know what"):
            await sandbox.changes()


@pytest.mark.containers_only
async def test_diff_and_commit(node, create):
    sandbox = await create()
    await sh(sandbox, r"mkdir /out; echo 1 >$'/out/a\e[2J\nD b'; echo >>/etc/passwd; rm /bin/yes")
    short, name = sandbox.id[:12], f"committed-{sandbox.id}"
    assert node.cli("commit", short, name).stdout == f"{name}\n"
    assert node.cli("run", name, "sh", "-c", "cat /out/*; test ! -e /bin/yes").stdout == "1\n"
    node.cli("commit", "--path=/out", short, name)
    node.cli("run", "--workspace", name, "debian", "test", "-e", "/bin/yes", "-a", "-e", "/out")
    await sandbox.stop()
    shown = ["C /etc/passwd", "A /out", r"A /out/a\x1b[2J\nD b", "D /usr/bin/yes"]
    assert node.cli("diff", short).stdout.splitlines() == shown
    lines = node.cli("diff", "--json", short).stdout.splitlines()
    assert json.loads(lines[2])["path"] == "/out/a\x1b[2J\nD b"
