"""The example of a rollout and a reward from Ray actors."""

from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "ray_rollout.py"


def rows(output):
    return [line.split() for line in output.splitlines() if line.startswith(("sum ", "reverse "))]


def test_episodes_get_rewards_and_advantages(tool):
    assert rows(tool("python", EXAMPLE).stdout) == [
        ["sum", "1", "1.00", "+0.38"],
        ["sum", "2", "1.00", "+0.38"],
        ["sum", "1", "0.50", "-0.12"],
        ["sum", "1", "0.00", "-0.62"],
        ["reverse", "2", "1.00", "+0.25"],
        ["reverse", "1", "0.50", "-0.25"],
    ]


def test_a_fault_crosses_ray_and_is_not_scored(tool):
    ran = tool("python", EXAMPLE, "no-such-image", expect=1)
    assert rows(ran.stdout) == []
    assert ran.stderr.count("not scored: RayTaskError(ImageNotFound)") == 6
