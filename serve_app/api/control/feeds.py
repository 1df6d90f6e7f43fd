"""These routes give a tenant's bookings to calendar applications.

Those can send no key, so the address is the secret.
"""

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from cluster.common.errors import NotFound
from cluster.control.tenants import TenantView
from cluster.protocol.callers import NO_FEED, sha256
from serve_app.api.control.dependencies import Origin, TheGateway, TheServices, pace, pace_change
from serve_app.api.control.ical import as_icalendar
from serve_app.api.cookies import public_url

PATH = "/api/v1/feeds/"

router = APIRouter(tags=["tenants"])


class FeedView(BaseModel):
    url: str | None = Field(description="Shown once. Null for a repeated request")


class CalendarResponse(Response):
    media_type = "text/calendar"


@router.post("/tenants/{name}/feed", status_code=201)
async def create_feed(
    gateway: TheGateway, services: TheServices, request: Request, origin: Origin, name: str
) -> FeedView:
    """It takes the place of the earlier one."""
    await pace_change(gateway, origin.caller)
    secret = await services.feeds.create(origin, origin.caller.acting_for(name))
    return FeedView(url=secret and f"{public_url(request)}{PATH}{secret}.ics")


@router.delete("/tenants/{name}/feed")
async def revoke_feed(services: TheServices, origin: Origin, name: str) -> TenantView:
    await services.feeds.revoke(origin, origin.caller.acting_for(name))
    return await services.tenants.get(name)


@router.head("/feeds/{secret}.ics", include_in_schema=False)  # This checks an address without reading it.
@router.get("/feeds/{secret}.ics", response_class=CalendarResponse)
async def read_feed(gateway: TheGateway, services: TheServices, request: Request, secret: str) -> CalendarResponse:
    if not (tenant := gateway.snapshot.feeds.get(hashed := sha256(secret))):  # No stranger reaches the ledger.
        gateway.require_contact()
        raise NotFound(*NO_FEED)
    await pace(gateway, f"feed of {tenant}", per_minute=30)
    bookings = await services.feeds.read(tenant, hashed, now := gateway.clock())
    return CalendarResponse(await as_icalendar(tenant, bookings, f"{public_url(request)}/console", now))
