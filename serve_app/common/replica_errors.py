"""The ways in which a replica fails, and the refusal that its client gets for each."""

from contextlib import suppress

import aiohttp
import orjson

from cluster.common.errors import Busy, Invalid, Refusal, ReplicaFailed
from cluster.engines.dialects.registry import DIALECT_ADAPTERS
from cluster.protocol.snapshot import Replica

CONNECTION_ERRORS = (aiohttp.ClientError, OSError)
"""A connection raises these when it cannot be made or breaks."""
FORMAT_ERRORS = (ValueError, TypeError, LookupError, AttributeError)
"""Reading an answer raises these when it is not in OpenAI's form."""

_LONGEST_ERROR_BYTES = 64 * 1024


class ReplicaNotReady(ReplicaFailed):
    """The replica has answered 503, as a server does while it starts."""


def broken_off() -> ReplicaFailed:
    return ReplicaFailed("replica_failed", "The replica broke off its answer. Send the request again.")


async def read_refusal(answer: aiohttp.ClientResponse, replica: Replica) -> Refusal:
    """Reads the body of an answer whose status is not 200, and returns the refusal that it stands for."""
    content, error = b"", None
    while len(content) < _LONGEST_ERROR_BYTES and (data := await answer.content.readany()):
        content += data
    with suppress(orjson.JSONDecodeError, AttributeError):
        body = orjson.loads(content)
        error = body.get("error", body)
    return refusal_for(answer.status, error, replica)


def refusal_for(status: object, error: object, replica: Replica) -> Refusal:
    """Turns an error that a replica reported, as a status or in the middle of a stream, into a refusal."""
    details = error if isinstance(error, dict) else {"message": error}
    cause = f"HTTP {status}" if isinstance(status, int) else "it reported an error during its answer."
    message = str(details.get("message") or cause)[:2000]
    if status in (400, 413, 422) or DIALECT_ADAPTERS[replica.dialect].is_client_error(message):
        too_long = "context length" in message or "context size" in message
        code, param = details.get("code"), details.get("param")
        return Invalid(
            "context_length_exceeded" if too_long else code if isinstance(code, str) else "invalid_request",
            message,
            param=param if isinstance(param, str) else None,
        )
    if status == 429:
        return Busy("provider_busy", "The provider is over its rate limit. Try again shortly.")
    if status == 404 and replica.is_provider:
        return ReplicaFailed(
            "replica_failed", "The provider has no such model or route. The operator should check its served_name."
        )
    # What a provider says of other failures can quote the operator's key or account.
    return (ReplicaNotReady if status == 503 else ReplicaFailed)(
        "replica_failed", f"The replica failed: {cause if replica.is_provider else message}"
    )
