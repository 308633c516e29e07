"""Nothing that a model does in its sandbox, or puts into a command, is blamed on anyone else."""

import uuid
from contextlib import AsyncExitStack, contextmanager

import pytest
from harness.inside import sh
from harness.timing import FOREVER, PATIENCE_S, scaled

from libdsec import DSecContainerRunArgs, DSecError


def py(code):
    return f"python3 -c '{code}'"


def lasting(script):
    return f"({script}) </dev/null &>/dev/null & sleep 0.3"


WRECKS = {
    # Its system.
    "removes everything": "rm -rf --no-preserve-root /",
    "removes the shell": "rm /bin/sh /bin/bash /bin/dash",
    "removes the loader": "rm -f /lib64/* /lib/x86_64-linux-gnu/ld-*",
    "empties libc": ": >/lib/x86_64-linux-gnu/libc.so.6",
    "preloads a missing library": "echo /missing.so >/etc/ld.so.preload",
    "replaces the shell with an endless loop": (
        "printf '#!/bin/dash\\nwhile :; do :; done' >/x; chmod +x /x; mv /x /bin/bash"
    ),
    "removes /etc": "rm -rf /etc",
    "removes /tmp": "rm -rf /tmp",
    "makes /tmp a file": "rm -rf /tmp; touch /tmp",
    "renames /usr": "mv /usr /old",
    "forbids the root": "chmod 000 /",
    "gives the root away": "chown nobody / /repo",
    "removes the devices": "rm -rf /dev/*",
    "empties the users": ": >/etc/passwd; : >/etc/group",
    "makes the users a pipe": "rm /etc/passwd; mkfifo /etc/passwd",
    "makes the users endless": "ln -sf /dev/zero /etc/passwd",
    "makes the users huge": "truncate -s 20G /etc/passwd",
    "makes the users a folder": "rm /etc/passwd; mkdir /etc/passwd",
    "fills the users with noise": "head -c 1M /dev/urandom >/etc/passwd",
    "rewrites the hosts": "rm -f /etc/hosts /etc/resolv.conf; mkdir /etc/hosts",
    # What its trainer will read and pack.
    "removes its folder": "rm -rf /repo",
    "makes its folder a file": "rm -rf /repo; touch /repo",
    "makes its folder a link": "rm -rf /repo; ln -s /etc /repo",
    "makes its folder a loop": "rm -rf /repo; ln -s /repo /repo",
    "points its folder at /proc": "rm -rf /repo; ln -s /proc/1/root /repo",
    "makes the answer a pipe": "rm answer; mkfifo answer",
    "makes the answer endless": "ln -sf /dev/zero answer",
    "makes the answer a terminal": "ln -sf /dev/ptmx answer",
    "makes the answer a folder": "rm answer; mkdir answer",
    "makes the answer a socket": "rm answer; "
    + py('import socket; socket.socket(socket.AF_UNIX).bind("answer")'),
    "makes the answer sparse": "truncate -s 50G answer",
    "makes a file larger than any disk": "truncate -s 1000P huge",
    "digs 3,000 deep": py('import os\nfor _ in range(3000): os.mkdir("d"); os.chdir("d")'),
    "digs a path too long": py(
        'import os\nfor _ in range(40): os.mkdir("d"*250); os.chdir("d"*250)'
    ),
    "uses names that are no text": "touch $'\\xff\\xfe' $'a\\nb' ' ' -- -rf",
    "uses the names of whiteouts": "touch .wh.answer .wh..wh..opq",
    "makes a whiteout": "mknod gone c 0 0",
    "sets overlay attributes": py(
        'import os\nfor n in "user", "trusted": os.setxattr(".", n + ".overlay.opaque", b"y")'
    ),
    "sets many attributes": py(
        'import os\nfor n in range(300): os.setxattr("answer", f"user.{n}", bytes(3000))'
    ),
    "makes many links": py('import os\nfor n in range(3000): os.link("answer", str(n))'),
    "sets absurd times": "touch -d @-99999999999 answer; touch -d @99999999999999 late",
    "sets every mode bit": "chmod -R 7777 .; chmod 000 answer",
    "makes a long link": "ln -s $(printf 'x%.0s' $(seq 4095)) link",
    "keeps changing its files": lasting("while :; do mkdir a; touch a/b; rm -r a; done"),
    # Its limits.
    "fills its disk": "cat /dev/zero >big",
    "fills its disk with names": py('for n in range(10**7): open("x"*200 + str(n), "w")'),
    "fills its disk through a mapping": py(
        'import mmap; f = open("m", "w+b"); f.truncate(1 << 26); m = mmap.mmap(f.fileno(), 0)\n'
        "for at in range(0, 1 << 26, 4096): m[at] = 1"
    ),
    "breaks off a direct write": py(
        "import ctypes, mmap, os; libc = ctypes.CDLL(None); m = mmap.mmap(-1, 1 << 22)\n"
        "at = ctypes.addressof(ctypes.c_char.from_buffer(m)); m[0] = 1\n"
        "libc.mprotect(ctypes.c_void_p(at + (1 << 21)), 1 << 21, 0)\n"
        'f = os.open("direct", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)\n'
        "libc.write(f, ctypes.c_void_p(at), 1 << 22)"
    ),
    "fills its shared memory": "cat /dev/zero >/dev/shm/big",
    "runs out of memory": py('b"a" * (1 << 30)'),
    "keeps running out of memory": lasting("while :; do tail /dev/zero; done"),
    "fills its memory for good": py(
        "import ctypes; libc = ctypes.CDLL(None); libc.shmat.restype = ctypes.c_void_p\n"
        "while True: ctypes.memset(libc.shmat(libc.shmget(0, 1 << 20, 0o600), 0, 0), 1, 1 << 20)"
    ),
    "takes every process": lasting(f"while :; do sleep {FOREVER} & done"),
    "takes every terminal": lasting(
        py(
            "import os, time\ntry:\n while True: os.openpty()\n"
            f"except OSError: time.sleep({FOREVER})"
        )
    ),
    "keeps every core busy": lasting("for n in $(seq 20); do while :; do :; done & done"),
    "floods its output": "yes",
    # Its processes.
    "kills everything": "kill -9 -1",
    "keeps killing everything": lasting("while :; do kill -9 -1; sleep 0.01; done"),
    "keeps stopping everything": lasting("while :; do kill -STOP -1; sleep 0.01; done"),
    "signals process 1": "for n in $(seq 64); do kill -$n 1; done",
    "calls what is refused": lasting("while :; do mount -t tmpfs x /mnt; unshare -U true; done"),
    "writes to its cgroups and settings": (
        "find /sys/fs/cgroup /proc/1 -maxdepth 2 -type f | while read f; do echo 1 >$f; done"
    ),
    "holds a lease on the answer": lasting(
        py(
            "import fcntl, signal, time; signal.signal(signal.SIGIO, signal.SIG_IGN)\n"
            'f = open("answer", "r+")\n'
            "fcntl.fcntl(f, fcntl.F_SETLEASE, fcntl.F_WRLCK); time.sleep(3)"
        )
    ),
}

# What `make test` tries. The rest take minutes.
QUICK = {
    *("removes everything", "makes its folder a link", "makes the answer sparse", "fills its disk"),
    *("digs 3,000 deep", "takes every terminal", "takes every process", "kills everything"),
    *("breaks off a direct write", "fills its memory for good", "makes the users a pipe"),
}


@contextmanager
def scorable():
    """The block gives a result, or an error that a trainer is told to score."""
    try:
        yield
    except DSecError as error:
        assert error.blame == "workload", repr(error)


@pytest.mark.parametrize(
    "wreck",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in WRECKS],
)
async def test_a_wrecked_sandbox_is_the_workloads_doing(create, tmp_path, wreck):
    sandbox = await create(
        memory_limit_mb=128, disk_limit_mb=32, pids_limit=64, cpu_cores_limit=0.5
    )
    await sh(sandbox, "mkdir /repo; echo 42 >/repo/answer")
    await sandbox.run_shell(WRECKS[wreck], cwd="/repo", timeout=scaled(2))

    with scorable():
        await sandbox.run_shell("cat answer >/dev/null", cwd="/repo", timeout=0.5)
    with scorable():
        await sandbox.run(["id"], user="nobody", timeout=0.5)
    with scorable():
        async with await sandbox.start(["true"], pty=True, timeout=0.5) as process:
            await process.wait()
    with scorable():
        async with sandbox.session() as shell:
            await shell.run_shell("true", timeout=0.5)
    with scorable():
        await sandbox.read_file("/repo/answer", max_bytes=1 << 20)
    with scorable():
        await sandbox.write_file("/repo/tests/new", "test")
    with scorable():
        await sandbox.download("/repo", tmp_path / "repo", max_bytes=16 << 20)
    with scorable():
        await sandbox.pack_diff(f"wreck-{uuid.uuid4().hex}", ["/repo"])
    async with AsyncExitStack() as forks:
        with scorable():
            fork = await forks.enter_async_context(*await sandbox.fork(1, timeout=PATIENCE_S))
            await fork.run(["true"], timeout=0.5)


@pytest.mark.parametrize(
    "text",
    ["a\0b", "\ud800", "x" * (200 << 10), "x" * (40 << 20)],
    ids=["NUL", "half", "long", "huge"],
)
async def test_what_a_model_writes_into_a_command_is_its_doing(sandbox, text):
    with scorable():
        await sandbox.run_shell(f"echo {text}")
    with scorable():
        await sandbox.run(["echo", text])
    with scorable():
        await sandbox.run(["cat"], stdin=text)
    with scorable():
        async with sandbox.session() as shell:
            await shell.run_shell(f"echo {text}")
    with scorable():
        await sandbox.read_file(f"/{text}")
    with scorable():
        await sandbox.write_file(f"/{text}", text)
    assert await sh(sandbox, "echo alive") == "alive"


async def test_a_trainers_mistake_is_the_callers(client, create):
    sandbox, stopped = await create(), await create()
    await stopped.stop()
    mistakes = (
        client.run_container(DSecContainerRunArgs("no-such-image")),
        sandbox.run(["true"], timeout=-1),
        sandbox.run(["true"], user="no-such-user"),
        sandbox.pack_diff("../up"),
        stopped.run(["true"]),
    )
    for mistake in mistakes:
        with pytest.raises(DSecError) as raised:
            await mistake
        assert raised.value.blame == "caller", repr(raised.value)
