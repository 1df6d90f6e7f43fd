"""The actor that alone starts and stops engines on one device."""

import asyncio
import threading
import time
from dataclasses import replace
from datetime import datetime

from cluster.common.clock import LedgerClock
from cluster.common.errors import Conflict
from cluster.common.fence import Fenced
from cluster.common.paths import Paths
from cluster.common.report_watch import ReportWatch
from cluster.common.units import format_size
from cluster.config.models import ModelConfig
from cluster.devices.node import read_host_memory
from cluster.protocol.booking import Booking
from cluster.protocol.devices import Device, DeviceLost, DeviceTelemetry
from cluster.protocol.engines import DeviceStatus, EngineSpec, EngineStatus
from cluster.protocol.workspaces import WorkspaceSpec
from cluster.runtime.allocator import Allocator
from cluster.runtime.device_lock import DeviceLock
from cluster.runtime.engine import EngineContext, EngineSupervisor, WeightsSource
from cluster.runtime.engine_registry import EngineRecord, EngineRegistry
from cluster.runtime.local_device import LocalDevice
from cluster.runtime.readings import RecentUtilization, matters
from cluster.runtime.workspace import WorkspaceContext, WorkspaceSupervisor

_LOST_AFTER_READINGS, _LOST_AFTER_S = 5, 0.8
"""A device is lost once so many readings in a row have failed, for so long. A hiccup is no reason to end a booking."""


class RuntimeOwner(Fenced):
    """Carries out the reconciler's steps on one device, and reports what runs there.

    Its engines outlive it. When it restarts it adopts them from the node's registry, and knows each process by its id
    and its mark. An engine on several GPUs belongs to the owner of the first.
    """

    def __init__(
        self,
        device: Device,
        paths: Paths,
        cache: WeightsSource,
        name: str = "",
        workspaces: WorkspaceContext | None = None,
        memory_returns_within_s: float = 10,
    ) -> None:
        super().__init__(paths)
        self._name = name
        self._clock = LedgerClock()
        self._device = device
        self._local = LocalDevice(device, paths)
        self._allocator = Allocator(self._local, paths)
        registry = EngineRegistry(paths.run / "engines")
        self._context = EngineContext(paths, DeviceLock(), registry, cache, memory_returns_within_s, self._clock)
        self._workspace = WorkspaceSupervisor(device, paths, workspaces or WorkspaceContext(), self._clock)
        self._foreign_bytes = 0
        self._failed_readings, self._failing_since_s = 0, 0.0
        self._booked = False
        self._wake_lock = WakeLock()
        self._watch = ReportWatch[DeviceStatus]()
        self._utilization = RecentUtilization()
        self._stops: dict[str, asyncio.Task[None]] = {}
        own = (record for record in registry.records() if record.status.spec.devices[0] == device)
        self._engines = {record.status.spec.id: EngineSupervisor(record, self._context) for record in own}

    def __repr__(self) -> str:
        return f"RuntimeOwner({self._device.id})"

    async def report(self, now: datetime | None = None) -> DeviceStatus:
        """Returns the device's status, and keeps the node awake while the device is booked or loads an engine.

        `now` is by the ledger's clock, which the owner then follows.
        """
        self._clock.follow(now)
        status = await self._look()
        self._watch.reported = status = replace(status, reading=self._utilization.averaged(status.reading))
        return status

    async def until_changed(self) -> None:
        """Reads the device five times a second, and returns once the last report no longer holds."""

        async def look() -> DeviceStatus:
            self._utilization.add((status := await self._look()).reading)
            return status

        await self._watch.until_changed(look, matters)

    async def start(self, spec: EngineSpec) -> None:
        """Begins to load an engine, or to wake it if it sleeps. It returns at once, and `report` shows the rest."""
        if engine := self._engines.get(spec.id):
            if engine.status.state == "sleeping" and spec.id not in self._stops:
                engine.wake()
            return
        if allocation := self._allocator.allocation:
            raise Conflict("no_capacity", f"{self._device.id} is allocated to booking {allocation.booking}.")
        for device in spec.devices:
            if quarantine := LocalDevice(device, self._context.paths).quarantine:
                raise Conflict("device_quarantined", f"{device.id} is quarantined. {quarantine.cause}")
        now = self._clock()
        record = EngineRecord(EngineStatus(spec, "loading", now, now, spec.footprint.total_bytes), None, {})
        self._context.registry.register(record)
        self._engines[spec.id] = EngineSupervisor(record, self._context)
        self._engines[spec.id].loras.want(spec.model)

    async def set_loras(self, engine_id: str, model: ModelConfig) -> None:
        """Has the engine load and unload adapters until it has those of `model`. It returns at once."""
        if engine := self._engines.get(engine_id):
            engine.loras.want(model)

    async def drain(self, engine_id: str, by: datetime | None) -> None:
        """Closes the engine to new requests. Those that still run at the time `by`, if it is given, are cancelled."""
        if (engine := self._engines.get(engine_id)) and engine.status.state in ("ready", "draining"):
            engine.drain(by)

    async def sleep(self, engine_id: str) -> None:
        """Puts an engine that has drained to sleep, and waits until it sleeps or is being stopped."""
        if engine := self._engines.get(engine_id):
            await engine.sleep()

    async def restart(self, engine_id: str, generation: int) -> None:
        """Restarts this generation of an engine that looks healthy but generates nothing. That counts as a crash."""
        if (engine := self._engines.get(engine_id)) and engine.status.generation == generation:
            engine.declare_stalled()

    async def stop(self, engine_id: str) -> None:
        """Stops the engine and waits until it is gone. The stop goes on even if the caller is cancelled."""
        if engine_id not in self._engines:
            return
        if engine_id not in self._stops:
            self._stops[engine_id] = asyncio.create_task(self._stop(engine_id))
        await asyncio.shield(self._stops[engine_id])

    async def allocate(self, booking: Booking) -> None:
        """Gives the device to a bare booking. It returns at once, and `report` shows when the memory is free."""
        if not self._engines:
            self._allocator.allocate(booking, self._clock())

    async def deallocate(self, booking_id: str, has_workspace: bool = False) -> None:
        """Begins the grace period of a bare booking. `report` shows when the device is back, or is quarantined."""
        # The driver may not have seen a workspace that has only just been started.
        self._allocator.deallocate(booking_id, has_workspace or bool(self._workspace.status), self._clock())

    async def start_workspace(self, spec: WorkspaceSpec) -> None:
        """Begins to run a workspace. It returns at once, and `report` shows the rest."""
        self._workspace.start(spec, self._allocator.allocation)

    async def workspace_log(self, booking_id: str, size: int) -> str:
        return await asyncio.to_thread(self._workspace.read_log, booking_id, size)

    async def note_booking(self, booked: bool) -> None:
        self._booked = booked

    async def clear_quarantine(self) -> None:
        await self._local.clear_quarantine()
        self._context.lock.reopen()
        self._watch.look_now()

    async def close(self) -> None:
        """Stops every engine and the workspace, and lets no other start."""
        self._context.lock.close("Slotbook is stopping.")
        await asyncio.gather(self._workspace.close(), *map(self.stop, list(self._engines)))

    async def _stop(self, engine_id: str) -> None:
        try:
            await self._engines[engine_id].stop()
            del self._engines[engine_id]
        finally:
            del self._stops[engine_id]

    async def _look(self) -> DeviceStatus:
        self._wake_lock.set(self._booked or any(engine.status.state == "loading" for engine in self._engines.values()))
        status = DeviceStatus(self._device, owner=self._name)
        try:
            status, self._failed_readings = replace(status, reading=await self._read()), 0
        except DeviceLost as error:
            self._failed_readings, now_s = self._failed_readings + 1, time.monotonic()
            if self._failed_readings == 1:
                self._failing_since_s = now_s
            if self._failed_readings >= _LOST_AFTER_READINGS and now_s - self._failing_since_s >= _LOST_AFTER_S:
                status = replace(status, state="lost", cause=str(error))
        if status.state == "ready" and (quarantine := self._local.quarantine):
            status = replace(status, state="restart_required", cause=quarantine.cause)
        engines = [engine.status for engine in self._engines.values()]
        return replace(
            status,
            foreign_bytes=self._foreign_bytes,
            engines=tuple(engine for engine in engines if engine.state != "sleeping"),
            asleep=tuple(engine for engine in engines if engine.state == "sleeping"),
            host_memory=read_host_memory(self._device) if any(engine.spec.sleeps for engine in engines) else None,
            warnings=self._warnings(status.reading) + self._allocator.warnings(status.reading),
            allocation=self._allocator.allocation,
            workspace=self._workspace.status,
            booked=self._booked,
        )

    async def _read(self) -> DeviceTelemetry:
        """Reads the device, and notes what other programs use unless an engine's memory was changing meanwhile.

        What a bare booking uses is not noted, since it will be gone when the device is next for sale.
        """
        before, allocation = self._own_bytes(), self._allocator.allocation
        reading = await self._local.read()
        if allocation and allocation == self._allocator.allocation:
            self._allocator.follow(reading, self._clock())
        if before is not None and before == self._own_bytes() and not (allocation and allocation.was_given):
            self._foreign_bytes = max(0, (reading.used_bytes or 0) - before)
        return reading

    def _own_bytes(self) -> int | None:
        """Returns the memory that this owner's engines take, or None while one is loading or stopping."""
        engines = [engine.status for engine in self._engines.values()]
        is_changing = any(engine.pid and engine.state not in ("ready", "draining", "sleeping") for engine in engines)
        if self._context.lock.holder or is_changing:
            return None
        return sum(engine.memory_bytes for engine in engines if engine.socket)

    def _warnings(self, reading: DeviceTelemetry) -> tuple[str, ...]:
        """Names the other programs that use the device while an engine serves on it."""
        own = [engine for engine in self._engines.values() if engine.status.socket]
        if not own or self._own_bytes() is None:
            return ()
        ours = {pid for engine in own for pid in engine.driver_pids}
        return tuple(
            f"Process {pid}, which Slotbook did not start, uses {format_size(size) if size else 'memory'} "
            f"on {self._device.id} and may slow its engines."
            for pid, size in reading.processes.items()
            if pid not in ours
        )


class WakeLock:
    """Keeps the node from going to sleep, where the system offers a way. Servers do not sleep, but laptops do."""

    _release: threading.Event | None = None

    def set(self, wanted: bool) -> None:
        if wanted and self._release is None:
            self._release = threading.Event()
            threading.Thread(target=_stay_awake, args=(self._release,), daemon=True).start()
        elif not wanted and self._release:
            self._release.set()
            self._release = None


def _stay_awake(release: threading.Event) -> None:
    # This has a thread of its own because wakepy talks to D-Bus, and must leave in the thread in which it entered.
    from wakepy import keep

    with keep.running(on_fail="pass"):
        release.wait()
