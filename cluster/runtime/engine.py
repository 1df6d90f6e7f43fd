"""Supervises one engine: loads it, watches it, restarts it after a crash, and stops it without leaving anything."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote

from cluster.common.clock import Clock
from cluster.common.errors import SlotbookError, Unavailable, explain
from cluster.common.paths import Paths
from cluster.common.units import format_size
from cluster.config.models import ModelConfig
from cluster.engines.adapter import EngineLaunch, EngineProgram, adapter_for
from cluster.engines.process import EngineProcess
from cluster.protocol.engines import EngineState, EngineStatus
from cluster.protocol.models import Weights
from cluster.runtime.device_lock import DeviceClosed, DeviceLock
from cluster.runtime.engine_memory import EngineMemory, resident_bytes
from cluster.runtime.engine_registry import EngineRecord, EngineRegistry, short_name
from cluster.runtime.failed_start import judge_failed_start
from cluster.runtime.local_device import LocalDevice
from cluster.runtime.loras import LoraLoader, LoraSource
from cluster.runtime.restarts import RESTART_AFTER, RestartBudget

logger = logging.getLogger(__name__)

_POLL_S = 0.05
_HEALTH_EVERY_S = 1
_FILES_EVERY_S = 10
_LONGEST_SILENCE_S = 30
"""An engine that fails its health checks for this long, or for its `stall_timeout` if shorter, has crashed."""
_LONGEST_SLEEP_S = 60
"""An engine that takes longer than this to go to sleep, or than its `stall_timeout`, is stopped instead."""
_WAKE_WITHIN_S = 10
"""A wake may take this long, or half as long as the engine's start, which is a changeover's margin for a cold one."""


class WeightsSource(LoraSource, Protocol):
    """The calls that an engine makes to its node's model cache."""

    async def fetch(self, model: ModelConfig) -> Weights | None: ...

    async def verify(self, model: ModelConfig, digest: str) -> bool | None: ...


@dataclass(frozen=True)
class EngineContext:
    """What all the engines of one owner have in common."""

    paths: Paths
    lock: DeviceLock
    registry: EngineRegistry
    cache: WeightsSource
    memory_returns_within_s: float
    """A device is quarantined if an engine's memory is not free this long after the engine ended."""
    clock: Clock


class EngineCrashed(SlotbookError):
    """The engine failed in a way that a restart may cure."""


class EngineSupervisor:
    """Takes one engine through its states, and records each change on disk.

    An engine goes from `loading` to `ready`, and leaves through `draining` and `stopping`. A crash puts it in
    `restarting` until it is ready again. It is `failed` once its restarts are used up, or if a restart would not help.
    One that has drained may go to `sleeping`, from which it wakes through `loading` as a new generation.
    """

    def __init__(self, record: EngineRecord, context: EngineContext) -> None:
        """Carries on from the record's state, whether the record is new or was left by an earlier owner."""
        self._record = record
        self._context = context
        self._spec = record.status.spec
        self._devices = [LocalDevice(device, context.paths) for device in self._spec.devices]
        self._program: EngineProgram | None = None
        self._lock = context.lock
        self._memory = EngineMemory(record, self._devices, context.lock, context.memory_returns_within_s)
        self._restarts = RestartBudget()
        self._failed_starts_s = 0.0
        self._should_sleep = False
        self.loras = LoraLoader(record, context.cache, lambda loras: self._enter(self.status.state, loras=loras))
        self._tasks = list(
            map(asyncio.create_task, (self._run(self.status.state), self._watch_files(), self.loras.run()))
        )

    @property
    def status(self) -> EngineStatus:
        return self._record.status

    @property
    def driver_pids(self) -> set[int]:
        """Returns the ids by which the GPU driver knows the engine's processes."""
        return {pid for usage in self._record.shares.values() for pid in usage.pids}

    def drain(self, by: datetime | None) -> None:
        self._enter("draining", drain_by=by)

    def declare_stalled(self) -> None:
        """Has a ready engine restarted as if it had crashed."""
        if self._record.process and self.status.state == "ready":
            self._enter("restarting", error=f"Engine {self._spec.id} stopped making progress.")

    async def sleep(self) -> None:
        """Asks a draining engine to sleep, and waits until it drains no more."""
        self._should_sleep = self.status.state == "draining"
        while self.status.state == "draining":
            await asyncio.sleep(_POLL_S)

    def wake(self) -> None:
        """Has a sleeping engine wake as a new generation, since its caches are empty and it must be checked again."""
        process, now, (generation, socket) = self._record.process, self._context.clock(), self._next_generation()
        assert process is not None
        process.socket = process.socket.rename(socket)
        self._enter("loading", created_at=now, generation=generation, memory_bytes=self.status.awake_bytes)

    async def stop(self) -> None:
        if self.status.state != "sleeping":  # As `stopping`, it would be counted when the next engine is sized.
            self._enter("stopping")
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self._unload(gently=True)
        self._context.registry.remove(self._record)

    async def _run(self, inherited: EngineState) -> None:
        if inherited in ("loading", "restarting"):
            await self._unload(gently=False)  # This ends whatever an earlier owner had half started.
        while self.status.state not in ("failed", "stopping"):
            try:
                if self._record.process is None:
                    await self._load()
                await self._watch()
            except Exception as error:
                await self._recover(error)

    async def _fetch(self) -> Weights | None:
        """Fetches the weights. It waits out a restart of the cache, which must not use up the engine's restarts."""
        while True:
            with suppress(Unavailable):
                return await self._context.cache.fetch(self._spec.model)
            await asyncio.sleep(RESTART_AFTER.total_seconds())

    async def _load(self) -> None:
        """Starts a new generation of the engine, and returns once it is ready and its memory has been measured."""
        spec, paths = self._spec, self._context.paths
        adapter = adapter_for(spec.engine)
        self._program = self._program or await asyncio.to_thread(adapter.ensure_installed, paths, spec.devices[0])
        weights, loras = await self._fetch(), await self.loras.for_new_process()
        await self._memory.begin_load()
        generation, socket = self._next_generation()
        log = paths.logs / f"{quote(spec.id, safe='@')[-200:]}.log"
        process = self._record.process = EngineProcess(socket, log)
        self._context.registry.save(self._record)  # The mark must be on disk before any process bears it.
        process.start(adapter, launch := EngineLaunch(spec, self._program, weights, socket, paths, loras))
        scheduling = adapter.scheduling(launch)
        self._enter(self.status.state, generation=generation, pid=process.pid)

        start_s = await self._until_healthy(process)
        self._enter(
            "ready",
            memory_bytes=await self._memory.measure(process),
            kv_tokens=await process.read_kv_tokens(_HEALTH_EVERY_S),
            socket=str(socket),
            weights_digest=weights and weights.digest,
            tokenizer=str(weights.tokenizer) if weights and weights.tokenizer else None,
            prefill_per_step=scheduling.prefill_per_step,
            has_priorities=scheduling.has_priorities,
            files_intact=True if weights else None,
            build=self._program.build,
            start_s=start_s,
            wake_s=None,
            error=None,
            last_lines=(),
        )
        self._restarts.became_ready()
        self._lock.release(self._memory)

    def _next_generation(self) -> tuple[int, Path]:
        """Returns a generation and its socket. With the number in its name, nothing meant for another can arrive."""
        generation = self._devices[0].next_generation(self.status.generation)
        return generation, self._context.paths.run / "engines" / f"{short_name(self._spec.id)}.{generation}.sock"

    async def _sleep(self, process: EngineProcess) -> None:
        """Has the engine offload its memory, and reports it asleep only once the device shows that memory as free."""
        spec, awake = self._spec, self.status.memory_bytes
        self._enter("draining", host_bytes=self.status.host_bytes or spec.footprint.offloaded_bytes)
        limit_s = min(_LONGEST_SLEEP_S, spec.model.stall_timeout.total_seconds())
        if (kept := await self._resize(process, "/sleep?level=1", limit_s)) > awake // 2:
            raise EngineCrashed(f"Engine {spec.id} went to sleep, but kept {format_size(kept)} of its memory.")
        host_bytes = max(spec.footprint.offloaded_bytes, await resident_bytes(process))
        self._should_sleep = False
        self._enter("sleeping", memory_bytes=kept, awake_bytes=awake, host_bytes=host_bytes, drain_by=None)

    async def _wake(self, process: EngineProcess) -> None:
        weights = await self._fetch()
        if (weights and weights.digest) != self.status.weights_digest:
            raise EngineCrashed(f"The weights of engine {self._spec.id} changed while it slept.")
        began_s, limit_s = time.monotonic(), max(_WAKE_WITHIN_S, (self.status.start_s or 0) / 2)
        taken = await self._resize(process, "/wake_up", limit_s)
        self._enter(
            "ready",
            socket=str(process.socket),
            memory_bytes=max(taken, self.status.awake_bytes),  # It takes back its activations only once it has work.
            wake_s=round(time.monotonic() - began_s, 3),
        )

    async def _resize(self, process: EngineProcess, path: str, limit_s: float) -> int:
        """Makes a request that changes how much of its one GPU the engine takes, and returns what it then takes."""

        async def request() -> None:
            if failure := await process.call("POST", path, limit_s):
                raise EngineCrashed(f"Engine {self._spec.id} was sent POST {path}, and it {failure}.")

        return await self._memory.resize(request)

    async def _until_healthy(self, process: EngineProcess) -> float:
        """Waits until the new process answers, and returns how many seconds that took."""
        limit_s, began_s = self._spec.model.start_timeout.total_seconds(), time.monotonic()
        while not await process.is_healthy(_HEALTH_EVERY_S):
            if not process.is_alive():
                self._failed_starts_s += time.monotonic() - began_s
                raise self._start_error(process)
            if time.monotonic() - began_s > limit_s:
                raise SlotbookError(
                    f"Engine {self._spec.id} was not ready after {limit_s:g} s. If it is only slow, raise "
                    "the model's start_timeout."
                )
            await asyncio.sleep(_POLL_S)
        # A changeover is sold at this time, and the next one may well run out of memory as often.
        failed_s, self._failed_starts_s = self._failed_starts_s, 0
        return round(time.monotonic() - began_s + failed_s, 3)

    def _start_error(self, process: EngineProcess) -> SlotbookError:
        message, retry = judge_failed_start(self._spec, process, is_first=self.status.start_s is None)
        if not retry:
            return SlotbookError(message)
        self._spec = retry
        self._enter(self.status.state, spec=retry)
        return EngineCrashed(message)

    async def _watch(self) -> None:
        """Watches the running engine, and ends only by raising EngineCrashed."""
        process = self._record.process
        assert process is not None
        limit_s = min(_LONGEST_SILENCE_S, self._spec.model.stall_timeout.total_seconds())
        healthy_s = checked_s = time.monotonic()
        while process.is_alive():
            if self.status.state == "restarting":
                raise EngineCrashed(self.status.error)
            if self._should_sleep:
                await self._sleep(process)
            elif self.status.state == "loading":
                await self._wake(process)
            if time.monotonic() - checked_s >= _HEALTH_EVERY_S:
                checked_s = time.monotonic()
                if await self._check_health(process):
                    healthy_s = checked_s
                elif time.monotonic() - healthy_s > limit_s:
                    raise EngineCrashed(f"Engine {self._spec.id} failed its health checks for {limit_s:g} s.")
            await asyncio.sleep(_POLL_S)
        raise EngineCrashed(f"Engine {self._spec.id} ({self._spec.engine}) {process.how_it_ended()}.")

    async def _check_health(self, process: EngineProcess) -> bool:
        """Says whether the engine answers, and if so keeps a fresh reading of its devices' memory."""
        readings = await self._memory.read()
        if not await process.is_healthy(2 * _HEALTH_EVERY_S):
            return False
        # Only now is it known that the readings were taken while the engine still held its memory.
        self._memory.keep(readings)
        process.trim_log()
        return True

    async def _watch_files(self) -> None:
        """Has the cache check the engine's weights now and then, and reports it if they have changed on disk."""
        while True:
            await asyncio.sleep(_FILES_EVERY_S)
            before = self.status
            if before.state == "ready" and before.weights_digest:
                with suppress(Unavailable):  # The cache is restarting.
                    intact = await self._context.cache.verify(self._spec.model, before.weights_digest)
                    if self.status is before and intact != before.files_intact:
                        self._enter("ready", files_intact=intact)

    async def _recover(self, error: Exception) -> None:
        """Cleans up after a failure, and decides whether the engine restarts, fails or, if it was draining, stops."""
        cause = explain(error)
        logger.warning("%s", cause, exc_info=None if isinstance(error, SlotbookError | OSError) else error)
        process = self._record.process
        wanted, self._should_sleep = self.status.state not in ("draining", "sleeping"), False
        again = wanted and isinstance(error, EngineCrashed) and self._restarts.allow(self._context.clock())
        self._enter("restarting" if wanted else "draining", error=cause, socket=None)
        await self._unload(gently=False)
        again = again and not any(local.quarantine for local in self._devices)
        self._enter(
            "restarting" if again else "failed" if wanted else "stopping",
            memory_bytes=self.status.memory_bytes if again else 0,
            host_bytes=0,
            pid=None,
            last_lines=process.last_lines() if process else (),
        )
        await asyncio.sleep(RESTART_AFTER.total_seconds())

    async def _unload(self, *, gently: bool) -> None:
        """Ends the engine's processes, and quarantines the device unless their memory is then freed."""
        if process := self._record.process:
            contended = self._lock.holder not in (None, self._memory)
            with suppress(DeviceClosed):
                await self._memory.acquire_lock()
            # A neighbour has loaded or stopped since the last reading. If the engine is too ill to give another, there
            # is no telling whose memory is left. The device is then not quarantined, but that memory counts as taken.
            if contended and self._lock.holder is self._memory and not await self._check_health(process):
                self._record.shares = {}
            await self._memory.check_freed(process, survivors=await process.end(gently=gently))
            self._record.process = None
        self._lock.release(self._memory)

    def _enter(self, state: EngineState, **changes: Any) -> None:
        """Changes the engine's state and status, and saves its record."""
        since = self.status.since if state == self.status.state else self._context.clock()
        self._record.status = replace(self.status, state=state, since=since, **changes)
        try:
            self._context.registry.save(self._record)
        except OSError as error:  # A full disk must not keep an engine from stopping.
            logger.error("Engine %s was not recorded. %s", self._spec.id, explain(error))
