"""Checks the whole repository. Run it from the root, as `python -m scripts.import_circles`."""

import json
import subprocess
import sys
from pathlib import Path

from .circles import describe, find_circles
from .python import read_packages
from .rust import read_crate


def crate_roots() -> list[Path]:
    metadata = json.loads(output_of("cargo metadata --no-deps --format-version=1"))
    targets = (target for package in metadata["packages"] for target in package["targets"])
    return sorted(
        {Path(target["src_path"]).resolve().relative_to(Path.cwd()) for target in targets}
    )


def outermost_packages() -> list[Path]:
    files = output_of("git ls-files --cached --others --exclude-standard */__init__.py")
    folders = {file.parent for file in map(Path, files.splitlines()) if file.exists()}
    return sorted(folder for folder in folders if folder.parent not in folders)


def output_of(command: str) -> str:
    return subprocess.check_output(command.split(), text=True)


trees = [*map(read_crate, crate_roots()), read_packages(outermost_packages())]
circles = [circle for tree in trees for circle in find_circles(tree)]
for circle in circles:
    print(f"an import circle crosses a folder: {describe(circle)}\n")
sys.exit(1 if circles else 0)
