"""A web service, PostgreSQL and Redis, as many groups at once, with the engine killed midway."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness import docker_front
from harness.timing import POLL_S, wait_until
from inspect_ai.log import read_eval_log

from libdsec import DSecContainerRunArgs, sync

TASK = Path(__file__).with_name("shop")


def cases(oracle, no_op):
    """CI runs only the first."""
    many = [pytest.param(*case, 50, marks=pytest.mark.slow) for case in [(oracle, 1), (no_op, 0)]]
    return [(oracle, 1, 2), *many]


@pytest.fixture(scope="module", autouse=True)
def databases(site, networked_node):
    networked_node.cli("image", "import", site.rootfs.with_name("databases.tar"), "layer")
    args = DSecContainerRunArgs("debian", toolkits=["layer"])
    with sync.DSecClient(networked_node.endpoint) as client, client.run_container(args) as sandbox:
        sandbox.pack_diff("databases")


@contextmanager
def engine_killed_midway(node):
    """Once the first group is up, when the others are at every stage of their start."""

    def kill():
        with sync.DSecClient(node.endpoint) as client:
            while not has_ended and not client.list(labels={"x-default": "true"}):
                time.sleep(POLL_S)
        node.kill_engine()
        return not has_ended

    has_ended = False
    with ThreadPoolExecutor() as threads:
        killed = threads.submit(kill)
        try:
            yield
        finally:
            has_ended = True
    assert killed.result()
    wait_until(lambda: not node.agents(), "no sandbox is left")


@pytest.mark.parametrize(("agent", "reward", "count"), cases("oracle", "nop"))
def test_under_harbor(node, tool, tmp_path, agent, reward, count):
    options = ["--env", "libdsec.harbor:DsecEnvironment", "-k", str(count), "-n", str(count)]
    with engine_killed_midway(node):
        tool("harbor", "run", "--path", TASK, "--agent", agent, *options, timeout=None)
    results = [json.loads(path.read_text()) for path in tmp_path.glob("jobs/*/*/result.json")]
    assert [result["exception_info"] for result in results] == [None] * count
    assert {result["verifier_result"]["rewards"]["reward"] for result in results} == {reward}


@pytest.mark.parametrize(("command", "score", "count"), cases("shop order apple 3", "pwd"))
def test_under_inspect(node, tool, tmp_path, command, score, count):
    shutil.copy(Path(__file__).with_name("inspect_tasks.py"), tmp_path / "task.py")
    values = {"file": TASK / "environment/docker-compose.yaml", "command": command, "count": count}
    options = [word for name, value in values.items() for word in ("-T", f"{name}={value}")]
    options += ["--sandbox", "dsec", f"--max-samples={count}", f"--max-sandboxes={count}"]
    with engine_killed_midway(node):
        tool("inspect", "eval", "task.py@shop", *options, timeout=None)
    [log] = map(read_eval_log, (tmp_path / "logs").iterdir())
    assert log.error is None
    assert [sample.scores["ordered"].value for sample in log.samples] == [score] * count


@pytest.fixture
def docker_host(site, node):
    """The variables that lead a stock Docker backend to dsec."""
    if not docker_front.has_cli():
        pytest.skip(docker_front.NO_CLI)
    with docker_front.daemon(site, node.endpoint) as daemon:
        yield daemon.variables()


@pytest.mark.parametrize(
    ("agent", "reward"), [("oracle", 1), pytest.param("nop", 0, marks=pytest.mark.slow)]
)
def test_under_harbors_docker_backend(docker_host, tool, tmp_path, agent, reward):
    # To cut a task off, that backend runs a firewall in a privileged container.
    task = shutil.copytree(TASK, tmp_path / "shop")
    (task / "task.toml").write_text("")
    tool("harbor", "run", "--path", task, "--agent", agent, env=docker_host, timeout=None)
    [result] = [json.loads(path.read_text()) for path in tmp_path.glob("jobs/*/*/result.json")]
    assert result["exception_info"] is None
    assert result["verifier_result"]["rewards"]["reward"] == reward


@pytest.mark.parametrize(
    ("command", "score"),
    [("shop order apple 3", 1), ("pwd", 0)],
)
@pytest.mark.slow
def test_under_inspects_docker_backend(docker_host, tool, tmp_path, command, score):
    shutil.copy(Path(__file__).with_name("inspect_tasks.py"), tmp_path / "task.py")
    values = {"file": TASK / "environment/docker-compose.yaml", "command": command, "count": 1}
    options = [word for name, value in values.items() for word in ("-T", f"{name}={value}")]
    tool("inspect", "eval", "task.py@shop", *options, env=docker_host, timeout=None)
    [log] = map(read_eval_log, (tmp_path / "logs").iterdir())
    assert (log.error, log.eval.sandbox.type) == (None, "docker")
    assert [sample.scores["ordered"].value for sample in log.samples] == [score]
