"""`dsec sim`, and its side on a real node. The model itself is tested in simulator/tests."""

import json

import pytest
from harness.inside import sh
from harness.node import binary, run

SMALL = """
duration = "0 s"
cluster.nodes = 1
[workload.small]
sandboxes = 12
commands_each = 2
think_time = "10 ms"
command_cpu = "1 ms"
base_size = "0 B"
memory = "1 MB"
"""


def sim(*arguments, **options):
    return run([binary(), "sim", *arguments], **options)


def test_the_printed_scenario_runs_and_is_planned_for(tmp_path):
    (path := tmp_path / "mine.toml").write_text(sim("show").stdout)
    small = "--peak-hour", "--scale", "0.05", "--seed", "7"
    found = json.loads(sim("run", path, *small, "--json", "--html", tmp_path / "page").stdout)
    assert found == json.loads(sim("run", "paper", *small, "--json").stdout)
    assert found["nodes"] == 8 and found["peak_creates_per_second"] >= 2500
    assert found["sandboxes_created"] > found["peak_concurrency"] >= 19_000
    assert f"{found['peak_concurrency']:,} at the peak" in (tmp_path / "page").read_text()
    assert "on seats" in sim("run", "paper", *small, "--saturation").stdout

    plan = json.loads(sim("plan", "paper", *small, "--seeds", "1", "--json").stdout)
    assert plan["nodes"] == -(-found["peak_concurrency"] // 3200)
    refused = sim("run", path, "--set", "node.memory=3h", expect=1)
    assert "node.memory" in refused.stderr and "is not a size" in refused.stderr


async def test_what_dsec_log_exports_is_a_workload(node, sandbox, tmp_path):
    for script in "true", "sleep 0.2", "true":
        await sh(sandbox, script)
    (tmp_path / "log.jsonl").write_text(node.cli("log", "--json", sandbox.id).stdout)
    (path := tmp_path / "replay.toml").write_text(SMALL + 'trajectories = "log.jsonl"')
    commands = json.loads(sim("run", path, "--json").stdout)["command_latency_s"]
    assert commands["count"] == 36 and commands["max"] >= 0.2


@pytest.mark.slow
def test_a_node_is_calibrated_and_checked_and_left_empty(new_node, tmp_path):
    node = new_node(max_sandboxes=20).start()
    profile, scenario = tmp_path / "profile.toml", tmp_path / "small.toml"
    profile.write_text(node.cli("sim", "calibrate", "debian", "--cores", "1").stdout)
    scenario.write_text(SMALL)
    assert "seats = 20  # measured" in profile.read_text()
    check = "sim", "check", scenario, "--profile", profile, "--image", "debian", "--json"
    for figures in json.loads(node.cli(*check).stdout).values():
        assert (figures["sandboxes_created"], figures["command_latency_s"]["count"]) == (12, 24)
    assert node.cli("ps", "-q").stdout == ""
    assert (
        "at most 30000" in node.cli("sim", "check", "paper", "--image", "debian", expect=1).stderr
    )
