"""Who is asking. Keys are random enough that a plain hash keeps them safe, and is quick to check."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from cluster.common.errors import Forbidden, Invalid, Unauthenticated
from cluster.common.units import format_time
from cluster.protocol.records import Role

WRONG_KEY = ("invalid_api_key", "This key is wrong or was revoked. Ask the operator for a new one.")
NO_FEED = ("feed_not_found", "This address is wrong or was revoked. Make a new one in the console.")


class QuotaKey(NamedTuple):
    kind: Literal["balance", "spend", "gpu_time", "engine_starts"]
    tenant: str = ""
    key: str = ""
    """For what one key has spent."""
    period: str = ""
    """The month of spending, the Monday of GPU time, or the hour of engine starts."""

    def describe(self) -> str:
        """For a balance or a budget."""
        if self.kind == "balance":
            return f"the balance of {self.tenant}"
        return f"the budget of {f'key {self.key}' if self.key else self.tenant} for {self.period}"


def month_of(at: datetime) -> str:
    return f"{at.astimezone(UTC):%Y-%m}"


def spend_quotas(tenant: str, key: str, month: str) -> tuple[QuotaKey, QuotaKey]:
    return QuotaKey("spend", tenant, "", month), QuotaKey("spend", tenant, key, month)


class RateLimits(NamedTuple):
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrency: int | None = None


@dataclass(frozen=True)
class Caller:
    key: str
    """The key's id."""
    tenant: str | None = None
    """None for an operator or a reader."""
    is_reader: bool = False
    expires_at: datetime | None = None
    models: frozenset[str] | None = None
    prepaid: bool = False
    tenant_has_budget: bool = False
    has_budget: bool = False
    weight: float = 1
    """Its tenant's."""
    rate_limits: Mapping[str, RateLimits] = field(default_factory=dict, hash=False)
    """By the key that they are of: this one, its maker, or both."""
    parent: "Caller | None" = None
    is_person: bool = False
    name: str | None = field(default=None, compare=False)

    @property
    def role(self) -> Role:
        return "tenant" if self.tenant else "reader" if self.is_reader else "operator"

    @property
    def is_restricted(self) -> bool:
        """Whether it is a tenant's key with any limit, one that a tenant made, or a person's."""
        is_limited = self.expires_at or self.models is not None or self.has_budget or self.rate_limits
        return bool(self.tenant and (is_limited or self.parent or self.is_person))

    def may_see(self, tenant: str | None) -> bool:
        return self.tenant in (None, tenant)

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models

    def require_model(self, model: str) -> None:
        if not self.may_use(model):
            raise self.wrong_model()

    def wrong_model(self) -> Forbidden:
        allowed = ", ".join(sorted(self.models or ())) or "models that its maker may not"
        return Forbidden("model_not_allowed", f"This key may use only {allowed}.", param="model")

    def require_own(self, owner_keys: Collection[str], deed: str) -> None:
        """Keeps a restricted key from spending or spoiling what belongs to other keys of its tenant."""
        if self.is_restricted and self.key not in owner_keys:
            raise Forbidden("wrong_key", f"This key can {deed}. Use the tenant's key that has no limits.")

    def bounds(self, at: datetime) -> list[QuotaKey]:
        """The balance and budgets that its spot requests must stay within."""
        of_tenant, of_key = spend_quotas(self.tenant or "", self.key, month_of(at))
        bounds = {
            QuotaKey("balance", of_tenant.tenant): self.prepaid,
            of_tenant: self.tenant_has_budget,
            of_key: self.has_budget,
        }
        if self.parent:
            bounds[of_key._replace(key=self.parent.key)] = self.parent.has_budget
        return [tally for tally, applies in bounds.items() if applies]

    def scope(self, named: str | None) -> str | None:
        """Whose things a request covers: a tenant's own, or for the operator those named, or everyone's."""
        if named is not None and not self.may_see(named):
            raise Forbidden("wrong_tenant", f"This key belongs to {self.tenant}, not to {named}.", param="tenant")
        return self.tenant or named

    def acting_for(self, named: str | None) -> str:
        if (tenant := self.scope(named)) is None:
            raise Invalid(
                "tenant_required",
                "The operator acts for a tenant: say which, with --tenant or `tenant`.",
                param="tenant",
            )
        return tenant


OPERATOR = Caller("operator")


class Person(NamedTuple):
    """As an identity provider vouches for them."""

    subject: str
    name: str
    groups: tuple[str, ...]


class SignIn(NamedTuple):
    caller: Caller
    expires_at: datetime


@dataclass(frozen=True)
class BootInfo:
    """One start of Slotbook. It outlasts restarts of the ledger alone."""

    id: str
    operator_sha256: str | None = None
    """Of the operator's key, if one was given."""
    local_sha256: str | None = None
    """Of the key by which commands on this machine act as the operator. It is never recorded."""
    node: str | None = None
    """The ledger's."""
    secret: bytes = field(default_factory=secrets.token_bytes, repr=False)
    dashboard: str | None = None
    """The URL of Ray's, as the head reaches it."""


@dataclass(frozen=True)
class ChangeContext:
    """A request for a change. Two with one idempotency key are the same request."""

    caller: Caller
    idempotency_sha256: str | None = None
    request_sha256: str = ""


def require_unexpired(expires_at: datetime | None, now: datetime) -> None:
    if expires_at and expires_at <= now:
        message = f"This key expired at {format_time(expires_at)}. Ask the operator for a new one."
        raise Unauthenticated("expired_api_key", message)
