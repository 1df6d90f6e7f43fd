"""A gateway's background runs: those under way, and those that are kept until they expire."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import orjson

from cluster.common.errors import Busy, NotFound, Refusal, Unavailable
from cluster.common.units import GIB, format_duration
from cluster.protocol.heartbeat import Peer
from serve_app.api.responses.background_run import LOST, BackgroundRun, store_failed
from serve_app.api.responses.kept import DAMAGED, KeptRuns, Name
from serve_app.api.responses.output import failure
from serve_app.common.json_output import dump_in_parts
from serve_app.gateway.gateway import Gateway

T = TypeVar("T")

_BYTES_PER_TENANT = GIB
_SWEEP_EVERY_S = 60
_ANSWER_WITHIN_S = 20


class Background:
    def __init__(self, gateway: Gateway, kept: KeptRuns) -> None:
        self._gateway = gateway
        self._kept = kept
        self._under_way: dict[Name, tuple[BackgroundRun, asyncio.Task[None]]] = {}
        self._sizes: dict[str, Counter[Name]] = defaultdict(Counter)
        """By owner: the bytes of each run that is kept."""
        gateway.run_housekeeping(self._sweep)
        gateway.peer_methods["read"] = lambda name: self.read(Name(*orjson.loads(name)))
        gateway.peer_methods["cancel"] = lambda name: self.cancel(Name(*orjson.loads(name)))
        gateway.peer_methods["delete"] = lambda name: self.delete(Name(*orjson.loads(name)))

    def start(self, name: Name, run: BackgroundRun, request: bytes) -> asyncio.Task[None]:
        self._require_room(name, len(request))
        self._sizes[name.owner][name] = len(request)
        self._under_way[name] = run, (task := asyncio.create_task(self._carry_out(name, run, request)))
        return task

    async def read(self, name: Name) -> bytes:
        if name in self._under_way and (progress := self._under_way[name][0].progress):
            return await asyncio.to_thread(b"".join, dump_in_parts(progress))
        await self._until_ended(name)
        if not self._has_expired(name):
            if result := await _in_store(self._kept.result, name):
                return result
            if peer := self._gateway.find_peer(name.was_begun_by):
                return await self._ask(peer, "read", name)
            if accepted := await _in_store(self._kept.accepted, name):  # and nobody is running it
                lost = orjson.dumps(accepted | {"status": "failed", "error": failure(Unavailable(*LOST))})
                with suppress(OSError):
                    return await asyncio.to_thread(self._kept.publish, name, lost)
                return lost
        keep = format_duration(self._gateway.dispatcher.limits.keep_runs_for)
        message = f"There is no response {name.id[:80]!r}. Only background runs are kept, and for {keep}."
        raise NotFound("response_not_found", message)

    async def cancel(self, name: Name) -> bytes:
        if peer := self._gateway.find_peer(name.was_begun_by):
            return await self._ask(peer, "cancel", name)
        if name in self._under_way:
            self._under_way[name][0].cancel()
        await self._until_ended(name)
        return await self.read(name)

    async def delete(self, name: Name) -> bytes:
        if peer := self._gateway.find_peer(name.was_begun_by):
            await self._ask(peer, "delete", name)
        else:
            try:
                await self.cancel(name)
            except Refusal as refusal:
                if refusal.code != DAMAGED:
                    raise
        await self._forget(name)
        return orjson.dumps({"id": name.id, "object": "response", "deleted": True})

    async def _ask(self, peer: Peer, question: str, name: Name) -> bytes:
        return await self._gateway.peers.call(peer, question, orjson.dumps(list(name)), _ANSWER_WITHIN_S)

    def _require_room(self, name: Name, size: int) -> None:
        theirs, most = self._sizes[name.owner], self._gateway.dispatcher.limits.background_runs
        if len(theirs) >= most or theirs.total() + size > _BYTES_PER_TENANT:
            raise Busy(
                "too_many_background_runs",
                f"A tenant may keep {most} background runs, of 1 GiB in all. Delete some, or wait for them to expire.",
                headers={"x-should-retry": "false"},
            )

    async def _carry_out(self, name: Name, run: BackgroundRun, request: bytes) -> None:
        try:
            await run.carry_out(self._kept, name, request)
        finally:
            del self._under_way[name]
            if run.accepted.done() and run.accepted.result():
                self._sizes[name.owner].pop(name, None)

    async def _until_ended(self, name: Name) -> None:
        if name in self._under_way:
            await asyncio.wait([self._under_way[name][1]])

    async def _forget(self, name: Name) -> None:
        await _in_store(self._kept.delete, name)
        self._sizes[name.owner].pop(name, None)

    def _has_expired(self, name: Name) -> bool:
        age_s = self._gateway.clock().timestamp() - name.created_at
        return age_s >= self._gateway.snapshot.limits.keep_runs_for.total_seconds()

    async def _sweep(self) -> None:
        """Deletes what has expired, and learns the sizes of the rest."""
        while not self._gateway.is_ready:
            await asyncio.sleep(0.1)
        found: Counter[Name] = Counter()
        known = {name for sizes in self._sizes.values() for name in sizes} - self._under_way.keys()
        for name, size in await asyncio.to_thread(list, self._kept.files()):
            found[name] += size
        for name, size in found.items():
            is_ours = name.was_begun_by(self._gateway.id)
            if not is_ours or name in self._sizes[name.owner]:  # else it was deleted meanwhile
                self._sizes[name.owner][name] = size
        for name in known - found.keys():  # deleted through another gateway
            self._sizes[name.owner].pop(name, None)
        for name in found:
            if self._has_expired(name) and name not in self._under_way:
                await self._forget(name)
        await asyncio.sleep(min(_SWEEP_EVERY_S, self._gateway.dispatcher.limits.keep_runs_for.total_seconds()))


async def _in_store(call: Callable[[Name], T], name: Name) -> T:
    try:
        return await asyncio.to_thread(call, name)
    except OSError as error:
        raise store_failed(error) from None
