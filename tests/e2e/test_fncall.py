"""What goes into a function call and what comes out, its limits, and its clean state."""

import asyncio
import errno
import hashlib

import pytest
from harness.fncalls import call, output
from harness.stores import noise
from harness.timing import FOREVER, scaled

from libdsec import FileError, ImageNotFound, InvalidArgument, Unsupported

# Python is forked and bash is executed, and the two must not differ in what follows.
both = pytest.mark.parametrize("language", ["python", "bash"])


def shell(script, language):
    """A program in `language` that runs a shell script."""
    if language == "bash":
        return {"code": script, "language": language}
    return {"code": f"import os\nos.execvp('bash', ['bash', '-c', {script!r}])"}


@both
@pytest.mark.lab
async def test_output_and_exit_code(client, language):
    result = await call(client, **shell(r"printf 'A\377\000B'; echo oops >&2; exit 124", language))
    assert (result.stdout, result.stderr) == (b"A\xff\0B", b"oops\n")
    assert (result.status, result.exit_code, result.truncated) == ("exited", 124, False)
    assert result.compile is None
    assert result.run.stdout == result.stdout


@both
async def test_a_signal_is_not_a_shortage_of_memory(client, language):
    result = await call(client, **shell("kill -9 $$", language))
    assert (result.status, result.exit_code) == ("signaled", 137)


@both
async def test_stdin(client, language):
    data = noise(1, 20 << 20)
    digest = await output(client, **shell("md5sum", language), stdin=data)
    assert digest.split()[0] == hashlib.md5(data).hexdigest()
    assert await output(client, **shell("cat; cat /dev/stdin; echo end", language)) == "end"
    assert await output(client, **shell("echo unread", language), stdin=data) == "unread"


async def test_files_go_in_and_come_out(client):
    data = noise(2, 3 << 20)
    files = {"a/b/in.bin": data, "./empty": b"", "tool": "#!/bin/sh\necho é > 'né e'\n"}
    script = "./tool; mkdir folder; mkfifo fifo; ln -s a/b/in.bin link; ln -s /dev/zero zero"
    wanted = ["a/b/in.bin", "empty", "./né e", "link", "folder", "fifo", "zero", "absent", "link"]
    result = await call(
        client, f"{script}; exit 1", language="bash", files=files, fetch_files=wanted
    )
    assert result.files == {
        "a/b/in.bin": data,
        "empty": b"",
        "./né e": "é\n".encode(),
        "link": data,
    }


async def test_files_are_fetched_after_a_timeout(client):
    code = "open('partial', 'w').write('so far')\nwhile True: pass"
    result = await call(client, code, timeout=scaled(1), fetch_files=["partial"])
    assert (result.status, result.files) == ("timed_out", {"partial": b"so far"})


async def test_a_flood_of_output_is_capped(client):
    script = "echo first; head -c 200M /dev/zero; echo last; echo done >&2; exit 5"
    result = await call(client, script, language="bash", max_output_bytes=1000)
    assert (result.exit_code, result.stderr, result.truncated) == (5, b"done\n", True)
    assert len(result.stdout) == 1000
    assert result.stdout.startswith(b"first")
    assert result.stdout.endswith(b"last\n")


@both
async def test_a_process_that_is_left_does_not_hold_the_result_up(client, language):
    assert await output(client, **shell(f"sleep {FOREVER} & echo up", language)) == "up"


@both
async def test_the_machine_inside(client, language):
    script = """
        set -e
        pwd; id -u; hostname; ls /proc/$$/fd >fds; xargs <fds; ls /sys/class/net; nproc
        grep -E '^(CapEff|CapPrm|CapAmb|SigBlk)' /proc/self/status | xargs
        script -qec tty /dev/null
    """
    capabilities = "00000000a80425fb"
    assert (await output(client, **shell(script, language), cpu_cores_limit=1)).splitlines() == [
        "/fncall",
        "0",
        "sandbox",
        "0 1 2 255" if language == "bash" else "0 1 2",
        "lo",
        "1",
        f"SigBlk: {0:016} CapPrm: {capabilities} CapEff: {capabilities} CapAmb: {0:016}",
        "/dev/pts/0",
    ]


async def test_a_forked_python_has_no_more_rights_than_root_in_a_sandbox(client, sandbox):
    code = "print([line for line in open('/proc/self/status') if line.startswith('Cap')])"
    assert await output(client, code) == (await sandbox.run(["python3", "-c", code])).text.strip()


LITTER = """
import builtins, ctypes, json, os, random, socket, subprocess, sys
for path in PATHS:
    open(path, "w").write("left")
os.remove("/etc/debian_version")
open(json.__file__, "a").write("\\nleft = True\\n")
subprocess.Popen(["sleep", "100000"], start_new_session=True, stdout=-3, stderr=-3)
libc = ctypes.CDLL(None)
assert libc.shmget(1, 4096, 0o1666) >= 0 and libc.semget(1, 1, 0o1666) >= 0
assert libc.mq_open(b"/left", os.O_CREAT, 0o666, None) >= 0
json.dumps = builtins.left = sys.left = os.environ["LEFT"] = "left"
os.umask(0o777)
server = socket.create_server(("127.0.0.1", 8000))
peer = socket.create_connection(("127.0.0.1", 8000))
server.accept()[0].close()  # Leaves the port in TIME_WAIT.
peer.close()
for shared in "/proc/self/exe", "/dev/null":
    try:
        os.chmod(shared, 0o700)
    except OSError:
        pass
"""

SEARCH = """
import builtins, ctypes, json, os, socket, subprocess, sys
assert not [path for path in PATHS if os.path.exists(path)]
assert os.path.exists("/etc/debian_version")
assert "left = True" not in open(json.__file__).read()
assert [name for name in os.listdir("/proc") if name.isdigit()] == ["1", str(os.getpid())]
for kind in "shm", "sem":
    assert len(open(f"/proc/sysvipc/{kind}").readlines()) == 1
assert ctypes.CDLL(None).mq_open(b"/left", 0) < 0
assert json.dumps(1) == "1" and "LEFT" not in os.environ
assert not hasattr(builtins, "left") and not hasattr(sys, "left")
assert os.umask(0) == 0o022
socket.socket().bind(("127.0.0.1", 8000))
assert [os.stat(path).st_mode & 0o777 for path in ("/proc/self/exe", "/dev/null")] == [0o755, 0o666]
assert sys.stdin.read() == ""
"""


@pytest.mark.lab
async def test_nothing_of_one_call_reaches_the_next(client):
    paths = ["left", "/tmp/left", "/dev/shm/left", "/root/left", "/usr/lib/left", "/left"]
    for _ in range(6):
        await output(client, f"PATHS = {paths}{LITTER}", stdin="left")
        await asyncio.gather(*(output(client, f"PATHS = {paths}{SEARCH}") for _ in range(4)))


async def test_calls_at_the_same_time_do_not_meet(client):
    code = """
        import os, socket, time
        os.mkdir("/tmp/mine")
        server = socket.create_server(("127.0.0.1", 8000))
        time.sleep(0.2)
        print(sum(name.isdigit() for name in os.listdir("/proc")))
    """
    assert await asyncio.gather(*(output(client, code) for _ in range(4))) == ["2"] * 4


async def assert_next_calls_are_unharmed(client):
    code = "import threading; x = b'a' * (64 << 20); threading.Thread(target=print).start()"
    for result in await asyncio.gather(*(call(client, code) for _ in range(8))):
        assert (result.status, result.exit_code, result.pids_limit_reached) == ("exited", 0, False)


@both
@pytest.mark.lab
async def test_an_endless_loop(client, language):
    script = "echo before; trap '' TERM; while :; do :; done"
    result = await call(client, **shell(script, language), timeout=scaled(0.5))
    assert (result.status, result.exit_code, result.stdout) == ("timed_out", 137, b"before\n")
    assert result.duration >= scaled(0.5)
    await assert_next_calls_are_unharmed(client)


@pytest.mark.lab
@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "x = b'a' * (1 << 30)"),
        ("bash", "python3 -c \"x = b'a' * (1 << 30)\" || exit 1"),
        ("bash", "head -c 1G /dev/zero > /tmp/big"),
    ],
)
async def test_a_memory_hog(client, language, code):
    result = await call(client, code, language=language, memory_limit_mb=32)
    assert result.status == "out_of_memory"
    await assert_next_calls_are_unharmed(client)


@pytest.mark.lab
async def test_a_flood_of_processes(client):
    code = f"""
        import os, time
        for count in range(1000):
            if os.fork() == 0:
                time.sleep({FOREVER})
    """
    result = await call(client, code, pids_limit=16)
    assert (result.status, result.exit_code, result.pids_limit_reached) == ("exited", 1, True)
    assert b"BlockingIOError" in result.stderr
    await assert_next_calls_are_unharmed(client)


async def test_a_flood_of_processes_that_never_gives_up(client):
    code = """
        import os
        while True:
            try:
                os.fork()
            except OSError:
                pass
    """
    result = await call(client, code, pids_limit=16, timeout=scaled(1))
    assert (result.status, result.pids_limit_reached) == ("timed_out", True)
    await assert_next_calls_are_unharmed(client)


async def test_a_program_that_signals_everything_ends_only_itself(client):
    code = """
        import contextlib, os, signal
        for number in signal.SIGTERM, signal.SIGSTOP, signal.SIGKILL:
            with contextlib.suppress(PermissionError):
                os.kill(1, number)
        os.kill(0, signal.SIGKILL)
    """
    assert (await call(client, code)).status == "signaled"
    await assert_next_calls_are_unharmed(client)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"language": "cobol"}, "unknown language 'cobol': this node has bash, c, "),
        ({"files": {"../up": ""}}, "leaves the work folder"),
        ({"files": {"a/../../up": ""}}, "leaves the work folder"),
        ({"files": {"/etc/passwd": ""}}, "leaves the work folder"),
        ({"fetch_files": ["../etc/passwd"]}, "leaves the work folder"),
        ({"files": {"": ""}}, "not the name of a file"),
        ({"files": {"a\0b": ""}}, "NUL"),
        ({"files": {"./main.py": ""}}, "where the code goes"),
        ({"files": {"a": "", "./a": ""}}, "given twice"),
        ({"files": {"a": "", "a/b": ""}}, "cannot create 'a/b'"),
        ({"files": {"x" * 300: ""}}, "too long"),
        ({"files": {str(name): "" for name in range(4097)}}, "4096"),
        ({"stdin": bytes((128 << 20) + 1)}, "134217728"),
        ({"memory_limit_mb": 1}, "memory_limit_mb must be from 16"),
        ({"timeout": 0}, "timeout must be more than 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_bad_input_is_refused(client, keywords, cause):
    with pytest.raises(InvalidArgument, match=cause):
        await call(client, "print(1)", **keywords)
    assert await output(client, "print(1)") == "1"


async def test_a_language_whose_tools_the_image_lacks_is_no_result(client):
    with pytest.raises(Unsupported, match=r"the image has no g\+\+"):
        await call(client, "int main() {}", language="cpp")


async def test_an_unknown_image(client):
    with pytest.raises(ImageNotFound):
        await call(client, "", image="absent")


async def test_fetched_files_have_a_limit(client):
    with pytest.raises(FileError, match="'big'") as refusal:
        await call(client, "truncate -s 1G big", language="bash", fetch_files=["big"])
    assert refusal.value.errno == errno.EFBIG
