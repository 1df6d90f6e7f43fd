"""Stand-ins for RuntimeOwner and ModelCache. The fence around them is the real one."""

from dataclasses import replace

from cluster.common.clock import LedgerClock
from cluster.common.errors import Conflict
from cluster.common.fence import Fenced
from cluster.protocol.allocation import Allocation
from cluster.protocol.devices import DeviceTelemetry
from cluster.protocol.engines import DeviceStatus, EngineStatus
from cluster.protocol.models import CacheStatus, cache_key
from tests.simulation.loop import PROCESS, later, require
from tests.simulation.workspaces import Supervisor
from tests.support.builders import asleep, device_status

_LOAD_S, _WAKE_S, _LEAVE_S = 2, 0.3, 3


class Cache(Fenced):
    def __init__(self, paths):
        super().__init__(paths)
        self._models = {}

    async def report(self, now=None, limits=None):
        return dict(self._models)

    async def inspect(self, model):
        self._models.setdefault(cache_key(model), CacheStatus(model, inspected=True))

    async def fetch(self, model):
        await self.inspect(model)
        self._models[cache_key(model)] = replace(self._models[cache_key(model)], fetched=True)

    async def retain(self, in_use, known):
        self._models = {key: replace(status, held=key in in_use) for key, status in self._models.items()}


class Owner(Fenced):
    def __init__(self, device, paths, generations, ledger):
        super().__init__(paths)
        self.device, self.engines = device, {}
        self.is_quarantined, self.allocation = 0, None
        self._generations, self._clock, self._booked = generations, LedgerClock(), False
        self.workspace = Supervisor(device, paths, ledger, self._clock)

    async def report(self, now=None):
        self._clock.follow(now)
        state = "restart_required" if self.is_quarantined else "ready"
        self.allocation = self.allocation and self.allocation.after(self._reading(), self._clock())
        status = DeviceStatus(self.device, state, booked=self._booked, owner="owner", allocation=self.allocation)
        if running := self.workspace.status:
            is_its_own = self.allocation and self.allocation.booking == running.booking
            require(is_its_own, f"oversold: {running} runs under {self.allocation}")
        return device_status(replace(status, workspace=running), self.engines.values())

    async def start_workspace(self, spec):
        self.workspace.start(spec, self.allocation)

    async def allocate(self, booking):
        if not self.engines:
            self.allocation = self.allocation or Allocation.begin(booking, self._clock())

    async def deallocate(self, booking_id, has_workspace):
        if self.allocation and self.allocation.booking == booking_id:
            self.allocation = self.allocation.ended(self._clock(), has_workspace or bool(self.workspace.status))

    def _reading(self):
        """A bare booking's process takes a few seconds of its grace period to end."""
        require(not (self.allocation and self.engines), f"oversold: {self.device.id} has an engine and is allocated")
        is_leaving = self.allocation.state == "ending" and (self._clock() - self.allocation.since).seconds < _LEAVE_S
        return DeviceTelemetry(processes={1: None} if is_leaving else {})

    async def start(self, spec):
        if self.allocation:
            raise Conflict("no_capacity", "The device is allocated.")
        if spec.id not in self.engines:
            now = self._clock()
            self.engines[spec.id] = EngineStatus(spec, "loading", now, now, spec.footprint.total_bytes)
            self._load(spec.id, "loading")
        elif (engine := self.engines[spec.id]).state == "sleeping":
            self._load(spec.id, "loading", wake_s=_WAKE_S, created_at=self._clock(), memory_bytes=engine.awake_bytes)

    async def sleep(self, engine_id):
        if (engine := self.engines.get(engine_id)) and engine.state == "draining":
            self.engines[engine_id] = asleep(engine, since=self._clock(), socket=None)

    async def drain(self, engine_id, by):
        if engine_id in self.engines and self.engines[engine_id].state in ("ready", "draining"):
            self._enter(engine_id, "draining", drain_by=by)

    async def restart(self, engine_id, generation):
        if (engine := self.engines.get(engine_id)) and (engine.state, engine.generation) == ("ready", generation):
            self._load(engine_id, "restarting")

    async def stop(self, engine_id):
        self.engines.pop(engine_id, None)

    async def note_booking(self, booked):
        self._booked = booked

    def _load(self, engine_id, state, wake_s=None, **changes):
        def become_ready():
            if engine_id in self.engines and self.engines[engine_id].generation == generation:
                self._enter(engine_id, "ready", socket=f"{engine_id}.{generation}", build="1", start_s=_LOAD_S)

        self._enter(
            engine_id, state, generation=(generation := next(self._generations)), socket=None, wake_s=wake_s, **changes
        )
        later(wake_s or _LOAD_S, PROCESS.get().call, become_ready)

    def _enter(self, engine_id, state, **changes):
        engine = self.engines[engine_id]
        since = engine.since if engine.state == state else self._clock()
        self.engines[engine_id] = replace(engine, state=state, since=since, **changes)
