"""Holds what the steps of one run share: the client's options, and what is known of the run so far."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from cluster.protocol import records
from cluster.protocol.callers import Caller
from cluster.protocol.snapshot import Route
from serve_app.common.request_record import RequestRecord
from serve_app.gateway.gateway import Gateway
from serve_app.metrics.request_metrics import FallbackReason
from serve_app.pipeline.handler import Demand, Handler
from serve_app.scheduler.request import SeatOverflow


class RunOptions(NamedTuple):
    """How the client wants its request to be run. Most of this comes from the x-slotbook headers."""

    run_id: str
    record: RequestRecord
    """The request's record, which already has the labels of its key and its headers."""
    timeout_s: float | None = None
    replica: str | None = None
    """The one replica to use, which only the operator may choose."""
    may_continue: bool = True
    """The answer may be preempted or interrupted, and then continued on any replica with the same weights."""
    booking: str | None = None
    """The one booking to run under."""
    in_background: bool = False
    """No client is waiting, so the request may stay in a queue for longer."""
    batch_deadline: datetime | None = None
    """The request is of the tier `batch`, and waits for room that nobody else wants until this time."""


@dataclass
class RunContext:
    """A run that has been authorised. The fields that have defaults are filled in as it goes on."""

    gateway: Gateway
    caller: Caller
    handler: Handler
    options: RunOptions
    route: Route
    """The model's replicas, bookings and prices, as they were when the run was authorised or fell back to it."""
    demand: Demand
    admitted_at: datetime

    limit_headers: dict[str, str] = field(default_factory=dict)
    """The headers tell the client what is left of its key's rate limits."""
    last_replica: str | None = None
    overflow: SeatOverflow | None = None
    """Why a seat did not take the run, as the client was last told."""
    fell_back_from: list[tuple[str, str]] = field(default_factory=list)
    """The run has left each of these models, for the code of its refusal, or else for being "full" or "down"."""
    fallback_reason: FallbackReason | None = None
    """Why the run is not with the model that its client asked for."""
    outcome: records.Outcome = "abandoned"
    """The outcome stays "abandoned" if the run's task is cancelled."""
    error: Exception | None = None
    result_sha256: str | None = None
    """The digest of a background run's stored result."""
