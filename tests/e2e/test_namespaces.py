"""`allow_namespaces`: programs may make user namespaces, and every wall still holds."""

import pytest
from harness.inside import errors_of, sh, succeeds
from harness.network import INDEX, assert_reach
from harness.stores import import_layer

from libdsec import DSecContainerRunArgs


async def test_they_are_refused_by_default(create):
    assert not await succeeds(await create(), "unshare --user true")


@pytest.mark.parametrize("user", ["root", "nobody"])
@pytest.mark.lab
async def test_a_program_gets_namespaces_of_its_own(create, user):
    sandbox = await create(allow_namespaces=True)
    script = "hostname inner; echo $(id -u) $$ $(hostname)"
    inner = f"unshare --map-root-user --net --uts --pid --fork sh -ec '{script}'"
    assert await sh(sandbox, f"{inner}; hostname", user=user) == "0 1 inner\nsandbox"
    assert (await sandbox.info()).allow_namespaces


@pytest.mark.lab
async def test_the_sandboxs_own_mounts_and_masks_stay(create):
    sandbox = await create(allow_namespaces=True)
    for script in "--mount true", "mount -t tmpfs none /mnt", "umount /proc/kallsyms":
        assert not await succeeds(sandbox, f"unshare --map-root-user {script}")
    bpf, io_uring = "call(321, 0, 0, 0)", "call(425, 0, 0)"
    errors = await errors_of(sandbox, [bpf, io_uring], setup="call(272, 0x10000000)")
    assert errors == await errors_of(await create(), [bpf, io_uring])


@pytest.mark.lab
async def test_protected_paths_hold(create):
    paths = {"/etc/hostname": "read_only", "/usr/share/misc": "unreadable"}
    sandbox = await create(allow_namespaces=True, protected_paths=paths)
    await sandbox.write_file("/usr/share/misc/answer", "42")
    await sh(sandbox, "unshare --map-root-user --net --pid --fork true")
    for script in "sh -c 'echo >/etc/hostname'", "cat /usr/share/misc/answer":
        assert not await succeeds(sandbox, f"unshare --map-root-user {script}")


@pytest.mark.lab
async def test_the_network_filter_holds(networked_node):
    args = DSecContainerRunArgs("debian", allow_namespaces=True, network_rules={INDEX: True})
    async with networked_node.client() as client, await client.run_container(args) as sandbox:
        # An outer user namespace owns the sandbox's network, so the inner root has no say in it.
        raw = "python3 -c 'import socket; socket.socket(socket.AF_INET, socket.SOCK_RAW, 1)'"
        assert not await succeeds(sandbox, f"unshare --map-root-user {raw}")
        wrapper = '#!/bin/sh\nexec unshare --map-root-user /usr/bin/python3 "$@"'
        await sandbox.write_file("/usr/local/bin/python3", wrapper, mode=0o755)
        await assert_reach(
            sandbox, open=[f"tcp {INDEX}"], closed=["tcp 192.0.2.200", "tcp 192.0.2.1"]
        )


@pytest.mark.slow
async def test_chromium_runs_with_its_own_sandbox(node, create):
    import_layer(node, "browser")
    page = "data:text/html,<script>document.write(6 * 7)</script>"
    argv = [
        "/usr/lib/chromium/chromium",
        "--headless",
        "--user-data-dir=/tmp/p",
        "--dump-dom",
        page,
    ]
    options = {"toolkits": ["browser"], "init_user": "nobody", "env": {"HOME": "/tmp"}}
    refused = await (await create(**options)).run(argv)
    assert b"No usable sandbox" in refused.stderr
    for paths in [], ["/etc"]:
        sandbox = await create(allow_namespaces=True, protected_paths=paths, **options)
        result = await sandbox.run(argv)
        assert "<body>42</body>" in result.text, result.stderr
