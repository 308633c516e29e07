"""Harbor's jobs, and the environment by itself."""

import json
import shutil
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from harbor.environments.base import SandboxBuildFailedError
from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
from harbor.models.trial.error_policy import policy_for
from harbor.models.trial.paths import TrialPaths
from harness.network import INDEX, INDEX_6, OTHER, OTHER_6, assert_reach
from harness.timing import FOREVER

from libdsec import StartFailed
from libdsec.harbor import DsecEnvironment, RuntimeRequestError

TASKS = Path(__file__).with_name("harbor_tasks")
NAMES = ["count-words", "fix-script", "serve-page"]


@pytest.fixture
def job(tool, tmp_path):
    """Gives each task's result."""

    def job(agent, *options):
        env = "libdsec.harbor:DsecEnvironment"
        tool("harbor", "run", "--path", TASKS, "--agent", agent, "--env", env, *options)
        results = [json.loads(path.read_text()) for path in tmp_path.glob("jobs/*/*/result.json")]
        assert sorted(result["task_name"] for result in results) == NAMES
        return results

    return job


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "environment").mkdir()
    return tmp_path / "environment"


@pytest.fixture
def define(folder, tmp_path):
    def define(task=None, **keywords):
        config = EnvironmentConfig(**{"docker_image": "debian"} | (task or {}))
        paths = TrialPaths(tmp_path / "trial")
        return DsecEnvironment(folder, "task", "task__env", paths, config, **keywords)

    return define


@pytest.fixture
async def start(node, define):
    async def start(task=None, **keywords):
        environment = define(task, **keywords)
        started.push_async_callback(environment.stop, delete=True)
        await environment.start(force_build=False)
        return environment

    async with AsyncExitStack() as started:
        yield start


def allow(*hosts):
    return NetworkPolicy(network_mode="allowlist", allowed_hosts=list(hosts))


@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_tasks_from_dockerfiles_are_scored(job, agent, reward):
    for result in job(agent):
        assert result["exception_info"] is None
        assert result["verifier_result"]["rewards"] == {"reward": reward}


def test_a_fault_that_the_agent_hides_is_not_scored(job):
    for result in job("harbor_agents:Careless", "--ek", "pids_limit=1000"):
        assert result["verifier_result"] is None
        assert "Overloaded" in result["exception_info"]["exception_traceback"]
        assert not result["exception_info"]["policy"]["has_valid_reward"]


async def test_a_lost_sandbox_is_an_error_that_harbor_retries_and_does_not_grade(start):
    environment = await start()
    await environment.sandbox.stop()
    with pytest.raises(RuntimeRequestError, match="SandboxNotFound") as raised:
        await environment.exec("true")
    policy = policy_for(raised.type.__name__)
    assert (policy.should_retry, policy.should_grade) == (True, False)


async def test_an_image_task_gets_its_files_limits_and_variables(start, folder):
    (folder / "data").write_text("loose")
    task = {"cpus": 1.5, "memory_mb": 128, "storage_mb": 64, "workdir": "/app", "env": {"A": "a"}}
    environment = await start(task, pids_limit=99, ttl_running_stop=999, toolkits=["scratch"])
    info = await environment.sandbox.info()
    assert (info.cpu_cores_limit, info.memory_limit_mb, info.disk_limit_mb) == (1.5, 128, 64)
    assert (info.pids_limit, info.ttl_running_stop, info.toolkits) == (99, 999, ("scratch",))
    assert (await environment.exec("echo $A $PWD $(cat data)")).stdout == "a /app loose\n"


async def test_commands_have_users_variables_and_timeouts(start):
    environment, heard = await start(), []

    async def hear(text, stream):
        heard.append((stream, text))

    with environment.with_default_user(65534), environment.scoped_output_callback(hear):
        result = await environment.exec('whoami; echo "$A" >&2; exit 3', env={"A": "$(id) 'a"})
    assert (result.stdout, result.stderr, result.return_code) == ("nobody\n", "$(id) 'a\n", 3)
    assert heard == [("stdout", result.stdout), ("stderr", result.stderr)]
    with pytest.raises(RuntimeError, match="timed out"):
        await environment.exec(f"sleep {FOREVER}", timeout_sec=1)


async def test_an_agent_cannot_turn_its_failure_into_a_fault(start):
    environment = await start()
    assert (await environment.exec("echo a\0b")).return_code == 126
    await environment.exec("rm /etc/passwd /bin/bash")
    assert (await environment.exec("id -u", user="root")).stdout == "0\n"


async def test_files_go_in_and_come_out(start, tmp_path):
    environment, name = await start(), "a $(b) 'c"
    (tmp_path / name).write_text("text")
    for target in "/srv", "/srv/new/", "/srv/new/renamed":
        await environment.upload_file(tmp_path / name, target)
    await environment.download_dir("/srv", tmp_path / "out")
    await environment.download_file(f"/srv/{name}", tmp_path / "out" / "one")
    for path in name, f"new/{name}", "new/renamed", "one":
        assert (tmp_path / "out" / path).read_text() == "text"
    with pytest.raises(FileNotFoundError):
        await environment.download_file("/absent", tmp_path / "absent")
    assert await environment.is_dir("/srv")


async def test_each_network_policy_is_enforced(start):
    environment = await start()
    sandbox, index, other = environment.sandbox, [INDEX, INDEX_6], [OTHER, OTHER_6]

    def tcp(hosts):
        return [f"tcp {host}" for host in hosts]

    await assert_reach(sandbox, open=tcp(["other.test", *index]))
    for hosts in index, ["192.0.2.0/25", "2001:db8::/120"]:
        await environment.set_network_policy(allow(*hosts))
        await assert_reach(sandbox, open=tcp(index), closed=tcp(other))
    await environment.set_network_policy(allow("other.test", "*.index.test"))
    await assert_reach(
        sandbox, open=tcp(["other.test", "files.index.test"]), no_name=tcp(["index.test"])
    )
    await environment.set_network_policy(NetworkPolicy(network_mode="no-network"))
    await assert_reach(sandbox, closed=tcp(index + other))

    closed = await start(network_policy=NetworkPolicy(network_mode="no-network"))
    await assert_reach(closed.sandbox, closed=tcp(index + other))


async def test_a_build_has_the_network_unless_told_otherwise(start, folder):
    (folder / "Dockerfile").write_text("FROM debian\nRUN getent hosts index.test >/found\n")
    environment = await start({"docker_image": None})
    assert "index.test" in (await environment.exec("cat /found")).stdout
    with pytest.raises(SandboxBuildFailedError, match=r"line 2: .* no network"):
        await start({"docker_image": None}, build_network_rules={})


async def test_a_sandbox_that_is_not_deleted_is_paused(start, client):
    environment = await start()
    id = environment.sandbox.id
    await environment.stop(delete=False)
    async with await client.attach(id) as kept:
        assert (await kept.info()).state == "paused"


@pytest.mark.parametrize(
    ("task", "keywords", "reason"),
    [
        ({"gpus": 1}, {}, "does not support GPU"),
        ({"os": "windows"}, {}, "does not support Windows"),
        ({"docker_image": None}, {}, "no environment definition"),
        ({"memory_mb": 64}, {"memory_enforcement_policy": "guarantee"}, "resource requests"),
        ({}, {"mounts": [{"type": "bind", "source": "/a", "target": "/b"}]}, "does not mount"),
        ({}, {"network_policy": allow("pypi")}, "has no dot"),
    ],
)
async def test_what_a_sandbox_lacks_is_refused_at_its_start(define, task, keywords, reason):
    environment = define(task, **keywords)
    with pytest.raises(Exception, match=reason):
        await environment.start(force_build=False)


def test_an_unknown_option_is_refused_for_the_whole_job(define):
    with pytest.raises(Exception, match="Unknown option 'privileged'"):
        define(privileged=True)


def test_a_task_that_cannot_run_is_one_failed_trial(tool, tmp_path):
    changes = {
        "plain": None,
        "compose": ("environment/docker-compose.yaml", "services: {db: {image: debian}}"),
        "privileged": ("environment/docker-compose.yaml", "services: {main: {privileged: true}}"),
        "gpu": ("task.toml", "[environment]\ngpus = 1"),
    }
    for name, change in changes.items():
        task = shutil.copytree(TASKS / "fix-script", tmp_path / "tasks" / name)
        if change:
            (task / change[0]).write_text(change[1])
    tool("harbor", "run", "-p", "tasks", "-a", "oracle", "--env", "libdsec.harbor:DsecEnvironment")
    results = [json.loads(path.read_text()) for path in tmp_path.glob("jobs/*/*/result.json")]
    by_name = {result["task_name"]: result for result in results}
    for name in "plain", "compose":
        assert by_name[name]["verifier_result"]["rewards"] == {"reward": 1}
    for name, reason in ("privileged", "main.privileged"), ("gpu", "GPU"):
        assert reason in by_name[name]["exception_info"]["exception_message"]


async def test_the_entrypoint_of_a_base_runs_and_its_failure_is_an_error(start, folder):
    base = 'FROM debian AS base\nENTRYPOINT ["sh","-c","%s; exec \\"$@\\"","--"]\nFROM base\n'
    (folder / "Dockerfile").write_text(base % "touch /ready")
    environment = await start({"docker_image": None})
    assert await environment.is_file("/ready")
    (folder / "Dockerfile").write_text(base % "echo no licence; exit 9")
    with pytest.raises(StartFailed, match=r"code 9(.|\n)*no licence"):
        await start({"docker_image": None})


async def test_each_service_of_a_compose_file_is_addressable(start, folder, tmp_path):
    (folder / "docker-compose.yaml").write_text(f"""
        services:
          main: {{environment: ["B=${{CPUS}} ${{A}}"]}}
          db: {{image: debian, command: sleep {FOREVER}}}
    """)
    environment = await start({"cpus": 1, "workdir": "/app", "env": {"A": "a"}})
    assert (await environment.exec("echo $A $B $PWD")).stdout == "a 1 a /app\n"
    assert (await environment.service_exec("echo $A $HOSTNAME", service="db")).stdout == "db\n"
    labels = (await environment.group["db"].info()).labels
    assert (labels["job"], labels["task"]) == (tmp_path.name, "task")

    await assert_reach(environment.group["db"], open=["tcp index.test"])
    await environment.set_network_policy(NetworkPolicy(network_mode="no-network"))
    await assert_reach(environment.group["db"], closed=[f"tcp {INDEX}"])

    await environment.stop_service("main")
    assert (await environment.sandbox.info()).main_exit_code is not None
    await environment.service_download_file("/etc/hostname", tmp_path / "name", service="db")
    assert (tmp_path / "name").read_text() == "db\n"


async def test_under_a_policy_services_share_localhost_and_start_in_their_own_folder(start, folder):
    (folder / "docker-compose.yaml").write_text("""
        services:
          main: {working_dir: /etc, command: pwd}
          web:
            image: debian
            command: python3 -m http.server 80
            healthcheck: {test: [CMD, bash, -c, ": </dev/tcp/localhost/80"]}
    """)
    closed = NetworkPolicy(network_mode="no-network")
    environment = await start({"workdir": "/app"}, network_policy=closed)
    result = await environment.exec(": </dev/tcp/localhost/80 && : </dev/tcp/web/80 && pwd")
    assert (result.stdout, await environment.sandbox.logs()) == ("/app\n", b"/etc\n")
