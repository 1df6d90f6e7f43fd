"""Counts a run's tokens from the replica's own figures, at any point in its stream."""

from collections import Counter
from typing import NamedTuple

from cluster.chunks import Json
from cluster.config import Dialect
from serve_app.inference.request import Request


class Shape(NamedTuple):
    """What the meter needs of a request."""

    sequences: int
    n: int
    input_tokens: int


class Meter:
    def __init__(self, request: Request | Shape, dialect: Dialect) -> None:
        self._request = request
        self._dialect = dialect
        self._by_choice: dict[int, tuple[int, int]] = {}
        self._pieces: Counter[int] = Counter()
        """By choice: the chunks that held something, where the replica gives no running counts."""
        self._total: Json | None = None
        self._cached: dict[int, object] = {}
        self.has_begun = False
        self.finished_choices = 0
        self.longest = 0
        """The tokens of the longest choice so far."""

    def read(self, chunk: Json) -> None:
        """Takes the counts out of the chunk."""
        usage, timings, choices = chunk.pop("usage", None), chunk.pop("timings", None), chunk.get("choices") or ()
        index = choices[0].get("index", 0) if choices else None
        if self._dialect == "llamacpp":
            # Its usage blocks count one choice each, and do not say which.
            if timings and (index is not None or self._request.sequences == 1):
                self._cached[(index or 0) // self._request.n] = cached = timings.get("cache_n", 0)
                self._count(index or 0, timings["prompt_n"] + cached, timings["predicted_n"])
            elif usage and self._request.sequences == 1:
                self._count(0, usage["prompt_tokens"], usage["completion_tokens"])
        elif usage and index is not None and self._dialect == "vllm":
            self._count(index, usage["prompt_tokens"], usage["completion_tokens"])
        elif usage:
            self._total = usage
            self._cached[0] = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        for choice in choices:
            self.has_begun = True
            self.finished_choices += bool(choice.get("finish_reason"))
            if not self._by_choice and _holds_a_token(choice):
                self._pieces[number := choice.get("index", 0)] += 1
                self.longest = max(self.longest, self._pieces[number])

    @property
    def cached_tokens(self) -> int:
        return min(self.tokens()[0], sum(map(as_count, self._cached.values())))

    @property
    def is_estimate(self) -> bool:
        return not self._total and not self._by_choice

    def tokens(self) -> tuple[int, int]:
        """Input and output. A prompt counts once, however many choices it has."""
        if self._total:
            return as_count(self._total.get("prompt_tokens")), as_count(self._total.get("completion_tokens"))
        if self.is_estimate:
            return self._request.input_tokens, self._pieces.total()
        prompts = {index // self._request.n: counts[0] for index, counts in self._by_choice.items()}
        return sum(map(as_count, prompts.values())), sum(as_count(counts[1]) for counts in self._by_choice.values())

    def details(self) -> Json:
        return {key: value for key, value in (self._total or {}).items() if key.endswith("_tokens_details")}

    def _count(self, index: int, input_tokens: int, output_tokens: int) -> None:
        self._by_choice[index] = (input_tokens, output_tokens)
        self.longest = max(self.longest, as_count(output_tokens))


def _holds_a_token(choice: Json) -> bool:
    return bool(choice.get("text")) or any(
        value for name, value in (choice.get("delta") or {}).items() if name != "role"
    )


def as_count(reported: object) -> int:
    """A provider's nonsense must not reach the ledger, which keeps it forever."""
    return reported if type(reported) is int and 0 <= reported < 1 << 31 else 0
