"""Stands between the cluster and a host's owners and cache, and lets through only what the machine's owner offers."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta

from cluster.common.clock import Clock, LedgerClock, utc_now
from cluster.common.errors import Conflict, Forbidden
from cluster.common.paths import Paths
from cluster.config.models import ModelConfig
from cluster.config.schema import CacheConfig
from cluster.host.folder import Wish
from cluster.host.requests import require_harmless
from cluster.host.withdrawal import Circumstances
from cluster.models.actor import ModelCache
from cluster.protocol.actual_state import SILENT_FOR_S
from cluster.protocol.devices import Device
from cluster.protocol.earnings import HostStatement
from cluster.protocol.engines import DeviceStatus, EngineSpec, EngineStatus
from cluster.protocol.host_offer import HostOffer, OfferState
from cluster.protocol.host_policy import spec_refusal
from cluster.protocol.hosts import HostCall, HostReport, TunnelNews
from cluster.protocol.models import cache_key
from cluster.runtime.engine_registry import EngineRecord, EngineRegistry
from cluster.runtime.owner import RuntimeOwner

logger = logging.getLogger(__name__)

DRAIN_FOR = timedelta(seconds=30)
"""Running requests have this long to finish when a device is withdrawn."""
MOST_ENGINES, MOST_MODELS, MOST_FETCHES, _MOST_OLD_LOGS = 32, 1024, 16, 16
"""These bound the engines on one device, the models that the cache knows and fetches, and the logs of ended engines."""

_READ_WITHIN_S = 3
_UNCHECKED = ("drain", "restart", "sleep", "stop", "note_booking", "clear_quarantine")
"""These methods of an owner take nothing that reaches a command or a path."""


class HostAgent:
    """Its `report`, `call`, `follow` and `socket_for` serve the tunnel. `step` acts by the host's own timers."""

    def __init__(
        self, devices: Sequence[Device], offer: HostOffer, paths: Paths, limits: CacheConfig, clock: Clock = utc_now
    ) -> None:
        self._devices, self._paths, self._clock = devices, paths, clock
        offered = [device for device in devices if offer.offers(device.id)]
        self._cache = ModelCache(offered, paths, limits)
        self._owners = {device.id: RuntimeOwner(device, paths, self._cache, device.id) for device in offered}
        self._ledger_clock = LedgerClock(clock)
        self._stop_by: dict[str, datetime] = {}
        self._begun: set[asyncio.Task[None]] = set()
        self._readings: dict[str, asyncio.Task[None]] = {}
        self._asked_s: dict[str, float] = {}
        self._statuses = {device.id: DeviceStatus(device) for device in offered}
        self._engines: dict[str, EngineStatus] = {}
        self.circumstances = Circumstances(offer, cut_at=clock())
        self.news: TunnelNews | None = None
        self.statement: HostStatement | None = None

    @property
    def is_empty(self) -> bool:
        """Says whether nothing runs, and every device is withdrawn so that nothing can start."""
        now = self._clock()
        return not self._engines and all(self.circumstances.why_withdrawn(device, now) for device in self._owners)

    def follow(self, news: TunnelNews) -> None:
        self._ledger_clock.follow(news.now)
        self.statement = news.statement or self.statement
        ahead = timedelta(seconds=round((self._clock() - self._ledger_clock()).total_seconds()))
        bookings = tuple(replace(one, start=one.start + ahead, end=one.end + ahead) for one in news.bookings)
        self.news, self.circumstances = news, replace(self.circumstances, bookings=bookings, cut_at=None)

    def note_cut(self) -> None:
        self.circumstances = replace(self.circumstances, cut_at=self.circumstances.cut_at or self._clock())

    def begin_stopping(self) -> None:
        self.circumstances = replace(self.circumstances, is_stopping=True)

    def grant(self, wishes: frozenset[Wish]) -> None:
        now, before = self._clock(), self.circumstances
        state: OfferState = "leaving" if "leave" in wishes else "paused" if "pause" in wishes else "offering"
        latest = now if "now" in wishes else before.bookings_end(now)
        paused_at = min(before.paused_at or latest, latest)
        offer = replace(before.offer, state=state)
        self.circumstances = replace(before, offer=offer, paused_at=None if state == "offering" else paused_at)

    async def report(self) -> HostReport:
        now = self._ledger_clock()
        read = await self._read_devices(now)
        self._engines = {engine.spec.id: engine for status in read for engine in (*status.engines, *status.asleep)}
        statuses = {status.device.id: self._as_offered(status) for status in read}
        # What the owner does with its other devices is not the cluster's to know.
        devices = tuple(statuses.get(device.id) or DeviceStatus(device) for device in self._devices)
        return HostReport(devices, await self._cache.report(now), self.circumstances.offer)

    async def call(self, call: HostCall) -> None:
        owner, method, arguments = self._owners.get(call.device or ""), call.method, call.arguments
        if call.device is None and method in ("pin", "inspect", "fetch", "pull"):
            await self._require_fetchable(arguments[0], is_download=method in ("fetch", "pull"))
        elif owner and method == "start":
            self._require_startable(call.device, *arguments)
            self._remove_old_logs()
            if (metadata := arguments[0].metadata) and metadata.revision:
                await self._cache.pin(arguments[0].model, metadata.revision)
        elif owner and method == "set_loras":
            self._require_allowed(arguments[1])
        elif method not in (_UNCHECKED if owner else ("retain", "cancel") if call.device is None else ()):
            raise Forbidden("host_refuses", f"The host offers no {method} on {call.device or 'its cache'}.")
        await getattr(owner or self._cache, method)(*arguments)

    async def socket_for(self, engine_id: str, generation: int, body: bytes) -> str | None:
        if body:
            require_harmless(body, self.circumstances.offer.allows)
        engine = self._engines.get(engine_id)  # The cluster knows of no engine that has not been reported.
        return engine.socket if engine and engine.generation == generation else None

    async def step(self) -> HostReport:
        """Drains and then stops the engines of withdrawn devices. While cut off, it has nobody to wait for."""
        report = await self.report()
        now, circumstances = self._clock(), self.circumstances
        stop_by, self._stop_by = self._stop_by, {}
        for engine in list(self._engines.values()):
            spec, owner = engine.spec, self._owners[engine.spec.devices[0].id]
            if not (reason := self._why_withdrawn(spec)):
                continue
            if spec.id not in stop_by:
                logger.info("Stopping %s on %s, because %s.", spec.model.name, spec.devices[0].id, reason)
            by = self._stop_by[spec.id] = stop_by.get(spec.id, now + DRAIN_FOR)
            if circumstances.cut_at or now >= by or engine.state not in ("ready", "draining"):
                self._begin(owner.stop(spec.id))
            elif engine.state == "ready":  # The cluster stops it sooner if its requests finish.
                await owner.drain(spec.id, self._ledger_clock() + (by - now))
        if circumstances.cut_at:
            for device, owner in self._owners.items():
                await owner.note_booking(bool(circumstances.due(device, now)))
        if self._takes_no_downloads():
            for name in {status.model.name for status in report.cache.values() if status.fetching}:
                self._begin(self._cache.cancel(name))
        return report

    async def close(self) -> None:
        await self._cache.retain((), ())  # This cancels its fetches.
        await asyncio.gather(*(owner.close() for owner in self._owners.values()))

    async def _read_devices(self, now: datetime) -> list[DeviceStatus]:
        """Callers share a reading that is under way, since a sick driver can block it for ever."""

        async def read(owner: RuntimeOwner) -> None:
            status = await owner.report(now)
            self._statuses[status.device.id] = status

        for device, owner in self._owners.items():
            if device not in self._readings or self._readings[device].done():
                self._readings[device], self._asked_s[device] = asyncio.create_task(read(owner)), time.monotonic()
        readings = dict(self._readings)
        await asyncio.wait(readings.values(), timeout=_READ_WITHIN_S)
        for device, reading in readings.items():
            if reading.done():
                reading.result()
            elif time.monotonic() - self._asked_s[device] >= SILENT_FOR_S:
                self._statuses[device] = replace(self._statuses[device], state="lost", cause="Its driver hangs.")
        return list(self._statuses.values())

    def _begin(self, work: Coroutine[None, None, None]) -> None:
        self._begun.add(task := asyncio.create_task(work))
        task.add_done_callback(self._begun.discard)

    def _as_offered(self, status: DeviceStatus) -> DeviceStatus:
        """A booking that the owner will not wait for must not wait either, so its device is reported as lost."""
        now, circumstances = self._clock(), self.circumstances
        is_paused = circumstances.paused_at and now >= circumstances.paused_at
        is_busy = any(status.device in engine.spec.devices for engine in self._engines.values())
        if is_paused and not is_busy and circumstances.due(status.device.id, now):
            return replace(status, state="lost", cause="Its owner has taken it back.")
        return status

    def _why_withdrawn(self, spec: EngineSpec) -> str | None:
        now = self._clock()
        return next(filter(None, (self.circumstances.why_withdrawn(device, now) for device in spec.device_ids)), None)

    def _takes_no_downloads(self) -> bool:
        """Outside its hours a host still downloads, so that it is ready when they begin."""
        return self.is_empty and bool(self.circumstances.paused_at)

    def _require_allowed(self, model: ModelConfig) -> None:
        if refusal := self.circumstances.offer.refusal(model):
            raise Forbidden("host_refuses", refusal)

    async def _require_fetchable(self, model: ModelConfig, *, is_download: bool) -> None:
        self._require_allowed(model)
        if is_download and self._takes_no_downloads():
            raise Conflict("host_withdrawn", f"The host is {self.circumstances.offer.state}.")
        others = [status for key, status in (await self._cache.report()).items() if key != cache_key(model)]
        if len(others) >= MOST_MODELS or (is_download and sum(status.fetching for status in others) >= MOST_FETCHES):
            raise Conflict("host_full", f"A host knows at most {MOST_MODELS} models, and fetches {MOST_FETCHES}.")

    def _require_startable(self, device_id: str | None, spec: EngineSpec) -> None:
        if refusal := spec_refusal(spec, frozenset(self.circumstances.offer.allows)):
            raise Forbidden("host_refuses", refusal)
        is_own = all(device in self._devices and device.id in self._owners for device in spec.devices)
        if not is_own or spec.devices[0].id != device_id:
            raise Forbidden("host_refuses", "The host does not offer those devices.")
        if reason := self._why_withdrawn(spec):
            raise Conflict("host_withdrawn", f"The host starts nothing on {device_id}, because {reason}.")
        beside = [record for record in self._records() if record.status.spec.devices[0].id == device_id]
        if sum(record.status.spec.id != spec.id for record in beside) >= MOST_ENGINES:
            raise Conflict("host_full", f"A host runs at most {MOST_ENGINES} engines on a device.")

    def _records(self) -> list[EngineRecord]:
        return EngineRegistry(self._paths.run / "engines").records()

    def _remove_old_logs(self) -> None:
        """Each model has logs of its own, and the cluster may name any number of models."""
        in_use = {record.process.log for record in self._records() if record.process}
        with suppress(OSError):
            logs = sorted({*self._paths.logs.glob("*.log")} - in_use, key=lambda log: log.stat().st_mtime)
            for log in logs[:-_MOST_OLD_LOGS]:
                log.unlink()
