"""Finds the peaks of what a tenant asked of its seat, and from them the seat that would have taken every request.

Only the ledger sees the requests of all gateways. It gets them as they end, and so out of order, and keeps just enough
of the recent past to see which of them coincided.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import accumulate

from cluster.protocol.booking import Seat
from cluster.protocol.records import UsageRecord

_STEP_S = 10
_STEPS_PER_MINUTE = 7
"""Any 60 seconds lie within this many steps."""
_RECENT_STEPS = 90
"""A request is recorded when it ends, which is seldom more than a quarter of an hour after it came."""
_FEWEST_SPANS, _MOST_SPANS = 64, 4096
_CLOCK_ERROR_MS = 50
"""Gateways' clocks differ a little, so two requests that seem to overlap by less than this followed each other."""


@dataclass(frozen=True)
class SeatDemand:
    """The peaks of one seat's requests, overflowed ones too. The ledger's projection saves it by field name."""

    streams: int = 0
    prompt_tokens: int = 0
    input_per_minute: int = 0
    """The most uncached input that came within a minute."""
    recent_input: dict[int, int] = field(default_factory=dict)
    """The key is the number of steps from 1970 to the requests' arrival."""
    recent_spans: tuple[tuple[int, int, int], ...] = ()
    """Each of the latest requests would have held a seat's streams from one millisecond to another, and this many."""

    def with_runs(self, runs: Iterable[UsageRecord]) -> "SeatDemand":
        inputs, spans, longest = Counter(self.recent_input), list(self.recent_spans), self.prompt_tokens
        for at_ms, terms in ((int(1000 * run.at.timestamp()), run.terms) for run in runs if run.terms):
            inputs[at_ms // (1000 * _STEP_S)] += terms.prompt_tokens - terms.cached_tokens
            spans.append((at_ms, at_ms + max(1, terms.stream_ms - _CLOCK_ERROR_MS), terms.streams))
            longest = max(longest, terms.prompt_tokens)
        changes = sorted(change for start, end, streams in spans for change in ((start, streams), (end, -streams)))
        streams = max([self.streams, *accumulate(change for _, change in changes)])
        minutes = (sum(inputs[step - back] for back in range(_STEPS_PER_MINUTE)) for step in inputs)
        return SeatDemand(
            streams,
            longest,
            max([self.input_per_minute, *minutes]),
            dict(sorted(inputs.items())[-_RECENT_STEPS:]),
            tuple(spans[-min(_FEWEST_SPANS + 4 * streams, _MOST_SPANS) :]),
        )

    def covering(self, seat: Seat, context: int | None, *, lacked_streams: bool) -> Seat:
        """Returns the seat with each term raised as far as these requests needed, and none lowered.

        A seat saves up a minute of its input, so a budget that covers the busiest minute never runs out.
        """
        tokens = seat.prompt_tokens or 0
        if self.prompt_tokens > tokens:
            unit = 10 ** max(2, len(str(self.prompt_tokens)) - 2)
            tokens = (self.prompt_tokens // unit + 1) * unit  # The next prompt may be estimated a little longer.
        tokens = max(1, min(tokens, context or tokens))
        per_minute = max(self.input_per_minute, round(60 * (seat.input_tokens_per_s or 0)), 1) / tokens
        return replace(
            seat,
            streams=max(self.streams, seat.streams + lacked_streams),
            prompt_tokens=tokens,
            requests_per_minute=math.ceil(10 * per_minute) / 10,
        )
