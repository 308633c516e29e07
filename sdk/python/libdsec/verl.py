"""verl's code reward, without a score for code that was not run.

verl's own counts a test that `/run_code` could not run as not passed. See docs/guides/run-code.md.
"""

import time
from functools import cache
from threading import Semaphore
from typing import Any
from urllib.parse import urlsplit

from verl.utils.reward_score import sandbox_fusion

from ._errors import DSecError, blamed

RETRY_PAUSE_S = 2.0

# What verl calls the tests that had a result. Any other status is an error, a newer verl's too.
RESULTS = {
    *("success", "wrong_answer", "runtime_error", "timeout"),
    *("compile_error", "compile_timeout", "compile_error_skipped"),
}


def compute_score(
    solution_str: str,
    ground_truth: Any,
    *,
    url: str,
    memory_limit_mb: int = 1024,
    max_concurrent: int = 64,
    timeout: float = 10,
    retry_timeout: float = 60,
    **_: Any,
) -> float:
    """The share of the first ten tests that pass. Raises `DSecError` if one could not be run."""
    give_up_at = None
    while True:
        score, tests = sandbox_fusion.compute_score(
            url,
            _semaphore(max_concurrent),
            memory_limit_mb,
            solution_str,
            ground_truth,
            continuous=True,
            timeout=timeout,
        )
        not_run = [test for test in tests if not _is_scored(test)]
        if not not_run:
            return float(score)
        error = _error(not_run[0], url)
        give_up_at = give_up_at or time.monotonic() + retry_timeout
        if error.blame != "platform" or time.monotonic() >= give_up_at:
            raise error
        time.sleep(RETRY_PAUSE_S)


@cache
def _semaphore(size: int) -> Semaphore:
    return Semaphore(size)


def _is_scored(test: dict[str, Any]) -> bool:
    """An answer with no code has no status. It has earned its 0, and so has one with too much."""
    is_own_doing = (test.get("api_response") or {}).get("blame") == "workload"
    has_no_code = "Invalid completion" in str(test.get("error"))
    return has_no_code or test.get("status") in RESULTS or is_own_doing


def _error(test: dict[str, Any], url: str) -> DSecError:
    reply = test.get("api_response") or {}
    cause = reply.get("message") or test.get("api_request_error") or test.get("error")
    cause = cause or test["status"]
    # The URL may hold a token.
    error = DSecError(f"a test could not be run: {cause.replace(urlsplit(url).path, '/…')}")
    is_mistake = reply.get("blame") == "caller" or " Client Error: " in cause
    is_mistake |= cause.startswith(("Invalid ", "Input/output count"))
    return blamed("caller" if is_mistake else "platform", error)
