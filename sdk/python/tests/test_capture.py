import random
from types import SimpleNamespace

import pytest

from libdsec._capture import Capture

EXIT = SimpleNamespace(
    status="exited",
    exit_code=0,
    duration_s=0.0,
    cpu_s=0.0,
    stalled_s=0.0,
    max_rss_bytes=0,
    truncated=False,
    shell_replaced=False,
    pids_limit_reached=False,
    shared_gpu=False,
)


@pytest.mark.parametrize("limit", [0, 1, 2, 7, 100, 999, 1000, 1001])
@pytest.mark.parametrize("piece", [1, 13, 1000])
def test_the_head_and_the_tail_are_kept(limit, piece):
    data = random.Random(0).randbytes(1000)
    capture = Capture(limit)
    for start in range(0, len(data), piece):
        capture.add(SimpleNamespace(is_stderr=False, data=data[start : start + piece]))
    result = capture.result(EXIT)

    dropped = max(len(data) - limit, 0)
    assert result.stdout == data[: limit // 2] + data[limit // 2 + dropped :]
    assert result.truncated == (dropped > 0)
    assert result.stderr == b""
