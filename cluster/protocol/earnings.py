"""Describes a host's statement, which the operator and the host's owner both see. It names no tenant."""

from dataclasses import dataclass
from datetime import date, datetime


@dataclass(frozen=True)
class EarningsLine:
    """What a host's devices were paid on one day in UTC, under one share."""

    day: date
    share_percent: int
    booking_nanos: int
    """For the time that bookings and seats were served. Downtime is not paid."""
    cancellation_nanos: int
    spot_nanos: int
    batch_nanos: int
    credit_nanos: int
    """Tenants were credited this much for seats' requests that missed their terms. It is negative."""
    paid_nanos: int
    """The sum of the five amounts above."""
    earned_nanos: int
    """The host's share of that, rounded down."""


@dataclass(frozen=True)
class Payout:
    """The operator has paid a host's owner, or has taken back the record of that."""

    id: str
    at: datetime
    nanos: int
    """A reversal's amount is negative."""
    reference: str
    reverses: str | None = None


@dataclass(frozen=True)
class HostStatement:
    """`opening_nanos`, plus `earned_nanos`, less `paid_out_nanos`, is `owed_nanos`."""

    host: str
    id: str
    opening_nanos: int
    """This was owed before the statement's first day."""
    earned_nanos: int
    paid_out_nanos: int
    owed_nanos: int
    accruing_nanos: int
    """The host's share of active bookings so far. It is not owed until they end."""
    lines: tuple[EarningsLine, ...]
    payouts: tuple[Payout, ...]
