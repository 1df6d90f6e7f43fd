"""These views show members, and what removing them or importing a roster does."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from cluster.control.bookings.views import CancellationView
from cluster.control.common.accounts import QUOTA_USAGE
from cluster.control.keys.records import THIS_MONTH, Key, KeyIndex
from cluster.control.members.terms import MemberRole
from cluster.ledger.state import LedgerState
from cluster.protocol.callers import QuotaKey, month_of


class MemberView(BaseModel):
    id: str = Field(description="A booking whose `keys` name it serves all the member's keys")
    tenant: str
    member: str
    name: str | None
    role: MemberRole
    may_book: bool
    state: Literal["active", "expired", "removed"]
    keys: int = Field(description="How many of the member's keys are not revoked")
    created_at: datetime
    expires_at: datetime | None
    models: list[str] | None = Field(description="Null for all")
    monthly_budget_nanos: int | None
    month_nanos: int = Field(description=f"{THIS_MONTH}, by all the member's keys")
    requests_per_minute: int | None
    tokens_per_minute: int | None
    concurrency: int | None
    tags: list[str] | None
    key: str | None = Field(default=None, description="Shown once, when it is made", exclude_if=lambda key: not key)


class RemovalPreview(CancellationView):
    keys: int = Field(description="How many keys end")


class RosterPreview(RemovalPreview):
    column: str = Field(description="The heading of the column that names the members")
    added: list[str]
    changed: dict[str, list[str]] = Field(description="Each member who changes, with the fields that do")
    unchanged: int
    admins: list[str] = Field(description="Those who become admins")
    absent: list[str] = Field(description="The members whom the roster lacks, but for admins")
    removed: list[str] = Field(description="The same, with `remove_absent`")


class RosterView(RosterPreview):
    keys_csv: str | None = Field(description="The keys of those who were added, shown once. Null if there are none")


def member_view(state: LedgerState, member: Key, now: datetime, secret: str | None = None) -> MemberView:
    has_expired = member.expires_at and member.expires_at <= now
    return MemberView(
        **vars(member) | {"role": "admin" if member.is_admin else "member"},
        state="removed" if member.revoked_at else "expired" if has_expired else "active",
        keys=sum(not key.revoked_at for key in state[KeyIndex].children[member.id].values()),
        monthly_budget_nanos=member.monthly_nanos,
        month_nanos=state[QUOTA_USAGE].get(QuotaKey("spend", member.tenant or "", member.id, month_of(now)), 0),
        key=secret,
    )


def changed_fields(old: MemberView, new: MemberView) -> list[str]:
    return [name.removesuffix("_nanos") for name, value in new if value != getattr(old, name) and name != "state"]
