"""A route tells gateways why a booking or a model has no replica, and how long its requests should wait for one."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from cluster.common.units import format_time
from cluster.config.models import ModelConfig
from cluster.config.schema import GatewayConfig
from cluster.control.common.indexes import ObservedIndex
from cluster.control.devices import BLOCKS
from cluster.ledger.state import LedgerState
from cluster.protocol.booking import Booking
from cluster.protocol.reconcile import TargetState
from cluster.protocol.snapshot import PublishedBooking, Replica, RouteOutage

_NO_DRIVER = "No engine or booking can start while Slotbook's driver does not answer. Tell the operator."


class OutageFinder:
    """The finder explains the outages of every model, as of one moment."""

    def __init__(
        self, target: TargetState, observed: ObservedIndex, state: LedgerState, limits: GatewayConfig, now: datetime
    ) -> None:
        self._target = target
        self._observed = observed
        self._maintenance = [block for block in state[BLOCKS].values() if block.start <= now < block.end]
        self._bookings = {booking.id: booking for booking in target.bookings}
        self._queue_timeout_s = limits.queue_timeout.total_seconds()
        self._load_timeout_s = limits.load_timeout.total_seconds()

    def of(
        self, model: ModelConfig, bookings: Sequence[PublishedBooking], replicas: Sequence[Replica]
    ) -> dict[str, RouteOutage]:
        """Returns a model's outages, by booking, and under the model's own name for spot requests."""
        served = {booking.id for replica in self._answering(replicas) for booking in replica.bookings if booking.active}
        found = {h.id: self._of_booking(self._bookings[h.id]) for h in bookings if h.id not in served}
        found[model.name] = self._of_spot(model, replicas)
        return {name: outage for name, outage in found.items() if outage}

    def _answering(self, replicas: Sequence[Replica]) -> Iterator[Replica]:
        for replica in replicas:
            load = self._target.loads.get(replica.id) if replica.is_provider else None
            if replica.state == "ready" and not (load and load.down):
                yield replica

    def _of_booking(self, booking: Booking) -> RouteOutage | None:
        target, devices = self._target, frozenset(booking.devices)
        it = f"Your booking {booking.id} {'is down' if booking.is_active else 'cannot start'}"
        # The ledger moves or ends an active booking that is in such trouble, unless it cannot write.
        trouble_s = self._queue_timeout_s if booking.is_active else 0
        if provider := target.provider_of(booking):
            load = target.loads.get(provider)
            return RouteOutage(f"{it}: its provider does not answer.") if load and load.down else None
        if ends := [block.end for block in self._maintenance if not devices.isdisjoint(block.devices)]:
            return RouteOutage(f"{it}: its device is under maintenance until {format_time(max(ends))}.")
        if blocked := devices & target.blocked:
            if blocked & target.unoffered:
                return RouteOutage(f"{it}: its device's owner does not offer it now.")
            return RouteOutage(f"{it}: its node is drained until further notice.")
        if not devices <= self._observed.actual.in_service:
            return RouteOutage(f"{it}: its device is out of service.", trouble_s)
        if problem := self._observed.status.bookings.get((booking.id, booking.devices)):
            return RouteOutage(f"{it}. {problem.summary}", trouble_s)
        if not target.has_driver:
            return RouteOutage(_NO_DRIVER, self._queue_timeout_s)
        if devices & self._observed.silent:
            return RouteOutage(f"{it}: the node of its device does not answer.", self._queue_timeout_s)
        return None

    def _of_spot(self, model: ModelConfig, replicas: Sequence[Replica]) -> RouteOutage | None:
        """Returns an outage that may end at any moment.

        One that will not end is the route's `problem` instead, for which requests are refused at once.
        """
        if not self._target.has_driver and model.runs_engines:
            return RouteOutage(_NO_DRIVER, self._queue_timeout_s)
        engines = [one for one in replicas if not (one.is_provider or one.is_untrusted) and one.spot_slots != 0]
        if any(engine.state in ("ready", "loading", "restarting") for engine in engines):
            return None
        if any((load := self._target.loads.get(engine.id)) and load.running for engine in engines):
            return RouteOutage("Its last engine is finishing its requests before it stops.", self._load_timeout_s)
        if model.name not in self._observed.status.lacking:
            return None
        devices = self._observed.actual.devices_for(model, in_service=False)
        if any(device.id in self._observed.silent for device in devices):
            return RouteOutage("A node that could run it does not answer.", self._queue_timeout_s)
        return RouteOutage("Other models are using every device that could run it.", self._load_timeout_s)
