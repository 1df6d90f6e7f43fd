"""Says which of the due bookings a route shows, and what they leave of each replica for spot requests."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from cluster.booking import preemption
from cluster.control.keys.records import keys_named_by
from cluster.ledger.state import LedgerState
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import Booking, DeviceSet
from cluster.protocol.reconcile import TargetState
from cluster.protocol.snapshot import PublishedBooking


class BookingTerms(NamedTuple):
    """A replica's bookings determine these of its fields, which `Replica` documents."""

    bookings: tuple[PublishedBooking, ...] = ()
    spot_slots: int | None = None
    spot_preempt_above: int | None = None


class DueBookings:
    """The bookings that have taken their devices are indexed by device and by model."""

    def __init__(
        self,
        target: TargetState,
        on_device: Mapping[str, Sequence[Booking]],
        actual: ActualState,
        state: LedgerState,
        drain_timeout: timedelta,
        now: datetime,
    ) -> None:
        self._drain_timeout = drain_timeout
        self._now = now
        self._on_device = on_device
        self._published: dict[str, PublishedBooking] = {}
        self.of_model: dict[str, list[PublishedBooking]] = defaultdict(list)
        """Each model has the holds of its bookings that are active or about to be."""
        keeping = {name for name, model in target.models.items() if not model.lend_seats}
        for booking in target.bookings:
            if booking.is_active or preemption.closes_to_spot(booking, drain_timeout, now):
                keys = frozenset(key for named in booking.keys for key in keys_named_by(state, named))
                lends = booking.model not in keeping if booking.seat else booking.lend
                device = actual.by_id.get(booking.devices[0]) if target.hosts else None
                is_untrusted = bool(device and untrusted_host_at(target, device.device.node))
                terms = booking.is_active, keys, booking.seat, lends, is_untrusted
                published = PublishedBooking(booking.id, booking.tenant, *terms)
                self._published[booking.id] = published
                self.of_model[booking.model].append(published)

    def on(self, devices: DeviceSet) -> list[Booking]:
        return [booking for device in devices for booking in self._on_device.get(device, ())]

    def terms(self, model: str, devices: DeviceSet) -> BookingTerms:
        drain_timeout, now = self._drain_timeout, self._now
        bookings = {booking.id: booking for booking in self.on(devices)}.values()
        if not bookings:
            return BookingTerms()
        if others := [b for b in bookings if b.model != model or set(b.devices) != set(devices)]:
            is_overdue = any(now >= max(b.taken_at, b.made_at) + drain_timeout for b in others)
            return BookingTerms((), 0, 0 if is_overdue else None)  # This engine must make way for another.
        closing = [booking for booking in bookings if booking.id in self._published]
        evicting = [booking for booking in closing if preemption.preempts_spot(booking, drain_timeout, now)]
        slots = preemption.slots_left_for_spot(closing, now)
        kept = slots if len(evicting) == len(closing) else preemption.slots_left_for_spot(evicting, now)
        return BookingTerms(tuple(self._published[booking.id] for booking in closing), slots, kept)


def untrusted_host_at(target: TargetState, node: str) -> str | None:
    return node if node in target.hosts and not target.hosts[node].trusted else None
