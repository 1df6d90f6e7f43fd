"""How the replica of a booking is doing, from what owners and gateways report."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from cluster.protocol.booking import Booking, DeviceSet
from cluster.protocol.engine_choice import is_cpu_embedder
from cluster.protocol.engines import EngineStatus
from cluster.protocol.reconcile import ActualState, ReplicaLoad, TargetState

STOPPED = "Slotbook was stopped"


@dataclass(frozen=True)
class Standing:
    trouble: str | None = None
    """Why there is no replica to serve it."""
    load: ReplicaLoad | None = None
    """None until a gateway reports on the replica."""
    check: Literal["passed", "inconclusive"] | None = None
    """None without a model check that did not fail."""


class Standings:
    def __init__(self, desired: TargetState, observed: ActualState) -> None:
        self._desired = desired
        self._observed = observed
        self._engines: dict[str, list[EngineStatus]] = defaultdict(list)
        self._known: dict[tuple[str, DeviceSet], Standing] = {}
        for engine in observed.engines:
            if not is_cpu_embedder(engine.spec.model, engine.spec.devices[0]):
                for device in engine.spec.device_ids:
                    self._engines[device].append(engine)

    def of(self, booking: Booking) -> Standing:
        if (site := (booking.model, booking.devices)) not in self._known:  # seats share a replica
            self._known[site] = self._look_up(booking)
        return self._known[site]

    def _look_up(self, booking: Booking) -> Standing:
        if self._desired.draining:
            return Standing(STOPPED)
        if self._desired.blocked.intersection(booking.devices):
            return Standing("its device was under maintenance")
        if provider := self._desired.provider_of(booking):
            load = self._desired.loads.get(provider)
            if load and load.down:
                return Standing("its provider was down")
            return Standing(None, load, "inconclusive" if load else None)  # nobody knows a provider's weights
        if self._observed.out_of_service(booking.devices):
            return Standing("its device was out of service")

        engine = self._only_engine(booking)
        load = self._desired.load_of(engine) if engine else None
        if not engine or engine.state != "ready" or (load and load.down):
            return Standing("its engine was not running")
        check = load.checks.model_check if load else None
        return Standing(None, load, None if check == "failed" else check)

    def _only_engine(self, booking: Booking) -> EngineStatus | None:
        """Its own, with no other beside it."""
        engines = [engine for device in booking.devices for engine in self._engines[device]]
        for engine in engines:
            if engine.spec.model.name != booking.model or engine.spec.device_ids != booking.devices:
                return None
        return engines[0] if engines else None
