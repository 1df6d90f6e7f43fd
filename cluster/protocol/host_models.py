"""Decides what a host may be told of a model."""

import re
from typing import Any

from cluster.config.models import AdapterConfig, ModelConfig

_SENT = ("name", "context", "start_timeout")
"""A host's owners and cache need these keys, beside those that an engine is started with."""
_SWITCH = re.compile(r"\d{0,3}|true|false", re.IGNORECASE)
_SECRET_ARGUMENT = re.compile(
    r"(?<![a-z])(token|hft|key|secret|password|credentials?|auth|authorization)(?![a-z])|://|(^|[=\s\"'])[/~]|hf_\w{20}",
    re.IGNORECASE,
)
_TOKEN_COUNT = re.compile(r"--[\w-]*-token-threshold(=\d+)?")


def changed(model: ModelConfig, **keys: Any) -> ModelConfig:
    """Returns a copy in which the same keys count as written, since that changes what some of them mean."""
    return ModelConfig.model_construct(set(model.model_fields_set), **dict(model) | keys)


def for_host(model: ModelConfig) -> ModelConfig:
    """Returns the model without its providers, prices, other names and tenants. Its cache key stays the same."""
    keys: dict[str, Any] = model.engine_settings | {name: getattr(model, name) for name in _SENT}
    if model.adapters:
        pins = {"source", "revision", "sha256"}
        keys["adapters"] = {
            name: AdapterConfig.model_construct(pins & one.model_fields_set, **one.model_dump(include=pins))
            for name, one in model.adapters.items()
        }
    return ModelConfig.model_construct(model.model_fields_set & keys.keys(), **keys)


def without_adapters(model: ModelConfig) -> ModelConfig:
    """An untrusted host gets no adapter: it may be one tenant's own, and no check could judge its answers."""
    return changed(model, adapters={}) if model.adapters else model


def secret_in(model: ModelConfig) -> str | None:
    """Names the engine's setting that may hold a secret. An engine cannot be started without its settings."""
    if not all(map(_SWITCH.fullmatch, model.engine_env.values())):
        return "engine_env"
    arguments = (argument for argument in model.engine_args if not _TOKEN_COUNT.fullmatch(argument))
    return "engine_args" if any(map(_SECRET_ARGUMENT.search, arguments)) else None


def only_untrusted(name: str) -> str:
    return (
        f"Only untrusted hosts can serve {name} now. They serve only tenants that have opted in, with "
        "`slotbook tenant set TENANT untrusted_hosts=true`, and no adapters."
    )
