"""The dialect of llama.cpp's server."""

# ruff: noqa: RUF012 (DialectAdapter declares these attributes as read-only mappings.)

import re
from contextlib import suppress
from typing import Annotated

from pydantic import BaseModel, Field

from cluster.common.chunks import Json
from cluster.common.errors import Invalid, Refusal
from cluster.engines.dialects.adapter import DialectAdapter, Endpoint, JsonParser, RunningCounts, field_names
from cluster.engines.dialects.prompt_caches import PromptCaches

_Window = Annotated[int, Field(ge=-1, le=1 << 20)]
_FewWords = Annotated[list[str], Field(max_length=32, fail_fast=True)]


class LlamaCppSampling(BaseModel):
    """llama.cpp ignores a value of the wrong type, and allocates whatever it is asked, so these are checked."""

    repeat_penalty: float | None = None
    repeat_last_n: _Window | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: _Window | None = None
    dry_penalty_last_n: _Window | None = None
    dry_sequence_breakers: _FewWords | None = None
    mirostat: int | None = Field(default=None, ge=0, le=2)
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    adaptive_target: float | None = None
    adaptive_decay: float | None = None
    min_keep: _Window | None = None
    samplers: _FewWords | None = None
    n_indent: _Window | None = None
    t_max_predict_ms: int | None = None
    grammar: str | None = None
    json_schema: Json | None = None
    thinking_budget_tokens: int | None = None


_OWN_NAMES = {"repetition_penalty": "repeat_penalty", "thinking_token_budget": "thinking_budget_tokens"}
_ANY_OBJECT = {"type": "object"}
_CLIENT_ERROR = re.compile(r"^Failed to parse (tools|messages)|is not supported|json\.exception|Jinja Exception")
"""llama.cpp gives these mistakes in a request the status 500, which clients would retry."""


class LlamaCppDialect(DialectAdapter):
    """Counts tokens in its `timings`, has no cache salt, and continues an answer from its text."""

    generation_fields = field_names("top_k min_p ignore_eos").union(LlamaCppSampling.model_fields)
    chat_fields = field_names("chat_template_kwargs add_generation_prompt continue_final_message reasoning_format")
    rewritten = field_names("logprobs response_format tool_choice")
    refused = field_names(
        "n_predict n_cmpl n_probs lora n_keep n_discard post_sampling_probs return_tokens response_fields "
        "preserved_tokens grammar_lazy grammar_triggers grammar_type chat_format chat_parser generation_prompt "
        "parse_tool_calls reasoning_control reasoning_budget_tokens reasoning_budget_message "
        "reasoning_budget_start_tag reasoning_budget_end_tag reasoning_budget_end_tags"
    )
    refused_in_pooling = field_names("embd_normalize")
    alternatives = {
        "n_predict": "Use max_tokens.",
        "n_cmpl": "Use n.",
        "n_probs": "Use logprobs.",
        "reasoning_budget_tokens": "Use thinking_token_budget.",
    }
    neutral_values = {
        **dict.fromkeys(field_names("repeat_penalty typical_p n_cmpl"), (1,)),
        **dict.fromkeys(field_names("thinking_budget_tokens reasoning_budget_tokens n_predict adaptive_target"), (-1,)),
        "top_n_sigma": (0, -1),
        "embd_normalize": (2,),
    }
    inert = field_names(
        "mirostat_tau mirostat_eta xtc_threshold dynatemp_exponent adaptive_decay "
        "dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers"
    )
    hides_met_stop = True
    rounds_context_up = True  # Each slot gets a multiple of 256 tokens.
    headers = {"connection": "close"}  # It closes the connection after a stream, without saying so.
    running_count_fields = ("timings", "predicted_n", "prompt_n", "cache_n")
    prompt_caches = PromptCaches
    endless_fields = {"ignore_eos": True}
    has_kv_metrics = False  # Its metrics say nothing of the cache, in which each slot has its own part anyway.
    may_abort_prefill = False  # It looks at the connection only after a second in which no stream got a token.
    can_continue = continues_reasoning = takes_mixed_prompt = True

    def translate(self, endpoint: Endpoint, fields: Json, parse_json: JsonParser) -> None:
        self._rename(fields, _OWN_NAMES)
        for name in ("structured_outputs", "guided_json", "guided_choice", "guided_grammar"):
            if name in fields:
                wanted = fields[name] if name == "structured_outputs" else {name.removeprefix("guided_"): fields[name]}
                if (constraint := _constraint(wanted, parse_json)) and not constraint.keys() & fields.keys():
                    del fields[name]
                    fields |= constraint
        if endpoint == "completions":
            _translate_completion(fields)
        elif endpoint == "chat/completions":
            _translate_chat(fields)

    def metering_fields(self, cache_salt: str) -> Json:
        return super().metering_fields(cache_salt) | {"timings_per_token": True}

    def lora_fields(self, served_as: str) -> Json:
        return {"lora": [{"id": int(served_as), "scale": 1}]}

    def take_running_counts(self, chunk: Json, choice: int | None, sequences: int) -> RunningCounts | None:
        usage, timings = chunk.pop("usage", None), chunk.get("timings")
        if timings and (choice is not None or sequences == 1):
            return RunningCounts(
                choice or 0, timings.get("prompt_n"), timings.get("predicted_n"), timings.get("cache_n")
            )
        if usage and sequences == 1:  # Each of its usage blocks counts one choice, and does not say which.
            details = usage.get("prompt_tokens_details")
            return RunningCounts(0, usage.get("prompt_tokens"), usage.get("completion_tokens"), prompt_details=details)
        return None

    def is_client_error(self, message: str) -> bool:
        return _CLIENT_ERROR.search(message) is not None


def completion_logprobs(logprobs: Json) -> Json:
    """Puts a completion's log probabilities into OpenAI's form, if they are in a chat's, which clients do not read.

    llama.cpp gives them so, and it may be behind a provider that is configured with any dialect.
    """
    if (steps := logprobs.get("content")) is None:
        return logprobs
    return {
        "tokens": [step["token"] for step in steps],
        "token_logprobs": [step["logprob"] for step in steps],
        "top_logprobs": [{top["token"]: top["logprob"] for top in reversed(step["top_logprobs"])} for step in steps],
    }


def _translate_completion(fields: Json) -> None:
    if fields.get("logprobs") == 0:  # To llama.cpp that means none, and to OpenAI those of the chosen tokens.
        fields["logprobs"] = 1
    match fields.get("response_format"):  # llama.cpp reads this field only in a chat.
        case {"type": "json_schema", "json_schema": {"schema": schema}} | {"type": "json_object", "schema": schema}:
            fields |= {"json_schema": schema, "response_format": {"type": "text"}}
        case {"type": "json_object"}:
            fields |= {"json_schema": _ANY_OBJECT, "response_format": {"type": "text"}}


def _translate_chat(fields: Json) -> None:
    if fields.get("response_format") == {"type": "json_object"}:  # Without a schema llama.cpp constrains nothing.
        fields["response_format"] = {"type": "json_object", "schema": _ANY_OBJECT}
    if effort := fields.pop("reasoning_effort", None):  # The template gets the variables that vLLM would give it.
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        fields["chat_template_kwargs"] = variables | fields.get("chat_template_kwargs", {})
    match fields.get("tool_choice"):
        case {"type": "allowed_tools", "allowed_tools": {"mode": str(mode), "tools": list(allowed)}}:
            _offer_only(fields, allowed, mode)
        case dict() as named:
            _offer_only(fields, [named], "required")


def _offer_only(fields: Json, allowed: list[object], mode: str) -> None:
    """llama.cpp takes any object in `tool_choice` for "auto", so the model is shown only the tools that it may call."""
    names = set(map(_function_name, allowed))
    fields["tools"] = [tool for tool in fields.get("tools", ()) if _function_name(tool) in names]
    fields["tool_choice"] = mode
    if not fields["tools"]:
        raise Invalid("invalid_value", "tool_choice: name one of the functions in tools.", param="tool_choice")


def _function_name(tool: object) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None


def _constraint(structured_outputs: Json, parse_json: JsonParser) -> Json | None:
    """Returns the fields that ask for vLLM's `structured_outputs`, or None if llama.cpp has no way to express them."""
    match [(kind, value) for kind, value in structured_outputs.items() if value is not None and value is not False]:
        case [("json", dict() as schema)]:
            return {"json_schema": schema}
        case [("json", str(text))]:
            with suppress(Refusal):
                return {"json_schema": parse_json(text.encode())}
        case [("json_object", True)]:
            return {"json_schema": _ANY_OBJECT}
        case [("grammar", str(grammar))]:
            return {"grammar": grammar}
        case [("choice", [_, *_] as choices)] if all(isinstance(choice, str) for choice in choices):
            return {"grammar": "root ::= " + " | ".join(map(_grammar_literal, choices))}
    return None


def _grammar_literal(text: str) -> str:
    return '"' + "".join(c if c.isalnum() else f"\\U{ord(c):08x}" for c in text) + '"'
