"""Reasoning, tool calls and JSON: the markup that the simulated model writes, and the parser that a chat has for it.

As in vLLM, the parser learns from the prompt whether reasoning has ended, and nothing else. A constraint starts over.
So a prompt that ends inside a tool call or inside constrained output gets an answer that is garbled.
"""

import random
import uuid
import zlib
from array import array
from dataclasses import dataclass
from typing import NamedTuple

import orjson

from cluster.common.chunks import Json
from cluster.engines.simulator.text import Script, tokenize

THINK, END_THINK, CALL, END_CALL, END = "<think>", "</think>", "<tool_call>", "</tool_call>", ""
TOOLS = "<tools>"
ASSISTANT_ID, _TOOLS_ID, _THINK_ID, _END_THINK_ID = tokenize(f"<assistant> {TOOLS} {THINK} {END_THINK}")


class Habits(NamedTuple):
    """What the simulated model does besides writing text. Without either of the first two, it ignores tools."""

    reasons: bool = False
    calls_tools: bool = False
    part_tokens: int = 20
    """The mean length of its reasoning, of its text beside markup, and of a call's arguments."""


def script_for(
    prompt: list[int], habits: Habits, tools: list[Json], *, is_forced: bool, is_json: bool
) -> Script | None:
    """Returns the rest of the answer that the prompt may already have begun, or None if that is plain text."""
    if not (habits.reasons or is_json or _TOOLS_ID in prompt) or ASSISTANT_ID not in prompt:
        return None
    said = prompt[::-1].index(ASSISTANT_ID)
    rng = random.Random(zlib.crc32(array("q", prompt[: len(prompt) - said])))

    def words() -> Script:
        return [None] * rng.randint(1 + habits.part_tokens // 2, 1 + habits.part_tokens * 3 // 2)

    def json_object(key: str) -> Script:
        return [f'{{{orjson.dumps(key).decode()}:"', *words(), '"}']

    reasoning: Script = [THINK, *words(), END_THINK] if habits.reasons else []
    rest: Script = [] if is_forced else json_object("text") if is_json else words()
    if _TOOLS_ID in prompt and (is_forced or not is_json):
        for _ in range(max(is_forced, rng.choice([0, 1, 1, 1, 2, 3]))):
            function = rng.choice(tools or [{}]).get("function", {})
            key = next(iter(function.get("parameters", {}).get("properties", ())), "text")
            rest += [CALL, function.get("name", "tool"), *json_object(key), END_CALL]
    return [*[*reasoning, *rest][min(said, len(reasoning)) if is_forced or is_json else said :], END]


@dataclass
class Parser:
    """Turns one choice's tokens into the deltas of a chat."""

    is_reasoning: bool
    calls: int = 0
    _expects_name = False
    _is_in_call = False

    @classmethod
    def after(cls, prompt: list[int]) -> "Parser":
        marks = (token for token in reversed(prompt) if token in (_THINK_ID, _END_THINK_ID, ASSISTANT_ID))
        return cls(is_reasoning=next(marks, None) == _THINK_ID)

    def delta(self, text: str) -> Json:
        if text in (THINK, END_THINK, CALL, END) or (text == END_CALL and self._is_in_call):
            self.is_reasoning, self._expects_name, self._is_in_call = text == THINK, text == CALL, text == CALL
            return {}
        if self._expects_name:
            self._expects_name, self.calls = False, self.calls + 1
            call = {"id": f"chatcmpl-tool-{uuid.uuid4().hex}", "type": "function", "function": {"name": text}}
            return {"tool_calls": [{"index": self.calls - 1, **call}]}
        if self._is_in_call:
            return {"tool_calls": [{"index": self.calls - 1, "function": {"arguments": text}}]}
        return {"reasoning" if self.is_reasoning else "content": text}
