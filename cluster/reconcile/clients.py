"""The reconciler's clients of the owners and model caches, and the poll that gathers their reports."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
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
from cluster.reconcile.polls import ActorKey, Polls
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
    polls: Polls = field(default_factory=Polls)
    _reports: dict[ActorKey, Any] = field(default_factory=dict)
    """The last reports are kept here, since no actor tells of a change twice, and the step that polled may fail."""
    _silent_since_s: dict[str, float] = field(default_factory=dict)
    _overdue: dict[ActorKey, asyncio.Future[Any]] = field(default_factory=dict)

    async def observe(self, earlier: ActualState, now: datetime | None) -> ActualState:
        """Polls the actors that `polls` chooses. One that is silent keeps its `earlier` report.

        `now` is by the ledger's clock, which the actors then follow.
        """
        owners, caches, awaited = dict(self.owners), dict(self.caches), tuple(self.awaited.values())
        actors = dict[ActorKey, RuntimeOwner | ModelCache](owners.items()) | caches

        def poll(key: ActorKey) -> Awaitable[object]:
            return owners[key].report(now) if isinstance(key, Device) else caches[key].report(now, self.limits)

        answers = await self._call_all({key: partial(poll, key) for key in self.polls.choose(actors)})
        self.polls.note_answers(actors, answers)
        for key, answer in answers.items():
            report = _in_place_of(key, earlier, answer) if isinstance(answer, Exception) else answer
            if report != self._reports.get(key):  # Those who read a report tell by its identity that it is unchanged.
                self._reports[key] = report
        if len(self._reports) > len(actors):
            self._reports = {key: self._reports[key] for key in actors}
        devices = sorted(owners, key=lambda device: (device.node, device.kind == "cpu"))
        now_s, statuses = time.monotonic(), [self._reports[device] for device in devices]
        silent = (status.device.id for status in statuses if status.state == "unreachable")
        self._silent_since_s = {device: self._silent_since_s.get(device, now_s) for device in silent}
        return ActualState(
            (*statuses, *awaited),
            {node: self._reports[node] for node in caches},
            {device: now_s - since_s for device, since_s in self._silent_since_s.items()},
        )

    async def _call_all(self, calls: Mapping[ActorKey, Callable[[], Awaitable[Any]]]) -> dict[ActorKey, Any]:
        """Returns a result or an error for each call. An actor that owes an earlier answer is not called again."""
        overdue = {name: asked for name, asked in self._overdue.items() if name in calls and not asked.done()}
        asked = {name: asyncio.ensure_future(call()) for name, call in calls.items() if name not in overdue}
        for task in asked.values():
            # An error that comes late is never read, and asyncio would log that.
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
        if asked:
            await asyncio.wait(asked.values(), timeout=ANSWER_WITHIN_S)
        late = {name: task for name, task in asked.items() if not task.done()}
        self._overdue = overdue | late
        if late:  # A rack may be cut off, and each of its nodes would otherwise hold up a round of its own.
            self.polls.ask_next((*self.owners, *self.caches))
        answers = {name: task.exception() or task.result() for name, task in asked.items() if task.done()}
        if superseded := next((answer for answer in answers.values() if isinstance(answer, Superseded)), None):
            raise superseded
        return dict.fromkeys(self._overdue, SlotbookError("Its node may be cut off, or overloaded.")) | answers


def _in_place_of(key: ActorKey, earlier: ActualState, error: Exception) -> object:
    """Returns what stands for a silent actor's report. An owner's engines outlive it, and go on serving."""
    if isinstance(key, str):
        return earlier.caches.get(key, {})
    known, cause = earlier.by_id.get(key.id), f"Its owner does not answer. {explain(error)}"
    return replace(known if known and known.device == key else DeviceStatus(key), state="unreachable", cause=cause)
