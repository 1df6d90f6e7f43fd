"""Indexes let a view or a decision answer for thousands of bookings without searching for each one."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import Booking, DeviceSet
from cluster.protocol.engine_choice import is_cpu_embedder
from cluster.protocol.engines import EngineStatus
from cluster.protocol.reconcile import ReconcileStatus

K = TypeVar("K")
V = TypeVar("V")


def grouped(pairs: Iterable[tuple[K, V]]) -> defaultdict[K, list[V]]:
    """Returns the values that each key is paired with, in their order. Any other key has an empty list."""
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


def summed(pairs: Iterable[tuple[K, int]]) -> Counter[K]:
    """Returns the sum of the amounts that each key is paired with."""
    sums: Counter[K] = Counter()
    for key, amount in pairs:
        sums[key] += amount
    return sums


def by_device(bookings: Iterable[Booking]) -> defaultdict[str, list[Booking]]:
    return grouped((device, booking) for booking in bookings for device in booking.devices)


@dataclass
class ObservedIndex:
    """The index answers questions about what the reconciler last saw. Each part is built when it is first needed."""

    actual: ActualState
    status: ReconcileStatus

    @cached_property
    def silent(self) -> frozenset[str]:
        """Returns the devices whose owners do not answer."""
        return frozenset(status.device.id for status in self.actual.devices if status.state == "unreachable")

    def engines_on(self, devices: Iterable[str]) -> list[EngineStatus]:
        """Returns the engines on these devices, without the CPU embedders that may stay beside a booking."""
        return [engine for device in devices for engine in self._engines[device]]

    def alone_on(self, devices: DeviceSet) -> EngineStatus | None:
        """Returns the engine that has just these devices, unless another is on any of them."""
        for device in devices:
            if len(engines := self._engines[device]) != 1 or engines[0].spec.device_ids != devices:
                return None
        return engines[0]

    @cached_property
    def _engines(self) -> Mapping[str, list[EngineStatus]]:
        found = defaultdict(list)
        for engine in self.actual.engines:
            for device in () if is_cpu_embedder((spec := engine.spec).model, spec.devices[0]) else spec.device_ids:
                found[device].append(engine)
        return found
