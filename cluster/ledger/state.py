"""The state that the log adds up to. Bookings that ended a while ago, and usage, are only in the projection."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import takewhile
from typing import Any, Generic, TypeVar, assert_never

from cluster.booking.calendar import Calendar
from cluster.booking.pricing import charged, with_misses
from cluster.booking.usage import engine_starts_quota, spend_of_runs, usage_change
from cluster.config.booking import CapacityConfig
from cluster.config.gateway import LONGEST_GRACE
from cluster.ledger import accounts, records
from cluster.ledger.accounts import Account, Transfer
from cluster.ledger.tables import Table, Tables
from cluster.protocol.booking import NEVER, Booking, DeviceBlock, DeviceSet, Downtime, StartCheck
from cluster.protocol.callers import QuotaKey, spend_quotas
from cluster.protocol.records import EngineLoaded, FingerprintRecorded, ProfileMeasured, Role, UsageRecord, UsageShipped

REMEMBER_REQUESTS_FOR = timedelta(hours=24)

T = TypeVar("T")

_BookingChange = (
    records.BookingMoved
    | records.ActiveBookingMoved
    | records.BookingExtended
    | records.BookingAdvanced
    | records.BookingChecked
    | records.BookingStarted
    | records.BookingInterrupted
    | records.BookingResumed
)


@dataclass(frozen=True)
class Stamped(Generic[T]):
    at: datetime
    actor: str
    value: T


@dataclass(frozen=True)
class Tenant:
    name: str
    prepaid: bool
    created_at: datetime
    monthly_nanos: int | None = None
    weight: float = 1


@dataclass(frozen=True)
class Key:
    id: str
    tenant: str | None
    role: Role
    sha256: str
    name: str | None
    created_at: datetime
    revoked_at: datetime | None = None
    expires_at: datetime | None = None
    models: tuple[str, ...] | None = None
    monthly_nanos: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrency: int | None = None
    maker: str | None = None
    """The tenant's key that made it, and that it is a part of: it counts toward that key's limits, and ends with it."""
    issuer: str | None = None
    subject: str | None = None
    created_by: str | None = None
    """The key that asked for it, which unlike its maker may be an operator's."""


@dataclass(frozen=True)
class Status:
    changed_at: datetime | None = None
    boot: str | None = None
    operator_key: str | None = None
    """The id of the key that Slotbook was last started with."""


class LedgerState(Tables):
    def __init__(self) -> None:
        super().__init__()
        self.calendar = Calendar()
        self.tenants = self.table("tenants", str, Tenant)
        self.keys = self.table("keys", str, Key)
        self.sign_ins = self.table("sign_ins", str, records.SignedIn)
        self.feeds = self.table("feeds", str, records.FeedSet)
        """By tenant."""
        self.accounts = self.table("accounts", Account, int)
        self.tallies = self.table("tallies", QuotaKey, int)
        self.live = self.table("live", str, Booking, self.calendar.replace_claim)
        self.ended = self.table("ended", str, Stamped[Booking])
        self.late_misses = self.table("late_misses", str, records.MissesCredited)
        """The last for each booking."""
        self.blocks = self.table("blocks", str, DeviceBlock, self.calendar.replace_claim)
        self.drains = self.table("drains", str, DeviceBlock, self.calendar.replace_claim)
        """By node."""
        self.capacities = self.table("capacities", int, Stamped[records.CapacitySet])
        self.shipped = self.table("shipped", str, int)
        """By journal: how many of its runs are booked."""
        self.remembered = self.table("remembered", str, Stamped[records.RequestRemembered])
        self.model_changes = self.table("model_changes", str, Stamped[records.ModelChanged])
        self.fingerprints = self.table("fingerprints", str, FingerprintRecorded)
        self.profiles = self.table("profiles", str, ProfileMeasured)
        self.devices = self.table("devices", str, Stamped[records.DeviceSeen])
        self.quarantines = self.table("quarantines", str, records.QuarantineBegun)
        """By device, so that each is recorded once. The device's owner is what enforces it."""
        self.loads = self.table("loads", str, Stamped[EngineLoaded])
        """By replica."""
        self._status = self.table("status", str, Status)

    @property
    def status(self) -> Status:
        return self._status.get("", Status())

    @property
    def capacity_version(self) -> int | None:
        return len(self.capacities) or None

    @property
    def current_capacity(self) -> CapacityConfig:
        return self.capacity(self.capacity_version)

    @property
    def drained(self) -> frozenset[str]:
        return frozenset(device for drain in self.drains.values() for device in drain.devices)

    def devices_of(self, node: str) -> DeviceSet:
        return tuple(sorted(device for device, seen in self.devices.items() if seen.value.node == node))

    def capacity(self, version: int | None) -> CapacityConfig:
        return CapacityConfig.model_validate(self.capacities[version].value.limits if version else {})

    def amount(self, tenant: str, kind: accounts.Kind) -> int:
        return self.accounts.get(Account(tenant, kind), 0)

    def balance(self, tenant: str, now: datetime) -> int:
        """Credit less charges so far, whatever is held."""
        accrued = sum(charged(booking, now) for booking in self.calendar.due(now) if booking.tenant == tenant)
        return self.amount(tenant, "available") + self.amount(tenant, "held") - accrued

    def left(self, tally: QuotaKey) -> int | None:
        """Of a balance or a budget, once every live booking has run to its end. None where there is no such bound."""
        tenant = self.tenants[tally.tenant]
        if tally.kind == "balance":
            return self.amount(tenant.name, "available") if tenant.prepaid else None
        bounded = self.keys.get(tally.key) if tally.key else tenant
        budget = bounded.monthly_nanos if bounded else None
        return None if budget is None else budget - self.tallies.get(tally, 0)

    def owner_keys(self, key_id: str) -> tuple[str, ...]:
        """The keys that own whatever this key made: itself and its maker, even once it has been revoked."""
        key = self.keys.get(key_id)
        return (key_id, key.maker) if key and key.maker else (key_id,)

    def toward_makers(self, counts: Mapping[QuotaKey, int]) -> Counter[QuotaKey]:
        """What a key spends, its maker has spent too."""
        added: Counter[QuotaKey] = Counter()
        for tally, nanos in counts.items():
            if (key := self.keys.get(tally.key)) and key.maker:
                added[tally._replace(key=key.maker)] += nanos
        return added

    def ended_since(self, at: datetime) -> list[Booking]:
        return [stamp.value for stamp in takewhile(lambda stamp: stamp.at >= at, reversed(self.ended.values()))]

    def apply(self, change: records.Change) -> None:
        _forget_before(self.ended, change.at - LONGEST_GRACE)
        _forget_before(self.remembered, change.at - REMEMBER_REQUESTS_FOR)
        self.follow(change.events, change.at, change.actor)

    def follow(self, events: Iterable[records.Event], at: datetime, actor: str) -> tuple[records.Event, ...]:
        """Applies each event as it comes, so that a decision which yields several sees its own."""
        followed = []
        for event in events:
            self._apply(event, at, actor)
            followed.append(event)
        if followed:
            self._note(changed_at=at)
        return tuple(followed)

    def _apply(self, event: records.Event, at: datetime, actor: str) -> None:
        match event:
            case records.TenantCreated():
                self.tenants.put(event.tenant, Tenant(event.tenant, event.prepaid, at))
            case records.CreditAdded():
                self._post(accounts.for_credit(event.tenant, event.nanos))
            case records.BudgetSet():
                self.tenants.put(event.tenant, replace(self.tenants[event.tenant], monthly_nanos=event.monthly_nanos))
            case records.WeightSet():
                self.tenants.put(event.tenant, replace(self.tenants[event.tenant], weight=event.weight))
            case records.KeyCreated():
                fields = event.model_dump(exclude={"type", "key"})
                creator = None if actor == event.key else actor  # a person's key is made by signing in
                self.keys.put(event.key, Key(event.key, **fields, created_at=at, created_by=creator))
            case records.KeyLimited():
                self.keys.put(event.key, replace(self.keys[event.key], **event.model_dump(exclude={"type", "key"})))
            case records.KeyRevoked():
                self.keys.put(event.key, replace(self.keys[event.key], revoked_at=at))
            case records.OperatorKeySet():
                if (earlier := self.keys.get(self.status.operator_key or "")) and not earlier.revoked_at:
                    self.keys.put(earlier.id, None)
                self.keys.put(event.key, Key(event.key, None, "operator", event.sha256, "given at start", at))
                self._note(operator_key=event.key)
            case records.SignedIn():
                for expired in [one.sha256 for one in self.sign_ins.values() if one.expires_at <= at]:
                    self.sign_ins.put(expired, None)
                self.sign_ins.put(event.sha256, event)
            case records.SignedOut():
                self.sign_ins.put(event.sha256, None)
            case records.FeedSet():
                self.feeds.put(event.tenant, event if event.sha256 else None)
            case records.BookingMade():
                self._put(None, booking_of(event, at, actor))
            case _ if isinstance(event, _BookingChange):
                self._put(old := self.live[event.booking], _changed(old, event, at))
            case records.BookingEnded():
                old = self.live[event.booking]
                new = replace(
                    old, state=event.state, end=event.end, settled_nanos=event.nanos, settled_at=at, reason=event.reason
                )
                self._put(old, new)
                self.ended.put(new.id, Stamped(at, actor, new))
            case records.MissesCredited():
                self._credit_late(event)
            case records.BlockSet():
                self.blocks.put(
                    event.block, DeviceBlock(event.block, event.devices, event.start, event.end, event.reason)
                )
            case records.BlockEnded():
                self.blocks.put(event.block, None)
            case records.DrainBegun():
                self._drain(event.node, at)
            case records.DrainUndone():
                self.drains.put(event.node, None)
            case records.CapacitySet():
                self.capacities.put(event.version, Stamped(at, actor, event))
            case UsageShipped():
                self._book_usage(event)
                self._credit_misses(event.runs, at)
            case records.RequestRemembered():
                self.remembered.put(event.idempotency_sha256, Stamped(at, actor, event))
            case records.ModelChanged():
                self.model_changes.put(event.model, Stamped(at, actor, event))
            case FingerprintRecorded():
                self.fingerprints.put(event.key, event)
            case ProfileMeasured():
                self.profiles.put(event.key, event)
            case records.EvidenceForgotten():
                for key in event.keys:
                    self.fingerprints.put(key, None)
                    self.profiles.put(key, None)
            case records.DeviceSeen():
                self._see(event, at, actor)
            case records.QuarantineBegun():
                self.quarantines.put(event.device, event)
            case records.QuarantineEnded():
                self.quarantines.put(event.device, None)
            case EngineLoaded():
                if event.replica not in self.loads or self.loads[event.replica].value.generation != event.generation:
                    self._count({engine_starts_quota(at): 1})
                self.loads.put(event.replica, Stamped(at, actor, event))
            case records.LedgerOpened():
                self._note(boot=event.boot)
            case records.StillServing() | records.QuarantineCleared():
                pass
            case _:
                assert_never(event)

    def _put(self, old: Booking | None, new: Booking) -> None:
        self._post(accounts.for_booking(old, new))
        self._count(usage_change(old, new))
        self.live.put(new.id, new if new.is_live else None)

    def _see(self, seen: records.DeviceSeen, at: datetime, actor: str) -> None:
        earlier = self.devices.get(seen.device)
        self.devices.put(seen.device, Stamped(earlier.at if earlier else at, actor, seen))
        for node in self.drains.keys() & {seen.node, earlier.value.node if earlier else seen.node}:
            self._drain(node, self.drains[node].start)

    def _drain(self, node: str, since: datetime) -> None:
        self.drains.put(node, DeviceBlock(f"drain of {node}", self.devices_of(node), since, NEVER))

    def _book_usage(self, batch: UsageShipped) -> None:
        self.shipped.put(batch.journal, batch.first + len(batch.runs))
        self._post(accounts.for_runs(batch.runs))
        self._count(spend_of_runs(batch.runs))

    def _credit_misses(self, runs: Iterable[UsageRecord], at: datetime) -> None:
        for booking, ms in missed_ms(runs).items():
            ended = self.ended.get(booking)
            if old := ended.value if ended else self.live.get(booking):
                self._put(old, new := with_misses(old, timedelta(milliseconds=ms), at))
                if ended:
                    self.ended.put(booking, replace(ended, value=new))

    def _credit_late(self, credit: records.MissesCredited) -> None:
        self.ended.put(credit.booking, None)  # if it is still there, so that its usage does not credit it again
        self.late_misses.put(credit.booking, credit)
        for month, nanos in credit.credit_nanos.items():
            self._post([Transfer(credit.tenant, "bookings", "available", nanos)])
            self._count(dict.fromkeys(spend_quotas(credit.tenant, credit.key, month), -nanos))

    def _post(self, transfers: Iterable[Transfer]) -> None:
        for tenant, source, target, nanos in transfers:
            name = self.tenants[tenant].name
            for kind, change in ((source, -nanos), (target, nanos)) if nanos else ():
                self.accounts.put(Account(name, kind), self.amount(name, kind) + change)

    def _count(self, changes: Mapping[QuotaKey, int]) -> None:
        for tally, change in (*changes.items(), *self.toward_makers(changes).items()):
            if change:
                self.tallies.put(tally, (self.tallies.get(tally, 0) + change) or None)

    def _note(self, **changes: Any) -> None:
        self._status.put("", replace(self.status, **changes))


def missed_ms(runs: Iterable[UsageRecord]) -> Counter[str]:
    """By booking."""
    missed: Counter[str] = Counter()
    for run in runs:
        missed[run.booking or ""] += run.missed_ms
    return +missed


def booking_of(made: records.BookingMade, at: datetime, actor: str) -> Booking:
    return Booking(
        **{name: value for name, value in made if name not in ("type", "booking", "kind", "lead_s")},
        id=made.booking,
        made_at=at,
        made_by=actor,
        booked_start=made.start,
        duration=made.end - made.start,
        lead=timedelta(seconds=made.lead_s),
    )


def _changed(booking: Booking, event: _BookingChange, at: datetime) -> Booking:
    match event:
        case records.BookingMoved():
            return replace(booking, devices=event.devices)
        case records.ActiveBookingMoved():
            return booking.moved(event.devices, at)
        case records.BookingExtended():
            return booking.extended(event.end - booking.end)
        case records.BookingAdvanced():
            return replace(booking, state=event.state, is_prepared=True)
        case records.BookingChecked():
            return replace(booking, check=StartCheck(at, event.result))
        case records.BookingStarted():
            lost = booking.duration - (event.end - event.start)
            return replace(booking, state="active", start=event.start, end=event.end, lost_at_start=lost)
        case records.BookingInterrupted():
            return replace(booking, outages=(*booking.outages, Downtime(event.since, None, event.cause)))
        case records.BookingResumed():
            return replace(booking, outages=(*booking.outages[:-1], replace(booking.outages[-1], end=event.at or at)))


def _forget_before(table: Table[str, Stamped[T]], cutoff: datetime) -> None:
    while table and table[oldest := next(iter(table))].at < cutoff:
        table.put(oldest, None)
