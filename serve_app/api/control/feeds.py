"""A tenant's bookings for calendar applications, which can send no key. So the address itself is the secret."""

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from cluster.common.errors import NotFound
from cluster.ledger.views.tenants import TenantView
from cluster.protocol.callers import NO_FEED, sha256
from serve_app.api.control.dependencies import TheAsk, TheGateway, pace, pace_change
from serve_app.api.control.ical import as_icalendar
from serve_app.api.cookies import public_url

PATH = "/api/v1/feeds/"

router = APIRouter(tags=["tenants"])


class FeedView(BaseModel):
    url: str | None = Field(description="Shown once. Null for a repeated request")


class Calendar(Response):
    media_type = "text/calendar"


@router.post("/tenants/{name}/feed", status_code=201)
async def create_feed(gateway: TheGateway, request: Request, ask: TheAsk, name: str) -> FeedView:
    """It takes the place of the earlier one."""
    await pace_change(gateway, ask.caller)
    secret = await gateway.ledger.create_feed(ask, ask.caller.acting_for(name))
    return FeedView(url=secret and f"{public_url(request)}{PATH}{secret}.ics")


@router.delete("/tenants/{name}/feed")
async def revoke_feed(gateway: TheGateway, ask: TheAsk, name: str) -> TenantView:
    await gateway.ledger.revoke_feed(ask, ask.caller.acting_for(name))
    return await gateway.ledger.tenant(name)


@router.head("/feeds/{secret}.ics", include_in_schema=False)  # to check an address without reading it
@router.get("/feeds/{secret}.ics", response_class=Calendar)
async def read_feed(gateway: TheGateway, request: Request, secret: str) -> Calendar:
    if not (tenant := gateway.snapshot.feeds.get(hashed := sha256(secret))):  # so no stranger reaches the ledger
        gateway.require_contact()
        raise NotFound(*NO_FEED)
    await pace(gateway, f"feed of {tenant}", per_minute=30)
    bookings = await gateway.ledger.feed(tenant, hashed, now := gateway.clock())
    return Calendar(await as_icalendar(tenant, bookings, f"{public_url(request)}/console", now))
