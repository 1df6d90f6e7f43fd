"""Counts the requests that came through one gateway. Each is counted once, at its end, and never per token."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Literal, get_args

from cluster.common.metrics import Histogram, MetricSample
from cluster.protocol import records
from cluster.protocol.booking import OverflowReason
from cluster.protocol.records import Tier
from serve_app.common.errors import STATUSES
from serve_app.common.streams import TokenCount
from serve_app.scheduler.request import PreemptionCause, ScheduledRequest

Ending = Literal[records.Outcome, "busy", "refused"]
"""The values of the label `outcome`."""
InterruptionCause = Literal[PreemptionCause, "failure"]
FallbackReason = Literal["down", "full", "context"]
TIERS: tuple[Tier, ...] = get_args(Tier)

_WAIT_BOUNDS_S = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_SPEED_BOUNDS = (1, 5, 10, 15, 20, 30, 50, 75, 100, 150, 250, 500)


class _TierMetrics:
    """Counts the runs of one model and tier."""

    def __init__(self) -> None:
        self.endings = dict.fromkeys(get_args(Ending), 0)
        self.input_tokens = self.cached_tokens = self.output_tokens = self.met = self.missed = 0
        self.waits, self.first_tokens = Histogram(_WAIT_BOUNDS_S), Histogram(_WAIT_BOUNDS_S)
        self.speeds = Histogram(_SPEED_BOUNDS)

    def samples(self, model: str, tier: str) -> Iterator[MetricSample]:
        for ending, count in self.endings.items():
            yield MetricSample("requests_total", (model, tier, ending), count)
        yield MetricSample("tokens_total", (model, tier, "input"), self.input_tokens)
        yield MetricSample("tokens_total", (model, tier, "output"), self.output_tokens)
        yield MetricSample("cached_input_tokens_total", (model, tier), self.cached_tokens)
        if tier == "seat":
            yield MetricSample("seat_requests_total", (model, "met"), self.met)
            yield MetricSample("seat_requests_total", (model, "missed"), self.missed)
        if any(self.endings.values()):  # A histogram is many series, and most models see only one tier.
            yield MetricSample("queue_wait_seconds", (model, tier), self.waits.value())
            yield MetricSample("time_to_first_token_seconds", (model, tier), self.first_tokens.value())
            yield MetricSample("tokens_per_second", (model, tier), self.speeds.value())


class RequestMetrics:
    def __init__(self) -> None:
        self.errors: Counter[int] = Counter()
        """Errors are counted by HTTP status and not by code, since a code may be a provider's own."""
        self._interruptions: Counter[tuple[str, InterruptionCause]] = Counter()
        self._overflows: Counter[tuple[str, OverflowReason]] = Counter()
        self.fallbacks: Counter[tuple[str, FallbackReason]] = Counter()
        self._repeated_tokens: Counter[str] = Counter()
        self._by_tier: defaultdict[tuple[str, Tier], _TierMetrics] = defaultdict(_TierMetrics)

    def note_run(
        self, model: str, tier: Tier, ending: Ending, request: ScheduledRequest, count: TokenCount | None
    ) -> None:
        runs, progress = self._by_tier[model, tier], request.progress
        runs.endings[ending] += 1
        if request.replica:
            runs.waits.observe(request.granted_s - request.arrived_s)
        if count:
            runs.input_tokens += count.input_tokens
            runs.cached_tokens += count.billed_cached_tokens or 0
            runs.output_tokens += count.output_tokens
            self._repeated_tokens[model] += count.repeated_tokens
        if progress.first_s:
            runs.first_tokens.observe(progress.first_s - request.arrived_s)
        if speed := progress.tokens_per_s:
            runs.speeds.observe(speed)

    def note_interruption(self, model: str, cause: InterruptionCause) -> None:
        self._interruptions[model, cause] += 1

    def note_overflow(self, model: str, reason: OverflowReason) -> None:
        self._overflows[model, reason] += 1

    def note_seat(self, model: str, *, missed: bool) -> None:
        """Counts a run under a seat as having met or missed the seat's terms."""
        runs = self._by_tier[model, "seat"]
        runs.missed += missed
        runs.met += not missed

    def samples(self, models: Collection[str]) -> Iterator[MetricSample]:
        """Yields the samples of these models, and forgets the runs of all others.

        Zeros are included, because Prometheus sees no increase in a series that begins at one.
        """
        kept = {(model, tier): self._by_tier[model, tier] for model in models for tier in TIERS}
        self._by_tier = defaultdict(_TierMetrics, kept)
        for (model, tier), runs in kept.items():
            yield from runs.samples(model, tier)
        for model in models:
            yield MetricSample("repeated_prefill_tokens_total", (model,), self._repeated_tokens[model])
            for cause in get_args(InterruptionCause):
                yield MetricSample("interruptions_total", (model, cause), self._interruptions[model, cause])
            for cause in get_args(FallbackReason):
                yield MetricSample("fallbacks_total", (model, cause), self.fallbacks[model, cause])
            for reason in get_args(OverflowReason):
                yield MetricSample("seat_overflows_total", (model, reason), self._overflows[model, reason])
        yield from (MetricSample("request_errors_total", (str(status),), self.errors[status]) for status in STATUSES)
