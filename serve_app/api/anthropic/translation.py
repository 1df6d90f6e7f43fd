"""Translates a request to /v1/messages into the chat request that means the same."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from cluster.common.chunks import Json
from serve_app.api.anthropic.conversation import (
    Blocks,
    SystemTurn,
    TextBlock,
    Turn,
    TurnOutputConfig,
    chat_messages,
    tool_changes,
)
from serve_app.api.anthropic.output import ThinkingDisplay
from serve_app.common.bodies import StrictModel, parse_object, validate
from serve_app.common.errors import invalid_value, unsupported
from serve_app.common.labels import LABEL_FIELDS

_UNSUPPORTED = {
    "container": "Slotbook runs no code. Leave this out.",
    "mcp_servers": "Slotbook calls no servers. Offer their tools in tools, and run them yourself.",
    "thread": "Slotbook keeps no threads. Send the whole conversation in messages.",
    "compaction": "Slotbook does not compact a conversation. Ask the model for a summary.",
}
"""The cause and the cure that the refusal of each of these fields gives."""
_CHAT_EFFORTS = {"xhigh": "high", "max": "high"}
"""Open models know three levels, and some refuse any other."""
_MOST_DROPPED = 32
"""A header names so many kinds of tool at most."""


class OfferedTool(StrictModel):
    type: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    @property
    def is_anthropics(self) -> bool:
        """Only Anthropic can run such a tool, or only its models know how to call it."""
        return self.type not in (None, "custom")


class ToolChoice(StrictModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(StrictModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=1)
    display: str | None = None


class OutputFormat(StrictModel):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(TurnOutputConfig):
    format: OutputFormat | None = None


class MessageMetadata(StrictModel):
    user_id: str | None = None


class TokenCountRequest(StrictModel):
    model: str
    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    system: Blocks[TextBlock] = Field(default=[])
    tools: Annotated[list[OfferedTool], Field(fail_fast=True)] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(default=None, description="The older place of `output_config.format`")


class MessageRequest(TokenCountRequest):
    max_tokens: int = Field(ge=1)
    stream: bool | None = None
    stop_sequences: Annotated[list[str], Field(fail_fast=True)] | None = None
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = None
    metadata: MessageMetadata | None = None


class TranslatedMessages(NamedTuple):
    chat: Json
    """The body for /v1/chat/completions."""
    substitutes: dict[str, Json]
    """For some fields of the chat, what to send in their place to a replica that lacks them."""
    thinking: ThinkingDisplay
    dropped_tools: list[str]


def translate(content: bytes, form: type[TokenCountRequest] = MessageRequest) -> TranslatedMessages:
    fields = validate(body := parse_object(content), form)
    for name, cause_and_cure in _UNSUPPORTED.items():
        if body.get(name):
            raise unsupported(name, cause_and_cure)
    thinking, tools = fields.thinking or ThinkingConfig(type="disabled"), _shown_tools(fields)
    dropped = sorted({tool.type or "" for tool in fields.tools or () if tool.is_anthropics})[:_MOST_DROPPED]
    if dropped and not tools:
        # Claude Code searches the web with such a request, and would take an invented answer for the results.
        note = f"These tools are not available here: {', '.join(dropped)}. If the task needs one, say so."
        fields.system.append(TextBlock(type="text", text=note))
    is_thinking, effort = thinking.type != "disabled", _effort(fields)
    chat = {
        **{name: body[name] for name in LABEL_FIELDS.intersection(body)},
        "model": fields.model,
        **_conversation(fields),
        **_chat_tools(tools, fields.tool_choice),
        "response_format": _response_format(fields),
        "reasoning_effort": effort,
        # Templates differ in which of these they read.
        "chat_template_kwargs": {"enable_thinking": is_thinking, "thinking": is_thinking},
    }
    substitutes: dict[str, Json] = {"chat_template_kwargs": {}}
    if isinstance(fields, MessageRequest):
        chat |= fields.model_dump(include={"stream", "temperature", "top_p", "top_k"})
        chat |= {"max_completion_tokens": fields.max_tokens, "stop": fields.stop_sequences or None}
        chat["prompt_cache_key"] = fields.metadata and fields.metadata.user_id
        # Claude Code says "no limit" with a budget of all but one token, and vLLM takes a budget only from some models.
        if is_thinking and (budget := thinking.budget_tokens) and budget < fields.max_tokens - 1:
            chat["thinking_token_budget"] = budget
            substitutes["thinking_token_budget"] = {"reasoning_effort": effort or _effort_within(budget)}
    return TranslatedMessages(
        {name: value for name, value in chat.items() if value is not None},
        substitutes,
        thinking="none" if not is_thinking else "omitted" if thinking.display == "omitted" else "shown",
        dropped_tools=dropped,
    )


def _conversation(fields: TokenCountRequest) -> Json:
    """Returns the messages, and the fields that have the model go on from a last one that is its own."""
    messages = chat_messages(fields.system, fields.messages)
    if messages and messages[-1] == {"role": "assistant", "content": ""}:
        messages.pop()
    if not messages:
        raise invalid_value("messages", "give at least one message that has content.")
    if messages[-1]["role"] != "assistant" or not isinstance(fields, MessageRequest):
        return {"messages": messages}
    if "tool_calls" in messages[-1]:
        raise invalid_value("messages", "the last message calls a tool. Add a user message with its tool_result.")
    return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


def _shown_tools(fields: TokenCountRequest) -> list[OfferedTool]:
    """A deferred tool is hidden until it is loaded, unless only Anthropic's own search could load it."""
    tools, changes = fields.tools or [], tool_changes(fields.messages)
    can_load = not any((tool.type or "").startswith("tool_search") for tool in tools)
    own = (tool for tool in tools if not tool.is_anthropics)
    return [tool for tool in own if changes.get(tool.name or "", not (tool.defer_loading and can_load))]


def _chat_tools(tools: list[OfferedTool], choice: ToolChoice | None) -> Json:
    """Returns the chat's fields `tools`, `tool_choice` and `parallel_tool_calls`."""
    chosen: object = choice and choice.type
    if choice and choice.type == "tool":
        if choice.name not in {tool.name for tool in tools}:
            raise invalid_value("tool_choice.name", "name a tool that has an input_schema. Slotbook runs no tools.")
        chosen = {"type": "function", "function": {"name": choice.name}}
    if not tools:
        if chosen == "any":
            raise invalid_value("tool_choice", "a call is required, but no tool has an input_schema. Choose auto.")
        return {}  # A chat is refused if it has the other two fields without tools.
    return {
        "tools": list(map(_chat_tool, tools)),
        "tool_choice": "required" if chosen == "any" else chosen,
        "parallel_tool_calls": False if choice and choice.disable_parallel_tool_use else None,
    }


def _chat_tool(tool: OfferedTool) -> Json:
    if not tool.name or tool.input_schema is None:
        raise invalid_value("tools", "give each tool a name and an input_schema.")
    # Some templates fail on a tool that has no description.
    function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
    return {"type": "function", "function": function | ({"strict": True} if tool.strict else {})}


def _response_format(fields: TokenCountRequest) -> Json | None:
    wanted = (fields.output_config and fields.output_config.format) or fields.output_format
    if not wanted:
        return None
    return {"type": "json_schema", "json_schema": {"name": "output", "schema": wanted.definition}}


def _effort(fields: TokenCountRequest) -> str | None:
    """A system message may change the effort from its turn on."""
    configs = [fields.output_config, *(turn.output_config for turn in fields.messages if isinstance(turn, SystemTurn))]
    effort = next((config.effort for config in reversed(configs) if config and config.effort), None)
    return effort and _CHAT_EFFORTS.get(effort, effort)


def _effort_within(budget_tokens: int) -> str:
    return "low" if budget_tokens < 4096 else "medium" if budget_tokens < 16_384 else "high"
