"""Translates a request to /v1/responses into the chat request that means the same."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, SkipValidation, field_validator

from cluster.common.chunks import Json
from cluster.engines.dialects.registry import DEFINED_FIELDS
from serve_app.api.responses.items import ReasoningForm
from serve_app.api.responses.messages import chat_messages, item_type
from serve_app.api.responses.output import OutputForm
from serve_app.api.responses.tools import Tools
from serve_app.common.bodies import StrictModel, validate
from serve_app.common.errors import invalid_value, unsupported

_NO_HISTORY = "Slotbook has no such objects. Use previous_response_id, or send the earlier items again in input."
_UNSUPPORTED = {
    "conversation": _NO_HISTORY,
    "prompt": "Slotbook keeps no prompt templates. Send the text in instructions and input.",
    "context_management": "Slotbook does not compact a conversation. Leave this out, and shorten input yourself.",
    "moderation": "Slotbook does not moderate. Leave this out.",
    "image": "Slotbook has no options for images. Leave this out.",
    "previous_input_messages": _NO_HISTORY,
    "enable_response_messages": "Slotbook gives only output items. Leave this out.",
    # Ignoring these would lift a limit that the tenant meant to set.
    "max_tokens": "that is chat's name. Use max_output_tokens.",
    "max_completion_tokens": "that is chat's name. Use max_output_tokens.",
    "response_format": "that is chat's name. Use text.format.",
}
"""The cause and the cure that the refusal of each of these fields gives."""


class ResponseRequest(StrictModel):
    model: str
    input: SkipValidation[str | list[Json] | None] = None
    instructions: str | None = None
    previous_response_id: str | None = Field(default=None, max_length=256)
    stream: bool | None = None
    background: bool | None = None
    store: bool | None = None
    tools: list[Any] | None = None
    tool_choice: SkipValidation[str | Json | None] = None
    parallel_tool_calls: bool | None = None
    text: Json | None = None
    reasoning: Json | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=20)
    include: Annotated[list[str], Field(fail_fast=True)] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: dict[str, str] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    max_tool_calls: int | None = Field(default=None, ge=0, le=2**31, description="It limits only hosted tools")

    @field_validator("metadata", mode="before")
    @classmethod
    def _bounded(cls, pairs: object) -> object:
        if isinstance(pairs, dict) and (
            len(pairs) > 16 or any(len(key) > 64 or len(str(value)) > 512 for key, value in pairs.items())
        ):
            raise ValueError("give at most 16 pairs, with keys of up to 64 characters and values of up to 512")
        return pairs


_SAMPLING = {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
"""A Response must give a number for each of these, so it gives OpenAI's default where the model's own applies."""
_ECHOED = {
    *("model", "instructions", "previous_response_id", "max_output_tokens", "max_tool_calls"),
    *("prompt_cache_key", "safety_identifier"),
}
_CARRIED_OVER = DEFINED_FIELDS["chat/completions"] - {"messages", "logprobs", *ResponseRequest.model_fields}
"""A tenant may add chat's fields, which are then honoured or refused as they are there."""


class _ReasoningOptions(StrictModel):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None

    @field_validator("summary", mode="before")
    @classmethod
    def _none_is_null(cls, summary: object) -> object:
        """Codex's configuration has this word, which the API lacks."""
        return None if summary == "none" else summary


class _TextOptions(StrictModel):
    format: Json | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class _TextFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]


class _JsonSchemaFormat(StrictModel):
    name: str
    definition: Json = Field(alias="schema")
    description: str | None = None
    strict: bool | None = None


class _AdditionalTools(StrictModel):
    tools: list[Any]


class Translated(NamedTuple):
    chat: Json
    """The body for /v1/chat/completions."""
    echo: Json
    """The request's settings, as a Response repeats them."""
    form: OutputForm
    dropped_tools: list[str]
    """The kinds of tool that the model is not shown."""


def input_items(given: object) -> list[Any]:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if not isinstance(given, list | None):
        raise invalid_value("input", "give text or a list of items.")
    return given or []


def translate(
    body: Json, earlier: Sequence[Json] = (), *, may_store: bool = True, is_openai_sdk: bool = False
) -> Translated:
    """`earlier` is the conversation that `previous_response_id` stands for. References must have been resolved."""
    fields = validate(body, ResponseRequest)
    _refuse_what_cannot_be_honoured(body, fields)
    items = [("previous_response_id", item) for item in earlier] + _placed("input", input_items(fields.input))
    tools = Tools([*_placed("tools", fields.tools or []), *_additional_tools(items)])
    text = validate(fields.text or {}, _TextOptions, "text")
    reasoning = validate(fields.reasoning or {}, _ReasoningOptions, "reasoning")
    sampling = fields.model_dump(include=set(_SAMPLING), exclude_none=True)
    is_stored = fields.background or (may_store and fields.store is not False)
    chat = {
        **fields.model_dump(include={"model", "stream", "prompt_cache_key"}),
        **sampling,
        "messages": chat_messages(fields.instructions, items),
        **tools.chat_fields(fields.tool_choice, fields.parallel_tool_calls),
        "response_format": _response_format(text.format) if text.format else None,
        "verbosity": text.verbosity,
        "reasoning_effort": reasoning.effort,
        "max_completion_tokens": fields.max_output_tokens,
        **_logprobs(fields),
    }
    echo = {
        **fields.model_dump(include=_ECHOED),
        **(_SAMPLING | sampling),
        "tools": tools.offered,
        "tool_choice": _echoed_choice(fields.tool_choice),
        "parallel_tool_calls": fields.parallel_tool_calls is not False,
        "text": {"format": _echoed_format(text.format), "verbosity": text.verbosity or "medium"},
        "reasoning": reasoning.model_dump(),
        "top_logprobs": fields.top_logprobs or 0,
        "metadata": fields.metadata or {},
        "background": bool(fields.background),
        "store": is_stored,
        "service_tier": "default",
        "truncation": "disabled",
    }
    reasoning_form = ReasoningForm(
        has_text_events=is_openai_sdk or (fields.reasoning is not None and not reasoning.summary),
        has_summary=bool(reasoning.summary),
        # Vercel's AI SDK can return unstored reasoning only through this, and does not always ask for it.
        has_opaque_copy=not is_stored or "reasoning.encrypted_content" in (fields.include or ()),
    )
    # The fields keep their order, so that the request has the same digest at every gateway.
    carried = {name: value for name, value in body.items() if name in _CARRIED_OVER}
    chat = {name: value for part in (carried, chat) for name, value in part.items() if value is not None}
    return Translated(chat, echo, OutputForm(tools.names(), reasoning_form), sorted(tools.dropped))


def _placed(at: str, values: list[Any]) -> list[tuple[str, Any]]:
    """Gives each value its place in the body, for a refusal to name."""
    return [(f"{at}[{index}]", value) for index, value in enumerate(values)]


def _additional_tools(items: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for at, item in items:
        if item_type(item, at) == "additional_tools":
            yield from _placed(f"{at}.tools", validate(item, _AdditionalTools, at).tools)


def _refuse_what_cannot_be_honoured(body: Json, fields: ResponseRequest) -> None:
    for name, cause_and_cure in _UNSUPPORTED.items():
        if body.get(name):
            raise unsupported(name, cause_and_cure)
    if body.get("n") not in (None, 1):
        raise unsupported("n", "a Response has one answer. Send several requests.")
    if (fields.reasoning or {}).get("mode") not in (None, "standard"):
        raise unsupported("reasoning.mode", "Slotbook has only the standard mode. Use reasoning.effort.")
    if fields.truncation == "auto":
        raise unsupported("truncation", "Slotbook never drops input. Leave this out, and shorten input yourself.")
    if fields.background and fields.store is False:
        raise invalid_value("store", "a background run must be stored until it is fetched. Leave store out.")


def _response_format(given: Json) -> Json | None:
    kind = validate(given, _TextFormat, "text.format").type
    if kind == "json_schema":
        schema = validate(given, _JsonSchemaFormat, "text.format")
        return {"type": kind, "json_schema": schema.model_dump(by_alias=True, exclude_none=True)}
    return {"type": kind} if kind == "json_object" else None


def _logprobs(fields: ResponseRequest) -> Json:
    wanted = fields.top_logprobs or "message.output_text.logprobs" in (fields.include or ())
    return {"logprobs": True, "top_logprobs": fields.top_logprobs} if wanted else {}


def _echoed_choice(given: str | Json | None) -> str | Json:
    if isinstance(given, dict) and given["type"] == "allowed_tools":
        return {"mode": "auto"} | given
    return given or "auto"


def _echoed_format(given: Json | None) -> Json:
    if given and given["type"] == "json_schema":
        return {"description": None} | given | {"strict": bool(given.get("strict"))}
    return given or {"type": "text"}
