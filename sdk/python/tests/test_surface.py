"""`libdsec.sync` mirrors `libdsec`, the stub matches the native module, and old pickles load."""

import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import libdsec
from libdsec import sync

HERE = Path(__file__).parent
MIRRORED = ["DSecClient", "FullVM", "Group", "Process", "Sandbox", "Session"]


def signature(function):
    """Awaiting an `OpeningSession` gives what the blocking form returns."""
    return str(inspect.signature(function)).replace("OpeningSession", "Session")


def public_signatures(cls):
    return {
        name: signature(member.fget if isinstance(member, property) else member)
        for name, member in vars(cls).items()
        if not name.startswith("_")
    }


def test_both_export_the_same_names():
    assert sync.__all__ == libdsec.__all__
    for name in set(libdsec.__all__) - set(MIRRORED):
        assert getattr(sync, name) is getattr(libdsec, name)


@pytest.mark.parametrize("name", MIRRORED)
def test_methods_have_the_same_signatures(name):
    assert public_signatures(getattr(sync, name)) == public_signatures(getattr(libdsec, name))


def test_clients_are_made_alike():
    assert inspect.signature(sync.DSecClient) == inspect.signature(libdsec.DSecClient)


def test_the_stub_matches_the_native_module(tmp_path):
    pytest.importorskip("mypy")
    stubtest = [sys.executable, "-m", "mypy.stubtest", "libdsec._native"]
    checked = subprocess.run(stubtest, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_the_generated_files_are_current():
    check = [sys.executable, HERE.parent / "generate.py", "--check"]
    checked = subprocess.run(check, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr


def test_blocking_handles_that_version_0_1_0_pickled_still_load():
    handles = pickle.loads((HERE / "handles-0.1.0.pickle").read_bytes())
    assert [(type(handle), repr(handle)) for handle in handles] == [
        (sync.DSecClient, "<DSecClient unix:///none>"),
        (sync.Sandbox, "<Sandbox a>"),
        (sync.FullVM, "<Sandbox b>"),
        (sync.Session, "<Session 1 of a>"),
    ]
    with pytest.raises(libdsec.Unavailable, match="no node is running"):
        handles[1].info()
