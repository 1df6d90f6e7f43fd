"""The reconciler's clients of the owners and model caches, and the poll that gathers their reports."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

from cluster.common.errors import SlotbookError, Superseded, Unavailable, explain
from cluster.config.schema import CacheConfig
from cluster.models.actor import ModelCache
from cluster.protocol.actual_state import ActualState
from cluster.protocol.devices import Device, DeviceTelemetry
from cluster.protocol.engines import DeviceStatus
from cluster.reconcile.turns import Turns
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
    turns: Turns = field(default_factory=Turns)
    _silent_since_s: dict[str, float] = field(default_factory=dict)
    _overdue: dict[Hashable, asyncio.Future[Any]] = field(default_factory=dict)
    _returned: Mapping[str, DeviceStatus] = field(default_factory=dict)
    _has_timed_out: bool = False

    async def observe(self, earlier: ActualState, now: datetime | None) -> ActualState:
        """Polls the actors whose turn it is. The others keep their `earlier` reports, as does one that is silent.

        `now` is by the ledger's clock, which the actors then follow.
        """
        owners, caches, awaited = list(self.owners.items()), dict(self.caches), tuple(self.awaited.values())
        last, actors = earlier.by_id, Counter([*(device.node for device, _ in owners), *caches])
        # An earlier report may be another driver's, or may be old because the step that had a newer one failed.
        pairs = ((device.node, last.get(device.id), self._returned.get(device.id)) for device, _ in owners)
        unknown = {
            node for node, known, returned in pairs if not known or (known is not returned and known != returned)
        }
        unknown |= caches.keys() - earlier.caches.keys()
        # A rack may be cut off, and each of its nodes would otherwise hold up a step in its turn.
        nodes = self.turns.begin_round(actors, actors.keys() if self._has_timed_out else unknown)
        asked = {device: owner for device, owner in owners if device.node in nodes}
        calls: dict[Hashable, Callable[[], Awaitable[Any]]] = {
            **{device: partial(owner.report, now) for device, owner in asked.items()},
            **{node: partial(cache.report, now, self.limits) for node, cache in caches.items() if node in nodes},
        }
        answers = await self._call_all(calls)

        def status(device: Device) -> DeviceStatus:
            if isinstance(answer := answers[device], DeviceStatus):
                return answer
            # An owner's engines outlive it, and go on serving until it is back.
            cause = f"Its owner does not answer. {explain(answer)}"
            known = last.get(device.id)
            return replace(
                known if known and known.device == device else DeviceStatus(device), state="unreachable", cause=cause
            )

        fresh = {device.id: status(device) for device in asked}
        reports = {node: answers[node] for node in caches if not isinstance(answers.get(node), Exception | None)}
        self.turns.hurry(one.device.node for one in fresh.values() if _is_changing(one))
        self.turns.hurry(node for node, cache in reports.items() if any(one.fetching for one in cache.values()))
        devices = sorted((device for device, _ in owners), key=lambda device: (device.node, device.kind == "cpu"))
        statuses = [fresh.get(device.id) or last[device.id] for device in devices]
        now_s, silent = time.monotonic(), [one.device.id for one in statuses if one.state == "unreachable"]
        self._silent_since_s = {device: self._silent_since_s.get(device, now_s) for device in silent}
        self._returned = {device.id: one for device, one in zip(devices, statuses, strict=True)}
        return ActualState(
            (*statuses, *awaited),
            {node: reports[node] if node in reports else earlier.caches.get(node, {}) for node in caches},
            {device: now_s - since_s for device, since_s in self._silent_since_s.items()},
        )

    async def _call_all(self, calls: Mapping[Hashable, Callable[[], Awaitable[Any]]]) -> dict[Hashable, Any]:
        """Returns a result or an error for each call. An actor that owes an earlier answer is not called again."""
        pending = (name for name, asked in self._overdue.items() if not asked.done())
        overdue = {name: self._overdue[name] for name in pending if name in self.owners or name in self.caches}
        asked = {name: asyncio.ensure_future(call()) for name, call in calls.items() if name not in overdue}
        for task in asked.values():
            # An error that comes late is never read, and asyncio would log that.
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
        if asked:
            await asyncio.wait(asked.values(), timeout=ANSWER_WITHIN_S)
        late = {name: task for name, task in asked.items() if not task.done()}
        self._overdue, self._has_timed_out = overdue | late, bool(late)
        answers = {name: task.exception() or task.result() for name, task in asked.items() if task.done()}
        if superseded := next((answer for answer in answers.values() if isinstance(answer, Superseded)), None):
            raise superseded
        return dict.fromkeys(calls, SlotbookError("Its node may be cut off, or overloaded.")) | answers


def _is_changing(status: DeviceStatus) -> bool:
    """A device is lost only after several empty readings, and an allocation moves on only as it is polled."""
    is_steady = status.state == "ready" and all(engine.state == "ready" for engine in status.engines)
    return not is_steady or bool(status.allocation or status.workspace) or status.reading == DeviceTelemetry()
