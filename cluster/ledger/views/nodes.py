"""Nodes as the API shows them to the operator."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from cluster.common.units import format_time
from cluster.ledger.state import LedgerState
from cluster.ledger.views.maintenance import Affected
from cluster.protocol.booking import Booking
from cluster.protocol.engines import DeviceState, DeviceStatus, EngineState
from cluster.protocol.reconcile import ActualState

NodeState = Literal["ready", "unreachable", "lost", "draining", "drained"]


class NodeDevice(BaseModel):
    id: str
    type: str
    state: DeviceState = Field(description="`lost` too if its node no longer reports it")


class NodeEngine(BaseModel):
    id: str
    model: str
    state: EngineState


class NodeView(BaseModel):
    name: str
    state: NodeState = Field(description="One that is drained stays so when it is switched off")
    devices: list[NodeDevice]
    engines: list[NodeEngine]
    drain_since: datetime | None
    waiting_for: list[str] = Field(description="What keeps a drain from finishing")
    stranded: list[Affected] = Field(
        description="Bookings that have not begun and have found no way off a node that is lost or being drained"
    )


def node_views(books: LedgerState, observed: ActualState, *, come_and_go: bool) -> list[NodeView]:
    """If nodes `come_and_go`, one that is gone is of interest only for its bookings."""
    statuses: dict[str, list[DeviceStatus]] = defaultdict(list)
    for status in observed.devices:
        statuses[status.device.node].append(status)
    gone: dict[str, dict[str, str]] = defaultdict(dict)
    for device in books.devices.keys() - {status.device.id for status in observed.devices}:
        seen = books.devices[device].value
        if not come_and_go or books.calendar.timelines[device].claims:
            gone[seen.node][device] = seen.device_type
    names = sorted({*statuses, *gone, *books.drains})
    return [_node(books, name, statuses[name], gone[name]) for name in names]


def _node(books: LedgerState, name: str, statuses: Sequence[DeviceStatus], gone: Mapping[str, str]) -> NodeView:
    devices = [NodeDevice(id=s.device.id, type=s.device.type, state=s.state) for s in statuses]
    devices += [NodeDevice(id=device, type=gone[device], state="lost") for device in sorted(gone)]
    is_lost, is_silent = all(d.state == "lost" for d in devices), any(d.state == "unreachable" for d in devices)
    running = [] if is_lost else [engine for status in statuses for engine in status.engines]
    engines = [NodeEngine(id=e.spec.id, model=e.spec.model.name, state=e.state) for e in running]
    drain = books.drains.get(name)
    bookings = books.calendar.bookings_on(tuple(device.id for device in devices)) if drain or is_lost else []
    waiting_for = list(_holding_up(bookings, engines, is_silent=is_silent)) if drain else []

    state: NodeState = "lost" if is_lost else "unreachable" if is_silent else "ready"
    if drain:
        state = "draining" if waiting_for else "drained"
    return NodeView(
        name=name,
        state=state,
        devices=devices,
        engines=engines,
        drain_since=drain.start if drain else None,
        waiting_for=waiting_for,
        stranded=[Affected(**vars(booking)) for booking in bookings if not booking.is_active],
    )


def _holding_up(bookings: Sequence[Booking], engines: Sequence[NodeEngine], *, is_silent: bool) -> Iterator[str]:
    active = [booking for booking in bookings if booking.is_active]
    for booking in active:
        yield (
            f"Booking {booking.id} of {booking.tenant} is served there until it can move to an equal device, "
            f"or ends at {format_time(booking.end)}."
        )
    theirs = {f"{booking.model}@{booking.devices[0]}" for booking in active}
    for engine in (engine for engine in engines if engine.id not in theirs):
        yield f"Engine {engine.id} is finishing its requests and stopping."
    if is_silent:
        yield "The node does not answer, so what runs there is not known."
