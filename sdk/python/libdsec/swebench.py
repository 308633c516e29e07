"""`python -m libdsec.swebench`: mini-swe-agent's SWE-bench runner, with its options, on dsec.

That runner hands an instance's image only to its own environments, and records an empty patch
after any error. So its work on one instance is wrapped.
"""

import json
import sys
from pathlib import Path
from typing import Any

from minisweagent.run.benchmarks import swebench

from . import _errors

ENVIRONMENT_CLASS = "libdsec.minisweagent.DsecEnvironment"
FAULTS = {
    name
    for name, value in vars(_errors).items()
    if isinstance(value, type) and issubclass(value, _errors.DSecError)
}


def had_its_turn(trajectory: Path) -> bool:
    """There is no trajectory if the sandbox did not start."""
    if not trajectory.exists():
        return False
    return json.loads(trajectory.read_text())["info"]["exit_status"] not in FAULTS


def main() -> None:
    run_instance = swebench.process_instance
    unscored: list[str] = []

    def process_instance(
        instance: dict[str, Any], output_dir: Path, config: dict[str, Any], progress_manager: Any
    ) -> None:
        id, image = instance["instance_id"], swebench.get_swebench_docker_image_name(instance)
        ours = {"environment_class": ENVIRONMENT_CLASS, "image": image}
        config = config | {"environment": config.get("environment", {}) | ours}
        run_instance(instance, output_dir, config, progress_manager)
        if not had_its_turn(output_dir / id / f"{id}.traj.json"):
            swebench.remove_from_preds_file(output_dir / "preds.json", id)
            unscored.append(id)

    swebench.process_instance = process_instance
    try:
        swebench.app(prog_name="python -m libdsec.swebench")
    except SystemExit as ended:
        if ended.code or not unscored:
            raise
        names = ", ".join(sorted(unscored))
        sys.exit(f"The sandbox failed, so there is no prediction for: {names}. Run this again.")


if __name__ == "__main__":
    main()
