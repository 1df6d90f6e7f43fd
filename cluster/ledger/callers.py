"""Who is asking. Keys are random enough that a plain hash keeps them safe, and is quick to check."""

import hashlib
import secrets
from dataclasses import dataclass

from cluster.errors import Forbidden, Invalid


@dataclass(frozen=True)
class Caller:
    key: str
    """The key's id."""
    tenant: str | None = None
    """None for the operator."""
    prepaid: bool = False

    def may_see(self, tenant: str) -> bool:
        return self.tenant in (None, tenant)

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


@dataclass(frozen=True)
class Ask:
    """A request for a change. Two with one idempotency key are the same request."""

    caller: Caller
    idempotency_sha256: str | None = None
    request_sha256: str = ""


def new_secret() -> str:
    return f"sk-slotbook-{secrets.token_hex(24)}"


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(8)}"


def sha256(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()
