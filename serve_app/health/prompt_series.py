"""Chooses the prompts that the profiler times: each about four times the last, as far as time and context allow."""

import random
import statistics

from cluster.protocol.verification import PromptSample

_LONG_PROMPT_S = 2.5
"""Prompts grow until one takes this long. The last is aimed at no more than `_LONGEST_PROMPT_S`."""
_LONGEST_PROMPT_S = 6
PREFILL_BUDGET_S = 15
"""A measurement has two prompts, and more only while they take less than this in all."""
_WORDS = (
    *("time", "year", "work", "life", "hand", "part", "case", "week", "home", "room", "area", "book", "word", "side"),
    *("head", "hour", "game", "line", "city", "name", "team", "idea", "body", "face", "door", "road", "tree", "rain"),
)
"""These are one token each to most tokenizers. One word repeated would use only a few of a model's experts."""


class PromptSeries:
    """Lengths are chosen in words, and the replica's own counts show how many tokens those are."""

    def __init__(self, context: int) -> None:
        self.samples: list[PromptSample] = []
        """The median of each length's timings, from the shortest to the longest."""
        self.longest_texts: list[str] = []
        self.is_complete = False
        self.most_tokens = context * 7 // 8  # The rest is for the answers with which long steps are timed.
        self._words = self._most_words = self.most_tokens
        while self._words >= 64 or self._words > context // 4:
            self._words //= 4
        self._longest_words = 0
        self._timed: dict[str, PromptSample] = {}
        self._failed_words = 0

    def next_text(self) -> str:
        return _random_text(self._words)

    def another_longest(self) -> str:
        return _random_text(self._longest_words)

    def text_of(self, tokens: int) -> str:
        return _random_text(self._longest_words * tokens // self.samples[-1].tokens)

    def note(self, text: str, sample: PromptSample) -> None:
        """Takes one timing. A length is timed up to three times, since an engine's first of a size is often slow."""
        self._timed[text], self._failed_words = sample, 0
        if self.samples and sample.tokens - self.samples[-1].tokens < (self._words - self._longest_words) / 4:
            self.is_complete = True  # The replica has cut the prompt short, or does not count it.
            return
        times = [timed.seconds for timed in self._timed.values()]
        if len(times) < 2 or (len(times) < 3 and 1.5 * sum(times) < PREFILL_BUDGET_S):
            return
        self.samples.append(PromptSample(sample.tokens, seconds := statistics.median_low(times)))
        self.longest_texts, self._longest_words = list(self._timed), self._words
        growth = min(4, max(2, _LONGEST_PROMPT_S / seconds), self.most_tokens / sample.tokens)
        self._go_on_with(int(self._words * growth))
        self.is_complete |= seconds >= _LONG_PROMPT_S and len(self.samples) > 1

    def note_failure(self, *, is_refusal: bool) -> bool:
        """Says whether the prompt is taken to be too long, and a shorter one is next. Some servers just fail on it."""
        is_too_long, self._failed_words = is_refusal or self._failed_words == self._words, self._words
        if is_too_long and self._words > 1:
            self._most_words = self._words // 2
            self._go_on_with(self._most_words)
            return True
        return False

    def _go_on_with(self, words: int) -> None:
        self._words, self._timed = min(words, self._most_words), {}
        self.is_complete = self._words < 1.25 * self._longest_words


def _random_text(words: int) -> str:
    """Returns a prompt of which no prefix cache has more than the first few tokens."""
    return " ".join(random.choices(_WORDS, k=words))
