"""Puts the sections together into `Config`, the whole configuration file. The manual describes every key."""

from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    field_validator,
)

from cluster.common.units import Amount, Duration
from cluster.config.booking import CapacityConfig, PricesConfig
from cluster.config.cluster import CacheConfig, ClusterConfig, LedgerConfig
from cluster.config.gateway import GatewayConfig, OidcConfig
from cluster.config.models import ModelConfig
from cluster.config.section import ANY_CASE, Section, as_list, is_http_url

WebhookEvent = Literal[
    "booking.started", "booking.ending", "booking.failed", "booking.at_risk", "device.quarantined", "balance.low"
]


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
