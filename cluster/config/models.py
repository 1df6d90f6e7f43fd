"""Defines the `models` section of the configuration. The manual's configuration reference describes each key."""

import pickle
import re
from datetime import timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Literal, Self
from urllib.parse import quote, urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from cluster.common.ids import stable_hash
from cluster.common.units import Amount, Duration
from cluster.config.engine_args import flag_name, flag_value, to_arguments
from cluster.config.engines import ENGINES, RESERVED_FLAGS, Dialect, EngineName
from cluster.config.section import ANY_CASE, Count, Section, as_list, as_text, is_http_url, lowered
from cluster.config.source import normalize_source, parse_source

Task = Literal["generate", "embed", "rerank"]
AZURE_DEPLOYMENTS = "/openai/deployments/"
"""In Azure's dated API this comes between the resource and the name of a deployment."""
MOST_ALIASES, MOST_FALLBACKS = 64, 8
_LAST_DATED_AZURE_API = "2024-10-21"
MOST_ADAPTERS = 64
_POOLING_TASKS = ("embed", "rerank")
_ENGINE_SETTINGS = (
    *("source", "revision", "sha256", "engine", "task", "slots", "gpus", "quantization", "kv_cache_dtype"),
    *("tool_parser", "reasoning_parser", "engine_args", "engine_env", "prefill_per_step"),
)
"""The keys that decide how an engine is started. Cache keys in the ledger are hashed from their values."""


def _check_model_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:/@+-]{0,127}", name):
        raise ValueError(
            f"{name!r} cannot name a model. Use up to 128 letters, digits and _ . : / @ + -, "
            "starting with a letter or digit"
        )
    return name


def _check_source(source: str, info: ValidationInfo) -> str:
    if (context := info.context or {}).get("is_remote"):  # A path that another machine names is never looked up here.
        parse_source(source)
        return source
    return normalize_source(source, relative_to=context.get("folder"))


ModelName = Annotated[str, AfterValidator(_check_model_name)]
Source = Annotated[str, AfterValidator(_check_source)]
Sha256 = Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$"), AfterValidator(str.lower)]


class MtokPrices(Section):
    """The prices of a million tokens."""

    input_mtok: Amount = Decimal(0)
    cached_input_mtok: Amount | None = None
    """Input that a replica finds in the tenant's own prefix cache has this price, or else that of other input."""
    output_mtok: Amount = Decimal(0)

    @model_validator(mode="after")
    def _cached_costs_no_more(self) -> Self:
        """Money is held for a prompt as if none of it were cached, which must be the most that it can cost."""
        if (self.cached_input_mtok or 0) > self.input_mtok:
            raise ValueError("cached_input_mtok is above input_mtok. Lower the one or raise the other")
        return self


class ModelPrices(MtokPrices):
    """The prices of a model's spot tokens, and of an hour of each token per second of a seat."""

    seat_tok_s_hour: Amount = Decimal(0)
    batch_factor: Amount | None = Field(default=None, le=1)
    """A batch pays this share of the spot prices. `ModelConfig.prices_of` fills in the default."""

    @property
    def listed(self) -> dict[str, str | None]:
        """Returns the prices as tenants are shown them. That of a seat is None if it is derived from the others."""
        prices = self.model_dump(mode="json")
        prices["cached_input_mtok"] = prices["cached_input_mtok"] or prices["input_mtok"]
        return prices if "seat_tok_s_hour" in self.model_fields_set else prices | {"seat_tok_s_hour": None}


class ProviderConfig(Section):
    """A server that someone else runs, and that serves as one replica of a model."""

    url: str
    served_name: str | None = None
    slots: Count = Field(default=4, ge=1, le=4096)
    dialect: Annotated[Dialect, ANY_CASE] = "openai"
    api_key_env: str | None = None
    api_version: str | None = None
    exclusive: bool = False
    overflow_only: bool = False
    in_cluster: bool = False
    """The server is the operator's own, so it may be sent the prompts of tenants that `keep_in_cluster`."""
    cost: MtokPrices | None = None
    """What the provider charges the operator, which tenants are never shown."""

    @property
    def is_own(self) -> bool:
        return self.in_cluster and self.cost is None

    @model_validator(mode="before")
    @classmethod
    def _from_pasted_url(cls, keys: object) -> object:
        """Takes an endpoint's whole URL as a provider's portal shows it, and gives a URL with no path its usual one."""
        if not isinstance(keys, dict) or not isinstance(keys.get("url"), str):
            return keys
        url, _, pasted_version = keys["url"].strip().partition("?api-version=")
        url = re.sub(r"(/chat/completions|/completions|/embeddings)?/*$", "", url)
        version = keys.get("api_version") or pasted_version
        parts = urlsplit(url)
        if not parts.path and str(version)[:1].isdigit():
            if not keys.get("served_name"):
                raise ValueError("needs the name of its Azure deployment. Give it as served_name")
            url += f"{AZURE_DEPLOYMENTS}{quote(str(keys['served_name']).strip(), safe='')}"
        elif not parts.path:
            url += "/openai/v1" if version or re.search(r"\.azure\.(com|us|cn)$", parts.hostname or "") else "/v1"
        elif AZURE_DEPLOYMENTS in url:
            version = version or _LAST_DATED_AZURE_API
        return keys | {"url": url} | ({"api_version": str(version)} if version else {})

    @field_validator("url")
    @classmethod
    def _base_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.username or parts.query:
            raise ValueError("must hold no key or query. Name the key's variable in api_key_env")
        if not is_http_url(url):
            raise ValueError(f"{url!r} is not a base URL. Write one such as http://127.0.0.1:9000/v1")
        return url

    @field_validator("api_version")
    @classmethod
    def _plain_version(cls, version: str) -> str:
        if not re.fullmatch(r"[\w.-]{1,32}", version, re.ASCII):  # The rest of a pasted query may hold a key.
            raise ValueError("should be one of Azure's versions, such as 2024-10-21, with nothing after it")
        return version


class AdapterConfig(Section):
    """A LoRA adapter, which its base model's engines serve under a name of its own."""

    source: Source
    revision: str | None = Field(default=None, min_length=1)
    sha256: Sha256 | None = None
    prices: ModelPrices | None = None
    tenants: Annotated[tuple[Annotated[str, BeforeValidator(as_text)], ...], BeforeValidator(as_list)] | None = None

    def is_open_to(self, tenant: str) -> bool:
        return self.tenants is None or tenant in self.tenants

    @model_validator(mode="before")
    @classmethod
    def _source_alone(cls, keys: object) -> object:
        return {"source": keys} if isinstance(keys, str) else keys


class ModelConfig(Section):
    """One model that Slotbook serves, on its own engines, on providers or on both."""

    name: ModelName
    aliases: Annotated[tuple[ModelName, ...], BeforeValidator(as_list)] = Field(default=(), max_length=MOST_ALIASES)
    fallbacks: Annotated[tuple[ModelName, ...], BeforeValidator(as_list)] = Field(default=(), max_length=MOST_FALLBACKS)
    source: Source | None = None
    revision: str | None = Field(default=None, min_length=1)
    sha256: Sha256 | None = None
    engine: Annotated[Literal["auto", EngineName], ANY_CASE] = "auto"
    task: Annotated[Task, ANY_CASE] = "generate"
    context: Count = Field(default=4096, ge=16, le=1 << 24)
    slots: Count = Field(default=4, ge=1, le=4096)
    prefill_per_step: Count | None = Field(default=None, ge=32, le=1 << 24)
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
    """The default lies between the measured noise and the measured signal, which docs/benchmarks.md gives."""
    gpus: Count = Field(default=1, ge=0, le=64)
    quantization: str | None = None
    kv_cache_dtype: Annotated[str, ANY_CASE] | None = None
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    engine_args: Annotated[tuple[str, ...], BeforeValidator(to_arguments)] = ()
    engine_env: dict[str, Annotated[str, BeforeValidator(as_text)]] = Field(default={})
    providers: tuple[ProviderConfig, ...] = ()
    prices: ModelPrices = ModelPrices()
    adapters: dict[ModelName, AdapterConfig] = Field(default={}, max_length=MOST_ADAPTERS)

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        """Pickles the model so that equal ones arrive as one object.

        Every engine's status carries its model, and pickle sends an object that occurs many times only once.
        """
        return _unpickle_model, (pickle.dumps(self.__getstate__()),)

    @property
    def loras(self) -> dict[str, "ModelConfig"]:
        """Returns each adapter as a model for the cache to fetch, under a key that changes whenever its files may."""
        pins = {name: (one.source, one.revision, one.sha256) for name, one in self.adapters.items()}
        return dict(_lora(name, *pin) for name, pin in pins.items())

    @property
    def takes_loras(self) -> bool:
        """Says whether vLLM is started with LoRA, which costs memory and which not every architecture has."""
        return bool(self.adapters) or flag_value(self.engine_args, "--enable-lora") is not None

    @property
    def written_min_replicas(self) -> int:
        """Machines are rented only for these, since a default must not spend money on a model that nobody uses."""
        return self.min_replicas if "min_replicas" in self.model_fields_set else 0

    @property
    def written_context(self) -> int | None:
        return self.context if "context" in self.model_fields_set else None

    @property
    def runs_engines(self) -> bool:
        """Says whether Slotbook starts engines for the model. It does not for one that only providers serve."""
        return self.source is not None or self.engine == "simulated"

    @property
    def is_outside(self) -> bool:
        """Says whether only providers outside the cluster serve the model."""
        return not (self.runs_engines or any(provider.in_cluster for provider in self.providers))

    @property
    def has_own_replicas(self) -> bool:
        """Says whether the model has replicas that cost the operator nothing more when they are used."""
        return self.runs_engines or any(provider.is_own for provider in self.providers)

    def prices_of(self, adapter: AdapterConfig | None = None) -> ModelPrices:
        """Returns the prices with their `batch_factor`. A provider that charges the operator gives no discount."""
        prices = adapter.prices if adapter and adapter.prices else self.prices
        factors = (prices.batch_factor, self.prices.batch_factor, Decimal("0.5" if self.has_own_replicas else 1))
        return prices.model_copy(update={"batch_factor": next(one for one in factors if one is not None)})

    @property
    def is_pooling(self) -> bool:
        """Says whether the model reduces each input to a vector or a score, and so generates no tokens."""
        return self.task in _POOLING_TASKS

    @property
    def engine_settings(self) -> dict[str, object]:
        """Returns the keys that an engine is started with, other than its context."""
        return {key: getattr(self, key) for key in _ENGINE_SETTINGS}

    def at_most_written(self, key: Literal["context", "slots"], value: int) -> int:
        """Cuts an engine's value down to what the operator has written since it started."""
        return min(value, int(getattr(self, key))) if key in self.model_fields_set else value

    @model_validator(mode="before")
    @classmethod
    def _dependent_defaults(cls, keys: object) -> object:
        """Fills in the defaults that depend on other keys."""
        if not isinstance(keys, dict):
            return keys
        if lowered(keys.get("task")) in _POOLING_TASKS:  # Its slots are requests to batch, and no batch takes minutes.
            keys = {"slots": 32, "stall_timeout": "1m", **keys}
        minimum = str(keys.get("min_replicas"))
        if keys.get("max_replicas") is None and minimum.isdecimal() and 1 < int(minimum) <= 1000:
            return {**keys, "max_replicas": minimum}
        return keys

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
        if self.adapters and (self.is_pooling or not self.runs_engines):
            raise ValueError("can have adapters only if it generates text on Slotbook's own engines")
        if self.max_replicas < self.min_replicas:
            raise ValueError("max_replicas is below min_replicas. Raise the one or lower the other")
        if len({(provider.url, provider.served_name) for provider in self.providers}) < len(self.providers):
            raise ValueError("lists a provider twice, which would double its slots. Remove one")
        return self


@lru_cache(maxsize=4096)
def _lora(name: str, source: str, revision: str | None, sha256: str | None) -> tuple[str, ModelConfig]:
    model = ModelConfig(name=name, source=source, revision=revision, sha256=sha256)
    return f"{name}@{stable_hash(source, revision, sha256)}", model


@lru_cache(maxsize=4096)
def _unpickle_model(state: bytes) -> ModelConfig:
    model = ModelConfig.__new__(ModelConfig)
    model.__setstate__(pickle.loads(state))
    return _intern(model, model.model_dump_json(exclude_unset=True))  # Equal models may pickle differently.


@lru_cache(maxsize=4096)
def _intern(model: ModelConfig, as_written: str) -> ModelConfig:
    """Returns the first model seen that equals this one and has the same keys written out.

    `as_written` is part of the cache's key, because a default and the same value written out are equal but do not mean
    the same.
    """
    return model
