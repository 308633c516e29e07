"""E2B's API, through its own SDK. Nodes and clients are in a network with no route out."""

import gzip
import io
import os
import random
import signal
from contextlib import ExitStack

import e2b
import pytest
from connectrpc.errors import ConnectError
from e2b import Sandbox, SandboxState, Template
from harness import cluster as clusters
from harness import network, processes
from harness.e2b_front import STREAM, Front, Server, envelope, key_for, messages, way_to
from harness.node import Node
from harness.timing import FOREVER, wait_until

MIB = 1 << 20
START = "/process.Process/Start"

# Echoes a request, and after an upgrade whatever comes.
MIRROR = """
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Mirror(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(201)
        self.end_headers()
        self.wfile.write(f"{self.path} {self.headers}".lower().encode() + body)

    def do_GET(self):
        self.wfile.write(b"HTTP/1.1 101 Go\\r\\nConnection: Upgrade\\r\\nUpgrade: echo\\r\\n\\r\\n")
        self.wfile.write(self.rfile.readline().upper())

server = ThreadingHTTPServer(("127.0.0.1", 8000), Mirror)
print("listening", flush=True)
server.serve_forever()
"""


@pytest.fixture(scope="module", autouse=True)
def inside(internet):
    """The SDK's threads stay in the namespace where it is first used, so all tests share one."""
    with internet.near.visit(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")
        yield


@pytest.fixture(scope="module")
def shared_front(site, internet):
    settings = {"http.image": "debian", "scratch_size_mb": 8192}
    front = Front(lambda **more: internet.house(Node(site, **more)), **settings)
    try:
        yield front
        assert front.node.stop() == 0
    finally:
        front.node.destroy()


@pytest.fixture
def front(shared_front):
    """Neither the front nor the engine may die of what a test sends."""
    node = shared_front.node
    before = node.engine, node.http_servers()
    yield shared_front
    assert (node.engine, node.http_servers()) == before, node.log()[-4000:]
    for each in shared_front.ids():
        Sandbox.kill(each, **shared_front.options)


@pytest.fixture
def box(front):
    return front.create()


@pytest.fixture
def new_front(new_node, internet):
    return lambda **settings: Front(lambda **more: internet.house(new_node(**more)), **settings)


def sh(sandbox, script, **options):
    return sandbox.commands.run(script, **options).stdout.strip()


def serve(sandbox):
    sandbox.files.write("/mirror.py", MIRROR)
    next(iter(sandbox.commands.run("python3 /mirror.py", background=True)))


def reaches(sandbox, host):
    return sh(sandbox, f": </dev/tcp/{host}/{network.ECHO} && echo yes || true") == "yes"


def is_paused(sandbox):
    return sandbox.get_info().state == SandboxState.PAUSED


def test_commands(front):
    box = front.create(envs={"A": "sandbox"})
    assert (
        sh(box, "echo $A $B $PWD; id -un", envs={"B": "command"}) == "sandbox command /root\nroot"
    )
    assert sh(box, "id -un; pwd", user="nobody", cwd="/tmp") == "nobody\n/tmp"
    assert len(sh(box, "head -c 3M /dev/zero")) == 3 * MIB
    with pytest.raises(e2b.CommandExitException) as failure:
        sh(box, "echo why >&2; exit 3")
    assert (failure.value.exit_code, failure.value.stderr) == (3, "why\n")
    with pytest.raises(e2b.AuthenticationException, match="no user 'absent'"):
        sh(box, "true", user="absent")
    with pytest.raises(e2b.InvalidArgumentException, match="cwd"):
        sh(box, "true", cwd="/absent")
    with pytest.raises(e2b.TimeoutException):
        sh(box, f"sleep {FOREVER}", timeout=0.5)
    front.until_sleepers(0)


def test_a_process_outlives_its_stream(box):
    started = box.commands.run("rev", background=True, stdin=True)
    started.disconnect()
    assert [(each.pid, each.args[-1]) for each in box.commands.list()] == [(started.pid, "rev")]
    again = box.commands.connect(started.pid)
    again.send_stdin("abc\n")
    again.close_stdin()
    assert again.wait().stdout == "cba\n"
    assert not box.commands.kill(started.pid)

    sleeper = box.commands.run(f"sleep {FOREVER}", background=True)
    assert sleeper.kill()
    with pytest.raises(e2b.CommandExitException, match="-1"):
        sleeper.wait()


def test_a_terminal(box):
    terminal, shown = box.pty.create(e2b.PtySize(rows=24, cols=80)), []
    box.pty.resize(terminal.pid, e2b.PtySize(rows=31, cols=97))
    box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=shown.append)
    assert b"31 97" in b"".join(shown)


def test_streams_of_input_and_of_changes(front, box):
    headers = way_to(box) | {"Content-Type": STREAM, "Keepalive-Ping-Interval": "1"}
    watch = "/filesystem.Filesystem/WatchDir"
    with front.send("POST", watch, headers, data=envelope({"path": "/tmp"}), stream=True) as reply:
        changes = messages(reply.raw)
        assert [next(changes), next(changes)] == [{"start": {}}, {"keepalive": {}}]
        reader = box.commands.run("read name; mkdir /tmp/$name", background=True, stdin=True)
        events = [{"start": {"process": {"pid": reader.pid}}}, {"keepalive": {}}]
        events += [{"data": {"input": {"stdin": text}}} for text in ("bmV3", "Cg")]
        done = front.send(
            "POST", "/process.Process/StreamInput", headers, data=map(envelope, events)
        )
        assert list(messages(io.BytesIO(done.content))) == [{}, {}]
        change = next(each["filesystem"] for each in changes if "filesystem" in each)
        assert change == {"name": "new", "type": "EVENT_TYPE_CREATE"}
    poll, first = "/filesystem.Filesystem/GetWatcherEvents", {"watcherId": "1"}
    is_closed = lambda: front.send("POST", poll, way_to(box), json=first).status_code == 404  # noqa: E731
    wait_until(is_closed, "the stream's watcher is closed")


@pytest.mark.parametrize("way", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=str)
def test_a_file_comes_back_as_it_went(box, way):
    content = random.Random(0).randbytes(MIB) + bytes(2 * MIB) + b"\r\n--"
    assert box.files.write("a/b c", content, metadata={"k": "v"}, **way).path == "/root/a/b c"
    assert box.files.read("~/a/b c", format="bytes", gzip="gzip" in way) == content
    info = box.files.get_info("a/b c")
    assert (info.size, info.metadata, info.permissions) == (len(content), {"k": "v"}, "-rw-r--r--")


def test_the_calls_on_files(front, box):
    watcher = box.files.watch_dir("/tmp", recursive=True, include_entry=True)
    assert box.files.make_dir("/tmp/d", user="nobody") and not box.files.make_dir("/tmp/d")
    box.files.write_files([{"path": f"/tmp/d/{name}", "data": name} for name in ("é;", "b\\c")])
    assert box.files.rename("/tmp/d/é;", "/tmp/d/a").name == "a"
    listed = [(each.name, each.owner) for each in box.files.list("/tmp", depth=2)]
    assert listed == [("d", "nobody"), ("a", "root"), ("b\\c", "root")]
    assert watcher.get_new_events()[0].entry.path == "/tmp/d"
    watcher.stop()

    signed = box.download_url("/tmp/d/a", use_signature_expiration=600).removeprefix(front.url)
    assert front.send("GET", signed, {}).text == "é;"
    assert front.send("GET", signed.replace("tmp", "etc"), {}).status_code == 401
    assert front.send("POST", signed, {}, files={"file": "x"}).status_code == 401
    with pytest.raises(e2b.InvalidArgumentException, match="directory"):
        box.files.read("/tmp/d")
    box.files.remove("/tmp/d")
    with pytest.raises(e2b.FileNotFoundException):
        box.files.read("/tmp/d/a")


def test_lists_and_the_choice_of_image(front):
    metadata = {"a b": "c&%41"}
    made = [front.create(None, metadata=metadata).sandbox_id for _ in range(3)]
    Sandbox.pause(made[1], **front.options)
    assert front.ids(limit=2, metadata=metadata) == made[::-1]
    assert front.ids(state=[SandboxState.PAUSED]) == [made[1]]
    assert front.ids(metadata={"a b": "c"}) == []
    # As slime does.
    assert front.create(None, metadata={"image": "debian"}).get_info().template_id == "debian"
    with pytest.raises(e2b.SandboxException, match="404: the template 'absent' does not exist"):
        front.create(None, metadata={"image": "absent"})


def test_only_a_connect_wakes_a_paused_sandbox(box):
    reader = box.commands.run("cat", background=True, stdin=True)
    assert box.pause() and not box.pause()
    with pytest.raises(e2b.TimeoutException, match="paused"):
        sh(box, "true")
    assert not box.is_running() and is_paused(box)
    box.connect()
    reader.send_stdin("still here")
    reader.close_stdin()
    assert reader.wait().stdout == "still here"
    assert box.get_metrics()[0].mem_used > 0


def test_a_timeout_ends_or_pauses_a_busy_sandbox(front):
    ending = front.create()
    pausing = front.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    sleepers = [
        each.commands.run(f"sleep {FOREVER}", background=True) for each in (ending, pausing)
    ]
    ending.set_timeout(0), pausing.set_timeout(0)
    with pytest.raises(e2b.TimeoutException):
        sleepers[0].wait()
    assert not ending.is_running() and not ending.kill()
    wait_until(lambda: is_paused(pausing), "it has paused")
    assert [each.pid for each in pausing.commands.list()] == [sleepers[1].pid]
    assert not is_paused(pausing)


def test_forks_and_snapshots(front):
    original = front.create(envs={"A": "kept"}, metadata={"k": "v"})
    original.files.write("/state", "before")
    snapshot, forks = original.create_snapshot("saved"), original.fork(count=2, timeout=600)
    original.files.write("/state", "after")
    for copy in *forks, front.create(snapshot.snapshot_id):
        assert sh(copy, "echo $A; cat /state") == "kept\nbefore"
    assert forks[0].get_info().metadata == {"k": "v"}
    assert original.list_snapshots().next_items() == [snapshot]
    removals = [Sandbox.delete_snapshot(snapshot.snapshot_id, **front.options) for _ in range(2)]
    assert removals == [True, False]
    with pytest.raises(e2b.SandboxException, match="dsec image rm"):
        Sandbox.delete_snapshot("debian", **front.options)


def test_the_network(front, box):
    def reached(sandbox):
        hosts = "index.test", network.OTHER, network.NODE
        return [reaches(sandbox, host) for host in hosts]

    assert reached(box) == [True, True, False]
    assert reached(front.create(allow_internet_access=False)) == [False, False, False]
    box.update_network({"allow_out": ["index.test"], "deny_out": [e2b.ALL_TRAFFIC]})
    assert reached(box) == [True, False, False]
    box.update_network({"allow_out": [network.OTHER], "deny_out": ["192.0.2.0/24", "::/0"]})
    assert reached(box) == [False, True, False]


def test_ports(front):
    box = front.create(network={"mask_request_host": "masked:${PORT}"})
    by_host = {"Host": box.get_host(8000)}
    assert front.send("GET", "/", by_host).status_code == 502
    serve(box)
    for headers in by_host, way_to(box, 8000):
        reply = front.send("POST", "/run_code?a", headers, data=bytes(MIB))
        assert (reply.status_code, reply.content.count(0)) == (201, MIB)
        assert reply.text.startswith("/run_code?a ") and "host: masked:8000" in reply.text
        assert "token" not in reply.text
    upgrade = by_host | {"Connection": "Upgrade", "Upgrade": "echo"}
    with front.begin("GET /", upgrade) as tunnel, tunnel.makefile("rb") as answer:
        assert b" 101 " in answer.readline()
        tunnel.sendall(b"through\n")
        assert answer.read().endswith(b"\r\n\r\nTHROUGH\n")

    private = front.create(network={"allow_public_traffic": False})
    serve(private)
    by_host = {"Host": private.get_host(8000)}
    with_token = by_host | {"E2b-Traffic-Access-Token": private.traffic_access_token}
    assert [front.send("POST", "/", each).status_code for each in (by_host, with_token)] == [
        403,
        201,
    ]


def test_a_template(front, tmp_path):
    (tmp_path / "src/deep").mkdir(parents=True)
    for name in "src/.hidden", "src/deep/a", "it's $one":
        (tmp_path / name).write_text(name)
    template = (
        Template(file_context_path=tmp_path)
        .from_image("debian")
        .copy("it's $one", "bin/", mode=0o700)
        .set_workdir("/app")
        .copy("src", ".", user="root")
        .set_envs({"PATH": "/opt:$PATH", "TEXT": "$(id) `id` '\"\n"})
        .run_cmd("echo built by $(id -un) | tee built")
        .set_start_cmd(
            "sleep 0.2; echo $RANDOM >started; exec tail -f /dev/null", "test -s started"
        )
    )
    log = []
    built = front.build(template, "app:v1", memory_mb=512, on_build_logs=log.append)
    assert "built by user" in [entry.message for entry in log]

    box = front.create("app:v1")
    assert box.get_info().memory_mb == 512
    listing = sh(box, "find . ~/bin -type f -printf '%p %u %m\\n' | LC_ALL=C sort").splitlines()
    assert listing == [
        *("./.hidden root 644", "./built user 644", "./deep/a root 644", "./started user 644"),
        "/home/user/bin/it's $one user 700",
    ]
    assert box.commands.run('printf %s "$TEXT"').stdout == "$(id) `id` '\"\n"
    assert "\0PATH=/opt:/usr" in "\0" + sh(box, "cat /proc/$$/environ; true")

    # Harbor finds a build by its tag, and then names it by its id.
    Template.assign_tags("app:v1", ["default", "v2"], **front.options)
    Template.remove_tags("app", "v2", **front.options)
    tags = {each.tag: each.build_id for each in Template.get_tags("app", **front.options)}
    assert tags == {"default": built.build_id, "v1": built.build_id}
    assert front.create(f"app:{built.build_id}").files.exists("/app/built")
    assert Sandbox.delete_snapshot("app", **front.options)
    assert not Template.exists("app", **front.options)


def test_a_build_that_fails_says_why_and_leaves_nothing(front):
    base = lambda: Template().from_template("debian")  # noqa: E731
    for template, cause in [
        (base().run_cmd("echo broken; exit 3"), "exited with 3: broken"),
        (base().set_start_cmd("echo down; exit 4", "false"), "start command exited with 4: down"),
        (Template().from_image("absent"), "does not exist"),
        (Template().from_image("debian", "me", "secret"), "`fromImageRegistry` is not supported"),
    ]:
        with pytest.raises(e2b.BuildException, match=cause):
            front.build(template, "failed")
    assert not Template.exists("failed", **front.options)
    wait_until(lambda: front.all_sandboxes() == [], "the builds' sandboxes have gone")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"autoPauseMemory": False}, "`autoPauseMemory` is not supported"),
        ({"volumeMounts": [{"name": "a", "path": "/a"}]}, "`volumeMounts` is not supported"),
        ({"network": {"rules": {"a.test": []}}}, "`rules` is not supported"),
        ({"network": {"httpsPorts": [443]}}, "`network.httpsPorts` is not supported"),
        ({"network": {"denyOut": ["a.test"]}}, "denyOut: 'a.test'"),
        ({"timeout": -1}, "timeout"),
        ({"timeout": 31 * 86_400}, "timeout"),
        ({"metadata": {"a": "b" * MIB}}, "metadata"),
        ({"envVars": {"A": 1}}, "envVars.A"),
        ({"templateID": "../a"}, "name"),
    ],
)
def test_a_create_is_refused_by_name(front, fields, cause):
    reply = front.api("POST", "/sandboxes", json={"templateID": "debian"} | fields)
    assert (reply.status_code, reply.json()["code"]) == (400, 400)
    assert cause in reply.json()["message"]
    assert front.ids() == []


def test_malformed_and_oversized_requests(front, box):
    def post(path, content_type, body, **more):
        return front.send(
            "POST", path, way_to(box) | {"Content-Type": content_type} | more, data=body
        )

    assert front.api("POST", "/sandboxes", data=b"{").status_code == 400
    assert front.api("POST", "/sandboxes", data=bytes(9 * MIB)).status_code == 413
    assert "`colour`" in front.api("GET", "/v2/sandboxes?colour=red").text
    assert front.api("GET", "/volumes").status_code == 501
    with pytest.raises(e2b.SandboxException, match="`memory` is not supported"):
        box.pause(keep_memory=False)

    good = envelope({"process": {"cmd": "true"}})
    for body in (
        b"",
        good[:-1],
        good * 2,
        b"\1" + good[1:],
        b"\0\xff\xff\xff\xff",
        envelope({"a": 1}),
    ):
        [end] = messages(io.BytesIO(post(START, STREAM, body).content))
        assert end["error"]["code"] == "invalid_argument", body
    assert post(START, "application/connect+proto", good).status_code == 501

    form = "multipart/form-data; boundary=b"
    part = b'--b\r\nContent-Disposition: form-data; name="file"; filename="/a"\r\n\r\n'
    for body, cause in (part, "last boundary"), (b"--b\r\nA: " + b"a" * MIB, "headers"):
        assert cause in post("/files", form, body).json()["message"]
    cut, coding = gzip.compress(bytes(MIB))[:-4], {"Content-Encoding": "gzip"}
    assert "not gzip" in post("/files?path=/a", "application/octet-stream", cut, **coding).text


def test_web_pages_cannot_call(front, box):
    assert front.send("POST", "/sandboxes", {}, json={"templateID": "debian"}).status_code == 401
    foreign = {"Host": "localhost.example"}
    assert front.send("GET", "/v2/sandboxes", foreign | {"X-API-Key": "a"}).status_code == 403
    assert front.send("GET", "/health", foreign | way_to(box)).status_code == 403
    assert front.send("GET", "/", {"Host": f"8000-{box.sandbox_id}.example"}).status_code == 403
    assert front.send("GET", "/health", {"Host": box.get_host(49983)}).status_code == 401


def stalled_clients(front, box, connections):
    """One that reads no output, one that reads no file, and one that sends no more of a file."""
    sh(box, "truncate -s 200M /large")
    start = envelope({"process": {"cmd": "head", "args": ["-c200M", "/dev/zero"]}})
    upload = {"Content-Type": "application/octet-stream", "Content-Length": MIB}
    begun = [
        front.begin(f"POST {START}", way_to(box) | {"Content-Type": STREAM}, start),
        front.begin("GET /files?path=/large", way_to(box)),
        front.begin("POST /files?path=/partial", way_to(box) | upload, b"a"),
    ]
    wait_until(lambda: front.calls(box) == 3, "all three are under way")
    return [connections.enter_context(each) for each in begun]


def test_clients_that_vanish_leave_nothing(front, box):
    with ExitStack() as connections:
        stalled_clients(front, box, connections)
    wait_until(lambda: front.calls(box) == 0 and not box.commands.list(), "their calls have ended")
    assert processes.peak_memory_mb(*front.node.http_servers()) < 150


@pytest.mark.slow
def test_clients_that_stall_are_dropped_and_quiet_commands_are_not(front, box):
    with ExitStack() as connections:
        *_, uploader = stalled_clients(front, box, connections)
        assert sh(box, "sleep 35; echo done", timeout=0) == "done"
        assert b" 408 " in uploader.recv(20)
        wait_until(lambda: front.calls(box) == 0, "their calls have ended")


def test_restarts_lose_nothing(new_front):
    front = new_front()
    box = front.create(metadata={"k": "v"}, allow_internet_access=False)
    before = box.get_info()
    reader = box.commands.run("echo one; cat", background=True, stdin=True, timeout=0)
    watcher = box.files.watch_dir("/tmp")
    front.node.kill_engine()
    reader.send_stdin("two\n")
    reader.close_stdin()
    assert reader.wait().stdout == "one\ntwo\n"

    reader = box.commands.run("cat; mkdir /tmp/a", background=True, stdin=True, timeout=0)
    [server] = front.node.http_servers()
    os.kill(server, signal.SIGKILL)
    with pytest.raises(ConnectError):
        reader.wait()
    reader = box.commands.connect(reader.pid)
    reader.close_stdin()
    assert reader.wait().exit_code == 0
    assert [event.name for event in watcher.get_new_events()] == ["a"]
    assert box.get_info() == before


def test_a_fault_of_the_platform_is_neither_an_exit_code_nor_a_timeout(new_front):
    front = new_front()
    box = front.create()
    sleeper = box.commands.run(f"sleep {FOREVER}", background=True, timeout=0)
    os.kill(*front.node.agents(), signal.SIGKILL)
    for call in sleeper.wait, lambda: sh(box, "true"), lambda: box.files.read("/etc/passwd"):
        with pytest.raises(e2b.SandboxException, match="a fault of the platform") as fault:
            call()
        assert fault.type is e2b.SandboxException
    assert not box.is_running()


@pytest.mark.slow
def test_a_build_whose_server_dies_ends_in_an_error(new_front):
    front = new_front()
    template = Template().from_template("debian").run_cmd(f"sleep {FOREVER}")
    build = Template.build_in_background(template, "cut", **front.options)
    front.until_sleepers(1)
    os.kill(*front.node.http_servers(), signal.SIGKILL)
    wait_until(lambda: front.all_sandboxes() == [], "its sandboxes have expired")
    assert "server stopped" in Template.get_build_status(build, **front.options).reason.message


def test_a_node_with_a_token_and_no_network(new_front):
    settings = {"token": "s3cret", "network.allowed": []}
    front = new_front(host="0.0.0.0", key=key_for("s3cret"), **settings)
    with pytest.raises(e2b.AuthenticationException):
        front.create(api_key=key_for("wrong"))
    with pytest.raises(e2b.SandboxException, match=r"403.*network\.allowed"):
        front.create()
    with pytest.raises(e2b.SandboxException, match="`allowPublicTraffic` is not supported"):
        front.create(network={"allow_public_traffic": True})
    box = front.create(allow_internet_access=False, api_key="s3cret", validate_api_key=False)
    assert sh(box, "echo in") == "in"
    assert front.send("GET", "/", {"Host": box.get_host(8000)}).status_code == 401


@pytest.mark.cluster
@pytest.mark.parametrize("owner", ["lab", "default"])
def test_no_token_reaches_another_project(site, tmp_path, owner):
    with clusters.cluster(site, etcd=True) as cluster:
        cluster.add_node()
        first, second = cluster.add_gateway(), cluster.add_gateway()
        token = clusters.OPERATOR if owner == "default" else first.project(owner)
        ours, theirs = (
            Server(first.url, key_for(token)),
            Server(first.url, key_for(first.project("rival"))),
        )
        (tmp_path / "secret").write_text("ours")
        template = Template(file_context_path=tmp_path).from_template("debian").copy("secret", "/")
        built = ours.build(template, f"{owner}-own")
        box, rival = ours.create(built.template_id), theirs.create()
        snapshot = box.create_snapshot(f"{owner}-saved")
        serve(box)

        # A second gateway knows all that the first does.
        other = Server(second.url, key_for(token))
        assert other.send("GET", "/files?path=/secret", way_to(box)).text == "ours"
        assert other.send("POST", "/", way_to(box, 8000)).status_code == 201
        assert Template.get_build_status(built, **other.options).status == "ready"
        assert token not in str(way_to(box))

        assert theirs.ids() == [rival.sandbox_id]
        for method, path in ("GET", ""), ("DELETE", ""), ("POST", "/connect"), ("POST", "/fork"):
            assert theirs.api(method, f"/sandboxes/{box.sandbox_id}{path}").status_code == 404
        for port in 49983, 8000:
            borrowed = way_to(rival, port) | {"E2b-Sandbox-Id": box.sandbox_id}
            assert theirs.send("GET", "/files?path=/secret", borrowed).status_code == 401
        as_envd = way_to(box) | {"X-Access-Token": box.traffic_access_token}
        assert theirs.send("GET", "/health", as_envd).status_code == 401
        assert theirs.send("GET", "/v2/sandboxes", {"X-API-Key": "e2b_"}).status_code == 401
        for name in (
            built.template_id,
            f"{built.template_id}:{built.build_id}",
            snapshot.snapshot_id,
        ):
            assert theirs.api("POST", "/sandboxes", json={"templateID": name}).status_code == 404
        assert Template.get_build_status(built, **theirs.options).log_entries == []
        seen = first.cli(
            "image", "ls", "--all", token=bytes.fromhex(theirs.options["api_key"][4:]).decode()
        )
        assert "e2b" not in seen.stdout and owner not in seen.stdout

        for each in built.template_id, snapshot.snapshot_id:
            assert Sandbox.delete_snapshot(each, **ours.options)
        if owner != "default":
            first.cli("iam", "token", "revoke", token.split("_")[1])
            with pytest.raises(e2b.AuthenticationException):
                sh(box, "true")
