"""The prompts that a replica has been sent and has not yet answered, and how long each will hold it up."""

from typing import NamedTuple

from serve_app.scheduler.progress import TokenProgress

_TIMEABLE_S = 0.02
_UNTIMED_FACTOR = 2.0
"""Until a tenant's prompts have been timed. Some text has several times the tokens that it is estimated at."""
_LARGEST_FACTOR = 8
"""One stall must not make a tenant's prompts seem too long ever to be timed again."""
_RISE, _FALL = 0.8, 0.2


class _Prefill(NamedTuple):
    tenant: str
    cost_s: float
    sent_s: float
    due_s: float
    done_before_s: float
    """Of the cost of all that was ever sent, what was done when this was."""


class Prefills:
    def __init__(self, tokens_per_s: float, now_s: float) -> None:
        self._tokens_per_s = tokens_per_s
        self._factors: dict[str, float] = {}
        """By tenant: how much longer its prompts take than by their estimate and the profile."""
        self._pending: dict[TokenProgress, _Prefill] = {}
        self._ever_s = 0.0
        self._clear_s = now_s
        """When the last one ended, or will if nobody is waiting for it."""

    def cost_s(self, tenant: str, tokens: int) -> float:
        return tokens / self._tokens_per_s * self._factor(tenant)

    def backlog_s(self, now_s: float) -> float:
        for progress, prefill in list(self._pending.items()):
            if now_s > prefill.due_s + 2 * (prefill.due_s - prefill.sent_s) + 1:  # a parser may keep tokens back
                self.left(progress, now_s, refused=False)
        return self._pending_s() + max(0, self._clear_s - now_s)

    def is_clear_since(self, since_s: float) -> bool:
        return not self._pending and since_s >= self._clear_s

    def sent(self, progress: TokenProgress, tenant: str, tokens: int, now_s: float) -> None:
        cost_s = self.cost_s(tenant, tokens)
        due_s = now_s + self.backlog_s(now_s) + cost_s
        self._pending[progress] = _Prefill(tenant, cost_s, now_s, due_s, self._ever_s - self._pending_s())
        self._ever_s += cost_s

    def done(self, progress: TokenProgress, step_s: float, now_s: float) -> None:
        if not (prefill := self._pending.pop(progress, None)):
            return
        self._clear_s = max(self._clear_s, now_s)
        # It waited for a step to end and for its own, in which any prompt sent until now may have had a part.
        expected_s, seen_s = self._ever_s - prefill.done_before_s, now_s - prefill.sent_s - 2 * step_s
        if prefill.cost_s >= max(_TIMEABLE_S, expected_s / 4):
            factor = self._factor(prefill.tenant)
            reading = max(1, factor * seen_s / expected_s)  # a prompt that was cached says nothing of the next
            self._factors[prefill.tenant] = factor + (reading - factor) * (_RISE if reading > factor else _FALL)

    def left(self, progress: TokenProgress, now_s: float, *, refused: bool) -> None:
        if (prefill := self._pending.pop(progress, None)) and not refused:  # the engine may go on with it
            self._clear_s = max(self._clear_s, prefill.due_s, now_s)

    def _factor(self, tenant: str) -> float:
        return min(self._factors.get(tenant, _UNTIMED_FACTOR), _LARGEST_FACTOR)

    def _pending_s(self) -> float:
        return sum(prefill.cost_s for prefill in self._pending.values())
