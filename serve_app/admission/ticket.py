"""One request's claim on a pool, from when it enters until it leaves."""

from dataclasses import dataclass, field
from typing import Literal

from cluster.booking.booking import Seat
from cluster.errors import Refusal
from cluster.ledger.messages import Hold, Replica
from serve_app.admission.progress import Progress
from serve_app.admission.pulse import Pulse
from serve_app.admission.speedometer import Speedometer

QueueReason = Literal[
    "none", "slots", "loading", "restarting", "seat_input", "seat_speed", "long_context", "kv_memory", "balance"
]

OWN = ""
"""The tenant of Slotbook's own requests. They go to one replica, ahead of every lane."""
OPERATOR = "(operator)"
"""The tenant of the operator's requests. They go to one replica, as spot work."""


@dataclass(eq=False)
class Ticket:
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
    only: str | None = None
    """The one replica that it may use."""
    avoid: frozenset[str] = frozenset()
    """Replicas that have failed it."""
    pays: bool = False
    """It came with no booking to cover it, so it takes a spot slot as gladly as a seat's."""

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
    hold: Hold | None = None
    """The booking under which they were."""
    progress: Progress = field(default_factory=Progress)
    pulse: Pulse = field(default_factory=Pulse)
    """Its replica's once it has one, as is the speedometer."""
    speedometer: Speedometer | None = None

    used: tuple[int, int] | None = None
    """Before it leaves: the tokens that the replica prefilled and generated for it, if that is known."""
    busy_s: float = 0
    """Once it has left: its part of the time for which its replica had tenants' work."""

    @property
    def seat(self) -> Seat | None:
        return self.hold.seat if self.hold else None

    def may_use(self, replica: Replica) -> bool:
        return self.only in (None, replica.id) and replica.id not in self.avoid

    def heard(self, tokens: int, now_s: float) -> None:
        """The replica has sent something, and by now so many tokens of the longest choice."""
        self.pulse.heard(self, now_s)
        if tokens > self.progress.tokens:
            if self.speedometer:
                self.speedometer.heard(self.progress, tokens, now_s)
            self.progress.advance(tokens, now_s)
