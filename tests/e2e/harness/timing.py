"""Waits that stretch on slow machines. No test asserts that something is fast."""

import asyncio
import inspect
import os
import time

import pytest

SLOWDOWN = float(os.environ.get("DSEC_TEST_SLOWDOWN", "1"))


def scaled(seconds):
    return seconds * SLOWDOWN


PATIENCE_S = scaled(45)
POLL_S = scaled(0.02)

# For `sleep` in a command that must be ended by something else.
FOREVER = "100000"


def wait_until(check, what):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := check()):
        if time.monotonic() > deadline:
            pytest.fail(f"gave up waiting until {what}")
        time.sleep(POLL_S)
    return value


async def eventually(check, what):
    """Like `wait_until`, but the event loop runs meanwhile, and `check` may be a coroutine."""
    deadline = time.monotonic() + PATIENCE_S
    while True:
        value = check()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        if time.monotonic() > deadline:
            pytest.fail(f"gave up waiting until {what}")
        await asyncio.sleep(POLL_S)
