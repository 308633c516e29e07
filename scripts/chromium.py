"""The host's Chromium, as the tests, the benchmark and the screenshot start it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, sync_playwright

# It can reach nothing but loopback, and does not try to by itself.
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    "--no-first-run",
    "--no-proxy-server",
]


@contextmanager
def chromium() -> Iterator[Browser]:
    path = shutil.which(os.environ.get("DSEC_CHROMIUM") or "chromium")
    if path is None:
        raise RuntimeError("there is no Chromium: install it, or name one in DSEC_CHROMIUM")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=FLAGS) as browser,
    ):
        yield browser
