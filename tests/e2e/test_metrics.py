"""`GET /metrics`, as Prometheus's own parser reads it."""

import asyncio
import os
import re
import secrets
import signal
import time
from pathlib import Path

import pytest
import requests
from harness import processes
from harness.inside import sh
from harness.node import THROUGH_GATEWAY, free_tcp_endpoint
from harness.timing import FOREVER, PATIENCE_S, eventually, wait_until
from prometheus_client.parser import text_string_to_metric_families

from libdsec import DSecError, DSecFnCallArgs

DOCS = Path(__file__).parents[2] / "docs" / "reference" / "metrics.md"


class Scrape:
    def __init__(self, text):
        self.text = text
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the samples that have those labels. There must be one."""
        named = [sample for sample in self.samples if sample.name == f"dsec_{name}"]
        values = [sample.value for sample in named if labels.items() <= sample.labels.items()]
        assert values, (name, labels, named)
        return sum(values)


class Target:
    def __init__(self, make, host="127.0.0.1", **settings):
        port = free_tcp_endpoint().rpartition(":")[2]
        self.url = f"http://127.0.0.1:{port}"
        self.node = make(http=f"{host}:{port}", **settings).start()

    def send(self, path="/metrics", method="GET", **headers):
        with requests.Session() as session:
            session.trust_env = False
            return session.request(method, self.url + path, headers=headers, timeout=PATIENCE_S)

    def scrape(self):
        reply = self.send()
        assert reply.status_code == 200, reply.text
        assert reply.headers["Content-Type"].startswith("text/plain; version=0.0.4")
        return Scrape(reply.text)


async def test_work_on_all_shards_is_counted_once(new_node, launch):
    began = time.time()
    target = Target(new_node, shards=3)
    async with target.node.client() as first, target.node.client() as second:
        labels = {"job": "a-label-of-the-user"}
        sandboxes = await asyncio.gather(
            *(launch(client, labels=labels) for client in [first, second] * 5)
        )
        for sandbox in sandboxes * 2:
            await sh(sandbox, "true", key="replayed")
        await sandboxes[0].run(["sleep", FOREVER], timeout=0.3)
        await sandboxes[0].run_shell("kill -9 $$")
        await sandboxes.pop().stop()
        with pytest.raises(DSecError):
            await launch(first, "absent")
        metrics = target.scrape()

    assert [metrics("sandboxes", state=state) for state in ("running", "paused")] == [9, 0]
    assert metrics("seats_taken", kind="sandbox") == 9
    assert (
        metrics("sandboxes_ended_total") == metrics("sandboxes_ended_total", reason="stopped") == 1
    )
    statuses = "exited", "signaled", "timed_out", "out_of_memory", "fault"
    assert [metrics("commands_total", status=status) for status in statuses] == [10, 1, 1, 0, 0]
    assert metrics("calls_total", call="Exec", code="OK") == 22
    assert metrics("calls_total", call="Create", code="ImageNotFound") == 1
    assert metrics("call_duration_seconds_sum", call="Exec") > 0.3
    assert metrics("call_duration_seconds_bucket", call="Exec", le="0.25") < 22
    assert (metrics("shards"), metrics("journal_failing")) == (3, 0)
    # The front's, and the two clients' or their gateway's.
    assert metrics("connections") == (2 if THROUGH_GATEWAY else 3)
    assert min(metrics("journal_bytes", part="records"), metrics("fetched_bytes_total")) > 0
    assert metrics("disk_size_bytes", disk="scratch") == 2048 << 20
    assert metrics("memory_size_bytes") > metrics("memory_available_bytes") > 0
    assert began < metrics("engine_start_time_seconds") < time.time()
    version = target.node.cli("--version").stdout.split()[1]
    assert metrics("build_info", version=version) == 1
    assert not [text for text in (labels["job"], sandboxes[0].id, "debian") if text in metrics.text]


async def test_every_metric_is_well_formed_and_documented(new_node, launch):
    target = Target(new_node)
    async with target.node.client() as client:
        await launch(client)
    metrics = target.scrape()

    series = [(sample.name, *sorted(sample.labels.items())) for sample in metrics.samples]
    assert len(series) == len(set(series))
    declared = re.findall(r"^# TYPE (\w+) (\w+)$", metrics.text, re.MULTILINE)
    assert len(declared) == len(dict(declared)) == len(metrics.families)
    assert all(name.endswith("_total") == (kind == "counter") for name, kind in declared)
    assert all(family.documentation for family in metrics.families)
    documented = set(re.findall(r"`(dsec_\w+)`", DOCS.read_text()))
    optional = {"dsec_pressure_seconds_total"}
    assert documented - optional == set(dict(declared)) - optional

    [histogram] = [family for family in metrics.families if family.type == "histogram"]
    for call in {sample.labels["call"] for sample in histogram.samples}:
        *buckets, _, count = [s for s in histogram.samples if s.labels["call"] == call]
        bounds, counts = [float(s.labels["le"]) for s in buckets], [s.value for s in buckets]
        assert (bounds, counts) == (sorted(bounds), sorted(counts))
        assert bounds[-1] == float("inf")
        assert counts[-1] == count.value == metrics("calls_total", call=call)


async def test_a_full_node_shows_its_queue(new_node, launch):
    target = Target(new_node, max_sandboxes=1)
    async with target.node.client() as client:
        seated = await launch(client)
        waiting = asyncio.create_task(launch(client))
        await eventually(lambda: target.scrape()("queued", kind="sandbox") == 1, "a create waits")
        metrics = target.scrape()
        assert metrics("seats", kind="sandbox") == metrics("seats_taken", kind="sandbox") == 1
        await seated.stop()
        await waiting
        assert target.scrape()("queued") == 0


async def test_function_calls_and_their_pools_are_counted(new_node):
    target = Target(new_node)
    async with target.node.client() as client:
        await client.run_fncall(DSecFnCallArgs("debian", code="true", language="bash"))
    metrics = target.scrape()
    assert (metrics("calls_total", call="FnCall", code="OK"), metrics("fncall_pools")) == (1, 1)
    wait_until(lambda: target.scrape()("fncall_cells", state="spare") == 1, "the pool is refilled")


async def test_pauses_are_counted_and_a_scrape_resumes_nothing(new_node, launch):
    target = Target(new_node)
    async with target.node.client() as client:
        sandbox = await launch(client)
        await sh(sandbox, "head -c 16M /dev/urandom >/file; sync /file")
        paused = await sandbox.pause()
        for _ in range(2):
            metrics = target.scrape()
            assert metrics("sandboxes", state="paused") == metrics("pauses_total") == 1
            assert metrics("reclaimed_bytes_total", reason="pause") == paused.reclaimed_bytes > 0
        await sandbox.resume()
        assert target.scrape()("sandboxes", state="running") == 1


async def test_a_new_engine_counts_what_it_adopted_and_lost(new_node, launch):
    target = Target(new_node)
    node = target.node
    async with node.client() as client:
        for _ in range(3):
            await launch(client)
    before, engine, agent = target.scrape(), node.engine, node.agents()[0]
    processes.suspend(engine)
    os.kill(agent, signal.SIGKILL)
    wait_until(lambda: processes.is_zombie(agent), "the agent has died")
    os.kill(engine, signal.SIGKILL)

    # The scrape waits for the new engine.
    after = target.scrape()
    assert after("engine_start_time_seconds") > before("engine_start_time_seconds")
    assert (before("sandboxes_adopted_total"), after("sandboxes_adopted_total")) == (0, 2)
    assert (after("sandboxes_ended_total", reason="lost"), after("sandboxes")) == (1, 2)


def test_access_is_as_for_run_code(new_node):
    token = secrets.token_hex()
    public = Target(new_node, host="0.0.0.0", env={"DSEC_TOKEN": token})
    assert public.send().status_code == 401
    assert public.send(Authorization="Bearer wrong").status_code == 401
    assert public.send(Authorization=f"Bearer {token}").status_code == 200
    assert public.send(f"/{token}/metrics").status_code == 200

    local = Target(new_node)
    assert local.send(Host="example.com").status_code == 403
    assert local.send(method="HEAD").status_code == 200
    refused = local.send(method="POST")
    assert (refused.status_code, refused.headers["Allow"]) == (405, "GET, HEAD")
