"""Embedding engines give the reference's vectors, refuse bad input, and load and stop as needed."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest

from cluster.common.processes import is_alive
from tests.support.waiting import until
from tests.system.real_engines.conftest import EXPECTED, needs_vllm

CASES = EXPECTED["cases"]
REAL = ["embed-onnx", pytest.param("embed-vllm", marks=needs_vllm)]
OWN_IDS = {"own_token_ids": True}
ALL = ["embed-simulated", *REAL]


def embed(tenant, model, given, **fields):
    answer = tenant.openai.with_options(timeout=600).embeddings.create(model=model, input=given, **fields)
    assert [item.index for item in answer.data] == list(range(len(answer.data)))
    return np.array([item.embedding for item in answer.data]), answer.usage


@pytest.mark.parametrize("model", REAL)
@pytest.mark.parametrize("form", ["text", "ids"])
def test_it_agrees_with_sentence_transformers(tenant, model, form):
    vectors, usage = embed(tenant, model, [case[form] for case in CASES], extra_body=OWN_IDS if form == "ids" else {})
    expected = np.array([case["vector"] for case in CASES])
    assert min((vectors * expected).sum(axis=1) / np.linalg.norm(expected, axis=1)) >= 0.999
    tokens = sum(len(case["ids"]) for case in CASES)
    assert (usage.prompt_tokens, tenant.usage()["charged_nanos"]) == (tokens, tokens * 1000)


@pytest.mark.parametrize("model", ALL)
def test_every_form_of_input_and_output(tenant, model):
    as_base64, _ = embed(tenant, model, "one text")  # the client's default, which it decodes
    as_floats, _ = embed(tenant, model, ["one text", "another"], encoding_format="float")
    assert np.allclose(as_base64[0], as_floats[0], atol=1e-5)
    assert np.allclose(np.linalg.norm(as_floats, axis=1), 1, atol=1e-5)
    assert embed(tenant, model, [101, 2028, 102], extra_body=OWN_IDS)[1].prompt_tokens == 3


@pytest.mark.parametrize("model", ["embed-256", pytest.param("embed-vllm", marks=needs_vllm)])
def test_long_text_is_cut_as_sentence_transformers_cuts_it_and_the_answer_says_so(tenant, model):
    def answer_to(cases):
        body = {"model": model, "input": [case["text"] for case in cases]}
        return tenant.http.post("/v1/embeddings", json=body, timeout=600).raise_for_status().json()

    answer = answer_to(cases := [CASES[0], *EXPECTED["long_cases"]])
    vectors = [item["embedding"] for item in answer["data"]]
    assert np.allclose(vectors, [case["vector"] for case in cases], rtol=0, atol=1e-4)
    assert (answer["truncated"], tenant.usage()["input_tokens"]) == (True, len(CASES[0]["ids"]) + 2 * 256)
    assert "truncated" not in answer_to([{"text": "word " * 254}])


@pytest.mark.parametrize("model", ALL)
def test_too_many_token_ids_are_refused_and_cost_nothing(tenant, model):
    with pytest.raises(openai.BadRequestError, match="maximum context length") as refusal:
        embed(tenant, model, [[2028], [2028] * 600], extra_body=OWN_IDS)
    assert (refusal.value.code, tenant.usage()["requests"]) == ("context_length_exceeded", 0)


@pytest.mark.parametrize(
    "fields",
    [
        {"input": []},
        {"input": [[10**6]], **OWN_IDS},
        {"input": [[15339, 1917]]},
        {"input": ["a"] * 2049},
        {"dimensions": 3},
        {"model": "simulated"},
    ],
    ids=str,
)
def test_other_bad_input(tenant, fields):
    assert tenant.http.post("/v1/embeddings", json={"model": "embed-onnx", "input": "a"} | fields).status_code == 400


def test_it_loads_once_for_concurrent_requests_and_exits_when_idle(server, tenant):
    until(lambda: not server.engines("embed-onnx", None))
    generations = (server.state / "devices").glob("*.generation")
    before = int((counter := next(generations)).read_text())
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: embed(tenant, "embed-onnx", f"text {n}"), range(8)))
    assert int(counter.read_text()) == before + 1
    until(lambda: not server.processes("--served-model-name embed-onnx"))


def test_a_wedged_embedder_is_killed_and_its_call_is_answered_by_the_next(server, tenant):
    def warm():
        embed(tenant, "embed-onnx", "warm")
        return server.engines("embed-onnx")

    (wedged := psutil.Process(until(warm)[0]["pid"])).suspend()
    assert (len(embed(tenant, "embed-onnx", "served")[0]), is_alive(wedged)) == (1, False)


def test_a_long_job_is_no_stall(tenant):
    assert len(embed(tenant, "embed-onnx", ["word " * 500] * 64)[0]) == 64  # That takes twice its stall_timeout.
