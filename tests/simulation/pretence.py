"""Owners, caches and engines that only pretend. The fence around the first two is the real one."""

from contextlib import asynccontextmanager
from dataclasses import replace

import aiohttp
import orjson

from cluster.chunks import event
from cluster.clock import LedgerClock
from cluster.fence import Fenced
from cluster.models.weights import CacheStatus, cache_key
from cluster.runtime.status import DeviceStatus, EngineStatus
from tests.simulation.loop import PROCESS, later, pause, require
from tests.simulation.peer_wires import Answer

INPUT_TOKENS = 10
_LOAD_S = 2
_CHUNK_S, _CHUNK_TOKENS = 0.5, 8
_LOGPROBS = {"content": [{"top_logprobs": [{"token": "a", "logprob": 0}]}]}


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
    def __init__(self, device, paths, generations):
        super().__init__(paths)
        self.device, self.engines = device, {}
        self._generations, self._clock, self._booked = generations, LedgerClock(), False

    async def report(self, now=None):
        self._clock.follow(now)
        return DeviceStatus(self.device, engines=tuple(self.engines.values()), booked=self._booked, owner="owner")

    async def start(self, spec):
        if spec.id not in self.engines:
            now = self._clock()
            self.engines[spec.id] = EngineStatus(spec, "loading", now, now, spec.footprint.total_bytes)
            self._load(spec.id, "loading")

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

    def _load(self, engine_id, state):
        def become_ready():
            if engine_id in self.engines and self.engines[engine_id].generation == generation:
                self._enter(engine_id, "ready", socket=f"{engine_id}.{generation}", build="1", start_s=_LOAD_S)

        self._enter(engine_id, state, generation=(generation := next(self._generations)), socket=None)
        later(_LOAD_S, PROCESS.get().call, become_ready)

    def _enter(self, engine_id, state, **changes):
        engine = self.engines[engine_id]
        since = engine.since if engine.state == state else self._clock()
        self.engines[engine_id] = replace(engine, state=state, since=since, **changes)


class Engines:
    """In place of every gateway's Upstreams, so that it sees all that is asked of a replica."""

    def __init__(self, nodes, audit):
        self._nodes, self._audit = nodes, audit
        self.streams = []

    @asynccontextmanager
    async def post(self, replica, path, body):
        process, asked, sent = PROCESS.get(), orjson.loads(body), 0
        most = asked.get("max_tokens") or 4 * _CHUNK_TOKENS

        async def readany():
            nonlocal sent
            if sent == most:
                return b""
            await pause(_CHUNK_S)
            self._require_running(replica)
            if stream not in self.streams:
                raise aiohttp.ClientConnectionError
            sent = min(most, sent + _CHUNK_TOKENS)
            choice = {"index": 0, "delta": {"content": "a"}, "finish_reason": "length" if sent == most else None}
            choice["logprobs"] = _LOGPROBS if asked.get("logprobs") else None
            return event({"choices": [choice], "usage": {"prompt_tokens": INPUT_TOKENS, "completion_tokens": sent}})

        def close():
            if stream in self.streams:
                self.streams.remove(stream)

        self._require_running(replica)
        self._audit.note_prompt(replica, asked["messages"][0]["content"])
        self.streams.append(stream := (replica.socket, process, object()))
        later(0, self._require_room, replica)  # once whatever was cancelled in this instant has let go
        try:
            yield Answer(200, readany, close)
        finally:
            close()

    async def fault(self, replica):
        return None if self._is_running(replica) else "It does not answer."

    async def keep_only(self, replicas):
        """It has no connections to close."""

    def _require_room(self, replica):
        used = sum(socket == replica.socket and not process.is_dead for socket, process, _ in self.streams)
        require(used <= replica.slots, f"oversold: {replica.id} has {used} streams in {replica.slots} slots")

    def _require_running(self, replica):
        if not self._is_running(replica):
            raise aiohttp.ServerDisconnectedError

    def _is_running(self, replica):
        owners = self._nodes[PROCESS.get().node].owners.values()  # a socket is reached only from its own node
        return any(e.socket and e.socket == replica.socket for owner in owners for e in owner.engines.values())
