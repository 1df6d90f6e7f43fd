"""How often a run that was broken off is tried again. It may itself be what crashes the engines."""

from collections import OrderedDict
from collections.abc import Callable

from cluster.common.errors import ReplicaFailed
from cluster.protocol.snapshot import Replica

_MOST_UNANSWERED = 3
_MOST_CRASHES = 4
"""One more, so that streams outlast a prompt that crashes their engine. An engine is restarted five times."""
_MOST_BREAKS = 10
_BARRED_S = 600
_MOST_BARRED = 10_000


class Attempts:
    def __init__(self) -> None:
        self.breaks = 0
        self._crashed: set[tuple[str, int]] = set()
        self._has_answered = False

    def note_break(self, crashed: Replica | None, *, answered: bool) -> None:
        self.breaks += 1
        self._has_answered |= answered
        if crashed:
            self._crashed.add((crashed.id, crashed.generation))

    @property
    def is_suspect(self) -> bool:
        return len(self._crashed) >= (_MOST_CRASHES if self._has_answered else _MOST_UNANSWERED)

    @property
    def are_used_up(self) -> bool:
        return self.is_suspect or self.breaks >= (_MOST_BREAKS if self._has_answered else _MOST_UNANSWERED)


class Suspects:
    """Requests that are refused for a while, since their clients would send them again and again."""

    def __init__(self) -> None:
        self._until_s: OrderedDict[bytes, float] = OrderedDict()

    def add(self, identity: bytes, now_s: float) -> None:
        self._until_s[identity] = now_s + _BARRED_S
        if len(self._until_s) > _MOST_BARRED:
            self._until_s.popitem(last=False)

    def include(self, identify: Callable[[], bytes], now_s: float) -> bool:
        while self._until_s and next(iter(self._until_s.values())) <= now_s:
            self._until_s.popitem(last=False)
        return bool(self._until_s) and identify() in self._until_s


def suspected() -> ReplicaFailed:
    return ReplicaFailed(
        "request_suspected",
        "Engines crashed each time that this request ran, so it is refused for ten minutes. Tell the operator.",
        headers={"x-should-retry": "false"},
    )
