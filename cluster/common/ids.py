"""Makes ids, API keys and stable hashes."""

import hashlib
import json
import secrets


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(8)}"


def new_secret() -> str:
    """Returns the secret of a new API key."""
    return f"sk-slotbook-{secrets.token_hex(24)}"


def stable_hash(*parts: object) -> str:
    """Hashes JSON values. The ledger stores the result, so the same parts must give the same hash in every release."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
