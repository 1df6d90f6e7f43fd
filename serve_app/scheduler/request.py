"""One request's claim on a pool, from when it enters until it leaves."""

from dataclasses import dataclass, field
from typing import Any, Literal

from cluster.common.errors import Refusal
from cluster.protocol.booking import Seat
from cluster.protocol.records import Tier
from cluster.protocol.snapshot import BookingHold, Replica
from serve_app.scheduler.progress import TokenProgress
from serve_app.scheduler.pulse import Pulse
from serve_app.scheduler.speedometer import Speedometer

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
PreemptionCause = Literal["lending", "booking", "drain"]

INTERNAL_TENANT = ""
"""The tenant of Slotbook's own requests. They go to one replica, ahead of every lane."""
OPERATOR_TENANT = "(operator)"
"""The tenant of the operator's requests. They go to one replica, as spot work."""

_TERMS = (
    *(
        "tenant",
        "slots",
        "arrived_s",
        "key",
        "weight",
        "input_tokens",
        "max_tokens",
        "conversation",
        "only_replica",
        "avoid",
    ),
    *("booking", "can_continue", "weights", "is_resumed", "preemptions", "moves"),
)


@dataclass(eq=False)
class ScheduledRequest:
    tenant: str
    slots: int
    arrived_s: float
    key: str = ""
    weight: float = 1
    input_tokens: int = 0
    """An estimate."""
    max_tokens: int | None = None
    """For each of its slots."""
    conversation: int | None = None
    """The same for requests that begin alike."""
    only_replica: str | None = None
    """The one replica that it may use."""
    booking: str | None = None
    """The one booking that it may use."""
    avoid: frozenset[str] = frozenset()
    """Replicas that have failed it."""
    pays_per_token: bool = False
    """It came with no booking to cover it, so it takes a spot slot as gladly as a seat's."""
    can_continue: bool = False
    """It can be stopped, and continued faithfully."""
    weights: str | None = None
    """Those that began its answer, if it continues one."""
    is_resumed: bool = False
    """It was paused or broken off, and goes first. It counts as having arrived as long ago as it has waited since."""
    preemptions: int = 0
    """How often it has given back room that was lent."""

    entered_s: float = 0
    """Into the pool that it is now in."""
    moves: int = 0
    """How often it has left one gateway's queue for another's."""
    is_long: bool = False
    is_owed: bool = False
    """It was within a seat's terms, and still had to wait."""
    reason: QueueReason = "none"
    refusal: Refusal | None = None

    granted_s: float = 0
    replica: Replica | None = None
    """As it was when the slots were granted."""
    hold: BookingHold | None = None
    """The booking under which they were."""
    may_borrow: bool = False
    """It may be paused for a booking that had lent its room."""
    preempted_for: PreemptionCause | None = None
    """Its slots were taken back."""
    progress: TokenProgress = field(default_factory=TokenProgress)
    stall_detector: Pulse = field(default_factory=Pulse)
    """Its replica's once it has one, as is the speedometer."""
    latency_estimator: Speedometer | None = None

    used: tuple[int, int] | None = None
    """Before it leaves: the tokens that the replica prefilled and generated for it, if that is known."""
    busy_s: float = 0
    """Once it has left: its part of the time for which its replica had tenants' work."""

    @property
    def seat(self) -> Seat | None:
        return self.hold.seat if self.hold else None

    @property
    def tier(self) -> Tier:
        return ("seat" if self.seat else "gpu") if self.hold else "spot"

    @property
    def granted(self) -> Replica:
        assert self.replica is not None
        return self.replica

    @property
    def is_decided(self) -> bool:
        return bool(self.replica or self.refusal)

    @property
    def is_preemptible(self) -> bool:
        """It is running, and could be paused and continued elsewhere."""
        return (
            self.can_continue
            and not self.preempted_for
            and self.replica is not None
            and self.replica.weights is not None
        )

    @property
    def own_input(self) -> int:
        """What counts against its tenant's share or allowance."""
        return 0 if self.is_resumed else self.input_tokens

    @property
    def context_tokens(self) -> int:
        return self.input_tokens + self.slots * self.progress.tokens

    @property
    def used_so_far(self) -> tuple[int, int]:
        return (
            (self.own_input, self.slots * self.progress.tokens)
            if self.progress.tokens or self.preempted_for
            else (0, 0)
        )

    def fresh_copy(self, **changes: Any) -> "ScheduledRequest":
        """To enter a pool afresh."""
        return ScheduledRequest(**{name: getattr(self, name) for name in _TERMS} | changes)

    def refuse(self, refusal: Refusal | None) -> None:
        """The first refusal stands."""
        self.refusal = self.refusal or refusal

    def may_use(self, replica: Replica) -> bool:
        is_allowed = self.only_replica in (None, replica.id) and replica.id not in self.avoid
        return is_allowed and (self.weights is None or replica.continues(self.weights))

    def note_output(self, tokens: int, now_s: float) -> None:
        """The replica has sent something, and by now so many tokens of the longest choice."""
        self.stall_detector.note_output(self, now_s)
        if tokens > self.progress.tokens:
            if self.latency_estimator:
                self.latency_estimator.note_output(self.progress, tokens, now_s)
            self.progress.advance(tokens, now_s)
