"""Translates a request to /v1/responses into the chat request that means the same."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, SkipValidation, field_validator

from cluster.common.chunks import Json
from cluster.engines.dialects.registry import DEFINED_FIELDS
from serve_app.api.responses.messages import chat_messages, type_of
from serve_app.common.bodies import StrictModel, parse_object, validate
from serve_app.common.errors import invalid_value, unsupported

_NO_HISTORY = "Slotbook keeps no conversations. Send the earlier input and output again in input."
_UNSUPPORTED = {
    "previous_response_id": _NO_HISTORY,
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
    top_logprobs: int | None = Field(default=None, ge=0, le=20)
    include: Annotated[list[str], Field(fail_fast=True)] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: dict[str, str] | None = None

    @field_validator("metadata", mode="before")
    @classmethod
    def _bounded(cls, pairs: object) -> object:
        if isinstance(pairs, dict) and (
            len(pairs) > 16 or any(len(key) > 64 or len(str(value)) > 512 for key, value in pairs.items())
        ):
            raise ValueError("give at most 16 pairs, with keys of up to 64 characters and values of up to 512")
        return pairs


_CARRIED_OVER = DEFINED_FIELDS["chat/completions"] - {"messages", "logprobs", *ResponseRequest.model_fields}
"""A tenant may add chat's fields, which are then honoured or refused as they are there."""


class _ReasoningOptions(StrictModel):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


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


class _FunctionTool(StrictModel):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _AllowedTools(StrictModel):
    mode: Literal["auto", "required"]
    tools: list[Any]


class Translated(NamedTuple):
    chat: Json
    """The body for /v1/chat/completions."""
    echo: Json
    """The request's settings, as a Response repeats them."""


def translate(content: bytes) -> Translated:
    fields = validate(body := parse_object(content), ResponseRequest)
    _refuse_what_cannot_be_honoured(body, fields)
    functions = [_function(tool, f"tools[{index}]").model_dump() for index, tool in enumerate(fields.tools or ())]
    text = validate(fields.text or {}, _TextOptions, "text")
    reasoning = validate(fields.reasoning or {}, _ReasoningOptions, "reasoning")
    background = bool(fields.background)
    chat = {
        **fields.model_dump(include={"model", "stream", "temperature", "top_p"}),
        "messages": chat_messages(fields.instructions, fields.input),
        **_chat_tools(functions, fields.tool_choice, fields.parallel_tool_calls),
        "response_format": _response_format(text.format) if text.format else None,
        "verbosity": text.verbosity,
        "reasoning_effort": reasoning.effort,
        "max_completion_tokens": fields.max_output_tokens,
        **_logprobs(fields),
    }
    echo = {
        **fields.model_dump(include={"model", "instructions", "max_output_tokens", "temperature", "top_p"}),
        "tools": functions,
        "tool_choice": fields.tool_choice or "auto",
        "parallel_tool_calls": fields.parallel_tool_calls is not False,
        "text": {"format": text.format or {"type": "text"}, "verbosity": text.verbosity},
        "reasoning": {"effort": reasoning.effort, "summary": None},
        "top_logprobs": fields.top_logprobs or 0,
        "metadata": fields.metadata or {},
        "background": background,
        "store": background,  # Only background runs are kept.
        "previous_response_id": None,
        "truncation": "disabled",
    }
    # The fields keep their order, so that the request has the same digest at every gateway.
    carried = {name: value for name, value in body.items() if name in _CARRIED_OVER}
    chat = {name: value for part in (carried, chat) for name, value in part.items() if value is not None}
    return Translated(chat, echo)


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


def _chat_tools(functions: list[Json], choice: object, parallel: bool | None) -> Json:
    """Returns the chat's fields `tools`, `tool_choice` and `parallel_tool_calls`."""
    functions, choice = _chosen(functions, choice)
    if functions:
        return {"tools": list(map(_chat_tool, functions)), "tool_choice": choice, "parallel_tool_calls": parallel}
    if choice == "required":
        raise invalid_value("tool_choice", "a call is required, but there is no tool to call. Add one, or choose auto.")
    return {}  # A chat is refused if it has the other two fields without tools.


def _function(tool: object, at: str) -> _FunctionTool:
    if (kind := type_of(tool, at)) != "function":
        raise unsupported(f"{at}.type", f"Slotbook has no {kind!r} tools. Offer it as a function, and run it yourself.")
    return validate(tool, _FunctionTool, at)


def _chosen(functions: list[Json], choice: object) -> tuple[list[Json], object]:
    """Returns the functions to show the model, and the chat's `tool_choice`."""
    if not isinstance(choice, dict):
        if choice not in (None, "none", "auto", "required"):
            raise invalid_value("tool_choice", "give none, auto, required or a function.")
        return functions, choice
    offered = {function["name"] for function in functions}
    if choice.get("type") != "allowed_tools":
        return functions, {"type": "function", "function": {"name": _name(choice, offered, "tool_choice")}}
    # Engines lack allowed_tools, so the model is shown only those.
    allowed = validate(choice, _AllowedTools, "tool_choice")
    names = {_name(tool, offered, f"tool_choice.tools[{index}]") for index, tool in enumerate(allowed.tools)}
    return [function for function in functions if function["name"] in names], allowed.mode


def _name(choice: object, offered: set[str], at: str) -> str:
    name = _function(choice, at).name
    if name not in offered:
        raise invalid_value(f"{at}.name", "name one of the functions in tools.")
    return name


def _chat_tool(function: Json) -> Json:
    given = {key: value for key, value in function.items() if key != "type" and value is not None}
    given.setdefault("parameters", {"type": "object", "properties": {}})  # Templates expect parameters.
    return {"type": "function", "function": given}
