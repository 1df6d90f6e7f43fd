"""Reads webhooks' secrets and signs their deliveries, as the Standard Webhooks specification describes."""

import base64
import hmac
import os
from contextlib import suppress
from datetime import datetime

from cluster.common.errors import SlotbookError
from cluster.config.schema import WebhookConfig

_PREFIX = "whsec_"
_MIN_BYTES = 24


def read_secret(webhook: WebhookConfig) -> bytes:
    """Reads and decodes the secret from the environment variable that the webhook names."""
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


def signed_headers(secret: bytes, notice_id: str, body: bytes, now: datetime) -> dict[str, str]:
    """Returns the headers of one attempt. The signature covers the id, the time and the body."""
    timestamp = str(int(now.timestamp()))
    signature = hmac.digest(secret, f"{notice_id}.{timestamp}.".encode() + body, "sha256")
    return {
        "content-type": "application/json",
        "webhook-id": notice_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }
