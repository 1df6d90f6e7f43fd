"""These decisions admit a request to the waitlist, book one entry if it can be booked now, and say when one lapses."""

from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from cluster.booking.calendar import Calendar
from cluster.booking.offers import Offer
from cluster.common.errors import Conflict, Invalid, Refusal
from cluster.common.units import format_nanos, format_time
from cluster.control import capacity
from cluster.control.bookings.sale import BookingRequest, Sale, start_of
from cluster.control.common.accounts import TENANTS
from cluster.control.keys.decisions import effective_scope
from cluster.control.keys.records import KEYS
from cluster.control.waitlist.records import KEPT_FOR, WAITING, Entry, WaitingRequest, WaitlistJoined, all_entries
from cluster.ledger.records import Event
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.booking import Waited
from cluster.protocol.callers import Caller

MOST_IN_ALL = 500
MOST_OF_A_TENANT = 50
MOST_OF_A_MEMBER = 10
_TURNOVER = 20
"""A tenant or a member may add this many times its most in the time for which ended entries are kept."""
_LEAST_TIME_TO_CANCEL = timedelta(hours=1)
_MOST_STARTS = 6
"""One attempt to book an entry tries at most this many starts."""


@dataclass(frozen=True)
class WaitlistRequest:
    """Without a `deadline`, by which the booking must end, the request waits for its own window only."""

    booking: BookingRequest
    deadline: datetime | None = None
    notice: timedelta = timedelta(0)


def lacks_room(refusal: Refusal) -> bool:
    return refusal.code in ("no_capacity", "no_device_in_service")


def join(sale: Sale, entry_id: str, wanted: WaitlistRequest) -> Events:
    """Adds an entry, and books it at once if it can. A request that lacks anything but room is refused."""
    request, latest_start = wanted.booking, _latest_start(wanted, sale.now)
    try:
        _rehearse(sale, sale.book(entry_id, replace(request, max_price_nanos=None)))
        has_room = True
    except Refusal as refusal:
        if has_room := not lacks_room(refusal):
            raise
    capacity.require_window(sale.state, request.tenant, latest_start, request.duration, sale.now)
    price, gpus = _price_and_size(sale, request)
    yield WaitlistJoined(
        entry=entry_id,
        tenant=request.tenant,
        member=sale.caller.member,
        request=WaitingRequest(**vars(replace(request, max_price_nanos=price))),
        latest_start=latest_start,
        notice=wanted.notice,
        gpus=gpus,
    )
    try:
        events = booking_events(sale, sale.state[WAITING][entry_id], is_expected=True)
    except Refusal as refusal:
        if has_room and not lacks_room(refusal):
            raise
        events = ()
    yield from events
    _require_few_entries(sale.state, sale.caller, request.tenant)


def booking_events(sale: Sale, entry: Entry, *, is_expected: bool = False) -> Sequence[Event]:
    """Returns the events that book the entry's earliest window, or raises why it has none. It changes nothing.

    Unless its tenant `is_expected` to know of it at once, the booking may be cancelled with no fee for a while.
    """
    request, most = entry.terms.request, entry.terms.request.max_price_nanos or 0
    time_to_cancel = max(capacity.current_capacity(sale.state).cancel_notice or timedelta(0), _LEAST_TIME_TO_CANCEL)
    sale = replace(sale, waited=Waited(entry.id, entry.made_by, None if is_expected else sale.now + time_to_cancel))
    offers = sale.offers(request)
    dear = [offer for offer in offers if sale.price_on(request, offer) > most]
    if affordable := [offer for offer in offers if sale.price_on(request, offer) <= most]:
        try:
            return _earliest(sale, entry, affordable)
        except Refusal as refusal:
            if not (dear and lacks_room(refusal)):
                raise
    try:
        _earliest(sale, entry, dear)
    except Refusal as refusal:
        if lacks_room(refusal):
            raise
    raise _too_dear(min(sale.price_on(request, offer) for offer in dear), most)


def lapse_of(state: LedgerState, entry: Entry, models: Container[str]) -> tuple[datetime, str | None]:
    """Returns the time after which an entry has lapsed, with the reason unless that is its lack of time."""
    at_once, key, model = (
        entry.made_at - timedelta.resolution,
        state[KEYS].get(entry.made_by),
        entry.terms.request.model,
    )
    if state[TENANTS][entry.terms.tenant].archived_at:
        return at_once, "Its tenant was archived."
    if key and key.member and state[KEYS][key.maker or key.id].revoked_at:
        return at_once, "Its member was removed."
    if key and key.revoked_at:
        return at_once, "The key that made it was revoked."
    if model and model not in models:
        return at_once, f"Model {model} is no longer served here."
    if key and (expires_at := effective_scope(state, key)[0]) and expires_at < entry.waits_until:
        return expires_at, "The key that made it has expired."
    return entry.waits_until, None


def _earliest(sale: Sale, entry: Entry, offers: Sequence[Offer]) -> Sequence[Event]:
    """Follows each refusal to the next start that may do. If none does, a limit is named before a lack of room."""
    start: datetime | None = max(entry.earliest_start, sale.now + entry.terms.notice)
    request, refusals = replace(entry.terms.request, max_price_nanos=None), list[Refusal]()
    while start and (not refusals or start <= entry.terms.latest_start) and len(refusals) < _MOST_STARTS:
        try:
            return _rehearse(sale, sale.book(entry.booking, replace(request, start=start), offers))
        except Refusal as refusal:
            refusals.append(refusal)
            if refusal.code == "limit_exceeded":  # The tenant may have enough devices left after one of its bookings.
                own = sale.state[Calendar].of_tenant[request.tenant].between(start, start + request.duration)
                start = min((booking.end for booking in own if booking.end > start), default=None)
            else:
                start = refusal.next_available
    raise min(refusals, key=lacks_room)


def _rehearse(sale: Sale, events: Iterable[Event]) -> Sequence[Event]:
    """Takes a sale's events back, since it may yet be refused after it has yielded them."""
    with sale.state.trial():
        return sale.state.follow(events, sale.now, sale.caller.key)


def _latest_start(wanted: WaitlistRequest, now: datetime) -> datetime:
    request, deadline = wanted.booking, wanted.deadline
    if request.repeat:
        raise Invalid("invalid_value", "A series cannot wait. Put each day that has no room on the waitlist.")
    earliest = max(start_of(request.start, now), now + wanted.notice)
    if deadline and deadline - request.duration < earliest:
        message = (
            f"The booking could end no sooner than {format_time(earliest + request.duration)}, after its deadline."
        )
        raise Invalid("invalid_value", message, param="deadline")
    if not deadline and (request.start is None or request.start < earliest):
        message = "That window leaves no time to wait. Give a later start, or a deadline by which it must end."
        raise Invalid("invalid_value", message, param="deadline")
    return deadline - request.duration if deadline else earliest


def _price_and_size(sale: Sale, request: BookingRequest) -> tuple[int, float]:
    """Returns an entry's highest price, which unless it is given is that of its dearest type of device today."""
    offers, most = list[Offer](), request.max_price_nanos
    with suppress(Refusal):  # The sale has been rehearsed, so this can only mean that no device is in service.
        offers = sale.offers(request)
    if not (prices := [sale.price_on(request, offer) for offer in offers]):
        if most is None:
            message = "No device that can serve it is in service, so its price is not known. Give a highest price."
            raise Invalid("invalid_value", message, param="max_price_nanos")
        return most, request.gpus or 1
    if most is not None and most < min(prices):
        message = f"It costs at least {format_nanos(min(prices))}, above the highest price of {format_nanos(most)}."
        raise Conflict("price_too_high", message, param="max_price_nanos")
    share = offers[0].capacity.sized(request.seat).replica_share if request.seat and offers[0].capacity else 1
    return max(prices) if most is None else most, float(share * offers[0].device_count)


def _too_dear(price: int, most: int) -> Conflict:
    message = (
        f"The room that is free costs at least {format_nanos(price)}, above its highest price of {format_nanos(most)}."
    )
    return Conflict("price_too_high", message, param="max_price_nanos")


def _require_few_entries(state: LedgerState, caller: Caller, tenant: str) -> None:
    """Refuses the new entry, which the state shows already, if it is one too many."""
    of_tenant = [entry for entry in all_entries(state) if entry.terms.tenant == tenant]
    shares = [(tenant, of_tenant, MOST_OF_A_TENANT)]
    if member := caller.only_member:
        shares.append((member, [entry for entry in of_tenant if entry.terms.member == member], MOST_OF_A_MEMBER))
    for holder, entries, most in shares:
        if sum(entry.state == "waiting" for entry in entries) > most:
            raise Conflict("too_many_entries", f"{holder} may have {most} entries waiting. Withdraw one of them first.")
        if len(entries) > _TURNOVER * most:
            message = (
                f"{holder} may join the waitlist {_TURNOVER * most} times in {KEPT_FOR.days} days. Try again later."
            )
            raise Conflict("too_many_entries", message)
    if len(state[WAITING]) > MOST_IN_ALL:
        raise Conflict("too_many_entries", f"The waitlist is full, with {MOST_IN_ALL} entries. Try again later.")
