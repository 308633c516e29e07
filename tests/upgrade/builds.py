"""The two sides of an upgrade."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.node import binary, run
from harness.timing import SLOWDOWN

HERE = Path(__file__).parent

CALL = """
import importlib, json, sys
module, function, arguments = sys.argv[1:]
print(json.dumps(getattr(importlib.import_module(module), function)(*json.loads(arguments))))
"""


@dataclass(frozen=True)
class Build:
    """A `dsec` binary, and a Python that has the same commit's SDK."""

    checkout: Path
    program: Path
    python: Path

    @classmethod
    def release(cls) -> "Build":
        checkout = Path(os.environ["DSEC_TEST_RELEASE"])
        return cls(checkout, checkout / "target/release/dsec", checkout / ".venv/bin/python")

    @classmethod
    def current(cls) -> "Build":
        return cls(HERE.parents[1], Path(binary()), Path(sys.executable))

    def call(self, function: Callable[..., Any], *arguments: Any, token: str | None = None) -> Any:
        """Runs a function of these tests with this SDK. Arguments and value pass as JSON."""
        env = {
            "PYTHONPATH": f"{HERE}:{HERE.parent / 'e2e'}",
            "DSEC_BIN": self.program,
            "DSEC_TEST_SLOWDOWN": SLOWDOWN,
        } | ({"DSEC_TOKEN": token} if token else {})
        call = function.__module__, function.__name__, json.dumps(arguments)
        done = run([self.python, "-B", "-c", CALL, *call], env=env, expect=None)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)
