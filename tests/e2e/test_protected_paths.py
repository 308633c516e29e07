"""`protected_paths` binds every command, root's too, and not the trainer's calls on files."""

import asyncio
import json
from pathlib import Path

import pytest
from harness.inside import errors_of, sh, succeeds
from harness.node import run
from harness.timing import eventually

from libdsec import FileError, InvalidArgument

pytestmark = pytest.mark.lab

PROFILES = Path("/sys/kernel/security/apparmor/profiles")
needs_apparmor = pytest.mark.skipif(
    not PROFILES.exists(), reason="this kernel has no AppArmor; the lab's has"
)

TASK = {"/task/tests": "read_only", "/task/answers": "unreadable"}


@pytest.fixture
async def guarded(create):
    sandbox = await create(protected_paths=TASK)
    await sandbox.write_file("/task/tests/test.py", "the tests")
    await sandbox.write_file("/task/answers/key", "the key")
    yield sandbox
    assert await sandbox.read_file("/task/tests/test.py") == b"the tests"
    assert await sandbox.read_file("/task/answers/key") == b"the key"


async def assert_all_fail(sandbox, calls):
    outcomes = await errors_of(sandbox, calls)
    assert "ok" not in outcomes.values(), outcomes


async def test_root_cannot_change_what_is_read_only(create, guarded):
    assert await sh(guarded, "ls /task/tests; cat /task/tests/test.py") == "test.py\nthe tests"
    file = "'/task/tests/test.py'"
    await assert_all_fail(
        guarded,
        [
            f"open({file}, 'a')",
            f"open('/proc/self/fd/%d' % os.open({file}, os.O_RDONLY), 'a')",
            f"os.truncate({file}, 0)",
            f"os.chmod({file}, 0)",
            f"os.chown({file}, 1, 1)",
            f"os.utime({file})",
            f"os.setxattr({file}, 'user.mark', b'')",
            f"os.remove({file})",
            f"os.link({file}, '/task/alias')",
            "open('/task/tests/conftest.py', 'x')",
            "os.rename('/task/tests', '/task/old')",
            "os.rename('/task', '/old')",
            "name = ctypes.create_string_buffer(b'/task/tests'); call(166, ctypes.addressof(name))",
        ],
    )
    await sh(await create(), "mkdir -p /task/tests; touch /task/tests/test.py")


@pytest.mark.lab_ci
async def test_root_cannot_read_what_is_unreadable(guarded):
    await assert_all_fail(
        guarded,
        [
            "open('/task/answers/key')",
            "os.stat('/task/answers/key')",
            "os.listdir('/task/answers')",
            "os.chmod('/task/answers', 0o777)",
            "open('/proc/self/root/task/answers/key')",
            "os.chroot('/tmp'); open('../../task/answers/key')",
        ],
    )
    assert (await guarded.run_shell("find / /proc/*/{cwd,root}/ /dev -xdev -name key")).text == ""
    async with guarded.session() as shell:
        assert (await shell.run_shell("cat /task/answers/key")).exit_code == 1


async def test_all_around_them_works_as_ever(guarded):
    await sh(guarded, "mkdir /task/src; touch /task/a; ln /task/a /tmp/b; chmod 700 /task")
    calls = ["os.rename('/task/src', '/tmp/src')", "os.rename('/tmp/b', '/task/c')"]
    assert set((await errors_of(guarded, calls)).values()) == {"ok"}
    async with await guarded.start(["tty"], pty=True) as process:
        assert (await process.wait()).exit_code == 0


async def test_the_trainers_calls_reach_them(guarded, tmp_path):
    (tmp_path / "in" / "deep").mkdir(parents=True)
    (tmp_path / "in" / "deep" / "file").write_text("uploaded")
    for folder in TASK:
        await guarded.upload(tmp_path / "in", f"{folder}/more")
        await guarded.download(folder, tmp_path / Path(folder).name)
        assert (tmp_path / Path(folder).name / "more/deep/file").read_text() == "uploaded"
    assert await sh(guarded, "cat /task/tests/more/deep/file") == "uploaded"

    # What is around a protected path comes whole, too.
    await guarded.download("/task", tmp_path / "all")
    assert (tmp_path / "all/answers/key").read_text() == "the key"


async def test_a_planted_link_does_not_turn_the_trainers_call_on_them(guarded):
    await sh(guarded, "ln -s /task/answers/key /tmp/out; ln -s ../task/tests /tmp/folder")
    with pytest.raises(FileError):
        await guarded.read_file("/tmp/out")
    with pytest.raises(FileError):
        await guarded.write_file("/tmp/folder/test.py", "planted")
    await sh(guarded, "echo own >/tmp/file; ln -s file /tmp/link")
    assert await guarded.read_file("/tmp/link") == b"own\n"


async def test_a_call_under_way_shows_commands_nothing(guarded):
    look = "until [ -e /done ]; do cat /proc/*/{root,cwd}/task/answers/key /proc/*/fd/*/key; done"
    looking = asyncio.create_task(guarded.run_shell(f"{look} 2>/dev/null"))
    for _ in range(10):
        await guarded.write_file("/task/answers/large", bytes(4 << 20))
    await guarded.write_file("/done", b"")
    assert (await looking).stdout == b""


@pytest.mark.parametrize("protection", ["read_only", "unreadable"])
async def test_a_file_is_protected_whether_the_image_has_it_or_not(create, protection, tmp_path):
    paths = ["/etc/debian_version", "/new/written", "/new/uploaded"]
    sandbox = await create(protected_paths=dict.fromkeys(paths, protection))
    for text in "first", "second":
        (tmp_path / "file").write_text(text)
        await sandbox.upload(tmp_path / "file", paths[2])
        for path in paths[:2]:
            await sandbox.write_file(path, text)
        for path in paths:
            shown = (await sandbox.run(["cat", path])).text
            assert shown == (text if protection == "read_only" else "")
            calls = ["open(%r, 'w')", "os.remove(%r)", "os.rename(%r, '/tmp/moved')"]
            await assert_all_fail(sandbox, [call % path for call in calls])
            assert await sandbox.read_file(path) == text.encode()
    assert await sh(sandbox, "ls -A /new") == "uploaded\nwritten"


async def test_a_link_on_the_way_is_followed_and_held(create):
    sandbox = await create(protected_paths=["/bin/cat"])
    calls = ["open('/usr/bin/cat', 'a')", "os.remove('/bin')", "os.rename('/usr', '/old')"]
    await assert_all_fail(sandbox, calls)
    await sh(sandbox, "touch /bin/other; /bin/cat /bin/other")


async def test_the_stricter_of_nested_paths_holds(create):
    nested = {"/a": "read_only", "/a/b": "unreadable", "/a/b/c": "read_only"}
    sandbox = await create(protected_paths=nested)
    for path in "/a/file", "/a/b/file", "/a/b/c/file":
        await sandbox.write_file(path, path)
    assert (await sandbox.run_shell("cat /a/file /a/b/file /a/b/c/file")).text == "/a/file"


async def test_all_of_the_root_can_be_read_only(create):
    sandbox = await create(protected_paths=["/"], workdir="/job")
    await sandbox.write_file("/job/file", "given")
    assert await sh(sandbox, "cat file; touch /dev/shm/scratch") == "given"
    assert not await succeeds(sandbox, "touch /tmp/file")


async def test_odd_names_and_as_many_as_are_allowed(create):
    odd = ['/a "b",\n*', "/{c,d}[e]\\ é", "//f/./g/"]
    sandbox = await create(protected_paths=[*odd, *(f"/many/{number}" for number in range(253))])
    await assert_all_fail(sandbox, [f"os.mkdir({path + '/x'!r})" for path in [*odd, "/many/252"]])
    await sh(sandbox, r"""mkdir /ce /many/253 $'/a "b",\nx'""")


async def test_a_fork_has_the_files_and_the_rules(guarded):
    [copy] = await guarded.fork(1)
    async with copy:
        assert (await copy.info()).protected_paths == TASK
        assert await copy.read_file("/task/answers/key") == b"the key"
        assert not await succeeds(copy, "cat /task/answers/key || rm /task/tests/test.py")


async def test_they_hold_through_a_pause_and_a_new_engine(new_node, launch):
    node = new_node().start()
    async with node.client() as client:
        sandbox = await launch(client, protected_paths=TASK)
        await sandbox.pause()
        node.kill_engine()
        await sandbox.write_file("/task/answers/key", "the key")
        assert not await succeeds(sandbox, "cat /task/answers/key")
        assert (await sandbox.info()).protected_paths == TASK


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"protected_paths": "/tests"}, "a list of str"),
        ({"protected_paths": {"/tests": "secret"}}, "'unreadable'"),
        ({"protected_paths": ["tests"]}, "absolute"),
        ({"protected_paths": ["/a/../b"]}, r"'\.\.'"),
        ({"protected_paths": ["/proc/1"]}, "/proc"),
        ({"protected_paths": ["/etc/passwd/x"]}, "Not a directory"),
        ({"protected_paths": {"/": "unreadable"}}, "no command could run"),
        ({"protected_paths": {"/a": "unreadable"}, "workdir": "/a/b"}, "workdir"),
        ({"protected_paths": [f"/{number}" for number in range(257)]}, "256"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_what_cannot_be_protected_is_refused(create, keywords, cause):
    with pytest.raises(InvalidArgument, match=cause):
        await create(**keywords)


async def test_the_command_line_takes_them(node, client):
    flags = "--read-only-path", "/etc", "--unreadable-path", "/root"
    script = "touch /etc/x || ls /root || echo neither"
    assert node.cli("run", *flags, "debian", "sh", "-c", script).stdout == "neither\n"
    id = node.cli("run", "--detach", *flags, "debian").stdout.strip()
    async with await client.attach(id):
        [listed] = [
            each for each in json.loads(node.cli("ps", "--json").stdout) if each["id"] == id
        ]
    assert listed["protected_paths"] == {"/etc": "read_only", "/root": "unreadable"}


@needs_apparmor
@pytest.mark.lab_ci
@pytest.mark.containers_only
async def test_commands_run_under_a_profile_that_goes_with_the_sandbox(create):
    sandbox, plain = await create(protected_paths=TASK), await create()
    label = "cat /proc/self/attr/apparmor/current"
    assert await sh(sandbox, label) == f"dsec-{sandbox.id} (enforce)"
    assert await sh(plain, label) == "unconfined"
    assert not await succeeds(sandbox, "echo changeprofile unconfined >/proc/self/attr/current")
    await sandbox.stop()
    assert sandbox.id not in PROFILES.read_text()


@needs_apparmor
@pytest.mark.lab_ci
@pytest.mark.containers_only
async def test_the_profile_holds_without_the_mounts(node, create):
    sandbox = await create(protected_paths={"/etc": "read_only", "/var/lib": "unreadable"})
    confined = ["aa-exec", "--profile", f"dsec-{sandbox.id}", "--"]
    # In another sandbox's tree, which has no covers.
    before = set(node.agents())
    await create()
    [other] = set(node.agents()) - before
    enter = ["nsenter", f"--target={other}", "--mount", "--root", "--wd"]
    script = "touch /tmp/x && echo open; touch /etc/x || echo read-only; ls /var/lib || echo closed"
    printed = run([*confined, *enter, "sh", "-c", script]).stdout
    assert printed.split() == ["open", "read-only", "closed"]


@needs_apparmor
@pytest.mark.containers_only
async def test_a_killed_nodes_profiles_are_removed_by_the_next(new_node, launch):
    node = new_node().start()
    async with node.client() as client:
        id = (await launch(client, protected_paths=TASK)).id
    node.kill_all()
    assert id in PROFILES.read_text()
    node.start()
    await eventually(lambda: id not in PROFILES.read_text(), "the profile is removed")
