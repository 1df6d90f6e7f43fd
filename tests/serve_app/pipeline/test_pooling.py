"""Reranking has the limits and bills of any run, and both it and embedding say when input was cut."""

import json
from contextlib import closing

import pytest

from cluster.common.errors import Invalid
from cluster.common.paths import Paths
from serve_app.pipeline.rerank import parse_rerank
from tests.support.builders import gpu, model
from tests.support.scripted_provider import ScriptedProvider
from tests.support.standalone import Standalone

ASKED = {"model": "reranks", "query": "cats purr", "documents": ["dogs bark", "cats purr softly", "cats sleep"]}
PRICES = {"input_mtok": "1"}


@pytest.fixture(scope="module")
def provider():
    with closing(ScriptedProvider()) as provider:
        yield provider


@pytest.fixture(scope="module")
def server(tmp_path_factory, provider):
    folder = tmp_path_factory.mktemp("pooling")
    models = [model(f"{task}s", task=task, context=16, prices=PRICES) for task in ("rerank", "embed")]
    for dialect in ("openai", "vllm"):
        providers = [{"url": provider.url, "dialect": dialect, "served_name": f"their-{dialect}"}]
        models.append({"name": dialect, "task": "rerank", "prices": PRICES, "providers": providers})
    (folder / "state").mkdir()
    with Standalone(Paths(folder / "state", folder / "cache"), [gpu("gpu-a")], models=models) as server:
        yield server


@pytest.fixture
def tenant(server):
    return server.tenant()


def rerank(tenant, path="/v1/rerank", **fields):
    return tenant.http.post(path, json=ASKED | fields)


def results(*scores, **more):
    return {"results": [{"index": index, "relevance_score": score} for index, score in scores], **more}


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_the_best_documents_come_first_and_every_pair_is_billed(tenant, path):
    answer = rerank(tenant, path, top_n=2)
    tokens = {"input_tokens": 13}
    assert answer.json() == results((1, 1), (2, 0.5)) | {
        "id": answer.json()["id"],
        "model": "reranks",
        "usage": {"prompt_tokens": 13, "total_tokens": 13},
        "meta": {"billed_units": tokens, "tokens": tokens},
    }
    assert (answer.headers["x-slotbook-tier"], tenant.usage()["charged_nanos"]) == ("spot", 13_000)


def test_documents_may_be_objects_and_come_back_as_they_were_sent(tenant):
    documents = [{"text": "cats", "title": "dogs", "id": 7}, {"text": "dogs", "title": "cats purr"}, "birds"]

    def ranked(**fields):
        answer = rerank(tenant, documents=documents, return_documents=True, top_n=9, **fields).json()
        return [result["document"] for result in answer["results"]]

    assert ranked() == [documents[0], documents[1], {"text": "birds"}]
    assert ranked(rank_fields=["title"])[0] == ranked(rank_fields=["text", "title"])[0] == documents[1]


def test_keys_money_and_tasks_are_checked_as_for_any_run(server, tenant):
    def code(answer):
        return answer.status_code, answer.json()["error"]["code"]

    assert code(server.http("wrong").post("/v2/rerank", json=ASKED)) == (401, "invalid_api_key")
    assert code(rerank(server.tenant(credit="0"))) == (429, "insufficient_quota")
    assert code(rerank(tenant, model="embeds")) == (400, "wrong_endpoint")
    assert "/v1/rerank" in tenant.http.post("/v1/embeddings", json={"model": "reranks", "input": "a"}).text
    key = tenant.http.post(f"/api/v1/tenants/{tenant.name}/keys", json={"requests_per_minute": 1}).json()["key"]
    once = [server.http(key).post("/v1/rerank", json=ASKED).status_code for _ in range(2)]
    assert once == [200, 429]


def test_input_that_vllm_refuses_as_too_long_is_cut_and_billed_once(tenant):
    def embed(given, **fields):
        return tenant.http.post("/v1/embeddings", json={"model": "embeds", "input": given, **fields}).json()

    cut, whole = embed(["short", "a " * 16 + "b " * 9]), embed(["short", "a " * 16])
    assert cut == whole | {"truncated": True} != whole
    assert rerank(tenant, documents=["cats " * 99]).json()["truncated"] is True
    for refused in embed([1] * 17, own_token_ids=True), embed("a " * 99, truncate_prompt_tokens=20):
        assert refused["error"]["code"] == "context_length_exceeded"
    assert (tenant.usage()["requests"], tenant.usage()["input_tokens"]) == (3, 17 + 17 + 16)


def test_a_provider_gets_texts_and_its_answer_is_sorted_and_cut_to_top_n(tenant, provider):
    provider.answer = results((0, -3), (2, 0.5), (1, 7.25), usage={"total_tokens": 40})
    answer = rerank(tenant, model="openai", top_n=2, documents=[{"text": "a"}, "b", "c" * 9], max_tokens_per_doc=5)
    assert answer.json()["results"] == results((1, 7.25), (2, 0.5))["results"]
    sent = {"model": "their-openai", "query": "cats purr", "documents": ["a", "b", "c" * 9]}
    assert provider.asked[-1] == sent | {"top_n": 2, "max_tokens_per_doc": 5}
    assert tenant.usage()["charged_nanos"] == 40_000


def test_a_provider_that_counts_no_tokens_is_billed_by_an_estimate(tenant, provider):
    provider.answer = results((0, 1), meta={"billed_units": {"search_units": 1}})
    tokens = rerank(tenant, model="openai", top_n=1).json()["usage"]["prompt_tokens"]
    assert 10 <= tokens == tenant.usage()["input_tokens"] <= 30


def test_each_tenant_has_a_prefix_cache_of_its_own_on_vllm(server, tenant, provider):
    provider.answer = results((0, 1))
    for caller in (tenant, tenant, server.tenant()):
        rerank(caller, model="vllm", top_n=1, cache_salt="chosen").raise_for_status()
    first, again, other = (body["cache_salt"] for body in provider.asked[-3:])
    assert "chosen" != first == again != other


@pytest.mark.parametrize(
    "answer",
    [
        results((0, 1), (1, 1)),
        results((0, 1), (1, 1), (1, 1)),
        results((0, 1), (1, 1), (3, 1)),
        results((0, 1), (1, 1), (-1, 1)),
        results((0, 1), (1, 1), (2, "1")),
        results((0, 1), (1, 1), (2, None)),
        results((0, 1), (1, 1), (2, 1), padding="x" * 100_000),
        {"data": []},
    ],
    ids=["too few", "twice", "beyond", "negative", "text", "null", "too long", "no results"],
)
def test_a_broken_ranking_is_a_failure_and_costs_nothing(tenant, provider, answer):
    provider.answer = answer
    assert (rerank(tenant, model="openai").status_code, tenant.usage()["charged_nanos"]) == (502, 0)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"query": ""}, "query"),
        ({"query": "q" * 20_000}, "query"),
        ({"documents": []}, "documents"),
        ({"documents": ["a"] * 2049}, "documents"),
        ({"documents": [{"title": "a"}]}, "documents"),
        ({"documents": [{"text": 5}]}, "documents"),
        ({"query": "q" * 16_000, "documents": ["d" * 16_000]}, "documents"),
        ({"top_n": -1}, "top_n"),
        ({"max_chunks_per_doc": 10}, "max_chunks_per_doc"),
        ({"chat_template_kwargs": {"a": 1}}, "chat_template_kwargs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_by_the_name_of_its_field(fields, param):
    with pytest.raises(Invalid) as refusal:
        parse_rerank(json.dumps(ASKED | fields).encode())
    assert refusal.value.param == param


async def test_a_ranking_comes_through_another_nodes_gateway(nodes):
    async with nodes(model("reranks", task="rerank", context=16)) as n:
        body = ASKED | {"documents": ["dogs " * 20, "cats"]}
        answer = (await n.call("head", "POST", "/v1/rerank", await n.key("acme"), json=body)).json()
        assert (answer["results"], answer["truncated"]) == (results((1, 0.5), (0, 0))["results"], True)
