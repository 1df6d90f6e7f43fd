"""How long a replica has been asked for tokens without giving one, over however many requests."""

from dataclasses import dataclass, field


@dataclass
class Pulse:
    _waiters: dict[object, float] = field(default_factory=dict)
    """Since when each has waited."""
    _since_s: float = 0
    _earlier_s: float = 0
    """Waited by requests that have since given up. Clients often do, long before a stall is declared."""

    def expect_output(self, waiter: object, now_s: float) -> None:
        if not self._waiters:
            self._since_s = now_s
        self._waiters[waiter] = now_s

    def note_output(self, waiter: object, now_s: float) -> None:
        """Until it expects again it waits for its client, which says nothing of the replica."""
        self._waiters.pop(waiter, None)
        self._since_s, self._earlier_s = now_s, 0

    def gave_up(self, waiter: object, now_s: float) -> None:
        self._since_s, self._earlier_s = now_s, self.silent_s(now_s)
        self._waiters.pop(waiter, None)

    def waited_s(self, waiter: object, now_s: float) -> float:
        return now_s - self._waiters.get(waiter, now_s)

    def silent_s(self, now_s: float) -> float:
        return self._earlier_s + (now_s - self._since_s if self._waiters else 0)
