"""Inspect AI's evaluations, and what its own checks leave out."""

import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from harness.network import assert_reach
from harness.timing import FOREVER
from inspect_ai.log import read_eval_log
from inspect_ai.util import (
    ComposeConfig,
    OutputLimitExceededError,
    SandboxEnvironmentSpec,
    SandboxTimeoutError,
    override_sandbox_output_limit,
)
from inspect_ai.util._sandbox.docker.config import COMPOSE_GENERIC_YAML

from libdsec import InvalidArgument
from libdsec.inspect_ai import DsecConfig, DsecSandboxEnvironment

# It does not import libdsec, so only the entry point can make the sandbox known.
TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def read():
    async def solve(state, generate):
        state.metadata["read"] = await sandbox().read_file("greeting")
        return state
    return solve

@task
def greeting():
    return Task([Sample("")], solver=read(), model="mockllm/model", sandbox="docker")
"""


def only_log(folder):
    [log] = (folder / "logs").iterdir()
    return read_eval_log(log)


@pytest.fixture
async def environment(node):
    config = DsecConfig(image="debian", sandbox={"network_rules": {"index.test": True}})
    environments = await DsecSandboxEnvironment.sample_init("test", config, {})
    yield environments["default"]
    await DsecSandboxEnvironment.sample_cleanup("test", config, environments, False)


def test_an_eval_scores_what_the_model_did_and_not_a_fault(tool, tmp_path):
    shutil.copy(Path(__file__).with_name("inspect_tasks.py"), tmp_path / "task.py")
    tool("inspect", "eval", "task.py@commands", "--sandbox", "dsec:debian")

    samples = {sample.id: sample for sample in only_log(tmp_path).samples}
    lost = samples.pop("lost")
    assert "SandboxNotFound" in lost.error.message
    assert not lost.scores
    assert [sample.error for sample in samples.values() if sample.error] == []
    scores = {id: sample.scores["includes"].value for id, sample in samples.items()}
    right = "right", "files", "setup", "editor", "nul", "long"
    assert scores == dict.fromkeys(right, "C") | {"wrong": "I"}


def test_a_dockerfile_beside_the_task_is_built_and_its_sandbox_can_be_kept(node, tool, tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    (tmp_path / "Dockerfile").write_text("FROM debian\nWORKDIR /app\nRUN echo hello >greeting\n")
    tool("inspect", "eval", "task.py", "--sandbox", "dsec", "--no-sandbox-cleanup")

    assert only_log(tmp_path).samples[0].metadata["read"] == "hello\n"
    assert "inspect/" in node.cli("ps").stdout
    tool("inspect", "sandbox", "cleanup", "dsec")
    assert "inspect/" not in node.cli("ps").stdout


def test_a_compose_file_beside_the_task_is_run(node, tool, tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    (tmp_path / "hello").write_text("hello")
    text = "services: {default: {image: debian, volumes: [./hello:/greeting]}}"
    (tmp_path / "compose.yaml").write_text(text)
    tool("inspect", "eval", "task.py", "--sandbox", "dsec", "--no-sandbox-cleanup")

    log = only_log(tmp_path)
    assert log.samples[0].metadata["read"] == "hello"
    assert f"job={log.eval.run_id},task=greeting" in node.cli("ps").stdout
    tool("inspect", "sandbox", "cleanup", "dsec")


async def test_services_get_metadata_and_the_network_that_docker_gives(node, tmp_path):
    (tmp_path / "compose.yaml").write_text("""
        services:
          victim: {image: debian, network_mode: none}
          agent: {image: debian, x-default: true, environment: ["A=${SAMPLE_METADATA_MY_FLAG}"]}
    """)
    config = str(tmp_path / "compose.yaml")
    environments = await DsecSandboxEnvironment.sample_init("test", config, {"my flag": 7})
    try:
        assert list(environments) == ["agent", "victim"]
        assert (await environments["agent"].exec(["printenv", "A"])).stdout == "7\n"
        await assert_reach(environments["agent"].sandbox, open=["tcp index.test"])
        await assert_reach(environments["victim"].sandbox, no_name=["tcp index.test"])
    finally:
        await DsecSandboxEnvironment.sample_cleanup("test", config, environments, False)


async def test_what_one_sample_has_wrong_fails_only_that(node):
    config = ComposeConfig(services={"other": {"image": "debian"}})
    await DsecSandboxEnvironment.task_init("test", config)
    with pytest.raises(InvalidArgument, match="x-default"):
        await DsecSandboxEnvironment.sample_init("test", config, {})
    with pytest.raises(TypeError, match="tpus"):
        await DsecSandboxEnvironment.task_init("test", DsecConfig(sandbox={"tpus": 1}))


def test_a_configuration_comes_back_from_a_log():
    config = DsecConfig(image="debian", sandbox={"memory_limit_mb": 64})
    spec = SandboxEnvironmentSpec("dsec", config)
    assert {SandboxEnvironmentSpec.model_validate_json(spec.model_dump_json())} == {spec}


async def test_the_configuration_reaches_the_sandbox(environment):
    await assert_reach(environment.sandbox, open=["tcp index.test"], no_name=["tcp other.test"])


async def test_text_stays_text(environment):
    text = "-n $(touch /ran) `touch /ran`; 'a\" b\n"
    await environment.write_file(text, text)
    assert await environment.read_file(text) == text
    assert (await environment.exec(["printf", "%s", text])).stdout == text
    assert not (await environment.exec(["test", "-e", "/ran"])).success
    for name in "", "a\0b":
        with pytest.raises(FileNotFoundError):
            await environment.read_file(name)


async def test_output_is_kept_after_a_timeout_and_past_the_limit(environment):
    with pytest.raises(SandboxTimeoutError) as raised:
        await environment.exec(["sh", "-c", f"echo so far; sleep {FOREVER}"], timeout=2)
    assert (raised.value.truncated_output, raised.value.reason) == ("so far\n", "command")
    with override_sandbox_output_limit(8), pytest.raises(OutputLimitExceededError) as raised:
        await environment.exec(["printf", "head, middle, tail"])
    assert raised.value.truncated_output == "headtail"


async def test_the_connection_command_opens_a_shell(node, environment):
    program, *arguments = shlex.split((await environment.connection(user="nobody")).command)
    assert (program, node.cli(*arguments, input="whoami").stdout) == ("dsec", "nobody\n")


def test_the_default_image_is_that_of_inspects_docker_provider():
    """Inspect has changed it before."""
    assert (
        DsecConfig().image == yaml.safe_load(COMPOSE_GENERIC_YAML)["services"]["default"]["image"]
    )
