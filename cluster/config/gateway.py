"""Defines the `gateway` and `oidc` sections of the configuration, which the ledger passes on to every gateway."""

import re
from collections.abc import Collection
from datetime import timedelta
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, field_validator, model_validator

from cluster.common.units import MIB, Duration
from cluster.config.section import ANY_CASE, Count, Section, as_list

HOST = r"[a-z0-9][a-z0-9._-]*(?::[0-9]{1,5})?"
"""This pattern matches a host name or an IPv4 address, with an optional port."""
LONGEST_GRACE = timedelta(minutes=10)


def _check_host(host: str) -> str:
    if not re.fullmatch(HOST, host := host.lower()):
        raise ValueError(f"{host!r} is not a host. Write one such as images.example.org or 10.0.0.5:8080, with no *")
    return host


def _check_origin(url: str) -> str:
    if not re.fullmatch(rf"https?://({HOST}|\[[0-9a-f:]+\](:[0-9]{{1,5}})?)", url := url.lower().rstrip("/")):
        raise ValueError("should be a URL with no path, such as https://slotbook.example.org")
    return url


class GatewayConfig(Section):
    """The gateways' limits and timeouts."""

    public_url: Annotated[str, AfterValidator(_check_origin)] | None = None
    queue_size: Count = Field(default=256, ge=0, le=10_000)
    tenant_queue_size: Count | None = Field(default=None, ge=0, le=10_000)
    queue_timeout: Duration = timedelta(seconds=60)
    load_timeout: Duration = timedelta(minutes=5)
    run_timeout: Duration = timedelta(minutes=30)
    resume_timeout: Duration = timedelta(minutes=2)
    lend_after: Duration = timedelta(seconds=2)
    max_pauses: Count = Field(default=3, ge=0, le=100)
    stream_interval: Duration = Field(default=timedelta(milliseconds=50), le=timedelta(seconds=1))
    slow_reader_timeout: Duration = timedelta(seconds=60)
    drain_timeout: Duration = timedelta(seconds=30)
    booking_grace: Duration = Field(default=timedelta(seconds=10), le=LONGEST_GRACE)
    check_interval: Duration = timedelta(minutes=10)
    max_body: ByteSize = Field(default=ByteSize(8 * MIB), ge=1024)
    pending_bytes: ByteSize = ByteSize(512 * MIB)
    tenant_pending_bytes: ByteSize = ByteSize(128 * MIB)
    media_hosts: Annotated[tuple[Annotated[str, AfterValidator(_check_host)], ...], BeforeValidator(as_list)] = ()
    background_runs: Count = Field(default=1000, ge=0, le=10_000)
    keep_runs_for: Duration = timedelta(hours=24)
    made_keys: Count = Field(default=25, ge=0, le=1000)


_Names = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(lambda names: [names] if isinstance(names, str) else names),
]
"""Names are never split or made from numbers: a group's may hold spaces, and YAML drops leading zeros."""


class OidcGrant(Section):
    """Gives a role, or a tenant to act for, to the people with any of these subjects or groups."""

    subjects: _Names = ()
    groups: _Names = ()
    role: Annotated[Literal["operator", "reader", "tenant"], ANY_CASE] = "tenant"
    tenant: str | None = Field(default=None, min_length=1)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not (self.subjects or self.groups):
            raise ValueError("needs subjects or groups")
        if (self.role == "tenant") != (self.tenant is not None):
            raise ValueError("needs either a tenant, or role: operator or reader")
        return self


class OidcConfig(Section):
    """The OpenID Connect provider with which people sign in to the console."""

    issuer: str
    client_id: str = Field(min_length=1)
    client_secret_env: str | None = None
    scopes: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ("profile", "email")
    groups_claim: str = "groups"
    grants: tuple[OidcGrant, ...] = Field(min_length=1, max_length=10_000)

    @property
    def groups(self) -> frozenset[str]:
        """Returns every group that some grant names."""
        return frozenset(group for grant in self.grants for group in grant.groups)

    def grant_for(self, subject: str, groups: Collection[str]) -> OidcGrant | None:
        """Returns the first grant that names the person or one of their groups."""
        return next((g for g in self.grants if subject in g.subjects or any(one in g.groups for one in groups)), None)

    @field_validator("issuer")
    @classmethod
    def _issuer_url(cls, url: str) -> str:
        parts = urlsplit(url)
        is_local = parts.scheme == "http" and parts.hostname in ("127.0.0.1", "::1", "localhost")
        if not (parts.scheme == "https" or is_local) or not parts.hostname or parts.username or parts.query:
            raise ValueError("should be an https URL, such as https://id.example.org/realms/main")
        return url.rstrip("/").removesuffix("/.well-known/openid-configuration")
