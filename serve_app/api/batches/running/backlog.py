"""Decides which of a batch's requests a gateway sends next, and what becomes of one that was refused."""

import heapq
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from cluster.common.errors import (
    Abandoned,
    Busy,
    Forbidden,
    NotFound,
    OutOfFunds,
    RateLimited,
    Refusal,
    Unauthenticated,
    Unavailable,
)
from cluster.protocol.batches import BatchStop
from serve_app.common.errors import status_of

_LONGEST_PAUSE_S, _LONGEST_DELAY_S = 30, 300
_MOST_STRIKES, _MOST_FAILURES = 2, 9
"""A request that replicas keep failing is given up soon if they answer others, and else after about four minutes."""
_MOST_CRASHERS = 3
CRASHES_ENGINES = BatchStop(
    status="failed",
    code="request_suspected",
    message=f"{_MOST_CRASHERS} of this batch's requests each crashed engines, so the rest were not run.",
)


@dataclass
class _Troubled:
    """What is known of a request that has been refused."""

    refusals: int = 0
    failures: int = 0
    strikes: int = 0
    """It has failed this often although another request was answered since it last did."""
    answers_seen: int | None = None
    alone_for: Literal["crashes", "money"] | None = None
    """Its neighbours may have been the cause, so it is next sent when none of them is open."""


class Backlog:
    def __init__(self, requests: int) -> None:
        self.open: set[int] = set()
        self.stop: BatchStop | None = None
        """The batch cannot go on, for this reason."""
        self._is_decided, self._is_own = bytearray(requests), bytearray(requests)
        self._untried = array("I")
        self._retries: list[tuple[float, int]] = []
        self._troubled: dict[int, _Troubled] = {}
        self._answers = self._crashers = self._pauses = 0
        self._paused_until_s = self._suspects_wait_s = 0.0

    def assign(self, share: Iterable[int], suspects_wait_s: float = 0) -> None:
        """Takes a new share of the batch, in the order in which it is to be sent."""
        self._is_own, self._suspects_wait_s = bytearray(len(self._is_own)), suspects_wait_s
        for number in (own := array("I", share)):
            self._is_own[number] = True
        taken = self.open | {number for _, number in self._retries}
        self._untried = array("I", (number for number in reversed(own) if number not in taken))

    def is_decided(self, number: int) -> bool:
        return bool(self._is_decided[number])

    def is_wanted(self, number: int) -> bool:
        """Tells whether the request is this gateway's, and has no result yet."""
        return bool(self._is_own[number] and not self._is_decided[number])

    def is_suspect(self, number: int) -> bool:
        return self._alone_for(number) == "crashes"

    @property
    def is_empty(self) -> bool:
        self._drop_unwanted()
        return not (self.open or self._untried or self._retries)

    def take(self, now_s: float) -> int | None:
        """Returns the request to send now, if there is one. It is open until `give_back` or `note_result`."""
        self._drop_unwanted()
        is_one_alone = len(self.open) == 1 and self._alone_for(*self.open)
        if self.stop or is_one_alone or now_s < self._paused_until_s:
            return None
        if self._retries and self._retries[0][0] <= now_s:
            if self.open and self._alone_for(self._retries[0][1]):
                return None
            _, number = heapq.heappop(self._retries)
        elif self._untried:
            number = self._untried.pop()
        else:
            return None
        self.open.add(number)
        return number

    def note_decided(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._is_decided[number] = True
            self._troubled.pop(number, None)

    def note_result(self, number: int, *, is_answer: bool) -> None:
        self.open.remove(number)
        self.note_decided([number])
        if is_answer:
            self._answers, self._pauses, self._paused_until_s = self._answers + 1, 0, 0

    def give_back(self, number: int, refusal: Refusal, now_s: float) -> bool:
        """Keeps a refused request for another try. It returns False if the refusal is to be the request's result."""
        troubled = self._troubled.setdefault(number, _Troubled())
        was_alone_for, delay_s = troubled.alone_for, float(min(2**troubled.refusals, _LONGEST_DELAY_S))
        if refusal.code == "request_suspected":
            if was_alone_for == "crashes":
                self._crashers += 1
                self.stop = self.stop or (CRASHES_ENGINES if self._crashers >= _MOST_CRASHERS else None)
                return False
            troubled.alone_for, delay_s = "crashes", self._suspects_wait_s
        elif isinstance(refusal, OutOfFunds) and refusal.headers.get("x-should-retry") != "true":
            if was_alone_for == "money":
                self.stop = BatchStop(status="failed", code=refusal.code, message=f"The money ran out. {refusal}")
            troubled.alone_for, delay_s = "money", 1
        elif _will_pass(refusal) or (status_of(refusal) >= 500 and self._may_fail_again(troubled)):
            troubled.refusals += 1
            self._pause(now_s)
        else:
            return False
        self.open.remove(number)
        heapq.heappush(self._retries, (now_s + delay_s, number))
        return True

    def _may_fail_again(self, troubled: _Troubled) -> bool:
        troubled.failures += 1
        troubled.strikes += troubled.answers_seen not in (None, self._answers)
        troubled.answers_seen = self._answers
        return troubled.strikes < _MOST_STRIKES and (troubled.failures < _MOST_FAILURES or bool(self._untried))

    def _pause(self, now_s: float) -> None:
        """Slows down while nothing is answered, so that an outage does not send the whole batch round and round."""
        if now_s >= self._paused_until_s:
            self._paused_until_s = now_s + min(2**self._pauses / 2, _LONGEST_PAUSE_S)
            self._pauses += 1

    def _alone_for(self, number: int) -> str | None:
        return troubled.alone_for if (troubled := self._troubled.get(number)) else None

    def _drop_unwanted(self) -> None:
        while self._untried and not self.is_wanted(self._untried[-1]):
            self._untried.pop()
        while self._retries and not self.is_wanted(self._retries[0][1]):
            heapq.heappop(self._retries)


def _will_pass(refusal: Refusal) -> bool:
    """A key that has ended stops the whole batch. So does a model that stays gone, or closed to the key."""
    if isinstance(refusal, NotFound | Forbidden):
        return refusal.param == "model"
    return isinstance(refusal, Abandoned | Busy | OutOfFunds | RateLimited | Unauthenticated | Unavailable)
