"""A host, which dials any gateway. The gateway's relay and the ledger's side are real, but the tunnel has no bytes."""

import asyncio
import itertools
from contextlib import suppress
from functools import partial

from cluster.common.errors import Refusal
from cluster.common.paths import Paths
from cluster.control.hosts.decisions import add_host
from cluster.devices.simulated import simulated_gpu
from cluster.protocol.hosts import HostReport
from cluster.tunnel.messages import Update
from serve_app.hosts.control import ControlRelay
from tests.simulation.fake_actors import Cache, Owner
from tests.simulation.loop import Process, pause

NAME, _TOKEN = "lab", "the hash of its token"
_NOTICES_WITHIN_S = 5


class Host:
    def __init__(self, deployment, folder):
        self._d, self._paths = deployment, Paths(folder, folder, NAME)
        self.devices, self._generations = [simulated_gpu(NAME, number) for number in "012"], itertools.count(1)
        self.owners, self.gateway, self.is_cut_off = {}, None, 0
        """`gateway` is the process that holds the tunnel."""
        self._process, self._serving = Process("head"), None

    async def join(self):
        trusted = not self._d.setup.has_untrusted_host
        await self._d.ledger_process.spawn(
            self._d.ledger.plane.commit("test", lambda state, now: add_host(state, NAME, _TOKEN, trusted=trusted))
        )
        self.restart()
        self._process.spawn(self._keep_dialling())

    def restart(self):
        self.cut()
        self._cache = Cache(self._paths)
        self.owners = {d.id: Owner(d, self._paths, self._generations, None) for d in self.devices}

    def cut(self):
        if self.gateway:
            self.gateway = None
            self._d.replicas.cut_host()
            self._serving.cancel()

    def runs(self, replica):
        engines = (engine for owner in self.owners.values() for engine in owner.engines.values())
        return any(e.socket and (e.spec.id, e.generation) == (replica.id, replica.generation) for e in engines)

    async def _keep_dialling(self):
        silent_s = 0
        while True:
            await pause(1)
            silent_s = silent_s + 1 if self.gateway and self.gateway.is_paused else 0
            if silent_s > _NOTICES_WITHIN_S or (self.gateway and self._serving.done()):
                self.cut()
            entry = self._d.rng.choice(list(self._d.entries.values()))
            if not (self.gateway or self.is_cut_off or entry.process.is_paused):
                self.gateway, self._serving = entry.process, entry.process.spawn(self._serve(entry.gateway))

    async def _serve(self, gateway):
        admit, answers = partial(gateway.ledger.tunnels.admit, _TOKEN, "machine", gateway.id), {}
        with suppress(Refusal):
            relay = ControlRelay(gateway.ledger, await admit(), admit)
            relaying = [asyncio.create_task(work(relay, answers)) for work in (self._obey, self._report)]
            try:
                await asyncio.gather(*relaying)
            finally:
                for task in relaying:
                    task.cancel()
                await gateway.ledger.tunnels.closed(relay.admission.tunnel)

    async def _obey(self, relay, answers):
        while True:
            for call in (await relay.next_news()).calls:
                part = self.owners[call.device] if call.device else self._cache
                await self._process.spawn(getattr(part, call.method)(*call.arguments))
                answers[call.id] = None

    async def _report(self, relay, answers):
        sent = None
        while True:
            given = {call: answers.pop(call) for call in list(answers)}
            reading = [self._process.spawn(part.report()) for part in (self._cache, *self.owners.values())]
            cache, *devices = await asyncio.gather(*reading)
            report = HostReport(tuple(devices), cache)
            await relay.pass_up(Update(report if report != sent else None, given))
            sent = report
            await pause(0.5)
