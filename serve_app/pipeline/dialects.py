"""Translates a request into each dialect. A field that changes the answer is passed on, translated, or refused."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy

from cluster.common.chunks import Json
from cluster.common.errors import Invalid, Refusal
from cluster.config.engines import Dialect
from cluster.protocol.snapshot import Replica
from serve_app.common.json_input import parse_object
from serve_app.common.json_output import encode
from serve_app.pipeline.fields import DEFINED, HONOURED, Endpoint, is_neutral, unsupported

_AS_STRUCTURED_OUTPUTS = {
    **{f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar", "whitespace_pattern")},
    **{"json_schema": "json", "grammar": "grammar", "structural_tag": "structural_tag"},
}
_LLAMACPP_NAMES = {"repetition_penalty": "repeat_penalty", "thinking_token_budget": "thinking_budget_tokens"}
_VLLM_NAMES = {theirs: own for own, theirs in _LLAMACPP_NAMES.items()}
_ANY_OBJECT = {"type": "object"}


class Translations:
    """A request's fields in every dialect, since its replica is chosen later.

    Text, lists and objects are kept as JSON bytes, so a waiting request takes no more memory than its body did.
    """

    def __init__(self, endpoint: Endpoint, body: Json) -> None:
        given = {name: value for name, value in body.items() if name in DEFINED[endpoint] and value is not None}
        encoded = {name: _encoded(value) for name, value in given.items()}
        self._fields: dict[Dialect, Json] = {}
        self._refusals: dict[Dialect, Invalid] = {}
        for dialect in HONOURED[endpoint]:
            try:
                fields = _translate(endpoint, dialect, dict(given))
            except Invalid as refusal:
                self._refusals[dialect] = copy(refusal)  # A copy has no traceback, which would hold the whole body.
            else:
                self._fields[dialect] = {
                    name: encoded[name] if value is given.get(name) else _encoded(value)
                    for name, value in fields.items()
                }
        if not self._fields:
            raise self._refusals["vllm"]

    def fields_for(self, replica: Replica) -> Json:
        if replica.dialect in self._refusals:
            raise copy(self._refusals[replica.dialect])
        return self._fields[replica.dialect] | {"model": replica.served_name}

    def unsuitable(self, replicas: Sequence[Replica]) -> frozenset[str]:
        """Returns the ids of the replicas that cannot honour the request, and refuses it if that is all of them."""
        ids = frozenset(replica.id for replica in replicas if replica.dialect in self._refusals)
        if ids and len(ids) == len(replicas):
            raise copy(self._refusals[replicas[0].dialect])
        return ids


def metering_fields(dialect: Dialect, cache_salt: str) -> Json:
    """Asks for a stream with running counts, so that an answer cut short can still be metered."""
    fields: Json = {"stream": True, "stream_options": {"include_usage": True}}
    if dialect == "vllm":
        fields["stream_options"]["continuous_usage_stats"] = True
        fields["cache_salt"] = cache_salt
    elif dialect == "llamacpp":
        fields["timings_per_token"] = True
    return fields


def completion_logprobs(logprobs: Json) -> Json:
    """llama.cpp gives a completion's log probabilities in the form of a chat's, which clients do not read."""
    if (steps := logprobs.get("content")) is None:
        return logprobs
    return {
        "tokens": [step["token"] for step in steps],
        "token_logprobs": [step["logprob"] for step in steps],
        "top_logprobs": [{top["token"]: top["logprob"] for top in reversed(step["top_logprobs"])} for step in steps],
    }


def _translate(endpoint: Endpoint, dialect: Dialect, fields: Json) -> Json:
    if dialect == "vllm":
        _for_vllm(fields)
    elif dialect == "llamacpp":
        _for_llamacpp(endpoint, fields)
    for name in sorted(fields.keys() - HONOURED[endpoint][dialect]):
        if not is_neutral(name, fields.pop(name)):
            raise unsupported(endpoint, name)
    return fields


def _encoded(value: object) -> object:
    return value if isinstance(value, int | float) else encode(value)


def _rename(fields: Json, names: dict[str, str]) -> None:
    for name in names.keys() & fields.keys():
        value, own = fields.pop(name), names[name]
        if own not in fields or is_neutral(own, fields[own]):
            fields[own] = value


def _for_vllm(fields: Json) -> None:
    _rename(fields, _VLLM_NAMES)
    for name in _AS_STRUCTURED_OUTPUTS.keys() & fields.keys():
        if (value := fields.pop(name)) or value == {}:  # An empty schema still asks for JSON.
            fields["structured_outputs"] = {_AS_STRUCTURED_OUTPUTS[name]: value} | fields.get("structured_outputs", {})


def _for_llamacpp(endpoint: Endpoint, fields: Json) -> None:
    _rename(fields, _LLAMACPP_NAMES)
    for name in ("structured_outputs", "guided_json", "guided_choice", "guided_grammar"):
        wanted = fields.get(name, {}) if name == "structured_outputs" else {name[len("guided_") :]: fields.get(name)}
        if (constraint := _llamacpp_constraint(wanted)) and not constraint.keys() & fields.keys():
            del fields[name]
            fields |= constraint
    if endpoint == "completions":
        _for_llamacpp_completion(fields)
    elif endpoint == "chat/completions":
        _for_llamacpp_chat(fields)


def _for_llamacpp_completion(fields: Json) -> None:
    if fields.get("logprobs") == 0:  # To llama.cpp that means none, and to OpenAI those of the chosen tokens.
        fields["logprobs"] = 1
    match fields.get("response_format"):  # It reads this field only in a chat.
        case {"type": "json_schema", "json_schema": {"schema": schema}} | {"type": "json_object", "schema": schema}:
            fields |= {"json_schema": schema, "response_format": {"type": "text"}}
        case {"type": "json_object"}:
            fields |= {"json_schema": _ANY_OBJECT, "response_format": {"type": "text"}}


def _for_llamacpp_chat(fields: Json) -> None:
    if fields.get("response_format") == {"type": "json_object"}:  # Without a schema it constrains nothing.
        fields["response_format"] = {"type": "json_object", "schema": _ANY_OBJECT}
    if effort := fields.pop("reasoning_effort", None):  # The template gets the variables that vLLM would give it.
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        fields["chat_template_kwargs"] = variables | fields.get("chat_template_kwargs", {})
    match fields.get("tool_choice"):  # It takes any object here for "auto", so it is shown only the tools that may do.
        case {"type": "allowed_tools", "allowed_tools": {"mode": str(mode), "tools": list(allowed)}}:
            _choose_among(fields, allowed, mode)
        case dict() as named:
            _choose_among(fields, [named], "required")


def _choose_among(fields: Json, allowed: list[object], mode: str) -> None:
    names = set(map(_function_name, allowed))
    fields |= {
        "tools": [tool for tool in fields.get("tools", ()) if _function_name(tool) in names],
        "tool_choice": mode,
    }
    if not fields["tools"]:
        raise Invalid("invalid_value", "tool_choice: name one of the functions in tools.", param="tool_choice")


def _function_name(tool: object) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None


def _llamacpp_constraint(wanted: Json) -> Json | None:
    """Takes vLLM's `structured_outputs`, and gives None for those that llama.cpp has no way to express."""
    match [(kind, value) for kind, value in wanted.items() if value is not None and value is not False]:
        case [("json", dict() as schema)]:
            return {"json_schema": schema}
        case [("json", str(text))]:
            with suppress(Refusal):
                return {"json_schema": parse_object(text.encode())}
        case [("json_object", True)]:
            return {"json_schema": _ANY_OBJECT}
        case [("grammar", str(grammar))]:
            return {"grammar": grammar}
        case [("choice", [_, *_] as choices)] if all(isinstance(choice, str) for choice in choices):
            return {"grammar": "root ::= " + " | ".join(map(_grammar_literal, choices))}
    return None


def _grammar_literal(text: str) -> str:
    return '"' + "".join(c if c.isalnum() else f"\\U{ord(c):08x}" for c in text) + '"'
