import asyncio
import json
import logging
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from ray import cloudpickle

from cluster.common import logs
from cluster.common.fence import Fenced
from cluster.devices.simulated import read_simulated
from cluster.protocol.heartbeat import LEASE_S
from cluster.reconcile import loop
from serve_app.metrics.catalog import ALL_METRICS
from tests.support.builders import model
from tests.support.crashes import kill_engine
from tests.support.fake_provider import FakeProvider
from tests.support.locations import ROOT
from tests.support.nodes import NODES
from tests.support.promtool import promtool
from tests.support.waiting import eventually
from tests.support.world import PRICES, World

ALERTS, DASHBOARD = ROOT / "configs/prometheus/alerts.yml", ROOT / "configs/grafana/slotbook.json"
ENDLESS = 90_000
SECRET = "the plan for Tuesday"


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def __call__(self, name, **labels):
        """Returns the sum of the series that match, or None if none does."""
        found = [s.value for s in self.samples if s.name == f"slotbook_{name}" and labels.items() <= s.labels.items()]
        return sum(found) if found else None


async def scrape(n, node="head", key="operator"):
    return Scrape((await n.call(node, "GET", "/metrics", key)).raise_for_status().text)


async def scrape_until(n, condition, node="head"):
    async def look():
        return found if condition(found := await scrape(n, node)) else None

    return await eventually(look)


def dashboard_queries():
    dashboard = json.loads(DASHBOARD.read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    choices = [re.fullmatch(r"label_values\((.*), \w+\)", v["query"])[1] for v in dashboard["templating"]["list"][1:]]
    return [query.replace("$__rate_interval", "1m") for query in queries + choices]


@pytest.fixture
def provider():
    yield (provider := FakeProvider())
    provider.close()


@pytest.fixture
def log_lines(paths):
    handler = logs.write_to(paths, "gateway")
    file = paths.logs / "gateway.jsonl"
    yield lambda: [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
    logging.getLogger().removeHandler(handler)
    handler.close()
    for package in ("cluster", "serve_app"):
        logging.getLogger(package).setLevel(logging.NOTSET)


def test_promtool_accepts_the_rules_the_scrape_example_and_the_dashboards_queries(tmp_path):
    shutil.copytree(ALERTS.parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / "slotbook.key").touch()
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(dashboard_queries())]
    (tmp_path / "queries.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))

    assert "SUCCESS" in promtool("check", "config", tmp_path / "prometheus.yml")
    assert "SUCCESS" in promtool("check", "rules", ALERTS)
    assert f"{len(rules)} rules found" in promtool("check", "rules", tmp_path / "queries.yml")
    assert "SUCCESS" in promtool("test", "rules", Path(__file__).with_name("alerts_test.yml"))


def test_every_metric_and_alert_is_described():
    page = (ROOT / "docs/monitoring.md").read_text()
    names = [*ALL_METRICS, *re.findall(r"alert: (\w+)", ALERTS.read_text())]
    assert [name for name in names if f"`{name}`" not in page] == []


async def test_any_gateway_gives_the_whole_clusters_metrics_and_all_that_the_rules_name(nodes, monkeypatch):
    readings = {"utilization_percent": 50, "temperature_c": 60, "power_w": 70.5}
    monkeypatch.setattr(
        "cluster.devices.node.read_simulated", lambda folder: replace(read_simulated(folder), **readings)
    )
    async with nodes(model(args=["--step-ms", "2"], context=100_000, prices=PRICES, slots=1, max_replicas=1)) as n:
        key = await n.key("acme")
        reader = (await n.call("head", "POST", "/api/v1/keys", json={"role": "reader"})).json()["key"]
        assert [(await n.call("one", "GET", "/metrics", k)).status_code for k in (reader, key, "x")] == [200, 403, 401]

        answers = [(await n.chat(node, key, 5)).json() for node in NODES]
        assert (await n.chat("one", key, model="made-up")).status_code == 404
        stream = await n.chat("head", key, ENDLESS, stream=True, seed=1)  # A seeded answer cannot be continued.
        waiting = asyncio.create_task(n.chat("head", key))
        (engine,) = (await n.ledger.plane.services.devices.actual_state()).engines
        engine_node = engine.spec.devices[0].node
        for node in NODES:
            seen = await scrape_until(n, lambda s: s("gateway_up") == 3 and s("queue_depth") and s("ledger_up"), node)
            assert [seen("requests_total", node=node, tier="spot", outcome="completed") for node in NODES] == [1] * 3
            assert [seen(name, node=engine_node) for name in ("slots", "slots_in_use", "queue_depth")] == [1, 1, 1]
        assert seen("tokens_total", direction="output") == sum(a["usage"]["completion_tokens"] for a in answers)
        assert seen("time_to_first_token_seconds_count") == seen("queue_wait_seconds_bucket", le="+Inf") == 3
        assert seen("request_errors_total", node="one", status="404") == seen("request_errors_total") == 1
        assert (seen("driver_up"), seen("nodes", state="ready"), seen("replicas", state="ready")) == (1, 2, 1)
        assert seen("device_utilization_ratio", node=engine_node) == 0.5

        psutil.Process(engine.pid).kill()
        await stream.aread()
        await waiting
        seen = await scrape_until(n, lambda s: s("engine_restarts_total") and s("reconcile_seconds_count"))
        assert (seen("engine_restarts_total", node=engine_node), seen("requests_total", outcome="failed")) == (1, 1)

        stream = await n.chat("head", key, ENDLESS, stream=True)
        await kill_engine(n)
        await scrape_until(n, lambda s: s("interruptions_total", cause="failure") == 1)
        await stream.aclose()

        async def book():
            seat = {"kind": "seat", "model": "m", "duration": "10m", "tokens_per_s": 0.1}
            return (await n.call("one", "POST", "/api/v1/bookings", key, json=seat)).is_success

        async def is_seated():
            return (await n.chat("head", key)).headers["x-slotbook-tier"] == "seat"

        await eventually(book)
        await scrape_until(n, lambda s: s("bookings", tier="seat", state="served"))
        await eventually(is_seated)
        monkeypatch.setattr("serve_app.pipeline.settle.missed_s", lambda request: 1)
        assert await is_seated()
        seen = await scrape_until(n, lambda s: s("gateway_up") == 3 and s("ledger_up"))
        assert [seen("seat_requests_total", terms=terms) for terms in ("met", "missed")] == [1, 1]

        named = set(re.findall(r"slotbook_\w+", ALERTS.read_text() + DASHBOARD.read_text()))
        assert named - {sample.name for sample in seen.samples} == set()
        assert [name for name in ALL_METRICS if seen(name) is None and seen(f"{name}_count") is None] == []
        assert not re.search("acme|made-up", seen.text)
        promtool("check", "metrics", given=seen.text)


async def test_a_scrape_gives_what_it_has_while_the_ledger_or_a_peer_is_away(nodes, provider, monkeypatch):
    attached = [{"name": name, "providers": [{"url": provider.url, "slots": 2}]} for name in ("m", "gone")]
    async with nodes(*attached) as n:
        key = await n.key("acme")
        assert (await n.chat("one", key, model="gone")).is_success
        assert 'model="gone"' in (await scrape(n)).text
        assert (await n.call("head", "DELETE", "/api/v1/models/gone")).is_success
        await scrape_until(n, lambda s: s("gateway_up") == 3 and s("ledger_up") and "gone" not in s.text)

        monkeypatch.setattr(loop.StandingPlan, "plan", None)  # No round gets as far as telling what it saw.
        await scrape_until(n, lambda s: s("reconcile_errors_total", what="round"))

        await n.usage("acme")
        for gateway in n.gateways.values():
            gateway.ledger.is_cut = True
        assert (await n.chat("one", key)).is_success
        for gateway in n.gateways.values():
            gateway.link.answered_s -= LEASE_S
        seen = await scrape_until(n, lambda s: s("gateway_up") == 3)
        assert (seen("ledger_up"), seen("driver_up"), seen("usage_unshipped_runs", node="one")) == (0, None, 1)
        assert seen("usage_unshipped_seconds", node="one") > seen("usage_unshipped_seconds", node="two") == 0

        async def paused(*_):
            await asyncio.Event().wait()

        n.gateways["head"].ledger.metrics = n.gateways["one"].peer_methods["metrics"] = paused
        await n.stop("two")
        monkeypatch.setattr("serve_app.api.control.scrape._ANSWER_WITHIN_S", 0.1)
        seen = await scrape(n)
        assert (seen("ledger_up"), [seen("gateway_up", node=node) for node in NODES]) == (0, [1, 0, 0])


async def test_bookings_are_counted_as_they_start_and_fail_and_a_driver_is_missed(paths):
    w = await World(paths, devices="a").open()

    async def metric(name, *labels):
        return {(f.name, *f.labels): f.value for f in await w.ledger.metrics()}[name, *labels]

    await w.active(minutes=2)
    assert (await metric("bookings_started_total", "m", "gpu", "on_time"), await metric("driver_up")) == (1, 1)
    w.crash_engines()
    await w.run(2)
    assert (await metric("bookings", "m", "gpu", "down"), await metric("engine_restarts_total", "m", "node")) == (1, 1)

    await w.book("other", at=30)
    await w.book("m", at=60, minutes=5)
    w.check = None
    await w.run(minutes=31, step_s=20)
    assert await metric("bookings", "other", "gpu", "late") == 1
    w.check = "passed"
    await w.run(minutes=2, step_s=20)
    assert await metric("bookings_started_total", "other", "gpu", "late") == 1
    w.check = None
    await w.run(minutes=40, step_s=20)
    assert [await metric("bookings_failed_total", name, "gpu") for name in ("m", "other")] == [1, 0]

    w.clock.advance(seconds=11)
    assert await metric("driver_up") == 0


async def test_a_failed_run_logs_one_line_with_its_request_id_and_nothing_private(nodes, provider, log_lines):
    async with nodes({"name": "m", "providers": [{"url": provider.url, "slots": 2}]}) as n:
        key = await n.key("acme")

        async def ask():
            body = {"model": "m", "messages": [{"role": "user", "content": SECRET}]}
            request = n.request("one", "POST", "/v1/chat/completions", key, json=body)
            request.headers["x-request-id"] = request_id = str(uuid4())
            status = (await n.http.send(request)).status_code
            return status, [line for line in log_lines() if line.get("request_id") == request_id]

        assert await ask() == (200, [])
        provider.status, provider.events = 400, {"error": {"message": SECRET, "code": "theirs"}}
        assert await ask() == (400, [])
        provider.status = 500
        status, (line,) = await ask()
        assert (status, line["tenant"], line["model"], line["code"]) == (502, "acme", "m", "replica_failed")
        assert line["replica"] == n.gateways["one"].router.routes["m"].replicas[0].id
        seen = await scrape_until(n, lambda s: s("gateway_up") == 3)
        assert [seen("requests_total", outcome=outcome) for outcome in ("completed", "refused", "failed")] == [1] * 3

        def quoting(*_):
            raise RuntimeError(SECRET)

        n.gateways["head"].upstreams.post = quoting
        status, (at_engine_node, at_entry) = await ask()
        assert (status, at_entry["message"]) == (502, "A run failed")
        assert "RuntimeError" in at_engine_node["traceback"]

        n.gateways["one"].router.open = quoting
        status, (line,) = await ask()
        assert (status, line["code"], line["level"]) == (500, "internal_error", "error")
        assert "in quoting" in line["traceback"]
        chat = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
        answer = await n.http.send(n.request("one", "POST", "/v1/chat/completions", key, json=chat))
        assert answer.json()["error"]["code"] == "internal_error"
        assert not re.search(f"{SECRET}|{key}", str(log_lines()))


def test_an_actor_logs_to_its_file_in_the_process_that_it_is_sent_to(paths):
    actor = logs.logged(Fenced, paths, "cache")
    script = """if True:
        import logging, pickle, sys
        actor, paths = pickle.load(sys.stdin.buffer)
        print(type(actor(paths)).__name__)
        logging.getLogger("cluster.models").info("one\\ntwo")
    """
    sent = cloudpickle.dumps((actor, paths))
    done = subprocess.run([sys.executable, "-c", script], input=sent, capture_output=True, cwd=ROOT)
    assert (done.stdout, done.stderr) == (b"Fenced\n", b"")
    line = json.loads((paths.logs / "cache.jsonl").read_text())
    assert (line["logger"], line["level"], line["message"]) == ("cluster.models", "info", "one\ntwo")
