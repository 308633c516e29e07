"""A value that cannot go on the wire is refused by name, before any connection is made."""

from dataclasses import dataclass, fields

import pytest

from libdsec import (
    DSecClient,
    DSecContainerRunArgs,
    DSecFnCallArgs,
    DSecFullVMRunArgs,
    DSecMicroVMRunArgs,
    InvalidArgument,
    RunArgs,
    Sandbox,
    Unavailable,
)


@pytest.fixture
def client(tmp_path):
    return DSecClient(f"unix://{tmp_path}/none")


@pytest.fixture
def sandbox(client):
    return Sandbox(client._channel, "0" * 32)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("container_image", None),
        ("memory_limit_mb", "4096"),
        ("memory_limit_mb", 1.5),
        ("memory_limit_mb", 1 << 63),
        ("cpu_cores_limit", "2"),
        ("cpu_cores_limit", 10**400),
        ("ttl_running_stop", []),
        ("network_rules", ["pypi"]),
        ("network_rules", {"pypi": "yes"}),
        ("init_user", 1000),
        ("env", {"A": 1}),
        ("workdir", "\udcff"),
        ("labels", "a=b"),
        ("disk_limit_mb", -(1 << 64)),
        ("pids_limit", {}),
        ("ttl_paused_stop", "1"),
        ("latency_sensitive", "yes"),
        ("worker", 1),
    ],
    ids=lambda value: ascii(value)[:20],
)
async def test_a_bad_field_of_a_container(client, field, value):
    args = DSecContainerRunArgs(**{"container_image": "debian", field: value})
    with pytest.raises(InvalidArgument, match=f"^{field} must be"):
        await client.run_container(args)


@pytest.mark.parametrize(
    ("run", "kind", "image"),
    [
        (DSecClient.run_container, DSecContainerRunArgs, "container_image"),
        (DSecClient.run_microvm, DSecMicroVMRunArgs, "container_image"),
        (DSecClient.run_fullvm, DSecFullVMRunArgs, "vm_image"),
        (DSecClient.run_sandbox, DSecMicroVMRunArgs, "container_image"),
    ],
)
async def test_every_option_is_read_and_refused_by_its_name(client, run, kind, image):
    for field in fields(kind):
        with pytest.raises(InvalidArgument, match=f"^{field.name} must be"):
            await run(client, kind(**{image: "debian", field.name: object()}))


@pytest.mark.parametrize("args", ["debian", RunArgs()])
async def test_run_sandbox_needs_the_arguments_of_a_backend(client, args):
    with pytest.raises(InvalidArgument, match=r"^args must be a DSec"):
        await client.run_sandbox(args)


async def test_the_fields_of_a_users_subclass_are_no_options(client):
    @dataclass(frozen=True)
    class Task(DSecContainerRunArgs):
        attempt: int = 1
        reward: float = 0

    with pytest.raises(Unavailable, match="no node is running"):
        await client.run_container(Task("debian"))


@pytest.mark.parametrize(
    ("field", "call"),
    [
        ("argv", lambda sandbox: sandbox.run("ls -l")),
        ("argv", lambda sandbox: sandbox.run(["sleep", 1])),
        ("script", lambda sandbox: sandbox.run_shell(["ls"])),
        ("timeout", lambda sandbox: sandbox.run(["ls"], timeout="1")),
        ("stdin", lambda sandbox: sandbox.run(["cat"], stdin=3)),
        ("stdin", lambda sandbox: sandbox.start(["cat"], stdin=b"input")),
        ("cwd", lambda sandbox: sandbox.run(["ls"], cwd=3)),
        ("user", lambda sandbox: sandbox.run(["ls"], user=0)),
        ("max_output_bytes", lambda sandbox: sandbox.run(["ls"], max_output_bytes=None)),
        ("max_output_bytes", lambda sandbox: sandbox.start(["ls"], max_output_bytes=-1)),
        ("key", lambda sandbox: sandbox.run(["ls"], key=7)),
        ("key", lambda sandbox: sandbox.session(key=b"shell")),
        ("path", lambda sandbox: sandbox.read_file(None)),
        ("data", lambda sandbox: sandbox.write_file("a", 3)),
        ("mode", lambda sandbox: sandbox.write_file("a", b"", mode=-1)),
        ("local", lambda sandbox: sandbox.upload(3, "a")),
        ("max_bytes", lambda sandbox: sandbox.download("a", "b", max_bytes=None)),
        ("pty", lambda sandbox: sandbox.start(["ls"], pty=(24, -1))),
        ("pty", lambda sandbox: sandbox.start(["ls"], pty=None)),
        ("env", lambda sandbox: sandbox.session(env=["A"])),
        ("port", lambda sandbox: sandbox.http(0, "GET", "/")),
        ("port", lambda sandbox: sandbox.http(65536, "GET", "/")),
        ("port", lambda sandbox: sandbox.http("80\r\n", "GET", "/")),
        ("path", lambda sandbox: sandbox.http(80, "GET", "http://localhost/")),
        ("headers", lambda sandbox: sandbox.http(80, "GET", "/", headers={"A": 1})),
        ("timeout", lambda sandbox: sandbox.http(80, "GET", "/", timeout=float("nan"))),
        ("max_bytes", lambda sandbox: sandbox.http(80, "GET", "/", max_bytes=-1)),
    ],
)
async def test_a_bad_argument_of_a_call(sandbox, field, call):
    with pytest.raises(InvalidArgument, match=f"^{field} must be"):
        await call(sandbox)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("code", b"pass"),
        ("language", None),
        ("stdin", 3),
        ("files", ["a"]),
        ("files", {1: b""}),
        ("files", {"a": None}),
        ("files", dict.fromkeys(map(str, range(4097)), b"")),
        ("files", dict.fromkeys(map(str, range(129)), bytes(1 << 20))),
        ("fetch_files", "a"),
        ("queue_timeout", "1"),
        ("max_output_bytes", 1 << 40),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
async def test_a_bad_field_of_a_function_call(client, field, value):
    args = DSecFnCallArgs(**{"container_image": "debian", "code": "pass", field: value})
    with pytest.raises(InvalidArgument, match=field):
        await client.run_fncall(args)


@pytest.mark.parametrize(
    "change",
    [
        {"method": "GET /other"},
        {"path": "/a b"},
        {"path": "/a\r\nB: c"},
        {"path": "/é"},
        {"headers": {"A": "hunter2\r\nB: c"}},
        {"headers": {"A": "hunter2é"}},
        {"headers": {"A\r\nB": "c"}},
        {"headers": {"content-length": "1"}},
        {"headers": {"Transfer-Encoding": "chunked"}},
        {"json": {"a"}},
        {"json": 1, "body": "1"},
    ],
    ids=ascii,
)
async def test_text_cannot_change_the_shape_of_an_http_request(sandbox, change):
    with pytest.raises(InvalidArgument) as raised:
        await sandbox.http(**{"port": 80, "method": "GET", "path": "/"} | change)
    assert "hunter2" not in str(raised.value)


async def test_a_refusal_does_not_show_the_values(sandbox):
    with pytest.raises(InvalidArgument) as raised:
        await sandbox.run(["ls"], env={"KEY": b"hunter2"})
    assert "hunter2" not in str(raised.value)


async def test_uploading_what_is_not_there(sandbox, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        await sandbox.upload(tmp_path / "absent", "/copy")
