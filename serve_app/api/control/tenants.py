"""These routes manage tenants, their credit and budgets, and keys."""

import re
from decimal import Decimal
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Response
from pydantic import AfterValidator, Field

from cluster.common.errors import Forbidden
from cluster.common.units import Amount, Duration, Time, to_nanos
from cluster.config.section import ANY_CASE, Count
from cluster.control.archive import ArchivePreview
from cluster.control.keys.views import KeyView, RevocationPreview, RevokedKeyView
from cluster.control.tenants import TenantView
from cluster.protocol.records import Role
from serve_app.api.control.dependencies import (
    IN_TURN,
    STAFF_ONLY,
    AnyCaller,
    Body,
    Confirmation,
    Label,
    MemberName,
    Origin,
    Page,
    TheServices,
    flush_usage,
    large_response,
)
from serve_app.common.labels import MOST_TAGS, read_tags

router = APIRouter(tags=["tenants"])


def _tenant_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}", name):
        raise ValueError("use up to 64 ASCII letters, digits and _ . @ -, starting with a letter or digit")
    return name


def _nanos(amount: Decimal | None) -> int | None:
    return None if amount is None else to_nanos(amount)


Rate = Annotated[Count, Field(ge=1, le=10**12)]
KeepMade = Annotated[bool, Query(description="Keep the operators' and readers' keys that an operator's key made")]


class _Terms(Body):
    monthly_budget: Amount | None = Field(default=None, description="For each calendar month, in UTC; null for none")
    models: tuple[str, ...] | None = Field(default=None, min_length=1, max_length=100, description="Null for all")

    def given(self, *besides: str) -> dict[str, Any]:
        """Returns the terms that the request names, under the names that the ledger has for them."""
        terms = {name: getattr(self, name) for name in self.model_fields_set - set(besides)}
        if "monthly_budget" in terms:
            terms["monthly_nanos"] = _nanos(terms.pop("monthly_budget"))
        return terms


class TenantSettings(_Terms):
    weight: float = Field(default=1, ge=0.01, le=100, strict=True)
    keep_in_cluster: bool = Field(default=False, strict=True, description="Its prompts go to no outside provider")
    untrusted_hosts: bool = Field(default=False, strict=True, description="Untrusted hosts may read its prompts")
    cost_centre: Annotated[Label, Field(min_length=1, max_length=64)] | None = None
    furthest_start: Duration | None = Field(default=None, description="These four replace the capacity profile's")
    longest_booking: Duration | None = None
    gpus_at_once: Count | None = Field(default=None, ge=0, le=1_000_000)
    gpu_hours_per_week: Amount | None = None


class NewTenant(TenantSettings):
    name: Annotated[str, AfterValidator(_tenant_name)]
    credit: Amount | None = Field(default=None, description="With it the tenant is prepaid; without, metered")


class NewCredit(Body):
    amount: Amount


class KeyLimits(_Terms):
    """A null lifts a limit."""

    expires_at: Time | None = None
    requests_per_minute: Rate | None = None
    tokens_per_minute: Rate | None = None
    concurrency: Rate | None = Field(default=None, description="Requests that may be running or waiting at once")
    tags: Annotated[tuple[Label, ...], AfterValidator(lambda tags: read_tags(tags) or None)] | None = Field(
        default=None, description=f"Each of its requests gets these, which may be {MOST_TAGS}"
    )


class NewKey(KeyLimits):
    member: MemberName | None = Field(default=None, description="Whose key it is to be, if an admin asks")
    name: Annotated[Label, Field(max_length=64)] | None = None


class NewStaffKey(Body):
    role: Annotated[Literal["operator", "reader"], ANY_CASE]
    name: Annotated[Label, Field(max_length=64)] | None = None
    expires_at: Time | None = None


@router.post("/tenants", status_code=201, dependencies=STAFF_ONLY)
async def create_tenant(services: TheServices, origin: Origin, body: NewTenant) -> TenantView:
    return await services.tenants.create(origin, body.name, _nanos(body.credit), **body.given("name", "credit"))


@router.get("/tenants", response_model=Page[TenantView], dependencies=[*STAFF_ONLY, Depends(flush_usage), IN_TURN])
async def list_tenants(services: TheServices) -> Response:
    return large_response(await services.reports.tenants_body())


@router.get("/tenants/{name}", dependencies=[Depends(flush_usage)])
async def get_tenant(services: TheServices, caller: AnyCaller, name: str) -> TenantView:
    return await services.tenants.get(caller.acting_for(name, for_members=True), caller.only_member)


@router.patch("/tenants/{name}", dependencies=[Depends(flush_usage)])
async def change_tenant(services: TheServices, origin: Origin, name: str, body: TenantSettings) -> TenantView:
    """A tenant's admin may set `untrusted_hosts`, since that is the tenant's consent. The rest is the operator's."""
    if origin.caller.tenant and body.model_fields_set != {"untrusted_hosts"}:
        raise Forbidden("operator_key_required", "A tenant's key may change only untrusted_hosts.")
    origin.caller.require_admin()
    return await services.tenants.change(origin, origin.caller.acting_for(name), **body.given())


@router.post("/tenants/{name}/archive/preview", dependencies=[*STAFF_ONLY, Depends(flush_usage)])
async def preview_archiving(services: TheServices, caller: AnyCaller, name: str) -> ArchivePreview:
    """Which keys, sign-ins, feeds and bookings archiving it would end. It changes nothing."""
    return await services.archive.preview(caller, name)


@router.post("/tenants/{name}/archive", dependencies=STAFF_ONLY)
async def archive(services: TheServices, origin: Origin, name: str, confirmation: Confirmation = None) -> TenantView:
    await services.archive.archive(origin, name, confirmation)
    return await services.tenants.get(name)


@router.delete("/tenants/{name}/archive", dependencies=STAFF_ONLY)
async def restore(services: TheServices, origin: Origin, name: str) -> TenantView:
    """It can have keys and bookings again. Those that ended stay so."""
    await services.archive.restore(origin, name)
    return await services.tenants.get(name)


@router.post("/tenants/{name}/credits", status_code=201, dependencies=[*STAFF_ONLY, Depends(flush_usage)])
async def add_credit(services: TheServices, origin: Origin, name: str, body: NewCredit) -> TenantView:
    return await services.tenants.add_credit(origin, name, to_nanos(body.amount))


@router.post("/tenants/{name}/keys", status_code=201)
async def create_key(services: TheServices, origin: Origin, name: str, body: NewKey | None = None) -> KeyView:
    body = body or NewKey()
    tenant = origin.caller.acting_for(name, for_members=True)
    return await services.keys.create(origin, tenant, body.name, **body.given("name"))


@router.post("/keys", status_code=201, dependencies=STAFF_ONLY)
async def create_staff_key(services: TheServices, origin: Origin, body: NewStaffKey) -> KeyView:
    return await services.keys.create(origin, None, body.name, body.role, expires_at=body.expires_at)


@router.get("/keys", response_model=Page[KeyView], dependencies=[Depends(flush_usage), IN_TURN])
async def list_keys(
    services: TheServices,
    caller: AnyCaller,
    tenant: str | None = None,
    role: Annotated[Role, ANY_CASE] = "tenant",
    after: str | None = None,
) -> Response:
    if caller.tenant and role != "tenant":
        raise Forbidden("operator_key_required", "A tenant sees only its own keys.")
    return large_response(await services.keys.page_body(caller.scope(tenant, for_members=True), role, caller, after))


@router.patch("/keys/{id}", dependencies=STAFF_ONLY)
async def limit_key(services: TheServices, origin: Origin, id: str, body: KeyLimits) -> KeyView:
    return await services.keys.set_limits(origin, id, body.given())


@router.post("/keys/{id}/revoke/preview")
async def preview_revocation(
    services: TheServices, caller: AnyCaller, id: str, keep_made: KeepMade = False
) -> RevocationPreview:
    """Which of the keys that it made would end with it, and which would stay. It changes nothing."""
    return await services.keys.preview_revocation(caller, id, keep_made=keep_made)


@router.delete("/keys/{id}")
async def revoke_key(
    services: TheServices, origin: Origin, id: str, keep_made: KeepMade = False, confirmation: Confirmation = None
) -> RevokedKeyView:
    return await services.keys.revoke(origin, id, confirmation, keep_made=keep_made)
