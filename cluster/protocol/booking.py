"""What takes time on a device: a booking, or a block for maintenance."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from typing import ClassVar, Literal

BookingKind = Literal["gpu", "seat"]
Overflow = Literal["spot", "wait"]
PendingState = Literal["scheduled", "loading", "verifying"]
FinalState = Literal["completed", "cancelled", "failed"]
BookingState = Literal[PendingState, "active", FinalState]

DeviceSet = tuple[str, ...]
"""The ids of the devices that one replica runs on, in order."""

NEVER = datetime(9000, 1, 1, tzinfo=UTC)
"""The end of a drain. Windows can still be added to it."""


@dataclass(frozen=True)
class Seat:
    tokens_per_s: float
    streams: int = 1
    overflow: Overflow = "spot"
    batch: int = 0
    """The most streams with which its replica keeps that rate, by the profile that it was sold from."""
    input_tokens_per_s: float | None = None
    """Its allowance, for all its streams together. None for a seat that was sold without one."""


@dataclass(frozen=True)
class StartCheck:
    at: datetime
    result: Literal["passed", "inconclusive"]


@dataclass(frozen=True)
class Downtime:
    start: datetime
    end: datetime | None
    cause: str


@dataclass(frozen=True)
class Assignment:
    devices: DeviceSet
    start: datetime
    end: datetime


@dataclass(frozen=True, kw_only=True)
class Booking:
    id: str
    tenant: str
    model: str
    devices: DeviceSet
    seat: Seat | None = None
    keys: tuple[str, ...] = ()
    """The only keys that use it, if any are named."""
    lend: bool = False
    """Its tenant agrees that its whole devices serve spot work while it is idle."""
    hour_nanos: int
    """For all of it, fixed when it was made."""
    opening_nanos: int = 0
    """Paid once, for the allowance of input with which a seat begins."""
    made_at: datetime
    made_by: str
    """The id of a key."""
    capacity_version: int | None = None
    series: str | None = None

    booked_start: datetime
    duration: timedelta
    """As booked and extended. This is what its price buys."""
    start: datetime
    end: datetime
    floats: bool = False
    """It was booked for now, so its end moves later by as long as it takes to become active."""
    lead: timedelta = timedelta(0)
    """The changeover: how long before its start the devices are cleared and the model is loaded."""
    starts_engine: bool = False

    state: BookingState = "scheduled"
    is_prepared: bool = False
    """Its changeover has begun."""
    check: StartCheck | None = None
    """The model check that let it start."""
    lost_at_start: timedelta = timedelta(0)
    outages: tuple[Downtime, ...] = ()
    left: tuple[Assignment, ...] = ()
    """Where it was active before it came to `devices`."""
    missed: timedelta = timedelta(0)
    """The time of a seat's streams that went to requests which missed its terms."""
    settled_nanos: int | None = None
    settled_at: datetime | None = None
    reason: str | None = None
    """Why it failed."""

    @property
    def kind(self) -> BookingKind:
        return "seat" if self.seat else "gpu"

    @property
    def is_live(self) -> bool:
        return self.settled_nanos is None

    @property
    def is_active(self) -> bool:
        return self.state == "active"

    @property
    def is_down(self) -> bool:
        return bool(self.outages) and self.outages[-1].end is None

    @property
    def is_moving(self) -> bool:
        """It was moved while active, and has not been served since."""
        return bool(self.left) and self.is_down and self.outages[-1].start <= self.left[-1].end

    @property
    def assignments(self) -> tuple[Assignment, ...]:
        return (*self.left, Assignment(self.devices, self.left[-1].end if self.left else self.start, self.end))

    @property
    def booked_end(self) -> datetime:
        return self.booked_start + self.duration

    @property
    def taken_at(self) -> datetime:
        return self.left[-1].end if self.left else self.start - self.lead

    @property
    def share(self) -> Fraction:
        """Of each of its devices."""
        return Fraction(self.seat.streams, self.seat.batch) if self.seat else Fraction(1)

    def is_late(self, now: datetime) -> bool:
        """One that was warm at its start is given a moment, since the ledger looks only a few times a second."""
        was_warm = self.check is not None and self.check.at <= self.start
        return not self.is_active and now >= self.start + timedelta(seconds=was_warm)

    def extended(self, by: timedelta) -> "Booking":
        return replace(self, end=self.end + by, duration=self.duration + by)

    def moved(self, devices: DeviceSet, at: datetime) -> "Booking":
        """While active. Its time until then stays with the devices that it leaves."""
        here = self.assignments[-1]
        return replace(self, devices=devices, left=(*self.left, replace(here, end=max(at, here.start))))

    def can_move(self, now: datetime) -> bool:
        return self.state == "scheduled" and now < self.taken_at


@dataclass(frozen=True)
class DeviceBlock:
    """Devices that the operator has taken out of service: for a time, or in a drain until `NEVER`."""

    id: str
    devices: DeviceSet
    start: datetime
    end: datetime
    reason: str | None = None

    model: ClassVar[None] = None
    seat: ClassVar[None] = None

    @property
    def taken_at(self) -> datetime:
        return self.start


Claim = Booking | DeviceBlock
