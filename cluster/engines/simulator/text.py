"""The simulator's language, in which a word is a token and each follows from all those before it."""

import math
import zlib
from array import array
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import repeat
from typing import NamedTuple

_WORDS = (
    *("amber", "birch", "cloud", "delta", "ember", "fjord", "grove", "heron"),
    *("inlet", "juniper", "kelp", "lagoon", "meadow", "north", "otter", "pine"),
    *("quartz", "river", "stone", "tide", "upland", "valley", "willow", "yarrow"),
    *("zephyr", "brook", "cedar", "dune", "fern", "glade", "harbour"),
)
_DIMENSIONS = 64

Candidates = list[tuple[str, float]]
"""The likeliest tokens are listed with their log probabilities, and the chosen one is first."""
Script = list[str | None]
"""Each token of an answer is either given as its text, or is None and so the next word."""


class Token(NamedTuple):
    id: int
    text: str
    candidates: Candidates


def tokenize(text: str) -> list[int]:
    """Returns the id of each word. A number is its own id, so that a prompt of ids reads as their words."""
    words = text.encode(errors="replace").split()
    return [int(word) if word.isdigit() and len(word) <= 10 else zlib.crc32(word) for word in words]


_IDS = tokenize(" ".join(_WORDS))


def continuation(prompt: Sequence[int], weights: str, script: Script | None = None) -> Iterator[Token]:
    """Yields the script's tokens, or words without end. A prompt that includes the first gets the same later ones."""
    state = zlib.crc32(array("q", prompt), zlib.crc32(weights.encode()))
    for text in script or repeat(None):
        if text is None:
            token = _token(state % len(_WORDS), state % 100)
        else:
            token = Token(zlib.crc32(text.encode()), text, [(text, 0)])
        yield token
        state = zlib.crc32(array("q", [token.id]), state)


@cache
def _token(word: int, doubt: int) -> Token:
    best = -0.2 - doubt / 200
    candidates = [(f" {_WORDS[(word + rank) % len(_WORDS)]}", best - 2 * rank) for rank in range(5)]
    return Token(_IDS[word], candidates[0][0], candidates)


def embedding(words: Sequence[str], weights: str) -> "array[float]":
    """Returns a vector of length 1, so made that texts with words in common lie close together."""
    counts = [0.0] * _DIMENSIONS
    for word in words or [""]:
        counts[zlib.crc32(f"{weights} {word}".encode(errors="replace")) % _DIMENSIONS] += 1
    return array("f", (count / math.hypot(*counts) for count in counts))
