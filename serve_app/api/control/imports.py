"""These routes take over another gateway's tenants and keys."""

from typing import Annotated, Self

from fastapi import APIRouter
from pydantic import Field, model_validator

from cluster.common.units import to_nanos
from cluster.control.imports import ImportedKey, ImportedTenant, ImportPreview, ImportView
from cluster.control.members.terms import MemberTerms
from serve_app.api.control.dependencies import STAFF_ONLY, AnyCaller, Body, Confirmation, Label, Origin, TheServices
from serve_app.api.control.members import NewMember
from serve_app.api.control.tenants import KeyLimits, NewTenant

router = APIRouter(tags=["tenants"], dependencies=STAFF_ONLY)


def imported_tenant(tenant: NewTenant) -> ImportedTenant:
    credit_nanos = None if tenant.credit is None else to_nanos(tenant.credit)
    return ImportedTenant(tenant.name, credit_nanos, tenant.given("name", "credit"))


class HashedKey(KeyLimits):
    name: Annotated[Label, Field(max_length=64)] | None = None
    tenant: Annotated[str, Field(max_length=64)]
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] = Field(description="Of the key's secret")
    blocked: bool = Field(default=False, strict=True, description="It is not made, and is revoked if it exists")
    member: NewMember | None = Field(default=None, description="Whose key it is. One who is new gets these terms")

    def item(self) -> ImportedKey:
        member = MemberTerms(self.member.member, self.member.given("member")) if self.member else None
        limits = self.given("tenant", "sha256", "blocked", "name", "member")
        return ImportedKey(self.tenant, self.sha256, self.name, self.blocked, limits, member)


class Import(Body):
    """A list of `models` may have `*` in a name, and keeps only those that are served."""

    tenants: tuple[NewTenant, ...] = Field(default=(), max_length=100)
    keys: tuple[HashedKey, ...] = Field(default=(), max_length=100)

    @model_validator(mode="after")
    def _each_key_once(self) -> Self:
        if len({key.sha256 for key in self.keys}) < len(self.keys):
            raise ValueError("two keys have the same `sha256`")
        return self

    def items(self) -> tuple[list[ImportedTenant], list[ImportedKey]]:
        return list(map(imported_tenant, self.tenants)), [key.item() for key in self.keys]


@router.post("/imports/preview")
async def preview_import(services: TheServices, caller: AnyCaller, body: Import) -> ImportPreview:
    return await services.imports.preview(caller, *body.items())


@router.post("/imports")
async def import_keys(
    services: TheServices, origin: Origin, body: Import, confirmation: Confirmation = None
) -> ImportView:
    """Adds the tenants and keys that are missing, and leaves the others as they are."""
    return await services.imports.apply(origin, *body.items(), confirmation)
