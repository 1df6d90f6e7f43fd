"""A clock that jumps from one event to the next."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any


class Clock:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._events: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = itertools.count()

    def after(self, seconds: float, action: Callable[..., object], *arguments: Any) -> None:
        heapq.heappush(self._events, (self.now_s + seconds, next(self._order), action, arguments))

    def run(self, seconds: float) -> None:
        until_s = self.now_s + seconds
        self.run_until(lambda: self._events[0][0] >= until_s)
        self.now_s = until_s

    def run_until(self, is_done: Callable[[], object] = lambda: False) -> None:
        """Runs events until `is_done` says so, or until there are no more."""
        while self._events and not is_done():
            self.now_s, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
