"""`libdsec.sync` mirrors `libdsec`, and the native module matches its stub."""

import inspect
import subprocess
import sys

import pytest

import libdsec
from libdsec import sync

MIRRORED = ["DSecClient", "FullVM", "Process", "Sandbox", "Session"]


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
