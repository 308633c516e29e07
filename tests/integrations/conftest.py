"""The real harnesses against a real node. `make test-integrations` installs and runs them."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness.fixtures import *  # noqa: E402, F403
from harness.node import run  # noqa: E402

from libdsec import sync  # noqa: E402

OFFLINE = {
    "HARBOR_TELEMETRY": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MSWEA_CONFIGURED": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray to loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
}
LOOPBACK_ONLY = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def pytest_configure(config):
    """Before any harness is imported, since they read and write their users' folders then."""
    home = tempfile.TemporaryDirectory(prefix="dsec-home-")
    config.add_cleanup(home.cleanup)
    for name in list(os.environ):
        if name.startswith(("DSEC_TOKEN", "HARBOR_", "HF_", "INSPECT_", "MSWEA_", "RAY_", "XDG_")):
            del os.environ[name]
    os.environ.update(OFFLINE, HOME=home.name, RAY_TMPDIR=home.name)
    # Without this file Ray asks the metadata services of clouds where it is, even with usage off.
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}")
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
        os.environ["PYTHONPYCACHEPREFIX"] = f"{home.name}/bytecode"


@pytest.fixture
def node(networked_node, monkeypatch):
    """The harnesses' default node, whose sandboxes have no way out. None may be left on it."""
    monkeypatch.setenv("DSEC_ENDPOINT", networked_node.endpoint)
    yield networked_node
    with sync.DSecClient() as client:
        left = client.list()
        for sandbox in left:
            sandbox.stop()
    assert not left


@pytest.fixture
def tool(node, tmp_path):
    """Runs a harness's program, which reaches the node's socket and a loopback of its own."""

    def tool(program, *arguments, env=None, **options):
        usual = {
            "DSEC_ENDPOINT": node.endpoint,
            "PYTHONPATH": Path(__file__).parent,
            "COLUMNS": 200,
        }
        env = usual | (env or {})
        argv = [*LOOPBACK_ONLY, Path(sys.executable).with_name(program), *arguments]
        return run(argv, env=env, cwd=tmp_path, **options)

    return tool
