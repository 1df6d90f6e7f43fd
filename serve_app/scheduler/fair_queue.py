"""Waiting spot work. The tenant that has been served the fewest tokens, for its weight, goes next."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from cluster.common.errors import Busy
from serve_app.scheduler.request import ScheduledRequest

_ROUNDS_SAVED = 2
"""A tenant that is using less than its share saves up no more than this many turns of every running request."""


class _Line(NamedTuple):
    """A line holds one tenant's requests that can wait for the same things, in the order in which they came."""

    tenant: str
    is_long: bool
    only_replica: str | None
    avoid: frozenset[str]
    is_resumed: bool
    may_borrow: bool
    weights: str | None


class FairQueue:
    def __init__(self) -> None:
        self._lines: dict[_Line, deque[ScheduledRequest]] = {}
        self._line_of: dict[ScheduledRequest, _Line] = {}
        """Each ticket's key is copied when it is added, so that no change to the ticket can lose it in the queue."""
        self._waiting: Counter[str] = Counter()
        """By tenant. Those that are resumed have no place to lose, and are not counted."""
        self._running: dict[str, set[ScheduledRequest]] = defaultdict(set)
        self._served: dict[str, float] = defaultdict(float)
        self._front = 0.0
        """The most that any tenant had been served when its turn came."""
        self._usual_tokens = 0.0

    def __bool__(self) -> bool:
        return bool(self._lines)

    def __iter__(self) -> Iterator[ScheduledRequest]:
        return (request for line in self._lines.values() for request in line)

    def heads(self) -> list[ScheduledRequest]:
        """In the order of their turns, those that are resumed first."""
        heads = [line[0] for line in self._lines.values()]
        served = {name: self._so_far(name) for name in self._waiting} if len(self._waiting) > 1 else {}
        return sorted(
            heads, key=lambda request: (not request.is_resumed, served.get(request.tenant, 0), request.arrived_s)
        )

    def arrive(self, request: ScheduledRequest) -> None:
        """Time away earns nothing, or a tenant could save up and then keep everyone else out."""
        saved = 0.0
        if self._running[request.tenant] or request.tenant in self._waiting:
            saved = _ROUNDS_SAVED * self._usual_tokens * sum(map(len, self._running.values())) / request.weight
        self._served[request.tenant] = max(self._served[request.tenant], self._front - saved)

    def add(self, request: ScheduledRequest) -> None:
        line = self._line_of[request] = _Line._make(getattr(request, field) for field in _Line._fields)
        self._lines.setdefault(line, deque()).append(request)
        if not line.is_resumed:
            self._waiting[line.tenant] += 1

    def remove(self, request: ScheduledRequest) -> None:
        if line := self._line_of.pop(request, None):
            self._lines[line].remove(request)
            self._waiting -= Counter({line.tenant: not line.is_resumed})
            if not self._lines[line]:
                del self._lines[line]

    def excess(self, newest: ScheduledRequest, most: int, most_each: int | None, model: str) -> ScheduledRequest | None:
        """The request to refuse, if any. A full queue loses the newest of the tenant that has the most in it."""
        if most_each is not None and self._waiting[newest.tenant] > most_each:
            newest.refusal = queue_full(model, f"your {most_each} places in its queue are taken")
            return newest
        if self._waiting.total() <= most:
            return None
        greediest = max(self._waiting, key=lambda tenant: (self._waiting[tenant], tenant == newest.tenant))
        lasts = (queue[-1] for line, queue in self._lines.items() if line.tenant == greediest and not line.is_resumed)
        loser = newest if greediest == newest.tenant else max(lasts, key=lambda request: request.arrived_s)
        loser.refusal = queue_full(model, f"its queue of {most} is full")
        return loser

    def began(self, request: ScheduledRequest) -> None:
        self._front = max(self._front, self._served[request.tenant])
        self._served[request.tenant] += request.own_input / request.weight
        self._running[request.tenant].add(request)

    def ended(self, request: ScheduledRequest) -> None:
        if request in self._running.get(request.tenant, ()):
            self._running[request.tenant].remove(request)
            tokens = sum(request.used) if request.used else request.own_input
            self._served[request.tenant] += (tokens - request.own_input) / request.weight
            self._usual_tokens += (tokens - self._usual_tokens) / 8

    def _so_far(self, tenant: str) -> float:
        return self._served[tenant] + sum(t.progress.tokens * t.slots / t.weight for t in self._running[tenant])


def queue_full(model: str, cause: str) -> Busy:
    return Busy("queue_full", f"No slot of {model} is free, and {cause}. Try again shortly.")
