"""A value that cannot go on the wire is refused by name, before any connection is made."""

import pytest

from libdsec import DSecClient, DSecContainerRunArgs, InvalidArgument, Sandbox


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
    ],
    ids=lambda value: ascii(value)[:20],
)
async def test_a_bad_field_of_a_container(client, field, value):
    args = DSecContainerRunArgs(**{"container_image": "debian", field: value})
    with pytest.raises(InvalidArgument, match=f"^{field} must be"):
        await client.run_container(args)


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
        ("path", lambda sandbox: sandbox.read_file(None)),
        ("data", lambda sandbox: sandbox.write_file("a", 3)),
        ("mode", lambda sandbox: sandbox.write_file("a", b"", mode=-1)),
        ("local", lambda sandbox: sandbox.upload(3, "a")),
        ("max_bytes", lambda sandbox: sandbox.download("a", "b", max_bytes=None)),
    ],
)
async def test_a_bad_argument_of_a_call(sandbox, field, call):
    with pytest.raises(InvalidArgument, match=f"^{field} must be"):
        await call(sandbox)


async def test_a_refusal_does_not_show_the_values(sandbox):
    with pytest.raises(InvalidArgument) as raised:
        await sandbox.run(["ls"], env={"KEY": b"hunter2"})
    assert "hunter2" not in str(raised.value)


async def test_uploading_what_is_not_there(sandbox, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        await sandbox.upload(tmp_path / "absent", "/copy")
