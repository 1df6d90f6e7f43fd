"""Making, extending and cancelling bookings."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from cluster.booking import pricing, recurrence, seats
from cluster.booking.availability import next_opening
from cluster.booking.draft import CalendarDraft, PlacementRequest
from cluster.booking.offers import Offer, OfferCatalog
from cluster.booking.placement import BookingPlacer, best_free_devices
from cluster.common.errors import Conflict, Invalid, NotFound, Refusal, Unavailable
from cluster.common.units import format_duration, format_nanos, format_time
from cluster.control.bookings import lifecycle
from cluster.ledger import records
from cluster.ledger.decisions import limits
from cluster.ledger.decisions.tenants import find_tenant
from cluster.ledger.records import Event
from cluster.ledger.state import LedgerState, booking_of
from cluster.protocol.booking import NEVER, Booking, DeviceSet, Seat
from cluster.protocol.callers import Caller, QuotaKey

_JUST_NOW = timedelta(minutes=1)
"""A start this recent is a slow hand or another clock, and means now."""
_TO_PROFILE = timedelta(seconds=30)


@dataclass(frozen=True)
class BookingRequest:
    tenant: str
    model: str
    duration: timedelta
    start: datetime | None = None
    seat: Seat | None = None
    gpu_type: str | None = None
    keys: tuple[str, ...] = ()
    repeat: recurrence.Recurrence | None = None
    lend: bool = False
    prefer_device: str | None = None
    max_price_nanos: int | None = None


def start_of(start: datetime | None, now: datetime) -> datetime:
    if start is not None and start < now - _JUST_NOW:
        message = f"{format_time(start)} is in the past; it is now {format_time(now)}. Leave the start out for now."
        raise Invalid("in_the_past", message, param="start")
    return max(start or now, now)


def moves(books: LedgerState, placed: Mapping[str, DeviceSet]) -> Iterator[Event]:
    for booking, site in placed.items():
        if booking in books.live and books.live[booking].devices != site:
            yield records.BookingMoved(booking=booking, devices=site)


def cancel(booking: Booking, now: datetime, fee: int) -> Generator[Event, None, bool]:
    """Returns whether it was cancelled. One whose time is up ends as it would have anyway."""
    if not booking.is_live:
        return False
    yield (ended := lifecycle.on_time(booking, now) or lifecycle.end(booking, "cancelled", now, fee=fee))
    return ended.state == "cancelled"


@dataclass(frozen=True)
class Sale:
    books: LedgerState
    market: OfferCatalog
    leased: limits.Leased
    caller: Caller
    now: datetime

    def book(self, booking_id: str, request: BookingRequest) -> Generator[Event, None, list[Booking]]:
        self._require_keys(request)
        first = start_of(request.start, self.now)
        starts = recurrence.occurrence_starts(request.start or first, request.repeat) if request.repeat else [first]
        starts[0] = max(starts[0], first)
        limits.require_window(self.books, starts[-1], request.duration, self.now)
        limits.require_size(self.books, request.duration, request.seat)
        offers = self._offers(request)
        if request.repeat:  # so that a refusal gives the price of it all
            least = pricing.time_charge(self._hour_nanos(request, offers[0]), request.duration)
            least += self.market.opening_nanos(offers[0], request.seat)
            limits.require_funds(self.books, QuotaKey("balance", request.tenant), least * len(starts), self.leased)
        conflicts, made = [], []
        for number, start in enumerate(starts, 1):
            name = booking_id if number == 1 else f"{booking_id}-{number}"
            proposals = [(self._propose(name, request, start, offer, booking_id), offer) for offer in offers]
            if events := self._place(proposals, request.prefer_device):
                yield from events
                made.append(self.books.live[name])
            else:
                conflicts.append(start)
        if conflicts:
            raise self._no_capacity(request, offers, conflicts)
        if (most := request.max_price_nanos) is not None and (price := sum(map(pricing.full_price, made))) > most:
            message = f"The price has risen from {format_nanos(most)} to {format_nanos(price)}. Nothing was booked."
            raise Conflict("price_too_high", message, param="max_price_nanos")
        return made

    def extend(self, booking: Booking, by: timedelta) -> Iterator[Event]:
        if not booking.is_live or lifecycle.on_time(booking, self.now):
            raise Conflict("booking_ended", f"Booking {booking.id} has ended. Make a new one.")
        self.caller.require_model(booking.model)
        self.caller.require_own(self.books.owner_keys(booking.made_by), "extend only the bookings that it made")
        longer = booking.extended(by)
        limits.require_window(self.books, self.now, longer.duration, self.now)
        placed = self._make_room(booking, longer)
        limits.require_allowed(self.books, booking, replace(longer, devices=placed[booking.id]), self.leased)
        yield from moves(self.books, placed)
        yield records.BookingExtended(booking=booking.id, end=longer.end, capacity_version=self.books.capacity_version)

    def _make_room(self, booking: Booking, longer: Booking) -> Mapping[str, DeviceSet]:
        """Where it is, if need be by moving others; else, if it has not begun, elsewhere."""
        offer = self.market.alternative_for(booking)
        whole = PlacementRequest.of(longer, offer.speeds if offer else None)
        added = whole._replace(start=booking.end, lead=timedelta(0))
        if (mover := self._mover()).clear(longer, added, booking.devices):
            return mover.placed
        if offer and booking.can_move(self.now) and (mover := self._mover()).place(longer, whole, offer):
            return mover.placed

        if not self.books.drained.isdisjoint(booking.devices):
            message = f"Its device is being taken out of service, so booking {booking.id} cannot be extended there."
            raise Conflict("no_capacity", message)
        (others := CalendarDraft(self.books.calendar, self.now)).remove_claim(booking)
        room = others.free_until(added, booking.devices) - booking.end
        most = f"at most {format_duration(room)}" if room > timedelta(0) else "nothing"
        its_own = Offer(booking.model, "", (booking.devices,), len(booking.devices))
        raise Conflict(
            "no_capacity",
            f"Its device is needed after it, so booking {booking.id} can be extended by {most}.",
            next_available=next_opening(others, added._replace(speeds=None), its_own),
        )

    def _mover(self) -> BookingPlacer:
        return BookingPlacer(CalendarDraft(self.books.calendar, self.now), self.market.alternative_for)

    def _require_keys(self, request: BookingRequest) -> None:
        find_tenant(self.books, request.tenant)
        self.caller.require_model(request.model)
        for key_id in request.keys:
            key = self.books.keys.get(key_id)
            if key is None or key.tenant != request.tenant or key.revoked_at:
                message = f"{request.tenant} has no key with the id {key_id[:20]!r}. `slotbook key list` shows the ids."
                raise NotFound("key_not_found", message, param="keys")

    def _offers(self, request: BookingRequest) -> list[Offer]:
        offers = self.market.offers(request.model, seats=request.seat is not None, gpu_type=request.gpu_type)
        if not (seat := request.seat):
            return offers
        if not (profiled := [offer for offer in offers if offer.speeds]):
            raise self._not_profiled(offers[0])
        if fast_enough := [offer for offer in profiled if seats.fit([seats.with_batch(seat, offer.speeds or ())])]:
            return sorted(fast_enough, key=lambda offer: self._hour_nanos(request, offer))
        speeds = [speed for offer in profiled for speed in (offer.speeds or ())[seat.streams - 1 : seat.streams]]
        each = f" to each of {seat.streams} streams" if seat.streams > 1 else ""
        most_streams = max(len(offer.speeds or ()) for offer in profiled)
        most = f"{max(speeds):g} tokens/s{each}" if speeds else f"{most_streams} streams"
        message = f"Even with nothing else booked, a replica of {request.model} can promise at most {most}."
        raise Conflict("seat_too_large", message, param="tokens_per_s" if speeds else "streams")

    def _not_profiled(self, offer: Offer) -> Conflict:
        again = self.now + _TO_PROFILE + (timedelta(0) if offer.warm else offer.lead)
        return Conflict(
            "not_profiled",
            f"The speed of {offer.model} has not been measured, so no seat can be promised yet. That is done as soon "
            f"as its device is quiet; ask again at {format_time(again)}.",
            next_available=again,
        )

    def _hour_nanos(self, request: BookingRequest, offer: Offer) -> int:
        return self.market.hour_nanos(offer, _sized(request.seat, offer))

    def _propose(
        self, name: str, request: BookingRequest, start: datetime, offer: Offer, first: str
    ) -> records.BookingMade:
        seat = request.seat
        return records.BookingMade(
            booking=name,
            tenant=request.tenant,
            kind="seat" if seat else "gpu",
            model=request.model,
            devices=(),
            hour_nanos=self._hour_nanos(request, offer),
            opening_nanos=self.market.opening_nanos(offer, seat),
            start=start,
            end=start + request.duration,
            floats=start == self.now,
            lead_s=offer.lead.total_seconds(),
            seat=_sized(seat, offer),
            keys=request.keys,
            lend=request.lend,
            series=first if request.repeat else None,
            capacity_version=self.books.capacity_version,
        )

    def _place(self, proposals: Sequence[tuple[records.BookingMade, Offer]], preferred: str | None) -> list[Event]:
        """With nothing moved if it can be, at the lowest price that can be."""
        draft, cautious = (
            CalendarDraft(self.books.calendar, self.now),
            CalendarDraft(self.books.calendar, self.now, cautious=True),
        )
        for made, offer in proposals:
            want = PlacementRequest.of(self._booking(made), offer.speeds)
            roomy = want._replace(end=want.end + want.lead) if made.floats else want
            wish = None if made.floats else preferred  # for now, it could push aside a model that is serving
            site = best_free_devices(cautious, roomy, offer, wish) if made.floats or not cautious.is_unchanged else None
            if site := site or best_free_devices(draft, want, offer, wish):
                return self._accept(made, offer, {made.booking: site})
        for made, offer in proposals:
            booking, mover = self._booking(made), self._mover()
            if mover.place(booking, PlacementRequest.of(booking, offer.speeds), offer):
                return self._accept(made, offer, mover.placed)
        return []

    def _accept(self, made: records.BookingMade, offer: Offer, placed: Mapping[str, DeviceSet]) -> list[Event]:
        site, calendar = placed[made.booking], self.books.calendar
        before = calendar.bookings_between(made.start - offer.lead, made.start + timedelta.resolution, site)
        is_warm = (made.floats and site in offer.warm) or any(
            (b.model, b.devices) == (made.model, site) for b in before
        )
        made = made.model_copy(update={"devices": site, "starts_engine": offer.starts_engines and not is_warm})
        limits.require_allowed(self.books, None, self._booking(made), self.leased)
        return [*moves(self.books, placed), made]

    def _booking(self, made: records.BookingMade) -> Booking:
        return booking_of(made, self.now, self.caller.key)

    def _no_capacity(self, request: BookingRequest, offers: Sequence[Offer], starts: Sequence[datetime]) -> Refusal:
        draft, start = CalendarDraft(self.books.calendar, self.now, cautious=True), starts[0]
        wants = [
            (PlacementRequest(o.model, start, start + request.duration, o.lead, _sized(request.seat, o), o.speeds), o)
            for o in offers
        ]
        opening = min(next_opening(draft, want, offer) for want, offer in wants)
        if opening >= NEVER:
            message = f"The devices that can serve {request.model} are out of service until further notice."
            return Unavailable("no_device_in_service", message)
        lacking = f"no room for that seat on {request.model}" if request.seat else f"no free device for {request.model}"
        if not request.repeat:
            is_near_miss = any(_lacks_only_a_changeover(draft, want, offer) for want, offer in wants)
            why = ", with the changeover that is needed between models" if is_near_miss else ""
            message = f"There is {lacking} then{why}. The next opening is at {format_time(opening)}."
            return Conflict("no_capacity", message, next_available=opening)
        days = [start.astimezone(request.repeat.zone).date() for start in starts]
        message = f"Nothing was booked, since there is {lacking} on {', '.join(map(str, days))}."
        return Conflict("no_capacity", message, next_available=opening, conflicts=days)


def _lacks_only_a_changeover(draft: CalendarDraft, want: PlacementRequest, offer: Offer) -> bool:
    """Whether some site looks free on the calendar, since nothing there overlaps the window itself."""
    conflicts = (draft.conflicts(want, site) for site in draft.device_sets(want, offer))
    return any(found and all(c.end <= want.start or want.end <= c.start for c in found) for found in conflicts)


def _sized(seat: Seat | None, offer: Offer) -> Seat | None:
    return seats.with_allowance(seats.with_batch(seat, offer.speeds or ()), offer.input_tokens_per_s) if seat else None
