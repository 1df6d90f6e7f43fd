"""This module explains why a booking that is due is not being served."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from cluster.booking.calendar import Calendar
from cluster.common.units import format_time
from cluster.config.models import ModelConfig
from cluster.control.devices.records import BLOCKS, DEVICES, drained_devices
from cluster.ledger.state import LedgerState
from cluster.protocol.booking import Booking, DeviceBlock
from cluster.protocol.engine_choice import is_cpu_embedder
from cluster.protocol.engines import EngineStatus
from cluster.protocol.reconcile import ActualState, ReconcileStatus


@dataclass
class ObservedIndex:
    """This indexes what the reconciler last saw, when first needed, so that explaining many bookings costs little."""

    actual: ActualState
    reconcile_status: ReconcileStatus

    @cached_property
    def silent(self) -> frozenset[str]:
        """Returns the devices whose owners do not answer."""
        return frozenset(status.device.id for status in self.actual.devices if status.state == "unreachable")

    @cached_property
    def engines(self) -> Mapping[str, list[EngineStatus]]:
        """Returns the engines on each device, without those that may stay beside a booking."""
        found = defaultdict(list)
        for engine in self.actual.engines:
            for device in engine.spec.devices:
                if not is_cpu_embedder(engine.spec.model, device):
                    found[device.id].append(engine)
        return found


def booking_waiting_for(
    state: LedgerState, booking: Booking, index: ObservedIndex, model: ModelConfig | None, now: datetime
) -> str | None:
    """Returns what a booking is waiting for, or None while it is served or before its changeover.

    Tenants read the answer, so it names nobody else's work.
    """
    if not booking.is_live or now < booking.taken_at or (booking.is_active and not booking.is_down):
        return None
    if not index.actual.devices:
        return "Slotbook sees no devices now."
    if problem := index.reconcile_status.bookings.get((booking.id, booking.devices)):
        return problem.summary
    if booking.devices[0] in state[DEVICES] and model:  # Otherwise it is a seat on a provider.
        if why := _of_devices(state, booking, index, now) or _of_engine(state, booking, index, model):
            return f"It has moved to an equal device. {why}" if booking.is_moving else why
    elif booking.is_down or booking.state == "loading":
        return "Its provider does not answer."
    if booking.is_down or not booking.check:
        return "Its replica is being checked and made ready."
    if now < booking.start:
        return f"It is warm, and starts at {format_time(booking.start)}."
    return "Others' requests are finishing on its replica."


def _of_devices(state: LedgerState, booking: Booking, index: ObservedIndex, now: datetime) -> str | None:
    claims = (c for d in booking.devices for c in state[Calendar].timelines[d].between(now, now + now.resolution))
    if ends := [claim.end for claim in claims if isinstance(claim, DeviceBlock) and claim.id in state[BLOCKS]]:
        return f"Its device is under maintenance until {format_time(max(ends))}."
    if not booking.is_active and not drained_devices(state).isdisjoint(booking.devices):
        return "Its device is out of service until further notice, and no equal one is free."
    if index.actual.out_of_service(booking.devices):
        return "Its device is out of service, and no equal one is free."
    if not index.silent.isdisjoint(booking.devices):
        return "The node of its device does not answer."
    return None


def _of_engine(state: LedgerState, booking: Booking, index: ObservedIndex, model: ModelConfig) -> str | None:
    here = [engine for device in booking.devices for engine in index.engines.get(device, ())]
    if any(e.leaving or (e.spec.model.name, e.spec.device_ids) != (model.name, booking.devices) for e in here):
        return "Other work is leaving its device."
    if not here:
        is_fetched = index.actual.cached(state[DEVICES][booking.devices[0]].value.node, model).fetched
        return "Its engine is about to start." if is_fetched else "Its model's files are being fetched."
    return {"ready": None, "loading": "Its model is loading."}.get(here[0].state, "Its engine is starting again.")
