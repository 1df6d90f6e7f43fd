"""A window of time on whole devices."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

PendingState = Literal["scheduled", "loading", "verifying"]
FinalState = Literal["completed", "cancelled", "failed"]
BookingState = Literal[PendingState, "active", FinalState]


@dataclass(frozen=True)
class Booking:
    id: str
    tenant: str
    kind: Literal["gpu"]
    model: str
    devices: tuple[str, ...]
    hour_nanos: int
    """For all its devices, fixed when it was made."""
    made_at: datetime
    start: datetime
    end: datetime
    """Both move later by as long as it takes to become active."""
    state: BookingState = "scheduled"
    settled_nanos: int | None = None
    reason: str | None = None
    """Why it failed."""

    @property
    def is_live(self) -> bool:
        return self.settled_nanos is None

    @property
    def is_active(self) -> bool:
        return self.state == "active"
