"""Says who is asking, what they may do, and which quotas and rate limits apply to them.

Each gateway has a `Keyring` with a `Caller` for every working key, so it can authenticate and authorise a request
without calling an actor.
"""

import hashlib
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import TypeAdapter

from cluster.common.errors import Forbidden, Invalid, Unauthenticated
from cluster.common.units import format_time
from cluster.protocol.changes import Tables
from cluster.protocol.records import Role

V = TypeVar("V")

WRONG_KEY = ("invalid_api_key", "This key is wrong or was revoked. Ask the operator for a new one.")
"""The code and the message of the refusal of an unknown key."""
NO_FEED = ("feed_not_found", "This address is wrong or was revoked. Make a new one in the console.")
"""The code and the message of the refusal of an unknown calendar feed."""


def sha256(secret: str) -> str:
    """Returns the hexadecimal digest under which a secret is stored and looked up.

    Keys are random enough that a plain SHA-256 keeps them safe, and a plain hash is quick to check on every request.
    """
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()


def member_id(tenant: str, member: str) -> str:
    """Returns the id of a member, which stands wherever a parent key's id does."""
    return f"{tenant}/{member}"


class QuotaKey(NamedTuple):
    """Names one running total that a limit applies to: a balance, a month's spending, GPU time or engine starts."""

    kind: Literal["balance", "spend", "gpu_time", "engine_starts"]
    tenant: str = ""
    key: str = ""
    """With a key, the total is what that one key has spent, rather than its whole tenant."""
    period: str = ""
    """The month for spending, the week's Monday for GPU time, and the hour for engine starts."""

    def describe(self) -> str:
        """Names a balance or a budget for a message to a user."""
        if self.kind == "balance":
            return f"the balance of {self.tenant}"
        is_of_a_key = self.key and not self.key.startswith(member_id(self.tenant, ""))
        return f"the budget of {f'key {self.key}' if is_of_a_key else self.key or self.tenant} for {self.period}"


def month_of(at: datetime) -> str:
    """Returns the month in UTC, written as a `QuotaKey`'s period."""
    return f"{at.astimezone(UTC):%Y-%m}"


def spend_quotas(tenant: str, key: str, month: str) -> tuple[QuotaKey, QuotaKey]:
    """Returns the two totals that a charge counts toward: the tenant's for the month, and the key's."""
    return QuotaKey("spend", tenant, "", month), QuotaKey("spend", tenant, key, month)


class RateLimits(NamedTuple):
    """The rate limits of one key. None means that there is no limit."""

    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrency: int | None = None


class TenantTerms(NamedTuple):
    """A tenant's settings decide these fields of its keys' callers, which `Caller` documents."""

    prepaid: bool = False
    tenant_has_budget: bool = False
    weight: float = 1
    tenant_models: frozenset[str] | None = None
    keep_in_cluster: bool = False
    outside_models: frozenset[str] = frozenset()
    untrusted_hosts: bool = False


@dataclass(frozen=True)
class Caller:
    """An authenticated key, with everything that a gateway needs in order to authorise its requests."""

    key: str
    """The key's id, never its secret."""
    tenant: str | None = None
    """The tenant that owns the key, or None for an operator or a reader."""
    is_reader: bool = False
    expires_at: datetime | None = None
    models: frozenset[str] | None = None
    """The key may use only these models. None allows all of them."""
    prepaid: bool = False
    tenant_has_budget: bool = False
    has_budget: bool = False
    """The key has a monthly budget of its own."""
    weight: float = 1
    """The tenant's weight in the fair sharing of spot capacity."""
    rate_limits: Mapping[str, RateLimits] = field(default_factory=dict, hash=False)
    """Maps key ids to rate limits. A request is held to those of its own key and of the parent key."""
    parent: "Caller | None" = None
    """If a tenant's key made this one, that is its parent. Their limits and budget are shared."""
    is_person: bool = False
    """The caller signed in through the identity provider."""
    name: str | None = field(default=None, compare=False)
    tags: tuple[str, ...] = ()
    """Each of the key's requests gets these tags, which include its parent's."""
    tenant_models: frozenset[str] | None = None
    """The tenant may use only these models, whatever its keys say. None allows all of them."""
    keep_in_cluster: bool = False
    """The tenant's prompts go to no outside provider."""
    outside_models: frozenset[str] = frozenset()
    """`keep_in_cluster` keeps the tenant from these models, which only outside providers serve."""
    member: str | None = None
    """The key belongs to this member of its tenant. The member's limits are then those of `parent`."""
    is_admin: bool = False
    """That member is an admin."""
    may_book: bool = True
    acts_as_member: bool = False
    """The key is a member's and has no limit of its own, so it may do all that the member may."""
    untrusted_hosts: bool = False
    """The tenant has opted in to hosts that are not trusted."""

    def under(self, terms: TenantTerms) -> "Caller":
        return replace(self, parent=self.parent and self.parent.under(terms), **terms._asdict())

    @property
    def role(self) -> Role:
        return "tenant" if self.tenant else "reader" if self.is_reader else "operator"

    @property
    def is_restricted(self) -> bool:
        """Says whether this is a tenant's key that may change only what is its own.

        An admin's key may change more, and so may a key with no member, no limit, no parent and no person.
        """
        if self.member:
            return not (self.is_admin and self.acts_as_member)
        is_limited = self.expires_at or self.models is not None or self.has_budget or self.rate_limits
        return bool(self.tenant and (is_limited or self.parent or self.is_person))

    @property
    def only_member(self) -> str | None:
        """Returns the member to whose things the caller is confined. An admin is not confined."""
        return None if self.is_admin else self.member

    @property
    def acts_as(self) -> str:
        """Returns the id whose things are the caller's own: its member's if it acts as that, or else its key's."""
        return self.parent.key if self.parent and self.acts_as_member else self.key

    def may_see(self, tenant: str | None, member: str | None = None) -> bool:
        """Says whether the caller may see a thing of that tenant and member. Operators and readers see everyone's."""
        return self.tenant in (None, tenant) and self.only_member in (None, member)

    def require_admin(self) -> None:
        if self.is_restricted:
            message = f"Only an admin of {self.tenant} may do this, with a key that has no limits of its own."
            raise Forbidden("admin_required", message)

    def require_booking(self) -> None:
        if not self.may_book:
            raise Forbidden("booking_not_allowed", f"{self.member} may not book. Ask an admin of {self.tenant}.")

    @property
    def may_use_any_model(self) -> bool:
        return self.models is None and self.tenant_models is None

    def require_any_model(self) -> None:
        """Refuses bare GPUs to a caller who is kept to some models, since any model could be run on them."""
        if not self.may_use_any_model:
            whose = self.tenant if self.models is None else "This key"
            message = f"{whose} may use only some models, so it cannot book bare GPUs. The operator can book them."
            raise Forbidden("booking_not_allowed", message)

    def may_use(self, model: str) -> bool:
        return (
            (self.models is None or model in self.models)
            and (self.tenant_models is None or model in self.tenant_models)
            and model not in self.outside_models
        )

    def require_model(self, model: str) -> None:
        if not self.may_use(model):
            raise self.wrong_model(model)

    def wrong_model(self, model: str) -> Forbidden:
        if model in self.outside_models:
            return outside_cluster(f"Only outside providers serve {model}")
        usable = filter(self.may_use, self.models or self.tenant_models or ())
        allowed = ", ".join(sorted(usable)) or "models that its maker or its tenant may not"
        whose = self.tenant if self.models is None else "This key"
        return Forbidden("model_not_allowed", f"{whose} may use only {allowed}.", param="model")

    def require_own(self, owner_keys: Collection[str], restriction: str) -> None:
        """Keeps a restricted key from spending or spoiling what belongs to other keys of its tenant.

        `restriction` completes the refusal's sentence "This key can ...".
        """
        if self.is_restricted and self.acts_as not in owner_keys:
            raise Forbidden("wrong_key", f"This key can {restriction}. Use the tenant's key that has no limits.")

    def bounds(self, at: datetime) -> list[QuotaKey]:
        """Returns the balance and the budgets that the caller's spot requests must stay within at that time."""
        tenant, budgets = self.tenant or "", [""] if self.tenant_has_budget else []
        budgets += [owner.key for owner in (self, self.parent) if owner and owner.has_budget]
        balance = [QuotaKey("balance", tenant)] if self.prepaid else []
        return balance + [QuotaKey("spend", tenant, key, month_of(at)) for key in budgets]

    def scope(self, named: str | None, *, for_members: bool = False) -> str | None:
        """Returns the tenant whose things a request covers, or None for everyone's.

        A tenant's key covers its own tenant. An operator's covers the tenant that the request names, if any. A
        member who is no admin is refused, unless the route says `for_members` and then keeps to `only_member`.
        """
        if self.only_member and not for_members:
            self.require_admin()
        if named is not None and self.tenant not in (None, named):
            raise Forbidden("wrong_tenant", f"This key belongs to {self.tenant}, not to {named}.", param="tenant")
        return self.tenant or named

    def member_scope(self, named: str | None) -> str | None:
        """Returns the member whose things a request covers, or None for those of the whole tenant."""
        if self.only_member and named not in (None, self.member):
            self.require_admin()
        return self.only_member or named

    def acting_for(self, named: str | None, *, for_members: bool = False) -> str:
        """Returns the tenant for which a change is made. An operator must name one."""
        if (tenant := self.scope(named, for_members=for_members)) is None:
            message = "The operator acts for a tenant: say which, with --tenant or `tenant`."
            raise Invalid("tenant_required", message, param="tenant")
        return tenant


OPERATOR = Caller("operator")
"""Stands for the operator where no particular key is involved."""


class Person(NamedTuple):
    """Someone who signs in, as the identity provider describes them."""

    subject: str
    name: str
    groups: tuple[str, ...]
    claims: Mapping[str, str] = {}
    """The values of those other claims that some grant goes by."""
    groups_withheld: bool = False
    """The provider left the groups out, because the person is in too many."""


class SignIn(NamedTuple):
    """A console session: whom its cookie stands for, and until when."""

    caller: Caller
    expires_at: datetime


class Keyring:
    """Finds callers and sign-ins in the snapshot's tables, as those are at the moment of asking.

    A key is joined to its tenant's terms only when it is used, so a tenant's setting is one row however many keys it
    has. Until then it is JSON, which is quick to receive and which the garbage collector never scans.
    """

    def __init__(self, tables: Tables) -> None:
        self._secrets, self._keys, self._tenants = tables["secrets"], tables["keys"], tables["tenants"]
        self._sign_ins = tables["sign_ins"]

    @property
    def by_id(self) -> Mapping[str, Caller]:
        return _Lookup(self._keys, self._with_id)

    @property
    def by_secret(self) -> Mapping[str, Caller]:
        return _Lookup(self._secrets, self._with_secret)

    @property
    def sign_ins(self) -> Mapping[str, SignIn]:
        return _Lookup(self._sign_ins, self._with_cookie)

    @staticmethod
    def row_of(caller: Caller) -> tuple[str | None, bytes]:
        return caller.tenant, _CALLER.dump_json(caller, exclude_defaults=True)

    def _with_id(self, key: str) -> Caller | None:
        return _caller_in(row[1], self._tenants.get(row[0])) if (row := self._keys.get(key)) else None

    def _with_secret(self, secret_sha256: str) -> Caller | None:
        return self._with_id(self._secrets.get(secret_sha256, ""))

    def _with_cookie(self, cookie_sha256: str) -> SignIn | None:
        key, expires_at = self._sign_ins.get(cookie_sha256, ("", None))
        return SignIn(caller, expires_at) if (caller := self._with_id(key)) else None


_CALLER = TypeAdapter(Caller)


@lru_cache(maxsize=16_384)
def _caller_in(text: bytes, terms: TenantTerms | None) -> Caller:
    return _CALLER.validate_json(text).under(terms or TenantTerms())


class _Lookup(Mapping[str, V]):
    def __init__(self, names: Collection[str], find: Callable[[str], V | None]) -> None:
        self._names, self._find = names, find

    def get(self, name: str, default: Any = None) -> Any:
        return self._find(name) or default

    def __getitem__(self, name: str) -> V:
        if (found := self._find(name)) is None:
            raise KeyError(name)
        return found

    def __iter__(self) -> Iterator[str]:
        return filter(self._find, self._names)

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass(frozen=True)
class BootInfo:
    """Identifies one start of Slotbook and holds its secrets. It outlasts restarts of the ledger alone."""

    id: str
    operator_sha256: str | None = None
    """The hash of the operator's key, if one was given at the start."""
    local_sha256: str | None = None
    """The hash of the key with which commands on this machine act as the operator. It is never stored."""
    node: str | None = None
    """The ledger runs on this node."""
    secret: bytes = field(default_factory=secrets.token_bytes, repr=False)
    """The gateways share this secret, which reaches them in the snapshot."""
    dashboard: str | None = None
    """The URL of Ray's dashboard, as the head node reaches it."""
    config_file: str | None = None
    """A reload reads this file, on the ledger's node."""
    tls_port: int | None = None
    """The port of `--tls-port`, which outlasts a reload."""


@dataclass(frozen=True)
class ChangeContext:
    """Says who asks the ledger for a change, and lets the ledger recognise a retry.

    Two requests with one idempotency key are the same request, so they must have the same `request_sha256`.
    """

    caller: Caller
    idempotency_sha256: str | None = None
    request_sha256: str = ""


def outside_cluster(cause: str) -> Forbidden:
    return Forbidden("outside_cluster", f"{cause}, and this tenant's prompts must stay in the cluster.", param="model")


def require_unexpired(expires_at: datetime | None, now: datetime) -> None:
    if expires_at and expires_at <= now:
        message = f"This key expired at {format_time(expires_at)}. Ask the operator for a new one."
        raise Unauthenticated("expired_api_key", message)
