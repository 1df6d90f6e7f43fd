"""Reads one engine's devices around each change of its memory, and quarantines one that does not get it back."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import psutil

from cluster.common.errors import explain
from cluster.common.units import format_size
from cluster.engines.process import EngineProcess
from cluster.protocol.devices import DeviceLost, DeviceTelemetry
from cluster.runtime.device_lock import DeviceLock
from cluster.runtime.engine_registry import EngineRecord
from cluster.runtime.local_device import LocalDevice, Quarantine
from cluster.runtime.memory import MemoryUsage

logger = logging.getLogger(__name__)

_POLL_S = 0.05


class EngineMemory:
    """Keeps the record's `shares` up to date. It is the holder of the device's lock on the engine's behalf."""

    def __init__(
        self, record: EngineRecord, devices: Sequence[LocalDevice], lock: DeviceLock, returns_within_s: float
    ) -> None:
        self._record = record
        self._devices = devices
        self._lock = lock
        self._returns_within_s = returns_within_s

    async def acquire_lock(self) -> None:
        """Takes the device's lock. If a neighbour has it, this waits only if their memory could not be told apart."""
        usages = self._record.shares.values()
        distinct = all(usage.by_process for usage in usages) if usages else self._devices[0].device.kind == "cpu"
        if self._lock.holder is not self and not (distinct and self._lock.holder):
            await self._lock.acquire(self)

    async def begin_load(self) -> None:
        """Takes the lock, and the readings against which the engine will be measured."""
        await self.acquire_lock()
        before = {local.device.id: await local.read() for local in self._devices if local.device.kind != "cpu"}
        self._record.shares = {device: MemoryUsage(reading, reading) for device, reading in before.items()}

    async def measure(self, process: EngineProcess) -> int:
        """Returns the most memory that the engine takes on one device, or the estimate if that cannot be measured."""
        pids = {child.pid for child in await asyncio.to_thread(process.tree)}
        usages = self._record.shares
        for local in self._devices:
            if usage := usages.get(local.device.id):
                usages[local.device.id] = usage.loaded(await local.read(), pids)
        measured = max(usage.size_bytes for usage in usages.values()) if usages else await resident_bytes(process)
        return measured or self._record.status.spec.footprint.total_bytes

    async def resize(self, change: Callable[[], Awaitable[None]]) -> int:
        """Makes a change to how much of its one GPU the engine takes, and returns what it then takes."""
        (local,), shares = self._devices, self._record.shares
        await self.acquire_lock()
        earlier = await local.read()
        await change()
        usage = shares[local.device.id] = shares[local.device.id].resized(earlier, await local.read())
        self._lock.release(self)
        return usage.size_bytes

    async def read(self) -> Mapping[str, DeviceTelemetry]:
        """Returns a fresh reading of each GPU, or the last ones if a GPU is lost."""
        usages = self._record.shares
        with suppress(DeviceLost):  # If that lasts, the owner reports it.
            return {local.device.id: await local.read() for local in self._devices if local.device.id in usages}
        return {device: usage.latest for device, usage in usages.items()}

    def keep(self, readings: Mapping[str, DeviceTelemetry]) -> None:
        shares = self._record.shares
        self._record.shares = {device: replace(usage, latest=readings[device]) for device, usage in shares.items()}

    async def check_freed(self, process: EngineProcess, survivors: list[int]) -> None:
        """Waits for an ended engine's memory, and quarantines each device on which it left something behind."""
        for local in self._devices:
            usage = self._record.shares.get(local.device.id)
            if cause := await self._find_leak(local, usage, survivors):
                self._quarantine(local, Quarantine(cause, process.mark, usage))

    async def _find_leak(self, local: LocalDevice, usage: MemoryUsage | None, survivors: list[int]) -> str | None:
        engine, deadline = self._record.status.spec.id, time.monotonic() + self._returns_within_s
        if survivors:
            return f"Engine {engine} left processes that cannot be killed: {survivors}."
        try:
            while usage and (missing := usage.missing_bytes(await local.read())):
                if time.monotonic() > deadline:
                    return f"Engine {engine} ended, but {format_size(missing)} of its memory stayed taken."
                await asyncio.sleep(_POLL_S)
        except DeviceLost as error:
            return str(error)
        return None

    def _quarantine(self, local: LocalDevice, quarantine: Quarantine) -> None:
        logger.error("%s is quarantined. %s", local.device.id, quarantine.cause)
        if local is self._devices[0]:
            self._lock.close(f"{local.device.id} is quarantined. {quarantine.cause}")
        try:
            local.save_quarantine(quarantine)
        except OSError as error:  # The memory still counts as taken.
            logger.error("The quarantine of %s was not saved. %s", local.device.id, explain(error))


async def resident_bytes(process: EngineProcess) -> int:
    """Returns the host memory of the engine's processes, or 0 if one has just ended."""
    tree = await asyncio.to_thread(process.tree)
    with suppress(psutil.Error):
        return sum(child.memory_info().rss for child in tree)
    return 0
