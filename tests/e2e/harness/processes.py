"""The host's view of processes."""

import multiprocessing
import os
import signal
from pathlib import Path

from .timing import PATIENCE_S, wait_until

NOBODY = 65534


def read(pid, name):
    """A file of the process, which is empty once it has gone."""
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def status(pid):
    fields = (line.partition(":") for line in read(pid, "status").splitlines())
    return {name: value.strip() for name, _, value in fields}


def children(pid):
    """Zombies too, which no cgroup lists."""
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    return [
        each for each in pids if read(each, "stat").rpartition(")")[2].split()[1:2] == [str(pid)]
    ]


def is_zombie(pid):
    return status(pid).get("State", "").startswith("Z")


def suspend(pid):
    """Returns once it has stopped. Its threads run on until one of them takes the signal."""
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: status(pid).get("State", "Z")[0] in "TZ", f"{pid} has stopped")


def peak_memory_mb(pid):
    return int(status(pid)["VmHWM"].removesuffix("kB")) / 1024


def in_forked_child(work):
    """What `work` returns or raises in a child of this process."""

    def report():
        try:
            sender.send(work())
        except Exception as error:
            sender.send(error)

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=report)
    with receiver, sender:
        child.start()
        try:
            assert receiver.poll(PATIENCE_S), "the child did not answer"
            return receiver.recv()
        finally:
            child.kill()
            child.join()


def become_nobody():
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
