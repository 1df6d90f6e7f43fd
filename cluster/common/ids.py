"""Makes ids, API keys and hashes.

API keys are random enough that a plain SHA-256 keeps them safe, and a plain hash is quick to check on every request.
"""

import hashlib
import json
import secrets


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(8)}"


def new_secret() -> str:
    """Returns the secret of a new API key."""
    return f"sk-slotbook-{secrets.token_hex(24)}"


def sha256(secret: str) -> str:
    """Returns the hexadecimal digest under which a secret is stored and looked up."""
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()


def stable_hash(*parts: object) -> str:
    """Hashes JSON values. The ledger stores the result, so the same parts must give the same hash in every release."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
