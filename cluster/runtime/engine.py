"""One engine's life: load, serve, restart after a crash, and stop without leaving anything behind."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Protocol
from urllib.parse import quote

import psutil

from cluster.common.clock import Clock
from cluster.common.errors import SlotbookError, Unavailable, explain
from cluster.common.paths import Paths
from cluster.common.units import format_size
from cluster.config.schema import ModelConfig
from cluster.engines.adapter import Launch, Program
from cluster.engines.adapters import ADAPTERS
from cluster.engines.process import EngineProcess
from cluster.protocol.devices import DeviceLost
from cluster.protocol.engines import EngineState, EngineStatus
from cluster.protocol.weights import Weights
from cluster.runtime.memory import Share
from cluster.runtime.place import Place, PlaceClosed, Token
from cluster.runtime.restarts import RESTART_AFTER, Restarts
from cluster.runtime.roster import Entry, Roster, short_name
from cluster.runtime.site import Quarantine, Site

logger = logging.getLogger(__name__)

_POLL_S = 0.05
_HEALTH_EVERY_S = 1
_FILES_EVERY_S = 10
_LONGEST_SILENCE_S = 30


class WeightsSource(Protocol):
    async def fetch(self, model: ModelConfig) -> Weights | None: ...

    async def verify(self, model: ModelConfig, digest: str) -> bool | None: ...


@dataclass(frozen=True)
class Host:
    """What an owner lends to each of its engines."""

    paths: Paths
    place: Place
    roster: Roster
    cache: WeightsSource
    memory_returns_within_s: float
    clock: Clock


class Crashed(SlotbookError):
    """Starting it again may help."""


class Engine:
    def __init__(self, entry: Entry, host: Host) -> None:
        """Carries on from wherever the entry stands, be it new or left by an earlier owner."""
        self._entry = entry
        self._host = host
        self._spec = entry.status.spec
        self._sites = [Site(device, host.paths) for device in self._spec.devices]
        self._program: Program | None = None
        self._token: Token | None = None
        self._restarts = Restarts()
        self._tasks = [asyncio.create_task(self._live()), asyncio.create_task(self._watch_files())]

    @property
    def status(self) -> EngineStatus:
        return self._entry.status

    @property
    def driver_pids(self) -> set[int]:
        return {pid for share in self._entry.shares.values() for pid in share.pids}

    def drain(self, by: datetime | None) -> None:
        self._enter("draining", drain_by=by)

    def declare_stalled(self) -> None:
        if self._entry.process and self.status.state == "ready":
            self._enter("restarting", error=f"Engine {self._spec.id} stopped making progress.")

    async def stop(self) -> None:
        self._enter("stopping")
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self._unload(gently=True)
        self._host.roster.remove(self._entry)

    async def _live(self) -> None:
        if self.status.state in ("loading", "restarting"):
            await self._unload(gently=False)  # whatever an earlier owner had half started
        while self.status.state not in ("failed", "stopping"):
            try:
                if self._entry.process is None:
                    await self._load()
                await self._watch()
            except Exception as error:
                await self._recover(error)

    async def _fetch(self) -> Weights | None:
        """A cache that is being restarted is no fault of the engine's, and uses up none of its restarts."""
        while True:
            with suppress(Unavailable):
                return await self._host.cache.fetch(self._spec.model)
            await asyncio.sleep(RESTART_AFTER.total_seconds())

    async def _load(self) -> None:
        spec, paths = self._spec, self._host.paths
        self._program = self._program or await asyncio.to_thread(
            ADAPTERS[spec.engine].ensure_installed, paths, spec.devices[0]
        )
        weights = await self._fetch()
        await self._take_place()

        gpus = [site for site in self._sites if site.device.kind != "cpu"]
        before = {site.device.id: await site.read() for site in gpus}
        self._entry.shares = {device: Share(reading, reading) for device, reading in before.items()}
        generation = self._sites[0].next_generation(self.status.generation)
        # With the generation in the socket's name, nothing meant for an earlier one can arrive.
        socket = paths.run / "engines" / f"{short_name(spec.id)}.{generation}.sock"
        log = paths.logs / f"{quote(spec.id, safe='@')[-200:]}.log"
        process = self._entry.process = EngineProcess(socket, log)
        self._host.roster.save(self._entry)  # the mark is on disk before any process bears it
        launch = Launch(spec, self._program, weights, socket, paths)
        process.start(launch, ADAPTERS[spec.engine].command(launch))
        self._enter(self.status.state, generation=generation, pid=process.pid)

        start_s = await self._until_healthy(process)
        self._enter(
            "ready",
            memory_bytes=await self._measure(process),
            socket=str(socket),
            weights_digest=weights and weights.digest,
            files_intact=True if weights else None,
            build=self._program.build,
            start_s=start_s,
            error=None,
            last_lines=(),
        )
        self._restarts.became_ready()
        self._leave_place()

    async def _take_place(self) -> None:
        """Waits for a neighbour's load or stop only if their memory could not be told apart from ours."""
        shares = self._entry.shares.values()
        distinct = all(share.by_process for share in shares) if shares else self._spec.devices[0].kind == "cpu"
        if self._token is None and not (distinct and self._host.place.is_held):
            self._token = await self._host.place.acquire()

    def _leave_place(self) -> None:
        if self._token:
            self._token.release()
        self._token = None

    async def _until_healthy(self, process: EngineProcess) -> float:
        limit_s, began_s = self._spec.model.start_timeout.total_seconds(), time.monotonic()
        cure = "Correct its source, engine_args or size in the configuration."
        while not await process.is_healthy(_HEALTH_EVERY_S):
            if not process.is_alive():
                # One that refuses its very first start will refuse the next; one that was killed may not.
                refused = self.status.state == "loading" and (process.exit_code or 0) >= 0
                raise (SlotbookError if refused else Crashed)(
                    f"Engine {self._spec.id} ({self._spec.engine}) {process.how_it_ended()} while starting. {cure}"
                )
            if time.monotonic() - began_s > limit_s:
                raise SlotbookError(
                    f"Engine {self._spec.id} was not ready after {limit_s:g} s. If it is only slow, raise "
                    "the model's start_timeout."
                )
            await asyncio.sleep(_POLL_S)
        return round(time.monotonic() - began_s, 3)

    async def _measure(self, process: EngineProcess) -> int:
        tree = await asyncio.to_thread(process.tree)
        shares = self._entry.shares
        for site in self._sites:
            if share := shares.get(site.device.id):
                shares[site.device.id] = share.loaded(await site.read(), {member.pid for member in tree})
        measured = max((share.size_bytes for share in shares.values()), default=0)
        if not shares:
            with suppress(psutil.Error):
                measured = sum(member.memory_info().rss for member in tree)
        return measured or self._spec.footprint.total_bytes

    async def _watch(self) -> None:
        process = self._entry.process
        assert process is not None
        limit_s = min(_LONGEST_SILENCE_S, self._spec.model.stall_timeout.total_seconds())
        heard = asked = time.monotonic()
        while process.is_alive():
            if self.status.state == "restarting":
                raise Crashed(self.status.error)
            if time.monotonic() - asked >= _HEALTH_EVERY_S:
                asked = time.monotonic()
                if await self._is_well(process):
                    heard = asked
                elif time.monotonic() - heard > limit_s:
                    raise Crashed(f"Engine {self._spec.id} failed its health checks for {limit_s:g} s.")
            await asyncio.sleep(_POLL_S)
        raise Crashed(f"Engine {self._spec.id} ({self._spec.engine}) {process.how_it_ended()}.")

    async def _is_well(self, process: EngineProcess) -> bool:
        shares = self._entry.shares
        readings = {device: share.latest for device, share in shares.items()}
        with suppress(DeviceLost):  # if it lasts, the owner reports it
            readings = {site.device.id: await site.read() for site in self._sites if site.device.id in shares}
        if not await process.is_healthy(2 * _HEALTH_EVERY_S):
            return False
        # Only now is it known that they were taken while the engine still held its memory.
        self._entry.shares = {device: replace(shares[device], latest=now) for device, now in readings.items()}
        process.trim_log()
        return True

    async def _watch_files(self) -> None:
        while True:
            await asyncio.sleep(_FILES_EVERY_S)
            before = self.status
            if before.state == "ready" and before.weights_digest:
                with suppress(Unavailable):  # the cache is restarting
                    intact = await self._host.cache.verify(self._spec.model, before.weights_digest)
                    if self.status is before and intact != before.files_intact:
                        self._enter("ready", files_intact=intact)

    async def _recover(self, error: Exception) -> None:
        cause = explain(error)
        logger.warning("%s", cause, exc_info=None if isinstance(error, SlotbookError | OSError) else error)
        process = self._entry.process
        wanted = self.status.state != "draining"
        again = wanted and isinstance(error, Crashed) and self._restarts.allow(self._host.clock())
        self._enter("restarting" if wanted else "draining", error=cause, socket=None)
        await self._unload(gently=False)
        again = again and not any(site.quarantine for site in self._sites)
        self._enter(
            "restarting" if again else "failed" if wanted else "stopping",
            memory_bytes=self.status.memory_bytes if again else 0,
            pid=None,
            last_lines=process.last_lines() if process else (),
        )
        await asyncio.sleep(RESTART_AFTER.total_seconds())

    async def _unload(self, *, gently: bool) -> None:
        """Ends the processes and sees the memory come back, or else quarantines the device."""
        if process := self._entry.process:
            crowded = self._token is None and self._host.place.is_held
            with suppress(PlaceClosed):
                await self._take_place()
            # A neighbour has moved the needle since the last reading. If the engine is past giving another,
            # there is no telling whose memory is left; it still counts as taken.
            if crowded and self._token and not await self._is_well(process):
                self._entry.shares = {}
            survivors = await process.end(gently=gently)
            for site in self._sites:
                share = self._entry.shares.get(site.device.id)
                if cause := await self._what_stays(site, share, survivors):
                    self._quarantine(site, Quarantine(cause, process.mark, share))
            self._entry.process = None
        self._leave_place()

    async def _what_stays(self, site: Site, share: Share | None, survivors: list[int]) -> str | None:
        if survivors:
            return f"Engine {self._spec.id} left processes that cannot be killed: {survivors}."
        deadline = time.monotonic() + self._host.memory_returns_within_s
        try:
            while share and (missing := share.missing_bytes(await site.read())):
                if time.monotonic() > deadline:
                    return f"Engine {self._spec.id} ended, but {format_size(missing)} of its memory stayed taken."
                await asyncio.sleep(_POLL_S)
        except DeviceLost as error:
            return str(error)
        return None

    def _quarantine(self, site: Site, quarantine: Quarantine) -> None:
        logger.error("%s is quarantined. %s", site.device.id, quarantine.cause)
        if site is self._sites[0]:
            self._host.place.close(f"{site.device.id} is quarantined. {quarantine.cause}")
        try:
            site.put_in_quarantine(quarantine)
        except OSError as error:  # the memory still counts as taken
            logger.error("The quarantine of %s was not saved. %s", site.device.id, explain(error))

    def _enter(self, state: EngineState, **changes: Any) -> None:
        since = self.status.since if state == self.status.state else self._host.clock()
        self._entry.status = replace(self.status, state=state, since=since, **changes)
        try:
            self._host.roster.save(self._entry)
        except OSError as error:  # a full disk must not keep an engine from stopping
            logger.error("Engine %s was not recorded. %s", self._spec.id, explain(error))
