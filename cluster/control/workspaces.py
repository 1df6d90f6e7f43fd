"""The workspace service lists the workspaces on offer, and chooses, restarts, stops and shows a booking's."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from cluster.common.errors import Conflict, Forbidden, Invalid, NotFound, Refusal
from cluster.common.ids import new_id
from cluster.config.workspaces import WorkspaceParameter
from cluster.control.bookings.service import BookingService
from cluster.control.bookings.workspaces import WORKSPACES, WorkspaceChosen, by_node, definition_of, revision_of
from cluster.control.common.service import Service, ServiceContext
from cluster.control.keys.records import owner_keys
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.booking import Booking
from cluster.protocol.callers import Caller, ChangeContext
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.workspaces import WorkspaceChoice, WorkspaceState, WorkspaceStatus

NodeState = Literal[WorkspaceState, "waiting", "stopped"]
_BY_URGENCY: tuple[NodeState, ...] = ("failed", "stopping", "waiting", "starting", "running", "exited", "stopped")
"""A workspace is shown in the first of these states that any of its nodes is in."""


class WorkspaceOffer(BaseModel):
    name: str
    description: str | None
    parameters: dict[str, WorkspaceParameter]


class WorkspaceNode(BaseModel):
    rank: int
    node: str
    devices: list[str]
    state: NodeState
    host: str | None = None
    port: int | None = None
    exit_code: int | None = Field(default=None, description="Negative for a signal")
    error: str | None = None


class WorkspaceView(BaseModel):
    booking: str
    name: str | None = Field(description="Null if none is chosen, and once the booking has ended")
    parameters: dict[str, str]
    state: NodeState
    error: str | None
    url: str | None = Field(description="Only for those who may change the booking, as is the secret")
    secret: str | None
    nodes: list[WorkspaceNode]


class WorkspaceService(Service):
    def __init__(self, context: ServiceContext, bookings: BookingService) -> None:
        super().__init__(context)
        self._bookings = bookings

    async def offers(self, caller: Caller) -> list[WorkspaceOffer]:
        allowed = (one for one in self.context.config.workspaces if not caller.tenant or one.is_open_to(caller.tenant))
        return [WorkspaceOffer(name=w.name, description=w.description, parameters=w.parameters) for w in allowed]

    async def get(self, caller: Caller, booking_id: str) -> WorkspaceView:
        booking = self._bare(caller, booking_id)
        groups, choice = by_node(booking, self.context.cluster.require_actual()), self._choice(booking)
        nodes = [self._node(booking, rank, statuses) for rank, statuses in enumerate(groups)]
        absent: NodeState = "waiting" if choice else "stopped"
        state = min((node.state for node in nodes), key=_BY_URGENCY.index, default=absent)
        error = next(filter(None, (node.error for node in nodes)), None)
        if choice and state == "waiting":
            try:
                definition_of(self.context.config.workspaces, booking.tenant, choice)
            except Refusal as refusal:
                state, error = "failed", str(refusal)
        head = _status(booking, groups[0]) if nodes and nodes[0].state in ("starting", "running") else None
        shown = head if self._may_enter(caller, booking) else None
        return WorkspaceView(
            booking=booking.id,
            name=choice.name if choice else None,
            parameters=choice.parameters if choice else {},
            state=state,
            error=error,
            url=shown.url if shown else None,
            secret=shown.head.secret if shown else None,
            nodes=nodes,
        )

    async def choose(self, origin: ChangeContext, booking_id: str, choice: WorkspaceChoice | None) -> WorkspaceView:
        """Replaces the booking's workspace, and with None stops it."""

        def decide(state: LedgerState, now: datetime) -> Events:
            booking = self._own(origin.caller, booking_id)
            if not booking.is_live:
                raise Conflict("booking_ended", f"Booking {booking.id} has ended. Make a new one.")
            if choice:
                definition_of(self.context.config.workspaces, booking.tenant, choice)
            if choice or self._choice(booking):
                yield WorkspaceChosen(booking=booking.id, workspace=choice, change=new_id("ws"))

        await self.context.change(origin, booking_id, decide)
        return await self.get(origin.caller, booking_id)

    async def restart(self, origin: ChangeContext, booking_id: str) -> WorkspaceView:
        booking = self._own(origin.caller, booking_id)
        if not (choice := self._choice(booking)) and booking.is_live:
            raise NotFound("workspace_not_found", f"Booking {booking.id} has no workspace. Start one.")
        return await self.choose(origin, booking_id, choice)

    async def owner_of_log(self, caller: Caller, booking_id: str, rank: int) -> str:
        """Returns the name of an owner on the node that has this rank's log."""
        nodes = by_node(self._own(caller, booking_id), self.context.cluster.require_actual())
        if rank >= len(nodes):
            message = f"Booking {booking_id} has no node of rank {rank}, or that node has left. Ranks count from 0."
            raise NotFound("node_not_found", message, param="rank")
        return nodes[rank][0].owner

    def _bare(self, caller: Caller, booking_id: str) -> Booking:
        if (booking := self._bookings.visible_to(caller, booking_id)).kind != "bare":
            raise Invalid("invalid_value", f"Only a booking of bare GPUs has a workspace, and {booking.id} is none.")
        return booking

    def _own(self, caller: Caller, booking_id: str) -> Booking:
        if not self._may_enter(caller, booking := self._bare(caller, booking_id)):
            raise Forbidden("wrong_key", "This key can use only the workspaces of bookings that it made.")
        return booking

    def _may_enter(self, caller: Caller, booking: Booking) -> bool:
        """Whoever has the secret can run code, and a log often shows it. So seeing the booking is not enough."""
        is_anothers = caller.is_restricted and caller.acts_as not in owner_keys(self.state, booking.made_by)
        return not (caller.is_reader or is_anothers)

    def _choice(self, booking: Booking) -> WorkspaceChoice | None:
        chosen = self.state[WORKSPACES].get(booking.id)
        return chosen.workspace if chosen else None

    def _node(self, booking: Booking, rank: int, statuses: list[DeviceStatus]) -> WorkspaceNode:
        devices, is_to_come = [status.device.id for status in statuses], self._choice(booking)
        node = WorkspaceNode(rank=rank, node=statuses[0].device.node, devices=devices, state="stopped")
        if not (status := _status(booking, statuses)):
            node.state = "waiting" if is_to_come else "stopped"
        elif status.revision != revision_of(self.state, booking, self.context.clock()):
            node.state = "stopping"
        else:
            node.state, node.host, node.port = status.state, status.host, status.port
            node.exit_code, node.error = status.exit_code, status.error
        return node


def _status(booking: Booking, statuses: list[DeviceStatus]) -> WorkspaceStatus | None:
    """Returns the booking's workspace on a node. Before and after its time, another tenant's may be there."""
    status = statuses[0].workspace
    return status if status and status.booking == booking.id else None
