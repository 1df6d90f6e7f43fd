"""These routes let the operator see and look after the fleet.

They show devices and models and change the models, take devices out of service for a time, drain nodes, and list the
bookings that are held up.
"""

import asyncio
from collections import Counter
from collections.abc import Sequence, Set
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from cluster.common.errors import Conflict, NotFound
from cluster.common.units import Duration, Time
from cluster.config.models import ModelConfig
from cluster.control.bookings.views import BookingView
from cluster.control.devices import DeviceView
from cluster.control.maintenance import MaintenancePreview, MaintenanceView
from cluster.control.models.views import ModelDetail, ModelView
from cluster.control.nodes import DrainPreview, NodeView
from cluster.control.registry import Services
from cluster.models.actor import ModelCache
from cluster.protocol.actual_state import ActualState
from serve_app.api.control import scrape
from serve_app.api.control.dependencies import (
    STAFF_ONLY,
    AnyCaller,
    Body,
    Confirmation,
    Label,
    NodeFinder,
    Origin,
    Page,
    TheGateway,
    TheNodes,
    TheServices,
)

router = APIRouter(tags=["fleet"], dependencies=STAFF_ONLY)


class QueueView(BaseModel):
    node: str
    model: str
    waiting: int


class ClusterView(BaseModel):
    ray_dashboard: str | None = Field(description="Its URL, as the head reaches it")
    queues: list[QueueView] = Field(description="Where requests wait for slots now")


@router.get("/cluster")
async def get_cluster(gateway: TheGateway, services: TheServices) -> ClusterView:
    waiting: Counter[tuple[str, str]] = Counter()
    for name, labels, value in await scrape.gateway_samples(gateway):
        if name == "queue_depth" and isinstance(value, int | float):
            waiting[labels[0], labels[1]] += int(value)
    queues = [QueueView(node=node, model=model, waiting=count) for (node, model), count in sorted((+waiting).items())]
    return ClusterView(ray_dashboard=await services.devices.ray_dashboard(), queues=queues)


@router.get("/faults")
async def list_faults(services: TheServices) -> Page[str]:
    return Page(data=await services.devices.faults())


@router.get("/devices")
async def list_devices(services: TheServices) -> Page[DeviceView]:
    return Page(data=await services.devices.all())


@router.delete("/devices/{id}/quarantine", status_code=204)
async def clear_quarantine(
    gateway: TheGateway, services: TheServices, nodes: TheNodes, caller: AnyCaller, id: str
) -> None:
    observed = await services.devices.actual_state()
    if not (status := next((one for one in observed.devices if one.device.id == id), None)):
        raise NotFound("device_not_found", f"There is no device {id[:128]!r}. `slotbook status` lists them.")
    if (node := status.device.node) in observed.hosts:
        await gateway.ledger.tunnels.call(node, id, "clear_quarantine")
    else:
        await (await nodes.owner(status.owner)).clear_quarantine()
    if status.state == "restart_required":
        await services.devices.record_cleared_quarantine(caller, id)


@router.get("/models")
async def list_models(services: TheServices) -> Page[ModelView]:
    return Page(data=await services.models.all())


@router.post("/models", status_code=201)
async def add_model(
    services: TheServices, nodes: TheNodes, origin: Origin, body: ModelConfig, replace: bool = False
) -> ModelView:
    await check_models(services, nodes, [body] if body.runs_engines else [])
    return await services.models.add(origin, body, replace=replace)


@router.get("/models/{name:path}")
async def show_model(services: TheServices, caller: AnyCaller, name: str) -> ModelDetail:
    return await services.models.get(caller, name)


@router.patch("/models/{name:path}")
async def change_model(
    services: TheServices, nodes: TheNodes, origin: Origin, name: str, body: dict[str, Any]
) -> ModelDetail:
    """Merges these keys into the model's, nested tables too. Null unsets a key."""
    await check_models(services, nodes, await services.models.to_check(name, body))
    return await services.models.change(origin, name, body)


@router.post("/models/{name:path}/pull", status_code=202)
async def pull_model(gateway: TheGateway, services: TheServices, nodes: TheNodes, name: str) -> Response:
    model, observed = await services.models.config(name), await services.devices.actual_state()
    if model.source is None:
        raise Conflict("no_source", f"Model {name} has no source, so there is nothing to fetch.")
    serving = {device.node for device in observed.devices_for(model, in_service=True)}
    for cache in await _caches(nodes, observed, serving):
        await cache.pull(model)
    await gateway.ledger.tunnels.pull(serving & observed.tunnels.keys(), model)
    await services.devices.until_observed()
    return Response(status_code=202)


@router.post("/models/{name:path}/cancel-pull", status_code=204)
async def cancel_pull(gateway: TheGateway, services: TheServices, nodes: TheNodes, name: str) -> None:
    if (model := await services.models.config(name)).min_replicas:
        message = f"Model {name} is to be kept loaded, so it would be fetched again. Unload it first."
        raise Conflict("model_wanted", message)
    for cache in await _caches(nodes, observed := await services.devices.actual_state()):
        await cache.cancel(name)
    fetching = {node for node, cached in observed.cached_by_node(model).items() if cached.fetching}
    await gateway.ledger.tunnels.tell(fetching & observed.tunnels.keys(), "cancel", name)
    await services.devices.until_observed()


@router.post("/models/{name:path}/load")
async def load_model(services: TheServices, origin: Origin, name: str) -> ModelView:
    return await services.models.set_loaded(origin, name, loaded=True)


@router.post("/models/{name:path}/unload")
async def unload_model(services: TheServices, origin: Origin, name: str) -> ModelView:
    return await services.models.set_loaded(origin, name, loaded=False)


@router.post("/models/{name:path}/reset")
async def reset_model(services: TheServices, origin: Origin, name: str) -> ModelView:
    return await services.models.reset(origin, name)


@router.delete("/models/{name:path}", status_code=204)
async def remove_model(services: TheServices, origin: Origin, name: str) -> None:
    await services.models.remove(origin, name)


async def check_models(services: Services, nodes: NodeFinder, models: Sequence[ModelConfig]) -> None:
    """Has a node refuse any of these models that cannot run or fit, before its weights are fetched."""
    if models:
        observed = await services.devices.actual_state()
        for cache in (await _caches(nodes, observed))[:1]:
            await asyncio.gather(*(_check_model(cache, model, observed) for model in models))


async def _check_model(cache: ModelCache, model: ModelConfig, observed: ActualState) -> None:
    """A model that fits nowhere is taken if a host is away, since it may fit there."""
    refusals = observed.refusals(model)
    usable = (status for status in observed.devices if status.device.node not in refusals)
    try:
        await cache.check(model, sorted(usable, key=lambda status: status.device.kind == "cpu"))
    except Conflict as misfit:
        if all(host in observed.tunnels or observed.refusal(model, host) for host in observed.hosts):
            raise Conflict(misfit.code, " ".join([misfit.message, *sorted(refusals.values())[:1]])) from None


async def _caches(nodes: NodeFinder, observed: ActualState, only: Set[str] = frozenset()) -> list[ModelCache]:
    """Returns the model caches of the nodes that answer, with those of nodes that have GPUs first."""
    statuses = sorted(observed.devices, key=lambda status: status.device.kind == "cpu")
    owners = {status.device.node: status.owner for status in statuses if status.state != "unreachable"}
    owners = {node: owner for node, owner in owners.items() if node not in observed.hosts}
    return [await nodes.cache(owner) for node, owner in owners.items() if not only or node in only]


class NewMaintenance(Body):
    devices: tuple[str, ...] = Field(min_length=1, max_length=1000, description="Ids of devices, or names of nodes")
    duration: Duration
    start: Time | None = Field(default=None, description="Without it, now")
    reason: Annotated[Label, Field(max_length=200)] | None = None
    dry_run: bool = Field(default=False, description="Only show what it would affect")


@router.post(
    "/maintenance", status_code=201, responses={200: {"model": MaintenancePreview, "description": "A dry run"}}
)
async def block(
    services: TheServices, origin: Origin, body: NewMaintenance, response: Response, confirmation: Confirmation = None
) -> MaintenancePreview | MaintenanceView:
    response.status_code = 200 if body.dry_run else 201
    return await services.maintenance.schedule(
        origin, body.devices, body.start, body.duration, body.reason, confirmation, dry_run=body.dry_run
    )


@router.get("/maintenance")
async def list_blocks(services: TheServices) -> Page[MaintenanceView]:
    return Page(data=await services.maintenance.all())


@router.delete("/maintenance/{id}", status_code=204)
async def unblock(services: TheServices, origin: Origin, id: str) -> None:
    await services.maintenance.end(origin, id)


@router.get("/nodes")
async def list_nodes(services: TheServices) -> Page[NodeView]:
    return Page(data=await services.nodes.all())


@router.get("/nodes/{name}")
async def get_node(services: TheServices, name: str) -> NodeView:
    return await services.nodes.get(name)


@router.post("/nodes/{name}/drain/preview")
async def preview_drain(services: TheServices, caller: AnyCaller, name: str) -> DrainPreview:
    """Which bookings draining it would move, and which would stay. It changes nothing."""
    return await services.nodes.preview_drain(caller, name)


@router.post("/nodes/{name}/drain")
async def drain_node(services: TheServices, origin: Origin, name: str, confirmation: Confirmation = None) -> NodeView:
    await services.nodes.drain(origin, name, confirmation)
    # After this wait, what can move has moved, and an engine that was just starting shows.
    await services.devices.until_observed()
    return await services.nodes.get(name)


@router.delete("/nodes/{name}/drain")
async def undo_drain(services: TheServices, origin: Origin, name: str) -> NodeView:
    await services.nodes.undo_drain(origin, name)
    return await services.nodes.get(name)


@router.get("/delays")
async def list_delays(services: TheServices) -> Page[BookingView]:
    """The bookings that have taken their devices and are not being served."""
    return Page(data=await services.bookings.delayed())
