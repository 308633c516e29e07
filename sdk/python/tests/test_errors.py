import errno
import pickle

import pytest

import libdsec
from libdsec import DSecError, FileError
from libdsec._errors import from_fault

CODES = [error.__name__ for error in DSecError.__subclasses__() if not issubclass(error, OSError)]


@pytest.mark.parametrize("retryable", [False, True])
@pytest.mark.parametrize("code", CODES)
def test_a_fault_keeps_its_class_and_advice_through_pickling(code, retryable):
    error = pickle.loads(pickle.dumps(from_fault(code, "the reason", retryable, 0)))
    assert type(error) is getattr(libdsec, code)
    assert (str(error), error.retryable) == ("the reason", retryable)


@pytest.mark.parametrize("code", ["Internal", "Protocol", None])
def test_other_codes_are_the_base_class(code):
    error = from_fault(code, "the reason", True, 0)
    assert type(error) is DSecError
    assert error.retryable


@pytest.mark.parametrize(
    ("number", "builtin"),
    [
        (errno.ENOENT, FileNotFoundError),
        (errno.EACCES, PermissionError),
        (errno.EPERM, PermissionError),
        (errno.EISDIR, IsADirectoryError),
        (errno.ENOTDIR, NotADirectoryError),
        (errno.EEXIST, FileExistsError),
        (errno.EDQUOT, OSError),
    ],
)
def test_a_file_fault_is_also_the_builtin_error(number, builtin):
    error = pickle.loads(pickle.dumps(from_fault("File", "/a: the reason", False, number)))
    assert isinstance(error, builtin)
    assert isinstance(error, FileError)
    assert (error.errno, error.strerror) == (number, "/a: the reason")


def test_a_file_fault_never_passes_for_a_timeout():
    assert not isinstance(from_fault("File", "/a", False, errno.ETIMEDOUT), TimeoutError)


def test_a_service_fault_is_a_connection_error_whatever_its_number():
    error = pickle.loads(pickle.dumps(from_fault("Service", "the reason", False, errno.ETIMEDOUT)))
    assert type(error) is libdsec.ServiceError
    assert isinstance(error, ConnectionError)
    assert (error.errno, error.retryable) == (errno.ETIMEDOUT, False)
