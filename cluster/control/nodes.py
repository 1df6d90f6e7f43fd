"""The operator sees nodes here, and drains one to empty it until further notice.

A drain only takes the node's devices off sale. `bookings/relocation.py` then moves the bookings that can move.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Literal

from pydantic import BaseModel, Field

from cluster.booking.calendar import Calendar
from cluster.booking.offers import OfferCatalog
from cluster.common.errors import NotFound
from cluster.common.units import format_time
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.bookings.relocation import evacuate
from cluster.control.common.confirmations import Planned, Preview, code_for, confirmed
from cluster.control.common.indexes import grouped
from cluster.control.common.service import Service
from cluster.control.devices import DEVICES, DRAINS, DeviceSeen, devices_of, is_awaited_back
from cluster.control.maintenance import AffectedBooking, as_affected, confirmed_terms
from cluster.ledger.schema import Feature, Summary
from cluster.ledger.state import LedgerState
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import NEVER, Booking, DeviceBlock
from cluster.protocol.callers import Caller, ChangeContext
from cluster.protocol.engines import DeviceState, DeviceStatus, EngineState
from cluster.protocol.records import Stored

NodeState = Literal["ready", "unreachable", "lost", "draining", "drained"]

# Records


class DrainBegun(Stored):
    """A drain covers all of the node's devices, including those that are first seen later."""

    type: Literal["drain_begun"] = "drain_begun"
    node: str


class DrainUndone(Stored):
    type: Literal["drain_undone"] = "drain_undone"
    node: str


def _apply(state: LedgerState, event: DrainBegun | DrainUndone | DeviceSeen, at: datetime, author: str) -> None:
    drains = state[DRAINS]
    match event:
        case DrainBegun():
            drains.put(event.node, DeviceBlock(f"drain of {event.node}", devices_of(state, event.node), at, NEVER))
        case DrainUndone():
            drains.put(event.node, None)
        case DeviceSeen():  # The device may have joined a drained node, or left one.
            for node, drain in list(drains.items()):
                if node == event.node or event.device in drain.devices:
                    drains.put(node, replace(drain, devices=devices_of(state, node)))


def _summarize(event: DrainBegun | DrainUndone, *_: object) -> Summary:
    is_begun = isinstance(event, DrainBegun)
    return event.node, f"Began to drain {event.node}" if is_begun else f"Put {event.node} back in service"


FEATURE = Feature(DrainBegun | DrainUndone, _apply, [], _summarize, also_applies=DeviceSeen)

# Decisions


def _forecast(
    state: LedgerState, catalog: OfferCatalog, node: str, now: datetime, *, is_gone: bool
) -> tuple[list[Booking], list[Booking]]:
    """Returns the bookings that will move off a drained node, as they will then be, and those that will stay."""
    devices, lost = devices_of(state, node), catalog.bookable.actual.out_of_service(state[DEVICES])
    there = state[Calendar].bookings_on(devices)
    with state.trial():
        state.follow([DrainBegun(node=node)], now, author="")
        state.follow(evacuate(state, catalog, lost, now, thorough=True, is_urgent=is_gone), now, author="")
        live = state[LIVE_BOOKINGS]
        moved = [live[booking.id] for booking in there if live[booking.id].devices != booking.devices]
        return moved, state[Calendar].bookings_on(devices)


def _no_such_node(node: str) -> NotFound:
    return NotFound("node_not_found", f"There is no node {node[:128]!r}. `slotbook status` lists them.")


def _is_drained(state: LedgerState, node: str) -> bool:
    if node not in state[DRAINS] and not devices_of(state, node):
        raise _no_such_node(node)
    return node in state[DRAINS]


# Views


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
    is_host: bool
    state: NodeState = Field(description="One that is drained stays so when it is switched off")
    devices: list[NodeDevice]
    engines: list[NodeEngine]
    drain_since: datetime | None
    waiting_for: list[str] = Field(description="What keeps a drain from finishing")
    stranded: list[AffectedBooking] = Field(
        description="Bookings that have not begun and have found no way off a node that is lost or being drained"
    )


class DrainPreview(Preview):
    affected: list[AffectedBooking] = Field(
        description="They do not move. An active one is served where it is, and the others do not start there"
    )
    moved: list[AffectedBooking] = Field(
        description="To equal devices. An active one is down until its model is ready there"
    )


def preview_of_drain(
    state: LedgerState, catalog: OfferCatalog, node: str, now: datetime, *, is_gone: bool = False
) -> DrainPreview:
    """Shows what becomes of a node's bookings if it is drained, or if it `is_gone` at once."""
    moved, staying = map(as_affected, _forecast(state, catalog, node, now, is_gone=is_gone))
    code = code_for("removal" if is_gone else "drain", node, confirmed_terms(moved), confirmed_terms(staying))
    return DrainPreview(moved=moved, affected=staying, confirmation=code)


def node_views(state: LedgerState, actual: ActualState, *, autoscales: bool) -> list[NodeView]:
    """Shows every node, and every host that has joined."""
    statuses = grouped((status.device.node, status) for status in actual.devices)
    gone: dict[str, dict[str, str]] = defaultdict(dict)
    for device in state[DEVICES].keys() - {status.device.id for status in actual.devices}:
        seen = state[DEVICES][device].value
        if is_awaited_back(state, seen, autoscales=autoscales):
            gone[seen.node][device] = seen.device_type
    names = sorted({*statuses, *gone, *state[DRAINS]})
    return [_node(state, name, statuses[name], gone[name], is_host=name in actual.hosts) for name in names]


def _node(
    state: LedgerState, name: str, statuses: Sequence[DeviceStatus], gone: Mapping[str, str], *, is_host: bool
) -> NodeView:
    devices = [NodeDevice(id=s.device.id, type=s.device.type, state=s.state) for s in statuses]
    devices += [NodeDevice(id=device, type=gone[device], state="lost") for device in sorted(gone)]
    is_lost, is_silent = all(d.state == "lost" for d in devices), any(d.state == "unreachable" for d in devices)
    running = [] if is_lost else [engine for status in statuses for engine in (*status.engines, *status.asleep)]
    engines = [NodeEngine(id=e.spec.id, model=e.spec.model.name, state=e.state) for e in running]
    drain = state[DRAINS].get(name)
    bookings = state[Calendar].bookings_on(tuple(device.id for device in devices)) if drain or is_lost else []
    waiting_for = list(_holding_up(bookings, engines, is_silent=is_silent)) if drain else []

    node_state: NodeState = "lost" if is_lost else "unreachable" if is_silent else "ready"
    if drain:
        node_state = "draining" if waiting_for else "drained"
    return NodeView(
        name=name,
        is_host=is_host,
        state=node_state,
        devices=devices,
        engines=engines,
        drain_since=drain.start if drain else None,
        waiting_for=waiting_for,
        stranded=as_affected(booking for booking in bookings if not booking.is_active),
    )


def _holding_up(bookings: Sequence[Booking], engines: Sequence[NodeEngine], *, is_silent: bool) -> Iterator[str]:
    """Yields each reason why a drain has not finished."""
    active = [booking for booking in bookings if booking.is_active]
    for booking in active:
        until = "it ends" if booking.bare else "it can move to an equal device, or ends"
        yield f"Booking {booking.id} of {booking.tenant} is served there until {until} at {format_time(booking.end)}."
    theirs = {f"{booking.model}@{booking.devices[0]}" for booking in active}
    for engine in (engine for engine in engines if engine.id not in theirs):
        yield f"Engine {engine.id} is finishing its requests and stopping."
    if is_silent:
        yield "The node does not answer, so what runs there is not known."


# Service


class NodeService(Service):
    async def all(self) -> list[NodeView]:
        actual, autoscales = self.context.cluster.require_actual(), self.context.config.cluster.autoscale is not None
        return [] if self.context.snapshot.read_only else node_views(self.state, actual, autoscales=autoscales)

    async def get(self, name: str) -> NodeView:
        if found := next((node for node in await self.all() if node.name == name), None):
            return found
        raise _no_such_node(name)

    async def preview_drain(self, caller: Caller, node: str) -> DrainPreview:
        return self._preview(caller, partial(self._drain, node))

    async def drain(self, origin: ChangeContext, node: str, confirmation: str | None = None) -> None:
        await self.context.change(origin, node, confirmed(partial(self._drain, node), confirmation))

    async def undo_drain(self, origin: ChangeContext, node: str) -> None:
        await self.context.change(
            origin, node, lambda state, now: [DrainUndone(node=node)] if _is_drained(state, node) else []
        )

    def _drain(self, node: str, state: LedgerState, now: datetime) -> Planned[DrainPreview]:
        if not _is_drained(state, node):
            yield DrainBegun(node=node)
        return preview_of_drain(state, self.context.offers(), node, now)
