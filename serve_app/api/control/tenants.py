"""Tenants, their credit and budgets, and keys."""

import re
from decimal import Decimal
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Response
from pydantic import AfterValidator, Field

from cluster.common.errors import Forbidden
from cluster.common.units import Amount, Time, to_nanos
from cluster.config.section import ANY_CASE, Count
from cluster.ledger.views.keys import KeyView, RevocationPreview, RevokedKeyView
from cluster.ledger.views.tenants import TenantView
from cluster.protocol.records import Role
from serve_app.api.control.confirmation import Confirmation
from serve_app.api.control.dependencies import STAFF_ONLY, AnyCaller, Body, Label, Page, TheAsk, TheLedger, flush_usage
from serve_app.api.control.large import IN_TURN, large_response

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

    def given(self) -> dict[str, Any]:
        """Those that the request names, in the ledger's words."""
        terms = {name: getattr(self, name) for name in self.model_fields_set - {"name", "credit"}}
        if "monthly_budget" in terms:
            terms["monthly_nanos"] = _nanos(terms.pop("monthly_budget"))
        return terms


class TenantTerms(_Terms):
    weight: float = Field(default=1, ge=0.01, le=100, strict=True)


class NewTenant(TenantTerms):
    name: Annotated[str, AfterValidator(_tenant_name)]
    credit: Amount | None = Field(default=None, description="With it the tenant is prepaid; without, metered")


class NewCredit(Body):
    amount: Amount


class KeyLimits(_Terms):
    """A null lifts a limit."""

    expires_at: Time | None = None
    models: tuple[str, ...] | None = Field(default=None, min_length=1, max_length=100)
    requests_per_minute: Rate | None = None
    tokens_per_minute: Rate | None = None
    concurrency: Rate | None = Field(default=None, description="Requests that may be running or waiting at once")


class NewKey(KeyLimits):
    name: Annotated[Label, Field(max_length=64)] | None = None


class NewStaffKey(Body):
    role: Annotated[Literal["operator", "reader"], ANY_CASE]
    name: Annotated[Label, Field(max_length=64)] | None = None
    expires_at: Time | None = None


@router.post("/tenants", status_code=201, dependencies=STAFF_ONLY)
async def create_tenant(ledger: TheLedger, ask: TheAsk, body: NewTenant) -> TenantView:
    return await ledger.create_tenant(ask, body.name, _nanos(body.credit), **body.given())


@router.get("/tenants", response_model=Page[TenantView], dependencies=[*STAFF_ONLY, Depends(flush_usage), IN_TURN])
async def list_tenants(ledger: TheLedger) -> Response:
    return large_response(await ledger.tenants_body())


@router.get("/tenants/{name}", dependencies=[Depends(flush_usage)])
async def get_tenant(ledger: TheLedger, caller: AnyCaller, name: str) -> TenantView:
    return await ledger.tenant(caller.acting_for(name))


@router.patch("/tenants/{name}", dependencies=[*STAFF_ONLY, Depends(flush_usage)])
async def change_tenant(ledger: TheLedger, ask: TheAsk, name: str, body: TenantTerms) -> TenantView:
    return await ledger.change_tenant(ask, name, **body.given())


@router.post("/tenants/{name}/credits", status_code=201, dependencies=[*STAFF_ONLY, Depends(flush_usage)])
async def add_credit(ledger: TheLedger, ask: TheAsk, name: str, body: NewCredit) -> TenantView:
    return await ledger.add_credit(ask, name, to_nanos(body.amount))


@router.post("/tenants/{name}/keys", status_code=201)
async def create_key(ledger: TheLedger, ask: TheAsk, name: str, body: NewKey | None = None) -> KeyView:
    body = body or NewKey()
    return await ledger.create_key(ask, ask.caller.acting_for(name), body.name, **body.given())


@router.post("/keys", status_code=201, dependencies=STAFF_ONLY)
async def create_staff_key(ledger: TheLedger, ask: TheAsk, body: NewStaffKey) -> KeyView:
    return await ledger.create_key(ask, None, body.name, body.role, expires_at=body.expires_at)


@router.get("/keys", response_model=Page[KeyView], dependencies=[Depends(flush_usage), IN_TURN])
async def list_keys(
    ledger: TheLedger,
    caller: AnyCaller,
    tenant: str | None = None,
    role: Annotated[Role, ANY_CASE] = "tenant",
    after: str | None = None,
) -> Response:
    if caller.tenant and role != "tenant":
        raise Forbidden("operator_key_required", "A tenant sees only its own keys.")
    return large_response(await ledger.keys_body(caller.scope(tenant), role, caller, after))


@router.patch("/keys/{id}", dependencies=STAFF_ONLY)
async def limit_key(ledger: TheLedger, ask: TheAsk, id: str, body: KeyLimits) -> KeyView:
    return await ledger.limit_key(ask, id, body.given())


@router.post("/keys/{id}/revoke/preview")
async def preview_revocation(
    ledger: TheLedger, caller: AnyCaller, id: str, keep_made: KeepMade = False
) -> RevocationPreview:
    """Which of the keys that it made would end with it, and which would stay. It changes nothing."""
    return await ledger.preview_revocation(caller, id, keep_made=keep_made)


@router.delete("/keys/{id}")
async def revoke_key(
    ledger: TheLedger, ask: TheAsk, id: str, keep_made: KeepMade = False, confirmation: Confirmation = None
) -> RevokedKeyView:
    return await ledger.revoke_key(ask, id, confirmation, keep_made=keep_made)
