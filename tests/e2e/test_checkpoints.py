"""Checkpoints, rollbacks, restores and forks with processes, on one node."""

import asyncio
import json
from textwrap import dedent

import pytest
from harness.checkpoints import background, count, start_counter
from harness.inside import errors_of, sh, sleepers, succeeds, until_sleepers
from harness.stores import import_layer
from harness.timing import FOREVER, PATIENCE_S, eventually

from libdsec import (
    CheckpointFailed,
    CheckpointNotFound,
    DSecError,
    InvalidArgument,
    Overloaded,
    SessionNotFound,
    sync,
)
from libdsec import DSecContainerRunArgs as Args

POSTGRES = """
    export PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
    initdb -A trust -U me /tmp/db >/dev/null
    pg_ctl -w -D /tmp/db -o '-k /tmp -c shared_buffers=8MB' -l /tmp/db.log start >/dev/null
"""
PSQL = "$(echo /usr/lib/postgresql/*/bin)/psql -qtA -h 127.0.0.1 -U me postgres"


@pytest.fixture(scope="module")
def databases(session_node):
    import_layer(session_node, "databases")


async def in_tmux(sandbox, line, expected):
    await sh(sandbox, f"tmux send-keys -t main {json.dumps(line + ' ')} Enter")
    seen = f"tmux capture-pane -p -t main | grep -qx {json.dumps(expected)}"
    await eventually(lambda: succeeds(sandbox, seen), f"tmux shows {expected}")


async def test_files_come_back(sandbox):
    await sh(sandbox, "echo 1 >/changed; echo 1 >/removed; rm /etc/issue; echo 1 >/dev/shm/kept")
    point = await sandbox.checkpoint()
    assert (point.sandbox, point.parent, point.durable) == (sandbox.id, None, False)
    for _ in range(2):
        await sh(sandbox, "echo 2 >/changed; rm -r /removed /dev/shm/kept /usr/bin/ls; touch /new")
        await sandbox.rollback(point)
        assert await sh(sandbox, "cat /changed /removed /dev/shm/kept") == "1\n1\n1"
        assert await succeeds(sandbox, "ls && [ ! -e /new ] && [ ! -e /etc/issue ]")


@pytest.mark.lab
@pytest.mark.lab_ci
async def test_processes_and_sessions_carry_on(client, sandbox):
    await start_counter(sandbox)
    session = await sandbox.session()
    await session.run_shell("cd /usr; word=early; greet() { echo $word $PWD; }")
    assert await count(sandbox) == 1
    point = await sandbox.checkpoint()
    assert point.has_processes and await count(sandbox) == 2

    await session.run_shell("word=late; cd /; pkill python3; rm /counter.py")
    await sandbox.rollback(point)
    async with await client.restore(point.id) as restored:
        assert [await count(it) for it in (sandbox, restored, restored, sandbox)] == [2, 2, 3, 3]
    assert (await session.run_shell("greet")).text == "early /usr\n"

    # What has been restored can be saved again.
    later = await sandbox.checkpoint()
    assert later.parent == point.id and await count(sandbox) == 4
    await sandbox.rollback(later)
    assert await count(sandbox) == 4


@pytest.mark.containers_only
async def test_a_database_in_mid_transaction_a_server_tmux_and_a_session(client, create, databases):
    sandbox = await create(toolkits=["databases"])
    await sh(sandbox, POSTGRES, user="nobody", cwd="/tmp")
    await start_counter(sandbox)
    await sh(sandbox, f"tmux new-session -d -s main -x 200 -y 200 '{PSQL}'")
    begin = "create table t (n int); begin; insert into t values (1); select 'open';"
    await in_tmux(sandbox, begin, "open")
    session = await sandbox.session()
    await session.run_shell("export word=kept")
    point = await sandbox.checkpoint()

    await session.run_shell("unset word")
    await sh(sandbox, "pkill -9 'postgres|psql|tmux|python3'; rm -rf /tmp/* /usr/lib/postgresql")
    await sandbox.rollback(point)
    assert (await session.run_shell("echo $word")).text == "kept\n"
    assert await sh(sandbox, f"{PSQL} -c 'select count(*) from t'") == "0"

    async def carry_on(it, number):
        await in_tmux(it, f"insert into t values ({number}); commit; select 'closed';", "closed")
        rows = await sh(it, f"{PSQL} -c 'select n from t order by n'")
        return rows.split(), [await count(it) for _ in range(number)][-1]

    copies = await sandbox.fork(16, processes=True)
    try:
        numbers = range(2, 19)
        outcomes = await asyncio.gather(*map(carry_on, [sandbox, *copies], numbers))
        assert outcomes == [(["1", str(number)], number) for number in numbers]
        durable = await copies[0].checkpoint(durable=True)
    finally:
        await asyncio.gather(*(copy.stop() for copy in copies))
    # Its sandbox has gone, so this comes from the store.
    async with await client.restore(durable) as restored:
        await in_tmux(restored, "select sum(n) * 111 from t;", "444")
    await client.remove_checkpoint(durable)


# Each sets something up, and gives a function that says whether it is as it was.
KINDS_OF_STATE = {
    "pipes": r"""
        r, w = os.pipe()
        os.write(w, b'x')
        ok = lambda: os.read(r, 9) == b'x'
    """,
    "a FIFO": r"""
        os.mkfifo('/p')
        f = os.open('/p', os.O_RDWR)
        os.write(f, b'x')
        ok = lambda: os.read(f, 9) == b'x'
    """,
    "a terminal": r"""
        m, s = os.openpty()
        os.write(m, b'x\n')
        ok = lambda: os.read(s, 9) == b'x\n'
    """,
    "Unix sockets": r"""
        l = socket.socket(socket.AF_UNIX)
        l.bind('/s')
        l.listen()
        a = socket.socket(socket.AF_UNIX)
        a.connect('/s')
        b = l.accept()[0]
        a.send(b'x')
        ok = lambda: b.recv(9) == b'x' and not socket.socket(socket.AF_UNIX).connect('/s')
    """,
    "TCP": r"""
        l = socket.create_server(('', 90))
        a = socket.create_connection(('localhost', 90))
        b = l.accept()[0]
        a.send(b'x')
        ok = lambda: b.recv(9) == b'x' and b.send(b'y') and a.recv(9)
    """,
    "UDP": r"""
        u = socket.socket(type=socket.SOCK_DGRAM)
        u.bind(('', 90))
        ok = lambda: u.sendto(b'x', ('127.0.0.1', 90)) and u.recv(9) == b'x'
    """,
    "/dev/shm": r"""
        f = open('/dev/shm/m', 'w+b')
        f.truncate(9)
        m = mmap.mmap(f.fileno(), 9)
        m[0] = 7
        ok = lambda: m.write(b'ab') and open('/dev/shm/m', 'rb').read(2) == b'ab'
    """,
    "System V memory": r"""
        c = ctypes.CDLL(None)
        i = c.shmget(77, 4096, 0o1600)
        ok = lambda: c.shmget(77, 0, 0) == i
    """,
    "a deleted file": r"""
        f = open('/gone', 'w+')
        f.write('x')
        f.flush()
        os.remove('/gone')
        ok = lambda: os.pread(f.fileno(), 9, 0) == b'x'
    """,
    "a deleted file of the image": r"""
        f = open('/etc/issue')
        os.remove('/etc/issue')
        ok = lambda: 'Debian' in f.read()
    """,
    "a named semaphore": r"""
        s = multiprocessing.get_context('spawn').Semaphore(1)
        s.acquire()
        ok = lambda: not s.acquire(False) and not s.release() and s.acquire(False)
    """,
    "a library that was replaced": r"""
        import sqlite3
        os.system('rm /lib/*/libsqlite3.so.0.*')
        ok = lambda: sqlite3.connect(':memory:').execute('select 1').fetchone()
    """,
    "a memfd": r"""
        f = os.memfd_create('m')
        os.write(f, b'x')
        ok = lambda: os.pread(f, 9, 0) == b'x'
    """,
    "a lock": r"""
        f = open('/lock', 'w')
        fcntl.flock(f, fcntl.LOCK_EX)
        ok = lambda: os.system('flock -n /lock true') != 0
    """,
    "a socket with an owner": r"""
        a, b = socket.socketpair()
        fcntl.fcntl(a, fcntl.F_SETOWN, os.getpid())
        ok = lambda: fcntl.fcntl(a, fcntl.F_GETOWN) == os.getpid()
    """,
    "threads": r"""
        q = queue.Queue()
        t = threading.Thread(target=q.get)
        t.start()
        ok = lambda: t.is_alive() and not q.put(1) and not t.join()
    """,
    "a zombie": r"""
        p = os.fork() or os._exit(7)
        time.sleep(0.1)
        ok = lambda: os.wait() == (p, 7 << 8)
    """,
    "a stopped child": r"""
        p = os.fork() or os.kill(os.getpid(), 19) or os._exit(7)
        os.waitpid(p, os.WUNTRACED)
        ok = lambda: not os.kill(p, 18) and os.wait() == (p, 7 << 8)
    """,
    "another user": r"""
        os.setgroups([5])
        os.setgid(7)
        os.setuid(1000)
        ok = lambda: (os.getresuid(), os.getgid(), os.getgroups()) == ((1000,) * 3, 7, [5])
    """,
    "nobody": r"""
        os.setgid(65534)
        os.setuid(65534)
        ok = lambda: os.stat(tempfile.mkdtemp()).st_uid == 65534
    """,
    "a watch": r"""
        c = ctypes.CDLL(None)
        i = c.inotify_init()
        os.mkdir('/tmp/w')
        c.inotify_add_watch(i, b'/tmp/w', 256)
        ok = lambda: open('/tmp/w/f', 'w') and os.read(i, 99)
    """,
    "files in /proc and /sys": r"""
        p = open('/proc/self/status')
        m = open('/proc/meminfo')
        s = open('/sys/devices/system/cpu/online')
        ok = lambda: p.read() and m.read() and s.read()
    """,
    "the clock": r"""
        t = time.monotonic()
        ok = lambda: 0 < time.monotonic() - t < 600
    """,
    "a removed working folder": r"""
        os.mkdir('/d')
        os.chdir('/d')
        os.rmdir('/d')
        ok = lambda: True
    """,
}
PROGRAM = """
import ctypes, fcntl, mmap, multiprocessing, os, queue, signal, socket, tempfile, threading, time
verdict = open('/verdict', 'w', 1)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
{}
print('ready', file=verdict)
signal.sigwait([signal.SIGUSR1])
print(bool(ok()), file=verdict)
"""


@pytest.mark.containers_only
@pytest.mark.parametrize("kind", KINDS_OF_STATE)
async def test_each_kind_of_state_is_saved(sandbox, kind):
    async def until(word):
        wait = "grep . /log && exit 1; sleep 0.02"
        await sh(sandbox, f"until grep -qs '{word}' /verdict; do {wait}; done")

    await sandbox.write_file("/program.py", PROGRAM.format(dedent(KINDS_OF_STATE[kind])).encode())
    await sh(sandbox, ": >/log; python3 /program.py >/log 2>&1 & echo $! >/pid")
    await until("ready")
    point = await sandbox.checkpoint()
    for _ in "the original", "the restored one":
        await sh(sandbox, "kill -USR1 $(cat /pid)")
        await until("True\\|False")
        assert await sh(sandbox, "cat /verdict") == "ready\nTrue"
        await sandbox.rollback(point)


async def test_a_command_that_runs_through_a_checkpoint_is_unharmed(sandbox):
    script = "echo early; touch /begun; until [ -e /go ]; do sleep 0.02; done; echo late"
    command = asyncio.create_task(sandbox.run_shell(script))
    await eventually(lambda: succeeds(sandbox, "[ -e /begun ]"), "it has begun")
    async with await sandbox.start(["cat"], stdin=True) as stream:
        await sandbox.checkpoint()
        await stream.write("echo")
        assert (await anext(stream)).data == b"echo"
    await sh(sandbox, "touch /go")
    assert (await command).text == "early\nlate\n"


async def test_a_rollback_ends_later_calls_and_sessions_and_keeps_results(sandbox):
    point = await sandbox.checkpoint()
    first = await sandbox.run_shell("echo $RANDOM$RANDOM | tee /ran", key="once")
    session = await sandbox.session()
    command = asyncio.create_task(sandbox.run(["sleep", FOREVER]))
    await until_sleepers(sandbox, 1)
    await sandbox.rollback(point)
    with pytest.raises(DSecError, match="rolled back") as raised:
        await command
    assert raised.value.blame == "caller" and await sleepers(sandbox) == 0
    await sandbox.session()
    with pytest.raises(SessionNotFound):
        await session.run_shell("true")
    assert await sandbox.run_shell("echo $RANDOM$RANDOM | tee /ran", key="once") == first
    assert not await succeeds(sandbox, "[ -e /ran ]")


async def test_a_main_process_carries_on(create):
    script = "n=0; trap 'echo $((++n))' USR1; echo up; while :; do sleep 0.02; done"
    sandbox = await create(command=["bash", "-c", script, "main"])

    async def logs_after_signal(expected):
        await sh(sandbox, "pkill -o -USR1 -f ' main$'")

        async def check():
            return await sandbox.logs() == expected

        await eventually(check, f"it has logged {expected}")

    await eventually(sandbox.logs, "it is up")
    await logs_after_signal(b"up\n1\n")
    point = await sandbox.checkpoint()
    await logs_after_signal(b"up\n1\n2\n")
    await sandbox.rollback(point)
    await logs_after_signal(b"up\n1\n2\n")


async def test_a_paused_sandbox_is_woken_for_a_checkpoint_and_a_rollback(sandbox):
    await start_counter(sandbox)
    await sandbox.pause()
    point = await sandbox.checkpoint()
    assert await count(sandbox) == 1
    await sandbox.pause()
    await sandbox.rollback(point)
    await sandbox.pause()
    assert await count(sandbox) == 1


async def test_copies_have_their_own_identity_and_randomness(sandbox):
    await start_counter(sandbox)
    copies = await sandbox.fork(2, processes=True)
    draw = "head -c 16 /dev/urandom | md5sum"
    assert len({await sh(it, draw) for it in (sandbox, *copies)}) == 3
    assert len({it.id for it in (sandbox, *copies)}) == 3
    for copy in copies:
        assert await count(copy) == 1
        await copy.stop()


GUARDS = r"""
    grep -E '^(Cap|Seccomp:|NoNewPrivs|[UG]id|Groups)' /proc/$1/status
    cat /proc/$1/{limits,uid_map,cgroup,oom_score_adj} | sed -E 's/[0-9]+$//'
    for kind in user mnt net pid ipc uts; do [ /proc/$1/ns/$kind -ef /proc/self/ns/$kind ]; done
    cut -d' ' -f5,6 /proc/$1/mountinfo | grep -v '^/proc/1 ' | sort
    ls /proc/$1/fd
"""


@pytest.mark.containers_only
@pytest.mark.lab
async def test_restored_processes_and_new_ones_have_every_guard(client, create):
    limits = {"memory_limit_mb": 100, "pids_limit": 40, "disk_limit_mb": 50}
    sandbox = await create(protected_paths={"/etc/passwd": "read_only"}, **limits)
    session = await sandbox.session()
    await sh(sandbox, f"sleep {FOREVER} >/dev/null 2>&1 &")

    async def guards(it):
        look = f"set -e; look() {{ {GUARDS} }}; look $(pgrep -x sleep); look $$"
        assert "ok" not in (await errors_of(it, FORBIDDEN)).values()
        return await sh(it, look)

    before, point = await guards(sandbox), await sandbox.checkpoint()
    await sandbox.rollback(point)
    async with await client.restore(point) as restored:
        assert await guards(sandbox) == await guards(restored) == before
        assert {name: getattr(await restored.info(), name) for name in limits} == limits

    # The session's shell is a restored process, and passes on what it is under.
    assert (await session.run_shell("unshare --user true")).exit_code != 0
    assert "unshare" in (await sandbox.trajectory())[-1].refusals[0].target
    assert (await session.run_shell("head -c 80M /dev/urandom >/big")).exit_code != 0
    hog = await session.run_shell("rm /big; python3 -c 'bytearray(200 << 20)'", timeout=PATIENCE_S)
    assert hog.status == "out_of_memory"
    many = await sandbox.run_shell("for n in $(seq 60); do sleep 2 & done", timeout=2)
    assert b"fork: retry" in many.stderr


FORBIDDEN = [
    "open('/etc/passwd', 'a')",
    "open('/proc/sys/kernel/hostname', 'w')",
    "open('/proc/1/environ')",
    "os.readlink('/proc/1/fd/0')",
    "open('/proc/1/task/1/oom_score_adj', 'w')",
    "os.setpriority(os.PRIO_PROCESS, 1, 5)",
    "call(272, 0x10000000)",
    "socket.create_connection(('192.0.2.10', 80), 1)",
]

# A pipe tells a parent that its child has got so far.
UNDUMPABLE = {
    "a traced child": "import ctypes, os, time; r, w = os.pipe()\n"
    "if not os.fork(): ctypes.CDLL(None).ptrace(0, 0, 0, 0); os.close(w); time.sleep(1e6)\n"
    "os.close(w); os.read(r, 1)",
    "a connection that waits": "import socket\n"
    "l = socket.create_server(('', 90)); c = socket.create_connection(('localhost', 90))",
    "a deleted file with another name": "import os\n"
    "f = open('/one', 'w'); os.link('/one', '/other'); os.remove('/one')",
    "a program in a memfd": "import os\n"
    "f = os.memfd_create('m'); os.write(f, open('/usr/bin/sleep', 'rb').read())\n"
    "r, w = os.pipe(); os.fork() or os.execve(f, ['python3', '1e6'], {})\n"
    "os.close(w); os.read(r, 1)",
}


@pytest.mark.containers_only
@pytest.mark.parametrize("kind", UNDUMPABLE)
async def test_a_process_that_cannot_be_dumped_is_named_and_all_run_on(sandbox, kind):
    await start_counter(sandbox)
    await background(sandbox, UNDUMPABLE[kind])
    pids = (
        await sh(sandbox, "p=$(pgrep -of '^python3 /program'); echo $p; pgrep -P $p || :")
    ).split()
    with pytest.raises(CheckpointFailed, match=rf"the process ({'|'.join(pids)}) \(") as raised:
        await sandbox.checkpoint()
    assert raised.value.blame == "workload"
    assert await count(sandbox) == 1 and await sandbox.checkpoints() == []
    await sh(sandbox, f"kill -9 {' '.join(pids)}")
    await sandbox.rollback(await sandbox.checkpoint())
    assert await count(sandbox) == 2


async def test_marks_give_the_tree(node, client, sandbox):
    root = await sandbox.checkpoint()
    await sh(sandbox, "true")
    left = await sandbox.checkpoint()
    await sandbox.rollback(root)
    await sh(sandbox, "true")
    right = await sandbox.checkpoint()
    assert (left.parent, right.parent) == (root.id, root.id)
    assert await sandbox.checkpoints() == [root, left, right]
    restored, [copy] = await client.restore(left), await sandbox.fork(1)
    await restored.rollback(left)
    assert (await restored.checkpoint()).parent == left.id
    await asyncio.gather(sandbox.stop(), restored.stop(), copy.stop())

    async def marks(it):
        return [(m.kind, m.after_step, m.checkpoint, m.parent) for m in await client.marks(it.id)]

    assert await marks(sandbox) == [
        ("checkpoint", 0, root.id, None),
        ("checkpoint", 1, left.id, root.id),
        ("rollback", 1, root.id, None),
        ("checkpoint", 2, right.id, root.id),
    ]
    assert (await marks(restored))[0] == ("restore", 0, left.id, sandbox.id)
    assert await marks(copy) == [("fork", 0, None, sandbox.id)]
    logged = node.cli("log", "--marks", "--json", sandbox.id).stdout.splitlines()
    assert [json.loads(line)["checkpoint"] for line in logged] == [
        root.id,
        left.id,
        root.id,
        right.id,
    ]
    assert f"rollback {root.id}\n\n#2" in node.cli("log", sandbox.id).stdout


@pytest.mark.containers_only
async def test_a_checkpoint_ends_with_its_sandbox_and_copies_live_on(client, create):
    sandbox, other = await create(), await create()
    await sh(sandbox, "echo kept >/file")
    removed, point = await sandbox.checkpoint(), await sandbox.checkpoint()
    for _ in range(2):
        await client.remove_checkpoint(removed)
    with pytest.raises(CheckpointNotFound):
        await sandbox.rollback(removed)
    with pytest.raises(InvalidArgument, match="another sandbox's"):
        await other.rollback(point)
    with pytest.raises(InvalidArgument, match="use `restore`"):
        await client.restore_group(point)
    async with await client.restore(point) as restored:
        await sandbox.stop()
        assert await sh(restored, "cat /file") == "kept"
    with pytest.raises(CheckpointNotFound):
        await client.restore(point)


@pytest.mark.containers_only
async def test_bad_arguments_are_named(client, sandbox):
    for call, cause in [
        (lambda: sandbox.rollback(7), "Checkpoint or its id"),
        (lambda: client.restore("../x"), "checkpoint"),
        (lambda: sandbox.checkpoint(ttl=5), "durable"),
        (lambda: sandbox.checkpoint(True, ttl=-1), "ttl"),
        (lambda: sandbox.checkpoint("yes"), "durable"),
    ]:
        with pytest.raises((InvalidArgument, CheckpointNotFound), match=cause):
            await call()


@pytest.mark.containers_only
async def test_a_sandbox_holds_256(client, sandbox):
    points = [await sandbox.checkpoint() for _ in range(256)]
    with pytest.raises(Overloaded, match="at most 256") as raised:
        await sandbox.checkpoint()
    assert (raised.value.blame, raised.value.retryable) == ("caller", False)
    await client.remove_checkpoint(points[0])
    await sandbox.checkpoint()


def test_the_blocking_client_has_the_same_calls(node):
    with sync.DSecClient(node.endpoint) as client, client.run_container(Args("debian")) as sandbox:
        point = sandbox.checkpoint()
        sandbox.write_file("/new", b"")
        sandbox.rollback(point)
        with client.restore(point) as restored:
            assert [it.run(["ls", "/new"]).exit_code for it in (sandbox, restored)] == [2, 2]


GROUP = """
    services:
      server: {<<: *idle, volumes: ["data:/data"]}
      client: {<<: *idle, volumes: ["data:/data"], depends_on: [server]}
    volumes: {data: {}}
"""
SERVER = """
    import socket
    connection = socket.create_server(("", 90)).accept()[0]
    for number, _ in enumerate(connection.makefile(), 1):
        connection.send(b"%d\\n" % number)
"""


async def test_a_group_keeps_its_volumes_and_the_connections_among_its_services(client, up):
    group = await up(GROUP)
    await background(group["server"], "import threading\n" + threaded(SERVER))
    await sh(group["client"], "echo 1 >/data/file; mkfifo /ask /answer")
    hold = "until exec 3<>/dev/tcp/server/90; do sleep 0.02; done"
    relay = "while cat /ask >&3; do head -1 <&3 >/answer; done"
    await sh(group["client"], f"({hold}; {relay}) >/dev/null 2>&1 &")

    async def ask(it):
        return await sh(it["client"], "echo >/ask; cat /answer"), await sh(
            it["server"], "cat /data/*"
        )

    assert await ask(group) == ("1", "1")
    point = await group.checkpoint()
    await sh(group["server"], "echo 2 >/data/file")
    assert await ask(group) == ("2", "2")
    await group.rollback(point)
    [copy] = await group.fork(1, processes=True)
    async with copy, await client.restore_group(point) as restored:
        for it in group, copy, restored:
            assert [await ask(it), await ask(it)] == [("2", "1"), ("3", "1")]
    with pytest.raises(InvalidArgument, match="with its group"):
        await group["server"].checkpoint()
    with pytest.raises(InvalidArgument, match="use `restore_group`"):
        await client.restore(point)


def threaded(code):
    return f"threading.Thread(target=exec, args=({dedent(code)!r}, {{}})).start()"


async def test_a_service_keeps_the_settings_of_its_system(up):
    group = await up("""
        services:
          app:
            <<: *idle
            read_only: true
            tmpfs: [/cache]
            hostname: box
            ulimits: {nofile: 77}
            sysctls: {net.core.somaxconn: 55}
    """)
    look = """
        cat /cache/file /proc/sys/kernel/hostname /proc/sys/net/core/somaxconn
        ulimit -n; touch /file 2>/dev/null || echo read-only
    """
    await sh(group["app"], "echo kept >/cache/file")
    await group.rollback(await group.checkpoint())
    assert (await sh(group["app"], look)).split() == ["kept", "box", "55", "77", "read-only"]


async def test_a_durable_checkpoint_outlives_its_sandbox(client, sandbox):
    await start_counter(sandbox)
    assert await count(sandbox) == 1
    point = await sandbox.checkpoint(durable=True)
    await sandbox.stop()
    async with await client.restore(point, PATIENCE_S) as restored:
        assert await count(restored) == 2
    await client.remove_checkpoint(point)
