"""Finding sandboxes that have ended, and why they did."""

import asyncio
import json
import pickle
import subprocess
import time
import uuid

import pytest
from harness.inside import sh
from harness.node import binary, environment
from harness.timing import FOREVER, PATIENCE_S, eventually

from libdsec import (
    DSecContainerRunArgs,
    InvalidArgument,
    SandboxLost,
    SandboxNotFound,
    _search,
    sync,
)


@pytest.fixture
def job():
    return {"job": uuid.uuid4().hex}


def as_option(labels):
    return [f"--label={name}={value}" for name, value in labels.items()]


async def ids(client, **filters):
    return [summary.id for summary in await client.search(**filters)]


async def test_ended_sandboxes_are_listed_with_the_live_ones(node, client, create, job):
    ended, live = await create(labels=job), await create(labels=job)
    await create(labels={"job": "another"})
    await sh(ended, "echo reward >/out")
    await ended.stop()
    assert [each.id for each in await client.list(labels=job)] == [live.id]
    first, second = await client.list(labels=job, ended=True)
    assert (first.id, second.id) == (ended.id, live.id)
    assert ((await first.info()).state, (await second.info()).state) == ("stopped", "running")
    assert (await pickle.loads(pickle.dumps(first)).info()).labels == job
    assert "echo reward" in (await first.trajectory())[0].script
    with pytest.raises(SandboxNotFound):
        await ended.info()

    summary = await ended.summary()
    assert (summary.outcome, summary.commands) == ("succeeded", 1)
    assert summary.info.created_at < summary.ended_at <= time.time()
    assert isinstance(summary.end_reason, SandboxNotFound)
    with sync.DSecClient(node.endpoint) as blocking:
        assert blocking.list(labels=job, ended=True)[0].info().state == "stopped"
        assert blocking.search(labels=job, state="running")[0].end_reason is None


async def test_the_outcome_is_that_of_the_last_command(client, create, job):
    made = {name: await create(labels=job, memory_limit_mb=64) for name in _search.Outcome.__args__}
    del made["other"], made["faulted"]
    await made["succeeded"].run_shell("exit 1")
    await made["succeeded"].run_shell("exit 0")
    # A server that the stop ends is no result.
    await made["succeeded"].start(["sleep", FOREVER])
    await made["succeeded"].stop()
    await made["failed"].run_shell("exit 0")
    await made["failed"].run_shell("exit 3")
    await made["timed_out"].run(["sleep", FOREVER], timeout=0.05)
    await made["out_of_memory"].run(["tail", "/dev/zero"])
    process = await made["running"].start(["sleep", FOREVER])
    for outcome in "succeeded", "failed", "timed_out", "out_of_memory", "running":
        assert await ids(client, labels=job, outcome=outcome) == [made[outcome].id]
    assert made["no_command"].id in await ids(client, labels=job, outcome="no_command")
    either = await ids(client, labels=job, outcome=["failed", "timed_out"])
    assert either == [made["timed_out"].id, made["failed"].id]
    assert process


async def test_each_filter_narrows_the_search(client, create, job):
    early = await create(labels=job | {"task": "1"})
    await early.stop()
    between = time.time()
    original = await create(labels=job | {"task": "2"})
    image = await original.pack_diff(f"packed-{job['job']}")
    packed = await create(image, labels=job)
    [copy] = await original.fork(1)
    await copy.pause()

    async def found(**filters):
        return await ids(client, **{"labels": job} | filters)

    assert await found() == [copy.id, packed.id, original.id, early.id]
    assert await found(limit=2) == [copy.id, packed.id]
    assert await found(labels=job | {"task": "2"}) == [copy.id, original.id]
    assert await found(image=image) == await found(image=f"{image}:latest") == [packed.id]
    assert await found(state=["paused", "stopped"]) == [copy.id, early.id]
    assert await found(parent=original.id) == [copy.id]
    assert await found(id_prefix=early.id[:9].upper()) == [early.id]
    assert await found(until=between) == [early.id]
    assert early.id not in await found(since=between)
    assert await found(blame="platform") == await found(limit=0) == []
    await copy.stop()


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"state": "exited"}, "a state is one of starting, .*, not 'exited'"),
        ({"outcome": "ok"}, "an outcome is one of no_command, .*, not 'ok'"),
        ({"blame": "us"}, "a blame is platform, workload or caller"),
        ({"id_prefix": "xyz"}, "32 hex digits"),
        ({"limit": -1}, "limit must be a count"),
        ({"since": "today"}, "since"),
    ],
)
async def test_a_wrong_filter_is_named(client, filters, message):
    with pytest.raises(InvalidArgument, match=message):
        await client.search(**filters)


async def test_pages_miss_nothing_and_repeat_nothing(client, job, monkeypatch):
    args = DSecContainerRunArgs("debian", labels=job)
    made = await asyncio.gather(*(client.run_container(args, PATIENCE_S) for _ in range(42)))
    await client.stop(labels=job)
    whole = await client.search(labels=job)
    assert sorted(each.id for each in whole) == sorted(each.id for each in made)
    assert sorted(whole, key=lambda each: -each.info.created_at) == whole
    monkeypatch.setattr(_search, "MAX_SEARCH_RESULTS", 7)
    assert await ids(client, labels=job) == [each.id for each in whole]


@pytest.mark.parametrize(
    ("cause", "reason"),
    [
        ("stop", "lost: its node was stopped$"),
        ("reboot", "lost: its host rebooted$"),
        ("kill", "lost: its processes ended while its node had no engine"),
    ],
)
async def test_a_lost_sandbox_says_why(new_node, launch, cause, reason):
    # The stop that came before the sandbox is not its cause.
    (node := new_node().start()).stop()
    async with node.start().client() as client:
        sandbox = await launch(client)
        await sh(sandbox, "true")
        if cause == "stop":
            node.stop()
        else:
            node.kill_all()
        if cause == "reboot":
            file = node.root / "last-loss.json"
            file.write_text(
                json.dumps(json.loads(file.read_text()) | {"boot_id": "an earlier one"})
            )
        node.start()
        with pytest.raises(SandboxLost, match=reason):
            await sandbox.run(["true"])
        [summary] = await client.search(state="lost", outcome="faulted", blame="platform")
        assert (summary.id, summary.end_reason.blame) == (sandbox.id, "platform")


async def test_ps_takes_dockers_filters(node, create, job):
    failed, original = await create(labels=job), await create(labels=job)
    await failed.run(["false"])
    await failed.stop()
    [copy] = await original.fork(1)

    def ps(*options):
        return node.cli("ps", "-q", *as_option(job), *options).stdout.split()

    assert ps() == ps("-f", "ancestor=debian") == [original.id, copy.id]
    assert ps("-a") == ps("-a", "-f", "since=1h") == [failed.id, original.id, copy.id]
    assert ps("-f", "status=exited") == ps("-a", "-f", "outcome=failed") == [failed.id]
    assert ps("-n", "1") == ps("-f", f"parent={original.id[:8]}") == [copy.id]
    assert ps("-a", "-f", "until=2001-01-01T00:00:00Z") == ps("-a", "-f", "label=a=b") == []
    _, first, _, last = node.cli("ps", "-a", *as_option(job)).stdout.splitlines()
    assert first.split()[:4] == [failed.id[:12], "debian", "stopped", "failed"]
    origin = f"debian (from {original.id[:12]})"
    assert origin in last
    assert origin in node.cli("top", "--once", "--interval=0.01", *as_option(job)).stdout
    for wrong, message in ("name=x", "a filter is one of"), ("since=today", "a time is like"):
        assert message in node.cli("ps", "-f", wrong, expect=1).stderr

    ended, forked = json.loads(node.cli("inspect", failed.id[:10], copy.id).stdout)
    assert (ended["state"], ended["outcome"], ended["commands"]) == ("stopped", "failed", 1)
    assert "was stopped" in ended["end_reason"]["message"]
    assert (forked["image"], forked["parent"], forked["ended_unix_s"]) == (
        "debian",
        original.id,
        None,
    )
    assert "was stopped" in node.cli("exec", failed.id[:10], "true", expect=125).stderr
    await copy.stop()


async def test_export_gives_each_trajectory_on_a_line(node, create, job):
    first, second = await create(labels=job), await create(labels=job)
    await first.run_shell(r"printf 'a\n\342\200\250b'")
    await first.run(["false"])
    await first.stop()
    point = await second.checkpoint()
    lines = node.cli("export", *as_option(job)).stdout.splitlines()
    ended, live = map(json.loads, lines)
    assert (ended["id"], ended["labels"], ended["error"]) == (first.id, job, None)
    assert [(step["stdout"], step["exit_code"]) for step in ended["steps"]] == [
        ("a\n\u2028b", 0),
        ("", 1),
    ]
    assert (live["steps"], live["marks"][0]["checkpoint"]) == ([], point.id)
    assert node.cli("export", *as_option(job), "-f", "outcome=failed").stdout == lines[0] + "\n"


@pytest.mark.parametrize("as_json", [False, True])
async def test_log_follows_until_the_end(node, create, tmp_path, as_json):
    sandbox, path = await create(), tmp_path / "log"
    await sandbox.run_shell("echo before")
    argv = [binary(), "log", "-f", *["--json"] * as_json, sandbox.id[:12]]
    with path.open("w") as log:
        follower = subprocess.Popen(argv, stdout=log, env=environment(DSEC_ENDPOINT=node.endpoint))
    try:
        script = "touch /began; until [ -e /go ]; do sleep 0.02; done; echo slow"
        slow = asyncio.create_task(sandbox.run_shell(script))
        await eventually(lambda: "before" in path.read_text(), "it has shown the past")
        await sandbox.run_shell("until [ -e /began ]; do sleep 0.02; done; echo meanwhile")
        shown = '"meanwhile\\n"' if as_json else "| meanwhile"
        await eventually(lambda: shown in path.read_text(), "a running step holds up no other")
        await sandbox.write_file("/go", b"")
        await slow
        await sandbox.stop()
        assert await asyncio.to_thread(follower.wait, PATIENCE_S) == 0
    finally:
        follower.kill()
    lines = path.read_text().splitlines()
    if as_json:
        lines = ["| " + json.loads(line)["stdout"].strip() for line in lines]
    assert [line for line in lines if line[:1] == "|"] == ["| before", "| meanwhile", "| slow"]
