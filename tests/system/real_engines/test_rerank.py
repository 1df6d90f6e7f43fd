"""Rerankers give the scores of sentence-transformers, also for pairs that must be cut, and are billed by the token."""

import pytest

from tests.system.real_engines.conftest import EXPECTED, needs_vllm

REAL = ["rerank-onnx", pytest.param("rerank-vllm", marks=needs_vllm)]


def rerank(tenant, model, case, **fields):
    body = {"model": model, "query": case["query"], "documents": case["documents"], **fields}
    return tenant.http.post("/v1/rerank", json=body, timeout=600).raise_for_status().json()


def scores_of(answer):
    return [result["relevance_score"] for result in sorted(answer["results"], key=lambda result: result["index"])]


@pytest.mark.parametrize("model", REAL)
@pytest.mark.parametrize(("case", "is_cut"), [(0, None), (1, True), (2, True)], ids=["short", "documents", "query"])
def test_it_agrees_with_sentence_transformers(tenant, model, case, is_cut):
    answer = rerank(tenant, model, case := EXPECTED["rankings"][case])
    assert scores_of(answer) == pytest.approx(case["scores"], rel=1e-3)
    assert (answer.get("truncated"), answer["usage"]["prompt_tokens"]) == (is_cut, case["tokens"])
    assert tenant.usage()["charged_nanos"] == case["tokens"] * 1000


@pytest.mark.parametrize("model", REAL)
def test_max_tokens_per_doc_cuts_each_document_and_may_be_above_the_context(tenant, model):
    case = {"query": "Which animal?", "documents": ["the cat " + "sat " * 1500]}
    limited = rerank(tenant, model, case, max_tokens_per_doc=2)
    assert scores_of(limited) == pytest.approx(scores_of(rerank(tenant, model, case, documents=["the cat"])), rel=1e-3)
    as_langchain_does = rerank(tenant, model, case, max_tokens_per_doc=4000)
    assert (as_langchain_does["truncated"], as_langchain_does["usage"]["prompt_tokens"]) == (True, 512)


@pytest.mark.parametrize("model", REAL)
def test_an_empty_document_is_ranked_too(tenant, model):
    answer = rerank(tenant, model, {"query": "Which animals purr?", "documents": ["", "Cats purr."]})
    assert [result["index"] for result in answer["results"]] == [1, 0]
