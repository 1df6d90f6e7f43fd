"""Counts a run's tokens from the replica's own figures, at any point in its stream."""

from cluster.chunks import Json
from cluster.config import Dialect
from serve_app.inference.request import Request

BYTES_PER_TOKEN = 4


class Meter:
    def __init__(self, request: Request, dialect: Dialect) -> None:
        self._request = request
        self._dialect = dialect
        self._by_choice: dict[int, tuple[int, int]] = {}
        self._total: Json | None = None
        self._pieces = 0
        self.finished_choices = 0

    def read(self, chunk: Json) -> None:
        """Takes the counts out of the chunk."""
        usage, timings, choices = chunk.pop("usage", None), chunk.pop("timings", None), chunk.get("choices")
        index = choices[0].get("index", 0) if choices else None
        if index is not None:
            self._pieces += 1
            self.finished_choices += sum(1 for choice in choices or () if choice.get("finish_reason"))
        if self._dialect == "llamacpp":
            # Its usage blocks count one choice each, and do not say which.
            if timings and (index is not None or self._request.sequences == 1):
                prompt_tokens = timings["prompt_n"] + timings.get("cache_n", 0)
                self._by_choice[index or 0] = (prompt_tokens, timings["predicted_n"])
            elif usage and self._request.sequences == 1:
                self._by_choice[0] = (usage["prompt_tokens"], usage["completion_tokens"])
        elif usage and index is not None and self._dialect == "vllm":
            self._by_choice[index] = (usage["prompt_tokens"], usage["completion_tokens"])
        elif usage:
            self._total = usage

    @property
    def has_begun(self) -> bool:
        return self._pieces > 0

    @property
    def is_estimate(self) -> bool:
        return not self._total and not self._by_choice

    def tokens(self) -> tuple[int, int]:
        """Input and output. A prompt counts once, however many choices it has."""
        if self._total:
            return as_count(self._total.get("prompt_tokens")), as_count(self._total.get("completion_tokens"))
        if self.is_estimate:
            return self._request.size_bytes // BYTES_PER_TOKEN, max(0, self._pieces - self.finished_choices)
        prompts = {index // self._request.n: counts[0] for index, counts in self._by_choice.items()}
        return sum(map(as_count, prompts.values())), sum(as_count(counts[1]) for counts in self._by_choice.values())

    def usage(self) -> Json:
        input_tokens, output_tokens = self.tokens()
        details = {key: value for key, value in (self._total or {}).items() if key.endswith("_tokens_details")}
        return {
            "prompt_tokens": input_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens,
            **details,
        }


def as_count(reported: object) -> int:
    """A provider's nonsense must not reach the ledger, which keeps it forever."""
    return reported if type(reported) is int and 0 <= reported < 1 << 31 else 0
