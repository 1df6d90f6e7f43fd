"""Makes requests from a seeded generator, so that every run of a benchmark sends the same ones."""

import json
import random
from dataclasses import dataclass
from typing import Any

# Each word is one token to the simulator and to a real tokenizer, and about as long as a token of English.
_WORDS = (
    *("the", "and", "for", "you", "was", "are", "not", "but", "all", "can", "had", "her", "one", "our", "out", "day"),
    *("get", "has", "him", "his", "how", "man", "new", "now", "old", "see", "two", "way", "who", "boy", "did", "its"),
)
BLOCK_TOKENS = 512
_TOOLS: dict[str, Any] = {
    "tools": [
        {"type": "function", "function": {"name": name, "parameters": {"properties": {key: {"type": "string"}}}}}
        for name, key in (("read", "path"), ("write", "text"), ("shell", "command"))
    ]
}


@dataclass(frozen=True)
class Turn:
    """One request of a conversation."""

    prompt_tokens: int
    answer_tokens: int
    blocks: tuple[int, ...]
    """Each `BLOCK_TOKENS` of the prompt have a number. Two prompts with the same number are the same up to its end."""

    def body(self) -> dict[str, Any]:
        text = [word for block in self.blocks for word in random.Random(block).choices(_WORDS, k=BLOCK_TOKENS)]
        message = {"role": "user", "content": " ".join(text[: self.prompt_tokens])}
        return {"messages": [message], "max_tokens": self.answer_tokens}


@dataclass(frozen=True)
class RequestShape:
    """The least and the most tokens in the prompt and in the answer of a kind of request."""

    prompt: tuple[int, int]
    answer: tuple[int, int]
    chat: bool = True

    def draw(self, rng: random.Random) -> dict[str, Any]:
        text = words(rng, rng.randint(*self.prompt))
        given = {"messages": [{"role": "user", "content": text}]} if self.chat else {"prompt": text}
        return given | {"max_tokens": rng.randint(*self.answer)}


def agent_turn(rng: random.Random) -> dict[str, Any]:
    """Draws a turn of a coding agent: long instructions, tools, earlier calls and results, and no small limit.

    One turn in ten forces a call, one in ten asks for JSON, and one in ten has no tools.
    """
    instructions = words(random.Random("agent"), 2000)
    messages: list[Any] = [{"role": "system", "content": instructions}, {"role": "user", "content": words(rng, 50)}]
    for number in range(rng.randint(0, 8)):
        function = {"name": "read", "arguments": json.dumps({"path": words(rng, 1)})}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": words(rng, 20), "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": words(rng, rng.randint(50, 1000))})
    kinds = [_TOOLS] * 7 + [_TOOLS | {"tool_choice": "required"}, {"response_format": {"type": "json_object"}}, {}]
    return {"messages": messages, "max_tokens": 4096} | rng.choice(kinds)


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(_WORDS, k=count))
