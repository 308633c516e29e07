"""What the backends share, which needs none of their harnesses."""

import subprocess
import sys

import pytest

from libdsec import Unsupported
from libdsec._harness import refuse_entrypoint


def test_the_sdk_imports_no_harness():
    script = "import sys, libdsec.sync; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "libdsec" in loaded
    assert not {"harbor", "inspect_ai", "minisweagent", "pydantic"} & set(loaded)


@pytest.mark.parametrize(
    ("lines", "refused"),
    [
        (["FROM a", 'ENTRYPOINT ["serve"]'], True),
        (["from a", "  entrypoint serve"], True),
        (["FROM a AS base", "ENTRYPOINT serve", "FROM base"], True),
        (["FROM a", "ENTRYPOINT serve", "FROM b"], False),
        (["FROM a", "ENTRYPOINT serve", "ENTRYPOINT [ ]"], False),
        (["FROM a", "# ENTRYPOINT serve", "RUN python3 <<END", "entrypoint = 1", "END"], False),
    ],
)
def test_only_the_entrypoint_that_would_run_is_refused(tmp_path, lines, refused):
    dockerfile = tmp_path / "Dockerfile"
    dockerfile.write_text("\n".join(lines))
    if refused:
        with pytest.raises(Unsupported, match="ENTRYPOINT"):
            refuse_entrypoint(dockerfile)
    else:
        assert refuse_entrypoint(dockerfile) is None
