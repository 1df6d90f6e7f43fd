"""Defines `Config`, the whole configuration file, and each of its sections but `models`.

The manual's configuration reference describes every key.
"""

import re
from collections.abc import Collection, Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, ValidationInfo, field_validator, model_validator

from cluster.common.units import GIB, MIB, Amount, Duration, Zone, format_duration
from cluster.config.models import ModelConfig
from cluster.config.names import name_problems
from cluster.config.rent import RentConfig
from cluster.config.section import ANY_CASE, Count, Section, as_list, as_text, is_http_url
from cluster.config.tls import TlsConfig
from cluster.config.workspaces import WorkspaceConfig

ANY_GPU_TYPE = "default"
"""The entry of a price table that applies to the types of GPU that no other entry matches."""
HOST = r"[a-z0-9][a-z0-9._-]*(?::[0-9]{1,5})?"
"""Matches a host name or an IPv4 address, with an optional port."""
HUB_BUCKETS = "hf://buckets/"
LONGEST_GRACE = timedelta(minutes=10)

WebhookEvent = Literal[
    "booking.started",
    "booking.ending",
    "booking.failed",
    "booking.at_risk",
    "booking.idle",
    "booking.released",
    "waitlist.booked",
    "waitlist.lapsed",
    "batch.ended",
    "device.quarantined",
    "host.lost",
    "balance.low",
]
_Label = Annotated[str, BeforeValidator(as_text), Field(pattern=r"^[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?$", max_length=63)]
"""The value of a Ray node label."""
_Names = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(lambda names: [names] if isinstance(names, str) else names),
]
"""Names are never split or made from numbers: a group's may hold spaces, and YAML drops leading zeros."""


class PricesConfig(Section):
    """The prices of whole devices."""

    gpu_hour: dict[str, Amount] = Field(default={})
    """Maps each type of GPU to the price of an hour. A single amount is the price of every type."""

    @field_validator("gpu_hour", mode="before")
    @classmethod
    def _price_table(cls, price: object) -> object:
        if isinstance(price, dict):
            return {as_text(gpu_type): amount for gpu_type, amount in price.items()}
        return {ANY_GPU_TYPE: price}


class CapacityConfig(Section):
    """The limits on bookings. The ledger keeps every version."""

    furthest_start: Duration = timedelta(days=90)
    longest_booking: Duration | None = None
    shortest_booking: Duration | None = None
    slowest_seat: Amount | None = None
    cancel_notice: Duration | None = None
    cancel_fee_percent: Count = Field(default=0, ge=0, le=100)
    gpus_at_once: Count | None = Field(default=None, ge=0, le=1_000_000)
    gpu_hours_per_week: Amount | None = None
    engine_starts_per_hour: Count | None = Field(default=None, ge=0, le=1_000_000)
    seat_margin_percent: Count = Field(default=5, ge=0, le=90)

    def require_consistent(self) -> Self:
        """Refuses limits that no booking could meet. Call it on limits that are being set.

        It is not a validator, because the log may hold an old version that would fail it.
        """
        if self.shortest_booking and self.longest_booking and self.shortest_booking > self.longest_booking:
            shortest, longest = format_duration(self.shortest_booking), format_duration(self.longest_booking)
            raise ValueError(
                f"the shortest booking, {shortest}, would be longer than the longest, {longest}, so nothing could be "
                "booked. Change one of them"
            )
        return self

    @field_validator("*", mode="before")
    @classmethod
    def _read_limit(cls, value: object, info: ValidationInfo) -> object:
        """Reads "none" as the default, and requires a unit on durations that come from a file."""
        field, text = cls.model_fields[info.field_name or ""], str(value).strip().lower()
        if text == "none" or (info.field_name == "cancel_notice" and re.fullmatch(r"0\s*[a-z]*", text)):
            return field.default
        is_duration = info.field_name in ("furthest_start", "longest_booking", "shortest_booking", "cancel_notice")
        if is_duration and info.context and isinstance(value, int | float):  # In a file, 90 hardly means seconds.
            raise ValueError(f"{value} has no unit. Write one, as in {value}d or {value}h")
        return value


class BareConfig(Section):
    """The terms of bookings with no model. Each booking keeps those that it was sold with."""

    grace: Duration = Field(default=timedelta(minutes=1), le=timedelta(hours=1))
    notice: Duration = timedelta(minutes=10)
    release_idle_after: Annotated[Duration, Field(ge=timedelta(minutes=1))] | None = None


class InvoicesConfig(Section):
    """Says when months end, and what invoices say besides their amounts. A closed month keeps what it had."""

    timezone: Zone = "UTC"
    currency: str | None = Field(default=None, min_length=1, max_length=16)
    issuer: str | None = Field(default=None, min_length=1, max_length=500)


class LedgerConfig(Section):
    """Says where the ledger's log is stored."""

    url: str | None = None
    """The URL of a bucket. Without one, the log is in the state directory."""
    endpoint: str | None = None
    region: str | None = None
    instance_credentials: bool = False
    keep_runs_for: Annotated[Duration, Field(ge=timedelta(days=1))] | None = None
    """Older runs give way to their totals. That cannot be undone, so without this every run is kept."""
    delete_delay: Duration = timedelta(hours=1)
    """A packed record's own file stays this long, so that a copy of the log which is under way misses nothing."""

    @field_validator("url")
    @classmethod
    def _bucket_url(cls, url: str) -> str:
        url = url.replace("https://huggingface.co/buckets/", HUB_BUCKETS, 1)
        bucket = rf"s3://[a-z0-9][a-z0-9.-]+|{HUB_BUCKETS}\w[\w.-]*/\w[\w.-]*"
        if not re.fullmatch(rf"({bucket})(/[\w.=-]+)*/?", url, re.ASCII) or "/." in url:
            examples = f"s3://my-bucket/slotbook or {HUB_BUCKETS}my-org/my-bucket/slotbook"
            raise ValueError(f"{url!r} is not a bucket's URL. Write one such as {examples}")
        return url.rstrip("/")

    @field_validator("endpoint")
    @classmethod
    def _endpoint_url(cls, url: str) -> str:
        if not is_http_url(url):
            raise ValueError("should be a URL with no key in it, such as https://s3.example.org")
        return url.rstrip("/")

    @model_validator(mode="after")
    def _names_its_bucket(self) -> Self:
        if self.url is None and (self.endpoint or self.region or self.instance_credentials):
            raise ValueError("needs a url, such as s3://my-bucket/slotbook")
        if self.is_on_hub and (self.region or self.instance_credentials):
            raise ValueError("takes no region or instance_credentials for a bucket on the hub")
        return self

    @property
    def is_on_hub(self) -> bool:
        return bool(self.url and self.url.startswith(HUB_BUCKETS))


class CacheConfig(Section):
    """Limits the disk space that downloaded models may take, and the host memory of sleeping ones."""

    quota: ByteSize | None = None
    min_free: ByteSize = ByteSize(256 * MIB)
    sleep_memory: ByteSize | None = None


class AutoscaleConfig(Section):
    """Says when to ask Ray's autoscaler for GPUs, and when to give idle nodes back."""

    min_gpus: Count = Field(default=1, ge=0, le=1_000_000)
    ahead: Duration = timedelta(minutes=30)
    queued_for: Duration = timedelta(seconds=30)
    idle_for: Duration = timedelta(minutes=15)


class ClusterConfig(Section):
    """Says which part of an existing Ray cluster to use. Only `slotbook deploy` reads it."""

    host: str = "0.0.0.0"
    port: Count = Field(default=8000, ge=1, le=65535)
    peer_port: Count = Field(default=8470, ge=1024, le=65000)
    state_dir: str | None = None
    node_labels: dict[str, _Label] = Field(default={})
    gpus_per_node: Count | None = Field(default=None, ge=0, le=1024)
    max_gpus: Count | None = Field(default=None, ge=0, le=1_000_000)
    book_cpus: bool | None = None
    simulate: bool = False
    autoscale: AutoscaleConfig | None = None


def _check_host(host: str) -> str:
    if not re.fullmatch(HOST, host := host.lower()):
        raise ValueError(f"{host!r} is not a host. Write one such as images.example.org or 10.0.0.5:8080, with no *")
    return host


def _check_origin(url: str) -> str:
    if not re.fullmatch(rf"https?://({HOST}|\[[0-9a-f:]+\](:[0-9]{{1,5}})?)", url := url.lower().rstrip("/")):
        raise ValueError("should be a URL with no path, such as https://slotbook.example.org")
    return url


def _check_collector(url: str) -> str:
    if not is_http_url(url) or urlsplit(url).query:
        raise ValueError("should be a URL with no key in it, such as http://otel-collector:4318")
    return url


class GatewayConfig(Section):
    """The gateways' limits and timeouts."""

    public_url: Annotated[str, AfterValidator(_check_origin)] | None = None
    per_node: Count | None = Field(default=None, ge=1, le=32)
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
    stored_responses: Count = Field(default=10_000, ge=0, le=1_000_000)
    stored_bytes: ByteSize = ByteSize(2 * GIB)
    keep_runs_for: Duration = timedelta(hours=24)
    file_quota: ByteSize = ByteSize(5 * GIB)
    keep_files_for: Duration = timedelta(days=30)
    keep_requests_for: Duration = timedelta(days=7)
    request_log_size: ByteSize = ByteSize(128 * MIB)
    otlp_endpoint: Annotated[str, AfterValidator(_check_collector)] | None = None
    made_keys: Count = Field(default=25, ge=0, le=1000)


class OidcGrant(Section):
    """Gives a role, or a tenant to act for, to the people with any of these subjects or groups."""

    subjects: _Names = ()
    subject_claim: str = Field(default="sub", min_length=1)
    """`subjects` are values of this claim."""
    groups: _Names = ()
    member_claim: str | None = Field(default=None, min_length=1)
    """The person must be the member of the tenant whom this claim names, and acts as that member."""
    role: Annotated[Literal["operator", "reader", "tenant"], ANY_CASE] = "tenant"
    tenant: str | None = Field(default=None, min_length=1)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not (self.subjects or self.groups or self.member_claim):
            raise ValueError("needs subjects or groups, or a member_claim")
        if self.member_claim and not self.tenant:
            raise ValueError("needs a tenant, whose members member_claim names")
        if (self.role == "tenant") != (self.tenant is not None):
            raise ValueError("needs either a tenant, or role: operator or reader")
        return self

    def names(self, claims: Mapping[str, str], groups: Collection[str]) -> bool:
        """Says whether a person is among the subjects or groups. A grant with neither goes by its members alone."""
        is_named = claims.get(self.subject_claim) in self.subjects or any(one in self.groups for one in groups)
        return is_named or not (self.subjects or self.groups)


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

    @property
    def claims(self) -> frozenset[str]:
        """Returns every claim besides `sub` by which some grant names people."""
        named = (claim for grant in self.grants for claim in (grant.subject_claim, grant.member_claim))
        return frozenset(filter(None, named)) - {"sub"}

    @field_validator("issuer")
    @classmethod
    def _issuer_url(cls, url: str) -> str:
        parts = urlsplit(url)
        is_local = parts.scheme == "http" and parts.hostname in ("127.0.0.1", "::1", "localhost")
        if not (parts.scheme == "https" or is_local) or not parts.hostname or parts.username or parts.query:
            raise ValueError("should be an https URL, such as https://id.example.org/realms/main")
        return url.rstrip("/").removesuffix("/.well-known/openid-configuration")


class WebhookConfig(Section):
    """An address that is told of events, and the events that it wants."""

    url: str
    secret_env: str
    events: Annotated[tuple[Annotated[WebhookEvent, ANY_CASE], ...], BeforeValidator(as_list)] = get_args(WebhookEvent)
    ending_notice: Duration = timedelta(minutes=5)
    low_balance: Amount = Decimal(1)

    @field_validator("url")
    @classmethod
    def _web_url(cls, url: str) -> str:
        if not is_http_url(url):
            raise ValueError("should be a URL with no password in it, such as https://hooks.example.org/slotbook")
        return url


class Config(Section):
    """The whole configuration file. Every section may be left out."""

    prices: PricesConfig = PricesConfig()
    capacity: Annotated[CapacityConfig, AfterValidator(CapacityConfig.require_consistent)] = CapacityConfig()
    bare: BareConfig = BareConfig()
    invoices: InvoicesConfig = InvoicesConfig()
    ledger: LedgerConfig = LedgerConfig()
    gateway: GatewayConfig = GatewayConfig()
    cache: CacheConfig = CacheConfig()
    cluster: ClusterConfig = ClusterConfig()
    tls: TlsConfig | None = None
    rent: RentConfig | None = None
    oidc: OidcConfig | None = None
    webhooks: tuple[WebhookConfig, ...] = Field(default=(), max_length=16)
    workspaces: tuple[WorkspaceConfig, ...] = Field(default=(), max_length=256)
    models: tuple[ModelConfig, ...] = ()

    @field_validator("rent")
    @classmethod
    def _can_be_reached(cls, rent: RentConfig, info: ValidationInfo) -> RentConfig:
        if rent and (gateway := info.data.get("gateway")):
            url = urlsplit(gateway.public_url or "")
            if url.scheme != "https" and url.hostname not in ("127.0.0.1", "::1", "localhost"):
                raise ValueError("needs gateway.public_url, the https URL at which a rented machine can join")
        return rent

    @field_validator("workspaces")
    @classmethod
    def _names_differ(cls, workspaces: tuple[WorkspaceConfig, ...]) -> tuple[WorkspaceConfig, ...]:
        names = [workspace.name for workspace in workspaces]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two workspaces have the name {twice}. Rename one")
        return workspaces

    @field_validator("models")
    @classmethod
    def _names_agree(cls, models: tuple[ModelConfig, ...]) -> tuple[ModelConfig, ...]:
        if problem := next(name_problems(models), None):
            raise ValueError(problem)
        return models
