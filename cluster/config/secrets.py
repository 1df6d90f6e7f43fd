"""Checks and reads the secrets that the configuration names in the environment, without ever printing one."""

import base64
import os
import shutil
from collections.abc import Container, Iterable
from contextlib import suppress
from datetime import UTC, datetime

from cluster.common.errors import SlotbookError
from cluster.config.models import ModelConfig
from cluster.config.rent import JobsConfig
from cluster.config.schema import Config, OidcConfig, WebhookConfig

_PREFIX = "whsec_"
_MIN_BYTES = 24


def require_secrets(config: Config, models: Iterable[ModelConfig], stored_keys: Container[str]) -> None:
    """Raises unless every secret that is named is there and usable, so that the operator hears of it at the start."""
    require_provider_keys(models, stored_keys)
    require_oidc_secret(config.oidc)
    if config.tls:
        config.tls.read_certificate(datetime.now(UTC))
    for webhook in config.webhooks:
        read_secret(webhook)
    if config.rent and config.rent.huggingface:
        _require_job_secrets(config.rent.huggingface)
    # A `stop` that cannot run would otherwise be found only once a machine is being paid for.
    for verb, (program, *_) in (config.rent and config.rent.commands) or ():
        if not shutil.which(program):
            raise SlotbookError(
                f"rent.commands.{verb} begins with {program!r}, which is no program that can be run. Give its whole "
                "path and then each argument, with commas between them, and make it executable."
            )


def _require_job_secrets(jobs: JobsConfig) -> None:
    if not has_provider_key(jobs.token_env):
        raise SlotbookError(
            "rent.huggingface.token_env, which is HF_JOBS_TOKEN unless it is written, must name an environment "
            "variable that holds a token which may run jobs. Export it."
        )
    if not all(map(os.environ.get, jobs.secrets)):
        raise SlotbookError("Each of rent.huggingface.secrets must name an environment variable that is set.")
    if os.environ[jobs.token_env].strip() in (os.environ[name].strip() for name in jobs.secrets):
        raise SlotbookError(
            "rent.huggingface.secrets would give each job the token that may run jobs, and so spend past the caps. "
            "Give the jobs a token that can only read."
        )


def require_provider_keys(models: Iterable[ModelConfig], stored_keys: Container[str]) -> None:
    """Raises unless each provider's `api_key_env` names a stored key, or a variable that holds a usable one."""
    for model in models:
        for name in filter(None, (provider.api_key_env for provider in model.providers)):
            if not name.isidentifier():  # This may well be the key itself, so the error does not repeat it.
                raise SlotbookError(
                    f"The api_key_env of model {model.name} must name an environment variable, not hold the key."
                )
            if name not in stored_keys and not has_provider_key(name):
                raise SlotbookError(
                    f"A provider of model {model.name} takes its key from {name}, which is not set to one. "
                    "Export it, store it with `slotbook provider-key set` while Slotbook runs, or remove api_key_env."
                )


def has_provider_key(variable: str) -> bool:
    key = os.environ.get(variable, "").strip()
    return bool(key and key.isascii() and key.isprintable())


def require_oidc_secret(oidc: OidcConfig | None) -> None:
    """Raises if `client_secret_env` names a variable that is not set."""
    # The error does not repeat the name, because a client's secret often looks just like one.
    if oidc and oidc.client_secret_env and not os.environ.get(oidc.client_secret_env, "").strip():
        raise SlotbookError(
            "oidc.client_secret_env must name an environment variable that holds the client's secret, and the one "
            "that it names is not set. Export it, or for a public client remove the key."
        )


def read_secret(webhook: WebhookConfig) -> bytes:
    """Reads and decodes a webhook's secret, which has the form that Standard Webhooks describes."""
    name = webhook.secret_env
    if not name.isidentifier() or name.startswith(_PREFIX):  # This may be the secret itself, so it is not shown.
        raise SlotbookError("The secret_env of a webhook must name an environment variable, not hold the secret.")
    text = os.environ.get(name, "").strip()
    with suppress(ValueError):
        secret = base64.b64decode(text.removeprefix(_PREFIX), validate=True)
        if text.startswith(_PREFIX) and len(secret) >= _MIN_BYTES:
            return secret
    problem = f"does not hold {_PREFIX} and then at least {_MIN_BYTES} bytes in base64" if text else "is not set"
    raise SlotbookError(
        f"A webhook takes its secret from {name}, which {problem}. "
        f"Make one with `export {name}={_PREFIX}$(openssl rand -base64 32)`, and give it to the receiver too."
    )
