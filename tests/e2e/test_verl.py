"""What verl's own code reward makes of each way in which `/run_code` cannot run a program."""

import importlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import pytest
from harness.node import Node
from harness.timing import FOREVER, PATIENCE_S
from test_run_code import MIB, Front

from libdsec import DSecContainerRunArgs, DSecError, sync

SOURCE = Path(__file__).parents[2] / ".cache/verl"
DOUBLE = "print(int(input()) * 2)"
TESTS = {"inputs": ["21"], "outputs": ["42"]}
# verl's result for a test that was not run. A failed one is False, or -2 to -4.
NOT_RUN = -1
# With the shortest timeouts that verl's tests use here, it gives up after a silence of this long.
SILENCE_S = 1 + 1 + 10


@pytest.fixture(scope="module")
def verl():
    """Without the packages above it, which import torch."""
    if not SOURCE.exists():
        pytest.skip(f"{SOURCE} is missing: use `make verl`")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        for name in "verl", "verl.utils", "verl.utils.reward_score":
            patch.setitem(sys.modules, name, ModuleType(name))
            sys.modules[name].__path__ = [str(SOURCE.joinpath(*name.split(".")))]
        yield importlib.import_module("verl.utils.reward_score.sandbox_fusion")


@pytest.fixture(scope="module")
def front(site):
    front = Front(lambda **settings: Node(site, **settings), **{"http.image": "debian"})
    try:
        yield front
    finally:
        front.node.destroy()


def check(verl, url, code=DOUBLE, language="python", tests=TESTS):
    """verl's result for one test, and the cause that it keeps."""
    [result], [about] = verl.check_correctness(url, tests, code, PATIENCE_S, language=language)
    return result, about["api_request_error"] or about["api_response"]["message"]


def stock_reward(verl, url):
    return verl.compute_score(url, None, 1024, f"```python\n{DOUBLE}```", TESTS, timeout=1)[0]


def reward(url, code=DOUBLE, tests=TESTS, **keywords):
    compute_score = importlib.import_module("libdsec.verl").compute_score
    given = {"data_source": "apps", "extra_info": {}, "ground_truth": tests}
    keywords = {"retry_timeout": 0, "timeout": PATIENCE_S} | keywords
    return compute_score(solution_str=f"```python\n{code}```", url=url, **given, **keywords)


def assert_not_scored(verl, url, cause, blame, **request):
    result, said = check(verl, url, **request)
    assert result == NOT_RUN and cause in said, said
    with pytest.raises(DSecError, match=cause) as raised:
        reward(url, **request)
    assert raised.value.blame == blame
    return raised.value


def test_what_a_program_does_is_scored(verl, front):
    url = f"{front.url}/run_code"
    for code, result in (DOUBLE, True), ("print(41)", False), ("1 / 0", -2):
        assert check(verl, url, code)[0] is result
        assert reward(url, code) == (result is True)
    assert reward(url, "while True: pass", timeout=0.2) == 0


def test_no_language_of_verls_fails_for_lack_of_its_tools(verl, front):
    """The image has only Python, bash and Perl."""
    unknown, url = set(), f"{front.url}/run_code"
    for language in set(verl.utils.SUPPORTED_LANGUAGES) - {"python", "bash", "perl"}:
        result, said = check(verl, url, "", language)
        assert result == NOT_RUN, (language, said)
        if "unknown language" in said:
            unknown.add(language)
        else:
            assert ("0 GPUs" if language in ("cuda", "python_gpu") else "image") in said, said
    assert unknown == {"csharp", "jest", "junit", "lean", "sql"}


def test_a_missing_image_is_not_scored(verl, front):
    url = f"{front.url}/run_code?image=nothing"
    assert_not_scored(verl, url, "nothing", "caller")
    # This is why there is a reward function of our own.
    assert stock_reward(verl, url) == 0


def test_broken_tests_are_not_scored_and_an_answer_without_code_is(verl, front):
    url = f"{front.url}/run_code"
    with pytest.raises(DSecError, match="count mismatch") as raised:
        reward(url, tests={"inputs": ["1", "2"], "outputs": ["2"]})
    assert raised.value.blame == "caller"
    compute_score = importlib.import_module("libdsec.verl").compute_score
    assert compute_score("I do not know.", TESTS, url=url) == 0


def test_too_much_code_is_the_models_doing(verl, front):
    url, code = f"{front.url}/run_code", "#" * 9 * MIB
    result, said = check(verl, url, code)
    assert result == NOT_RUN and str(8 * MIB) in said
    assert reward(url, code) == 0


@pytest.mark.slow
def test_too_much_input_is_not_scored(verl, front):
    tests = {"inputs": ["1" * 129 * MIB], "outputs": [""]}
    assert_not_scored(verl, f"{front.url}/run_code", "over the limit", "caller", tests=tests)


def test_a_wrong_token_or_a_stopped_node_is_not_scored(verl, new_own_node):
    front = Front(new_own_node, "0.0.0.0", token="right")
    error = assert_not_scored(
        verl, f"{front.url}/secret/run_code", "token is missing or wrong", "caller"
    )
    assert "secret" not in str(error)
    assert front.node.stop() == 0
    assert_not_scored(verl, f"{front.url}/right/run_code", "Connection refused", "platform")


@pytest.mark.slow
def test_the_reward_waits_for_a_node_that_starts_again(verl, new_own_node):
    front = Front(new_own_node)
    assert front.node.stop() == 0
    with ThreadPoolExecutor() as pool:
        score = pool.submit(reward, f"{front.url}/run_code", retry_timeout=PATIENCE_S)
        time.sleep(1)
        front.node.start()
        assert score.result() == 1


def assert_outwaited(verl, url, cause, remedy):
    """verl's own reward is right after a wait that is longer than verl's patience."""
    with ThreadPoolExecutor() as pool:
        score = pool.submit(stock_reward, verl, url)
        assert_not_scored(verl, f"{url}?queue_timeout=1", cause, "platform")
        time.sleep(SILENCE_S + 4)
        assert not score.done()
        remedy()
        assert score.result() == 1


@pytest.mark.slow
def test_overload_only_delays_the_reward(verl, new_own_node):
    front = Front(new_own_node, **{"fncall.max_running": 1})
    with front.begin(f"sleep {FOREVER}") as hog:
        front.until_sleepers(1)
        assert_outwaited(verl, f"{front.url}/run_code", "busy", hog.close)


@pytest.mark.slow
@pytest.mark.cluster
def test_a_full_quota_or_a_lost_node_only_delays_the_reward(verl, new_cluster):
    cluster = new_cluster(etcd=True)
    node, gateway = cluster.add_node(), cluster.add_gateway("--http-image", "debian")
    token = gateway.project("lab", "--sandboxes", "1")
    url = f"{gateway.url}/{token}/run_code"
    with sync.DSecClient(gateway.endpoint, token) as client:
        sandbox = client.run_container(DSecContainerRunArgs("debian"))
        assert_outwaited(verl, url, "quota of 1 sandboxes", sandbox.stop)
    assert node.stop() == 0
    gateway.until_state(node, "unreachable")
    time.sleep(3)
    assert_outwaited(verl, url, "cannot reach the node", node.start)

    small = gateway.project("small", "--memory-mb", "64")
    assert_not_scored(verl, f"{gateway.url}/{small}/run_code", "quota of 64 MiB", "platform")
    assert_not_scored(verl, f"{gateway.url}/wrong/run_code", "token is wrong", "caller")
