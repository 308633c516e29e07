"""mini-swe-agent with a scripted model, and its SWE-bench runner."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness.node import run
from harness.timing import FOREVER, wait_until
from minisweagent.exceptions import Submitted
from pydantic import ValidationError

from libdsec import SandboxNotFound, sync
from libdsec.minisweagent import SUBMIT, DsecEnvironment

REPOSITORY = Path(__file__).parents[2] / "examples" / "intervals"
DOCKERFILE = """
FROM debian
WORKDIR /testbed
COPY *.py ./
RUN git init --quiet && git add .
"""
FIX = [
    "python3 -m unittest",
    "sed -i 's/min(last, end)/max(last, end)/' intervals.py",
    "python3 -m unittest",
    f"echo {SUBMIT} && git diff",
]


def scripted(path, commands):
    outputs = [
        {"role": "assistant", "content": "", "extra": {"actions": [{"command": command}]}}
        for command in commands
    ]
    model = {"model_class": "deterministic", "model_name": "scripted", "outputs": outputs}
    path.write_text(json.dumps({"model": model}))
    return path


@pytest.fixture
def checkout(node, tmp_path):
    """A repository with a bug, which is also in the image `intervals`."""
    folder = shutil.copytree(REPOSITORY, tmp_path / "repository")
    (folder / "Dockerfile").write_text(DOCKERFILE)
    node.cli("image", "build", folder, "intervals")
    return folder


@pytest.fixture
def environment(node):
    environment = DsecEnvironment(
        image="debian",
        cwd="/work",
        env={"A": "$(id) 'a"},
        forward_env=["A", "B", "UNSET"],
        sandbox={"memory_limit_mb": 128},
    )
    yield environment
    environment.cleanup()


def assert_fixes(patch, checkout):
    run(["python3", "-B", "-m", "unittest"], cwd=checkout, expect=1)
    run(["git", "apply"], cwd=checkout, input=patch)
    run(["python3", "-B", "-m", "unittest"], cwd=checkout)


def test_the_agent_fixes_a_bug_and_submits_the_patch(tool, checkout, tmp_path):
    tool(
        *("mini", "-c", "mini.yaml", "-c", "environment.image=intervals"),
        *("--environment-class", "libdsec.minisweagent.DsecEnvironment"),
        *("-c", scripted(tmp_path / "model.yaml", FIX), "--yolo", "--exit-immediately"),
        *("--task", "merge() cuts intervals short", "--output", "run.json"),
    )
    trajectory = json.loads((tmp_path / "run.json").read_text())
    seen = [message.get("extra", {}) for message in trajectory["messages"]]
    assert [extra["returncode"] for extra in seen if "returncode" in extra][:3] == [1, 0, 0]
    assert trajectory["info"]["exit_status"] == "Submitted"
    assert_fixes(trajectory["info"]["submission"], checkout)


def test_the_launcher_records_a_patch_and_leaves_out_faults(tool, node, checkout, tmp_path):
    images = {"fixed": "intervals", "absent": "no-such-image", "lost": "debian"}
    instances = [
        {"instance_id": id, "image_name": image, "problem_statement": "merge() is wrong"}
        for id, image in images.items()
    ]
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "test.jsonl").write_text("\n".join(map(json.dumps, instances)))
    model = scripted(tmp_path / "model.yaml", [f"[ -e intervals.py ] || sleep {FOREVER}", *FIX])
    command = ["python", "-m", "libdsec.swebench", "--subset", "data", "--split", "test"]
    command += ["--workers", "3", "--output", "out", "-c", "swebench.yaml", "-c", model]

    def waiting():
        ps = json.loads(node.cli("ps", "--json").stdout)
        # One that is still starting has no trajectory yet.
        ids = [each["id"] for each in ps if (each["image"], each["state"]) == ("debian", "running")]
        return [id for id in ids if len(client.trajectory(id)) == 2] or launcher.done()

    with ThreadPoolExecutor() as threads, sync.DSecClient() as client:
        launcher = threads.submit(tool, *command, expect=1)
        lost = wait_until(waiting, "the agent waits in the sandbox without the repository")
        assert not launcher.done(), launcher.result()
        node.cli("stop", *lost)

    assert "no prediction for: absent, lost." in launcher.result().stderr
    predictions = json.loads((tmp_path / "out" / "preds.json").read_text())
    assert list(predictions) == ["fixed"]
    assert_fixes(predictions["fixed"]["model_patch"], checkout)


def test_output_is_merged_in_order_and_text_stays_text(environment, monkeypatch):
    monkeypatch.setenv("A", "loses")
    monkeypatch.setenv("B", "forwarded")
    command = 'echo "$A"; echo "$B" >&2; pwd; echo "${UNSET-unset}" >&2; exit 3'
    output = "$(id) 'a\nforwarded\n/work\nunset\n"
    expected = {"output": output, "returncode": 3, "exception_info": ""}
    assert environment.execute({"command": command}) == expected
    assert environment.execute({"command": "pwd"}, "/etc")["output"] == "/etc\n"
    assert environment.get_template_vars()["node"] == "sandbox"


def test_what_the_model_causes_is_shown_to_it(environment):
    late = environment.execute({"command": f"echo {SUBMIT}; sleep {FOREVER}"}, timeout=2)
    assert (late["output"], late["returncode"]) == (f"{SUBMIT}\n", -1)
    assert "timed out" in late["exception_info"]
    assert "memory" in environment.execute({"command": "tail /dev/zero"})["exception_info"]
    for command in "echo a\0b", "echo \ud800", "echo " + "x" * 200_000:
        assert environment.execute({"command": command})["returncode"] == 126
    assert environment.execute({"command": f"echo {SUBMIT}; false"})["returncode"] == 1


def test_a_patch_is_submitted_whole_or_not_at_all(environment):
    with pytest.raises(Submitted) as raised:
        environment.execute({"command": f"echo {SUBMIT}; yes $'+a\\r' | head -n 3000000"})
    is_whole = raised.value.messages[0]["extra"]["submission"] == "+a\r\n" * 3_000_000
    assert is_whole
    cut = environment.execute({"command": f"echo {SUBMIT}; head -c 65M /dev/zero"})
    assert "cannot be submitted" in cut["exception_info"]


def test_a_fault_is_raised(environment):
    environment.sandbox.stop()
    with pytest.raises(SandboxNotFound):
        environment.execute({"command": "true"})


def test_dropping_the_environment_stops_its_sandbox(node):
    id = DsecEnvironment(image="debian").sandbox.id
    with sync.DSecClient() as client, pytest.raises(SandboxNotFound):
        client.attach(id)


def test_the_settings_of_docker_are_refused():
    with pytest.raises(ValidationError, match="run_args"):
        DsecEnvironment(image="debian", run_args=["--gpus", "all"])
