"""Tenants, their credit and their keys."""

import re
from typing import Annotated

from fastapi import APIRouter
from pydantic import AfterValidator, Field

from cluster.ledger.views import KeyView, TenantView
from cluster.units import Amount, to_nanos
from serve_app.control.dependencies import OPERATOR_ONLY, AnyCaller, Body, Page, TheAsk, TheLedger

router = APIRouter(tags=["tenants"])


def _tenant_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}", name):
        raise ValueError("use up to 64 ASCII letters, digits and _ . @ -, starting with a letter or digit")
    return name


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must not hold control characters")
    return text


class NewTenant(Body):
    name: Annotated[str, AfterValidator(_tenant_name)]
    credit: Amount | None = Field(default=None, description="With it the tenant is prepaid; without, metered")


class NewCredit(Body):
    amount: Amount


class NewKey(Body):
    name: Annotated[str, Field(max_length=64), AfterValidator(_printable)] | None = None


@router.post("/tenants", status_code=201, dependencies=OPERATOR_ONLY)
async def create_tenant(ledger: TheLedger, ask: TheAsk, body: NewTenant) -> TenantView:
    return await ledger.create_tenant(ask, body.name, None if body.credit is None else to_nanos(body.credit))


@router.get("/tenants", dependencies=OPERATOR_ONLY)
async def list_tenants(ledger: TheLedger) -> Page[TenantView]:
    return Page(data=await ledger.tenants())


@router.post("/tenants/{name}/credits", status_code=201, dependencies=OPERATOR_ONLY)
async def add_credit(ledger: TheLedger, ask: TheAsk, name: str, body: NewCredit) -> TenantView:
    return await ledger.add_credit(ask, name, to_nanos(body.amount))


@router.post("/tenants/{name}/keys", status_code=201, dependencies=OPERATOR_ONLY)
async def create_key(ledger: TheLedger, ask: TheAsk, name: str, body: NewKey | None = None) -> KeyView:
    return await ledger.create_key(ask, name, body.name if body else None)


@router.get("/keys")
async def list_keys(ledger: TheLedger, caller: AnyCaller, tenant: str | None = None) -> Page[KeyView]:
    return Page(data=await ledger.keys(caller.scope(tenant)))


@router.delete("/keys/{id}")
async def revoke_key(ledger: TheLedger, ask: TheAsk, id: str) -> KeyView:
    return await ledger.revoke_key(ask, id)
