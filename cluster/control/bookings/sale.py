"""A sale prices a booking, finds it a place on the calendar, and holds it to the limits. It also extends one."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import groupby

from cluster.booking import pricing, recurrence, seats
from cluster.booking.availability import next_opening
from cluster.booking.bare_offers import bare_offers
from cluster.booking.calendar import Calendar
from cluster.booking.draft import CalendarDraft, PlacementRequest
from cluster.booking.flavors import flavors_for
from cluster.booking.offers import Offer, OfferCatalog
from cluster.booking.placement import BookingPlacer, best_free_devices
from cluster.common.errors import Conflict, Invalid, NotFound, Refusal, Unavailable
from cluster.common.units import format_duration, format_nanos, format_time
from cluster.control import capacity
from cluster.control.bookings import lifecycle
from cluster.control.bookings.device_limits import require_devices
from cluster.control.bookings.records import LIVE_BOOKINGS, BookingExtended, BookingMade, BookingMoved, booking_of
from cluster.control.bookings.workspaces import WorkspaceChosen, definition_of
from cluster.control.capacity import capacity_version
from cluster.control.common.accounts import TENANTS, open_tenant
from cluster.control.common.host_offers import HOST_OFFERS, HOURS_AHEAD
from cluster.control.devices import drained_devices
from cluster.control.keys.decisions import require_tenant_may_use
from cluster.control.keys.records import KEYS, owner_keys
from cluster.ledger.records import Event
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.booking import NEVER, NO_MODEL, BareTerms, Booking, BookingKind, DeviceSet, Seat, Waited
from cluster.protocol.callers import Caller, QuotaKey, member_id, outside_cluster
from cluster.protocol.workspaces import WorkspaceChoice

_JUST_NOW = timedelta(minutes=1)
"""A start that is at most this far in the past means now, since people are slow and clocks differ."""
_TO_PROFILE = timedelta(seconds=30)
"""Measuring a loaded model's speed takes about this long."""


@dataclass(frozen=True)
class BookingRequest:
    """A request has no `start` if it is for now, and no `seat` if it is for whole devices."""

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
    gpus: int | None = None
    """A request for this many bare GPUs has `NO_MODEL` as its model."""
    max_nodes: int | None = None
    workspace: WorkspaceChoice | None = None
    """Bare GPUs may lie on at most this many nodes."""

    @property
    def kind(self) -> BookingKind:
        return "seat" if self.seat else "bare" if self.gpus else "gpu"


def start_of(start: datetime | None, now: datetime) -> datetime:
    """Returns when something that was asked for at `start` really starts, or refuses a time in the past."""
    if start is not None and start < now - _JUST_NOW:
        message = f"{format_time(start)} is in the past; it is now {format_time(now)}. Leave the start out for now."
        raise Invalid("in_the_past", message, param="start")
    return max(start or now, now)


def moves(state: LedgerState, placed: Mapping[str, DeviceSet]) -> Events:
    """Yields an event for each existing booking that a placement puts on other devices."""
    for booking, devices in placed.items():
        if booking in state[LIVE_BOOKINGS] and state[LIVE_BOOKINGS][booking].devices != devices:
            yield BookingMoved(booking=booking, devices=devices)


def cancel_booking(booking: Booking, now: datetime, fee: int) -> Generator[Event, None, bool]:
    """Cancels a booking, and returns whether it did. One whose time is up ends as it would have anyway."""
    if not booking.is_live:
        return False
    yield (ended := lifecycle.end_if_due(booking, now) or lifecycle.end(booking, "cancelled", now, fee=fee))
    return ended.state == "cancelled"


@dataclass(frozen=True)
class Sale:
    """A sale decides one caller's request, at one moment."""

    state: LedgerState
    catalog: OfferCatalog
    leased: capacity.Leased
    caller: Caller
    now: datetime
    waited: Waited | None = None

    def book(
        self, booking_id: str, request: BookingRequest, among: Sequence[Offer] = ()
    ) -> Generator[Event, None, list[Booking]]:
        """Makes a booking, or every booking of a series, and returns them. If any finds no capacity, none is made.

        `among` keeps it to some of the request's offers.
        """
        self._require_keys(request)
        if request.workspace:
            definition_of(self.catalog.config.workspaces, request.tenant, request.workspace)
        first = start_of(request.start, self.now)
        starts = recurrence.occurrence_starts(request.start or first, request.repeat) if request.repeat else [first]
        starts[0] = max(starts[0], first)
        capacity.require_window(self.state, request.tenant, starts[-1], request.duration, self.now)
        capacity.require_size(self.state, request.duration, request.seat)
        offers = among or self.offers(request)
        if not request.repeat:  # The short changeover binds an engine, so it is sold only where a whole one cannot be.
            offers = [one for offer in offers for one in (offer, *offer.by_waking(self.state[Calendar], self.now))]
        if request.repeat:  # This early check lets a refusal give the price of the whole series.
            least = self.price_on(request, offers[0])
            capacity.require_funds(self.state, QuotaKey("balance", request.tenant), least * len(starts), self.leased)
        conflicts, made = [], []
        for number, start in enumerate(starts, 1):
            name = booking_id if number == 1 else f"{booking_id}-{number}"
            holding = (offer for offer in offers if start <= (offer.wakes_until or start))
            proposals = [(self._propose(name, request, start, offer, booking_id), offer) for offer in holding]
            by_nodes = (list(equal) for _, equal in groupby(proposals, lambda proposal: proposal[1].max_nodes))
            if events := next(filter(None, (self._place(equal, request.prefer_device) for equal in by_nodes)), None):
                yield from events
                if request.workspace:
                    yield WorkspaceChosen(booking=name, workspace=request.workspace)
                made.append(self.state[LIVE_BOOKINGS][name])
            else:
                conflicts.append(start)
        if conflicts:
            raise self._no_capacity(request, offers, conflicts)
        require_devices(self.state, self.caller, made, self.catalog.bookable.actual)
        if (most := request.max_price_nanos) is not None and (price := sum(map(pricing.full_price, made))) > most:
            message = f"The price has risen from {format_nanos(most)} to {format_nanos(price)}. Nothing was booked."
            raise Conflict("price_too_high", message, param="max_price_nanos")
        return made

    def extend(self, booking: Booking, by: timedelta) -> Events:
        if not booking.is_live or lifecycle.end_if_due(booking, self.now):
            raise Conflict("booking_ended", f"Booking {booking.id} has ended. Make a new one.")
        self._require_model(booking.tenant, booking.model)
        self.caller.require_own(owner_keys(self.state, booking.made_by), "extend only the bookings that it made")
        longer = booking.extended(by)
        capacity.require_window(self.state, booking.tenant, self.now, longer.duration, self.now)
        placed = self._place_extension(booking, longer)
        capacity.require_allowed(self.state, booking, replace(longer, devices=placed[booking.id]), self.leased)
        yield from moves(self.state, placed)
        yield BookingExtended(booking=booking.id, end=longer.end, capacity_version=capacity_version(self.state))
        require_devices(self.state, self.caller, [replace(longer, start=booking.end)], self.catalog.bookable.actual)

    def price_on(self, request: BookingRequest, offer: Offer) -> int:
        opening = self.catalog.opening_nanos(offer, _sized(request.seat, offer))
        return opening + pricing.time_charge(self._hour_nanos(request, offer), request.duration)

    def whole_device_nanos(self, made: Sequence[Booking]) -> int | None:
        """Returns what whole devices of the same types would cost in place of these bookings. A provider has none."""
        offers = [(offer, booking) for booking in made if (offer := self.catalog.alternative_for(booking))]
        nanos = sum(pricing.time_charge(offer.gpu_hour_nanos, booking.duration) for offer, booking in offers)
        return nanos if len(offers) == len(made) else None

    def _place_extension(self, booking: Booking, longer: Booking) -> Mapping[str, DeviceSet]:
        """Returns the placement that lets a booking be extended.

        The booking stays where it is, if need be by moving others. Failing that it moves elsewhere, if it has not
        begun.
        """
        offer = self.catalog.alternative_for(booking)
        whole = PlacementRequest.of(longer, self.catalog.capacity_for(booking))
        added = whole._replace(start=booking.end, lead=timedelta(0))
        if (placer := self._placer()).clear(longer, added, booking.devices):
            return placer.placed
        if offer and booking.can_move(self.now) and (placer := self._placer()).place(longer, whole, offer):
            return placer.placed

        if not drained_devices(self.state).isdisjoint(booking.devices):
            message = f"Its device is being taken out of service, so booking {booking.id} cannot be extended there."
            raise Conflict("no_capacity", message)
        (others := self._draft()).remove_claim(booking)
        free_for = others.free_until(added, booking.devices) - booking.end
        most = f"at most {format_duration(free_for)}" if free_for > timedelta(0) else "nothing"
        its_own = Offer(booking.model, "", (booking.devices,), len(booking.devices))
        raise Conflict(
            "no_capacity",
            f"Its device is needed after it, so booking {booking.id} can be extended by {most}.",
            next_available=next_opening(others, added, its_own),
        )

    def _draft(self, *, cautious: bool = False) -> CalendarDraft:
        return CalendarDraft(self.state[Calendar], self.now, cautious=cautious)

    def _placer(self) -> BookingPlacer:
        return BookingPlacer(self._draft(), self.catalog.alternative_for)

    def _require_model(self, tenant: str, model: str) -> None:
        self.caller.require_booking()
        if model == NO_MODEL:
            self.caller.require_any_model()
            open_tenant(self.state, tenant)
        else:
            self.caller.require_model(model)
            require_tenant_may_use(open_tenant(self.state, tenant), model, self.catalog.models.values())

    def _require_keys(self, request: BookingRequest) -> None:
        self._require_model(request.tenant, request.model)
        for key_id in request.keys:
            key = self.state[KEYS].get(key_id)
            is_visible = key and key.tenant == request.tenant and self.caller.may_see(key.tenant, key.member)
            if not (key and is_visible) or key.revoked_at:
                message = f"{request.tenant} has no key with the id {key_id[:20]!r}. `slotbook key list` shows the ids."
                raise NotFound("key_not_found", message, param="keys")

    def offers(self, request: BookingRequest) -> list[Offer]:
        """Returns the types of device that can serve a request. For a seat, the cheapest comes first."""
        if request.gpus:
            return bare_offers(self.catalog, request.gpus, request.max_nodes, request.gpu_type)
        for base in self.catalog.models.values():
            if (adapter := base.adapters.get(request.model)) and adapter.is_open_to(request.tenant):
                message = f"{request.model} is an adapter. Book a whole GPU for {base.name}, which covers it too."
                raise Invalid("not_bookable", message, param="model")
        try:
            offers = self.catalog.offers(
                request.model, seats=request.seat is not None, gpu_type=request.gpu_type, tenant=request.tenant
            )
        except Refusal as refusal:
            if refusal.param == "kind" or not (advice := self._advice_to_rent(request)):
                raise
            message = f"No device that can serve {request.model} is in service now.{advice}"
            raise Unavailable("no_device_in_service", message) from None
        if not (seat := request.seat):
            return offers
        if self.state[TENANTS][request.tenant].keep_in_cluster and not (
            offers := [o for o in offers if not o.is_outside]
        ):
            raise outside_cluster(f"Only outside providers have such seats of {request.model}")
        if not (profiled := [(offer, offer.capacity) for offer in offers if offer.capacity]):
            raise self._not_profiled(offers[0])
        if fitting := [offer for offer, replica in profiled if not replica.shortage([replica.sized(seat)])]:
            return sorted(fitting, key=lambda offer: (bool(offer.untrusted_host), self._hour_nanos(request, offer)))
        misfit = seats.misfit(max((replica for _, replica in profiled), key=lambda replica: replica.fastest([])), seat)
        assert misfit is not None
        message = f"Even with nothing else booked, a replica of {request.model} has {misfit.lack} for that seat."
        raise Conflict("seat_too_large", f"{message} {misfit.advice}".strip(), param=misfit.term)

    def _advice_to_rent(self, request: BookingRequest) -> str:
        """Returns a sentence for a refusal if a rented machine could serve the request, and otherwise nothing."""
        rent, model = self.catalog.config.rent, self.catalog.models.get(request.model)
        if not (rent and rent.max_machines and model) or request.repeat or not rent.could_hold(request.duration):
            return ""
        if not (rent.trusted or self.state[TENANTS][request.tenant].untrusted_hosts):
            return ""
        flavors = flavors_for(rent, model, self.catalog.bookable.actual)
        if not any(pricing.matches_device_type(request.gpu_type or "", flavor.gpu_type) for flavor in flavors):
            return ""
        is_soon = (request.start or self.now) <= self.now + rent.join_within
        later = f" with a start or deadline that leaves over {format_duration(rent.join_within)} to wait"
        return f" If it is put on the waitlist{later * is_soon}, a machine may be rented for it."

    def _not_profiled(self, offer: Offer) -> Conflict:
        again = self.now + _TO_PROFILE + (timedelta(0) if offer.warm else offer.lead)
        return Conflict(
            "not_profiled",
            f"The speed of {offer.model} has not been measured, so no seat can be promised yet. That is done as soon "
            f"as its device is quiet; ask again at {format_time(again)}.",
            next_available=again,
        )

    def _hour_nanos(self, request: BookingRequest, offer: Offer) -> int:
        return self.catalog.hour_nanos(offer, _sized(request.seat, offer))

    def _propose(self, name: str, request: BookingRequest, start: datetime, offer: Offer, first: str) -> BookingMade:
        """Returns the booking as it would be on one offer, without its devices.

        A member pays for it from their own budget, so it serves only their keys. An admin's serves the whole tenant.
        """
        seat, member = _sized(request.seat, offer), self.caller.only_member
        return BookingMade(
            booking=name,
            tenant=request.tenant,
            kind=request.kind,
            model=request.model,
            devices=(),
            hour_nanos=self.catalog.hour_nanos(offer, seat),
            opening_nanos=self.catalog.opening_nanos(offer, seat),
            start=start,
            end=start + request.duration,
            floats=start == self.now,
            lead_s=offer.lead.total_seconds(),
            wakes_engine=offer.wakes_until is not None,
            seat=seat,
            bare=self._bare_terms(offer) if request.gpus else None,
            context=offer.context,
            slots=offer.slots,
            keys=request.keys or ((member_id(request.tenant, member),) if member else ()),
            member=self.caller.member,
            waited=self.waited,
            lend=request.lend,
            series=first if request.repeat else None,
            capacity_version=capacity_version(self.state),
        )

    def _bare_terms(self, offer: Offer) -> BareTerms:
        terms = self.catalog.config.bare
        return BareTerms(offer.max_nodes, terms.grace, terms.notice, terms.release_idle_after)

    def _place(self, proposals: Sequence[tuple[BookingMade, Offer]], preferred: str | None) -> list[Event]:
        """Returns the events that place a booking, or none if it has no capacity.

        It prefers a place for which nothing must move, and after that the lowest price.
        """
        draft, cautious = self._draft(), self._draft(cautious=True)
        for made, offer in proposals:
            wanted = PlacementRequest.of(self._booking(made), offer.capacity)
            with_load_time = wanted._replace(end=wanted.end + wanted.lead) if made.floats else wanted
            device = None if made.floats else preferred  # For a booking for now, it could evict a serving model.
            may_differ = made.floats or not cautious.is_unchanged
            devices = best_free_devices(cautious, with_load_time, offer, device) if may_differ else None
            if devices := devices or best_free_devices(draft, wanted, offer, device):
                return self._accept(made, offer, {made.booking: devices}, cautious)
        for made, offer in proposals:
            booking, placer = self._booking(made), self._placer()
            if placer.place(booking, PlacementRequest.of(booking, offer.capacity), offer):
                return self._accept(made, offer, placer.placed, placer.draft)
        return []

    def _accept(
        self, made: BookingMade, offer: Offer, placed: Mapping[str, DeviceSet], draft: CalendarDraft
    ) -> list[Event]:
        """Checks a placed booking against the limits, and returns its event after those of the moves it needs."""
        devices, calendar = placed[made.booking], self.state[Calendar]
        before = calendar.bookings_between(made.start - offer.lead, made.start + timedelta.resolution, devices)
        follows_its_model = any((booking.model, booking.devices) == (made.model, devices) for booking in before)
        is_warm = follows_its_model or (made.floats and devices in offer.warm)
        made = made.model_copy(update={"devices": devices, "starts_engine": offer.starts_engines and not is_warm})
        if made.bare:
            bare = replace(made.bare, nodes=offer.nodes_spanned(devices))
            made = made.model_copy(update={"bare": bare, "starts_engine": False})
        if made.seat and offer.capacity:
            _, sharing = draft.neighbours(PlacementRequest.of(self._booking(made), offer.capacity), devices)
            beside = seats.moments((other for other in sharing if other.id != made.booking), made.start)
            made = made.model_copy(update={"seat": offer.capacity.promised(made.seat, beside)})
        capacity.require_allowed(self.state, None, self._booking(made), self.leased)
        return [*moves(self.state, placed), made]

    def _booking(self, made: BookingMade) -> Booking:
        return booking_of(made, self.now, self.caller.key)

    def _no_capacity(self, request: BookingRequest, offers: Sequence[Offer], starts: Sequence[datetime]) -> Refusal:
        """Returns the refusal for a request that has no capacity, with the next time at which it would have."""
        draft, start = self._draft(cautious=True), starts[0]
        window = start, start + request.duration
        wants = [
            (PlacementRequest(o.model, *window, o.lead, _sized(request.seat, o), o.capacity, o.tail), o) for o in offers
        ]
        openings = ((next_opening(draft, wanted, offer), offer) for wanted, offer in wants)
        opening = min(at for at, offer in openings if at <= (offer.wakes_until or at))
        if opening >= NEVER:
            message = (
                f"The devices that can serve {request.model or 'that booking'} are out of service until further notice."
            )
            if any(stamp.value.closed for stamp in self.state[HOST_OFFERS].values()):
                message += f" A host with limited hours is sold only {HOURS_AHEAD.days} days ahead."
            return Unavailable("no_device_in_service", message + self._advice_to_rent(request))
        lacking = f"no room for that seat on {request.model}" if request.seat else f"no free device for {request.model}"
        if request.gpus:
            lacking = "no free GPU" if request.gpus == 1 else f"no set of {request.gpus} free GPUs"
        shortage = _shortage(draft, request.seat, wants) if request.seat else ""
        if not request.repeat:
            is_near_miss = any(_lacks_only_a_changeover(draft, wanted, offer) for wanted, offer in wants)
            between = "bookings" if request.gpus else "models"
            why = f", with the changeover that is needed between {between}" if is_near_miss else ""
            shortage += self._advice_to_rent(request)
            message = f"There is {lacking} then{why}.{shortage} The next opening is at {format_time(opening)}."
            return Conflict("no_capacity", message, next_available=opening)
        days = [start.astimezone(request.repeat.zone).date() for start in starts]
        message = f"Nothing was booked, since there is {lacking} on {', '.join(map(str, days))}.{shortage}"
        return Conflict("no_capacity", message, next_available=opening, conflicts=days)


def _lacks_only_a_changeover(draft: CalendarDraft, wanted: PlacementRequest, offer: Offer) -> bool:
    """Says whether some place looks free on the calendar, because nothing there overlaps the window itself."""
    conflicts = (draft.conflicts(wanted, devices) for devices in draft.device_sets(wanted, offer))
    return any(found and all(c.end <= wanted.start or wanted.end <= c.start for c in found) for found in conflicts)


def _shortage(draft: CalendarDraft, seat: Seat, wants: Sequence[tuple[PlacementRequest, Offer]]) -> str:
    """Says what the emptiest replica that has only seats lacks for this one, and what would fit there."""
    shared = [
        (wanted, sharing)
        for wanted, offer in wants
        for blocking, sharing in (draft.neighbours(wanted, devices) for devices in draft.device_sets(wanted, offer))
        if sharing and not blocking
    ]
    if not shared:
        return ""
    wanted, sharing = min(shared, key=lambda place: sum(float(booking.share) for booking in place[1]))
    misfit = wanted.capacity and seats.misfit(wanted.capacity, seat, seats.moments(sharing, wanted.start))
    return f" Beside the seats that are booked, a replica has {misfit.lack}. {misfit.advice}".rstrip() if misfit else ""


def _sized(seat: Seat | None, offer: Offer) -> Seat | None:
    """Returns a seat with the size, the batch and the share that it would have on this offer."""
    return offer.capacity.sized(seat) if seat and offer.capacity else None
