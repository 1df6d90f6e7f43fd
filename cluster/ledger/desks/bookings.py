"""Bookings, availability and the capacity profile."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from heapq import nsmallest
from operator import attrgetter
from typing import Any

from cluster.booking import availability
from cluster.booking.draft import CalendarDraft
from cluster.booking.pricing import charged
from cluster.common.errors import Conflict, NotFound, OutOfFunds, Refusal, Unavailable
from cluster.common.ids import new_id
from cluster.config.booking import CapacityConfig
from cluster.ledger.decisions import bookings, limits
from cluster.ledger.decisions.bookings import BookingRequest, Sale
from cluster.ledger.decisions.confirmations import Plan, Shown, confirmed, rehearse
from cluster.ledger.desks.desk import Desk
from cluster.ledger.records import Event
from cluster.ledger.state import LedgerState
from cluster.ledger.views import bookings as views
from cluster.ledger.views import previews
from cluster.ledger.views.delays import Scene
from cluster.ledger.writer import Decide
from cluster.protocol.booking import Booking
from cluster.protocol.callers import Caller, ChangeContext

_PROFILE_WITHIN = timedelta(minutes=30)


class BookingDesk(Desk):
    _scene: Scene | None = None

    async def quote(self, caller: Caller, request: BookingRequest) -> previews.QuoteView:
        plan = partial(self._sell, caller, "quote", request)
        return await self._preview_spending(caller, request.tenant, plan)

    async def book(
        self, ask: ChangeContext, request: BookingRequest, confirmation: str | None = None
    ) -> views.MadeView:
        name = new_id("bk")
        plan = partial(self._sell, ask.caller, name, request)
        made = await self._spend(ask, name, request.tenant, confirmed(plan, confirmation))
        occurrences = await self.bookings(ask.caller, series=made) if request.repeat else None
        return views.MadeView(**vars(await self.booking(ask.caller, made)), occurrences=occurrences)

    async def preview_extension(self, caller: Caller, booking_id: str, by: timedelta) -> previews.ExtensionView:
        plan = partial(self._extend, caller, booking_id, by)
        return await self._preview_spending(caller, self._find_booking(caller, booking_id).tenant, plan)

    async def extend(
        self, ask: ChangeContext, booking_id: str, by: timedelta, confirmation: str | None = None
    ) -> views.BookingView:
        decide = confirmed(partial(self._extend, ask.caller, booking_id, by), confirmation)
        await self._spend(ask, booking_id, self._find_booking(ask.caller, booking_id).tenant, decide)
        return await self.booking(ask.caller, booking_id)

    async def preview_cancellation(
        self, caller: Caller, booking_id: str, *, series: bool = False
    ) -> previews.CancellationView:
        return rehearse(partial(self._cancel, caller, booking_id, series), self._books, self._clock(), caller.key)

    async def cancel(
        self, ask: ChangeContext, booking_id: str, confirmation: str | None = None, *, series: bool = False
    ) -> views.BookingView:
        plan = partial(self._cancel, ask.caller, booking_id, series)
        await self._change(ask, booking_id, confirmed(plan, confirmation))
        return await self.booking(ask.caller, booking_id)

    async def booking(self, caller: Caller, booking_id: str) -> views.BookingView:
        return self._booking_view(self._find_booking(caller, booking_id))

    async def bookings(
        self,
        caller: Caller,
        tenant: str | None = None,
        series: str | None = None,
        live: bool | None = None,
        after: str | None = None,
        limit: int = -1,
        newest_first: bool = False,
    ) -> list[views.BookingView]:
        self._require_tenant(tenant)
        if after:
            self._find_booking(caller, after)
        projection = self._reader.projection
        found = projection.booking_ids(caller.scope(tenant), series, live, after or None, limit, newest_first)
        return [await self.booking(caller, booking_id) for booking_id in found]

    async def coming(
        self, caller: Caller, tenant: str | None, series: str | None, before: datetime, after: str | None, limit: int
    ) -> list[views.BookingView]:
        """The live ones that start before then, the soonest first.

        They are ordered by the start that was booked, which never changes, so that no page skips or repeats one.
        """
        self._require_tenant(tenant)
        turn = attrgetter("booked_start", "id")
        last = turn(self._find_booking(caller, after)) if after else None
        due = self._books.calendar.due(before)
        found = (b for b in due if tenant in (None, b.tenant) and series in (None, b.series) and b.start < before)
        soonest = nsmallest(limit, (booking for booking in found if not last or turn(booking) > last), key=turn)
        return list(map(self._booking_view, soonest))

    async def delays(self) -> list[views.BookingView]:
        due = self._books.calendar.due(self._clock())
        return [self._booking_view(booking) for booking in due if not booking.is_active or booking.is_down]

    async def availability(
        self, model: str | None, gpu_type: str | None, start: datetime | None, duration: timedelta, steps: int
    ) -> views.AvailabilityView:
        now, market = self._clock(), self._market()
        draft, first = CalendarDraft(self._books.calendar, now), bookings.start_of(start, now)
        offers = market.all_offers(model, gpu_type)

        def free(start: datetime, end: datetime) -> views.Free:
            gpus = availability.free_devices(draft, offers, start, end)
            rate = availability.fastest_seat(draft, offers, start, end)
            return views.Free(start=start, end=end, gpus=gpus, seat_tokens_per_s=rate)

        edges = [first + duration * step / steps for step in range(steps + 1)] if steps else []
        periods = list(map(free, edges, edges[1:]))
        return views.AvailabilityView(**dict(free(first, first + duration)), model=model, periods=periods)

    async def offers(self, caller: Caller) -> list[views.OfferView]:
        types = self._market().types_for_sale
        names = filter(caller.may_use, self._catalog.models)
        found = (views.OfferView(model=n, gpu=types(n, seats=False), seat=types(n, seats=True)) for n in names)
        return [offer for offer in found if offer.gpu or offer.seat]

    async def capacity(self, version: int | None = None) -> views.CapacityView:
        if (version := version or len(self._books.capacities)) not in self._books.capacities:
            raise NotFound("capacity_not_found", f"The capacity profile has no version {version}.")
        return views.capacity_view(self._books, version)

    async def change_capacity(self, ask: ChangeContext, changes: Mapping[str, Any]) -> views.CapacityView:
        def decide(books: LedgerState, now: datetime) -> Iterator[Event]:
            changed = CapacityConfig.model_validate(dict(books.current_capacity) | dict(changes))
            return limits.change(books, self._config.capacity, changed)

        await self._change(ask, "capacity", decide)
        return await self.capacity()

    async def _preview_spending(self, caller: Caller, tenant: str, plan: Plan[Shown]) -> Shown:
        try:
            return rehearse(plan, self._books, self._clock(), caller.key)
        except OutOfFunds:
            async with self._recalled(tenant):
                return rehearse(plan, self._books, self._clock(), caller.key)

    async def _spend(self, ask: ChangeContext, subject: str, tenant: str, decide: Decide) -> str:
        await self._until_leases_known()
        try:
            return await self._change(ask, subject, decide)
        except OutOfFunds:
            async with self._recalled(tenant):
                return await self._change(ask, subject, decide)

    def _sale(self, caller: Caller, now: datetime) -> Sale:
        if self._draining:
            raise Unavailable("draining", "Slotbook is stopping. Book again once it is back.")
        return Sale(self._books, self._market(), self._gateways.leased, caller, now)

    def _sell(
        self, caller: Caller, name: str, request: BookingRequest, books: LedgerState, now: datetime
    ) -> Generator[Event, None, previews.QuoteView]:
        sale = self._sale(caller, now)
        try:
            made = yield from sale.book(name, request)
        except Conflict:
            if request.seat:
                self._ask_for_profile(sale, request)
            raise
        return previews.quote_view(books, made)

    def _extend(
        self, caller: Caller, booking_id: str, by: timedelta, books: LedgerState, now: datetime
    ) -> Generator[Event, None, previews.ExtensionView]:
        before = self._find_booking(caller, booking_id)
        yield from self._sale(caller, now).extend(before, by)
        return previews.extension_view(before, books.live[booking_id])

    def _cancel(
        self, caller: Caller, booking_id: str, series: bool, books: LedgerState, now: datetime
    ) -> Generator[Event, None, previews.CancellationView]:
        named = self._find_booking(caller, booking_id)
        others = self._reader.projection.booking_ids(series=named.series) if series and named.series else ()
        ending, fees = [], {}
        for name in others or [booking_id]:
            booking = self._find_booking(caller, name)
            caller.require_own(books.owner_keys(booking.made_by), "cancel only the bookings that it made")
            fees[name] = self._booking_view(booking).cancel_fee_nanos if caller.tenant else 0
            if (yield from bookings.cancel(booking, now, fees[name])):
                ending.append(booking)
        return previews.cancellation_view(ending, fees, sum(charged(booking, now) for booking in ending))

    def _ask_for_profile(self, sale: Sale, request: BookingRequest) -> None:
        """A device that has no profile may be what the seat needs."""
        with suppress(Refusal):
            for offer in sale.market.offers(request.model, seats=True, gpu_type=request.gpu_type):
                if not offer.speeds and offer.starts_engines:
                    self._to_profile.setdefault(request.model, (offer.type, sale.now + _PROFILE_WITHIN))

    def _booking_view(self, booking: Booking) -> views.BookingView:
        now, version = self._clock(), self._activated_in.get(booking.id)
        announced = self._is_announced(version, now)
        if not self._scene or not self._scene.is_of(self._observed, self._outlook):
            self._scene = Scene(self._observed, self._outlook)
        model = self._catalog.models.get(booking.model)
        return views.booking_view(self._books, booking, self._scene, model, now, announced=announced)
