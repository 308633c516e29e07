"""`Sandbox.http`, against good and bad services in a sandbox that has no network."""

import asyncio
import errno
import os
import pickle
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import pytest
from harness.inside import sh
from harness.timing import FOREVER, PATIENCE_S, scaled

from libdsec import DSecError, SandboxNotFound, ServiceError, Unavailable, sync

PORT = 8000

# Answers with the request that it got.
MIRROR = f"""
    import json
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    class Mirror(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
            seen = dict(line=self.requestline, headers=dict(self.headers), body=body)
            self.send_response(404 if self.path == "/absent" else 200)
            self.send_header("X-Twice", "a")
            self.send_header("x-twice", "b")
            self.end_headers()
            self.wfile.write(json.dumps(seen).encode())

        do_GET = do_POST = answer

        def log_message(*_):
            pass

    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", {PORT}), Mirror)
    print("listening", flush=True)
    server.serve_forever()
"""

# Reads the head of each request, and then runs its argument. `peer` is closed after that.
SCRIPTED = f"""
    import socket, struct, sys, time

    listener = socket.create_server(("127.0.0.1", {PORT}))
    print("listening", flush=True)
    while True:
        with listener.accept()[0] as peer, peer.makefile("rb") as request:
            while request.readline().strip():
                pass
            print("asked", flush=True)
            send = peer.sendall
            try:
                exec(sys.argv[1])
            except ConnectionError:
                pass
"""

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
HANG = f"time.sleep({FOREVER})"
RESET = "peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack('ii', 1, 0))"


def send(data):
    return f"send({data!r})"


async def until_it_says(service, word):
    said = b""
    async for _, data in service:
        if word in (said := said + data):
            return
    pytest.fail(f"the service ended: {said!r}")


async def serve(sandbox, program, *arguments):
    """The service ends with its sandbox."""
    service = await sandbox.start(["python3", "-c", dedent(program), *arguments])
    await until_it_says(service, b"listening")
    return service


async def test_a_request_and_its_response(sandbox, backend):
    interfaces = await sh(sandbox, "tail -n +3 /proc/net/dev | cut -d: -f1")
    assert interfaces == "lo" or backend == "fullvm"
    await serve(sandbox, MIRROR)
    response = await sandbox.http(PORT, "POST", "/a?b=c", headers={"X-Key": "v"}, json={"é": [1]})
    assert (response.status, response.headers["X-TWICE"]) == (200, "a, b")
    assert response.json() == {
        "line": "POST /a?b=c HTTP/1.1",
        "headers": {
            "Host": f"localhost:{PORT}",
            "Connection": "close",
            "Content-Type": "application/json",
            "Content-Length": "15",
            "X-Key": "v",
        },
        "body": '{"\\u00e9": [1]}',
    }
    assert pickle.loads(pickle.dumps(response)) == response

    response = await sandbox.http(PORT, "GET", "/absent", headers={"host": "example"})
    assert response.status == 404
    assert response.json()["headers"] == {"host": "example", "Connection": "close"}


async def test_many_requests_at_once_keep_their_own_answers(sandbox):
    await serve(sandbox, MIRROR)
    bodies = [str(number) for number in range(50)]
    responses = await asyncio.gather(*(sandbox.http(PORT, "POST", "/", body=b) for b in bodies))
    assert [response.json()["body"] for response in responses] == bodies


async def test_each_sandbox_has_its_own_ports(create):
    serving, other = await create(), await create()
    await serve(serving, MIRROR)
    with pytest.raises(ServiceError) as raised:
        await other.http(PORT, "GET", "/")
    assert isinstance(raised.value, ConnectionError)
    assert (raised.value.errno, raised.value.retryable) == (errno.ECONNREFUSED, False)


FRAMINGS = {
    "counted": ("GET", [send(OK + b"Content-Length: 2\r\n\r\nhi"), HANG], b"hi"),
    "chunked": ("GET", [send(CHUNKED + b"1\r\nh\r\n1\r\ni\r\n0\r\n\r\n"), HANG], b"hi"),
    "until-closed": ("GET", [send(OK + b"\r\nh"), send(b"i")], b"hi"),
    "after-interim": ("GET", [send(b"HTTP/1.1 103 Hints\r\n\r\n" + OK + b"\r\nhi")], b"hi"),
    "head": ("HEAD", [send(OK + b"Content-Length: 2\r\n\r\n"), HANG], b""),
}


@pytest.mark.parametrize(("method", "lines", "body"), FRAMINGS.values(), ids=FRAMINGS)
async def test_a_body_ends_where_its_framing_says(sandbox, method, lines, body):
    await serve(sandbox, SCRIPTED, "\n".join(lines))
    response = await sandbox.http(PORT, method, "/", timeout=PATIENCE_S, max_bytes=2)
    assert (response.status, response.body) == (200, body)


async def test_a_large_body_that_is_echoed_while_it_is_sent(sandbox):
    body = random.Random(0).randbytes(24 << 20)
    head = send(OK + b"Content-Length: %d\r\n\r\n" % len(body))
    await serve(sandbox, SCRIPTED, f"{head}\nwhile data := request.read1(65536): send(data)")
    assert (await sandbox.http(PORT, "PUT", "/", body=body, timeout=PATIENCE_S)).body == body


async def test_an_answer_that_comes_before_the_body_is_read(sandbox):
    refusal = send(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")
    await serve(sandbox, SCRIPTED, f"{refusal}\n{HANG}")
    response = await sandbox.http(PORT, "PUT", "/", body=bytes(24 << 20), timeout=PATIENCE_S)
    assert response.status == 413


def endlessly(data):
    return f"while True: {send(data)}"


FAILURES = {
    "no-answer": ([], errno.ECONNRESET),
    "reset": ([RESET], errno.ECONNRESET),
    "reset-in-the-body": ([send(OK + b"\r\nhalf"), RESET], errno.ECONNRESET),
    "nonsense": ([send(b"SSH-2.0\r\n\r\n")], errno.EPROTO),
    "short-body": ([send(OK + b"Content-Length: 9\r\n\r\nhalf")], errno.EPROTO),
    "no-last-chunk": ([send(CHUNKED + b"1\r\nh\r\n")], errno.EPROTO),
    "endless-head": ([send(OK), endlessly(b"A: " + b"b" * 999 + b"\r\n")], errno.EPROTO),
    "endless-interim": ([endlessly(b"HTTP/1.1 100 Go on\r\n\r\n")], errno.EPROTO),
    "endless-body": ([send(OK + b"\r\n"), endlessly(b"x" * 999)], errno.EMSGSIZE),
}


@pytest.mark.parametrize(("lines", "number"), FAILURES.values(), ids=FAILURES)
async def test_a_bad_service_is_the_sandboxs_doing(sandbox, lines, number):
    await serve(sandbox, SCRIPTED, "\n".join(lines))
    # The service takes one connection at a time, so the second shows that the first was closed.
    for _ in range(2):
        with pytest.raises(ServiceError) as raised:
            await sandbox.http(PORT, "GET", "/", timeout=PATIENCE_S, max_bytes=1 << 20)
        assert (raised.value.errno, raised.value.retryable) == (number, False), raised.value


DRIP = send(OK + b"\r\n") + "\nwhile True: send(b'x'); time.sleep(0.01)"


@pytest.mark.parametrize("script", [HANG, DRIP], ids=["silent", "dripping"])
@pytest.mark.parametrize("body", [None, bytes(24 << 20)], ids=["reading", "writing"])
async def test_the_timeout_covers_the_whole_exchange(sandbox, script, body):
    await serve(sandbox, SCRIPTED, script)
    with pytest.raises(ServiceError) as raised:
        await sandbox.http(PORT, "POST", "/", body=body, timeout=0.3)
    assert raised.value.errno == errno.ETIMEDOUT
    assert not isinstance(raised.value, TimeoutError)


async def test_the_blocking_client(node, sandbox):
    await serve(sandbox, MIRROR)
    with sync.DSecClient(node.endpoint) as client:
        response = client.attach(sandbox.id).http(PORT, "POST", "/", body="hi", timeout=30 * 86_400)
    assert response.json()["body"] == "hi"


async def test_blocking_threads_each_keep_their_own_timeout(node, sandbox):
    """One polls for all while the others sleep, and either may be due first."""

    def errno_after(timeout):
        with pytest.raises(DSecError) as raised:
            blocking.http(PORT, "GET", "/", timeout=timeout)
        return getattr(raised.value, "errno", None)

    service = await serve(sandbox, SCRIPTED, HANG)
    with ThreadPoolExecutor() as threads, sync.DSecClient(node.endpoint) as client:
        blocking = client.attach(sandbox.id)
        patient = threads.submit(errno_after, None)
        await until_it_says(service, b"asked")
        assert list(threads.map(errno_after, [0.3, 0.1])) == [errno.ETIMEDOUT] * 2
        assert not patient.done()
        await service.kill()
        assert patient.result(PATIENCE_S) == errno.ECONNRESET
        await serve(sandbox, SCRIPTED, HANG)
        assert errno_after(0.1) == errno.ETIMEDOUT


async def test_a_stop_does_not_pass_for_the_end_of_a_body(sandbox):
    service = await serve(sandbox, SCRIPTED, DRIP)
    asking = asyncio.create_task(sandbox.http(PORT, "GET", "/"))
    await until_it_says(service, b"asked")
    await sandbox.stop()
    with pytest.raises(SandboxNotFound):
        await asking


@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP], ids=["lost", "hung"])
async def test_a_failing_node_is_not_blamed_on_the_service(new_node, launch, monkeypatch, harm):
    monkeypatch.setattr("libdsec._http.CONNECT_TIMEOUT_S", 0.1)
    node = new_node().start()
    async with node.client() as client:
        sandbox, engine = await launch(client), node.engine
        service = await serve(sandbox, SCRIPTED, HANG)
        asking = asyncio.create_task(sandbox.http(PORT, "GET", "/", timeout=scaled(2)))
        await until_it_says(service, b"asked")
        os.kill(engine, harm)
        try:
            with pytest.raises(Unavailable):
                await asking
        finally:
            if harm == signal.SIGSTOP:
                os.kill(engine, signal.SIGCONT)
