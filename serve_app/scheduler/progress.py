"""How fast one run's tokens come, leaving out the time for which its own client holds it up."""

import math
from dataclasses import dataclass

_HELD_UP_S = 0.005
"""A write that takes longer has waited for the client."""


@dataclass(eq=False, slots=True)
class TokenProgress:
    tokens: int = 0
    first_tokens: int = 0
    """Those that came with the first."""
    first_s: float = 0
    last_s: float = 0
    is_done: bool = False
    writing_since_s: float | None = None
    held_s: float = 0
    pace: float = math.inf
    """The most tokens a second that its client is given."""

    def advance(self, tokens: int, now_s: float) -> None:
        if not self.tokens:
            self.first_tokens, self.first_s = tokens, now_s
        self.tokens, self.last_s = tokens, now_s

    def finish(self, counted: int) -> None:
        """A replica without running counts may have put several tokens in a chunk."""
        self.tokens, self.is_done = max(self.tokens, counted), True

    def stop(self, tokens_per_s: float, now_s: float) -> None:
        """A run that ends while its next token is overdue was slow until then."""
        if self.tokens and not self.is_done and self.due_in_s(tokens_per_s, now_s) < 0:
            self.last_s = now_s

    def written(self, now_s: float) -> None:
        self.held_s, self.writing_since_s = self.held_up_s(now_s), None

    def held_up_s(self, now_s: float) -> float:
        writing_s = 0 if self.writing_since_s is None else now_s - self.writing_since_s
        return self.held_s + (writing_s if writing_s > _HELD_UP_S else 0)

    def due_in_s(self, tokens_per_s: float, now_s: float) -> float:
        """Its next token must come within this, for it to have had that speed so far."""
        spent_s = now_s - self.first_s - self.held_up_s(now_s) if self.tokens else 0
        return (self.tokens - self.first_tokens + 1) / tokens_per_s - spent_s

    @property
    def tokens_per_s(self) -> float | None:
        """From its first token to its last."""
        spent_s = self.last_s - self.first_s - self.held_s
        return min(self.pace, (self.tokens - self.first_tokens) / spent_s) if spent_s > 0 else None
