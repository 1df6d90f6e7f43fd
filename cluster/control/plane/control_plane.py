"""The control plane joins the features to the log and to the gateways.

It commits their decisions, and after each change it works out the snapshot that gateways serve from, and the target
state that the reconciler works toward.
"""

import asyncio
import secrets
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from operator import attrgetter

from cluster.booking.bookable_devices import BookableDevices
from cluster.booking.calendar import Calendar
from cluster.booking.offers import OfferCatalog
from cluster.common.clock import Clock
from cluster.common.paths import Paths
from cluster.common.sealing import Sealer
from cluster.config.models import ModelConfig
from cluster.config.schema import Config
from cluster.control import capacity, sign_ins
from cluster.control.bookings import lifecycle, progress
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.capacity import current_capacity, starts_refusal
from cluster.control.common import idempotency
from cluster.control.common.accounts import OptedIn, OptIns, opt_ins
from cluster.control.common.gateways import GatewayRegistry
from cluster.control.common.host_offers import closed_devices, withheld_devices
from cluster.control.common.service import LEDGER, Cached, ClusterState
from cluster.control.devices import DEVICES, blocked_devices, drained_devices
from cluster.control.hosts.records import HOSTS, failures_of_hosts
from cluster.control.hosts.tunnels import Tunnels
from cluster.control.keys.decisions import adopt_operator_key
from cluster.control.keys.records import toward_parents
from cluster.control.models.catalog import Catalog
from cluster.control.models.records import ENGINE_LOADS, MODEL_CHANGES, PROFILES
from cluster.control.plane.certificates import Certificates
from cluster.control.plane.credentials import Credentials
from cluster.control.plane.publisher import LeaseManager, Publisher
from cluster.control.plane.routes import RouteBuilder
from cluster.control.plane.timekeeper import keep_time
from cluster.control.provider_keys import PROVIDER_KEYS, unopened_faults
from cluster.control.registry import Services
from cluster.control.rentals.records import RENTALS, without_timeout
from cluster.control.waitlist.seller import WaitlistSeller
from cluster.control.webhooks.notifier import Notifier
from cluster.ledger.reader import Reader
from cluster.ledger.records import Change
from cluster.ledger.state import Decide, Events, LedgerState
from cluster.ledger.writer import Writer
from cluster.protocol.actual_state import ActualState
from cluster.protocol.callers import BootInfo, Caller, ChangeContext
from cluster.protocol.hosts import HostTerms
from cluster.protocol.reconcile import TargetState
from cluster.protocol.records import EngineLoaded
from cluster.protocol.snapshot import Snapshot, SnapshotVersion

_OBSERVED_WITHIN_S = 5
_ENDED_WITHIN = timedelta(seconds=1)
_CURRENT_FOR = timedelta(milliseconds=500)
DRIVER_HEARD_WITHIN = timedelta(seconds=10)
_NO_DRIVER = (
    "No driver is running. Serving goes on, but no booking starts and no engine or node is looked after. "
    "Submit `slotbook deploy` again."
)


class ControlPlane:
    """The control plane holds the parts that all features share, and is the `ServiceContext` of their services."""

    def __init__(self, config: Config, paths: Paths, reader: Reader, boot: BootInfo, clock: Clock) -> None:
        self.config, self.boot, self.clock = config, boot, clock
        self.reader, self.state = reader, reader.state
        self.cluster = ClusterState()
        self.writer = Writer(reader, clock, self._on_applied)
        self.gateways = GatewayRegistry(secrets.token_hex(8), partial(toward_parents, self.state))
        self.publisher = Publisher(config.gateway, self.gateways, clock)
        self.leases = LeaseManager(self.state, self.writer, self.gateways, self.publisher, self.publish)
        if self.state.status.boot != boot.id:  # Otherwise gateways may hold leases from before this ledger.
            self.leases.known.set()
        self.notifier = Notifier(paths.webhooks, clock)
        self.sealer, self._provider_keys = Sealer(paths.sealing_key), Cached[dict[str, str]]()
        self.certificates = Certificates(self, paths)
        self.waitlist = WaitlistSeller(self)
        self.tunnels = Tunnels(self, paths.host_engines)
        self.credentials = Credentials(self, self.publisher.log)
        self.services = Services(self)

        self.is_deployed = False
        """Under `slotbook deploy` the ledger goes on when its driver stops."""
        self.driver_heard_at = clock()
        self.driver_faults: tuple[str, ...] = ()
        self.damage: str | None = None
        """Damage that is found in the log after the start is described here."""
        self.upkeep_fault: str | None = None
        self.has_observed = asyncio.Event()
        self._is_open = False
        self._opening = asyncio.Lock()
        self._routes = RouteBuilder()
        self._published: tuple[datetime, object] | None = None
        """The last snapshot was built at this time, and from this basis."""
        self._activated_in: dict[str, SnapshotVersion] = {}
        """Each active booking has the version of the first snapshot that showed it as active."""
        self._changed_bookings = self.state[LIVE_BOOKINGS].watch()
        self._opted_in = Cached[OptIns]()
        self._hosts = Cached[dict[str, HostTerms]]()
        self._catalog, self._bookable = Cached[Catalog](), Cached[BookableDevices]()
        self._device_types, self._loads = Cached[dict[str, str]](), Cached[list[EngineLoaded]]()

    # Changes

    async def change(self, origin: ChangeContext, subject: str, decide: Decide) -> str:
        earlier = None

        def once(state: LedgerState, now: datetime) -> Events:
            nonlocal earlier
            if not (earlier := idempotency.earlier_subject(state, origin)):
                yield from decide(state, now)
                yield from idempotency.remember(origin, subject)

        await self.commit(origin.caller.key, once)
        await self.publisher.until_known()
        return earlier or subject

    async def commit(self, author: str, decide: Decide) -> None:
        async with self._opening:
            if not self._is_open:
                await self.writer.commit(LEDGER, self._open)
                self._is_open = True
        await self.writer.commit(author, decide)

    def _open(self, state: LedgerState, now: datetime) -> Events:
        """Decides the first change after a start.

        It comes before any other, which would hide how long Slotbook was away.
        """
        yield from progress.reopen(state, self.boot.id, now)
        yield from adopt_configuration(state, self.config, self.boot)
        yield from keep_time(state, now)

    def _on_applied(self, changes: Sequence[Change]) -> None:
        """Publishes a snapshot if a record calls for one. Most hold only usage or later bookings, which none shows."""
        self.services.metrics.count_changes(changes)
        self.tunnels.follow_records()
        now = self.clock()
        if not self._published or now - self._published[0] > _CURRENT_FOR or self._published[1] != self._basis(now):
            self.publish()

    # What the gateways and the reconciler are told

    def publish(self) -> None:
        """Builds a snapshot from the present state, and hands it to the gateways if it differs from the last."""
        if (actual := self.cluster.actual) is None:
            return  # There are no routes yet, so a snapshot would take away those that the gateways have.
        target, now, limits = self.target_state(), self.clock(), self.config.gateway
        self._published = now, self._basis(now)
        self.credentials.update()
        version = self.publisher.publish(
            batches={} if self.snapshot.read_only else self.services.batches.published(),
            oidc=None if self.snapshot.read_only else self.config.oidc,
            routes=self._routes.routes(
                target,
                actual,
                self.cluster.status,
                self.state,
                limits,
                now,
                self.gateways.provider_contexts,
                self.provider_keys,
            ),
            model_names=self.model_names,
            config=limits,
            secret=self.boot.secret,
            ledger_node=self.boot.node,
            nodes=actual.nodes,
            handovers=self.gateways.handovers,
            recalled=frozenset(self.leases.recalls),
            settled=self.cluster.status.settled,
            draining=self.cluster.draining,
        )
        for name in self._changed_bookings():
            if (booking := self.state[LIVE_BOOKINGS].get(name)) and booking.is_active:
                self._activated_in.setdefault(name, version)
            else:
                self._activated_in.pop(name, None)

    def _basis(self, now: datetime) -> object:
        """Returns a value that changes whenever a record may have changed the snapshot."""
        versions = [table.version for table in self.state.tables.values() if table.spec.in_snapshot]
        return self.state[Calendar].due(now), versions, self.config, self.boot

    def target_state(self) -> TargetState:
        now, state, cluster = self.clock(), self.state, self.cluster
        agenda, hosts = state[Calendar].agenda(now), state[HOSTS]
        # A booking whose time is up is served no more, even if its end could not be recorded yet.
        over = {ended.booking for ended in lifecycle.ends_due(agenda, now - _ENDED_WITHIN)}
        actual = cluster.actual or ActualState()
        # An untrusted host could keep every other engine from starting, by never finishing a load.
        loading = sum(actual.is_trusted(engine.spec.devices[0].node) for engine in actual.loading)
        faults = (
            self.writer.fault,
            self.damage,
            self.upkeep_fault,
            self.certificates.fault,
            *self.gateways.provider_faults(now).values(),
            *self.gateways.faults(now),
            *self.notifier.faults,
            *cluster.rent.faults,
            *self.tunnels.faults,
            *failures_of_hosts(state),
            *unopened_faults(state, self.provider_keys),
            *([_NO_DRIVER] if self.is_driverless else self.driver_faults),
        )
        return TargetState(
            models=self.models,
            unloaded_at=self.catalog.unloaded_at,
            changed_at={name: change.at for name, change in state[MODEL_CHANGES].items()},
            bookings=tuple(b for b in agenda if b.id not in over) if over else agenda,
            sold=state[Calendar].sold(),
            blocked=blocked_devices(state, now) | cluster.withheld,
            drained=drained_devices(state) | cluster.withheld,
            to_profile={model: device_type for model, (device_type, _) in cluster.to_profile.items()},
            starts_refusal=starts_refusal(state, now, loading),
            draining=cluster.draining,
            autoscales=self.config.cluster.autoscale is not None,
            may_rent=self.config.rent is not None,
            rented=frozenset(state[RENTALS]),
            has_driver=not self.is_driverless,
            loads=self.gateways.loads(now),
            waiting_s=self.gateways.waiting_s(now),
            batch_backlog_s=self.gateways.batch_backlog_s(now),
            opted_in=self._opt_ins.tenants,
            opted_in_models=self._opt_ins.models,
            opted_in_waiting_s=self.gateways.opted_in_waiting_s(now),
            opted_in_backlog_s=self.gateways.opted_in_backlog_s(now),
            faults=tuple(filter(None, faults)),
            fatal=self.writer.fault if self.writer.is_fenced else None,
            drain_timeout=self.config.gateway.drain_timeout,
            now=now,
            unoffered=withheld_devices(state) | closed_devices(state, now),
            sleep_memory=self.config.cache.sleep_memory,
            hosts=self._hosts.get((hosts.version,), lambda: {name: host.terms for name, host in hosts.items()}),
        )

    @property
    def _opt_ins(self) -> OptIns:
        basis = self.state[OptedIn].version, self.model_names
        return self._opted_in.get(basis, lambda: opt_ins(self.state, self.model_names))

    @property
    def is_driverless(self) -> bool:
        return self.is_deployed and self.clock() - self.driver_heard_at > DRIVER_HEARD_WITHIN

    # The rest of `ServiceContext`, which documents each of these

    @property
    def db(self) -> sqlite3.Connection:
        return self.reader.projection.db

    @property
    def snapshot(self) -> Snapshot:
        return self.publisher.snapshot

    @property
    def catalog(self) -> Catalog:
        # The id tells apart two configurations that are equal, although one has a default written out.
        basis = self.state[MODEL_CHANGES].version, id(self.config), self.config
        return self._catalog.get(basis, lambda: Catalog(self.config.models, self.state))

    @property
    def models(self) -> Mapping[str, ModelConfig]:
        return self.catalog.models

    @property
    def model_names(self) -> Mapping[str, str]:
        return self.catalog.names

    @property
    def provider_keys(self) -> Mapping[str, str]:
        def open_all() -> dict[str, str]:
            return {name: key for name, stamp in stored.items() if (key := self.sealer.open(stamp.value.sealed or ""))}

        stored = self.state[PROVIDER_KEYS]
        return self._provider_keys.get((stored.version,), open_all)

    def callers(self) -> Mapping[str, Caller]:
        return self.credentials.callers()

    def offers(self) -> OfferCatalog:
        actual = self.cluster.require_actual()
        withheld = self.cluster.withheld | without_timeout(self.state, actual)
        devices, loads = self.state[DEVICES], self.state[ENGINE_LOADS]
        return OfferCatalog(
            self.config,
            self.models,
            # The id comes first, since comparing two observations field by field would be slow.
            self._bookable.get((id(actual), actual, withheld), lambda: BookableDevices(_without(actual, withheld))),
            self._device_types.get((devices.version,), lambda: {d: s.value.device_type for d, s in devices.items()}),
            self._loads.get((loads.version,), lambda: [s.value for s in sorted(loads.values(), key=attrgetter("at"))]),
            self.state[PROFILES],
            current_capacity(self.state).seat_margin_percent,
            self._opt_ins.tenants,
        )

    def gateways_serve(self, booking_id: str) -> bool:
        version = self._activated_in.get(booking_id)
        return version is not None and self.gateways.all_know(version, self.clock())

    async def until_observed(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_OBSERVED_WITHIN_S):
                for _ in range(2):  # The observation that is under way may have begun before the change.
                    self.has_observed.clear()
                    await self.has_observed.wait()


def adopt_configuration(state: LedgerState, config: Config, boot: BootInfo) -> Events:
    """Yields the events that bring the ledger state in line with the configuration, at a start or a new deploy."""
    yield from adopt_operator_key(state, boot.operator_sha256)
    yield from capacity.adopt_file(state, config.capacity)
    yield from Catalog(config.models, state).drop_replaced_changes()
    yield from sign_ins.end_unmapped(state, config.oidc)


def _without(actual: ActualState, withheld: frozenset[str]) -> ActualState:
    """Marks the withheld devices as unreachable, since such a device is neither sold nor treated as lost."""
    devices = (replace(s, state="unreachable") if s.device.id in withheld else s for s in actual.devices)
    return replace(actual, devices=tuple(devices)) if withheld else actual
