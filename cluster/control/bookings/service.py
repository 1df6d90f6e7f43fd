"""The booking service quotes, makes, extends, cancels and lists bookings."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from heapq import nsmallest
from operator import attrgetter
from typing import TypeVar

from cluster.booking import availability
from cluster.booking.calendar import Calendar
from cluster.booking.draft import CalendarDraft
from cluster.booking.pricing import charged
from cluster.common.errors import Conflict, NotFound, OutOfFunds, Refusal, Unavailable
from cluster.common.ids import new_id
from cluster.control.bookings import views
from cluster.control.bookings.history import booking_ids, look_up_booking
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.bookings.sale import BookingRequest, Sale, cancel_booking, start_of
from cluster.control.common.accounts import require_tenant
from cluster.control.common.confirmations import Plan, Planned, Shown, confirmed
from cluster.control.common.indexes import ObservedIndex
from cluster.control.common.service import Cached, Service, ServiceContext
from cluster.control.keys.records import owner_keys
from cluster.ledger.state import Decide, LedgerState
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import Booking
from cluster.protocol.callers import OPERATOR, Caller, ChangeContext

T = TypeVar("T")

_PROFILE_WITHIN = timedelta(minutes=30)
"""An engine that is started only to be profiled is given up after this long."""
_NOTHING_SEEN = ActualState()


class BookingService(Service):
    def __init__(self, context: ServiceContext) -> None:
        super().__init__(context)
        self._index = Cached[ObservedIndex]()

    async def quote(self, caller: Caller, request: BookingRequest) -> views.QuoteView:
        plan = partial(self._sell, caller, "quote", request)
        return await self.preview_spending(caller, request.tenant, plan)

    async def book(
        self, origin: ChangeContext, request: BookingRequest, confirmation: str | None = None
    ) -> views.NewBookingView:
        """Makes a booking. With the `confirmation` of a quote, it is made only on the terms that were quoted."""
        name = new_id("bk")
        plan = partial(self._sell, origin.caller, name, request)
        if request.repeat:  # The answer needs the history, whose absence must refuse the sale, and not follow it.
            booking_ids(self.context.db, limit=0)
        made = await self.spend(origin, name, request.tenant, confirmed(plan, confirmation))
        occurrences = await self.find(origin.caller, series=made) if request.repeat else None
        return views.NewBookingView(**vars(await self.get(origin.caller, made)), occurrences=occurrences)

    async def preview_extension(self, caller: Caller, booking_id: str, by: timedelta) -> views.ExtensionView:
        plan = partial(self._extend, caller, booking_id, by)
        return await self.preview_spending(caller, self.visible_to(caller, booking_id).tenant, plan)

    async def extend(
        self, origin: ChangeContext, booking_id: str, by: timedelta, confirmation: str | None = None
    ) -> views.BookingView:
        decide = confirmed(partial(self._extend, origin.caller, booking_id, by), confirmation)
        await self.spend(origin, booking_id, self.visible_to(origin.caller, booking_id).tenant, decide)
        return await self.get(origin.caller, booking_id)

    async def preview_cancellation(
        self, caller: Caller, booking_id: str, *, series: bool = False
    ) -> views.CancellationView:
        return self._preview(caller, partial(self._cancel, caller, booking_id, series))

    async def cancel(
        self, origin: ChangeContext, booking_id: str, confirmation: str | None = None, *, series: bool = False
    ) -> views.BookingView:
        plan = partial(self._cancel, origin.caller, booking_id, series)
        await self.context.change(origin, booking_id, confirmed(plan, confirmation))
        return await self.get(origin.caller, booking_id)

    async def get(self, caller: Caller, booking_id: str) -> views.BookingView:
        return self.view(self.visible_to(caller, booking_id))

    async def find(
        self,
        caller: Caller,
        tenant: str | None = None,
        series: str | None = None,
        live: bool | None = None,
        after: str | None = None,
        limit: int = -1,
        newest_first: bool = False,
    ) -> list[views.BookingView]:
        """Returns the bookings that match, in the order in which they were made or its reverse."""
        require_tenant(self.state, tenant)
        if after:
            self.visible_to(caller, after)
        tenant, member = caller.scope(tenant, for_members=True), caller.only_member
        found = booking_ids(self.context.db, tenant, series, live, after or None, limit, newest_first, member)
        return [await self.get(caller, booking_id) for booking_id in found]

    async def upcoming(
        self, caller: Caller, tenant: str | None, series: str | None, before: datetime, after: str | None, limit: int
    ) -> list[views.BookingView]:
        """Returns the live bookings that start before then, soonest first.

        They are ordered by the start that was booked, which never changes, so that no page skips or repeats one.
        """
        require_tenant(self.state, tenant)
        order = attrgetter("booked_start", "id")
        last = order(self.visible_to(caller, after)) if after else None
        due = (b for b in self.state[Calendar].due(before) if caller.may_see(b.tenant, b.member))
        found = (b for b in due if tenant in (None, b.tenant) and series in (None, b.series) and b.start < before)
        soonest = nsmallest(limit, (booking for booking in found if not last or order(booking) > last), key=order)
        return list(map(self.view, soonest))

    async def delayed(self) -> list[views.BookingView]:
        """Returns the bookings that have taken their devices and are not being served."""
        due = self.state[Calendar].due(self.context.clock())
        return [self.view(booking) for booking in due if not booking.is_active or booking.is_down]

    async def availability(
        self,
        model: str | None,
        gpu_type: str | None,
        start: datetime | None,
        duration: timedelta,
        steps: int,
        caller: Caller = OPERATOR,
    ) -> views.AvailabilityView:
        """Returns what is free for a whole window, and in each of `steps` equal parts of it."""
        now, catalog = self.context.clock(), self.context.offers()
        draft, first = CalendarDraft(self.state[Calendar], now), start_of(start, now)
        if model:
            caller.require_model(model := self.context.model_names.get(model, model))
        offers = catalog.all_offers(model, gpu_type, caller.tenant)

        def free(start: datetime, end: datetime) -> views.FreeCapacity:
            gpus = availability.free_devices(draft, offers, start, end)
            rate = availability.fastest_seat(draft, offers, start, end)
            return views.FreeCapacity(start=start, end=end, gpus=gpus, seat_tokens_per_s=rate)

        edges = [first + duration * step / steps for step in range(steps + 1)] if steps else []
        periods = list(map(free, edges, edges[1:]))
        return views.AvailabilityView(**dict(free(first, first + duration)), model=model, periods=periods)

    async def offers(self, caller: Caller) -> list[views.OfferView]:
        catalog = self.context.offers()  # The operator is shown what it could book for any tenant.
        types = partial(catalog.types_for_sale, tenant=caller.tenant or min(catalog.opted_in, default=None))
        names = filter(caller.may_use, self.context.models)
        found = (views.OfferView(model=n, gpu=types(n, seats=False), seat=types(n, seats=True)) for n in names)
        return [offer for offer in found if offer.gpu or offer.seat]

    async def bare_types(self, caller: Caller) -> list[str]:
        return sorted(self.context.offers().bookable.gpus_by_type) if caller.may_use_any_model else []

    def visible_to(self, caller: Caller, booking_id: str) -> Booking:
        """Returns a booking. To a tenant or a member, the booking of another does not exist."""
        booking = look_up_booking(self.state, self.context.db, booking_id)
        if booking is None or not caller.may_see(booking.tenant, booking.member):
            raise NotFound("booking_not_found", f"There is no booking {booking_id[:80]!r}.")
        return booking

    def view(self, booking: Booking) -> views.BookingView:
        context = self.context
        actual, status = context.cluster.actual or _NOTHING_SEEN, context.cluster.status
        # The index keeps both objects alive, so their ids cannot be reused.
        index = self._index.get((id(actual), id(status)), lambda: ObservedIndex(actual, status))
        model, is_served = context.models.get(booking.model), bool(booking.bare) or context.gateways_serve(booking.id)
        return views.booking_view(self.state, booking, index, model, context.clock(), gateways_serve=is_served)

    def cancel_all(self, caller: Caller, bookings: Iterable[Booking], now: datetime) -> Planned[views.CancellationView]:
        """Cancels bookings as a part of a plan. Only a tenant pays fees for that."""
        ending, fees = [], {}
        for booking in sorted(bookings, key=attrgetter("booked_start", "id")):
            caller.require_own(owner_keys(self.state, booking.made_by), "cancel only the bookings that it made")
            fees[booking.id] = self.view(booking).cancel_fee_nanos if caller.tenant else 0
            if (yield from cancel_booking(booking, now, fees[booking.id])):
                ending.append(booking)
        return views.cancellation_view(ending, fees, sum(charged(booking, now) for booking in ending))

    async def preview_spending(self, caller: Caller, tenant: str, plan: Plan[Shown]) -> Shown:
        async def preview() -> Shown:
            return self._preview(caller, plan)

        return await self._in_turn(tenant, preview)

    async def spend(self, origin: ChangeContext, subject: str, tenant: str, decide: Decide) -> str:
        await self.context.leases.until_known()
        return await self._in_turn(tenant, partial(self.context.change, origin, subject, decide))

    async def _in_turn(self, tenant: str, sell: Callable[[], Awaitable[T]]) -> T:
        """Runs a sale after the waitlist has had its turn, and recalls the gateways' leases if it seems too dear."""
        try:
            return await self.context.waitlist.after_entries(sell)
        except OutOfFunds:
            async with self.context.leases.recalled(tenant):
                return await self.context.waitlist.after_entries(sell)

    def sale(self, caller: Caller, now: datetime) -> Sale:
        if self.context.cluster.draining:
            raise Unavailable("draining", "Slotbook is stopping. Book again once it is back.")
        self.context.waitlist.require_tried(now)
        return Sale(self.state, self.context.offers(), self.context.gateways.leased, caller, now)

    def _sell(
        self, caller: Caller, name: str, request: BookingRequest, state: LedgerState, now: datetime
    ) -> Planned[views.QuoteView]:
        sale = self.sale(caller, now)
        request = replace(request, model=self.context.model_names.get(request.model, request.model))
        try:
            made = yield from sale.book(name, request)
        except Conflict:
            if request.seat:
                self.ask_for_profile(sale, request)
            raise
        return views.quote_view(state, sale.catalog, made, sale.whole_device_nanos(made))

    def _extend(
        self, caller: Caller, booking_id: str, by: timedelta, state: LedgerState, now: datetime
    ) -> Planned[views.ExtensionView]:
        before = self.visible_to(caller, booking_id)
        yield from self.sale(caller, now).extend(before, by)
        return views.extension_view(before, state[LIVE_BOOKINGS][booking_id])

    def _cancel(
        self, caller: Caller, booking_id: str, series: bool, state: LedgerState, now: datetime
    ) -> Planned[views.CancellationView]:
        named = self.visible_to(caller, booking_id)
        others = booking_ids(self.context.db, series=named.series) if series and named.series else ()
        return self.cancel_all(caller, (self.visible_to(caller, name) for name in others or [booking_id]), now)

    def ask_for_profile(self, sale: Sale, request: BookingRequest) -> None:
        """Asks for a profile on a type of device that has none, since a seat that was refused may fit there.

        That may start an engine. It is the one effect that a quote has.
        """
        with suppress(Refusal):
            for offer in sale.catalog.offers(
                request.model, seats=True, gpu_type=request.gpu_type, tenant=request.tenant
            ):
                if not offer.capacity and offer.starts_engines:
                    place = offer.untrusted_host or offer.type
                    self.context.cluster.to_profile.setdefault(request.model, (place, sale.now + _PROFILE_WITHIN))
