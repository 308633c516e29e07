"""Turns `python3 main.py` into a fork server. Python imports this as `sitecustomize`.

The last thing that Python does before it opens its script is to ask `sys.path_hooks` about it.
Ours answers only in a forked copy, in a container. The interpreter then runs the script itself, so
`__main__`, tracebacks and exit codes need no imitation. This is for any Python from 3.9 up.
"""

from __future__ import annotations

import _socket
import _thread
import atexit
import ctypes
import gc
import os
import select
import sys
from _signal import SIG_BLOCK, SIG_SETMASK, SIGCHLD, pthread_sigmask  # type: ignore[import-not-found]
from _weakref import ref

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

MODULES = os.environ.pop("DSEC_MODULES").split()
CAPABILITIES = int(os.environ.pop("DSEC_CAPABILITIES"))
REQUESTS = 3
READY = b"ready"
MAX_DESCRIPTORS = 16
CAPABILITY_VERSION = 0x20080522

# `exit_code` rests on how these end a script. In any other, a failure could pass for a success.
CAN_EXIT_EARLY = sys.implementation.name == "cpython" and sys.version_info < (3, 14)
# Listing more objects than this could take a program over its memory limit.
MAX_NEW_BLOCKS = 100_000

# The `random` module seeds itself again after a fork. These do not.
SEEDED_MODULES = ("numpy.random", "torch")

libc = ctypes.CDLL(None, use_errno=True)


class Witness:
    """Made in each copy. If the collector cannot find it, it cannot find the program's objects."""

    blocks_at_fork = 0


def install() -> None:
    """Leaves the path as it would have been, and runs the image's own `sitecustomize`."""
    # Handlers run last to first. Frozen objects would keep the script's own from being finalized.
    is_last = atexit._ncallbacks() == 0
    atexit.register(gc.unfreeze)
    if is_last and CAN_EXIT_EARLY:
        atexit.register(exit_early)
        # A tracer that the script has left on must not see it.
        atexit.register(sys.settrace, None)
        atexit.register(sys.setprofile, None)
    sys.path_hooks.append(before_script)
    folder, _, rest = os.environ.pop("PYTHONPATH").partition(":")
    if rest:
        os.environ["PYTHONPATH"] = rest
    sys.path.remove(folder)
    sys.path_importer_cache.pop(folder, None)
    this = sys.modules.pop(__name__)
    try:
        load(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


def load(module: str) -> None:
    try:  # noqa: SIM105 (contextlib would stay loaded)
        __import__(module)
    except ImportError:
        pass


def before_script(path: str) -> NoReturn:
    if os.path.abspath(path) == os.path.abspath(sys.argv[0]):
        sys.path_hooks.remove(before_script)
        for module in MODULES:
            load(module)
        refuse_what_cannot_be_copied()
        become_copy()
    raise ImportError


def become_copy() -> None:
    # Each page that a copy writes to is copied, so all that can be done before the fork is.
    loaded = {name.partition(".")[0] for name in sys.modules} - {"__main__"}
    seeders = [sys.modules[name].seed for name in SEEDED_MODULES if name in sys.modules]
    folder, command = os.getcwd(), read_command()
    header = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0)
    sets = (ctypes.c_uint32 * 6)(CAPABILITIES, CAPABILITIES)
    capset, _ = libc.capset, libc.fflush
    compile("def f(x: int = 1):\n    assert [x for x in x] == f'{x}', 1.0", "", "exec")
    Witness.blocks_at_fork = sys.getallocatedblocks()

    handed = fork_on_request()
    gate, stdin, stdout, stderr, _pid, mount, net, ipc, *join_files = handed
    try:
        for entrance in join_files:
            os.write(entrance, b"0")
        for namespace in mount, net, ipc:
            checked(libc.setns(namespace, 0))
        checked(capset(header, sets))
        os.setsid()
        os.chdir(folder)
        os.dup2(stdin, 0)
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        for seed in seeders:
            seed()
        os.write(gate, READY)
        cores, *variables = os.read(gate, 65536).split(b"\0")
        os.sched_setaffinity(0, map(int, cores.split()))
        for variable in variables:
            key, _, value = variable.partition(b"=")
            os.environb[key] = value
    except BaseException as error:
        os.write(gate, repr(error).encode())
        os._exit(1)
    for descriptor in handed:
        os.close(descriptor)

    # A file of the call's that is named like a loaded module must win over it.
    for name in os.listdir(folder):
        if name.partition(".")[0] in loaded:
            os.execv(sys.executable, command)
    witnesses.append(Witness())


def refuse_what_cannot_be_copied() -> None:
    with open("/proc/self/maps") as maps:
        if any(line.split()[1] in ("rw-s", "rwxs") for line in maps):
            raise RuntimeError("a preloaded module has memory that all calls would share")
    # The listing holds one itself.
    if len(os.listdir("/proc/self/fd")) > REQUESTS + 2:
        raise RuntimeError("a preloaded module has an open file that all calls would share")
    if _thread._count():
        raise RuntimeError("a preloaded module has a thread that no call would have")


def read_command() -> list[bytes]:
    with open("/proc/self/cmdline", "rb") as file:
        return file.read().split(b"\0")[:-1]


def fork_on_request() -> list[int]:
    """Returns in each copy, with the descriptors that a call container sent for it."""
    requests = _socket.socket(fileno=REQUESTS)
    mask = pthread_sigmask(SIG_BLOCK, [SIGCHLD])
    deaths = checked(libc.signalfd(-1, (ctypes.c_uint64 * 16)(1 << (SIGCHLD - 1)), 0))
    room = _socket.CMSG_SPACE(4 * MAX_DESCRIPTORS)
    reports: dict[int, int] = {}
    sys.stdout.flush()
    sys.stderr.flush()
    libc.fflush(None)
    # A collection in a copy would write to every object, and so copy every page.
    gc.collect()
    gc.freeze()
    requests.send(READY)
    os.dup2(0, 1)
    os.dup2(0, 2)

    while True:
        ready = select.select([REQUESTS, deaths], [], [])[0]
        if deaths in ready:
            os.read(deaths, 128)
            report_deaths(reports)
        if REQUESTS in ready:
            report, *handed = memoryview(requests.recvmsg(1, room)[1][0][2]).cast("i")
            try:
                checked(libc.setns(handed[4], 0))
                pid = os.fork()
            except OSError:
                # The call container is gone, or hears of the failure as its descriptors close.
                handed.append(report)
            else:
                if pid == 0:
                    break
                reports[pid] = report
            for descriptor in handed:
                os.close(descriptor)

    requests.close()
    for descriptor in deaths, report, *reports.values():
        os.close(descriptor)
    pthread_sigmask(SIG_SETMASK, mask)
    return handed


def report_deaths(reports: dict[int, int]) -> None:
    while True:
        try:
            pid, status, used = os.wait4(-1, os.WNOHANG)
        except ChildProcessError:
            return
        if pid == 0:
            return
        if pid in reports:
            try:
                cpu_us = (used.ru_utime + used.ru_stime) * 1e6
                os.write(reports[pid], b"%d %d %d" % (status, cpu_us, used.ru_maxrss))
            except OSError:
                pass  # The call was cancelled.
            finally:
                os.close(reports.pop(pid))


def exit_early() -> None:
    """Skips taking the interpreter apart, which is costly, if the program could not tell."""
    try:
        code = exit_code()
        if code is None or may_have_finalizers():
            return
        for stream in sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__:
            stream.flush()  # type: ignore[union-attr]
        libc.fflush(None)
    except Exception:
        return
    real_exit(code)


def may_have_finalizers() -> bool:
    if sys.getallocatedblocks() > Witness.blocks_at_fork + MAX_NEW_BLOCKS:
        return True
    objects = gc.get_objects()
    kinds = set(map(type, objects))
    if Witness not in kinds or any(hasattr(kind, "__del__") for kind in kinds):
        return True
    callbacks = [each.__callback__ for each in objects if type(each) is ref and each.__callback__]
    # That one belongs to the caches of `abc`.
    return any(callback.__name__ != "_destroy" for callback in callbacks)


def exit_code() -> int | None:
    """The code that the interpreter is about to exit with, or None if that cannot be known here."""
    # It takes these two back when a script has run to its end, but not on the way of `SystemExit`.
    if "__file__" in script or "__cached__" in script or "__loader__" not in script:
        return None
    if not hasattr(sys, "last_value"):
        return 0
    trace = sys.last_traceback
    if trace is None or not isinstance(sys.last_value, Exception):
        return None
    frame = trace.tb_frame
    is_script = frame.f_globals is script and frame.f_code.co_name == "<module>"
    # A script that caught it has gone on from there.
    return 1 if is_script and frame.f_lasti == trace.tb_lasti else None


def checked(returned: int) -> int:
    if returned < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return returned


script, real_exit = vars(sys.modules["__main__"]), os._exit
witnesses: list[Witness] = []
install()
