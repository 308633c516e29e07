"""A rule for a name opens that site, and no other that shares its address."""

import json
from subprocess import PIPE, Popen
from textwrap import dedent

import pytest
from harness.inside import python, refusals, sh
from harness.network import ECHO, SHARED
from harness.packages import NODE_JS
from harness.sites import BANNER_PORT, HTTP_PORTS, PROXY_PORT, TLS_PORTS, shared_sites
from harness.stores import import_layer
from harness.timing import PATIENCE_S

MIRROR, SECOND, TENANT = "pypi.mirror.example", "npm.mirror.example", "tenant.example"
PROXY = "proxy.mirror.example"
RESET = "reset"

# Python's own clients. Each connects to the mirror's address, whichever site it then asks for.
CLIENTS = f"""
import http.client, json, socket, ssl, sys, time

context = ssl.create_default_context(cafile="/ca.pem")

def connect(port, host="{MIRROR}"):
    peer = socket.create_connection((host, port))
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return peer

def answer(peer):
    response = http.client.HTTPResponse(peer)
    response.begin()
    return response.read().decode()

def send(peer, request):
    peer.sendall(request.encode())
    return answer(peer)

def head(name, more=""):
    return f"GET / HTTP/1.1\\r\\nHost: {{name}}\\r\\n{{more}}\\r\\n"

def get(peer, name):
    return send(peer, head(name))

def secure(peer, name):
    context.check_hostname = name is not None
    return context.wrap_socket(peer, server_hostname=name)

def hello(name):
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    try:
        context.wrap_bio(incoming, outgoing, server_hostname=name).do_handshake()
    except ssl.SSLWantReadError:
        return outgoing.read()

def attempt(expression):
    try:
        return eval(expression)
    except (ConnectionError, ssl.SSLEOFError):
        return "{RESET}"
"""


@pytest.fixture
def node(networked_node):
    return networked_node


@pytest.fixture(scope="module")
def module_sites(internet, tmp_path_factory):
    with shared_sites(internet, tmp_path_factory.mktemp("sites")) as sites:
        yield sites


@pytest.fixture
def sites(module_sites):
    module_sites.asked.clear()
    return module_sites


@pytest.fixture
def allowed(create, sites):
    async def allowed(*targets, denied=(), **keywords):
        rules = dict.fromkeys(targets, True) | dict.fromkeys(denied, False)
        sandbox = await create(network_rules=rules, **keywords)
        await sandbox.upload(sites.authority, "/ca.pem")
        return sandbox

    return allowed


async def assert_outcomes(sandbox, expected, setup=""):
    """The value of each Python expression, in order."""
    report = f"print(json.dumps({{each: attempt(each) for each in {list(expected)!r}}}))"
    assert json.loads(await python(sandbox, f"{CLIENTS}\n{dedent(setup)}\n{report}")) == expected


async def refused(sandbox):
    """The connections that the last command was refused."""
    last = (await refusals(sandbox))[-1]
    assert {kind for kind, _ in last} <= {"connection"}
    return {target: count for (_, target), count in last.items()}


@pytest.mark.parametrize(("plain", "tls"), list(zip(HTTP_PORTS, TLS_PORTS, strict=True)))
async def test_a_name_opens_its_own_site_and_not_its_neighbour(allowed, sites, plain, tls):
    sandbox = await allowed(MIRROR)
    await assert_outcomes(
        sandbox,
        {
            f"get(connect({plain}), '{MIRROR}:{plain}')": MIRROR,
            f"get(secure(connect({tls}), '{MIRROR}'), '{MIRROR}')": MIRROR,
            f"get(connect({plain}), '{TENANT}')": RESET,
            f"get(connect({plain}, '{SHARED}'), '{TENANT}')": RESET,
            f"get(secure(connect({tls}), '{TENANT}'), '{TENANT}')": RESET,
            # Each of these would get the default site.
            f"get(connect({plain}), '{SHARED}')": RESET,
            f"send(connect({plain}), 'GET / HTTP/1.0\\r\\n\\r\\n')": RESET,
            f"get(secure(connect({tls}), None), '{TENANT}')": RESET,
        },
    )
    assert set(sites.asked) == {MIRROR}
    assert await refused(sandbox) == {
        f"tcp {TENANT}:{plain}": 2,
        f"tcp {TENANT}:{tls}": 1,
        f"tcp {SHARED}:{plain}": 1,
        f"tcp {SHARED}:{plain} (HTTP without a Host)": 1,
        f"tcp {SHARED}:{tls} (TLS without a server name)": 1,
    }


async def test_every_request_on_a_connection_is_checked(allowed, sites):
    setup = f"""
        kept, declined = connect(80), connect(80)
        def post(body):
            client = http.client.HTTPConnection("{MIRROR}")
            client.sock = kept
            client.request("POST", "/", body)
            return client.getresponse().read()
        large = head("{TENANT}").encode() * 50_000
    """
    await assert_outcomes(
        await allowed(MIRROR, SECOND),
        {
            f"get(kept, '{MIRROR}')": MIRROR,
            "post(large) == large": True,
            "post(iter([large, b'.'])) == large + b'.'": True,
            f"get(kept, '{SECOND}')": SECOND,
            f"get(kept, '{TENANT}')": RESET,
            f"send(declined, head('{MIRROR}', 'Upgrade: h2c\\r\\n'))": MIRROR,
            f"get(declined, '{TENANT}')": RESET,
            f"send(connect(80), head('{MIRROR}') + head('{TENANT}'))": RESET,
            f"send(connect(80), head('{MIRROR}', 'Host: {TENANT}\\r\\n'))": RESET,
            f"send(connect(80), head('{MIRROR}').replace('/', 'http://{TENANT}/', 1))": RESET,
        },
        setup,
    )
    assert set(sites.asked) == {MIRROR, SECOND}


async def test_a_split_hello_and_a_second_one_are_checked(allowed, sites):
    setup = f"""
        def in_pieces(name):
            peer, message = connect(443), hello(name)[5:]
            for start in range(0, len(message), 100):
                part = message[start : start + 100]
                for piece in b"\\x16\\3\\1", len(part).to_bytes(2, "big"), part:
                    peer.sendall(piece)
                    time.sleep(0.002)
            return peer.recv(1).hex()

        def twice(name):
            peer = connect(443)
            peer.sendall(hello("{MIRROR}"))
            peer.recv(4096)
            peer.sendall(hello(name))
            while peer.recv(4096):
                pass

        def with_tls_12(session=None):
            context.maximum_version = ssl.TLSVersion.TLSv1_2
            return context.wrap_socket(connect(443), server_hostname="{MIRROR}", session=session)
    """
    sandbox = await allowed(MIRROR)
    await assert_outcomes(
        sandbox,
        {
            f"in_pieces('{MIRROR}')": "16",
            f"in_pieces('{TENANT}')": RESET,
            f"twice('{TENANT}')": RESET,
            "with_tls_12(with_tls_12().session).session_reused": True,
        },
        setup,
    )
    assert set(sites.asked) == {MIRROR}
    assert await refused(sandbox) == {f"tcp {TENANT}:443": 2}


async def test_an_allowed_name_counts_only_at_its_own_address_and_ports(allowed, sites):
    await assert_outcomes(
        await allowed("*.mirror.example:80", "other.test", f"{TENANT}:443"),
        {
            f"get(connect(80), '{SECOND}')": SECOND,
            "get(connect(80), 'absent.mirror.example')": RESET,
            "get(connect(80), 'other.test')": RESET,
            f"get(connect(80), '{TENANT}')": RESET,
        },
    )
    assert sites.asked == [SECOND]


async def test_an_address_rule_opens_every_site_that_is_not_denied(allowed):
    await assert_outcomes(
        await allowed(MIRROR, SHARED, denied=[SECOND]),
        {
            f"get(connect(80), '{TENANT}')": TENANT,
            "send(connect(80), 'GET / HTTP/1.0\\r\\n\\r\\n')": "default",
            f"get(secure(connect(443), None), '{TENANT}')": TENANT,
            f"get(connect(80), '{SECOND}')": RESET,
            f"get(secure(connect(443), '{SECOND}'), '{SECOND}')": RESET,
        },
    )


async def test_a_proxy_serves_only_what_the_rules_allow(allowed, sites):
    setup = f"""
        def tunnel(name, port=443):
            client = http.client.HTTPConnection("{PROXY}", {PROXY_PORT})
            client.set_tunnel(name, port)
            client.connect()
            return client.sock

        def fetch(name):
            request = head(name).replace("/", f"http://{{name}}/", 1)
            return send(connect({PROXY_PORT}, "{PROXY}"), request)
    """
    sandbox = await allowed(f"{PROXY}:{PROXY_PORT}", f"{MIRROR}:80,443")
    await assert_outcomes(
        sandbox,
        {
            f"fetch('{MIRROR}')": MIRROR,
            f"get(secure(tunnel('{MIRROR}'), '{MIRROR}'), '{MIRROR}')": MIRROR,
            f"fetch('{TENANT}')": RESET,
            f"tunnel('{TENANT}')": RESET,
            f"tunnel('{MIRROR}', {BANNER_PORT})": RESET,
            f"secure(tunnel('{MIRROR}'), '{TENANT}')": RESET,
        },
        setup,
    )
    assert set(sites.asked) == {MIRROR}
    assert f"tcp {TENANT}:443" in await refused(sandbox)


async def test_protocols_without_a_name_pass_but_not_on_the_webs_ports(allowed):
    setup = f"""
        def echo(peer, data):
            peer.send(data)
            return peer.recv(2000) == data

        def datagrams(port):
            peer = socket.socket(type=socket.SOCK_DGRAM)
            peer.connect(("{MIRROR}", port))
            return peer

        first, upgraded = connect({BANNER_PORT}), connect(80)
        upgraded.sendall(head("{MIRROR}", "Upgrade: echo\\r\\n").encode())
        quic = b"\\xc0\\0\\0\\0\\1".ljust(1200, b"\\0")
    """
    sandbox = await allowed(MIRROR)
    await assert_outcomes(
        sandbox,
        {
            "first.recv(8).decode()": "welcome\n",
            "echo(first, b'SSH-2.0-client\\r\\n')": True,
            f"echo(connect({ECHO}), bytes.fromhex('0000000804d2162f'))": True,
            "upgraded.recv(999).split()[1].decode()": "101",
            "echo(upgraded, b'\\x81\\x82maskhi')": True,
            f"echo(datagrams({ECHO}), bytes(1200))": True,
            "echo(connect(443), bytes(8))": RESET,
            f"echo(datagrams({ECHO}), quic)": RESET,
            "echo(datagrams(443), b'x')": RESET,
        },
        setup,
    )
    assert set(await refused(sandbox)) == {
        f"tcp {SHARED}:443 (not HTTP, TLS or SSH)",
        f"udp {SHARED}:{ECHO} (QUIC)",
        f"udp {SHARED}:443 (QUIC)",
    }
    await sandbox.set_network_rules({MIRROR: True, SHARED: True})
    await assert_outcomes(sandbox, {f"echo(datagrams({ECHO}), quic)": True}, setup)


@pytest.mark.parametrize("before", [[MIRROR, TENANT], ["*"]], ids=str)
async def test_new_rules_cut_connections_by_the_site_that_they_reached(allowed, before):
    steps = f"""
        peers = {{name: secure(connect(443), name) for name in ["{MIRROR}", "{TENANT}"]}}
        for _ in sys.stdin:
            print(*(attempt(f"get(peers[{{name!r}}], {{name!r}})") for name in peers), flush=True)
    """
    sandbox = await allowed(*before)
    argv = ["python3", "-c", CLIENTS + dedent(steps)]
    async with await sandbox.start(argv, stdin=True) as process:
        lines = aiter(process)
        await process.write(b"\n")
        assert (await anext(lines)).data.decode().split() == [MIRROR, TENANT]
        await sandbox.set_network_rules({MIRROR: True})
        await process.write(b"\n")
        assert (await anext(lines)).data.decode().split() == [MIRROR, RESET]


async def test_a_fork_is_held_to_names_too(allowed):
    [copy] = await (await allowed(MIRROR)).fork(1)
    async with copy:
        expected = {f"get(connect(80), '{MIRROR}')": MIRROR, f"get(connect(80), '{TENANT}')": RESET}
        await assert_outcomes(copy, expected)


async def test_a_head_has_a_limit(allowed):
    sandbox = await allowed(MIRROR)
    ask = f"send(connect(80), head('{MIRROR}', 'Cookie: ' + 'x' * {{}} + '\\r\\n'))"
    await assert_outcomes(sandbox, {ask.format(60_000): MIRROR, ask.format(200_000): RESET})
    assert await refused(sandbox) == {f"tcp {SHARED}:80 (no name within 64 KiB)": 1}


@pytest.mark.slow
@pytest.mark.containers_only
async def test_an_unfinished_head_is_given_up_and_an_idle_connection_is_not(allowed):
    steps = f"""
        idle, slow = connect(80), connect(80)
        get(idle, "{MIRROR}")
        print(attempt("send(slow, 'GET / HTTP/1.1')"), get(idle, "{MIRROR}"))
    """
    sandbox = await allowed(MIRROR)
    result = await sandbox.run(["python3", "-c", CLIENTS + dedent(steps)], timeout=60 + PATIENCE_S)
    assert result.text.split() == [RESET, MIRROR]
    assert (await refusals(sandbox))[-1] == {("limit", "name_wait"): 1}


@pytest.mark.slow
@pytest.mark.containers_only
async def test_a_browser_passes_with_its_decoy_of_an_encrypted_hello(node, allowed, sites):
    import_layer(node, "browser")
    sandbox = await allowed(MIRROR, toolkits=["browser"])
    browse = "/usr/lib/chromium/chromium --headless --no-sandbox --ignore-certificate-errors"
    browse += f" --host-resolver-rules='MAP {TENANT} {MIRROR}' --dump-dom"
    assert f"<body>{MIRROR}</body>" in await sh(sandbox, f"{browse} https://{MIRROR}/")
    await sandbox.run_shell(f"{browse} https://{TENANT}/", timeout=PATIENCE_S)
    assert set(sites.asked) == {MIRROR}
    assert ("connection", f"tcp {TENANT}:443") in (await refusals(sandbox))[-1]


@pytest.mark.slow
@pytest.mark.containers_only
async def test_each_stream_of_http2_without_tls_is_checked(node, internet, allowed):
    serve = f"""
        require("http2").createServer((request, answer) => answer.end(request.authority))
            .listen(50051, "{SHARED}", () => console.log())
    """
    ask = f"""
        const session = require("http2").connect("http://{MIRROR}:50051").on("error", () => {{}})
        const {{text}} = require("stream/consumers")
        const ask = name => text(session.request({{":authority": name}}))
        for (const name of ["{MIRROR}", "{SECOND}", "{MIRROR}", "{TENANT}"])
            console.log(await ask(name).catch(() => "") || "{RESET}")
    """
    import_layer(node, "node")
    sandbox = await allowed(MIRROR, SECOND, toolkits=["node"])
    with internet.far.call(Popen, [NODE_JS / "bin/node", "-e", serve], stdout=PIPE) as server:
        try:
            server.stdout.readline()
            output = await sh(sandbox, "node", stdin=f"(async () => {{{ask}}})()")
        finally:
            server.kill()
    assert output.split() == [MIRROR, SECOND, MIRROR, RESET]
    assert await refused(sandbox) == {f"tcp {TENANT}:50051": 1}
