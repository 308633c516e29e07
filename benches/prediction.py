"""Calibrates the simulator on the node at DSEC_ENDPOINT, and holds its predictions against it.

Each round calibrates anew and then runs every scenario, so a slow spell of the host's hits both.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

ROUNDS = 4
# No round begins that would end later than this.
BUDGET_S = 285
TOLERANCE = 0.15
FIGURES = [(call, share) for call in ("create", "command") for share in ("p50", "p99")]


def sim(*arguments: str | Path) -> str:
    command = [os.environ["DSEC_BIN"], "sim", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def show(seconds: list[float]) -> str:
    scale, unit = (1e3, "ms") if median(seconds) < 1 else (1, "s")
    middle, least, most = (f"{scale * of(seconds):.4g}" for of in (median, min, max))
    return f"{middle} {unit} ({least} to {most})"


def verdict(measured: list[float], predicted: float) -> str:
    if abs(predicted / median(measured) - 1) <= TOLERANCE:
        return f"within {TOLERANCE:.0%}"
    return "within the spread" if min(measured) <= predicted <= max(measured) else "missed"


def main() -> None:
    scenarios = sorted((Path(__file__).parent / "scenarios").glob("*.toml"))
    runs: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder, "profile.toml")
        for rounds in range(1, int(sys.argv[1] if sys.argv[1:] else ROUNDS) + 1):
            profile.write_text(sim("calibrate", "debian"))
            print(profile.read_text(), file=sys.stderr)
            for scenario in scenarios:
                check = sim("check", scenario, "--profile", profile, "--image", "debian", "--json")
                for side, figures in json.loads(check).items():
                    for call, share in FIGURES:
                        row = scenario.stem, f"{call.title()}, {share}"
                        runs[row][side].append(figures[f"{call}_latency_s"][share])
            if (time.monotonic() - start) / rounds * (rounds + 1) > BUDGET_S:
                break

    print(f"The median and the range of {rounds} rounds:\n")
    print("| Workload | | Measured | Simulated | Error | Verdict |\n|---|---|---|---|---|---|")
    for (name, figure), sides in runs.items():
        measured, predicted = sides["measured"], median(sides["simulated"])
        cells = show(measured), show(sides["simulated"]), f"{predicted / median(measured) - 1:+.0%}"
        print(f"| `{name}` | {figure} | {' | '.join(cells)} | {verdict(measured, predicted)} |")


if __name__ == "__main__":
    main()
