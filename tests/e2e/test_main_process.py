"""What a sandbox runs by itself: an entrypoint, with a command."""

import pytest
from harness.inside import sh, sleepers
from harness.timing import FOREVER, PATIENCE_S, eventually

from libdsec import DSecContainerRunArgs, HealthCheck, InvalidArgument

MIB = 1 << 20
WITH_ENTRYPOINT = """
    FROM debian
    ENTRYPOINT ["sh", "-c", "touch /ready; exec \\"$@\\"", "--"]
    CMD ["echo", "usual"]
"""


def script(text):
    return {"command": ["sh", "-c", text]}


@pytest.mark.parametrize(
    ("options", "logs", "is_ready"),
    [
        ({}, b"usual\n", True),
        ({"command": ["echo", "mine"]}, b"mine\n", True),
        ({"entrypoint": ["echo", "own"]}, b"own\n", False),
        ({"entrypoint": [], "command": []}, b"usual\n", False),
    ],
)
async def test_what_runs_is_as_under_docker(build, create, name, options, logs, is_ready):
    await build(WITH_ENTRYPOINT)
    sandbox = await create(name, **options)
    assert (await sandbox.wait(PATIENCE_S), await sandbox.logs()) == (0, logs)
    assert (await sandbox.run(["test", "-e", "/ready"])).exit_code == (not is_ready)


@pytest.mark.parametrize(
    ("dockerfile", "options"),
    [(WITH_ENTRYPOINT, {"entrypoint": []}), ("FROM debian\nCMD touch /ready", {})],
)
async def test_a_lone_cmd_starts_nothing(build, create, name, dockerfile, options):
    await build(dockerfile)
    sandbox = await create(name, **options)
    info = await sandbox.info()
    assert (info.command, info.main_exit_code, await sandbox.logs()) == ((), None, b"")
    assert await sh(sandbox, "ls /ready || true") == ""
    with pytest.raises(InvalidArgument, match="no main process"):
        await sandbox.wait()


@pytest.mark.lab
async def test_the_sandbox_outlives_it_and_keeps_its_end(create):
    text = "echo $A $PWD $(id -un); echo err >&2; cat; exit 3"
    sandbox = await create(**script(text), env={"A": "a"}, workdir="/tmp", init_user="nobody")
    assert await sandbox.wait(PATIENCE_S) == 3
    assert await sandbox.logs() == b"a /tmp nobody\nerr\n"
    assert (await sandbox.info()).main_exit_code == 3
    assert await sh(sandbox, "echo alive") == "alive"


async def test_the_first_command_sees_what_an_entrypoint_does_at_once(create):
    for _ in range(5):
        sandbox = await create(**script(f"mkdir /a; touch /a/ready; exec sleep {FOREVER}"))
        assert await sh(sandbox, "ls /a") == "ready"
    assert await sandbox.wait(0.05) is None


async def test_a_program_that_is_missing_is_an_exit_code(create):
    sandbox = await create(command=["absent"])
    assert await sandbox.wait(PATIENCE_S) == 127
    assert b"absent" in await sandbox.logs()


async def test_a_flood_of_output_keeps_both_ends(create):
    sandbox = await create(**script("echo first; head -c 5M /dev/zero; echo last"))
    await sandbox.wait(PATIENCE_S)
    logs = await sandbox.logs()
    assert (logs[:6], logs[-5:]) == (b"first\n", b"last\n")
    assert MIB < len(logs) <= 2 * MIB


async def test_a_health_check_is_waited_for(create):
    check = HealthCheck("test -e /up", interval=3600)
    sandbox = await create(command=["sleep", FOREVER], health_check=check)
    assert not await sandbox.wait_until_healthy(0.2)
    await sandbox.write_file("/up", b"")
    assert await sandbox.wait_until_healthy(PATIENCE_S)


async def test_no_early_check_passes_while_an_entrypoint_sleeps_between_steps(create):
    text = "mkfifo /idle; cat /idle & sleep 1.5; touch /seeded; wait"
    sandbox = await create(**script(text), health_check=HealthCheck("true", interval=3600))
    assert await sandbox.wait_until_healthy(PATIENCE_S)
    assert await sh(sandbox, "ls /seeded") == "/seeded"


async def test_a_check_that_runs_out_of_retries_is_unhealthy(create):
    check = HealthCheck(["sleep", FOREVER], interval=0.05, timeout=0.05, retries=2)
    sandbox = await create(command=["tail", "-f", "/dev/null"], health_check=check)
    assert not await sandbox.wait_until_healthy()


async def test_the_images_check_and_stop_signal_hold(build):
    sandbox = await build("""
        FROM debian
        HEALTHCHECK --interval=0.1s --retries=1000 CMD test -e /up
        STOPSIGNAL SIGUSR1
        ENTRYPOINT trap 'exit 7' USR1; touch /up; sleep 1000 & wait
    """)
    assert await sandbox.wait_until_healthy(PATIENCE_S)
    await sandbox.stop_processes()
    assert await sandbox.wait() == 7


async def test_one_that_ignores_its_stop_signal_is_killed_with_all_else(create):
    sandbox = await create(**script(f"trap '' TERM; sleep {FOREVER}"), stop_timeout=0.1)
    await sh(sandbox, f"echo kept >/file; setsid sleep {FOREVER} >/dev/null 2>&1 &")
    await sandbox.stop_processes()
    assert await sandbox.wait() == 137
    await eventually(lambda: is_quiet(sandbox), "every process has gone")
    assert await sh(sandbox, "cat /file") == "kept"


async def is_quiet(sandbox):
    return await sleepers(sandbox) == 0


async def test_it_is_restarted_by_its_policy(create):
    sandbox = await create(**script("echo run; exit 1"), restart="on-failure:2")
    assert (await sandbox.wait(PATIENCE_S), await sandbox.logs()) == (1, b"run\n" * 3)


@pytest.mark.containers_only
@pytest.mark.parametrize(("rest", "runs"), [(f"exec sleep {FOREVER}", "2"), ("exit 4", "1")])
async def test_a_fork_starts_it_anew_unless_it_has_ended(create, rest, runs):
    sandbox = await create(**script(f"echo >>/runs; {rest}"))
    code = await sandbox.wait(0.5)
    [copy] = await sandbox.fork(1)
    async with copy:
        assert (await sh(copy, "wc -l </runs"), (await copy.info()).main_exit_code) == (runs, code)


async def test_it_and_its_output_outlast_the_engine(new_node, launch):
    node = new_node().start()
    async with node.client() as client:
        text = "echo before; until [ -e /go ]; do sleep 0.02; done; echo after; exit 5"
        sandbox = await launch(client, **script(text))
        node.kill_engine()
        await sandbox.write_file("/go", b"")
        assert (await sandbox.wait(PATIENCE_S), await sandbox.logs()) == (5, b"before\nafter\n")
        assert node.cli("log", "--main", sandbox.id).stdout == "before\nafter\n"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"command": "sleep 1"}, "command must be a list of str"),
        ({"command": ["a\0b"]}, "NUL"),
        ({"command": ["x" * 200_000]}, "size of entrypoint, command"),
        ({"stop_signal": "SIGNOPE"}, "stop_signal"),
        ({"restart": "often"}, "restart"),
        ({"health_check": "true"}, "must be a HealthCheck"),
        ({"health_check": HealthCheck("true", interval=-1)}, "interval"),
    ],
)
async def test_bad_options_are_refused_by_name(client, options, reason):
    with pytest.raises(InvalidArgument, match=reason):
        await client.run_container(DSecContainerRunArgs("debian", **options))
