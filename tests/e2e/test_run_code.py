"""`POST /run_code`, as verl and the `sandbox-fusion` client use it."""

import base64
import json
import os
import secrets
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
import requests
import sandbox_fusion
from harness import humaneval, processes
from harness.node import Node, free_tcp_endpoint
from harness.timing import FOREVER, PATIENCE_S, wait_until
from sandbox_fusion import RunCodeRequest

MIB = 1 << 20
MAX_BODY_BYTES = 128 * MIB

# A language with a compile step, which needs no compiler in the image: the code is a script that
# must write the program.
BUILT = {
    "fncall.languages.built.file": "build.sh",
    "fncall.languages.built.compile": ["sh", "build.sh"],
    "fncall.languages.built.run": ["sh", "program"],
}


class Front:
    """A node with `--http`. Whatever it is bound to, it is reached through loopback."""

    def __init__(self, make, host="127.0.0.1", **settings):
        self.port = int(free_tcp_endpoint().rpartition(":")[2])
        self.url = f"http://127.0.0.1:{self.port}"
        self.node = make(http=f"{host}:{self.port}", **settings).start()

    def send(self, body, path="/run_code", headers=None, method="POST", timeout=PATIENCE_S):
        headers = {"Content-Type": "application/json"} | (headers or {})
        with requests.Session() as session:
            session.trust_env = False
            return session.request(
                method, self.url + path, data=body, headers=headers, timeout=timeout
            )

    def post(self, code="print(1)", path="/run_code", headers=None, **fields):
        """Sends what verl sends, and waits as long as it does."""
        body = {
            "compile_timeout": PATIENCE_S,
            "run_timeout": PATIENCE_S,
            "code": code,
            "stdin": None,
            "memory_limit_MB": 1024,
            "language": "python",
            "files": {},
            "fetch_files": [],
        } | fields
        patience_s = body["compile_timeout"] + body["run_timeout"] + 10
        return self.send(json.dumps(body), path, headers, timeout=patience_s)

    def run(self, *arguments, **fields):
        reply = self.post(*arguments, **fields)
        assert reply.status_code == 200, reply.text
        sandbox_fusion.RunCodeResponse(**reply.json())
        return reply.json()

    def connect(self, head=""):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=2 * PATIENCE_S)
        connection.sendall(head.encode())
        return connection

    def begin(self, code, **fields):
        """Sends a request for bash, and leaves its reply unread."""
        body = json.dumps({"code": code, "language": "bash", "run_timeout": 1000} | fields)
        return self.connect(head(len(body)) + body)

    def until_sleepers(self, count):
        def sleepers():
            commands = [processes.read(pid, "cmdline") for pid in self.node.enclosure.pids()]
            return commands.count(f"sleep\0{FOREVER}\0")

        wait_until(lambda: sleepers() == count, f"{count} programs sleep")


def head(length):
    return (
        "POST /run_code HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Content-Length: {length}\r\n\r\n"
    )


def status_on(connection):
    return int(connection.recv(12, socket.MSG_WAITALL).split()[1])


def assert_refused(reply, status, cause, is_fault=False):
    assert (reply.status_code, reply.json()["status"]) == (status, "SandboxError"), reply.text
    assert cause in reply.json()["message"]
    assert (reply.json()["blame"] == "platform") == (is_fault or status >= 500)
    sandbox_fusion.RunCodeResponse(**reply.json())


def outcome(step):
    return step["status"], step["return_code"], step["stdout"]


@pytest.fixture(scope="module")
def shared_front(site):
    front = Front(lambda **settings: Node(site, **settings), **BUILT, **{"http.image": "debian"})
    try:
        yield front
        assert front.node.stop() == 0
    finally:
        front.node.destroy()


@pytest.fixture
def front(shared_front, monkeypatch):
    """Neither the front nor the engine may die of what a test sends."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    node = shared_front.node
    before = node.engine, node.http_servers()
    yield shared_front
    assert (node.engine, node.http_servers()) == before, node.log()[-4000:]


@pytest.mark.parametrize(("raising", "passes"), [(False, humaneval.PROBLEMS), (True, 0)])
def test_humaneval_through_the_real_client(front, raising, passes):
    def run(code):
        request = RunCodeRequest(code=code, language="python", run_timeout=PATIENCE_S)
        return sandbox_fusion.run_code(request, front.url, max_attempts=1)

    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(run, humaneval.programs(raising)))
    assert len(replies) == humaneval.PROBLEMS
    assert sum(reply.status == "Success" for reply in replies) == passes
    raised = sum("NotImplementedError" in reply.run_result.stderr for reply in replies)
    assert raised == humaneval.PROBLEMS - passes


async def test_files_through_the_real_async_client(front):
    content = bytes(range(256)) * 5000
    request = RunCodeRequest(
        code="cat in/data - >out; ls",
        language="bash",
        stdin="é",
        files={"in/data": base64.encodebytes(content).decode(), "skipped": None},
        fetch_files=["./out", "absent"],
    )
    # The client appends its path, which the fragment swallows.
    endpoint = f"{front.url}/run_code?image=debian#"
    reply = await sandbox_fusion.run_code_async(request, endpoint, max_attempts=1)
    assert reply.run_result.stdout.split() == ["in", "main.sh", "out"]
    assert reply.files == {"./out": base64.b64encode(content + "é".encode()).decode()}


def test_the_reply_to_verl(front):
    reply = front.run("print(int(input()) * 2)", stdin="21\n")
    step = reply["run_result"]
    assert 0 < step.pop("execution_time") + step.pop("stalled_seconds") < PATIENCE_S
    assert step.pop("cpu_seconds") > 0 and step.pop("max_rss_bytes") > 1 << 20
    assert reply == {
        "status": "Success",
        "message": "",
        "compile_result": None,
        "run_result": {"status": "Finished", "return_code": 0, "stdout": "42\n", "stderr": ""},
        "executor_pod_name": None,
        "files": {},
    }


@pytest.mark.parametrize(
    ("code", "fields", "expected"),
    [
        ("echo a; exit 3", {}, ("Finished", 3, "a\n")),
        ("kill -SEGV $$", {}, ("Finished", 139, "")),
        ("while :; do :; done", {"run_timeout": 0.2}, ("TimeLimitExceeded", None, "")),
        (r"printf 'A\377\000B'; false", {}, ("Finished", 1, "A\ufffd\0B")),
    ],
)
def test_a_program_that_fails_is_a_result(front, code, fields, expected):
    reply = front.run(code, language="bash", **fields)
    assert (reply["status"], outcome(reply["run_result"])) == ("Failed", expected)


def test_memory_limits(front):
    hog = "x = b'a' * (200 << 20)"
    reply = front.run(hog, memory_limit_MB=64)
    assert (reply["status"], outcome(reply["run_result"])) == ("Failed", ("Finished", 137, ""))
    assert reply["message"] == "the program ran out of memory"
    assert front.run(hog, memory_limit_MB=-1)["status"] == "Success"


def test_output_past_its_limit_is_cut_and_flagged(front):
    reply = front.run("print('a' * (11 << 20), end='z')")
    stdout = reply["run_result"]["stdout"]
    assert (len(stdout), stdout[-2:]) == (10 * MIB, "az")
    assert "left out" in reply["message"]


def test_compiling_has_a_result_of_its_own(front):
    reply = front.run("echo built; echo 'echo ran' >program", language="built")
    assert reply["status"] == "Success"
    assert outcome(reply["compile_result"]) == ("Finished", 0, "built\n")
    assert outcome(reply["run_result"]) == ("Finished", 0, "ran\n")

    for code, fields, expected in [
        ("exit 2", {}, ("Finished", 2, "")),
        (f"sleep {FOREVER}", {"compile_timeout": 0.2}, ("TimeLimitExceeded", None, "")),
    ]:
        reply = front.run(code, language="built", **fields)
        assert (reply["status"], reply["run_result"]) == ("Failed", None)
        assert outcome(reply["compile_result"]) == expected


def test_a_body_may_be_sparse_and_come_in_chunks(front):
    pieces = [b'{"code": "print(7)", "language": "python",', b'"files": null, "unknown": 1}']
    reply = front.send(iter(pieces), headers={"Content-Type": "Application/JSON; charset=utf-8"})
    assert reply.json()["run_result"]["stdout"] == "7\n"


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"language": "cobol"}, 200, "cobol"),
        ({"files": {"a.txt": "not*base64"}}, 400, "'a.txt' is not base64"),
        ({"files": {"../a": ""}}, 200, "leaves the work folder"),
        ({"files": {"/etc/a": ""}}, 200, "leaves the work folder"),
        ({"files": {"a": "", "a/b": ""}}, 200, "a/b"),
        ({"code": "open('a', 'w').truncate(129 << 20)", "fetch_files": ["a"]}, 200, "fetch_files"),
        ({"fetch_files": ["a/../../b"]}, 200, "leaves the work folder"),
        ({"fetch_files": ["a"] * 4097}, 400, "4096"),
        ({"run_timeout": -1}, 400, "run_timeout"),
        ({"memory_limit_MB": -2}, 400, "memory_limit_MB"),
        ({"stdin": 5}, 400, "stdin"),
        ({"code": "#" * 9 * MIB}, 200, str(8 * MIB)),
        ({"path": "/run_code?image=nothing"}, 200, "nothing"),
        ({"path": "/run_code?imgae=debian"}, 400, "?image=NAME"),
        ({"path": "/run_code?queue_timeout=soon"}, 400, "queue_timeout=SECONDS"),
        ({"path": "/run_code?queue_timeout=-1"}, 400, "queue_timeout"),
        ({"path": "/run_jupyter"}, 404, "/run_code"),
    ],
)
def test_a_bad_request_is_told_why(front, fields, status, cause):
    assert_refused(front.post(**fields), status, cause)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "EOF"),
        (b'{"code": "', "EOF"),
        (b'{"code": "\xff", "language": "bash"}', "unicode"),
        (b'{"code": ""}', "missing field `language`"),
        (b'{"code": "", "language": "bash"} x', "trailing"),
        (b"7", "an object"),
    ],
)
def test_malformed_json_is_told_why(front, body, cause):
    assert_refused(front.send(body), 400, cause)


def test_oversized_requests_are_refused(front):
    assert_refused(front.send(bytes(MAX_BODY_BYTES + 1)), 413, str(MAX_BODY_BYTES))
    assert_refused(front.send(bytes(MIB) for _ in range(129)), 413, str(MAX_BODY_BYTES))
    assert front.post(headers={"Padding": "a" * MIB}).status_code == 431


def test_web_pages_cannot_call(front):
    assert_refused(front.post(headers={"Content-Type": "text/plain"}), 415, "application/json")
    assert_refused(front.post(headers={"Host": "localhost.example"}), 403, "Host")
    assert_refused(front.send(b"", method="OPTIONS"), 405, "POST")
    for host in "localhost:80", "[::1]:80", "127.0.0.2":
        assert front.run(headers={"Host": host})["status"] == "Success"


def test_a_client_that_hangs_up_kills_its_program(front):
    with front.begin(f"sleep {FOREVER}"):
        front.until_sleepers(1)
    front.until_sleepers(0)


@pytest.mark.slow
def test_slow_clients_are_dropped_and_slow_programs_are_not(front):
    with (
        front.begin("head -c 10M /dev/zero") as deaf,
        front.begin("sleep 40") as patient,
        front.connect("POST /run_") as no_head,
        front.connect(head(10)) as no_body,
    ):
        assert no_head.recv(1) == b""
        assert status_on(no_body) == 408
        assert status_on(patient) == 200
        # Each NUL is six bytes of JSON.
        assert len(deaf.makefile("rb").read()) < 60 * MIB


@pytest.mark.parametrize("max_queued", [pytest.param(0, marks=pytest.mark.slow), 10])
def test_a_busy_node_queues_and_then_says_so(new_own_node, max_queued):
    front = Front(new_own_node, **{"fncall.max_running": 1, "fncall.max_queued": max_queued})
    with ThreadPoolExecutor() as pool, front.begin(f"sleep {FOREVER}") as hog:
        front.until_sleepers(1)
        patient = pool.submit(front.run)
        late = front.post(path="/run_code?queue_timeout=0.3")
        assert_refused(late, 200, "busy" if max_queued else "at its limit", is_fault=True)
        assert not patient.done()
        hog.close()
        assert patient.result()["status"] == "Success"


@pytest.mark.slow
def test_a_silent_engine_is_an_error_in_the_end(new_own_node):
    front = Front(new_own_node)
    engine = front.node.engine
    processes.suspend(engine)
    try:
        reply = front.post(path="/run_code?queue_timeout=3", compile_timeout=0.1, run_timeout=0.1)
        assert_refused(reply, 200, "no result", is_fault=True)
    finally:
        os.kill(engine, signal.SIGCONT)
    assert front.run()["status"] == "Success"


def test_a_request_outlives_its_engine(new_own_node):
    front = Front(new_own_node)
    # Ending the sleep ends the program, so it can succeed only in the second engine.
    with front.begin(f"sleep {FOREVER}; true") as connection:
        front.until_sleepers(1)
        first = front.node.enclosure.pids()
        os.kill(front.node.engine, signal.SIGKILL)

        def new_sleepers():
            pids = front.node.enclosure.pids() - first
            return [pid for pid in pids if processes.read(pid, "comm") == "sleep\n"]

        [sleeper] = wait_until(new_sleepers, "the program runs again")
        os.kill(sleeper, signal.SIGKILL)
        assert status_on(connection) == 200


def test_the_front_has_no_root_and_is_replaced_if_it_dies(new_own_node):
    front = Front(new_own_node)
    engine = front.node.engine
    for _ in range(2):
        assert front.run()["status"] == "Success"
        [pid] = front.node.http_servers()
        assert set(processes.status(pid)["Uid"].split()) == {str(processes.NOBODY)}
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda pid=pid: not processes.status(pid), "the front has died")
    assert front.run()["status"] == "Success"
    assert front.node.engine == engine


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_front_ends_with_its_node_and_says_to_try_again(new_own_node, number):
    front = Front(new_own_node)
    with front.begin(f"sleep {FOREVER}") as connection:
        front.until_sleepers(1)
        [pid] = front.node.http_servers()
        front.node.process.send_signal(number)
        assert status_on(connection) == 504
    wait_until(lambda: not processes.read(pid, "cmdline"), "the front has ended")


def test_the_choice_of_image(own_store, new_own_node):
    def marked(front, path="/run_code"):
        return front.run("test -e /mark", path, language="bash")["status"] == "Success"

    front = Front(new_own_node)
    assert not marked(front)
    own_store.add("other", {"mark": b""})
    assert not marked(front)
    assert marked(front, "/run_code?image=%6Fther")

    assert_refused(Front(new_own_node).post(), 200, "?image=NAME")
    configured = Front(new_own_node, **{"http.image": "other"})
    assert marked(configured)
    assert not marked(configured, "/run_code?image=debian")

    front.node.cli("image", "rm", "debian")
    assert marked(front)
    front.node.cli("image", "rm", "other")
    assert_refused(front.post(), 200, "no image")


def test_a_node_refuses_an_address_that_it_cannot_serve(new_node):
    assert "needs a token" in new_node(http="0.0.0.0:0").refusal()
    assert "HOST:PORT" in new_node(http="8080").refusal()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in new_node(http=f"127.0.0.1:{taken.getsockname()[1]}").refusal()


def test_beyond_loopback_every_request_needs_the_token(new_own_node, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    secret = secrets.token_hex()
    token = f"{secret}/+"
    front = Front(new_own_node, "0.0.0.0", token=token, env={"DSEC_LOG": "debug"})
    prefix = "/" + quote(token, safe="")

    assert_refused(front.post(), 401, "token")
    assert_refused(front.post(path=f"/{secret}/run_code"), 401, "token")
    assert_refused(front.post(headers={"Authorization": f"Bearer {token}x"}), 401, "token")
    assert_refused(front.post(path=f"{prefix}/nothing"), 404, "no such path")

    headers = {"Authorization": f"Bearer {token}", "Host": "node.example"}
    assert front.run(headers=headers)["status"] == "Success"
    request = RunCodeRequest(code="print(1)", language="python")
    assert sandbox_fusion.run_code(request, front.url + prefix, max_attempts=1).status == "Success"

    [pid] = front.node.http_servers()
    assert secret not in processes.read(pid, "cmdline")
    assert front.node.stop() == 0
    assert secret not in front.node.log()
