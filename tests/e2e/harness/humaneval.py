"""HumanEval as whole programs, which exit with 0 if the solution passes the problem's tests.

The benchmarks use this too, so it imports nothing from the rest of the harness.
"""

from human_eval.data import read_problems

PROBLEMS = 164
RAISING_BODY = "    raise NotImplementedError\n"


def programs(raising: bool) -> list[str]:
    """One for each problem: with its reference solution, or with a body that raises."""
    return [
        f"{problem['prompt']}{RAISING_BODY if raising else problem['canonical_solution']}\n"
        f"{problem['test']}\ncheck({problem['entry_point']})\n"
        for problem in read_problems().values()
    ]
