"""Several sandboxes as one: their start, their networks and volumes, and their life."""

import asyncio
import pickle

import pytest
from harness.census import assert_returns_to, settled_census
from harness.groups import fetch
from harness.inside import sh, succeeds
from harness.network import assert_reach
from harness.timing import FOREVER, PATIENCE_S, eventually

from libdsec import InvalidArgument, KeyConflict, Overloaded, SandboxNotFound, StartFailed, sync

PAIR = """
    services:
      app: {<<: *idle, volumes: [data:/data], depends_on: {web: {condition: service_healthy}}}
      web: {<<: *server, volumes: [data:/data]}
    volumes: {data: }
"""


async def states(group):
    return {(await sandbox.info()).state for sandbox in group.services.values()}


@pytest.mark.lab
@pytest.mark.lab_ci
async def test_services_share_names_and_volumes(up):
    group = await up(PAIR, labels={"job": "a"})
    assert list(group) == ["web", "app"]
    assert await fetch(group["app"], "web", "WEB.", "db") == ["web", "web", "no-name"]
    await sh(group["app"], "echo shared >/data/file; echo own >/file")
    assert await sh(group["web"], "cat /data/file; ls /file || true") == "shared"
    info = await group["app"].info()
    assert (info.group, info.service, info.labels) == (group.id, "app", {"job": "a"})


async def test_each_starts_after_what_it_depends_on(up):
    group = await up(f"""
        x-logged: &logged {{image: debian, volumes: [log:/log]}}
        services:
          last:
            <<: *logged
            command: sh -c 'echo last >>/log/order; sleep {FOREVER}'
            depends_on: {{once: {{condition: service_completed_successfully}}}}
          once:
            <<: *logged
            command: sh -c 'sleep 0.3; echo once >>/log/order'
            depends_on: {{slow: {{condition: service_healthy}}}}
          slow:
            <<: *logged
            command: sh -c 'sleep 0.5; echo slow >>/log/order; exec sleep {FOREVER}'
            healthcheck: {{test: test -e /log/order, interval: 1h}}
        volumes: {{log: }}
    """)
    assert (await sh(group["last"], "cat /log/order")).split() == ["slow", "once", "last"]
    assert (await group["once"].info()).main_exit_code == 0


@pytest.mark.lab
async def test_a_service_reaches_only_those_on_its_networks(up):
    group = await up("""
        services:
          front: {<<: *idle, networks: [outer]}
          proxy: {<<: *server, networks: {outer: {aliases: [www]}, inner: }}
          db: {<<: *server, networks: {inner: {ipv4_address: 10.9.0.7}}, container_name: store}
          sidecar: {<<: *idle, network_mode: "service:proxy"}
          alone: {<<: *idle, network_mode: none}
        networks:
          outer:
          inner: {internal: true, ipam: {config: [{subnet: 10.9.0.0/24}]}}
    """)
    hosts = "www", "db", "10.9.0.7"
    assert await fetch(group["front"], *hosts) == ["proxy", "no-name", "closed"]
    assert await fetch(group["proxy"], *hosts, "store") == ["proxy", "db", "db", "db"]
    assert await fetch(group["sidecar"], "localhost", "db") == ["proxy", "db"]
    assert await fetch(group["alone"], *hosts) == ["no-name", "no-name", "closed"]
    assert await sh(group["alone"], "ls /sys/class/net 2>/dev/null || echo lo") == "lo"


async def test_two_groups_from_one_file_never_see_each_other(up):
    first, second = await up(PAIR), await up(PAIR)
    await sh(first["web"], "echo first >/etc/hostname; touch /data/mine")
    assert await fetch(first["app"], "web") + await fetch(second["app"], "web") == ["first", "web"]
    assert await sh(second["app"], "ls /data") == ""
    await second["web"].stop_processes()
    assert await fetch(second["app"], "web") == ["closed"]


async def test_nothing_leaves_but_by_its_rules(networked_node, project):
    path = project("""
        services:
          open: {<<: *idle, networks: [default, inner]}
          inside: {<<: *server, networks: [inner]}
        networks: {inner: {internal: true}}
    """)
    index, other = ["tcp index.test", "udp index.test"], ["tcp other.test"]
    async with networked_node.client() as client:
        async with await client.run_compose(path) as closed:
            await assert_reach(closed["open"], no_name=index, closed=["tcp 192.0.2.10"])
        async with await client.run_compose(path, network_rules={"index.test": True}) as group:
            await assert_reach(group["open"], open=index, no_name=other, closed=["tcp 192.0.2.1"])
            await assert_reach(group["inside"], no_name=index, closed=["tcp 192.0.2.10"])
            await group.set_network_rules({"other.test": True})
            await assert_reach(group["open"], open=other, no_name=index)
            await assert_reach(group["inside"], no_name=other)
            assert await fetch(group["open"], "inside") == ["inside"]


async def test_a_key_finds_its_group(up, name):
    first, again = await asyncio.gather(up(PAIR, key=name), up(PAIR, key=name))
    assert (first.id, first["web"].id) == (again.id, again["web"].id)
    with pytest.raises(KeyConflict):
        await up(PAIR.replace("app:", "other:"), key=name)


async def test_it_is_paused_and_resumed_as_one(up):
    group = await up(PAIR)
    await group.pause()
    assert await states(group) == {"paused"}
    assert await fetch(group["app"], "web") == ["web"]
    assert await states(group) == {"running"}


@pytest.mark.lab
async def test_a_fork_has_its_files_and_volumes_and_a_network_of_its_own(up):
    group = await up(PAIR)
    await sh(group["app"], "echo before | tee /data/file >/file")
    first, second = await group.fork(2)
    async with first, second:
        await sh(first["web"], "echo first | tee /etc/hostname >>/data/file")
        assert await sh(first["app"], "cat /file /data/file") == "before\nbefore\nfirst"
        for other in second, group:
            assert await sh(other["app"], "cat /data/file") == "before"
            assert await fetch(other["app"], "web") == ["web"]
    with pytest.raises(InvalidArgument, match="forked with its group"):
        await group["app"].fork(1)


async def test_it_is_stopped_as_one(up):
    group = await up(PAIR)
    await group["web"].stop()
    with pytest.raises(SandboxNotFound):
        await group["app"].run(["true"])


async def test_a_command_that_a_stop_cuts_off_from_its_service_has_no_result(up):
    group = await up(f"""
        services:
          db: *server
          grader:
            image: debian
            command: "sh -c 'trap : TERM; sleep {FOREVER}'"
            stop_grace_period: 2s
    """)
    script = "touch /began; while (: </dev/tcp/db/80); do sleep 0.02; done"
    grading = asyncio.create_task(group["grader"].run_shell(script))
    await sh(group["grader"], "until [ -e /began ]; do sleep 0.02; done")
    await group.stop()
    with pytest.raises(SandboxNotFound):
        await grading


async def test_a_call_in_any_service_keeps_all_from_expiring(up, client, name):
    group = await up(PAIR, ttl_running_stop=1, labels={"test": name})
    await group["app"].run(["sleep", "2"])
    assert await fetch(group["app"], "web") == ["web"]

    async def has_gone():
        return not await client.list(labels={"test": name})

    await eventually(has_gone, "the group has expired")


async def test_it_outlasts_the_engine_and_leaves_nothing(new_node, project):
    node = new_node().start()
    async with node.client() as client:
        await (await client.run_compose(project(PAIR))).stop()
        node.kill_engine()
        await (await client.run_compose(project(PAIR))).stop()
        before = await settled_census(node)
        group = await client.run_compose(project(PAIR), key="k")
        await group.pause()
        node.kill_engine()
        assert (await client.run_compose(project(PAIR), key="k")).id == group.id
        found = await client.attach_group(group["web"].id)
        assert await fetch(found["app"], "web") == ["web"]
        [copy] = await found.fork(1)
        await copy.stop()
        await group.stop()
        assert await client.list() == []
        # It unmounts the fork's layers, which are idle now.
        node.cli("image", "gc")
        await assert_returns_to(before, node)


async def test_it_is_admitted_whole_or_not_at_all(new_node, project):
    async with new_node(max_sandboxes=3).start().client() as client:
        first = await client.run_compose(project(PAIR))
        with pytest.raises(Overloaded):
            await client.run_compose(project(PAIR), timeout=0.3)
        assert {(await each.info()).group for each in await client.list()} == {first.id}
        waiting = asyncio.create_task(client.run_compose(project(PAIR), PATIENCE_S))
        await first.stop()
        assert await states(await waiting) == {"running"}


@pytest.mark.parametrize(
    ("service", "timeout", "reason"),
    [
        (
            "command: sh -c 'echo no config >&2; exit 2'",
            PATIENCE_S,
            "exited with code 2(.|\n)*no config",
        ),
        (
            f"command: sh -c 'echo waiting; sleep {FOREVER}', "
            "healthcheck: {test: echo refused; false, interval: 50ms, retries: 2}",
            PATIENCE_S,
            "did not get healthy(.|\n)*refused(.|\n)*waiting",
        ),
        (
            f"command: sh -c 'echo waiting; sleep {FOREVER}', healthcheck: {{test: 'false'}}",
            3,
            "was not ready within the timeout(.|\n)*waiting",
        ),
    ],
)
async def test_one_that_fails_to_start_says_why_and_leaves_nothing(
    node, client, up, service, timeout, reason
):
    await (await up(PAIR)).stop()
    before = await settled_census(node)
    text = f"services:\n  fine: *idle\n  db: {{image: debian, {service}}}\n"
    with pytest.raises(StartFailed, match=f"compose.yaml:8:3: service 'db': it {reason}") as raised:
        await up(text, timeout=timeout)
    assert raised.value.blame == "caller"
    await assert_returns_to(before, node)


async def test_a_slow_dependency_does_not_make_a_failure_the_platforms(up):
    text = """
        services:
          slow: {image: debian, command: sleep 2.5}
          late:
            <<: *idle
            healthcheck: {test: "false"}
            depends_on: {slow: {condition: service_completed_successfully}}
    """
    with pytest.raises(StartFailed, match="was not ready"):
        await up(text, timeout=4)


async def test_volumes_have_a_limit(up):
    group = await up(PAIR, volume_limit_mb=16)
    assert not await succeeds(group["app"], "head -c 32M /dev/zero >/data/file")
    await sh(group["app"], "head -c 32M /dev/zero >/file; rm /data/file; echo x >/data/file")


def test_without_await_and_from_the_command_line(node, project):
    id = node.cli("compose", project(PAIR)).stdout.strip()
    assert f"(web of {id[:12]})" in node.cli("ps").stdout
    with sync.DSecClient(node.endpoint) as client, client.attach_group(id) as group:
        assert pickle.loads(pickle.dumps(group))["app"].run(["hostname"]).text == "app\n"
    assert id[:12] not in node.cli("ps").stdout
