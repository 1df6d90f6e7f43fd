"""This module works out whether a booking's replica can serve it, from what owners and gateways report."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from cluster.protocol.booking import Booking, DeviceSet
from cluster.protocol.engine_choice import is_cpu_embedder
from cluster.protocol.engines import EngineStatus
from cluster.protocol.reconcile import ActualState, ReplicaLoad, TargetState

STOPPED = "Slotbook was stopped"


@dataclass(frozen=True)
class ReplicaHealth:
    trouble: str | None = None
    """This says why there is no replica to serve the booking, in words that its statement shows."""
    load: ReplicaLoad | None = None
    """This is None until a gateway has reported on the replica."""
    check: Literal["passed", "inconclusive"] | None = None
    """This is the result of the model check. It is None if there has been none, or if it failed."""


class HealthIndex:
    """The index answers for many bookings from one observation."""

    def __init__(self, target: TargetState, actual: ActualState) -> None:
        self._desired = target
        self._observed = actual
        self._engines: dict[str, list[EngineStatus]] = defaultdict(list)
        self._known: dict[tuple[str, DeviceSet], ReplicaHealth] = {}
        for engine in actual.engines:
            if not is_cpu_embedder(engine.spec.model, engine.spec.devices[0]):
                for device in engine.spec.device_ids:
                    self._engines[device].append(engine)

    def of(self, booking: Booking) -> ReplicaHealth:
        if (device_set := (booking.model, booking.devices)) not in self._known:  # Seats share a replica.
            self._known[device_set] = self._look_up(booking)
        return self._known[device_set]

    def _look_up(self, booking: Booking) -> ReplicaHealth:
        if self._desired.draining:
            return ReplicaHealth(STOPPED)
        if self._desired.blocked.intersection(booking.devices):
            return ReplicaHealth("its device was under maintenance")
        if provider := self._desired.provider_of(booking):
            load = self._desired.loads.get(provider)
            if load and load.down:
                return ReplicaHealth("its provider was down")
            return ReplicaHealth(None, load, "inconclusive" if load else None)  # A provider's weights are unknown.
        if self._observed.out_of_service(booking.devices):
            return ReplicaHealth("its device was out of service")

        engine = self._only_engine(booking)
        load = self._desired.load_of(engine) if engine else None
        if not engine or engine.state != "ready" or (load and load.down):
            return ReplicaHealth("its engine was not running")
        check = load.checks.model_check if load else None
        return ReplicaHealth(None, load, None if check == "failed" else check)

    def _only_engine(self, booking: Booking) -> EngineStatus | None:
        """Returns the booking's own engine, provided that no other engine is on its devices."""
        engines = [engine for device in booking.devices for engine in self._engines[device]]
        for engine in engines:
            if engine.spec.model.name != booking.model or engine.spec.device_ids != booking.devices:
                return None
        return engines[0] if engines else None
