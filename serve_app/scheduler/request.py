"""A request as the scheduler sees it, and what is measured while its tokens arrive."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal, NamedTuple, Protocol

from cluster.common.errors import Refusal
from cluster.protocol.booking import OverflowReason, Seat
from cluster.protocol.records import Tier
from cluster.protocol.snapshot import PublishedBooking, Replica
from serve_app.scheduler.constants import BLOCKED_WRITE_S, PATIENCE_S

logger = logging.getLogger(__name__)

QueueReason = Literal[
    "none",
    "slots",
    "loading",
    "restarting",
    "unavailable",
    "seat_input",
    "seat_speed",
    "long_context",
    "kv_memory",
    "balance",
]
"""Says why a request had to wait. Clients see it in the header `x-slotbook-queue-reason`."""

PreemptionCause = Literal["lending", "booking", "drain", "batch"]
"""A booking takes back what it lent, a booking begins, the replica drains, or a batch's request gives way."""

INTERNAL_TENANT = ""
"""Slotbook's own checks and profiles run as this tenant. Each goes to one replica, ahead of every queue."""
OPERATOR_TENANT = "(operator)"
"""The operator's requests run as this tenant. Each goes to one replica, as spot work."""

_COPIED_FIELDS = (
    *("tenant", "slots", "arrived_s", "key", "weight", "input_tokens", "max_tokens", "conversation", "only_replica"),
    *("avoid", "only_booking", "can_continue", "weights_id", "is_resumed", "preemptions", "moves"),
    *("lora", "input_error", "prefix_hashes", "cache_key", "overflow", "keep_in_cluster", "deadline_s"),
    "untrusted_hosts",
)


class SeatOverflow(NamedTuple):
    """Says which seat did not take a request, and why."""

    booking: str
    reason: OverflowReason


class AwaitedReplica(NamedTuple):
    """Names the replica that has a request's prefix cached, and the time that another would take to read it."""

    replica: str | None
    """It is None if the pool has no other, so that the request only passes up the free slots of other nodes."""
    reading_s: float

    def worth_s(self, streams: int) -> float:
        """Returns how long to pass up a slot beside this many streams, all of which the reading would hold up."""
        return min(self.reading_s * (1 + streams), PATIENCE_S)


@dataclass(eq=False, slots=True)
class TokenProgress:
    """Measures how fast one request's tokens come, leaving out the time for which its own client holds it up."""

    tokens: int = 0
    """The request's longest choice has this many tokens so far."""
    first_tokens: int = 0
    """This many tokens came in the first chunk. They do not count toward the speed."""
    first_s: float = 0
    last_s: float = 0
    is_done: bool = False
    writing_since_s: float | None = None
    """When the current write to the client began. The relay sets it, and `written` clears it."""
    held_s: float = 0
    """Finished writes have waited this long for the client."""
    pace: float = math.inf
    """The client is given at most this many tokens a second."""

    def advance(self, tokens: int, now_s: float) -> None:
        if not self.tokens:
            self.first_tokens, self.first_s = tokens, now_s
        self.tokens, self.last_s = tokens, now_s

    def finish(self, counted: int) -> None:
        """Takes the final count, since a replica without running counts may have put several tokens in a chunk."""
        self.tokens, self.is_done = max(self.tokens, counted), True

    def stop(self, tokens_per_s: float, now_s: float) -> None:
        """Ends the measurement. A request that leaves while its next token is overdue was slow until then."""
        if self.tokens and not self.is_done and self.due_in_s(tokens_per_s, now_s) < 0:
            self.last_s = now_s

    def written(self, now_s: float) -> None:
        """Records that a write to the client has ended."""
        self.held_s, self.writing_since_s = self.held_up_s(now_s), None

    def held_up_s(self, now_s: float) -> float:
        """Returns how long writes have waited for the client, including one that is still waiting."""
        writing_s = 0 if self.writing_since_s is None else now_s - self.writing_since_s
        return self.held_s + (writing_s if writing_s > BLOCKED_WRITE_S else 0)

    def due_in_s(self, tokens_per_s: float, now_s: float) -> float:
        """Returns how soon the next token must come for the request to have had this speed so far."""
        spent_s = now_s - self.first_s - self.held_up_s(now_s) if self.tokens else 0
        return (self.tokens - self.first_tokens + 1) / tokens_per_s - spent_s

    @property
    def tokens_per_s(self) -> float | None:
        """The speed is measured from the first token to the last, so it is None until two chunks have come."""
        spent_s = self.last_s - self.first_s - self.held_s
        return min(self.pace, (self.tokens - self.first_tokens) / spent_s) if spent_s > 0 else None


@dataclass
class StallDetector:
    """Measures how long one replica has been asked for tokens without giving any, over however many requests."""

    _waiting_since_s: dict[object, float] = field(default_factory=dict)
    _since_s: float = 0
    _earlier_s: float = 0
    """Requests that have since left waited this long. Clients often give up long before a stall is declared."""

    def expect_output(self, request: object, now_s: float) -> None:
        if not self._waiting_since_s:
            self._since_s = now_s
        self._waiting_since_s[request] = now_s

    def note_output(self, request: object, now_s: float) -> None:
        """Ends the silence. Until it expects output again, the request waits for its client and not the replica."""
        self._waiting_since_s.pop(request, None)
        self.note_progress(now_s)

    def note_progress(self, now_s: float) -> None:
        self._since_s, self._earlier_s = now_s, 0

    def note_left(self, request: object, now_s: float) -> None:
        self._since_s, self._earlier_s = now_s, self.silent_s(now_s)
        self._waiting_since_s.pop(request, None)

    def waited_s(self, request: object, now_s: float) -> float:
        return now_s - self._waiting_since_s.get(request, now_s)

    def silent_s(self, now_s: float) -> float:
        return self._earlier_s + (now_s - self._since_s if self._waiting_since_s else 0)


class TokenObserver(Protocol):
    """A running request reports to this part of its replica's `LatencyEstimator`."""

    def note_output(self, request: "ScheduledRequest", tokens: int, now_s: float) -> None: ...


@dataclass(eq=False, slots=True)
class ScheduledRequest:
    """One request's claim on a pool's slots, from when it enters the pool until it leaves.

    It is waiting until the scheduler sets either `replica` or `refusal`. A run that is preempted, broken off or moved
    to another node enters again as a `fresh_copy`, so each attempt of a run has its own ScheduledRequest.
    """

    # The pipeline sets these before the request enters a pool.
    tenant: str
    slots: int
    arrived_s: float
    key: str = ""
    weight: float = 1
    """A tenant's share of spot tokens is in proportion to its weight."""
    input_tokens: int = 0
    input_error: float = 0
    """The true count may differ from `input_tokens` by this share of it."""
    prefix_hashes: tuple[int, ...] = ()
    """The prompt is cut into equal blocks, and each has a hash of the tenant and of all the text up to its end."""
    max_tokens: int | None = None
    """Each of the request's slots generates at most this many tokens."""
    conversation: int | None = None
    """A tenant's requests that begin alike have the same hash here, as do the turns of one conversation."""
    cache_key: int | None = None
    """A hash of the tenant and of the request's `prompt_cache_key`, if it gave one."""
    only_replica: str | None = None
    """If this is set, the request may use no other replica."""
    only_booking: str | None = None
    """If this is set, the request may use no other booking."""
    avoid: frozenset[str] = frozenset()
    """The request must not use these replicas, because they have failed it or cannot honour one of its fields."""
    pays_per_token: bool = False
    """No booking covered the request when it came, so it takes a spot slot as gladly as a seat's."""
    can_continue: bool = False
    """The answer can be stopped, and continued faithfully by a later attempt."""
    weights_id: str | None = None
    """If the request continues an answer, these are the model weights that began it."""
    lora: str | None = None
    """The key of the LoRA adapter that the request is for."""
    is_resumed: bool = False
    """An earlier attempt was preempted or broken off, so this one goes first.

    It counts as having arrived as long ago as the run has waited since the first interruption.
    """
    preemptions: int = 0
    """The run has given back borrowed or idle capacity this many times."""
    keep_in_cluster: bool = False
    untrusted_hosts: bool = False
    """The tenant has opted in to them."""
    deadline_s: float | None = None
    """A request of the tier `batch` has its batch's deadline, and no other has one."""

    # The router and the scheduler set these while it waits.
    entered_s: float = 0
    """The request entered its present pool at this time."""
    moves: int = 0
    """The request has left one gateway's queue for another's this many times."""
    home_node: str | None = None
    """Gateways look for the prefix of this long prompt on this node, until they hear that it has run on another."""
    is_long: bool = False
    """The prompt is in the model's long-context class."""
    awaited: AwaitedReplica | None = None
    overflow: SeatOverflow | None = None
    """`Pool.covers` sets this if the request's seat does not take it. It may yet get a stream that comes free."""
    reason: QueueReason = "none"
    refusal: Refusal | None = None

    # These are set once it has slots.
    granted_s: float = 0
    replica: Replica | None = None
    """The replica as it was when the slots were granted."""
    booking: PublishedBooking | None = None
    """The slots were granted under this booking. It is None for work that is paid for per token."""
    stream_of: PublishedBooking | None = None
    """The slots count as this booking's. A request that overflowed may use its seat's idle stream, and still pay."""
    expected_cached_tokens: int = 0
    """This much of the prompt is predicted to be cached. The time of the first token may correct it."""
    likely_cached_tokens: int = 0
    """This is the same prediction, but only from a replica that has reported hits, so that it may be billed."""
    charged_input: int = 0
    """This much has been taken from the seat's budget of uncached input."""
    may_restart: bool = False
    """The request may be preempted until its answer begins, even if it could not be continued after that."""
    may_borrow: bool = False
    """The request may use an idle booking's capacity, and be preempted when the booking wants that back."""
    preempted_for: PreemptionCause | None = None
    """Why the scheduler has taken the slots back, if it has."""
    progress: TokenProgress = field(default_factory=TokenProgress)
    stall_detector: StallDetector = field(default_factory=StallDetector)
    """The replica's detector replaces this one when the slots are granted."""
    latency_estimator: TokenObserver | None = None
    """Only a replica with seats has one."""

    # These are set as it leaves.
    used: tuple[int, int] | None = None
    """The caller sets the tokens that the replica prefilled and generated for this attempt, if it knows them."""
    cached_tokens: int | None = None
    """The caller sets how much of the prompt the replica found in its prefix cache, if the replica said."""
    busy_s: float = 0
    """The pool sets the request's part of the time for which its replica had tenants' work."""

    @property
    def is_batch(self) -> bool:
        return self.deadline_s is not None

    @property
    def seat(self) -> Seat | None:
        """This seat's promises apply. A batch's request is free under a seat, and is promised nothing."""
        return self.booking.seat if self.booking and self.deadline_s is None else None

    @property
    def tier(self) -> Tier:
        return self.tier_under(self.booking)

    def tier_under(self, booking: PublishedBooking | None) -> Tier:
        if self.is_batch:
            return "batch"
        return ("seat" if booking.seat else "gpu") if booking else "spot"

    @property
    def granted_replica(self) -> Replica:
        """Returns the replica, for callers which know that the request has one."""
        assert self.replica is not None
        return self.replica

    @property
    def affinity(self) -> int | None:
        """Requests with the same number go to the same replica while that has capacity."""
        return self.cache_key or self.conversation

    @property
    def awaited_replica(self) -> str | None:
        return self.awaited.replica if self.awaited else None

    @property
    def is_decided(self) -> bool:
        return bool(self.replica or self.refusal)

    @property
    def is_preemptible(self) -> bool:
        """The request is running, and could be stopped and continued elsewhere."""
        is_running = not self.preempted_for and self.replica is not None
        return self.can_continue and is_running and self.granted_replica.weights_id is not None

    @property
    def counted_input(self) -> int:
        """This much input counts against the tenant's fair share or seat allowance. A repeated prefill does not."""
        return 0 if self.is_resumed else self.input_tokens

    @property
    def context_tokens(self) -> int:
        return self.input_tokens + self.slots * self.progress.tokens

    @property
    def used_so_far(self) -> tuple[int, int]:
        """Estimates `used` for an attempt that ends before its answer does."""
        has_begun = self.progress.tokens or self.preempted_for
        return (self.counted_input, self.slots * self.progress.tokens) if has_begun else (0, 0)

    def as_dict(self) -> dict[str, Any]:
        return dict(zip(self.__slots__, _ALL_FIELDS(self), strict=True))

    def fresh_copy(self, **changes: Any) -> "ScheduledRequest":
        """Returns a request that asks for the same as this one, and has not entered a pool."""
        return ScheduledRequest(**{name: getattr(self, name) for name in _COPIED_FIELDS} | changes)

    def refuse(self, refusal: Refusal | None) -> None:
        """Records the refusal, unless there is an earlier one."""
        self.refusal = self.refusal or refusal

    @property
    def is_opted_in(self) -> bool:
        """The request may go to an untrusted host. None of those is given an adapter."""
        return self.untrusted_hosts and not self.lora

    def may_reach(self, replica: Replica) -> bool:
        if replica.host and not replica.host.trusted:
            return self.is_opted_in
        return not (self.keep_in_cluster and replica.is_outside)

    def may_use(self, replica: Replica) -> bool:
        if self.lora and self.lora not in replica.loras:
            return False
        is_allowed = self.only_replica in (None, replica.id) and replica.id not in self.avoid
        return (
            is_allowed and self.may_reach(replica) and (self.weights_id is None or replica.continues(self.weights_id))
        )

    def note_output(self, tokens: int, now_s: float) -> None:
        """Records that the replica has sent something, and that the longest choice has this many tokens by now."""
        self.stall_detector.note_output(self, now_s)
        self.may_restart &= self.may_borrow
        if tokens > self.progress.tokens:
            if self.latency_estimator:
                self.latency_estimator.note_output(self, tokens, now_s)
            self.progress.advance(tokens, now_s)


_ALL_FIELDS = attrgetter(*ScheduledRequest.__slots__)


class isolated:
    """Keeps a bug in scheduling from spreading beyond the requests that met it: it logs the exception and calls `end`.

    Whoever runs the scheduler does so for everyone, so the exception would otherwise reach another request or a loop.
    `end` releases nothing: a request that is ended gives back its own slots and holds, as after any refusal.
    Each request passes through several of these, so it is a class, which is quicker than a generator.
    """

    def __init__(self, end: Callable[[Refusal], None]) -> None:
        self._end = end

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        logger.error("Scheduling failed", exc_info=error)
        message = "Slotbook failed to schedule this request. The gateway's log has the cause."
        try:
            self._end(Refusal("internal_error", message))
        except Exception:
            logger.exception("What failed to be scheduled could not be ended")
        return True
