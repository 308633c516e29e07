"""The client commands of `dsec`."""

import json
import os
import signal
import subprocess
import time
import uuid

import pytest
from harness import tars
from harness.inside import sh, until_sleepers
from harness.node import binary, environment, run
from harness.timing import FOREVER, PATIENCE_S, eventually

PLATFORM_FAILED = 125


@pytest.fixture
def label(node):
    label = f"test={uuid.uuid4().hex}"
    yield label
    node.cli("stop", "--label", label)


def listed(node, *filters):
    return json.loads(node.cli("ps", "--json", *filters).stdout)


def test_run_passes_on_bytes_and_the_exit_code_and_leaves_nothing(node, label):
    script = r"printf 'A\377\000B'; echo err >&2; exit 3"
    done = node.cli(
        "run", "--label", label, "debian", "--", "sh", "-c", script, expect=3, text=False
    )
    assert (done.stdout, done.stderr) == (b"A\xff\0B", b"err\n")
    assert listed(node, "--label", label) == []


def test_run_does_not_cap_its_output(node):
    done = node.cli("run", "debian", "--", "head", "-c", "30M", "/dev/zero", text=False)
    assert len(done.stdout) == 30 << 20


def test_run_passes_stdin_only_when_asked(node):
    assert node.cli("run", "-i", "debian", "--", "cat", input="input").stdout == "input"
    assert node.cli("run", "debian", "--", "cat", input="input").stdout == ""


def test_run_takes_settings(node):
    settings = ["-e", "A=x=y z", "-w", "/job", "-u", "nobody", "--cpus", "1"]
    done = node.cli("run", *settings, "debian", "--", "sh", "-c", "echo $A $PWD $(id -un) $(nproc)")
    assert done.stdout == "x=y z /job nobody 1\n"


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["--timeout", "0.2", "debian", "--", "sleep", FOREVER], 137),
        (["--memory-mb", "32", "debian", "--", "python3", "-c", "b'a' * (1 << 30)"], 137),
        (["debian", "--", "no-such-program"], 127),
    ],
)
def test_run_reports_how_its_command_ended(node, arguments, code):
    assert node.cli("run", *arguments, expect=None).returncode == code


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["run", "absent", "--", "true"], PLATFORM_FAILED, "absent"),
        (["run", "-u", "stranger", "debian", "--", "true"], PLATFORM_FAILED, "stranger"),
        (["run", "--memory-mb", "1", "debian", "--", "true"], PLATFORM_FAILED, "memory"),
        (["exec", "0" * 32, "--", "true"], PLATFORM_FAILED, "0" * 32),
        (["cp", f"{'0' * 32}:/etc/passwd", "copy"], 1, "0" * 32),
        (["image", "rm", "absent"], 1, "absent"),
        (["image", "import", "absent.tar", "name"], 1, "absent.tar"),
    ],
)
def test_a_platform_error_names_its_cause(node, tmp_path, arguments, code, cause):
    done = node.cli(*arguments, expect=code, cwd=tmp_path)
    assert (done.stdout, cause in done.stderr) == ("", True), done


@pytest.mark.parametrize(
    ("arguments", "code"), [(["ps"], 1), (["run", "debian", "--", "true"], 125)]
)
def test_an_endpoint_with_no_node(site, tmp_path, arguments, code):
    endpoint = f"unix://{tmp_path}/none"
    done = run([binary(), *arguments], env={"DSEC_ENDPOINT": endpoint}, expect=code)
    assert f"{tmp_path}/none" in done.stderr


async def test_an_interrupted_run_stops_its_sandbox(node, client, label):
    async def none_left():
        return not await client.list(labels=labels)

    async def has_started():
        return (await sandbox.info()).state != "starting"

    labels = dict([label.split("=")])
    argv = [binary(), "run", "--label", label, "debian", "--", "sleep", FOREVER]
    with subprocess.Popen(argv, env=environment(DSEC_ENDPOINT=node.endpoint)) as cli:
        try:
            [sandbox] = await eventually(lambda: client.list(labels=labels), "the sandbox exists")
            await eventually(has_started, "it has started")
            await until_sleepers(sandbox, 1)
            cli.send_signal(signal.SIGINT)
            assert cli.wait(PATIENCE_S) in (128 + signal.SIGINT, -signal.SIGINT)
        finally:
            cli.kill()
    await eventually(none_left, "the sandbox has gone")


async def test_a_detached_sandbox_is_listed_used_and_stopped(node, client, label):
    settings = ["--label", label, "--memory-mb", "200"]
    id = node.cli("run", "-d", *settings, "debian", "--", "sleep", FOREVER).stdout.strip()
    await until_sleepers(await client.attach(id), 1)

    [info] = listed(node, "--label", label)
    assert (info["id"], info["image"], info["memory_limit_mb"]) == (id, "debian", 200)
    assert info["labels"] == dict([label.split("=")])
    [short] = node.cli("ps", "-q", "--label", label).stdout.split()
    assert id.startswith(short)
    assert id[:8] in node.cli("ps").stdout

    assert node.cli("exec", id[:8], "--", "hostname").stdout == "sandbox\n"
    node.cli("stop", id[:8])
    assert listed(node, "--label", label) == []


def test_exec_takes_settings(node, sandbox):
    settings = ["-i", "-e", "A=b", "-w", "/tmp", "-u", "nobody"]
    script = "echo $(cat) $A $PWD $(id -un); exit 9"
    done = node.cli("exec", *settings, sandbox.id, "--", "sh", "-c", script, input="in", expect=9)
    assert done.stdout == "in b /tmp nobody\n"
    node.cli("exec", "--timeout", "0.2", sandbox.id, "--", "sleep", FOREVER, expect=137)


async def test_an_ambiguous_prefix_is_refused(node, create):
    first_digits = [(await create()).id[0] for _ in range(17)]
    shared = max(first_digits, key=first_digits.count)
    node.cli("stop", shared, expect=1)
    assert len(listed(node)) >= 17


async def test_stop_takes_several_ids_or_a_label(node, create, label):
    ids = [(await create(labels=dict([label.split("=")]))).id for _ in range(4)]
    node.cli("stop", *ids[:2])
    assert {info["id"] for info in listed(node, "--label", label)} == set(ids[2:])
    node.cli("stop", "--label", label)
    assert listed(node, "--label", label) == []


async def test_cp_goes_into_a_folder_that_exists_and_otherwise_makes_it(node, sandbox, tmp_path):
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree" / "file").write_text("text")
    node.cli("cp", tmp_path / "tree", f"{sandbox.id}:/opt")
    node.cli("cp", tmp_path / "tree", f"{sandbox.id[:8]}:/renamed")
    assert await sh(sandbox, "cat /opt/tree/file /renamed/file") == "texttext"

    node.cli("cp", f"{sandbox.id}:/renamed", tmp_path)
    node.cli("cp", f"{sandbox.id}:/renamed/file", tmp_path / "single")
    assert (tmp_path / "renamed/file").read_text() == (tmp_path / "single").read_text() == "text"


def test_image_ls(node):
    images = {
        image["name"]: image for image in json.loads(node.cli("image", "ls", "--json").stdout)
    }
    assert len(images["debian"]["layers"]) == 1
    assert images["debian"]["size_bytes"] > images["debian"]["stored_bytes"] > 0
    assert "debian" in node.cli("image", "ls").stdout


def test_run_composes_a_workspace_and_toolkits(node, label, tmp_path):
    for part, paths in ("workspace", "abc"), ("kit1", "bc"), ("kit2", "c"):
        entries = [tars.file(path, f"{part} ".encode()) for path in paths]
        node.cli("image", "import", tars.write(tmp_path / part, entries), f"cli-{part}")
    parts = ["--workspace", "cli-workspace", "--toolkit", "cli-kit1", "--toolkit", "cli-kit2"]
    id = node.cli("run", "--detach", "--label", label, *parts, "debian").stdout.strip()
    assert node.cli("exec", id, "cat", "/a", "/b", "/c").stdout == "workspace kit1 kit2 "
    [info] = listed(node, "--label", label)
    assert (info["workspace"], info["toolkits"]) == ("cli-workspace", ["cli-kit1", "cli-kit2"])


def test_gc_with_no_node_drops_only_old_temporary_names(tmp_path):
    def image(*arguments, **options):
        return run([binary(), "image", "--store", tmp_path / "store", *arguments], **options)

    tar, recent = tars.write(tmp_path / "tar", [tars.file("a")]), f"_tmp/{int(time.time())}-a"
    for name in "kept", "_tmp/1000-a", recent:
        image("import", tar, name)
    assert image("gc").stdout.startswith("removed 0 layers")
    left = json.loads(image("ls", "--all", "--json").stdout)
    assert {image["name"] for image in left} == {"kept", recent}
    assert "needs a node" in image("pull", "kept", expect=1).stderr


async def test_an_import_through_the_node_keeps_its_settings(node, create, tmp_path):
    tar = tars.write(tmp_path / "root.tar", [tars.file("w/mine", b"text", 0o600, uid=7)])
    node.cli("image", "import", "-w", "/w", "-u", "8", tar, "settings")
    sandbox = await create("settings")
    with pytest.raises(PermissionError):
        await sandbox.read_file("mine")
    assert await sandbox.read_file("mine", user="7") == b"text"


def test_doctor_passes_a_host_that_runs_nodes(new_node):
    node = new_node()
    env = {"DSEC_ENDPOINT": node.endpoint, "DSEC_ROOT": node.root}
    assert "cgroup" in run(node.enclosure.command([binary(), "doctor"]), env=env).stdout
    checks = json.loads(run(node.enclosure.command([binary(), "doctor", "--json"]), env=env).stdout)
    assert checks and all(isinstance(check, dict) for check in checks)


@pytest.mark.skipif(os.path.exists("/run/dsec/dsec.sock"), reason="it would use this host's node")
def test_with_no_node_run_starts_its_own(site, new_node):
    place = new_node()
    place.root.mkdir()
    (place.root / "store").symlink_to(site.store)
    argv = place.enclosure.command(
        [binary(), "run", "debian", "--", "sh", "-c", "hostname; exit 3"]
    )
    done = run(argv, env={"DSEC_ROOT": place.root}, expect=3)
    assert (done.stdout, done.stderr) == ("sandbox\n", "")
    assert (place.enclosure.pids(), place.enclosure.descendants()) == (set(), [])
