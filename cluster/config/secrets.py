"""Checks that the environment holds the secrets which the configuration names, without ever printing one."""

import os
from collections.abc import Iterable

from cluster.common.errors import SlotbookError
from cluster.config.models import ModelConfig
from cluster.config.schema import OidcConfig


def require_provider_keys(models: Iterable[ModelConfig]) -> None:
    """Raises unless each provider's `api_key_env` names a variable that holds a usable key."""
    for model in models:
        for name in filter(None, (provider.api_key_env for provider in model.providers)):
            if not name.isidentifier():  # This may well be the key itself, so the error does not repeat it.
                raise SlotbookError(
                    f"The api_key_env of model {model.name} must name an environment variable, not hold the key."
                )
            key = os.environ.get(name, "").strip()
            if not (key and key.isascii() and key.isprintable()):
                raise SlotbookError(
                    f"A provider of model {model.name} takes its key from {name}, which is not set to one. "
                    "Export it, or remove api_key_env."
                )


def require_oidc_secret(oidc: OidcConfig | None) -> None:
    """Raises if `client_secret_env` names a variable that is not set."""
    # The error does not repeat the name, because a client's secret often looks just like one.
    if oidc and oidc.client_secret_env and not os.environ.get(oidc.client_secret_env, "").strip():
        raise SlotbookError(
            "oidc.client_secret_env must name an environment variable that holds the client's secret, and the one "
            "that it names is not set. Export it, or for a public client remove the key."
        )
