"""A world with hosts. The real reconciler and the ledger's real tunnels drive machines that only pretend to load."""

import asyncio
from dataclasses import replace

from cluster.common.errors import NotFound
from cluster.devices.simulated import simulated_gpu
from cluster.protocol.actual_state import ActualState
from cluster.protocol.callers import sha256
from cluster.protocol.engines import DeviceStatus, EngineStatus
from cluster.protocol.host_offer import HostOffer
from cluster.protocol.hosts import HostReport, HostToken
from cluster.protocol.models import CacheStatus, Sharing, cache_key
from cluster.reconcile.loop import Reconciler
from cluster.reconcile.polls import Polls
from tests.support.builders import device_status
from tests.support.world import AS_OPERATOR, World


class Machine:
    """Stands for a node's cache and all its owners."""

    def __init__(self, devices, clock):
        self.devices, self._clock = devices, clock
        self.engines, self.cache, self.booked, self.starts = {}, {}, False, 0
        self.load_s, self.metadata, self.gated = 10, None, set()

    def statuses(self):
        for name, engine in self.engines.items():
            if engine.state == "loading" and (self._clock() - engine.since).total_seconds() >= self.load_s:
                self.engines[name] = replace(engine, state="ready", since=self._clock(), start_s=10, build="1")
        return tuple(device_status(DeviceStatus(d, booked=self.booked), self.engines.values()) for d in self.devices)

    async def inspect(self, model):
        sharing = self.cache.get(cache_key(model), CacheStatus(model)).sharing
        self.cache[cache_key(model)] = CacheStatus(model, True, self.metadata, fetched=True, sharing=sharing)

    fetch = inspect

    async def pin(self, model, commit):
        pass

    async def prepare_for_hosts(self, model):
        sharing = Sharing(is_public=model.source not in self.gated)
        self.cache[cache_key(model)] = replace(self.cache.get(cache_key(model), CacheStatus(model)), sharing=sharing)

    async def retain(self, in_use, known):
        self.cache = {key: replace(one, held=key in in_use) for key, one in self.cache.items() if key in known | in_use}

    async def note_booking(self, booked):
        self.booked = booked

    async def start(self, spec):
        self.starts, now = self.starts + 1, self._clock()
        self.engines[spec.id] = EngineStatus(spec, "loading", now, now, spec.footprint.total_bytes, self.starts)

    async def drain(self, engine_id, by):
        self.engines[engine_id] = replace(self.engines[engine_id], state="draining", drain_by=by)

    async def stop(self, engine_id):
        self.engines.pop(engine_id, None)

    sleep = stop


class PretendHost(Machine):
    """Plays a host and its gateway's end of the tunnel."""

    def __init__(self, world, token, devices):
        super().__init__(devices, world.clock)
        self._world, self.token, self.name, self.machine = world, token, token.name, "machine"
        self.offer, self.tunnel, self.news = HostOffer(), None, None
        self.lie = lambda report: report
        self.obeys = True
        self.calls = []

    @property
    def _tunnels(self):
        return self._world.ledger.tunnels

    async def connect(self):
        hashes = sha256(self.token.secret), sha256(self.machine)
        self.tunnel = (await self._tunnels.admit(*hashes, self._world.gateway)).tunnel
        await self._report()

    async def cut(self):
        await self._tunnels.closed(self.tunnel)
        self.tunnel = None

    async def turn(self):
        try:
            await self._report()
        except NotFound:
            await self.connect()
        polling = asyncio.ensure_future(self._tunnels.calls(self.tunnel, {call.id for call in self.calls}))
        await asyncio.sleep(0)
        if polling.cancel():
            return
        self.news = polling.result()
        self.calls += self.news.calls
        for call in self.news.calls if self.obeys else ():
            await getattr(self, call.method)(*call.arguments)
            await self._report()
            await self._tunnels.answer(self.tunnel, call.id, None)

    async def _report(self):
        await self._tunnels.report(self.tunnel, self.lie(HostReport(self.statuses(), dict(self.cache), self.offer)))


class HostWorld(World):
    node = "node"

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.hosts, self.own = {}, Machine(self.devices, self.clock)
        self.owners, self.caches = dict.fromkeys(self.devices, self.own), {self.node: self.own}
        self.reconciler, self.polls = None, Polls()

    async def open(self, boot=None):
        """If `boot` is that of the last start only the ledger restarts, and otherwise the driver does too."""
        if boot is None:
            self.own.engines, self.reconciler = {}, None
        return await super().open(boot)

    def restart_driver(self):
        self.reconciler = Reconciler(_LatestLedger(self), self, self.ledger.plane.cluster.actual)

    async def add(self, name="lab", gpus=1, devices=None, trusted=True, **offer):
        """Adds a host, and has it join."""
        token = HostToken.parse((await self.services.hosts.add(AS_OPERATOR, name, trusted=trusted)).token)
        devices = devices or [simulated_gpu(name, str(number)) for number in range(gpus)]
        host = self.hosts[name] = PretendHost(self, token, devices)
        host.offer = HostOffer(**offer)
        await self._turn()
        await host.connect()
        await self.look()
        return host

    async def look(self):
        """Runs turns, in no time, until calls and their answers have gone round."""
        for _ in range(6):
            await self._turn()
            if not self._has_acted:
                break

    async def _turn(self):
        if not self.reconciler:
            self.restart_driver()
        await self._report()
        for host in (host for host in self.hosts.values() if host.tunnel):
            await host.turn()
        self.reconciler._backoffs.clear()  # They run on real time.
        await self.reconciler.step()
        self._has_acted = bool(self.reconciler._running)
        await asyncio.sleep(0)
        await self.ledger.plane.waitlist.catch_up()
        self.engines = {engine.spec.id: engine for engine in self.reconciler.actual.engines}

    async def observe(self, earlier, now):
        return ActualState(self.own.statuses(), {self.node: dict(self.own.cache)})

    def replicas(self, name="m"):
        return self.ledger.plane.snapshot.routes[name].replicas


class _LatestLedger:
    """Like an actor's handle, it reaches whichever ledger runs now."""

    def __init__(self, get):
        self._get = get if callable(get) else lambda: get.ledger

    def __getattr__(self, name):
        return _LatestLedger(lambda: getattr(self._get(), name))

    def __call__(self, *arguments):
        return self._get()(*arguments)
