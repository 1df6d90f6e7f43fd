"""These views show keys, and what revoking one does."""

from collections.abc import Mapping
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from cluster.config.schema import OidcConfig
from cluster.control.common.accounts import QUOTA_USAGE
from cluster.control.common.confirmations import Preview, code_for
from cluster.control.keys.decisions import Revocation, effective_scope
from cluster.control.keys.records import KEYS, THIS_MONTH, Key, KeyIndex, funds_left
from cluster.ledger.state import LedgerState
from cluster.protocol.callers import OPERATOR, Caller, QuotaKey, month_of
from cluster.protocol.records import Role

KeyState = Literal["active", "revoked", "expired", "no_role", "no_models", "no_funds"]

_ADMIN = "admin"


class KeyView(BaseModel):
    id: str
    tenant: str | None
    role: Role
    name: str | None
    state: KeyState
    state_reason: str | None = Field(description="Why it cannot be used, where its state alone does not say")
    created_by: str | None = Field(
        description="The key that made it. A tenant is told only `operator` for an operator's, and a member `admin`"
    )
    created_by_name: str | None
    maker: str | None = Field(description="The tenant's key that made it. It shares its limits, and ends with it")
    member: str | None = Field(description="Whose key it is. The member's id is then its `maker`")
    subject: str | None = Field(description="Of the person who acts as it, by OpenID Connect")
    created_at: datetime
    revoked_at: datetime | None
    expires_at: datetime | None
    models: list[str] | None = Field(description="Null for all")
    monthly_budget_nanos: int | None
    month_nanos: int = Field(description=f"{THIS_MONTH}, by it and the keys that it made")
    own_month_nanos: int = Field(description="Without the keys that it made, so that these add up")
    requests_per_minute: int | None
    tokens_per_minute: int | None
    concurrency: int | None
    tags: list[str] | None = Field(description="Its requests get these, and those of its maker")
    key: str | None = Field(default=None, description="Shown once, when it is made", exclude_if=lambda key: not key)


class MadeKey(BaseModel):
    id: str
    tenant: str | None
    member: str | None
    role: Role
    name: str | None
    created_by_name: str | None


class MadeKeys(BaseModel):
    """These are the keys that a revoked key made, directly or through others."""

    ended: list[MadeKey] = Field(description="Those that end with it")
    kept: list[MadeKey] = Field(description="Those that go on working")


class RevocationPreview(MadeKeys, Preview):
    pass


class RevokedKeyView(MadeKeys, KeyView):
    pass


class KeyViews:
    """The views show keys as one caller may see them, at one moment."""

    def __init__(
        self, state: LedgerState, caller: Caller, models: Mapping[str, str], oidc: OidcConfig | None, now: datetime
    ) -> None:
        self._state, self._caller, self._models, self._oidc, self._now = state, caller, models, oidc, now
        self._month = month_of(now)

    def of(self, key: Key, secret: str | None = None) -> KeyView:
        quota = self._spending(key.tenant, key.id)
        month_nanos = self._state[QUOTA_USAGE].get(quota, 0)
        expires_at, models = effective_scope(self._state, key, self._models)
        state, reason = self._usability(key)
        creator, made = self._creator(key), self._state[KeyIndex].children.get(key.id, ())
        spent_by_made = sum(self._state[QUOTA_USAGE].get(quota._replace(key=child), 0) for child in made)
        return KeyView(
            **vars(key) | {"expires_at": expires_at, "models": models, "created_by": creator},
            state=state,
            state_reason=reason,
            created_by_name=creator and self._name(creator),
            monthly_budget_nanos=key.monthly_nanos,
            month_nanos=month_nanos,
            own_month_nanos=month_nanos - spent_by_made,
            key=secret,
        )

    def preview(self, key_id: str, outcome: Revocation) -> RevocationPreview:
        code = code_for(key_id, *([key.id for key in keys] for keys in outcome))
        may_see = self._caller.may_see
        ended, kept = ([self._made_key(key) for key in keys if may_see(key.tenant, key.member)] for keys in outcome)
        return RevocationPreview(confirmation=code, ended=ended, kept=kept)

    def _made_key(self, key: Key) -> MadeKey:
        return MadeKey(**vars(key), created_by_name=(creator := self._creator(key)) and self._name(creator))

    def _creator(self, key: Key) -> str | None:
        """Returns the id of the key that made this one, or only its kind if the caller may not see that key."""
        if not (self._caller.tenant and key.created_by):
            return key.created_by
        if not (creator := self._state[KEYS].get(key.created_by)) or not creator.tenant:
            return OPERATOR.key
        return creator.id if self._caller.may_see(creator.tenant, creator.member) else _ADMIN

    def _name(self, key_id: str) -> str | None:
        if key_id in (OPERATOR.key, _ADMIN):
            return "an admin" if key_id == _ADMIN else "the operator"
        if not (key := self._state[KEYS].get(key_id)):
            return "an earlier first key"
        return f"{key.name or key.id}{' (revoked)' if key.revoked_at else ''}"

    def _usability(self, key: Key) -> tuple[KeyState, str | None]:
        """Returns whether a key can be used, and the reason where the state alone does not give it."""
        expires_at, models = effective_scope(self._state, key, self._models)
        if key.revoked_at:
            return "revoked", None
        if expires_at and expires_at <= self._now:
            return "expired", None
        if key.subject and not self._is_granted(key):
            return "no_role", "No grant gives this person this role any more."
        if models is not None and not any(model in self._models for model in models):
            return "no_models", "None of its models is served." if models else "Its maker may use none of its models."
        bounds = {
            "Its budget": self._spending(key.tenant, key.id),
            "Its member's budget" if key.member else "Its maker's budget": self._spending(
                key.tenant, key.maker or key.id
            ),
            "Its tenant's budget": self._spending(key.tenant, ""),
            "Its tenant's credit": QuotaKey("balance", key.tenant or ""),
        }
        for name, quota in bounds.items() if key.tenant else ():
            if (left := funds_left(self._state, quota)) is not None and left <= 0:
                return "no_funds", f"{name} is used up. Only bookings and free models work."
        return "active", None

    def _is_granted(self, key: Key) -> bool:
        """Says whether a person may still have this role.

        Only the identity provider knows a person's groups and other claims, so any grant by those may be theirs.
        """
        grants = self._oidc.grants if self._oidc and self._oidc.issuer == key.issuer else ()
        return any(
            (one.role, one.tenant, bool(one.member_claim)) == (key.role, key.tenant, bool(key.member))
            and (one.groups or one.subject_claim != "sub" or one.names({"sub": key.subject or ""}, ()))
            for one in grants
        )

    def _spending(self, tenant: str | None, key_id: str) -> QuotaKey:
        return QuotaKey("spend", tenant or "", key_id, self._month)
