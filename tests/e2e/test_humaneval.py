"""A real reward function: every right program passes, and every wrong one fails for its reason."""

import asyncio
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from harness.humaneval import PROBLEMS, programs
from harness.node import run
from harness.timing import PATIENCE_S

from libdsec import DSecFnCallArgs


@pytest.fixture
async def run_all(new_node):
    def run_all(codes):
        arguments = (DSecFnCallArgs("debian", code, queue_timeout=4 * PATIENCE_S) for code in codes)
        return asyncio.gather(*(client.run_fncall(args, PATIENCE_S) for args in arguments))

    async with new_node().start().client() as client:
        yield run_all


async def test_the_reference_solutions_all_pass(run_all):
    results = await run_all(programs(raising=False))
    assert len(results) == PROBLEMS
    assert [each for each in results if (each.status, each.exit_code) != ("exited", 0)] == []


async def test_bodies_that_raise_all_fail(run_all):
    results = await run_all(programs(raising=True))
    assert len(results) == PROBLEMS
    for result in results:
        assert (result.status, result.exit_code) == ("exited", 1), result
        assert b"NotImplementedError" in result.stderr


def test_the_example_of_a_reward_function(new_node):
    example = Path(__file__).parents[2] / "examples" / "reward.py"
    done = run([sys.executable, example], env={"DSEC_ENDPOINT": new_node().start().endpoint})
    assert done.stdout == "right: 1.00\ntwo terms only: 0.67\nendless: 0.00\n"


async def test_a_small_call_costs_the_client_one_write_and_one_wait(new_node):
    async with new_node().start().client() as client:
        connection = client._channel.current()
        connection.write = Mock(wraps=connection.write)
        connection.waiter = Mock(wraps=connection.waiter)
        result = await client.run_fncall(DSecFnCallArgs("debian", "print(input())", stdin="hi"))
    assert result.text == "hi\n"
    assert (connection.write.call_count, connection.waiter.call_count) == (1, 1)
