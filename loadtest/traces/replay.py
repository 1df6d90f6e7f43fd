"""Says what each client sends and when, and keeps what it saw. It is the same on either clock."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from loadtest.scoring import StreamResult
from loadtest.traces.outcome import Outcome, SeatRequest
from loadtest.traces.workloads import SEATS, Workload
from loadtest.workload import Turn

FINISH_WITHIN_S = 120
"""After the end, spot work goes on for at most this long while the seats' last requests finish. Any others fail."""
_PAUSE_S = (2, 6)
"""A seat's client pauses for a time in this range before each request. A spot stream never pauses."""
_RETRY_S = 1
"""A spot stream sends a failed request again after this long, so that refusing long prompts gains nothing."""


class Replay:
    """One run's clients. Its user sends their requests, calls `end` in time, and lets them go on until `is_over`."""

    def __init__(self, workload: Workload, seed: int, promised_s: Sequence[float | None], spot_streams: int) -> None:
        """There is a seat for each of `promised_s`, the times to the first token. A bare engine promises none."""
        self._dealt, self._seed, self._promised_s = workload.deal(seed), seed, promised_s
        self.clients = [*range(len(promised_s)), *range(SEATS, SEATS + spot_streams)]
        self._sent: list[_Sent] = []
        self._counted = (0, 0)
        self._end_s = math.inf

    def turns(self, client: int) -> Iterator[tuple[float, Turn]]:
        """Yields how long to wait, and what to send then. The next is taken once that request has ended."""
        rng = random.Random(f"{self._seed} {client}")
        for turn in self._dealt[client]:
            yield rng.uniform(*_PAUSE_S) if client < SEATS else 0, turn
            while client >= SEATS and next(s for s in reversed(self._sent) if s.client == client).result.error:
                yield _RETRY_S, turn

    def begin(self, client: int, turn: Turn, now_s: float) -> StreamResult | None:
        """Returns the result that the request is to fill in, or None if the client is to stop."""
        if client < SEATS and now_s >= self._end_s:
            return None
        self._sent.append(_Sent(client, turn, result := StreamResult(now_s)))
        return result

    def end(self, now_s: float) -> None:
        """Counts the tokens so far. A prompt counts whole and once, if its first token has come."""
        begun = [sent for sent in self._sent if sent.result.tokens]
        self._counted = sum(sent.turn.prompt_tokens for sent in begun), sum(sent.result.tokens for sent in begun)
        self._end_s = now_s

    def is_over(self, now_s: float) -> bool:
        is_answered = all(sent.result.ended_s for sent in self._sent if sent.client < SEATS)
        return now_s >= self._end_s + (0 if is_answered else FINISH_WITHIN_S)

    def outcome(self, duration_s: float, now_s: float) -> Outcome:
        seats, spot = [], []
        for sent in self._sent:
            result = sent.result
            if sent.client < SEATS:
                result.error = result.error if result.ended_s else "unfinished"
                seats.append(SeatRequest(result, self._promised_s[sent.client]))
            elif result.sent_s < self._end_s:
                spot.append(result)
            result.ended_s = result.ended_s or now_s
        return Outcome(len(self._promised_s), seats, spot, duration_s, *self._counted)


def tenant(client: int) -> str:
    return f"seat-{client}" if client < SEATS else "spot"


@dataclass(frozen=True)
class _Sent:
    client: int
    turn: Turn
    result: StreamResult
