"""Who sees what: tokens, projects, and another site in the same browser."""

import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests
from fronts import Front, button, free_address, listed, open_terminal, short
from harness.timing import PATIENCE_S, wait_until
from playwright.sync_api import expect


def post(url, name, body, **headers):
    """As the page does."""
    with requests.Session() as session:
        session.trust_env = False
        headers = {"Dsec-Page": "1"} | headers
        return session.post(f"{url}/ui/api/{name}", json=body, headers=headers, timeout=PATIENCE_S)


def shells(sandbox):
    """But for the one that counts."""
    return int(sandbox.run_shell("grep -lxE 'bash|sh' /proc/*/comm >/n; wc -l </n").text) - 1


def test_a_token_shows_only_its_project(gateway, new_tab):
    tokens = [gateway.project(name) for name in ("ours", "theirs")]
    with (
        Front(gateway.url, gateway.endpoint, tokens[0]) as ours,
        Front(gateway.url, gateway.endpoint, tokens[1]) as theirs,
    ):
        own, other = ours.create("echo ours"), theirs.create("echo theirs")
        ended = theirs.ended("echo theirs")
        own.pack_diff("our-image")
        other.pack_diff("their-image")
        point = other.checkpoint()

        tab = new_tab(gateway.url, ours.token)
        page = tab.open("/ui")
        expect(listed(page)).to_have_text([short(own)])
        expect(page.get_by_role("region", name="Sandboxes")).to_contain_text("used 1")
        expect(page.get_by_role("table", name="Nodes")).to_have_count(0)
        page.keyboard.press("i")
        expect(page.locator("main")).to_contain_text("our-image")
        expect(page.locator("main")).not_to_contain_text("their-image")
        tab.rollout(other)
        expect(page.get_by_text("This sandbox is not known here")).to_be_visible()

        def call(name, **body):
            return post(gateway.url, name, body, Authorization=f"Bearer {ours.token}")

        assert post(gateway.url, "search", {"limit": 9}).status_code == 401
        assert "theirs" not in call("overview").text
        assert call("search", labels=[["job", theirs.job]], limit=9).json() == []
        assert call("search", parent=other.id, limit=9).json() == []
        assert call("act", action="restore", checkpoint=point.id).status_code == 404
        size = {"rows": 24, "columns": 80}
        for name, body in [
            *((name, {}) for name in ("sandbox", "changes", "branches", "screen")),
            *((name, {"step": 1}) for name in ("steps", "preview")),
            *(("act", {"action": action}) for action in ("pause", "checkpoint")),
            ("text", {"step": 1, "part": "stdout"}),
            ("terminal", size),
            ("type", {"job": 1, "base64": "Cg=="}),
            ("resize", {"job": 1} | size),
        ]:
            for sandbox in other, ended:
                assert call(name, sandbox=sandbox.id, **body).status_code == 404, (name, body)
        call("act", action="stop", sandbox=other.id)
        assert (other.info().state, shells(other)) == ("running", 0)

        # It is in no cookie either, which every port of this host would get.
        assert page.context.cookies() == []
        button(page, "Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()
        assert page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_a_node_beyond_loopback_asks_for_its_token(new_node, new_tab):
    address, token = free_address(), secrets.token_hex()
    node = new_node(http=address.replace("127.0.0.1", "0.0.0.0"), token=token).start()
    with Front(f"http://{address}", node.endpoint) as front:
        sandbox = front.create()
        assert post(front.url, "search", {"limit": 1}).status_code == 401
        tab = new_tab(front.url, token)
        tab.page.goto(f"{front.url}/ui/sandboxes/{short(sandbox)}")
        tab.sign_in("not-the-tökèn")
        expect(tab.page.get_by_role("alert")).to_contain_text("That token is wrong")
        tab.sign_in(token)
        expect(listed(tab.page)).to_have_text([short(sandbox)])


@pytest.fixture
def other_site():
    class Blank(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(b"<!doctype html><body>another site")

    with ThreadingHTTPServer(("127.0.0.1", 0), Blank) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server.server_address[1]
        server.shutdown()


# Makes the page's calls in each way that a script can, and gives what it could read.
CALL = """async ([url, calls]) => {
    const ways = [
        { headers: { "Dsec-Page": "1", "Content-Type": "application/json" } },
        { credentials: "include" },
        { credentials: "include", mode: "no-cors", headers: { "Dsec-Page": "1" } },
    ];
    const read = [];
    for (const [name, body] of Object.entries(calls)) {
        for (const way of ways) {
            const options = { method: "POST", body: JSON.stringify(body), ...way };
            const reply = fetch(`${url}/ui/api/${name}`, options).then((reply) => reply.text());
            read.push(await reply.catch(() => ""));
        }
    }
    return read.join("");
}"""
FRAME = """(src) => new Promise((onload) => {
    document.body.append(Object.assign(document.createElement("iframe"), { src, onload }));
}).then(() => null)"""


@pytest.mark.parametrize("server", ["node", "gateway"])
def test_another_site_can_neither_read_nor_open_a_terminal(front, tab, other_site):
    sandbox = front.create("echo private")
    page = tab.rollout(sandbox, "terminal")
    named = {"sandbox": sandbox.id}
    calls = {
        "search": {"limit": 9},
        "preview": named | {"step": 1},
        "terminal": named | {"rows": 24, "columns": 80},
        "act": named | {"action": "pause"},
    }
    visitor, answers = page.context.new_page(), []
    # The statuses that the browser got, also of replies that it then kept from the site.
    network = page.context.new_cdp_session(visitor)
    network.on("Network.responseReceivedExtraInfo", lambda got: answers.append(got["statusCode"]))
    network.send("Network.enable")
    # Another port is the same site, and another name is not.
    for host in "127.0.0.1", "localhost":
        visitor.goto(f"http://{host}:{other_site}/")
        assert visitor.evaluate(CALL, [front.url, calls]) == ""
        wait_until(lambda: visitor.title() == "" and answers.count(403) >= 8, "each is refused")
        answers.clear()
        visitor.evaluate(FRAME, page.url)
        assert not visitor.frames[1].url.startswith(front.url)
    assert (sandbox.info().state, shells(sandbox)) == ("running", 0)

    # A link to the terminal's tab has started no shell, and the button does.
    open_terminal(page)
    assert shells(sandbox) == 1


def test_a_name_that_only_points_at_loopback_is_refused(front):
    assert post(front.url, "search", {"limit": 1}).status_code == 200
    reply = post(front.url, "search", {"limit": 1}, Host="another.test")
    assert (reply.status_code, "Host header" in reply.text) == (403, True)


@pytest.mark.parametrize(
    ("name", "body", "cause"),
    [
        ("search", {"limit": "many"}, "limit: invalid type"),
        ("search", {"blame": "weather"}, "a blame is platform"),
        ("sandbox", {"sandbox": "../etc"}, "../etc"),
        ("steps", [], "invalid length"),
        ("act", {"action": "melt"}, "unknown variant"),
    ],
)
def test_a_bad_call_is_told_its_cause(front, name, body, cause):
    reply = post(front.url, name, body)
    assert (reply.status_code in (400, 404), cause in reply.json()["message"]) == (True, True)
