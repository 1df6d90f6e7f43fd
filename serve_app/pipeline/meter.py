"""Counts a run's tokens at any point in its stream: by the replica's figures if they can be true, else by estimate."""

import sys
from collections import Counter
from typing import NamedTuple

from cluster.common.chunks import Json
from cluster.config.engines import Dialect
from serve_app.pipeline.sizing import estimate_input

_MOST_OUTPUT_TOKENS = 262_144
"""The most that one choice is believed to have, where neither max_tokens nor a longer context says otherwise."""
_LONGEST_TOKEN = 16
"""In characters. A chunk with more text than this is taken to hold several tokens."""


class Shape(NamedTuple):
    """What the meter needs of a request."""

    sequences: int
    n: int
    input_tokens: int
    """An estimate."""
    most_input_tokens: int = sys.maxsize
    max_tokens: int | None = None
    context: int = 0


class Meter:
    def __init__(self, shape: Shape, dialect: Dialect) -> None:
        self._shape = shape
        self._dialect = dialect
        self._most_generated = shape.max_tokens or max(shape.context, _MOST_OUTPUT_TOKENS)
        self._input: dict[int, int] = {}
        """By prompt, as are the cached tokens."""
        self._cached: dict[int, int] = {}
        self._output: Counter[int] = Counter()
        """By choice: its last running count, and an estimate of what has come since."""
        self._estimated_choices: set[int] = set()
        self._total: Json = {}
        """The usage of the whole answer, unless more tokens have come after it."""
        self._finished: set[int] = set()
        self.has_begun = False
        self.longest = 0
        """The tokens of the longest choice so far."""

    def read(self, chunk: Json) -> None:
        """Takes the counts out of the chunk, since some of them show what other tenants left in a cache."""
        usage, timings, choices = chunk.pop("usage", None), chunk.pop("timings", None), chunk.get("choices") or ()
        index, is_counted = choices[0].get("index", 0) if choices else None, False
        if self._dialect == "llamacpp":
            # Its usage blocks count one choice each, and do not say which.
            if timings and (index is not None or self._shape.sequences == 1):
                self._cached[(index or 0) // self._shape.n] = cached = as_count(timings.get("cache_n"))
                read = as_count(timings.get("prompt_n")) + cached
                is_counted = self._count(index or 0, read, timings.get("predicted_n"))
            elif usage and self._shape.sequences == 1:
                is_counted = self._count(0, usage.get("prompt_tokens"), usage.get("completion_tokens"))
            usage = None
        elif usage and index is not None and self._dialect == "vllm":
            is_counted, usage = self._count(index, usage.get("prompt_tokens"), usage.get("completion_tokens")), None
        for choice in choices:
            self.has_begun, usage = True, choice.pop("usage", None) or usage  # Some providers put it here.
            if choice.get("finish_reason"):
                self._finished.add(choice.get("index", 0))
            if not is_counted and (tokens := estimate_output(choice)):
                self._estimated_choices.add(number := choice.get("index", 0))
                self._advance(number, min(self._output[number] + tokens, self._most_generated))
                self._total |= {"completion_tokens": None, "total_tokens": None}
        if isinstance(usage, dict) and any(usage.values()):
            self._total = dict(usage)
            self._cached[0] = _detail(usage, "prompt_tokens_details", "cached_tokens")

    @property
    def is_finished(self) -> bool:
        return len(self._finished) >= self._shape.sequences

    @property
    def ignored_param(self) -> str | None:
        """Names the field that asked for more choices, if those that began have finished and others never began."""
        if self._finished and not self.is_finished and self._output.keys() <= self._finished:
            return "n" if self._shape.n > 1 else "prompt"
        return None

    @property
    def cached_tokens(self) -> int:
        return min(self.tokens()[0], sum(self._cached.values()))

    @property
    def is_estimate(self) -> bool:
        return not self._counted_input() or bool(self._estimated_choices and not self._counted_output())

    def tokens(self) -> tuple[int, int]:
        """Input and output. A prompt counts once, however many choices it has."""
        output = self._counted_output() or min(self._output.total(), self._most_generated * self._shape.sequences)
        return self._counted_input() or self._shape.input_tokens, output

    def details(self) -> Json:
        """Only vLLM is sure to keep each tenant's cache apart, so no other's counts of cached tokens are shown."""
        details: Json = {}
        for name, total in zip(("prompt_tokens_details", "completion_tokens_details"), self.tokens(), strict=True):
            if isinstance(parts := self._total.get(name), dict):
                shown = (part for part in parts if self._dialect == "vllm" or "cache" not in part)
                if counts := {part: as_count(parts[part], total) for part in shown}:
                    details[name] = counts
        return details

    def _counted_input(self) -> int:
        most = self._shape.most_input_tokens
        return as_count(self._total.get("prompt_tokens"), most) or as_count(sum(self._input.values()), most)

    def _counted_output(self) -> int:
        """Some providers do not count hidden reasoning against max_tokens, and some pass that limit by a little."""
        hidden = as_count(_detail(self._total, "completion_tokens_details", "reasoning_tokens"), _MOST_OUTPUT_TOKENS)
        most = self._most_generated * self._shape.sequences + hidden
        claims = (self._total.get("completion_tokens"), _beyond_prompt(self._total))
        return min(most, max(as_count(claim, 2 * most) for claim in claims))

    def _count(self, index: int, input_tokens: object, output_tokens: object) -> bool:
        """Takes one choice's running counts, and says whether that of its output can be true."""
        if counted := as_count(input_tokens):
            self._input[index // self._shape.n] = counted
        if generated := as_count(output_tokens, self._most_generated):
            self._estimated_choices.discard(index)
            self._advance(index, generated)
        return generated > 0

    def _advance(self, index: int, tokens: int) -> None:
        self._output[index], self.longest = tokens, max(self.longest, tokens)


def _beyond_prompt(usage: Json) -> int:
    """Some providers count hidden reasoning only in the total. One with its own counts of a cache may add those."""
    prompt, total = as_count(usage.get("prompt_tokens")), as_count(usage.get("total_tokens"))
    return total - prompt if prompt and not any("cache" in name for name in usage) else 0


def _detail(usage: Json, details: str, name: str) -> int:
    return as_count(parts.get(name)) if isinstance(parts := usage.get(details), dict) else 0


def estimate_output(choice: Json) -> int:
    """The tokens in one choice of one chunk."""
    delta = choice.get("delta") or {"text": choice.get("text")}
    if not any(value for name, value in delta.items() if name != "role"):
        return 0
    arguments = [(call.get("function") or {}).get("arguments") for call in delta.get("tool_calls") or ()]
    said = (delta.get("content") or delta.get("text"), delta.get("reasoning") or delta.get("reasoning_content"))
    text = "".join(part for part in (*said, *arguments) if isinstance(part, str))
    return estimate_input(text) if len(text) > _LONGEST_TOKEN else 1


def as_count(reported: object, most: int = 1 << 31) -> int:
    """Gives 0 for a count that cannot be true. A provider's nonsense must not reach the ledger, which keeps it."""
    return int(reported) if (type(reported) is int or type(reported) is float) and 0 <= reported <= most else 0
