"""The configuration file as pydantic models. docs/configuration.md describes every key."""

import pickle
import re
from collections.abc import Collection
from datetime import timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from cluster.common.units import MIB, Amount, Duration, format_duration
from cluster.config.engine_args import flag_name, to_arguments
from cluster.config.engines import ENGINES, RESERVED_FLAGS, Dialect, EngineName
from cluster.config.source import normalize_source

Task = Literal["generate", "embed"]

ANY_GPU_TYPE = "default"
HOST = r"[a-z0-9][a-z0-9._-]*(?::[0-9]{1,5})?"
LONGEST_GRACE = timedelta(minutes=10)

_ENGINE_SETTINGS = (
    *("source", "revision", "sha256", "engine", "task", "slots", "gpus", "quantization", "kv_cache_dtype"),
    *("tool_parser", "reasoning_parser", "engine_args", "engine_env"),
)


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a whole number, not true or false")
    return value


def _model_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:/@+-]{0,127}", name):
        raise ValueError(
            f"{name!r} cannot name a model. Use up to 128 letters, digits and _ . : / @ + -, "
            "starting with a letter or digit"
        )
    return name


def _host(host: str) -> str:
    if not re.fullmatch(HOST, host := host.lower()):
        raise ValueError(f"{host!r} is not a host. Write one such as images.example.org or 10.0.0.5:8080, with no *")
    return host


def _as_list(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _as_text(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


Count = Annotated[int, BeforeValidator(_not_boolean)]
ANY_CASE = BeforeValidator(_lowered)
"""Annotates an enumerated value, so that people may type it in any letter case."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, keys: object) -> object:
        """A key is often left with nothing under it but comments."""
        if not isinstance(keys, dict):
            return keys
        return {key: value for key, value in keys.items() if value is not None or key not in cls.model_fields}


class ModelPrices(Section):
    input_mtok: Amount = Decimal(0)
    output_mtok: Amount = Decimal(0)
    seat_tok_s_hour: Amount = Decimal(0)


class ProviderConfig(Section):
    url: str
    served_name: str | None = None
    slots: Count = Field(default=4, ge=1, le=4096)
    dialect: Annotated[Dialect, ANY_CASE] = "openai"
    api_key_env: str | None = None
    exclusive: bool = False
    overflow_only: bool = False

    @field_validator("url")
    @classmethod
    def _base_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.username or parts.query:
            raise ValueError("must hold no key or query. Name the key's variable in api_key_env")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError(f"{url!r} is not a base URL. Write one such as http://127.0.0.1:9000/v1")
        return url.rstrip("/") if parts.path.strip("/") else f"{url.rstrip('/')}/v1"


class ModelConfig(Section):
    name: Annotated[str, AfterValidator(_model_name)]
    source: str | None = None
    revision: str | None = Field(default=None, min_length=1)
    sha256: Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$"), AfterValidator(str.lower)] | None = None
    engine: Annotated[Literal["auto", EngineName], ANY_CASE] = "auto"
    task: Annotated[Task, ANY_CASE] = "generate"
    context: Count = Field(default=4096, ge=16, le=1 << 24)
    slots: Count = Field(default=4, ge=1, le=4096)
    long_input: Count | None = Field(default=None, ge=1, le=1 << 24)
    long_slots: Count | None = Field(default=None, ge=1, le=4096)
    pace_seats: bool = False
    lend_seats: bool = True
    min_replicas: Count = Field(default=1, ge=0, le=1000)
    max_replicas: Count = Field(default=1, ge=1, le=1000)
    idle_timeout: Duration = timedelta(minutes=5)
    start_timeout: Duration = timedelta(minutes=15)
    stall_timeout: Duration = timedelta(minutes=5)
    check_tolerance: float = Field(default=0.25, gt=0, le=1)
    """docs/runtime.md has the measured noise and signal that it lies between."""
    gpus: Count = Field(default=1, ge=0, le=64)
    quantization: str | None = None
    kv_cache_dtype: Annotated[str, ANY_CASE] | None = None
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    engine_args: Annotated[tuple[str, ...], BeforeValidator(to_arguments)] = ()
    engine_env: dict[str, Annotated[str, BeforeValidator(_as_text)]] = {}
    providers: tuple[ProviderConfig, ...] = ()
    prices: ModelPrices = ModelPrices()

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        """Every engine's status carries its model. Equal ones arrive as one object, which travels on only once."""
        return _shared_model, (pickle.dumps(self.__getstate__()),)

    @property
    def runs_engines(self) -> bool:
        """False for a model that only providers serve."""
        return self.source is not None or self.engine == "simulated"

    @property
    def engine_settings(self) -> dict[str, object]:
        """The keys that an engine is started with, other than its context."""
        return {key: getattr(self, key) for key in _ENGINE_SETTINGS}

    @model_validator(mode="before")
    @classmethod
    def _embedder_defaults(cls, keys: object) -> object:
        """Its slots are only requests to batch together, and no batch should take minutes."""
        if isinstance(keys, dict) and _lowered(keys.get("task")) == "embed":
            return {"slots": 32, "stall_timeout": "1m", **keys}
        return keys

    @model_validator(mode="before")
    @classmethod
    def _max_follows_min(cls, keys: object) -> object:
        if isinstance(keys, dict) and keys.get("max_replicas") is None:
            least = str(keys.get("min_replicas"))
            if least.isdecimal() and 1 < int(least) <= 1000:
                return {**keys, "max_replicas": least}
        return keys

    @field_validator("source")
    @classmethod
    def _source(cls, source: str, info: ValidationInfo) -> str:
        return normalize_source(source, relative_to=(info.context or {}).get("folder"))

    @field_validator("engine_args")
    @classmethod
    def _no_reserved_flags(cls, arguments: tuple[str, ...]) -> tuple[str, ...]:
        for flag in map(flag_name, arguments):
            if flag in RESERVED_FLAGS:
                raise ValueError(f"Slotbook sets {flag} itself. Remove it: {RESERVED_FLAGS[flag]}")
        return arguments

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.runs_engines and not self.providers:
            raise ValueError("needs a source, providers, or engine: simulated")
        engine = None if self.engine == "auto" else ENGINES[self.engine]
        if engine and (self.task not in engine.tasks or self.gpus > engine.max_gpus):
            raise ValueError(engine.unsupported_error)
        if self.max_replicas < self.min_replicas:
            raise ValueError("max_replicas is below min_replicas. Raise the one or lower the other")
        if len({(provider.url, provider.served_name) for provider in self.providers}) < len(self.providers):
            raise ValueError("lists a provider twice, which would double its slots. Remove one")
        return self


@lru_cache(maxsize=4096)
def _shared_model(state: bytes) -> ModelConfig:
    model = ModelConfig.__new__(ModelConfig)
    model.__setstate__(pickle.loads(state))
    return _first_equal(model, model.model_dump_json(exclude_unset=True))  # they need not pickle to equal bytes


@lru_cache(maxsize=4096)
def _first_equal(model: ModelConfig, as_written: str) -> ModelConfig:
    """A default and the same value written out are equal, and do not mean the same."""
    return model


class PricesConfig(Section):
    gpu_hour: dict[str, Amount] = {}
    """By GPU type. A single amount is the price of every type."""

    @field_validator("gpu_hour", mode="before")
    @classmethod
    def _table(cls, price: object) -> object:
        if isinstance(price, dict):
            return {_as_text(gpu_type): amount for gpu_type, amount in price.items()}
        return {ANY_GPU_TYPE: price}


def _origin(url: str) -> str:
    if not re.fullmatch(rf"https?://({HOST}|\[[0-9a-f:]+\](:[0-9]{{1,5}})?)", url := url.lower().rstrip("/")):
        raise ValueError("should be a URL with no path, such as https://slotbook.example.org")
    return url


class GatewayConfig(Section):
    public_url: Annotated[str, AfterValidator(_origin)] | None = None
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
    media_hosts: Annotated[tuple[Annotated[str, AfterValidator(_host)], ...], BeforeValidator(_as_list)] = ()
    background_runs: Count = Field(default=1000, ge=0, le=10_000)
    keep_runs_for: Duration = timedelta(hours=24)
    made_keys: Count = Field(default=25, ge=0, le=1000)


class CacheConfig(Section):
    quota: ByteSize | None = None
    min_free: ByteSize = ByteSize(256 * MIB)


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
    seat_margin_percent: Count = Field(default=10, ge=0, le=90)

    def require_consistent(self) -> Self:
        """For limits that are being set. It is no validator, since the log may hold a version that would fail it."""
        if self.shortest_booking and self.longest_booking and self.shortest_booking > self.longest_booking:
            shortest, longest = format_duration(self.shortest_booking), format_duration(self.longest_booking)
            raise ValueError(
                f"the shortest booking, {shortest}, would be longer than the longest, {longest}, so nothing could be "
                "booked. Change one of them"
            )
        return self

    @field_validator("*", mode="before")
    @classmethod
    def _as_written(cls, value: object, info: ValidationInfo) -> object:
        field, text = cls.model_fields[info.field_name or ""], str(value).strip().lower()
        if text == "none" or (info.field_name == "cancel_notice" and re.fullmatch(r"0\s*[a-z]*", text)):
            return field.default
        is_duration = info.field_name in ("furthest_start", "longest_booking", "shortest_booking", "cancel_notice")
        if is_duration and info.context and isinstance(value, int | float):  # in a file, 90 hardly means seconds
            raise ValueError(f"{value} has no unit. Write one, as in {value}d or {value}h")
        return value


class LedgerConfig(Section):
    url: str | None = None
    """Of a bucket. Without it the log is in the state directory."""
    endpoint: str | None = None
    region: str | None = None
    instance_credentials: bool = False

    @field_validator("url")
    @classmethod
    def _bucket_url(cls, url: str) -> str:
        if not re.fullmatch(r"s3://[a-z0-9][a-z0-9.-]+(/[\w.=-]+)*/?", url, re.ASCII) or "/." in url:
            raise ValueError(f"{url!r} is not a bucket's URL. Write one such as s3://my-bucket/slotbook")
        return url.rstrip("/")

    @field_validator("endpoint")
    @classmethod
    def _endpoint_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.port == 0:
            raise ValueError("should be a URL with no key in it, such as https://s3.example.org")
        return url.rstrip("/")

    @model_validator(mode="after")
    def _names_its_bucket(self) -> Self:
        if self.url is None and (self.endpoint or self.region or self.instance_credentials):
            raise ValueError("needs a url, such as s3://my-bucket/slotbook")
        return self


class AutoscaleConfig(Section):
    min_gpus: Count = Field(default=1, ge=0, le=1_000_000)
    ahead: Duration = timedelta(minutes=30)
    queued_for: Duration = timedelta(seconds=30)
    idle_for: Duration = timedelta(minutes=15)


_Label = Annotated[str, BeforeValidator(_as_text), Field(pattern=r"^[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?$")]


class ClusterConfig(Section):
    """For `deploy` alone."""

    host: str = "0.0.0.0"
    port: Count = Field(default=8000, ge=1, le=65535)
    peer_port: Count = Field(default=8470, ge=1024, le=65000)
    state_dir: str | None = None
    node_labels: dict[str, _Label] = {}
    gpus_per_node: Count | None = Field(default=None, ge=0, le=1024)
    max_gpus: Count | None = Field(default=None, ge=0, le=1_000_000)
    book_cpus: bool | None = None
    simulate: bool = False
    autoscale: AutoscaleConfig | None = None


WebhookEvent = Literal[
    "booking.started", "booking.ending", "booking.failed", "booking.at_risk", "device.quarantined", "balance.low"
]


class WebhookConfig(Section):
    url: str
    secret_env: str
    events: Annotated[tuple[Annotated[WebhookEvent, ANY_CASE], ...], BeforeValidator(_as_list)] = get_args(WebhookEvent)
    ending_notice: Duration = timedelta(minutes=5)
    low_balance: Amount = Decimal(1)

    @field_validator("url")
    @classmethod
    def _web_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.port == 0:
            raise ValueError("should be a URL with no password in it, such as https://hooks.example.org/slotbook")
        return url


_Names = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(lambda names: [names] if isinstance(names, str) else names),
]
"""Never split or made from numbers: a group's name may hold spaces, and YAML drops a number's leading zeros."""


class OidcGrant(Section):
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
    issuer: str
    client_id: str = Field(min_length=1)
    client_secret_env: str | None = None
    scopes: Annotated[tuple[str, ...], BeforeValidator(_as_list)] = ("profile", "email")
    groups_claim: str = "groups"
    grants: tuple[OidcGrant, ...] = Field(min_length=1, max_length=10_000)

    @property
    def groups(self) -> frozenset[str]:
        return frozenset(group for grant in self.grants for group in grant.groups)

    def grant_for(self, subject: str, groups: Collection[str]) -> OidcGrant | None:
        return next((g for g in self.grants if subject in g.subjects or any(one in g.groups for one in groups)), None)

    @field_validator("issuer")
    @classmethod
    def _issuer_url(cls, url: str) -> str:
        parts = urlsplit(url)
        is_local = parts.scheme == "http" and parts.hostname in ("127.0.0.1", "::1", "localhost")
        if not (parts.scheme == "https" or is_local) or not parts.hostname or parts.username or parts.query:
            raise ValueError("should be an https URL, such as https://id.example.org/realms/main")
        return url.rstrip("/").removesuffix("/.well-known/openid-configuration")


class Config(Section):
    prices: PricesConfig = PricesConfig()
    capacity: Annotated[CapacityConfig, AfterValidator(CapacityConfig.require_consistent)] = CapacityConfig()
    ledger: LedgerConfig = LedgerConfig()
    gateway: GatewayConfig = GatewayConfig()
    cache: CacheConfig = CacheConfig()
    cluster: ClusterConfig = ClusterConfig()
    oidc: OidcConfig | None = None
    webhooks: tuple[WebhookConfig, ...] = Field(default=(), max_length=16)
    models: tuple[ModelConfig, ...] = ()

    @field_validator("models")
    @classmethod
    def _unique_names(cls, models: tuple[ModelConfig, ...]) -> tuple[ModelConfig, ...]:
        names = [model.name for model in models]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two models are named {name!r}. Rename one")
        return models
