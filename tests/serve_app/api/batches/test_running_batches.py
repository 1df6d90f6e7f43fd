"""Batches run to their end, through the official client and on simulated engines."""

import asyncio
import os
import random
import signal
from datetime import timedelta

import pytest

from cluster.common.errors import Unavailable
from cluster.common.paths import Paths
from serve_app.api.batches.running import batch as active_batch
from serve_app.api.batches.store import FileStore
from serve_app.pipeline.generation import GenerationHandler
from tests.support.batch_files import CHAT, jsonl, request_line, results, submit, upload
from tests.support.builders import gpu, model
from tests.support.standalone import Standalone
from tests.support.waiting import until

PRICES = {"input_mtok": "2", "output_mtok": "4"}
QUICK = ["--step-ms", "1", "--sequence-ms", "0", "--prefill-ms", "0"]
SMALL_CACHE = ["--num-gpu-blocks-override", "128", "--block-size", "16", "--enable-prompt-tokens-details"]
ENDLESS = 50_000


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batches")
    models = [
        model("m", args=QUICK, prices=PRICES, slots=4, context=60_000, aliases="alias"),
        model("cached", args=QUICK + SMALL_CACHE, prices=PRICES, slots=2, context=512, min_replicas=0),
        model("e", task="embed", prices=PRICES, min_replicas=0),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(active_batch, "SHIP_EVERY_S", 0.1)
        with Standalone(Paths(folder, folder / "cache"), [gpu("a")], models=models) as server:
            yield server


@pytest.fixture
def server(running_server):
    until(lambda: running_server.engines("m"))
    return running_server


def chats(count, **body):
    return [request_line(f"r{number}", f"Hi {number}", **{"max_tokens": 5} | body) for number in range(count)]


def price_of(output):
    usages = [line["response"]["body"]["usage"] for line in output.values()]
    return sum(1000 * usage["prompt_tokens"] + 2000 * usage["completion_tokens"] for usage in usages)


def codes(errors):
    return {name: (line["error"] or line["response"]["body"]["error"])["code"] for name, line in errors.items()}


def once_answered(client, batch, count):
    until(lambda: client.batches.retrieve(batch.id).request_counts.completed == count)


@pytest.mark.parametrize(
    ("url", "body", "answer_of"),
    [
        (CHAT, {"model": "alias", "max_tokens": 5}, lambda body: body["choices"]),
        ("/v1/completions", {"max_tokens": 5}, lambda body: body["choices"]),
        ("/v1/responses", {"max_output_tokens": 5}, lambda body: body["output"][0]["content"]),
        ("/v1/embeddings", {"model": "e"}, lambda body: body["data"]),
    ],
)
def test_each_endpoint_gives_the_answer_that_it_gives_a_client_at_half_the_price(server, url, body, answer_of):
    tenant, other = server.tenant(), server.tenant()
    batch = submit(tenant.openai, jsonl([request_line("a", "Hello there", url=url, **body)]), url)
    batch, output, errors = results(tenant.openai, batch)
    prompt = {
        CHAT: {"messages": [{"role": "user", "content": "Hello there"}]},
        "/v1/completions": {"prompt": "Hello there"},
    }
    direct = other.http.post(url, json={"model": "m", **prompt.get(url, {"input": "Hello there"}), **body}).json()

    response = output["a"]["response"]
    assert (batch.status, errors, response["status_code"]) == ("completed", {}, 200)
    assert answer_of(response["body"]) == answer_of(direct)
    assert 2 * batch.charged_nanos == 2 * tenant.usage()["charged_nanos"] == other.usage()["charged_nanos"] > 0
    record = until(
        lambda: (found := tenant.http.get(f"/api/v1/requests/{response['request_id']}")).is_success and found
    )
    assert (record.json()["tier"], record.json()["endpoint"]) == ("batch", url)


def test_a_bad_request_fails_by_itself_with_the_endpoints_error_and_a_stream_comes_whole(server):
    tenant = server.tenant()
    lines = [*chats(20, stream=True, stream_options={"include_usage": True}), request_line("bad", max_tokens="many")]
    batch, output, errors = results(tenant.openai, submit(tenant.openai, jsonl(lines)))
    direct = tenant.chat("m", "many")
    assert (batch.status, len(output), list(errors)) == ("completed", 20, ["bad"])
    assert (errors["bad"]["response"]["status_code"], errors["bad"]["response"]["body"]) == (400, direct.json())
    assert (batch.usage.output_tokens, batch.charged_nanos) == (100, price_of(output))


def test_a_batch_neither_obeys_nor_uses_up_its_keys_rate_limits(server):
    tenant = server.tenant()
    key = server.api.post(f"/api/v1/tenants/{tenant.name}/keys", json={"requests_per_minute": 1}).json()["key"]
    limited = type(tenant)(server, tenant.name, key)
    assert len(results(limited.openai, submit(limited.openai, jsonl(chats(8))))[1]) == 8
    assert [limited.chat("m").status_code for _ in range(2)] == [200, 429]


@pytest.mark.parametrize("bound", ["credit", "monthly_budget", "member"])
def test_when_the_money_runs_out_finished_work_is_kept_and_the_rest_says_so(server, bound):
    tenant = server.tenant(**{} if bound == "member" else {bound: "0.0003"})
    if bound == "member":
        path = f"/api/v1/tenants/{tenant.name}"
        server.api.post(f"{path}/members", json={"member": "ann", "monthly_budget": "0.0003"}).raise_for_status()
        key = server.api.post(f"{path}/keys", json={"member": "ann"}).raise_for_status().json()["key"]
        tenant = type(tenant)(server, tenant.name, key)
    batch, output, errors = results(tenant.openai, submit(tenant.openai, jsonl(chats(60))))
    assert (batch.status, len(output) + len(errors)) == ("failed", 60)
    assert set(codes(errors).values()) == {batch.errors.data[0].code} == {"insufficient_quota"}
    assert 200_000 < batch.charged_nanos == price_of(output) == tenant.usage()["charged_nanos"] <= 300_000


def test_no_answer_without_max_tokens_is_cut_short_to_fit_the_last_of_the_money(server):
    tenant = server.tenant(credit="0.0003")  # A simulated answer runs to whatever limit it is given.
    batch, output, errors = results(tenant.openai, submit(tenant.openai, jsonl(chats(2, max_tokens=None))))
    assert (batch.status, output, codes(errors)) == ("failed", {}, dict.fromkeys(["r0", "r1"], "insufficient_quota"))
    assert batch.charged_nanos == tenant.usage()["charged_nanos"] == 0


def test_money_that_unshipped_answers_have_spent_is_given_to_nobody_else(server, monkeypatch):
    tenant, tries = server.tenant(credit="0.00025"), []

    async def fail(_, terms, number, part, *lines):
        tries.append(part)
        raise Unavailable("file_store_unavailable", "It is full.")

    with monkeypatch.context() as patch:
        patch.setattr(FileStore, "write_part", fail)
        batch = submit(tenant.openai, jsonl(chats(1, max_tokens=80)))
        until(lambda: tries)
        assert (tenant.usage()["charged_nanos"], tenant.chat("m", 25).status_code) == (0, 429)
    batch, output, _ = results(tenant.openai, batch)
    assert tenant.usage()["charged_nanos"] == price_of(output) > 160_000


@pytest.mark.parametrize(("status", "code"), [("cancelled", "batch_cancelled"), ("expired", "batch_expired")])
def test_a_batch_that_is_stopped_keeps_and_pays_for_only_what_was_finished(server, status, code):
    client = (tenant := server.tenant()).openai
    endless = [request_line(f"long{number}", max_tokens=ENDLESS) for number in range(30)]
    once_answered(client, batch := submit(client, jsonl(chats(3) + endless)), 3)
    if status == "cancelled":
        client.batches.cancel(batch.id)
    else:
        server.clock_offset += timedelta(hours=24)
    batch, output, errors = results(client, batch)
    assert (batch.status, sorted(output), len(errors), set(codes(errors).values())) == (
        (status, ["r0", "r1", "r2"], 30, {code})
    )
    assert tenant.usage()["charged_nanos"] == batch.charged_nanos == price_of(output)


def test_requests_that_wait_when_their_key_is_revoked_give_the_same_reason_as_the_rest(server):
    tenant = server.tenant()
    key = server.api.post(f"/api/v1/tenants/{tenant.name}/keys", json={}).json()
    client = type(tenant)(server, tenant.name, key["key"]).openai
    endless = [request_line(f"long{number}", max_tokens=ENDLESS) for number in range(30)]
    once_answered(client, batch := submit(client, jsonl(chats(1) + endless)), 1)
    server.api.delete(f"/api/v1/keys/{key['id']}").raise_for_status()
    batch, _, errors = results(tenant.openai, batch)
    assert (batch.status, len(errors), set(codes(errors).values())) == ("cancelled", 30, {"key_revoked"})


def test_a_batch_whose_model_stays_closed_to_its_key_fails_and_says_so(server):
    client = (tenant := server.tenant()).openai
    batch = submit(client, jsonl(chats(2, max_tokens=ENDLESS)))
    server.api.patch(f"/api/v1/tenants/{tenant.name}", json={"models": ["e"]}).raise_for_status()

    def has_stopped_a_minute_later():
        server.clock_offset += timedelta(minutes=1)
        return client.batches.retrieve(batch.id).status != "in_progress"

    until(has_stopped_a_minute_later)
    batch, _, errors = results(client, batch)
    assert (batch.status, codes(errors)) == ("failed", dict.fromkeys(["r0", "r1"], "model_not_allowed"))


def test_a_request_that_crashes_its_engine_fails_alone_after_four_crashes(server, monkeypatch):
    client, crashes = server.tenant().openai, []

    async def relay(handler, answer, attempt, relay=GenerationHandler.relay):
        if handler.labels.user == "crasher":
            crashes.append((await asyncio.to_thread(until, lambda: server.engines("m")))[0]["pid"])
            os.kill(crashes[-1], signal.SIGKILL)
        await relay(handler, answer, attempt)

    monkeypatch.setattr(GenerationHandler, "relay", relay)
    lines = [request_line("crasher", user="crasher", max_tokens=ENDLESS), *chats(3, max_tokens=400)]
    batch, output, errors = results(client, submit(client, jsonl(lines)))
    assert (batch.status, len(output), codes(errors)) == ("completed", 3, {"crasher": "request_suspected"})
    assert len(set(crashes)) == 4


@pytest.mark.parametrize(("damaged", "errors"), [("0", 3), ("index", 0)])
def test_a_batch_whose_file_is_damaged_ends_and_says_so(server, damaged, errors):
    client = server.tenant().openai
    file = upload(client, jsonl(chats(3)))
    (server.paths.files / file.id / damaged).write_bytes(b"?" * 1000)
    batch, *lines = results(
        client, client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
    )
    assert (batch.status, batch.errors.data[0].code, *map(len, lines)) == ("failed", "file_damaged", 0, errors)


def test_a_shuffled_file_finds_its_shared_prefixes_in_a_cache_that_holds_few(server):
    client = server.tenant().openai
    texts = [f"{document} " * 300 + f"Question {number}" for document in range(20) for number in range(8)]
    random.Random(1).shuffle(texts)
    lines = [request_line(str(number), text, "cached", max_tokens=1) for number, text in enumerate(texts)]
    usage = results(client, submit(client, jsonl(lines)))[0].usage
    assert usage.input_tokens_details.cached_tokens / usage.input_tokens > 0.7


def test_a_batch_whose_model_gets_no_engine_says_so_after_a_minute(paths):
    with Standalone(paths, [gpu("a")], models=[model(gib=500, min_replicas=0)]) as server:
        batches = (client := server.tenant().openai).batches
        batch = submit(client, jsonl([request_line("a", model="m")]))
        server.clock_offset = timedelta(seconds=61)
        assert "no device has idle room" in until(lambda: batches.retrieve(batch.id).model_problem)
