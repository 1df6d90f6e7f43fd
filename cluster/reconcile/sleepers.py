"""Decides which engines sleep instead of stopping, and which sleeping ones stop to make room.

Sleeping engines have no part in placement. An engine is sized and placed as if there were none, and those that then do
not fit beside it are stopped, the least recently used first. The same order keeps each node's host memory in budget.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from cluster.protocol.actual_state import ActualState
from cluster.protocol.engines import EngineSpec, EngineStatus, HostMemory, changed_settings
from cluster.protocol.reconcile import TargetState
from cluster.reconcile.steps import Sleep, Stop

_KEEP_AVAILABLE_PERCENT = 10
"""Whatever the budget, this much of a node's memory stays available. Ray begins to kill workers at 5%."""


class Sleepers:
    """The sleeping engines as of one plan, and the host memory that each node has left for more."""

    def __init__(self, target: TargetState, actual: ActualState) -> None:
        self._target = target
        self._actual = actual
        self._bare = {device for booking in target.agenda.bare for device in booking.devices}
        self._by_node: dict[str, list[EngineStatus]] = defaultdict(list)
        answering = (engine for status in actual.devices if status.state != "unreachable" for engine in status.asleep)
        for engine in sorted(answering, key=self._worth):
            self._by_node[engine.spec.devices[0].node].append(engine)
        hosts = {status.device.node: status.host_memory for status in actual.devices if status.host_memory}
        held: dict[str, int] = defaultdict(int)
        for engine in (*actual.engines, *actual.asleep) if hosts else ():
            held[engine.spec.devices[0].node] += engine.host_bytes
        self._left = {node: self._left_bytes(host, held[node]) for node, host in hosts.items()}

    def unwanted(self) -> Iterator[Stop]:
        """Stops the sleeping engines that would never be woken, and those that are beyond their node's budget."""
        for node, engines in self._by_node.items():
            useless = {e.spec.id: Stop(e.spec, reason) for e in engines if (reason := self._why_useless(e))}
            yield from useless.values()
            excess = -self._left.get(node, 0) - sum(e.host_bytes for e in engines if e.spec.id in useless)
            yield from self._free_host_memory((e for e in engines if e.spec.id not in useless), excess)

    def put_away(self, engine: EngineStatus, reason: str) -> list[Sleep | Stop]:
        """Returns the next steps for an engine that has drained. It sleeps if there is room, or room can be made."""
        spec, node = engine.spec, engine.spec.devices[0].node
        if not spec.sleeps or node not in self._left or self._why_useless(engine) or self._target.failure_of(engine):
            return [Stop(spec, reason)]
        need = 0 if engine.host_bytes else spec.footprint.offloaded_bytes
        if need <= self._left[node]:
            self._left[node] -= need
            return [Sleep(spec, reason)]
        # One that is about to wake in this engine's place is worth more than this engine.
        spare = [other for other in self._by_node[node] if not self._is_wanted(other)]
        if (lack := need - self._left[node]) > sum(other.host_bytes for other in spare):
            return [Stop(spec, reason)]
        return [*self._free_host_memory(spare, lack)]

    def in_the_way(self, spec: EngineSpec, spare_bytes: int) -> list[EngineStatus]:
        """Returns the sleeping engines that must stop before this one starts or wakes.

        `spare_bytes` is what its device has left once it and the other engines that are awake are counted.
        """
        here = [e for e in self._by_node[spec.devices[0].node] if e.spec.devices[0] in spec.devices]
        if len(spec.devices) > 1:
            return here
        others = [engine for engine in here if engine.spec.id != spec.id]
        outdated = [engine for engine in here if engine.spec.id == spec.id and (engine.spec != spec or spare_bytes < 0)]
        stopped = []
        while others and sum(engine.memory_bytes for engine in others) > spare_bytes:
            stopped.append(others.pop(0))
        return outdated + stopped

    def is_promised(self, engine: EngineStatus) -> bool:
        """Says whether a booking is waiting for the engine, or was sold with no more time than it takes to wake."""
        return engine.spec.place in self._target.counted_on or engine.spec.place in self._target.agenda.places

    def _is_wanted(self, engine: EngineStatus) -> bool:
        return self.is_promised(engine) or engine.spec.model.name in self._target.waiting_s

    def _worth(self, engine: EngineStatus) -> tuple[object, ...]:
        """Sorts first the engine that should be stopped first."""
        return self.is_promised(engine), engine.spec.place in self._target.upcoming, engine.since

    def _left_bytes(self, host: HostMemory, held_bytes: int) -> int:
        budget = host.total_bytes // 2 if self._target.sleep_memory is None else self._target.sleep_memory
        return min(budget - held_bytes, host.available_bytes - host.total_bytes * _KEEP_AVAILABLE_PERCENT // 100)

    def _free_host_memory(self, engines: Iterable[EngineStatus], lack: int) -> Iterator[Stop]:
        for engine in engines:
            if lack > 0:
                lack -= engine.host_bytes
                yield Stop(engine.spec, "its host memory is needed")

    def _why_useless(self, engine: EngineStatus) -> str | None:
        if reason := self._target.why_unwanted(engine, self._actual):
            return reason
        if self._bare.intersection(engine.spec.device_ids):
            return "a bare booking needs all of its device's memory"
        if engine.needs_restart:
            return "it cannot load a new adapter"
        changed = changed_settings(self._target.models[engine.spec.model.name], engine.spec)
        return f"its {' and '.join(changed)} changed" if changed else None
