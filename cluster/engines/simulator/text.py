"""The simulator's language: a word is a token, and each follows from all those before it."""

import zlib
from collections.abc import Iterator, Sequence

_WORDS = (
    *("amber", "birch", "cloud", "delta", "ember", "fjord", "grove", "heron"),
    *("inlet", "juniper", "kelp", "lagoon", "meadow", "north", "otter", "pine"),
    *("quartz", "river", "stone", "tide", "upland", "valley", "willow", "yarrow"),
    *("zephyr", "brook", "cedar", "dune", "fern", "glade", "harbour"),
)

Candidates = list[tuple[str, float]]
"""The likeliest tokens with their log probabilities, the chosen one first."""


def continuation(prompt: Sequence[str], weights: str) -> Iterator[Candidates]:
    """Endless. A prompt that includes the first tokens continues with the same later ones."""
    state = zlib.crc32(" ".join([weights, *prompt]).encode(errors="replace"))
    while True:
        best = -0.1 - state % 100 / 200
        words = [f" {_WORDS[(state + rank) % len(_WORDS)]}" for rank in range(5)]
        yield [(word, best - 2 * rank) for rank, word in enumerate(words)]
        state = zlib.crc32(words[0].encode(), state)
