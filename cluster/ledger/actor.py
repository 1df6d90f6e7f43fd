"""The actor that alone writes tenants, keys, bookings and money."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta
from itertools import dropwhile, islice

from cluster.booking import lifecycle
from cluster.booking.booking import Booking
from cluster.clock import Clock, utc_now
from cluster.config import Config, ModelConfig
from cluster.errors import OutOfFunds, Unavailable
from cluster.ledger import catalog, decisions, fleet_views, records, views
from cluster.ledger.books import Books
from cluster.ledger.callers import OPERATOR, Ask, Caller, new_id, new_secret, sha256
from cluster.ledger.gateways import Gateways
from cluster.ledger.messages import Report, Snapshot, Version
from cluster.ledger.projection import Dimension
from cluster.ledger.publisher import Publisher
from cluster.ledger.routes import build_routes
from cluster.ledger.writer import Decide, Writer
from cluster.paths import Paths
from cluster.reconcile.state import Desired, Observed, Outlook

_TICK_S = 0.2
_OBSERVED_WITHIN_S = 5


class Ledger:
    def __init__(self, config: Config, paths: Paths, operator_sha256s: Collection[str], clock: Clock = utc_now) -> None:
        self._config = config
        self._operator_sha256s = operator_sha256s
        self._clock = clock
        self._writer = Writer(paths, clock)
        self._books = self._writer.books
        self._gateways = Gateways()
        self._publisher = Publisher(config.gateway, self._gateways, clock)
        self._callers = self._read_callers()
        self._catalog = catalog.read_catalog(config.models, self._books)
        self._observed: Observed | None = None
        self._looked = asyncio.Event()
        self._outlook = Outlook()
        self._recalls: Counter[str] = Counter()
        self._activated_in: dict[str, Version] = {}
        self._draining = False
        self._timer = asyncio.create_task(self._keep_time())

    def __repr__(self) -> str:
        return "Ledger"

    # For the reconciler

    async def desired(self) -> Desired:
        return self._desired()

    async def observe(self, observed: Observed, outlook: Outlook) -> None:
        self._observed, self._outlook = observed, outlook
        self._publish()
        self._looked.set()

        def advance(books: Books, now: datetime) -> list[records.Event]:
            desired = self._desired()
            moves = (lifecycle.on_news(booking, desired, observed, outlook, now) for booking in desired.bookings)
            return [event for event in moves if event]

        await self._commit("ledger", advance)

    async def drain(self, *, stopping: bool) -> None:
        self._draining = True
        if self._observed:
            self._publisher.publish(draining=True, stopping=stopping)
        await self._publisher.until_known()

    async def gateway_reports(self) -> list[Report]:
        return self._gateways.live(self._clock())

    # For the gateways

    async def watch(self, seen: Version | None) -> Snapshot | None:
        return await self._publisher.next_after(seen)

    async def report(self, report: Report) -> tuple[bool, dict[str, int]]:
        """Returns whether its usage and findings are now recorded, and the leases granted."""
        self._gateways.hear(report, self._clock())
        self._publisher.wake()

        def record(books: Books, now: datetime) -> list[records.Event]:
            usage = decisions.ship(books, report.usage) if report.usage else []
            return [*usage, *decisions.record_findings(books, report.findings)]

        booked = False
        if report.usage or report.findings:
            with suppress(Unavailable):  # the gateway keeps them; `faults` says why
                await self._commit(report.gateway, record)
                self._gateways.booked(report)
                booked = True
        return booked, {name: await self._lease(report.gateway, name, nanos) for name, nanos in report.wanted.items()}

    # For the API

    async def create_tenant(self, ask: Ask, name: str, credit_nanos: int | None) -> views.TenantView:
        await self._change(ask, name, lambda books, now: decisions.create_tenant(books, name, credit_nanos))
        return views.tenant_view(self._books, name, self._clock())

    async def add_credit(self, ask: Ask, name: str, nanos: int) -> views.TenantView:
        await self._change(ask, name, lambda books, now: decisions.add_credit(books, name, nanos))
        return views.tenant_view(self._books, name, self._clock())

    async def tenants(self) -> list[views.TenantView]:
        return [views.tenant_view(self._books, name, self._clock()) for name in self._books.tenants]

    async def create_key(self, ask: Ask, tenant: str, name: str | None) -> views.KeyView:
        secret = new_secret()
        key = records.KeyCreated(key=new_id("key"), tenant=tenant, sha256=sha256(secret), name=name)
        key_id = await self._change(ask, key.key, lambda books, now: decisions.create_key(books, key))
        return views.key_view(self._books.keys[key_id], secret if key_id == key.key else None)

    async def revoke_key(self, ask: Ask, key_id: str) -> views.KeyView:
        await self._change(ask, key_id, lambda books, now: decisions.revoke_key(books, ask.caller, key_id))
        return views.key_view(self._books.keys[key_id])

    async def keys(self, tenant: str | None) -> list[views.KeyView]:
        self._require_tenant(tenant)
        return [views.key_view(key) for key in self._books.keys.values() if tenant in (None, key.tenant)]

    async def book(self, ask: Ask, tenant: str, model: str, duration: timedelta) -> views.BookingView:
        if self._draining:
            raise Unavailable("draining", "Slotbook is stopping. Book again once it is back.")
        booking_id = new_id("bk")

        def decide(books: Books, now: datetime) -> list[records.Event]:
            request = decisions.BookingRequest(booking_id, tenant, self._catalog.find(model), duration)
            return decisions.book(
                books, request, self._config.prices, self._require_observed(), self._gateways.leased(tenant), now
            )

        try:
            made = await self._change(ask, booking_id, decide)
        except OutOfFunds:
            async with self._recalled(tenant):
                made = await self._change(ask, booking_id, decide)
        return self._booking_view(self._books.bookings[made])

    async def cancel(self, ask: Ask, booking_id: str) -> views.BookingView:
        await self._change(ask, booking_id, lambda books, now: decisions.cancel(books, ask.caller, booking_id, now))
        return self._booking_view(self._books.bookings[booking_id])

    async def booking(self, caller: Caller, booking_id: str) -> views.BookingView:
        return self._booking_view(decisions.find_booking(self._books, caller, booking_id))

    async def bookings(
        self, caller: Caller, tenant: str | None, after: str | None, limit: int
    ) -> list[views.BookingView]:
        """In the order in which they were made."""
        self._require_tenant(tenant)
        rest = iter(self._books.bookings.values())
        if after:
            decisions.find_booking(self._books, caller, after)
            rest = islice(dropwhile(lambda booking: booking.id != after, rest), 1, None)
        return [self._booking_view(b) for b in islice((b for b in rest if tenant in (None, b.tenant)), limit)]

    async def usage(self, only: Mapping[Dimension, str], by: Sequence[Dimension]) -> views.UsageView:
        self._require_tenant(only.get("tenant"))
        return views.usage_view(self._books, await self._writer.usage(only), only, by, self._clock())

    async def devices(self) -> list[fleet_views.DeviceView]:
        fleet = self._fleet()
        return list(map(fleet.device, fleet.observed.devices))

    async def models(self) -> list[fleet_views.ModelView]:
        return list(map(self._fleet().model, self._catalog.models.values()))

    async def faults(self) -> list[str]:
        """What is wrong that belongs to no device or engine."""
        return list(self._desired().faults)

    async def model_config(self, name: str) -> ModelConfig:
        return self._catalog.find(name)

    async def observed(self) -> Observed:
        return self._require_observed()

    async def until_observed(self) -> None:
        """Until what has just happened shows in the views. The look under way may have begun before it."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_OBSERVED_WITHIN_S):
                for _ in range(2):
                    self._looked.clear()
                    await self._looked.wait()

    async def add_model(self, ask: Ask, model: ModelConfig, *, replace: bool) -> fleet_views.ModelView:
        configured = self._config.models
        return await self._change_model(
            ask, model.name, lambda books, now: catalog.add(configured, books, model, replace=replace)
        )

    async def set_loaded(self, ask: Ask, name: str, *, loaded: bool) -> fleet_views.ModelView:
        configured = self._config.models
        return await self._change_model(
            ask, name, lambda books, now: catalog.set_loaded(configured, books, name, loaded=loaded)
        )

    async def forget_evidence(self, ask: Ask, name: str) -> fleet_views.ModelView:
        return await self._change_model(
            ask, name, lambda books, now: catalog.forget_evidence(books, name, self._fleet().routes)
        )

    async def remove_model(self, ask: Ask, name: str) -> None:
        await self._change(ask, name, lambda books, now: catalog.remove(self._config.models, books, name))

    async def _change_model(self, ask: Ask, name: str, decide: Decide) -> fleet_views.ModelView:
        await self._change(ask, name, decide)
        await self.until_observed()
        return self._fleet().model(self._catalog.find(name))

    async def _change(self, ask: Ask, subject: str, decide: Decide) -> str:
        """Returns once the gateways know, with the id of what was made, now or by the first such request."""

        def once(books: Books, now: datetime) -> list[records.Event]:
            nonlocal subject
            if earlier := decisions.earlier_subject(books, ask):
                subject = earlier
                return []
            return [*decide(books, now), *decisions.remember(ask, subject)]

        await self._commit(ask.caller.key, once)
        await self._publisher.until_known()
        return subject

    async def _commit(self, actor: str, decide: Decide) -> None:
        if not (events := await self._writer.commit(actor, decide)):
            return
        if any(isinstance(event, records.KeyCreated | records.KeyRevoked) for event in events):
            self._callers = self._read_callers()
        if any(isinstance(event, records.ModelChanged) for event in events):
            self._catalog = catalog.read_catalog(self._config.models, self._books)
        self._publish()

    async def _lease(self, gateway: str, tenant: str, wanted: int) -> int:
        async def grant(nanos: int) -> int:
            async with self._writer.turn:
                free = self._books.uncommitted(tenant)
                return self._gateways.grant(gateway, tenant, nanos, free, sparingly=self._recalls[tenant] > 0)

        granted = await grant(wanted)
        if granted < wanted and self._gateways.leased(tenant, besides=gateway):
            async with self._recalled(tenant, besides=gateway):
                granted += await grant(wanted - granted)
        return granted

    @asynccontextmanager
    async def _recalled(self, tenant: str, *, besides: str | None = None) -> AsyncIterator[None]:
        self._recalls[tenant] += 1
        try:
            self._publish()
            await self._publisher.until_known(besides=besides)
            yield
        finally:
            self._recalls[tenant] -= 1
            self._publish()

    async def _keep_time(self) -> None:
        """Bookings end on time even while no reconciler runs."""

        def due(books: Books, now: datetime) -> list[records.Event]:
            return [event for booking in books.live.values() if (event := lifecycle.on_time(booking, now))]

        while True:
            await asyncio.sleep(_TICK_S)
            self._gateways.expire(self._clock())
            try:
                await self._commit("ledger", due)
            except Unavailable:
                await asyncio.sleep(5)  # `faults` says why

    def _publish(self) -> None:
        if self._observed is None:
            return  # with no routes yet, a snapshot would take away those that the gateways have
        version = self._publisher.publish(
            callers=self._callers,
            routes=build_routes(self._desired(), self._observed, self._outlook, self._books, self._clock()),
            recalled=frozenset(+self._recalls),
            settled=self._outlook.settled,
            draining=self._draining,
        )
        active = (booking.id for booking in self._books.live.values() if booking.is_active)
        self._activated_in = {booking: self._activated_in.get(booking, version) for booking in active}

    def _desired(self) -> Desired:
        now = self._clock()
        return Desired(
            models=self._catalog.models,
            unloaded_at=self._catalog.unloaded_at,
            changed_at={name: at for name, (at, _) in self._books.model_changes.items()},
            bookings=tuple(self._books.live.values()),
            loads=self._gateways.loads(now),
            waiting_s=self._gateways.waiting_s(now),
            faults=tuple(filter(None, [self._writer.fault, *self._gateways.provider_faults(now).values()])),
            drain_timeout=self._config.gateway.drain_timeout,
        )

    def _read_callers(self) -> dict[str, Caller]:
        keys = (key for key in self._books.keys.values() if not key.revoked_at)
        callers = {key.sha256: Caller(key.id, key.tenant, self._books.tenants[key.tenant].prepaid) for key in keys}
        return callers | dict.fromkeys(self._operator_sha256s, OPERATOR)

    def _booking_view(self, booking: Booking) -> views.BookingView:
        now, version = self._clock(), self._activated_in.get(booking.id)
        return views.booking_view(booking, now, announced=bool(version and self._gateways.all_know(version, now)))

    def _fleet(self) -> fleet_views.Fleet:
        faults = self._gateways.provider_faults(self._clock())
        routes = self._publisher.snapshot.routes
        return fleet_views.Fleet(self._desired(), self._require_observed(), self._outlook, routes, faults, self._books)

    def _require_observed(self) -> Observed:
        if self._observed is None:
            raise Unavailable("starting", "Slotbook is starting. Try again shortly.")
        return self._observed

    def _require_tenant(self, name: str | None) -> None:
        if name is not None:
            decisions.find_tenant(self._books, name)
