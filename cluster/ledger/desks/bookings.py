"""Bookings, availability and the capacity profile."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import islice
from typing import Any

from cluster.booking import availability
from cluster.booking.booking import Booking
from cluster.booking.draft import Draft
from cluster.config import Capacity
from cluster.errors import Conflict, NotFound, OutOfFunds, Refusal, Unavailable
from cluster.ledger.books import Books
from cluster.ledger.callers import Ask, Caller, new_id
from cluster.ledger.decisions import bookings, limits
from cluster.ledger.decisions.bookings import BookingRequest, Sale
from cluster.ledger.desks.desk import Desk
from cluster.ledger.records import BookingMade, Event
from cluster.ledger.views import bookings as views
from cluster.ledger.views.delays import Scene
from cluster.ledger.writer import Decide

_PROFILE_WITHIN = timedelta(minutes=30)


class BookingDesk(Desk):
    _scene: Scene | None = None

    async def quote(self, caller: Caller, request: BookingRequest) -> views.QuoteView:
        """The very decision that `book` would make now, taken back."""

        def rehearse() -> views.QuoteView:
            now = self._clock()
            with self._books.trial():
                events = self._books.follow(self._sell(caller, "quote", request, now), now, caller.key)
                made = [self._books.live[event.booking] for event in events if isinstance(event, BookingMade)]
                return views.quote_view(self._books, made)

        try:
            return rehearse()
        except OutOfFunds:
            async with self._recalled(request.tenant):
                return rehearse()

    async def book(self, ask: Ask, request: BookingRequest) -> views.MadeView:
        name = new_id("bk")
        made = await self._spend(ask, name, request.tenant, lambda _, now: self._sell(ask.caller, name, request, now))
        occurrences = await self.bookings(ask.caller, series=made) if request.repeat else None
        return views.MadeView(**vars(await self.booking(ask.caller, made)), occurrences=occurrences)

    async def extend(self, ask: Ask, booking_id: str, by: timedelta) -> views.BookingView:
        def decide(books: Books, now: datetime) -> Iterator[Event]:
            return self._sale(ask.caller, now).extend(self._find_booking(ask.caller, booking_id), by)

        await self._spend(ask, booking_id, self._find_booking(ask.caller, booking_id).tenant, decide)
        return await self.booking(ask.caller, booking_id)

    async def cancel(self, ask: Ask, booking_id: str, *, series: bool = False) -> views.BookingView:
        def decide(books: Books, now: datetime) -> Iterator[Event]:
            named = self._find_booking(ask.caller, booking_id)
            others = self._reader.projection.booking_ids(series=named.series) if series and named.series else ()
            for name in others or [booking_id]:
                booking = self._find_booking(ask.caller, name)
                ask.caller.require_own(booking.made_by, "cancel only the bookings that it made")
                fee = self._booking_view(booking).cancel_fee_nanos if ask.caller.tenant else 0
                yield from bookings.cancel(booking, now, fee)

        await self._change(ask, booking_id, decide)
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
        """The live ones that start before then, in the order in which they take their devices."""
        self._require_tenant(tenant)
        due = self._books.calendar.due(before, after=self._find_booking(caller, after) if after else None)
        found = (b for b in due if tenant in (None, b.tenant) and series in (None, b.series) and b.start < before)
        return list(map(self._booking_view, islice(found, limit)))

    async def delays(self) -> list[views.BookingView]:
        due = self._books.calendar.due(self._clock())
        return [self._booking_view(booking) for booking in due if not booking.is_active or booking.is_down]

    async def availability(
        self, model: str | None, gpu_type: str | None, start: datetime | None, duration: timedelta, steps: int
    ) -> views.AvailabilityView:
        now, market = self._clock(), self._market()
        draft, first = Draft(self._books.calendar, now), bookings.start_of(start, now)
        offers = market.all_offers(model, gpu_type)

        def free(start: datetime, end: datetime) -> views.Free:
            gpus = availability.free_devices(draft, offers, start, end)
            rate = availability.fastest_seat(draft, offers, start, end)
            return views.Free(start=start, end=end, gpus=gpus, seat_tokens_per_s=rate)

        edges = [first + duration * step / steps for step in range(steps + 1)] if steps else []
        periods = list(map(free, edges, edges[1:]))
        return views.AvailabilityView(**dict(free(first, first + duration)), model=model, periods=periods)

    async def capacity(self, version: int | None = None) -> views.CapacityView:
        if (version := version or len(self._books.capacities)) not in self._books.capacities:
            raise NotFound("capacity_not_found", f"The capacity profile has no version {version}.")
        return views.capacity_view(self._books, version)

    async def change_capacity(self, ask: Ask, changes: Mapping[str, Any]) -> views.CapacityView:
        def decide(books: Books, now: datetime) -> Iterator[Event]:
            changed = Capacity.model_validate(dict(books.current_capacity) | dict(changes))
            return limits.change(books, self._config.capacity, changed)

        await self._change(ask, "capacity", decide)
        return await self.capacity()

    async def _spend(self, ask: Ask, subject: str, tenant: str, decide: Decide) -> str:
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

    def _sell(self, caller: Caller, name: str, request: BookingRequest, now: datetime) -> Iterator[Event]:
        sale = self._sale(caller, now)
        try:
            yield from sale.book(name, request)
        except Conflict:
            if request.seat:
                self._ask_for_profile(sale, request)
            raise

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
