"""Defines the two things that take time on a device: a booking, and a block for maintenance.

The ledger's projection saves these classes by the names of their fields, so the fields cannot be renamed.
"""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from typing import ClassVar, Literal, Self

ModelBookingKind = Literal["gpu", "seat"]
BookingKind = Literal[ModelBookingKind, "bare"]
Overflow = Literal["spot", "wait"]
"""A request beyond a seat's streams either runs as a spot request or waits for one of the streams."""
OverflowReason = Literal["streams", "prompt_tokens", "requests_per_minute", "unavailable"]
"""A seat did not take a request because it exceeded the term of this name, or because the seat was down."""
PendingState = Literal["scheduled", "loading", "verifying"]
FinalState = Literal["completed", "cancelled", "failed"]
BookingState = Literal[PendingState, "active", FinalState]

DeviceSet = tuple[str, ...]
"""The ids of the devices that one replica runs on, in order."""

NEVER = datetime(9000, 1, 1, tzinfo=UTC)
"""A drain ends at this time. It is far away, yet a duration can still be added to it."""
NO_MODEL = ""
"""A bare booking has this in place of a model's name. No model can have it, and the API shows it as null."""
CLEANUP = timedelta(seconds=15)
"""After a bare booking's grace period, its processes have this long to be killed and their memory to come back."""


@dataclass(frozen=True)
class Seat:
    """A guaranteed speed, for a number of concurrent streams, on a replica that others share."""

    tokens_per_s: float
    """Each stream is promised this rate of output."""
    streams: int = 1
    overflow: Overflow = "spot"
    batch: int = 0
    """The replica keeps that rate with at most this many streams, according to the profile at the time of sale."""
    input_tokens_per_s: float | None = None
    """All its streams together may send input at this rate. It is None for a seat sold without an allowance."""
    prompt_tokens: int | None = None
    """The seat covers prompts up to this length. It is None for a seat sold without a size, and so is all below."""
    requests_per_minute: float | None = None
    """All its streams together may send this many prompts of that length with nothing cached, or more shorter ones."""
    first_token_s: float | None = None
    """A request within these terms is promised its first token within this time."""
    share: float | None = None
    """The seat takes this part of its replica, according to the step model at the time of sale."""

    @property
    def replica_share(self) -> Fraction:
        """Returns the part of its replica that the seat takes. One without a size takes its part of the batch."""
        return Fraction(str(self.share)) if self.share else Fraction(self.streams, self.batch)


@dataclass(frozen=True)
class BareTerms:
    """The terms of a booking of devices with no model, on which its tenant runs its own programs."""

    nodes: int
    """Its devices are on at most this many nodes, wherever it is moved."""
    grace: timedelta
    """Its processes may take this long after its end to stop."""
    notice: timedelta
    """Its tenant is warned this long before its end, and before it is released for being idle."""
    idle_after: timedelta | None = None
    """The warning of a release comes once all its devices have been idle for this long. With None it never does."""

    @property
    def tail(self) -> timedelta:
        """Returns how long after its end its devices can be nobody else's."""
        return self.grace + CLEANUP


@dataclass(frozen=True)
class Waited:
    """Says which entry of the waitlist a booking came from."""

    entry: str
    key: str
    """This key made the entry. The booking is its own, although the ledger made that."""
    no_fee_until: datetime | None = None
    """Its tenant did not know when it would be booked, and so may cancel it with no fee until this time."""


@dataclass(frozen=True)
class EngineSize:
    """What an engine can hold, or must hold for the bookings that were sold on it. A 0 demands nothing."""

    context: int = 0
    slots: int = 0
    kv_tokens: int = 0

    def covers(self, other: Self) -> bool:
        return self.context >= other.context and self.slots >= other.slots and self.kv_tokens >= other.kv_tokens


@dataclass(frozen=True)
class StartCheck:
    """The result of the model check that allowed a booking to start."""

    at: datetime
    result: Literal["passed", "inconclusive"]


@dataclass(frozen=True)
class Downtime:
    """A time for which an active booking was not served, and is not charged. `end` is None while it lasts."""

    start: datetime
    end: datetime | None
    cause: str


@dataclass(frozen=True)
class Assignment:
    """The devices that a booking had for one part of its time. A booking that was moved has several."""

    devices: DeviceSet
    start: datetime
    end: datetime
    missed: timedelta = timedelta(0)
    """This part of a seat's missed stream time is of requests that came while it had these devices."""


@dataclass(frozen=True, kw_only=True)
class Booking:
    """A tenant's claim for a window of time: to a model on whole devices, to a seat, or to bare devices.

    It goes from `scheduled` through `loading` and `verifying` to `active`, and ends in one of the final states.
    """

    id: str
    tenant: str
    model: str
    devices: DeviceSet
    seat: Seat | None = None
    """The terms of the seat, or None for a booking of whole devices."""
    bare: BareTerms | None = None
    """A bare booking has these terms, and `NO_MODEL` as its model."""
    context: int | None = None
    slots: int | None = None
    """Its engine has at least this context and these slots. With None it has what the configuration says, or the
    defaults of 4,096 and 4."""
    keys: tuple[str, ...] = ()
    """If any keys are named here, only they may use the booking. A member's id names all that member's keys."""
    lend: bool = False
    """The tenant agrees that its whole devices may serve spot requests while it leaves them idle."""
    hour_nanos: int
    """The price of an hour of the whole booking. It is fixed when the booking is made."""
    opening_nanos: int = 0
    """The one-off price of the allowance of input with which a seat begins."""
    made_at: datetime
    made_by: str
    """The id of the key that made the booking."""
    member: str | None = None
    """That key belongs to this member of the tenant."""
    capacity_version: int | None = None
    """The booking was sold under this version of the capacity limits."""
    series: str | None = None
    """The occurrences of a repeating booking share this id."""
    waited: Waited | None = None

    booked_start: datetime
    duration: timedelta
    """The time that was booked, with any extensions. It is what the price buys."""
    start: datetime
    """The paid time runs from `start` to `end`. They differ from what was booked if it starts late or ends early."""
    end: datetime
    floats: bool = False
    """The booking was made to start at once, so its end moves later by as long as it takes to become active."""
    lead: timedelta = timedelta(0)
    """The changeover begins this long before the start: the devices are cleared and the model is loaded."""
    starts_engine: bool = False
    """The booking needs a new engine, which counts against the limit on engine starts."""
    wakes_engine: bool = False
    """The changeover allows only the time to wake the engine that sleeps on the device, which is therefore kept."""

    state: BookingState = "scheduled"
    is_prepared: bool = False
    """The changeover has begun."""
    check: StartCheck | None = None
    lost_at_start: timedelta = timedelta(0)
    """The booked time that was lost to a late start. It is not charged."""
    outages: tuple[Downtime, ...] = ()
    left: tuple[Assignment, ...] = ()
    """The booking was active on these devices before it was moved to `devices`."""
    missed: timedelta = timedelta(0)
    """The stream time of requests that missed the seat's terms. It is credited."""
    settled_nanos: int | None = None
    """The final charge. It is None until the booking has ended."""
    settled_at: datetime | None = None
    reason: str | None = None
    """Says why Slotbook ended the booking early, if it did."""
    release_at: datetime | None = None
    """A bare booking whose devices are idle has been warned that it ends at this time unless they are used."""

    @property
    def kind(self) -> BookingKind:
        return "seat" if self.seat else "bare" if self.bare else "gpu"

    @property
    def is_live(self) -> bool:
        """A booking is live from its sale until it ends, whether or not it has started."""
        return self.settled_nanos is None

    @property
    def is_active(self) -> bool:
        return self.state == "active"

    @property
    def is_down(self) -> bool:
        return bool(self.outages) and self.outages[-1].end is None

    @property
    def is_moving(self) -> bool:
        """Says whether the booking was moved while active, and has not been served since."""
        return bool(self.left) and self.is_down and self.outages[-1].start <= self.left[-1].end

    @property
    def has_its_engine(self) -> bool:
        """Says whether the booking has begun on its present devices, so that their engine must stay."""
        return self.is_active and not self.is_moving

    @property
    def assignments(self) -> tuple[Assignment, ...]:
        """Returns every assignment in order of time, ending with the current one."""
        missed = self.missed - sum((one.missed for one in self.left), timedelta(0))
        return (*self.left, Assignment(self.devices, self.left[-1].end if self.left else self.start, self.end, missed))

    @property
    def booked_end(self) -> datetime:
        return self.booked_start + self.duration

    @property
    def taken_at(self) -> datetime:
        """Returns the time from which the booking occupies its current devices, including the changeover."""
        return self.left[-1].end if self.left else self.start - self.lead

    @property
    def freed_at(self) -> datetime:
        """Returns the time until which the booking occupies its devices, including a bare one's grace period."""
        return self.end + self.bare.tail if self.bare else self.end

    @property
    def share(self) -> Fraction:
        """Returns the part of each of its devices that the booking takes."""
        return self.seat.replica_share if self.seat else Fraction(1)

    def is_late(self, now: datetime) -> bool:
        """Says whether the booking should have become active by now, and has not.

        One that was warm at its start is given a second, since the ledger advances bookings only a few times a second.
        """
        was_warm = self.check.at <= self.start if self.check else bool(self.bare) and self.state == "verifying"
        return not self.is_active and now >= self.start + timedelta(seconds=was_warm)

    def extended(self, by: timedelta) -> "Booking":
        return replace(self, end=self.end + by, duration=self.duration + by)

    def moved(self, devices: DeviceSet, at: datetime) -> "Booking":
        """Moves an active booking. Its time until `at` stays recorded against the devices that it leaves."""
        current = self.assignments[-1]
        return replace(self, devices=devices, left=(*self.left, replace(current, end=max(at, current.start))))

    def can_move(self, now: datetime) -> bool:
        """Says whether the booking can change devices unnoticed, because its changeover has not begun and suits any."""
        return self.state == "scheduled" and now < self.taken_at and not self.wakes_engine


@dataclass(frozen=True)
class DeviceBlock:
    """Devices that the operator has taken out of service: for maintenance, or in a drain that lasts until `NEVER`.

    It has `model`, `seat`, `taken_at` and `freed_at` so that the calendar can treat it like a booking.
    """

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

    @property
    def freed_at(self) -> datetime:
        return self.end


Claim = Booking | DeviceBlock
"""A claim is anything that occupies devices in the calendar."""
