"""The ledger records each device that it has seen, and why a device is out of service.

The tables of maintenance blocks and drains are here because bookings must read them. `maintenance.py` and `nodes.py`,
which move bookings, have the events that write them.
"""

from datetime import datetime
from typing import Literal

from cluster.booking.calendar import Calendar
from cluster.ledger.records import Events
from cluster.ledger.schema import Feature, Summary
from cluster.ledger.state import LedgerState, Stamped, TableSpec
from cluster.protocol.booking import DeviceBlock, DeviceSet
from cluster.protocol.reconcile import ActualState
from cluster.protocol.records import Stored


class DeviceSeen(Stored):
    type: Literal["device_seen"] = "device_seen"
    device: str
    node: str
    device_type: str
    bookable: bool = True


class QuarantineBegun(Stored):
    type: Literal["quarantine_begun"] = "quarantine_begun"
    device: str
    cause: str | None


class QuarantineCleared(Stored):
    """This event says who asked the device's owner to end a quarantine. `QuarantineEnded` follows once it has."""

    type: Literal["quarantine_cleared"] = "quarantine_cleared"
    device: str


class QuarantineEnded(Stored):
    type: Literal["quarantine_ended"] = "quarantine_ended"
    device: str


DeviceEvent = DeviceSeen | QuarantineBegun | QuarantineCleared | QuarantineEnded

DEVICES = TableSpec("devices", str, Stamped[DeviceSeen])
"""Each device is stamped with when it was first seen, from which its earnings count its time."""
QUARANTINES = TableSpec("quarantines", str, QuarantineBegun)
"""This table only keeps a quarantine from being recorded twice. The device's owner is what enforces it."""
BLOCKS = TableSpec("blocks", str, DeviceBlock, index=Calendar)
"""This table has the blocks for maintenance that have not ended, by id."""
DRAINS = TableSpec("drains", str, DeviceBlock, index=Calendar)
"""A drain is a block on all of a node's devices that never ends. It is kept under the node's name."""


def devices_of(state: LedgerState, node: str) -> DeviceSet:
    return tuple(sorted(device for device, seen in state[DEVICES].items() if seen.value.node == node))


def drained_devices(state: LedgerState) -> frozenset[str]:
    return frozenset(device for drain in state[DRAINS].values() for device in drain.devices)


def blocked_devices(state: LedgerState, now: datetime) -> frozenset[str]:
    """Returns the devices on which nothing may run. A drain spares those of active bookings until they move or end."""
    drained = drained_devices(state)
    spared = (
        (d for booking in state[Calendar].due(now) if booking.is_active for d in booking.devices) if drained else ()
    )
    return drained.difference(spared).union(*(b.devices for b in state[BLOCKS].values() if b.start <= now < b.end))


def record_devices(state: LedgerState, actual: ActualState) -> Events:
    """Records devices that are new or have changed, and the quarantines that their owners report.

    A quarantine ends only when its device is seen ready, since one that is lost or silent may still be in it.
    """
    for device in (status.device for status in actual.devices):
        seen = state[DEVICES][device.id].value if device.id in state[DEVICES] else None
        if not seen or (seen.node, seen.device_type, seen.bookable) != (device.node, device.type, device.bookable):
            yield DeviceSeen(device=device.id, node=device.node, device_type=device.type, bookable=device.bookable)
    for status in actual.devices:
        if status.state == "restart_required" and status.device.id not in state[QUARANTINES]:
            yield QuarantineBegun(device=status.device.id, cause=status.cause)
        elif status.state == "ready" and status.device.id in state[QUARANTINES]:
            yield QuarantineEnded(device=status.device.id)


def _apply(state: LedgerState, event: DeviceEvent, at: datetime, actor: str) -> None:
    match event:
        case DeviceSeen():
            earlier = state[DEVICES].get(event.device)
            state[DEVICES].put(event.device, Stamped(earlier.at if earlier else at, actor, event))
        case QuarantineBegun():
            state[QUARANTINES].put(event.device, event)
        case QuarantineEnded():
            state[QUARANTINES].put(event.device, None)
        case QuarantineCleared():
            pass


def _summarize(event: DeviceEvent, *_: object) -> Summary:
    match event:
        case DeviceSeen():
            return event.device, f"Found {event.device} ({event.device_type}) on {event.node}"
        case QuarantineBegun():
            return event.device, f"Quarantined {event.device}. {event.cause or ''}".strip()
        case QuarantineCleared():
            return event.device, f"Cleared the quarantine of {event.device}"
        case QuarantineEnded():
            return event.device, f"Saw {event.device} ready again after its quarantine"


FEATURE = Feature(DeviceEvent, _apply, [DEVICES, QUARANTINES, BLOCKS, DRAINS], _summarize)
