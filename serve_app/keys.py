"""Whose key a request bears."""

from collections.abc import Mapping
from datetime import datetime

from cluster.errors import Unauthenticated
from cluster.ledger.callers import Caller, sha256
from cluster.units import format_time


def key_in(authorization: str) -> str:
    scheme, _, key = authorization.partition(" ")
    if scheme.lower() != "bearer" or not key.strip():
        raise Unauthenticated("missing_api_key", "Send your key in the header `Authorization: Bearer KEY`.")
    return key.strip()


def caller_with(key: str, callers: Mapping[str, Caller], now: datetime) -> Caller | None:
    caller = callers.get(sha256(key))
    if caller and caller.expires_at and caller.expires_at <= now:
        message = f"This key expired at {format_time(caller.expires_at)}. Ask the operator for a new one."
        raise Unauthenticated("expired_api_key", message)
    return caller
