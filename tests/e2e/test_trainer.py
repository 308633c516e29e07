"""Trainers that are killed in mid-rollout, and that hand their sandboxes to other processes."""

import asyncio
import pickle
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from harness.node import environment, free_tcp_endpoint, run
from harness.timing import PATIENCE_S, scaled, wait_until

import libdsec
from libdsec import DSecContainerRunArgs, sync

DETACHED_TRAINER = Path(__file__).parents[2] / "examples" / "detached" / "trainer.py"

# For a call to reach the node. If it is late, it gets a saved result instead of joining.
JOIN_S = scaled(0.3)

# It keeps no state, and each step depends on the last. One of them waits for the file /go.
TRAINER = """
import sys
from libdsec.sync import DSecClient, DSecContainerRunArgs

job, waiting_step = sys.argv[1], int(sys.argv[2])
with DSecClient() as client:
    sandbox = client.run_container(DSecContainerRunArgs("debian", labels={"job": job}), key=job)
    shell, seen = sandbox.session(key="shell"), b"start"
    for step in range(1, 7):
        wait = "until [ -e /go ]; do sleep 0.02; done; " if step == waiting_step else ""
        script = f"echo {step} >>/ran; {wait}echo $(cat) $((++calls)); paste -s /ran >&2"
        runner = shell if step % 2 else sandbox
        print(step, flush=True)
        seen = runner.run_shell(script, stdin=seen, key=f"step {step}").stdout
    sandbox.stop()
print(seen.decode(), end="")
"""


@pytest.fixture
def client(node):
    with sync.DSecClient(node.endpoint) as client:
        yield client


@contextmanager
def python_process(node, *arguments):
    """Ends with SIGKILL, unless it has exited."""
    argv, env = [sys.executable, *map(str, arguments)], environment(DSEC_ENDPOINT=node.endpoint)
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process):
    output, _ = process.communicate(timeout=PATIENCE_S)
    assert process.returncode == 0
    return output


def the_sandbox(client, labels):
    [sandbox] = wait_until(lambda: client.list(labels=labels), f"a sandbox has {labels}")
    wait_until(lambda: sandbox.info().state != "starting", "it has started")
    return sandbox


def wait_for_step(sandbox, number):
    wait_until(lambda: len(sandbox.trajectory()) >= number, f"step {number} has begun")


def without_times(steps):
    return [replace(step, started_at=0, result=replace(step.result, duration=0)) for step in steps]


@pytest.mark.parametrize("waiting_step", [3, 4], ids=["in-a-session", "in-a-fresh-shell"])
@pytest.mark.parametrize("successor", ["early", "late"])
def test_a_second_trainer_ends_with_the_same_trajectory(node, client, waiting_step, successor):
    def trainer(job):
        return python_process(node, "-c", TRAINER, job, waiting_step)

    calm_job, job = uuid.uuid4().hex, uuid.uuid4().hex
    with trainer(calm_job) as undisturbed:
        calm = the_sandbox(client, {"job": calm_job})
        wait_for_step(calm, waiting_step)
        calm.write_file("/go", "")
        assert output_of(undisturbed).endswith("start 1 1 2 1 3 1\n")

    with trainer(job):
        sandbox = the_sandbox(client, {"job": job})
        wait_for_step(sandbox, waiting_step)
    assert sandbox.trajectory()[-1].result is None
    if successor == "late":
        sandbox.write_file("/go", "")
        wait_until(lambda: sandbox.trajectory()[-1].result, "the step ends with no trainer")
    with trainer(job) as second:
        if successor == "early":
            while int(second.stdout.readline()) != waiting_step:
                pass
            time.sleep(JOIN_S)
            sandbox.write_file("/go", "")
        assert output_of(second).endswith("start 1 1 2 1 3 1\n")

    steps = client.trajectory(sandbox.id)
    assert without_times(steps) == without_times(calm.trajectory())
    assert steps[-1].result.stderr.split() == b"1 2 3 4 5 6".split()
    assert client.list(labels={"job": job}) == []


@pytest.mark.slow
def test_a_detached_rollout_ends_while_its_trainer_is_gone(node, client):
    job = uuid.uuid4().hex
    with python_process(node, DETACHED_TRAINER, job):
        worker = the_sandbox(client, {"job": job})
        sandbox = the_sandbox(client, {"dsec.worker": worker.id})
        wait_for_step(sandbox, 1)
    steps_at_the_kill = len(sandbox.trajectory())
    wait_until(lambda: worker.trajectory()[0].result, "the agent loop has ended")
    assert len(sandbox.trajectory()) == 8 > steps_at_the_kill

    with (
        python_process(node, DETACHED_TRAINER, job) as second,
        python_process(node, DETACHED_TRAINER, uuid.uuid4().hex) as undisturbed,
    ):
        report = output_of(second)
        assert report == output_of(undisturbed)
    assert report.endswith("Reward: 1.0\n")
    [loop] = worker.trajectory()
    assert sandbox.id in loop.result.text
    assert client.list(labels={"job": job}) == []


USE_PICKLED_HANDLES = """
import asyncio, inspect, pickle, sys

for handle in pickle.load(sys.stdin.buffer):
    result = handle.run_shell("echo $WHO >>/ran; printf $PWD,")
    print((asyncio.run(result) if inspect.iscoroutine(result) else result).text, end="")
"""


def use_elsewhere(pickled, **options):
    return run([sys.executable, "-c", USE_PICKLED_HANDLES], input=pickled, text=False, **options)


def test_handles_work_in_a_process_that_has_no_client(node, client):
    async def async_handles():
        async with node.client() as client:
            same = await client.attach(sandbox.id)
            return same, await same.session(cwd="/var")

    with client.run_container(DSecContainerRunArgs("debian", env={"WHO": "me"})) as sandbox:
        shell = sandbox.session()
        shell.run_shell("cd /etc; WHO=session")
        pickled = pickle.dumps([sandbox, shell, *asyncio.run(async_handles())])
        # Twice: a pickle must not carry the makings of a key.
        for _ in range(2):
            assert use_elsewhere(pickled).stdout == b"/,/etc,/,/var,"
        assert sandbox.read_file("/ran").split() == [b"me", b"session", b"me", b"me"] * 2


def test_a_pickle_holds_a_token_only_if_it_was_passed_in(new_node, monkeypatch):
    endpoint, token = free_tcp_endpoint(), uuid.uuid4().hex
    new_node(listen=[endpoint], token=token).start()
    with sync.DSecClient(endpoint, token) as client:
        sandbox = client.run_container(DSecContainerRunArgs("debian"))
        assert use_elsewhere(pickle.dumps([sandbox])).stdout == b"/,"

    monkeypatch.setenv("DSEC_TOKEN", token)
    with sync.DSecClient(endpoint) as client:
        pickled = pickle.dumps([client.attach(sandbox.id)])
    assert token.encode() not in pickled
    assert use_elsewhere(pickled, env={"DSEC_TOKEN": token}).stdout == b"/,"
    assert b"Unauthenticated" in use_elsewhere(pickled, expect=1).stderr


async def test_closing_a_copy_of_a_client_harms_no_other(node):
    pickled = pickle.dumps(libdsec.DSecClient(node.endpoint))
    async with pickle.loads(pickled) as first:
        async with pickle.loads(pickled):
            pass
        assert await first.list(labels={"job": "none"}) == []
