"""These routes let a tenant's admins manage its members, one at a time or from a roster."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Depends, Response
from pydantic import Base64Bytes, Field

from cluster.config.section import ANY_CASE
from cluster.control.members.roster import read_roster
from cluster.control.members.terms import MemberRole, MemberTerms, Roster
from cluster.control.members.views import MemberView, RemovalPreview, RosterPreview, RosterView
from cluster.protocol.callers import Caller
from serve_app.api.control.dependencies import (
    IN_TURN,
    AnyCaller,
    Confirmation,
    Label,
    MemberName,
    Origin,
    Page,
    TheGateway,
    TheServices,
    flush_usage,
    large_response,
    pace,
)
from serve_app.api.control.tenants import KeyLimits
from serve_app.gateway.gateway import Gateway

UPLOAD_PATHS = ("/roster", "/roster/preview")

router = APIRouter(tags=["members"])


class MemberLimits(KeyLimits):
    """The limits hold across all the member's keys. A null lifts one."""

    may_book: bool = Field(default=True, strict=True)


class MemberChange(MemberLimits):
    name: Annotated[Label, Field(max_length=128)] | None = Field(default=None, description="The person's full name")
    role: Annotated[MemberRole, ANY_CASE] = "member"


class NewMember(MemberChange):
    member: MemberName = Field(description="An address, a login or an id, in any letter case")


class RosterImport(MemberLimits):
    """The limits that are given apply to everyone on the roster. A budget in the file wins."""

    file: Base64Bytes = Field(description="CSV or xlsx, in Base64")
    column: str | None = Field(default=None, max_length=128, description="The heading that names the members")
    remove_absent: bool = Field(default=False, strict=True, description="Remove the members whom it lacks, but admins")


@router.get("/tenants/{name}/members", response_model=Page[MemberView], dependencies=[Depends(flush_usage), IN_TURN])
async def list_members(services: TheServices, caller: AnyCaller, name: str) -> Response:
    """A member who is no admin is shown only themselves."""
    tenant = caller.acting_for(name, for_members=True)
    return large_response(await services.members.page_body(tenant, caller.only_member))


@router.post("/tenants/{name}/members", status_code=201)
async def add_member(services: TheServices, origin: Origin, name: str, body: NewMember) -> MemberView:
    terms = MemberTerms(body.member, body.given("member"))
    return await services.members.add(origin, origin.caller.acting_for(name), terms)


@router.patch("/tenants/{name}/members/{member}")
async def change_member(
    services: TheServices, origin: Origin, name: str, member: MemberName, body: MemberChange
) -> MemberView:
    return await services.members.change(origin, origin.caller.acting_for(name), member, body.given())


@router.post("/tenants/{name}/members/{member}/remove/preview")
async def preview_removal(services: TheServices, caller: AnyCaller, name: str, member: MemberName) -> RemovalPreview:
    """How many keys would end with the member, and which bookings. It changes nothing."""
    return await services.members.preview_removal(caller, caller.acting_for(name), member)


@router.delete("/tenants/{name}/members/{member}")
async def remove_member(
    services: TheServices, origin: Origin, name: str, member: MemberName, confirmation: Confirmation = None
) -> MemberView:
    return await services.members.remove(origin, origin.caller.acting_for(name), member, confirmation)


@router.post("/tenants/{name}/roster/preview", dependencies=[IN_TURN])
async def preview_import(
    gateway: TheGateway, services: TheServices, caller: AnyCaller, name: str, body: RosterImport
) -> RosterPreview:
    """What importing the roster would do, or its refusal. It changes nothing."""
    return await services.members.preview_import(caller, caller.acting_for(name), await _read(gateway, caller, body))


@router.post("/tenants/{name}/roster", dependencies=[IN_TURN])
async def import_roster(
    gateway: TheGateway,
    services: TheServices,
    origin: Origin,
    name: str,
    body: RosterImport,
    confirmation: Confirmation = None,
) -> RosterView:
    tenant = origin.caller.acting_for(name)
    return await services.members.import_roster(origin, tenant, await _read(gateway, origin.caller, body), confirmation)


async def _read(gateway: Gateway, caller: Caller, body: RosterImport) -> Roster:
    """Reads the file in a thread, since a workbook takes long enough for streams to notice."""
    caller.require_admin()
    if caller.tenant:
        await pace(gateway, f"rosters of {caller.tenant}", per_minute=30)
    column, people = await asyncio.to_thread(read_roster, body.file, body.column)
    for_all = body.given("file", "column", "remove_absent")
    return Roster(column, [MemberTerms(one.member, for_all | dict(one.changes)) for one in people], body.remove_absent)
