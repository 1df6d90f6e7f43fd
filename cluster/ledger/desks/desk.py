"""What every desk shares: the books, the way to change them, and telling the gateways."""

import asyncio
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from datetime import datetime, timedelta

from cluster.booking.bookable_devices import BookableDevices
from cluster.booking.offers import OfferCatalog
from cluster.common.clock import Clock
from cluster.common.errors import NotFound, Unavailable
from cluster.common.event_loop import within
from cluster.common.fence import Fenced
from cluster.common.paths import Paths
from cluster.config.schema import Config
from cluster.control.bookings import lifecycle
from cluster.ledger.decisions import catalog, feeds, keys, limits, maintenance, progress, repeats, sign_ins, tenants
from cluster.ledger.gateways import Gateways
from cluster.ledger.publisher import Publisher
from cluster.ledger.reader import Reader
from cluster.ledger.records import Event
from cluster.ledger.routes import Router
from cluster.ledger.state import LedgerState
from cluster.ledger.writer import Decide, Writer
from cluster.protocol.booking import Booking
from cluster.protocol.callers import OPERATOR, BootInfo, Caller, ChangeContext, SignIn
from cluster.protocol.reconcile import ActualState, ReconcileStatus, TargetState
from cluster.protocol.records import EngineLoaded
from cluster.protocol.snapshot import SnapshotVersion

LEDGER = "ledger"
"""The actor of the changes that nobody asked for."""

_FIRST_REPORT_WITHIN_S = 15
_ENDED_WITHIN = timedelta(seconds=1)
_CURRENT_FOR = timedelta(milliseconds=500)
_UNPUBLISHED = ("accounts", "tallies", "shipped", "remembered", "status", "live")
"""Tables that no snapshot shows, apart from the live bookings that have taken their devices."""


class Desk(Fenced):
    def __init__(self, config: Config, paths: Paths, reader: Reader, boot: BootInfo, clock: Clock) -> None:
        super().__init__(paths)
        self._config = config
        self._paths = paths
        self._reader = reader
        self._books = reader.state
        self._books_of_sign_ins = reader.state
        self._boot = boot
        self._clock = clock
        self._writer = Writer(reader, clock, self._publish_change)
        self._published: tuple[datetime, object] | None = None
        """When, and from what in the books."""
        self._is_open = False
        self._opening = asyncio.Lock()
        self._gateways = Gateways(secrets.token_hex(8), self._books.toward_makers)
        self._leases_known = asyncio.Event()
        if reader.state.status.boot != boot.id:  # else gateways may hold leases from before this ledger
            self._leases_known.set()
        self._publisher = Publisher(config.gateway, self._gateways, clock)
        self._router = Router()
        self._observed: ActualState | None = None
        self._stock = BookableDevices(ActualState())
        self._stocked: tuple[ActualState | None, frozenset[str]] = (None, frozenset())
        self._outlook = ReconcileStatus()
        self._looked = asyncio.Event()
        self._recalls: Counter[str] = Counter()
        self._activated_in: dict[str, SnapshotVersion] = {}
        self._to_profile: dict[str, tuple[str, datetime]] = {}
        """By model: the type of device, and until when."""
        self._withheld: frozenset[str] = frozenset()
        """Devices that are being given back to Ray."""
        self._driver_faults: tuple[str, ...] = ()
        self._draining = False
        self._damage: str | None = None
        self._known_catalog: tuple[int, catalog.Catalog] | None = None
        self._known_fleet: tuple[object, dict[str, str], list[EngineLoaded]] = (None, {}, [])
        self._known_callers: tuple[tuple[int, int], Mapping[str, Caller]] | None = None
        self._known_sign_ins: tuple[object, Mapping[str, SignIn]] = (None, {})

    async def _change(self, ask: ChangeContext, subject: str, decide: Decide) -> str:
        """Returns once the gateways know, with the id of what was made, now or by the first such request."""
        earlier = None

        def once(books: LedgerState, now: datetime) -> Iterator[Event]:
            nonlocal earlier
            if not (earlier := repeats.earlier_subject(books, ask)):
                yield from decide(books, now)
                yield from repeats.remember(ask, subject)

        await self._commit(ask.caller.key, once)
        await self._publisher.until_known()
        return earlier or subject

    async def _commit(self, actor: str, decide: Decide) -> None:
        async with self._opening:
            if not self._is_open:
                await self._writer.commit(LEDGER, self._open)
                self._is_open = True
        await self._writer.commit(actor, decide)

    def _open(self, books: LedgerState, now: datetime) -> Iterator[Event]:
        """Before any other change, so that none hides how long Slotbook was away."""
        yield from progress.reopen(books, self._boot.id, now)
        yield from progress.adopt_operator_key(books, self._boot.operator_sha256)
        yield from limits.adopt_file(books, self._config.capacity)
        yield from sign_ins.end_unmapped(books, self._config.oidc)
        yield from progress.keep_time(books, now)

    async def _until_leases_known(self, within_s: float = _FIRST_REPORT_WITHIN_S) -> bool:
        with suppress(TimeoutError):
            await within(within_s, self._leases_known.wait())
        return self._leases_known.is_set()

    @asynccontextmanager
    async def _recalled(self, *tenants: str, besides: str | None = None) -> AsyncIterator[None]:
        """The gateways give back their idle leases of these tenants' money."""
        self._recalls.update(tenants)
        try:
            self._publish()
            await self._publisher.until_known(besides=besides)
            yield
        finally:
            self._recalls.subtract(tenants)
            self._publish()

    def _publish_change(self) -> None:
        """Most records hold only usage or bookings for later, of which a snapshot says nothing."""
        now = self._clock()
        if not self._published or now - self._published[0] > _CURRENT_FOR or self._published[1] != self._basis(now):
            self._publish()

    def _basis(self, now: datetime) -> object:
        versions = [table.version for table in self._books.tables.values() if table.name not in _UNPUBLISHED]
        return self._books.calendar.due(now), versions, self._config, self._boot

    def _publish(self) -> None:
        if self._observed is None:
            return  # with no routes yet, a snapshot would take away those that the gateways have
        desired = self._desired()
        self._published = self._clock(), self._basis(self._clock())
        version = self._publisher.publish(
            callers=self._callers(),
            sign_ins=self._sign_ins(),
            feeds=self._feeds(),
            oidc=None if self._publisher.snapshot.read_only else self._config.oidc,
            routes=self._router.routes(
                desired, self._observed, self._outlook, self._books, self._config.gateway, self._clock()
            ),
            limits=self._config.gateway,
            secret=self._boot.secret,
            ledger_node=self._boot.node,
            nodes=frozenset(self._observed.caches),
            handovers=self._gateways.handovers,
            recalled=frozenset(+self._recalls),
            settled=self._outlook.settled,
            draining=self._draining,
        )
        active = (booking.id for booking in desired.bookings if booking.is_active)
        self._activated_in = {booking: self._activated_in.get(booking, version) for booking in active}

    def _desired(self) -> TargetState:
        now, books = self._clock(), self._books
        lately = now - _ENDED_WITHIN
        loading = sum(engine.state == "loading" for engine in self._observed.engines) if self._observed else 0
        faults = [self._writer.fault, self._damage, *self._gateways.provider_faults(now).values()]
        return TargetState(
            models=self._catalog.models,
            unloaded_at=self._catalog.unloaded_at,
            changed_at={name: change.at for name, change in books.model_changes.items()},
            # One whose time is up is served no more, even if its end could not be recorded yet.
            bookings=tuple(b for b in books.calendar.due(now) if not lifecycle.on_time(b, lately)),
            blocked=maintenance.blocked(books, now) | self._withheld,
            drained=books.drained | self._withheld,
            to_profile={model: device_type for model, (device_type, _) in self._to_profile.items()},
            starts_refusal=limits.starts_refusal(books, now, loading),
            draining=self._draining,
            autoscales=self._config.cluster.autoscale is not None,
            loads=self._gateways.loads(now),
            waiting_s=self._gateways.waiting_s(now),
            faults=tuple(filter(None, faults)),
            fatal=self._writer.fault if self._writer.is_fenced else None,
            drain_timeout=self._config.gateway.drain_timeout,
            now=now,
        )

    @property
    def _catalog(self) -> catalog.Catalog:
        version = self._books.model_changes.version
        if not self._known_catalog or self._known_catalog[0] != version:
            self._known_catalog = version, catalog.read_catalog(self._config.models, self._books)
        return self._known_catalog[1]

    def _callers(self) -> Mapping[str, Caller]:
        versions = self._books.keys.version, self._books.tenants.version
        if not self._known_callers or self._known_callers[0] != versions:
            # The key given at the start works before it is recorded too, as on a full disk.
            given = {self._boot.local_sha256, self._boot.operator_sha256} - {
                k.sha256 for k in self._books.keys.values()
            }
            self._known_callers = versions, keys.callers(self._books) | {key: OPERATOR for key in given if key}
        return self._known_callers[1]

    def _sign_ins(self) -> Mapping[str, SignIn]:
        books, callers = self._books_of_sign_ins, self._callers()
        if self._known_sign_ins[0] != (basis := (books.sign_ins.version, callers, self._config.oidc)):
            self._known_sign_ins = basis, sign_ins.standing(books, callers, self._boot.id, self._config.oidc)
        return self._known_sign_ins[1]

    def _feeds(self) -> dict[str | None, str]:
        books, now = self._books, self._clock()
        return {feed.sha256: tenant for tenant in books.feeds if (feed := feeds.working(books, tenant, now))}

    def _market(self) -> OfferCatalog:
        books, observed = self._books, self._require_observed()
        if self._stocked[0] is not observed or self._stocked[1] != self._withheld:
            self._stock, self._stocked = BookableDevices(_without(observed, self._withheld)), (observed, self._withheld)
        if self._known_fleet[0] != (versions := (books.devices.version, books.loads.version)):
            types = {device: seen.value.device_type for device, seen in books.devices.items()}
            loads = [load.value for load in sorted(books.loads.values(), key=lambda load: load.at)]
            self._known_fleet = versions, types, loads
        _, types, loads = self._known_fleet
        return OfferCatalog(
            self._config,
            self._catalog.models,
            self._stock,
            types,
            loads,
            books.profiles,
            books.current_capacity.seat_margin_percent,
        )

    def _is_announced(self, version: SnapshotVersion | None, now: datetime) -> bool:
        return version is not None and self._gateways.all_know(version, now)

    def _find_booking(self, caller: Caller, booking_id: str) -> Booking:
        booking = self._reader.booking(booking_id)
        if booking is None or not caller.may_see(booking.tenant):
            raise NotFound("booking_not_found", f"There is no booking {booking_id[:80]!r}.")
        return booking

    def _require_observed(self) -> ActualState:
        if self._observed is None:
            raise Unavailable("starting", "Slotbook is starting. Try again shortly.")
        return self._observed

    def _require_tenant(self, name: str | None) -> None:
        if name is not None:
            tenants.find_tenant(self._books, name)


def _without(observed: ActualState, withheld: frozenset[str]) -> ActualState:
    """A device whose owner is silent is neither sold nor lost, which is just what these are to be."""
    devices = (replace(s, state="unreachable") if s.device.id in withheld else s for s in observed.devices)
    return replace(observed, devices=tuple(devices)) if withheld else observed
