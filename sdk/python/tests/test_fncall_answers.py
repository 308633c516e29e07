"""An answer that is incomplete, too large or not asked for is a fault, and never a result."""

from dataclasses import dataclass

import pytest

from libdsec import DSecError, DSecFnCallArgs, _fncall


# Stand-ins, since only a node can make the real messages.
@dataclass
class Part:
    kind: str
    path: str | None = None


@dataclass
class Chunk:
    data: bytes
    is_stderr: bool = False


@dataclass
class Exit:
    exit_code: int
    status: str = "exited"
    duration_s: float = 0.0
    cpu_s: float = 0.0
    stalled_s: float = 0.0
    max_rss_bytes: int = 0
    truncated: bool = False
    shell_replaced: bool = False
    pids_limit_reached: bool = False
    shared_gpu: bool = False


COMPILED = [Part("Compile"), Exit(0)]
RAN = [Part("Run"), Exit(0)]


@pytest.fixture
def read(monkeypatch):
    def read(messages):
        args = DSecFnCallArgs("debian", "", fetch_files=["a", "b"], max_output_bytes=4)
        answer = _fncall._Answer(args)
        for message in messages:
            answer.add(message)
        return answer.result()

    for kind in Part, Chunk, Exit:
        monkeypatch.setattr(_fncall, kind.__name__, kind)
    monkeypatch.setattr(_fncall, "MAX_FNCALL_DATA_BYTES", 4)
    return read


def test_output_is_cut_and_files_are_whole(read):
    run = [Part("Run"), Chunk(b"123456"), Exit(7)]
    result = read(
        [*COMPILED, *run, Part("File", "a"), Chunk(b"12"), Chunk(b"34"), Part("File", "b")]
    )
    assert (result.stdout, result.truncated, result.exit_code) == (b"1256", True, 7)
    assert result.files == {"a": b"1234", "b": b""}


FAULTS = {
    "nothing": [],
    "no-run": COMPILED,
    "no-exit": [*COMPILED, Part("Run"), Chunk(b"1")],
    "two-runs": RAN + RAN,
    "compile-after-run": RAN + COMPILED,
    "stray-chunk": [*RAN, Chunk(b"1")],
    "other-path": [*RAN, Part("File", "../a")],
    "too-much": [*RAN, Part("File", "a"), Chunk(b"123"), Part("File", "b"), Chunk(b"45")],
}


@pytest.mark.parametrize("messages", FAULTS.values(), ids=FAULTS)
def test_a_bad_answer(read, messages):
    with pytest.raises(DSecError, match="the node"):
        read(messages)
