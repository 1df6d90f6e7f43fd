"""The simulator's language, in which a word is a token and each follows from all those before it."""

import math
import zlib
from array import array
from collections.abc import Iterator, Sequence

_WORDS = (
    *("amber", "birch", "cloud", "delta", "ember", "fjord", "grove", "heron"),
    *("inlet", "juniper", "kelp", "lagoon", "meadow", "north", "otter", "pine"),
    *("quartz", "river", "stone", "tide", "upland", "valley", "willow", "yarrow"),
    *("zephyr", "brook", "cedar", "dune", "fern", "glade", "harbour"),
)
_DIMENSIONS = 64

Candidates = list[tuple[str, float]]
"""The likeliest tokens are listed with their log probabilities, and the chosen one is first."""


def token_id(word: str) -> int:
    """Returns a word's id. A number is its own id, so that a prompt of ids reads as the words that they stand for."""
    return int(word) if word.isdecimal() and len(word) <= 10 else zlib.crc32(word.strip().encode(errors="replace"))


def continuation(prompt: Sequence[str], weights: str) -> Iterator[Candidates]:
    """Yields tokens without end. A prompt that includes the first of them continues with the same later ones."""
    state = zlib.crc32(array("q", map(token_id, prompt)), zlib.crc32(weights.encode()))
    while True:
        best = -0.2 - state % 100 / 200
        words = [f" {_WORDS[(state + rank) % len(_WORDS)]}" for rank in range(5)]
        yield [(word, best - 2 * rank) for rank, word in enumerate(words)]
        state = zlib.crc32(array("q", [token_id(words[0])]), state)


def embedding(words: Sequence[str], weights: str) -> "array[float]":
    """Returns a vector of length 1, so made that texts with words in common lie close together."""
    counts = [0.0] * _DIMENSIONS
    for word in words or [""]:
        counts[zlib.crc32(f"{weights} {word}".encode(errors="replace")) % _DIMENSIONS] += 1
    return array("f", (count / math.hypot(*counts) for count in counts))
