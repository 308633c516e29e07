"""A plain command starts in its agent's memory, and any other in a fork. Nobody can tell."""

import asyncio

import pytest
from harness.inside import sh
from harness.timing import PATIENCE_S

LOOK = """
    tr '\\0' '\\n' </proc/$$/environ; id; umask; pwd; ulimit -a; ls /proc/$$/fd
    grep -E '^(Cap|Sig[BI]|Seccomp|NoNewPrivs|Groups)' /proc/$$/status; cat /proc/$$/cgroup
    stat -c %u /proc/$$/mem; [ $$ = "$(cut -d' ' -f5 /proc/$$/stat)" ] && echo leads its group
"""


async def pids_for_a_command(sandbox, **keywords):
    """A spawn takes one more, for the agent's thread."""
    first, second = [int((await sandbox.run_shell("echo $$", **keywords)).text) for _ in range(2)]
    return second - first


@pytest.mark.lab
async def test_both_ways_give_a_command_the_same_start(sandbox):
    await sh(sandbox, "useradd --groups staff,users,staff --home-dir /srv app")
    assert [await pids_for_a_command(sandbox, stdin=stdin) for stdin in (None, "")] == [2, 1]
    for keywords in (
        {},
        {"user": "app", "cwd": "/tmp"},
        {"user": "app:users", "env": {"HOME": "/elsewhere", "A": "1", "ZED": "="}},
        {"user": "4321", "cwd": "usr"},
    ):
        spawned, forked = [await sandbox.run_shell(LOOK, stdin=it, **keywords) for it in (None, "")]
        assert "leads its group" in spawned.text
        assert (spawned.text, spawned.stderr) == (forked.text, forked.stderr)


@pytest.mark.parametrize(
    "change",
    [
        "printf 'echo once >>/runs' >/usr/local/bin/job; chmod +x /usr/local/bin/job",
        "touch /usr/local/sbin/job",
        "seq 3000 | sed 's/.*/u&:x:1&:1&:::/' >>/etc/passwd",
        "printf 'caf\\xe9:x:77:root\\n' >>/etc/group",
        "seq 100 | sed 's/.*/g&:x:1&:root/' >>/etc/group",
    ],
    ids=["no interpreter", "not executable", "many users", "not UTF-8", "many groups"],
)
async def test_a_command_that_needs_a_fork_after_all_runs_once(sandbox, change):
    await sandbox.write_file("/usr/bin/job", "#!/bin/sh\necho once >>/runs")
    await sh(sandbox, f"chmod +x /usr/bin/job; {change}")
    assert (await sandbox.run(["job"])).exit_code == 0
    assert await sh(sandbox, "cat /runs") == "once"


async def test_memory_that_runs_out_in_a_spawn_spares_the_agent(create):
    sandbox = await create(memory_limit_mb=32)
    # Memory that no kill frees, so each new process is the only one to choose.
    await sh(sandbox, "ipcmk --shmem 64M")
    await sandbox.run(["perl", "-e", "shmwrite(0, 'x', $_ << 12, 1) for 0..16383"])
    results = []
    for part in range(5):
        # The kernel frees page tables a moment late, so a kill can leave megabytes of room.
        await sandbox.run(["dd", "if=/dev/zero", f"of=/dev/shm/{part}"])
        # The kernel copies these while the child still has the agent's memory.
        results.append(await sandbox.run(["true", *19 * [100_000 * "x"]]))
    assert "out_of_memory" in {result.status for result in results}
    assert await sandbox.read_file("/etc/hostname") == b"sandbox\n"


async def test_a_child_that_is_stopped_holds_up_nothing_else(sandbox):
    await sh(
        sandbox, "(while [ -e /proc/$$ ]; do :; done; while :; do kill -STOP -1; done) &>/log &"
    )
    commands = asyncio.gather(*(sandbox.run(["sleep", "1000"], timeout=0.3) for _ in range(20)))
    results = await asyncio.wait_for(commands, PATIENCE_S)
    assert {result.status for result in results} == {"timed_out"}


async def test_an_agent_that_has_held_much_output_adds_nothing_to_a_command(sandbox):
    await sandbox.run(["head", "-c", "60M", "/dev/zero"], max_output_bytes=60 << 20)
    await asyncio.sleep(0.5)
    assert (await sandbox.run(["true"])).max_rss_bytes < 16 << 20


async def test_checkpoints_among_commands_that_are_starting(sandbox):
    async def count():
        runs = 0
        while not saving.done():
            await sh(sandbox, "echo >>/runs")
            runs += 1
        return runs

    async def save():
        for _ in range(5):
            await sandbox.checkpoint()

    await sh(sandbox, "sleep 1000 &>/dev/null &")
    saving = asyncio.create_task(save())
    runs = sum(await asyncio.gather(*(count() for _ in range(4))))
    await saving
    assert await sh(sandbox, "wc -l </runs") == str(runs)


async def test_a_signal_at_the_parents_death_is_not_sent_for_the_agents_thread(sandbox):
    argv = ["setpriv", "--pdeathsig", "KILL", "sleep", "0.05"]
    results = await asyncio.gather(*(sandbox.run(argv) for _ in range(40)))
    assert {result.exit_code for result in results} == {0}


async def test_a_restored_agent_starts_no_thread(sandbox):
    await sh(sandbox, "sleep 1000 &>/dev/null &")
    await sandbox.rollback(await sandbox.checkpoint())
    assert await pids_for_a_command(sandbox) == 1
