"""Each field that changes an answer is honoured, translated, or refused by name."""

import json

import pytest
from openai.types import CompletionCreateParams, EmbeddingCreateParams, chat
from openai.types.responses import response_create_params

from cluster.common.errors import Invalid
from cluster.engines.dialects.llamacpp import completion_logprobs
from cluster.engines.dialects.registry import DEFINED_FIELDS
from cluster.protocol.snapshot import Replica
from serve_app.api.responses import translation
from serve_app.common.bodies import dump
from serve_app.pipeline.embedding import parse_embedding
from serve_app.pipeline.request import parse_request, request_of
from tests.support.pools import route
from tests.support.responses import translated

DIALECTS = ["vllm", "llamacpp", "openai"]
SCHEMA = {"type": "object", "required": ["a"]}
F, G = ({"type": "function", "function": {"name": name}} for name in "fg")


def replica(dialect):
    return Replica(dialect, 4, dialect, "theirs")


def request(**fields):
    endpoint, given = ("completions", {}) if "prompt" in fields else ("chat/completions", {"messages": [{"role": "u"}]})
    return parse_request(endpoint, json.dumps({"model": "m", **given, **fields}).encode())


def added(dialect, **fields):
    """What the fields add to the body that a replica is sent."""
    plain = {"prompt": fields["prompt"]} if "prompt" in fields else {}
    before, after = (json.loads(dump(request(**one).body_for(replica(dialect), "salt"))) for one in (plain, fields))
    return {name: value for name, value in after.items() if before.get(name) != value}


def refused(dialect, **fields):
    with pytest.raises(Invalid) as raised:
        added(dialect, **fields)
    assert raised.value.code == "unsupported_parameter"
    assert raised.value.message.startswith(raised.value.param)
    return raised.value.param


@pytest.mark.parametrize("dialect", DIALECTS)
def test_no_field_escapes_slots_or_cache(dialect):
    names = "priority cache_salt request_id stream_interval id_slot cache_prompt n_cache_reuse user nobodys_field"
    assert added(dialect, **dict.fromkeys(names.split(), "evil"), max_tokens=5) == {"max_tokens": 5}


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    "field",
    [
        *({"functions": [F["function"]]}, {"function_call": "auto"}, {"prompt_logprobs": 0}, {"modalities": ["audio"]}),
        *({"mm_processor_kwargs": {"num_crops": 4}}, {"web_search_options": {}}, {"use_beam_search": True}),
        *({"chat_template": "a"}, {"kv_transfer_params": {"a": 1}}, {"vllm_xargs": {"a": 1}}, {"best_of": 2}),
        *({"n_predict": 9}, {"n_cmpl": 2}, {"lora": [{"id": 0}]}),
    ],
    ids=lambda field: next(iter(field)),
)
def test_what_no_replica_is_given_is_refused(dialect, field):
    assert {refused(dialect, **field)} == field.keys()


def test_the_template_cannot_be_replaced_through_its_variables():
    with pytest.raises(Invalid, match="chat_template is no variable"):
        request(chat_template_kwargs={"chat_template": "evil"})


@pytest.mark.parametrize(
    ("field", "honoured_by"),
    [
        ({"bad_words": ["a"]}, ["vllm"]),
        ({"truncate_prompt_tokens": 5}, ["vllm"]),
        ({"allowed_token_ids": [5]}, ["vllm"]),
        ({"min_tokens": 5}, ["vllm"]),
        ({"documents": [{"text": "a"}]}, ["vllm"]),
        ({"mirostat": 2}, ["llamacpp"]),
        ({"top_k": 5}, ["vllm", "llamacpp"]),
        ({"verbosity": "low"}, ["openai"]),
    ],
    ids=str,
)
def test_a_field_reaches_the_dialects_that_honour_it_and_the_others_refuse_it(field, honoured_by):
    for dialect in DIALECTS:
        if dialect in honoured_by:
            assert added(dialect, **field) == field
        else:
            assert {refused(dialect, **field)} == field.keys()


@pytest.mark.parametrize(
    ("fields", "vllm", "llamacpp"),
    [
        ({"guided_json": SCHEMA}, {"structured_outputs": {"json": SCHEMA}}, {"json_schema": SCHEMA}),
        ({"json_schema": SCHEMA}, {"structured_outputs": {"json": SCHEMA}}, {"json_schema": SCHEMA}),
        ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, None, {"json_schema": SCHEMA}),
        ({"guided_grammar": "g"}, {"structured_outputs": {"grammar": "g"}}, {"grammar": "g"}),
        (
            {"guided_choice": ["yes", '"']},
            {"structured_outputs": {"choice": ["yes", '"']}},
            {"grammar": r'root ::= "yes" | "\U00000022"'},
        ),
        ({"thinking_token_budget": 0}, None, {"thinking_budget_tokens": 0}),
        ({"repeat_penalty": 1.2}, {"repetition_penalty": 1.2}, None),
        (
            {"reasoning_effort": "none"},
            None,
            {"chat_template_kwargs": {"reasoning_effort": "none", "enable_thinking": False}},
        ),
        ({"tools": [F, G], "tool_choice": G}, None, {"tools": [G], "tool_choice": "required"}),
    ],
    ids=str,
)
def test_one_engines_field_is_translated_for_the_other(fields, vllm, llamacpp):
    assert (added("vllm", **fields), added("llamacpp", **fields)) == (vllm or fields, llamacpp or fields)


def test_a_constraint_that_cannot_be_translated_is_refused_by_the_name_that_the_client_used():
    assert (refused("llamacpp", guided_regex="a+"), refused("openai", guided_choice=["a"])) == (
        "guided_regex",
        "guided_choice",
    )
    assert refused("llamacpp", structured_outputs={"regex": "a+"}) == "structured_outputs"


def test_a_completion_on_llama_cpp_is_constrained_and_gives_log_probabilities_as_openai_does():
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
    assert added("llamacpp", prompt="a", response_format=wanted, logprobs=0) == {"json_schema": SCHEMA, "logprobs": 1}
    step = {"token": "a", "logprob": -1}
    assert completion_logprobs({"content": [step | {"top_logprobs": [step, {"token": "b", "logprob": -2}]}]}) == {
        "tokens": ["a"],
        "token_logprobs": [-1],
        "top_logprobs": [{"a": -1, "b": -2}],
    }


def test_llama_cpp_is_given_a_schema_for_any_json_object():
    shaped = {"type": "json_object", "schema": {"type": "object"}}
    assert added("llamacpp", response_format={"type": "json_object"}) == {"response_format": shaped}


def test_values_that_ask_for_nothing_pass_on_any_dialect():
    neutral = {"top_k": -1, "repetition_penalty": 1.0, "bad_words": [], "use_beam_search": False, "best_of": 1}
    assert added("openai", **neutral, functions=None, modalities=["text"], skip_special_tokens=True) == {}


def test_in_a_pool_of_several_dialects_a_request_avoids_those_that_would_ignore_it():
    asked = request(bad_words=["a"])
    assert asked.demand(route(*map(replica, DIALECTS)), "").unsuitable == {"llamacpp", "openai"}
    with pytest.raises(Invalid, match="bad_words"):
        asked.demand(route(replica("openai")), "")


@pytest.mark.parametrize("field", [{"stop": 5}, {"top_k": "5"}, {"repeat_last_n": 1 << 30}, {"ignore_eos": "yes"}])
def test_a_value_that_llama_cpp_would_ignore_or_choke_on_is_refused(field):
    with pytest.raises(Invalid) as raised:
        request(**field)
    assert {raised.value.param} == field.keys()


def test_responses_and_embeddings_follow_the_same_rule():
    asked = request_of("chat/completions", translated(logit_bias={"5": 1}, thinking_token_budget=9).chat)
    assert asked.body_for(replica("vllm"), "").keys() >= {"logit_bias", "thinking_token_budget"}
    cut = parse_embedding(b'{"model": "m", "input": "a", "truncate_prompt_tokens": 5}').fields
    assert cut.for_replica(replica("vllm"))["truncate_prompt_tokens"] == 5
    with pytest.raises(Invalid, match="truncate_prompt_tokens"):
        cut.for_replica(replica("openai"))


def test_every_field_of_openais_client_is_accounted_for():
    """A new release of the client that adds a field fails this, until someone has decided what becomes of it."""
    read_here = {"model", "stream", "stream_options", "max_tokens", "max_completion_tokens", "prompt_cache_key"}
    no_effect = {"user", "safety_identifier", "metadata", "store", "service_tier", "prediction", "max_tool_calls"}
    no_effect |= {"prompt_cache_options", "prompt_cache_retention"}
    no_effect |= {"access_programs", "background_options", "storage_routing"}
    responses = translation.ResponseRequest.model_fields.keys() | translation._UNSUPPORTED.keys()
    for params, known in (
        (chat.CompletionCreateParams.__args__[0], DEFINED_FIELDS["chat/completions"]),
        (CompletionCreateParams.__args__[0], DEFINED_FIELDS["completions"]),
        (EmbeddingCreateParams, DEFINED_FIELDS["embeddings"]),
        (response_create_params.ResponseCreateParamsBase, responses),
    ):
        assert params.__annotations__.keys() - known - read_here - no_effect == set()


@pytest.mark.parametrize("ids", ["[[15339, 1917]]", "[15339, 1917]", '["a", [1]]'])
def test_token_ids_are_embedded_only_if_they_are_said_to_be_the_models_own(ids):
    body = b'{"model": "m", "input": %b' % ids.encode()
    with pytest.raises(Invalid, match="check_embedding_ctx_length=False"):
        parse_embedding(body + b"}")
    sent = parse_embedding(body + b', "own_token_ids": true}').fields.for_replica(replica("openai"))
    assert json.loads(dump(sent)) == {"model": "theirs", "input": json.loads(ids)}


@pytest.mark.parametrize("dialect", ["vllm", "openai"])
def test_the_settings_of_a_sampler_that_is_off_ask_for_nothing(dialect):
    settings = {"mirostat_tau": 5, "dry_base": 1.75, "xtc_threshold": 0.1, "top_n_sigma": -1, "adaptive_target": -1}
    assert (added(dialect, **settings, mirostat=0), refused(dialect, **settings, mirostat=2)) == ({}, "mirostat")


def test_what_looks_like_a_default_hides_no_wish():
    assert added("vllm", repetition_penalty=1, repeat_penalty=1.2) == {"repetition_penalty": 1.2}
    assert refused("vllm", watermarking=False) == "watermarking"
    shaped = {"type": "json_object", "schema": SCHEMA}
    assert added("llamacpp", prompt="a", response_format=shaped) == {"json_schema": SCHEMA}
