"""What the backends share, which needs none of their harnesses."""

import subprocess
import sys


def test_the_sdk_imports_no_harness():
    script = "import sys, libdsec.sync; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "libdsec" in loaded
    assert not {"harbor", "inspect_ai", "minisweagent", "pydantic"} & set(loaded)
