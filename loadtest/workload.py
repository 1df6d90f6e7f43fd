"""Requests that are the same in every run."""

import random
from dataclasses import dataclass
from typing import Any

# Each is one token to the simulator and to a real tokenizer, and about as long as a token of English.
_WORDS = (
    *("the", "and", "for", "you", "was", "are", "not", "but", "all", "can", "had", "her", "one", "our", "out", "day"),
    *("get", "has", "him", "his", "how", "man", "new", "now", "old", "see", "two", "way", "who", "boy", "did", "its"),
)


@dataclass(frozen=True)
class Shape:
    """The least and most tokens of a request."""

    prompt: tuple[int, int]
    answer: tuple[int, int]
    chat: bool = True

    def draw(self, chance: random.Random) -> dict[str, Any]:
        text = words(chance, chance.randint(*self.prompt))
        given = {"messages": [{"role": "user", "content": text}]} if self.chat else {"prompt": text}
        return given | {"max_tokens": chance.randint(*self.answer)}


def words(chance: random.Random, count: int) -> str:
    return " ".join(chance.choices(_WORDS, k=count))
