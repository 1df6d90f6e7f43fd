"""The publisher hands the snapshot's changes to the gateways, and the lease manager leases them tenants' money.

Gateways work from these two things alone, so that a warm request never waits for the ledger.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from cluster.common.build import BUILD
from cluster.common.clock import Clock
from cluster.common.event_loop import within
from cluster.config.schema import GatewayConfig
from cluster.control.common.gateways import GatewayRegistry
from cluster.control.common.service import Cached
from cluster.control.keys.records import funds_left
from cluster.ledger.state import LedgerState
from cluster.ledger.writer import Writer
from cluster.protocol.callers import QuotaKey
from cluster.protocol.changes import ChangeLog, LogPosition
from cluster.protocol.snapshot import Snapshot, SnapshotChanges, SnapshotVersion

_WATCH_S = 5
_TELL_WITHIN_S = 1.5
_FIRST_HEARTBEAT_WITHIN_S = 15


class Publisher:
    def __init__(self, limits: GatewayConfig, gateways: GatewayRegistry, clock: Clock) -> None:
        self.log = ChangeLog(gateways.epoch)
        self._put({"config": limits, "ledger_build": BUILD})
        self.snapshot = Snapshot.of(SnapshotVersion(gateways.epoch, 0), self.log.tables)
        self._published_through = self.log.number
        self._whole = Cached[Snapshot]()
        self._gateways = gateways
        self._clock = clock
        self._published = _Signal()
        self._heard = _Signal()
        """Heartbeats have a signal of their own, or each gateway's would wake the long poll of every other."""

    def publish(self, **changes: Any) -> SnapshotVersion:
        """Changes fields of the snapshot, and returns its version. The version rises only if some row differs."""
        self._put(changes)
        if self.log.number != self._published_through:
            self._published_through, (epoch, number) = self.log.number, self.snapshot.version
            self.snapshot = Snapshot.of(SnapshotVersion(epoch, number + 1), self.log.tables)
            self._published.notify()
        return self.snapshot.version

    async def changes_after(self, seen: SnapshotVersion | None, position: LogPosition | None) -> SnapshotChanges | None:
        """Answers a gateway's long poll with what it lacks, or with None if `seen` stays the latest for a while."""
        return SnapshotChanges(self.snapshot.version, self.log.since(position)) if await self._outdates(seen) else None

    async def whole_after(self, seen: SnapshotVersion | None) -> Snapshot | None:
        def copy() -> Snapshot:
            shown = self.snapshot
            callers, sign_ins = dict(shown.callers.items()), dict(shown.sign_ins.items())
            return replace(shown, callers=callers, sign_ins=sign_ins, feeds=dict(shown.feeds), keyring=None)

        return self._whole.get((self.snapshot.version,), copy) if await self._outdates(seen) else None

    async def until_known(self, *, besides: str | None = None) -> None:
        """Waits until the live gateways have the current snapshot. The wait is bounded, as one may have just died."""
        version = self.snapshot.version
        await self._heard.until(
            lambda: self._gateways.all_know(version, self._clock(), besides=besides), _TELL_WITHIN_S
        )

    def note_heartbeat(self) -> None:
        self._heard.notify()

    def _put(self, changes: Mapping[str, Any]) -> None:
        for name, value in changes.items():
            if name == "routes":  # Each route is a row of its own, and the field keeps only their order.
                self.log.put_table(name, value)
            self.log.put("fields", name, tuple(value) if name == "routes" else value)

    async def _outdates(self, seen: SnapshotVersion | None) -> bool:
        def is_new() -> bool:
            return self.snapshot.version.number > 0 and self.snapshot.version != seen

        await self._published.until(is_new, _WATCH_S)
        return is_new()


class _Signal:
    """A signal wakes its waiters so that they test their conditions again. Notifying it needs no lock."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], bool], timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await self._event.wait()


@dataclass
class LeaseManager:
    """The lease manager grants leases, and recalls the idle ones when someone else needs the money."""

    state: LedgerState
    writer: Writer
    gateways: GatewayRegistry
    publisher: Publisher
    publish: Callable[[], None]
    known: asyncio.Event = field(default_factory=asyncio.Event)
    """The event is set once the ledger knows what every gateway holds, which after a restart it must first hear."""
    recalls: Counter[str] = field(default_factory=Counter)
    """Each tenant's recalls under way are counted here, and the snapshot names those tenants."""

    async def until_known(self, within_s: float = _FIRST_HEARTBEAT_WITHIN_S) -> bool:
        with suppress(TimeoutError):
            await within(within_s, self.known.wait())
        return self.known.is_set()

    @asynccontextmanager
    async def recalled(self, *tenants: str, besides: str | None = None) -> AsyncIterator[None]:
        """Has the gateways give back their idle leases of these tenants' money, for the length of the block."""
        self.recalls.update(tenants)
        try:
            self.publish()
            await self.publisher.until_known(besides=besides)
            yield
        finally:
            self.recalls -= Counter(tenants)
            self.publish()

    async def grant(self, gateway: str, wanted: Mapping[QuotaKey, int]) -> dict[QuotaKey, int]:
        """Leases a gateway as much as it can of what it wants.

        All that is short is recalled at once, because each recall may wait for a gateway that has just died.
        """
        granted = {quota: await self._grant_one(gateway, quota, nanos) for quota, nanos in wanted.items()}
        if short := [t for t in wanted if granted[t] < wanted[t] and self.gateways.leased(t, besides=gateway)]:
            async with self.recalled(*{quota.tenant for quota in short}, besides=gateway):
                for quota in short:
                    granted[quota] += await self._grant_one(gateway, quota, wanted[quota] - granted[quota])
        return granted

    async def _grant_one(self, gateway: str, quota: QuotaKey, nanos: int) -> int:
        async with self.writer.lock:
            if self.writer.fault:  # The write that failed may yet turn out to have spent this money.
                return 0
            left, sparingly = funds_left(self.state, quota), self.recalls[quota.tenant] > 0
            return nanos if left is None else self.gateways.grant(gateway, quota, nanos, left, sparingly=sparingly)
