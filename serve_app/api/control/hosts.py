"""These routes let the operator add, see, change and remove hosts."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from cluster.config.section import Count
from cluster.control.hosts.decisions import DEFAULT_SHARE_PERCENT
from cluster.control.hosts.views import HostView, HostWithToken
from cluster.control.nodes import DrainPreview
from serve_app.api.control.dependencies import STAFF_ONLY, AnyCaller, Body, Confirmation, Origin, Page, TheServices

router = APIRouter(tags=["hosts"], dependencies=STAFF_ONLY)

Trusted = Annotated[bool, Field(strict=True, description="It may serve every tenant, whose prompts it can read")]
Share = Annotated[Count, Field(ge=0, le=100, description="It earns this share of what its devices are paid")]
GpuType = Annotated[
    str,
    Field(pattern="^[ -~]{0,80}$", description="While it is untrusted, its GPUs are priced no higher than this type"),
]


class NewHost(Body):
    name: str
    trusted: Trusted = False
    share_percent: Share = DEFAULT_SHARE_PERCENT
    gpu_type: GpuType = ""


class HostChange(Body):
    trusted: Trusted | None = None
    share_percent: Share | None = None
    gpu_type: GpuType | None = None


@router.post("/hosts", status_code=201)
async def add_host(services: TheServices, origin: Origin, body: NewHost) -> HostWithToken:
    return await services.hosts.add(origin, **dict(body))


@router.get("/hosts")
async def list_hosts(services: TheServices) -> Page[HostView]:
    return Page(data=await services.hosts.all())


@router.get("/hosts/{name}")
async def get_host(services: TheServices, name: str) -> HostView:
    return await services.hosts.get(name)


@router.patch("/hosts/{name}")
async def change_host(services: TheServices, origin: Origin, name: str, body: HostChange) -> HostView:
    return await services.hosts.change(origin, name, **dict(body))


@router.post("/hosts/{name}/token")
async def replace_token(services: TheServices, origin: Origin, name: str) -> HostWithToken:
    """Gives the host a new token. The old one stops working, and its tunnel is cut at once."""
    return await services.hosts.replace_token(origin, name)


@router.delete("/hosts/{name}/fault")
async def reinstate_host(services: TheServices, origin: Origin, name: str) -> HostView:
    """Puts a host that has failed a check back into the pool."""
    return await services.hosts.reinstate(origin, name)


@router.post("/hosts/{name}/removal/preview")
async def preview_removal(services: TheServices, caller: AnyCaller, name: str) -> DrainPreview:
    """Which bookings removing it would move, and which would be left without a device. It changes nothing."""
    return await services.hosts.preview_removal(caller, name)


@router.delete("/hosts/{name}", status_code=204)
async def remove_host(services: TheServices, origin: Origin, name: str, confirmation: Confirmation = None) -> None:
    await services.hosts.remove(origin, name, confirmation)
    await services.devices.until_observed()
