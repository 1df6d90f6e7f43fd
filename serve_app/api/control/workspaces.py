"""These routes list the workspaces on offer, and choose, restart, stop and show that of a booking of bare GPUs."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, BeforeValidator, Field

from cluster.common.units import MIB
from cluster.config.section import as_text
from cluster.config.workspaces import LONGEST_VALUE
from cluster.control.workspaces import WorkspaceOffer, WorkspaceView
from cluster.protocol.workspaces import WorkspaceChoice
from serve_app.api.control.dependencies import (
    AnyCaller,
    Body,
    Origin,
    Page,
    TheGateway,
    TheNodes,
    TheServices,
    pace,
    pace_change,
)

router = APIRouter(tags=["workspaces"])


class NewWorkspace(Body):
    name: str = Field(max_length=64)
    parameters: dict[str, Annotated[str, BeforeValidator(as_text), Field(max_length=LONGEST_VALUE)]] = Field(
        default={}, max_length=100
    )

    def choice(self) -> WorkspaceChoice:
        return WorkspaceChoice(self.name, self.parameters)


class WorkspaceLog(BaseModel):
    text: str


@router.get("/workspaces")
async def list_workspaces(services: TheServices, caller: AnyCaller) -> Page[WorkspaceOffer]:
    """The workspaces that this key's bookings of bare GPUs may start."""
    return Page(data=await services.workspaces.offers(caller))


@router.get("/bookings/{id}/workspace")
async def get_workspace(services: TheServices, caller: AnyCaller, id: str) -> WorkspaceView:
    return await services.workspaces.get(caller, id)


@router.put("/bookings/{id}/workspace")
async def start_workspace(
    services: TheServices, gateway: TheGateway, origin: Origin, id: str, body: NewWorkspace
) -> WorkspaceView:
    """Runs it while the booking is active, in place of any other."""
    await pace_change(gateway, origin.caller)
    return await services.workspaces.choose(origin, id, body.choice())


@router.post("/bookings/{id}/workspace/restart")
async def restart_workspace(services: TheServices, gateway: TheGateway, origin: Origin, id: str) -> WorkspaceView:
    """It gets a new secret."""
    await pace_change(gateway, origin.caller)
    return await services.workspaces.restart(origin, id)


@router.delete("/bookings/{id}/workspace")
async def stop_workspace(services: TheServices, origin: Origin, id: str) -> WorkspaceView:
    """The booking goes on."""
    return await services.workspaces.choose(origin, id, None)


@router.get("/bookings/{id}/workspace/log")
async def workspace_log(
    services: TheServices,
    gateway: TheGateway,
    nodes: TheNodes,
    caller: AnyCaller,
    id: str,
    rank: Annotated[int, Query(ge=0)] = 0,
    bytes: Annotated[int, Query(ge=1, le=MIB)] = 65536,
) -> WorkspaceLog:
    """The end of what it has printed on one node. It can be read after the booking too."""
    await pace(gateway, f"workspace logs for {(caller.parent or caller).key}", 300)
    owner = await services.workspaces.owner_of_log(caller, id, rank)
    return WorkspaceLog(text=await (await nodes.owner(owner)).workspace_log(id, bytes))
