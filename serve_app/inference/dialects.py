"""What is sent to a replica. Fields pass by list, since engines have many that escape slots, budgets or caches."""

from cluster.chunks import Json
from cluster.config import Dialect
from cluster.errors import Invalid
from cluster.ledger.messages import Replica
from serve_app.inference.request import Endpoint, Request

_INPUT: dict[Endpoint, set[str]] = {"chat/completions": {"messages"}, "completions": {"prompt", "suffix", "echo"}}
_OPENAI = frozenset(
    {
        *("n", "stop", "seed", "temperature", "top_p", "logit_bias"),
        *("frequency_penalty", "presence_penalty", "logprobs", "top_logprobs", "response_format"),
        *("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "verbosity"),
    }
)
_ENGINES = _OPENAI | {"top_k", "min_p", "ignore_eos", "chat_template_kwargs", "add_generation_prompt"}
_ALLOWED: dict[Dialect, frozenset[str]] = {
    "openai": _OPENAI,
    "llamacpp": _ENGINES | {"repeat_penalty", "typical_p", "grammar", "json_schema"},
    "vllm": _ENGINES
    | {"repetition_penalty", "min_tokens", "stop_token_ids", "structured_outputs", "continue_final_message"}
    | {"include_reasoning", "skip_special_tokens", "include_stop_str_in_output"},
}
_NOT_TEMPLATE_VARIABLES = ("chat_template", "tokenize")


def upstream_fields(request: Request, replica: Replica, cache_salt: str, cap: int | None = None) -> Json:
    """Always a stream with running counts, so that an answer cut short can still be metered."""
    allowed = _ALLOWED[replica.dialect] | _INPUT[request.endpoint]
    body: Json = {key: value for key, value in request.body.items() if key in allowed and value is not None}
    body |= {"model": replica.served_name, "stream": True, "stream_options": {"include_usage": True}}
    if max_tokens := request.max_tokens or cap:
        # OpenAI's newer models know only the newer name, and most other servers only the older.
        newer = replica.dialect == "openai" and request.body.get("max_completion_tokens") and "messages" in body
        body["max_completion_tokens" if newer else "max_tokens"] = max_tokens
    if isinstance(variables := body.get("chat_template_kwargs"), dict):
        body["chat_template_kwargs"] = {k: v for k, v in variables.items() if k not in _NOT_TEMPLATE_VARIABLES}

    if replica.dialect == "vllm":
        body["stream_options"]["continuous_usage_stats"] = True
        body["cache_salt"] = cache_salt
    elif replica.dialect == "llamacpp":
        body["timings_per_token"] = True
        if body.get("response_format") == {"type": "json_object"}:  # without a schema it constrains nothing
            body["response_format"] = {"type": "json_object", "schema": {"type": "object"}}
        if ignored := next((key for key in ("echo", "suffix") if body.get(key)), None):
            raise Invalid("unsupported_parameter", f"{request.model} does not support {ignored}.", param=ignored)
    return body
