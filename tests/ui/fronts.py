"""A server of the page, and a tab that shows it."""

import uuid
from contextlib import ExitStack

from harness.node import free_tcp_endpoint
from harness.timing import PATIENCE_S

from libdsec import DSecContainerRunArgs, sync


def free_address():
    return free_tcp_endpoint().removeprefix("tcp://")


class Front:
    """A node or a gateway, as one token sees it. Its sandboxes have a label of their own."""

    def __init__(self, url, endpoint, token=None):
        self.url, self.token, self.job = url, token, uuid.uuid4().hex[:8]
        self._stack = ExitStack()
        self.client = self._stack.enter_context(sync.DSecClient(endpoint, token))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._stack:
            self.client.stop(labels={"job": self.job})

    def create(self, *scripts, image="debian", labels=None, **options):
        labels = {"job": self.job} | (labels or {})
        args = DSecContainerRunArgs(image, labels=labels, **{"memory_limit_mb": 128} | options)
        sandbox = self.client.run_container(args, PATIENCE_S)
        for script in scripts:
            sandbox.run_shell(script, timeout=PATIENCE_S)
        return sandbox

    def ended(self, *scripts, **options):
        with self.create(*scripts, **options) as sandbox:
            return sandbox


class Tab:
    """Notes all that no view may ever do."""

    def __init__(self, context, url, token=None):
        self.page, self.url, self.token = context.new_page(), url, token
        self.requests, self.faults = [], []
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.on("pageerror", lambda error: self.faults.append(error))
        self.page.on("dialog", lambda dialog: (self.faults.append(dialog), dialog.dismiss()))
        self.page.on("console", self._note)

    def _note(self, message):
        # A refused call is logged too, but a breach of the content policy reads otherwise.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.faults.append(message.text)

    def open(self, path):
        is_first = self.page.url == "about:blank"
        self.page.goto(self.url + path)
        if self.token and is_first:
            self.sign_in(self.token)
        self.page.locator("main > :not(.sign-in, .loading)").first.wait_for()
        return self.page

    def rollout(self, sandbox, tab="steps"):
        return self.open(f"/ui/sandboxes/{sandbox.id}?tab={tab}")

    def sign_in(self, token):
        self.page.get_by_label("Token").fill(token)
        with self.page.expect_event("load"):
            self.page.keyboard.press("Enter")

    def check(self):
        assert self.faults == []
        own = f"{self.url}/ui", f"blob:{self.url}/"
        assert [url for url in self.requests if not url.startswith(own)] == []
        assert not [url for url in self.requests if self.token and self.token in url]


def short(sandbox):
    return sandbox.id[:12]


def listed(page):
    """The ids in the table of sandboxes."""
    return page.get_by_role("table", name="Sandboxes").locator("a.id")


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def step(page, number):
    return page.get_by_role("article", name=f"Step {number}", exact=True)


def open_terminal(page):
    """Gives its screen, once it has a prompt."""
    button(page, "Open a terminal").click()
    page.locator(".xterm-rows", has_text="#").wait_for()
    return page.locator(".xterm-rows")
