"""A real engine whose template is strict serves an agent's requests, and Slotbook understands its refusals."""

import pytest

from tests.support.locations import FIXTURES
from tests.support.smol import SMOL
from tests.support.waiting import DOWNLOAD_PATIENCE_S, until
from tests.system.real_engines.conftest import needs_vllm

CONTEXT, TEMPLATE = 256, str(FIXTURES / "alternating.jinja")
ARGUMENTS = {
    "llamacpp": ["--chat-template-file", TEMPLATE],
    "vllm": ["--chat-template", TEMPLATE, "--dtype=float32", "--enforce-eager"],
}


@pytest.fixture(scope="module", params=["llamacpp", pytest.param("vllm", marks=needs_vllm)])
def model(server, request):
    engine = {"engine": request.param, "engine_args": ARGUMENTS[request.param]}
    keys = {"name": "strict", "source": SMOL, "context": CONTEXT, "slots": 3, **engine}
    server.api.post("/api/v1/models", json=keys).raise_for_status()
    until(lambda: server.engines("strict"), DOWNLOAD_PATIENCE_S)
    yield "strict"
    server.api.delete("/api/v1/models/strict").raise_for_status()
    until(lambda: not server.processes(TEMPLATE))


def say(role, content):
    return {"role": role, "content": content}


def test_late_instructions_are_read_and_leave_the_earlier_turns_in_the_cache(tenant, model):
    messages = [say("developer", "Be brief. " * 40), say("user", "Hi."), say("user", "What is the capital of France?")]
    first = tenant.chat(model, messages=messages, temperature=0).raise_for_status().json()
    messages += [first["choices"][0]["message"], say("developer", "Be kind. " * 10), say("user", "And of Spain?")]
    second = tenant.chat(model, messages=messages).raise_for_status().json()["usage"]
    assert second["prompt_tokens"] > first["usage"]["prompt_tokens"] + 30
    assert second["prompt_tokens_details"]["cached_tokens"] >= 128


@pytest.mark.parametrize("max_tokens", [32_000, CONTEXT - 1])
def test_a_limit_is_cut_to_what_the_prompt_leaves(tenant, model, max_tokens):
    messages = [say("user", "word " * (CONTEXT - 20))]
    answer = tenant.chat(model, max_tokens, messages=messages, ignore_eos=True).raise_for_status().json()
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["total_tokens"]) == ("length", CONTEXT)


def test_an_overlong_prompt_is_refused_with_its_numbers(tenant, model):
    error = tenant.chat(model, 32_000, messages=[say("user", "word " * CONTEXT)]).json()["error"]
    assert (error["code"], error["max_model_len"]) == ("context_length_exceeded", CONTEXT)
    assert CONTEXT < error["prompt_tokens"] < CONTEXT + 20
