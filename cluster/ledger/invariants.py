"""What must never be true, whatever the log holds. Worked out afresh, without the calendar's index or rule."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from cluster.booking.pricing import full_price
from cluster.ledger.state import LedgerState
from cluster.protocol.booking import Booking


def violations(books: LedgerState, ended: Iterable[Booking] = ()) -> list[str]:
    begun = [*ended, *(booking for booking in books.live.values() if booking.is_active)]
    served = [part for booking in begun for part in _parts(booking) if part.end > part.start]
    promised = [_parts(booking)[-1] for booking in books.live.values()]
    return list(dict.fromkeys([*_of_money(books), *_of_devices(promised), *_of_devices(served)]))


def _parts(booking: Booking) -> list[Booking]:
    """One that moved while active had each site for a part of its time."""
    return [replace(booking, **vars(stay)) for stay in booking.assignments] if booking.left else [booking]


def _of_money(books: LedgerState) -> Iterator[str]:
    sums: Counter[str] = Counter()
    prices: Counter[str] = Counter()
    for account, nanos in books.accounts.items():
        sums[account.tenant] += nanos
    for booking in books.live.values():
        prices[booking.tenant] += full_price(booking)
    for name, tenant in books.tenants.items():
        if sums[name]:
            yield f"the accounts of {name} do not sum to zero"
        if books.amount(name, "held") != prices[name]:
            yield f"what is held of {name} is not the price of its live bookings"
        if tenant.prepaid and books.amount(name, "available") < 0:
            yield f"prepaid tenant {name} is overdrawn"


def _of_devices(booked: Iterable[Booking]) -> Iterator[str]:
    by_device: dict[str, list[Booking]] = defaultdict(list)
    for booking in sorted(booked, key=lambda booking: booking.start):
        for device in booking.devices:
            by_device[device].append(booking)
    for device, bookings in by_device.items():
        present: list[Booking] = []
        for booking in bookings:
            present = [*(other for other in present if other.end > booking.start), booking]
            if len(present) > 1 and not _can_share(present):
                yield f"device {device} is oversold at {booking.start:%Y-%m-%d %H:%M:%S}, by {booking.id}"


def _can_share(bookings: list[Booking]) -> bool:
    seats = [booking.seat for booking in bookings if booking.seat]
    is_one_replica = len({(booking.model, booking.devices) for booking in bookings}) == 1
    return (
        is_one_replica and len(seats) == len(bookings) and sum(s.streams for s in seats) <= min(s.batch for s in seats)
    )
