"""A tenant is a team that books and pays. It is prepaid or metered, and the operator gives it its settings."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, replace
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from cluster.common.errors import Conflict, Invalid, NotFound
from cluster.common.units import LARGEST_NANOS, Amount, Duration, format_nanos
from cluster.control import feeds
from cluster.control.common import accounts
from cluster.control.common.accounts import ACCOUNTS, QUOTA_USAGE, TENANTS, Tenant, find_tenant, open_tenant
from cluster.control.common.service import Service
from cluster.control.keys.records import KEYS, THIS_MONTH, funds_left
from cluster.ledger.schema import AuditedValues, Feature, Summary
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.callers import ChangeContext, QuotaKey, member_id, month_of
from cluster.protocol.records import Stored

# Records


class TenantCreated(Stored):
    type: Literal["tenant_created"] = "tenant_created"
    tenant: str
    prepaid: bool


class CreditAdded(Stored):
    type: Literal["credit_added"] = "credit_added"
    tenant: str
    nanos: int


class TenantChanged(Stored):
    """All of a tenant's settings are given each time. `Tenant` has each of them under the same name."""

    type: Literal["tenant_changed"] = "tenant_changed"
    tenant: str
    monthly_nanos: int | None = None
    weight: float = 1
    models: tuple[str, ...] | None = None
    keep_in_cluster: bool = False
    cost_centre: str | None = None
    furthest_start: Duration | None = None
    longest_booking: Duration | None = None
    gpus_at_once: int | None = None
    gpu_hours_per_week: Amount | None = None
    untrusted_hosts: bool = False


class TenantArchived(Stored):
    """A tenant is archived, or is restored. The events that end its keys and bookings come before this one."""

    type: Literal["tenant_archived"] = "tenant_archived"
    tenant: str
    is_archived: bool = True


class BudgetSet(Stored):
    """Releases before 0.4 wrote this and `WeightSet` in place of `TenantChanged`."""

    type: Literal["budget_set"] = "budget_set"
    tenant: str
    monthly_nanos: int | None


class WeightSet(Stored):
    type: Literal["weight_set"] = "weight_set"
    tenant: str
    weight: float


TenantEvent = TenantCreated | CreditAdded | TenantArchived | TenantChanged | BudgetSet | WeightSet


def _settings_in(event: Stored) -> dict[str, Any]:
    return {name: value for name, value in event if name not in ("type", "tenant")}


def _apply(state: LedgerState, event: TenantEvent, at: datetime, author: str) -> None:
    tenants, name = state[TENANTS], event.tenant
    match event:
        case TenantCreated():
            tenants.put(name, Tenant(name, event.prepaid, at))
        case CreditAdded():
            accounts.transfer(state, name, "credit", "available", event.nanos)
        case TenantArchived():
            tenants.put(name, replace(tenants[name], archived_at=at if event.is_archived else None))
        case TenantChanged() | BudgetSet() | WeightSet():
            tenants.put(name, replace(tenants[name], **_settings_in(event)))


def _summarize(event: TenantEvent, *_: object) -> Summary:
    match event:
        case TenantCreated():
            return event.tenant, f"Created the {'prepaid' if event.prepaid else 'metered'} tenant {event.tenant}"
        case CreditAdded():
            return event.tenant, f"Added {format_nanos(event.nanos)} to the credit of {event.tenant}"
        case TenantArchived():
            return event.tenant, f"{'Archived' if event.is_archived else 'Restored'} the tenant {event.tenant}"
        case TenantChanged() | BudgetSet() | WeightSet():
            return event.tenant, f"Changed the tenant {event.tenant}"


def _audited_values(event: TenantEvent) -> AuditedValues | None:
    if not isinstance(event, TenantChanged | BudgetSet | WeightSet):
        return None
    initial, new = (
        one.model_dump(mode="json", exclude={"type", "tenant"}) for one in (TenantChanged(tenant=event.tenant), event)
    )
    if "monthly_nanos" in new:
        new["monthly_budget_nanos"] = new.pop("monthly_nanos")
    return AuditedValues(f"tenant {event.tenant}", new, initial)


FEATURE = Feature(TenantEvent, _apply, [TENANTS, ACCOUNTS, QUOTA_USAGE], _summarize, audited_values=_audited_values)

# Decisions


def create_tenant(state: LedgerState, name: str, credit_nanos: int | None) -> Events:
    """Creates a tenant, which is prepaid if it is given any credit, even 0, and metered otherwise."""
    if name in state[TENANTS]:
        raise Conflict("tenant_exists", f"A tenant named {name!r} exists already.", param="name")
    yield TenantCreated(tenant=name, prepaid=credit_nanos is not None)
    if credit_nanos:
        yield CreditAdded(tenant=name, nanos=credit_nanos)


def add_credit(state: LedgerState, name: str, nanos: int) -> Events:
    if not open_tenant(state, name).prepaid:
        raise Conflict("not_prepaid", f"Tenant {name} is metered, so it has no balance to add to.")
    if not 0 < nanos <= LARGEST_NANOS + accounts.account_nanos(state, name, "credit"):
        message = f"Add more than 0, and in all no more than {format_nanos(LARGEST_NANOS)}."
        raise Invalid("invalid_amount", message, param="amount")
    yield CreditAdded(tenant=name, nanos=nanos)


def change_tenant(state: LedgerState, name: str, changes: Mapping[str, Any], models: Collection[str]) -> Events:
    """Changes a tenant's settings. Those that `changes` does not name stay as they are."""
    tenant = find_tenant(state, name)
    for model in changes.get("models") or ():
        if model not in models:
            raise NotFound.model(model, models)
    settings = {setting: getattr(tenant, setting) for setting in _settings_in(TenantChanged(tenant=name))}
    if (changed := settings | dict(changes))["keep_in_cluster"]:
        if changes.get("untrusted_hosts"):
            message = f"The prompts of {name} must stay in the cluster. Only the operator can lift keep_in_cluster."
            raise Conflict("outside_cluster", message, param="untrusted_hosts")
        changed["untrusted_hosts"] = False
    if changed != settings:
        yield TenantChanged(tenant=name, **changed)


def recreate_missing(state: LedgerState, names: Iterable[str]) -> Events:
    """Creates those of these tenants that a restored or repaired ledger lacks."""
    for name in sorted(set(names) - state[TENANTS].keys()):
        yield TenantCreated(tenant=name, prepaid=True)  # A prepaid tenant cannot run up a bill.


# Views


class TenantView(BaseModel):
    name: str
    prepaid: bool
    balance_nanos: int | None = Field(description="Credit less charges so far; null for a metered tenant")
    available_nanos: int | None = Field(description="What will be left once its bookings have run")
    monthly_budget_nanos: int | None
    month_nanos: int = Field(description=THIS_MONTH)
    weight: float = Field(description="Its share of the tokens when spot requests queue, beside other tenants' weights")
    models: list[str] | None = Field(description="The only models that it may use; null for all")
    keep_in_cluster: bool = Field(description="Whether its prompts are kept from outside providers")
    untrusted_hosts: bool = Field(description="Whether it has opted in to hosts that are not trusted")
    cost_centre: str | None
    furthest_start: Duration | None = Field(description="This and the next three replace the capacity profile's")
    longest_booking: Duration | None
    gpus_at_once: int | None
    gpu_hours_per_week: Amount | None
    has_feed: bool = Field(description="Whether an address gives its bookings to calendar applications")
    feed_owner_keys: list[str] = Field(description="The tenant's key that made that address, and that key's maker")
    created_at: datetime
    archived_at: datetime | None


def tenant_view(state: LedgerState, tenant: Tenant, now: datetime, member: str | None = None) -> TenantView:
    """Shows a tenant. A member is shown their own budget, spending and feed in place of the tenant's."""
    own = state[KEYS][member_id(tenant.name, member)] if member else None
    feed, has_balance = feeds.feed_name(tenant.name, member), tenant.prepaid and not member
    return TenantView(
        **asdict(tenant),
        balance_nanos=accounts.balance_of(state, tenant.name, now) if has_balance else None,
        available_nanos=funds_left(state, QuotaKey("balance", tenant.name)) if has_balance else None,
        has_feed=feeds.working_feed(state, feed, now) is not None,
        feed_owner_keys=list(feeds.feed_owner_keys(state, feed)),
        monthly_budget_nanos=(own or tenant).monthly_nanos,
        month_nanos=state[QUOTA_USAGE].get(QuotaKey("spend", tenant.name, own.id if own else "", month_of(now)), 0),
    )


# Service


class TenantService(Service):
    async def create(self, origin: ChangeContext, name: str, credit_nanos: int | None, **settings: Any) -> TenantView:
        def decide(state: LedgerState, now: datetime) -> Events:
            yield from create_tenant(state, name, credit_nanos)
            yield from change_tenant(state, name, settings, self.context.model_names)

        await self.context.change(origin, name, decide)
        return await self.get(name)

    async def add_credit(self, origin: ChangeContext, name: str, nanos: int) -> TenantView:
        await self.context.change(origin, name, lambda state, now: add_credit(state, name, nanos))
        return await self.get(name)

    async def change(self, origin: ChangeContext, name: str, **changes: Any) -> TenantView:
        models = self.context.model_names
        await self.context.change(origin, name, lambda state, now: change_tenant(state, name, changes, models))
        async with self.context.leases.recalled(name):  # The gateways' leases were cut from the old budget.
            return await self.get(name)

    async def get(self, name: str, member: str | None = None) -> TenantView:
        return tenant_view(self.state, find_tenant(self.state, name), self.context.clock(), member)
