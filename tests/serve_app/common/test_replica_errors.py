import pytest

from cluster.protocol.snapshot import Replica
from serve_app.common.errors import error_body, status_of
from serve_app.common.replica_errors import refusal_for

PROVIDER = Replica("r", 1, "openai", "m", is_provider=True)
LIMIT = "This model's maximum context length is 4096 tokens"


@pytest.mark.parametrize(
    ("message", "prompt_tokens"),
    [
        (f"{LIMIT}. However, your prompt contains 5000 input tokens, which exceeds this limit", 5000),
        (f"{LIMIT}. However, your prompt contains at least 4097 input tokens", 4097),
        (f"{LIMIT}. However, your prompt contains 99999 characters (the upper bound for 4096 input tokens)", None),
        (f"{LIMIT}. However, you requested 5100 tokens (5000 in the messages, 100 in the completion).", 5000),
        (f"{LIMIT}. However, your messages resulted in 5000 tokens.", 5000),
        (f"'max_tokens' is too large: 200. {LIMIT} and your request has 4000 input tokens (200 > 4096 - 4000).", 4000),
        ("The decoder prompt (length 5000) is longer than the maximum model length of 4096.", 5000),
        ("request (5000 tokens) exceeds the available context size (4096 tokens), try increasing it", 5000),
        ("The input (5000 tokens) is longer than the model's context length (4096 tokens).", 5000),
        ("`inputs` tokens + `max_new_tokens` must be <= 4096. Given: 4000 `inputs` tokens and 200", 4000),
        ("prompt is too long: 5000 tokens > 4096 maximum", 5000),
        ("input length and `max_tokens` exceed context limit: 4000 + 200 > 4096, decrease input length", 4000),
        ("The input token count (5000) exceeds the maximum number of tokens allowed (4096).", 5000),
        ("This model's maximum prompt length is 4096 but the request contains 5000 tokens.", 5000),
        ("Prompt contains 5000 tokens and 0 draft tokens, too large for model with 4096 maximum context length", 5000),
        ("Please reduce the length of the messages. Current length is 5000 while limit is 4096", 5000),
        ("Range of input length should be [1, 4096]", None),
    ],
)
def test_an_overlong_prompt_is_told_in_one_way_with_its_numbers(message, prompt_tokens):
    error = error_body(refusal_for(400, {"message": message, "code": 400}, PROVIDER))["error"]
    assert (error["code"], LIMIT in error["message"]) == ("context_length_exceeded", True)
    assert (error["max_model_len"], error.get("prompt_tokens")) == (4096, prompt_tokens)


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (400, {"message": "Too much.", "code": "context_length_exceeded"}),
        ("context_length_exceeded", {"message": "Too much.", "code": "context_length_exceeded"}),
        (500, {"message": "Too much.", "type": "exceed_context_size_error", "n_ctx": 9, "n_prompt_tokens": 10}),
        (None, "Your input exceeds the context window of this model."),
        (422, {"error": "Input is too long for requested model."}),
    ],
)
def test_also_without_numbers_or_a_fitting_status(status, error):
    refusal = refusal_for(status, error, PROVIDER)
    assert (status_of(refusal), refusal.code) == (400, "context_length_exceeded")
    assert "maximum context length" in refusal.message


def test_llamacpps_full_kv_cache_is_no_fault_of_the_prompt():
    assert refusal_for(500, {"message": "Context size has been exceeded."}, PROVIDER).code == "replica_failed"


@pytest.mark.parametrize(
    ("status", "theirs", "outcome"),
    [
        (400, "content_filter", (400, "content_filter")),
        ("content_filter", "content_filter", (400, "content_filter")),
        (429, "insufficient_quota", (429, "provider_busy")),
        ("rate_limit_exceeded", "rate_limit_exceeded", (429, "provider_busy")),
        (401, "invalid_api_key", (502, "replica_failed")),
        (404, "model_not_found", (502, "replica_failed")),
        (503, "overloaded", (502, "replica_failed")),
    ],
)
def test_a_providers_code_is_kept_but_its_words_only_if_the_request_is_at_fault(status, theirs, outcome):
    refusal = refusal_for(status, {"message": "About sk-operator", "code": theirs}, PROVIDER)
    error = error_body(refusal)["error"]
    assert (status_of(refusal), error["code"], error["provider_code"]) == (*outcome, theirs)
    assert ("sk-operator" in error["message"], theirs in error["message"]) == (outcome[0] == 400, outcome[0] != 400)
