"""Reads a replica's answer: its status, then its events."""

import re
from collections.abc import AsyncGenerator
from contextlib import suppress

import aiohttp
import orjson

from cluster.chunks import Json
from cluster.errors import Busy, Invalid, Refusal, ReplicaFailed
from cluster.ledger.messages import Replica
from cluster.units import MIB

BROKEN = (aiohttp.ClientError, OSError)
"""What a connection raises."""
MALFORMED = (ValueError, TypeError, LookupError, AttributeError)
"""What reading an answer that is not in OpenAI's form raises."""

# It gives these mistakes in a request the status 500, which clients would retry.
_LLAMACPP_CLIENT_ERROR = re.compile(
    r"^Failed to parse (tools|messages)|is not supported|json\.exception|Jinja Exception"
)
_LONGEST_EVENT_BYTES = 16 * MIB
_LONGEST_ERROR_BYTES = 64 * 1024


class NotReady(ReplicaFailed):
    """It has answered 503, as a server does that is starting."""


def broken_off() -> ReplicaFailed:
    return ReplicaFailed("replica_failed", "The replica broke off its answer. Send the request again.")


async def require_success(answer: aiohttp.ClientResponse, replica: Replica) -> None:
    if answer.status != 200:
        raise _refusal(answer.status, await _error_of(answer), replica)


class Events:
    """Takes a stream's bytes as they come."""

    def __init__(self) -> None:
        self._unfinished = b""

    def read(self, data: bytes) -> list[Json]:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        if len(self._unfinished) > _LONGEST_EVENT_BYTES:
            raise broken_off()
        return [
            orjson.loads(payload)
            for line in lines
            if line.startswith(b"data:") and (payload := line[5:].strip()) and payload != b"[DONE]"
        ]


async def chunks_of(answer: aiohttp.ClientResponse, replica: Replica) -> AsyncGenerator[list[Json], None]:
    """Yields together the chunks that arrived together, so that they cost the client one write."""
    await require_success(answer, replica)
    events = Events()
    while data := await answer.content.readany():
        for number, chunk in enumerate(chunks := events.read(data)):
            if error := chunk.get("error"):  # vLLM reports these under status 200
                yield chunks[:number]
                raise _refusal(error.get("code") if isinstance(error, dict) else None, error, replica)
        yield chunks


async def _error_of(answer: aiohttp.ClientResponse) -> object:
    content = b""
    while len(content) < _LONGEST_ERROR_BYTES and (data := await answer.content.readany()):
        content += data
    with suppress(orjson.JSONDecodeError, AttributeError):
        body = orjson.loads(content)
        return body.get("error", body)
    return None


def _refusal(status: object, error: object, replica: Replica) -> Refusal:
    details = error if isinstance(error, dict) else {"message": error}
    message = str(details.get("message") or f"HTTP {status}")[:2000]
    if status in (400, 413, 422) or (replica.dialect == "llamacpp" and _LLAMACPP_CLIENT_ERROR.search(message)):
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
    return (NotReady if status == 503 else ReplicaFailed)(
        "replica_failed", f"The replica failed: {f'HTTP {status}' if replica.is_provider else message}"
    )
