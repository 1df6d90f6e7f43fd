"""The reconciler's clients of the owners and model caches, and the poll that gathers their reports."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

from cluster.common.errors import SlotbookError, Superseded, Unavailable, explain
from cluster.config.schema import CacheConfig
from cluster.models.actor import ModelCache
from cluster.protocol.actual_state import ActualState
from cluster.protocol.devices import Device
from cluster.protocol.engines import DeviceStatus
from cluster.runtime.owner import RuntimeOwner

ANSWER_WITHIN_S = 3


class _ClientMap(dict[Any, Any]):
    """A dict that explains a missing key, since a node may leave between a poll and the steps that follow from it."""

    def __missing__(self, key: object) -> NoReturn:
        raise Unavailable("node_unreachable", "Its node has left the cluster, or was given back.")


@dataclass
class ActorClients:
    """Holds the owner of each device and the cache of each node. The node manager changes them as nodes come and go."""

    owners: dict[Device, RuntimeOwner] = field(default_factory=_ClientMap)
    caches: dict[str, ModelCache] = field(default_factory=_ClientMap)
    awaited: dict[str, DeviceStatus] = field(default_factory=dict)
    """These booked devices' nodes may be about to join a new cluster, so it is too soon to call them lost."""
    limits: CacheConfig | None = None
    """Each poll passes these limits to the caches, so that a new configuration reaches them without a restart."""
    _silent_since_s: dict[str, float] = field(default_factory=dict)
    _overdue: dict[Hashable, asyncio.Future[Any]] = field(default_factory=dict)

    async def observe(self, earlier: ActualState, now: datetime | None) -> ActualState:
        """Polls every actor, and keeps the `earlier` report of one that does not answer in time.

        `now` is by the ledger's clock, which the actors then follow.
        """
        owners, caches, awaited = dict(self.owners), dict(self.caches), tuple(self.awaited.values())
        calls: dict[Hashable, Callable[[], Awaitable[Any]]] = {
            **{device: partial(owner.report, now) for device, owner in owners.items()},
            **{node: partial(cache.report, now, self.limits) for node, cache in caches.items()},
        }
        answers, last = await self._call_all(calls), {status.device: status for status in earlier.devices}

        def status(device: Device) -> DeviceStatus:
            if isinstance(answer := answers[device], DeviceStatus):
                return answer
            # An owner's engines outlive it, and go on serving until it is back.
            cause = f"Its owner does not answer. {explain(answer)}"
            return replace(last.get(device) or DeviceStatus(device), state="unreachable", cause=cause)

        now_s, silent = time.monotonic(), (d.id for d in owners if not isinstance(answers[d], DeviceStatus))
        self._silent_since_s = {device: self._silent_since_s.get(device, now_s) for device in silent}
        return ActualState(
            (*map(status, sorted(owners, key=lambda device: (device.node, device.kind == "cpu"))), *awaited),
            {n: earlier.caches.get(n, {}) if isinstance(answers[n], Exception) else answers[n] for n in caches},
            {device: now_s - since_s for device, since_s in self._silent_since_s.items()},
        )

    async def _call_all(self, calls: Mapping[Hashable, Callable[[], Awaitable[Any]]]) -> dict[Hashable, Any]:
        """Returns a result or an error for each call. An actor that owes an earlier answer is not called again."""
        overdue = {name: asked for name, asked in self._overdue.items() if name in calls and not asked.done()}
        asked = {name: asyncio.ensure_future(call()) for name, call in calls.items() if name not in overdue}
        for task in asked.values():
            # An error that comes late is never read, and asyncio would log that.
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
        if asked:
            await asyncio.wait(asked.values(), timeout=ANSWER_WITHIN_S)
        self._overdue = overdue | {name: task for name, task in asked.items() if not task.done()}
        answers = {name: task.exception() or task.result() for name, task in asked.items() if task.done()}
        if superseded := next((answer for answer in answers.values() if isinstance(answer, Superseded)), None):
            raise superseded
        return dict.fromkeys(self._overdue, SlotbookError("Its node may be cut off, or overloaded.")) | answers
