"""Each request is answered once and billed once, whichever gateway or ledger dies, and whenever."""

import multiprocessing
import os
import signal
import time
from collections import Counter
from datetime import timedelta

import httpx
import openai
import pytest

from cluster.common.errors import Unavailable
from cluster.config.models import ModelConfig
from cluster.control.batches.service import BatchService
from cluster.control.common import gateways as registry
from cluster.control.registry import SCHEMA
from cluster.ledger.log import Log
from cluster.ledger.stores import Folder
from cluster.protocol.records import UsageShipped
from serve_app.api.batches.running import batch as active_batch
from serve_app.api.batches.running import order, results
from serve_app.api.batches.store import FileStore
from tests.support import batch_files
from tests.support.batch_files import CHAT, by_custom_id, jsonl, request_line
from tests.support.builders import gpu
from tests.support.fake_provider import FakeProvider
from tests.support.nodes import running_nodes
from tests.support.standalone import OPERATOR_KEY, Standalone
from tests.support.waiting import PATIENCE_S, eventually, until

REQUESTS, NANOS_EACH = 60, 7 * 1000 + 2 * 2000
CONTENT = jsonl(request_line(str(number), f"Hi {number}", max_tokens=2) for number in range(REQUESTS))
KILLED_AT = [
    (FileStore, "write_part", "after"),
    (BatchService, "record_part", "after"),
    (FileStore, "write_part", "before"),
]


@pytest.fixture
def provider():
    provider = FakeProvider()
    yield provider
    provider.close()


def provided_by(url):
    providers = [{"url": url, "slots": 4, "in_cluster": True}]
    return ModelConfig(name="m", providers=providers, prices={"input_mtok": 2, "output_mtok": 4})


def require_once_each(paths, output):
    """Returns the usage events of the log, in which each answer is once and nothing else costs anything."""
    changes = (change for record in Log(Folder(paths.ledger), SCHEMA).replay() for change in record.changes)
    shipped = [(change.actor, e) for change in changes for e in change.events if isinstance(e, UsageShipped)]
    billed = Counter((run.id, run.nanos) for _, event in shipped for run in event.runs if run.nanos)
    assert sorted(output, key=int) == list(map(str, range(REQUESTS)))
    assert billed == Counter((line["response"]["request_id"], NANOS_EACH) for line in output.values())
    return shipped


def serve(paths, url, killed_at, told):
    active_batch.SHIP_EVERY_S, results._WRITER_RECORDS_WITHIN_S, results._PART_REQUESTS = 0.05, 0.1, 10
    if killed_at:
        owner, name, when = killed_at
        method = getattr(owner, name)

        async def die(*arguments):
            if when == "after":
                await method(*arguments)
            told.recv()
            os.kill(os.getpid(), signal.SIGKILL)

        setattr(owner, name, die)
    told.send(Standalone(paths, [gpu("a")], models=[provided_by(url)]).start().url)
    time.sleep(PATIENCE_S)


def test_the_gateway_and_the_ledger_are_killed_at_each_step_of_keeping_results(paths, provider):
    context, key, batch = multiprocessing.get_context("forkserver"), None, None
    context.set_forkserver_preload(["tests.support.world", "tests.support.standalone"])
    for killed_at in [*KILLED_AT, None]:
        ours, theirs = context.Pipe()
        (process := context.Process(target=serve, args=(paths, provider.url, killed_at, theirs))).start()
        try:
            theirs.close()
            if killed_at and batch:
                ours.send("die")
            else:
                url = ours.recv()
            if not batch:
                with httpx.Client(base_url=url, headers={"x-api-key": OPERATOR_KEY}, trust_env=False) as api:
                    api.post("/api/v1/tenants", json={"name": "acme", "credit": "1"})
                    key = api.post("/api/v1/tenants/acme/keys", json={}).json()["key"]
                batch = batch_files.submit(openai.OpenAI(base_url=f"{url}/v1", api_key=key), CONTENT)
                ours.send("die")
            if killed_at:
                process.join(PATIENCE_S)
                assert process.exitcode == -signal.SIGKILL
            else:
                batch, output, errors = batch_files.results(openai.OpenAI(base_url=f"{url}/v1", api_key=key), batch)
        finally:
            process.kill()
    assert (batch.status, batch.charged_nanos, errors) == ("completed", REQUESTS * NANOS_EACH, {})
    assert len(require_once_each(paths, output)) < REQUESTS / 2


def test_a_part_that_its_writer_never_recorded_is_kept_and_overdraws_no_budget(paths, provider, monkeypatch):
    async def refuse(*_):
        raise Unavailable("restarting", "It is away.")

    with Standalone(paths, [gpu("a")], models=[provided_by(provider.url)]) as server:
        client = (tenant := server.tenant(monthly_budget="1")).openai
        with monkeypatch.context() as patch:
            patch.setattr(BatchService, "record_part", refuse)
            batch = batch_files.submit(client, jsonl(CONTENT.splitlines()[:1]))
            until((paths.files / batch.id / "0").exists)
            server.stop()
            patch.setattr(results.Results, "ship", refuse)
            server.start()
            server.api.patch(f"/api/v1/tenants/{tenant.name}", json={"monthly_budget": "0.000005"}).raise_for_status()
            sent = len(provider.received)
        batch, output, _ = batch_files.results(client, batch)
        assert (list(output), batch.charged_nanos, tenant.usage()["charged_nanos"]) == (["0"], 5000, 5000)
        assert not any("Hi 0" in str(body) for _, body in provider.received[sent:])


@pytest.mark.parametrize("fate", [None, "lost", "retired"])
async def test_the_gateways_divide_a_batch_and_take_over_the_share_of_one_that_goes(paths, provider, monkeypatch, fate):
    monkeypatch.setattr(order, "SHARE_REQUESTS", 1)
    monkeypatch.setattr(active_batch, "SHIP_EVERY_S", 0.1)
    # On a busy machine, no gateway is to be taken for lost before one is.
    monkeypatch.setattr(results, "_WRITER_RECORDS_WITHIN_S", 0.1 if fate else PATIENCE_S)
    monkeypatch.setattr(registry, "_LIVE_FOR", timedelta(seconds=3 if fate == "lost" else PATIENCE_S))
    async with running_nodes(paths, provided_by(provider.url)) as n:
        key, gateways = await n.key("acme", credit="1"), {n.gateways[node].id for node in ("one", "two")}
        if fate:
            monkeypatch.setattr(n.gateways["two"].router, "batch_window", lambda *_: 0)
        file = await n.call("one", "POST", "/v1/files", key, data={"purpose": "batch"}, files={"file": CONTENT})
        asked = {"input_file_id": file.json()["id"], "endpoint": CHAT, "completion_window": "24h"}
        path = "/v1/batches/" + (await n.call("one", "POST", "/v1/batches", key, json=asked)).json()["id"]

        async def once(condition):
            async def batch():
                return condition(found := (await n.call("head", "GET", path, key)).json()) and found

            return await eventually(batch)

        if fate:
            await once(lambda batch: batch["request_counts"]["completed"])
            await (n.stop("two") if fate == "lost" else n.gateways["two"].retire())
        batch = await once(lambda batch: batch["status"] == "completed")
        (output,) = by_custom_id(
            (await n.call("one", "GET", f"/v1/files/{batch['output_file_id']}/content", key)).content
        )
        await eventually(lambda: not any(g.unfinished or g.batch_usage.charges for g in n.gateways.values()))
    authors = {author for author, _ in require_once_each(paths, output)}
    assert fate or authors >= gateways
