"""Reads the system prompt and the turns of a request, and translates them into chat messages."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Literal, TypeVar

import orjson
from pydantic import BeforeValidator, Field

from cluster.common.chunks import Json
from cluster.common.errors import Invalid
from serve_app.api.anthropic.output import reasoning_in, replicas_call_id
from serve_app.common.bodies import StrictModel

_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
"""Claude Code begins its system prompt with this line for Anthropic. It varies, and would defeat the prefix cache."""
_NO_PDF = "Could not process PDF: Slotbook reads none. Send its text, or its pages as images."
"""On the first words Claude Code takes the file out of its conversation, which would otherwise be stuck."""


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else [] if content is None else content


_Kinds = TypeVar("_Kinds")
Blocks = Annotated[
    list[Annotated[_Kinds, Field(discriminator="type")]],
    Field(fail_fast=True),
    BeforeValidator(_as_blocks, json_schema_input_type=str | list[Json]),
]
"""Text may stand for a list of one text block."""


class TextBlock(StrictModel):
    type: Literal["text"]
    text: str


class _InlineSource(StrictModel):
    type: Literal["base64"]
    media_type: str
    data: str


class _UrlSource(StrictModel):
    type: Literal["url"]
    url: str


class _Image(StrictModel):
    type: Literal["image"]
    source: _InlineSource | _UrlSource = Field(discriminator="type")


class _TextSource(StrictModel):
    type: Literal["text"]
    data: str


class _ContentSource(StrictModel):
    type: Literal["content"]
    content: Blocks[TextBlock | _Image]


class _Document(StrictModel):
    type: Literal["document"]
    source: _TextSource | _ContentSource | _InlineSource | _UrlSource = Field(discriminator="type")
    title: str | None = None
    context: str | None = None


class _SearchResult(StrictModel):
    type: Literal["search_result"]
    source: str
    title: str
    content: Blocks[TextBlock]


class _ToolReference(StrictModel):
    type: Literal["tool_reference"]
    tool_name: str


_Shown = TextBlock | _Image | _Document | _SearchResult | _ToolReference


class _ToolResult(StrictModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Blocks[_Shown] = Field(default=[])
    is_error: bool | None = None


class _ToolUse(StrictModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _NamedTool(StrictModel):
    type: Literal["tool_reference"]
    name: str


class _ToolChange(StrictModel):
    type: Literal["tool_addition", "tool_removal"]
    tool: _NamedTool


class _Thinking(StrictModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str | None = None


class UserTurn(StrictModel):
    role: Literal["user"]
    content: Blocks[_Shown | _ToolResult]


class AssistantTurn(StrictModel):
    role: Literal["assistant"]
    content: Blocks[TextBlock | _Thinking | _ToolUse]


class TurnOutputConfig(StrictModel):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class SystemTurn(StrictModel):
    role: Literal["system"]
    content: Blocks[TextBlock | _ToolChange] = Field(default=[])
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnOutputConfig | None = None


Turn = Annotated[UserTurn | AssistantTurn | SystemTurn, Field(discriminator="role")]


def chat_messages(system: Sequence[TextBlock], turns: Sequence[Turn]) -> list[Json]:
    """Neighbouring turns of one role are one turn, as they are to Anthropic."""
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    earlier = enumerate(turns[:last_user])
    cleared = {index for index, turn in earlier if turn.role == "system" and turn.clear_at == "next_user_message"}
    instructions = "\n\n".join(filter(None, (_ATTRIBUTION.sub("", block.text) for block in system)))
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    shown = (turn for index, turn in enumerate(turns) if turn.content and index not in cleared)
    for role, group in groupby(shown, key=lambda turn: turn.role):
        blocks = [block for turn in group for block in turn.content]
        messages += [_assistant_message(blocks)] if role == "assistant" else _messages_of(role, blocks)
    return messages


def tool_changes(turns: Sequence[Turn]) -> dict[str, bool]:
    """Says of each tool that the conversation has loaded or withdrawn whether the model has it now."""
    changes = {}
    for block in (block for turn in turns for block in turn.content):
        for part in block.content if isinstance(block, _ToolResult) else [block]:
            if isinstance(part, _ToolReference):
                changes[part.tool_name] = True
            elif isinstance(part, _ToolChange):
                changes[part.tool.name] = part.type == "tool_addition"
    return changes


def _assistant_message(blocks: Sequence[StrictModel]) -> Json:
    text = "".join(block.text for block in blocks if isinstance(block, TextBlock))
    thoughts = (block for block in blocks if isinstance(block, _Thinking))
    reasoning = "".join(block.thinking or reasoning_in(block.signature or "") for block in thoughts)
    calls = [_chat_call(block) for block in blocks if isinstance(block, _ToolUse)]
    optional = {"reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": text} | {name: value for name, value in optional.items() if value}


def _chat_call(use: _ToolUse) -> Json:
    function = {"name": use.name, "arguments": orjson.dumps(use.input).decode()}
    return {"id": replicas_call_id(use.id), "type": "function", "function": function}


def _messages_of(role: str, blocks: Sequence[StrictModel]) -> Iterator[Json]:
    """The results of tools come first, since templates want them right after their calls."""
    rest: list[Json] = []
    for block in blocks:
        if not isinstance(block, _ToolResult):
            rest += _parts([block])
            continue
        said = _content(list(_parts(block.content)))
        if block.is_error:
            said = f"Error: {said}" if isinstance(said, str) else [_text("Error:"), *said]
        yield {"role": "tool", "tool_call_id": replicas_call_id(block.tool_use_id), "content": said}
    if rest:
        yield {"role": role, "content": _content(rest)}


def _content(parts: list[Json]) -> str | list[Json]:
    """Returns plain text where that is possible, since every template takes it."""
    return "\n\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _parts(blocks: Sequence[StrictModel]) -> Iterator[Json]:
    for block in blocks:
        match block:
            case TextBlock(text=text):
                yield _text(text)
            case _Image(source=source):
                url = source.url if source.type == "url" else f"data:{source.media_type};base64,{source.data}"
                yield {"type": "image_url", "image_url": {"url": url}}
            case _Document(source=_TextSource(data=text)):
                yield from _enclosed("document", [_text(text)], title=block.title, context=block.context)
            case _Document(source=_ContentSource(content=content)):
                yield from _enclosed("document", list(_parts(content)), title=block.title, context=block.context)
            case _Document():
                raise Invalid("unsupported_parameter", _NO_PDF, param="messages")
            case _SearchResult(content=content):
                yield from _enclosed("search_result", list(_parts(content)), title=block.title, source=block.source)
            case _ToolReference(tool_name=name):
                yield _text(f"The tool {name} is available.")


def _enclosed(tag: str, parts: list[Json], **labels: str | None) -> list[Json]:
    """A chat has no documents, so tags tell the model where one begins and ends."""
    heading = "".join(f"\n<{name}>{label}</{name}>" for name, label in labels.items() if label)
    return [_text(f"<{tag}>{heading}"), *parts, _text(f"</{tag}>")]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
