"""Reads a replica's answer: its status, then its events."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import suppress

import aiohttp
import orjson

from cluster.common.chunks import Json
from cluster.common.errors import Busy, Invalid, Refusal, ReplicaFailed
from cluster.common.units import MIB
from cluster.protocol.snapshot import Replica
from serve_app.pipeline.meter import Meter, estimate_output

BROKEN = (aiohttp.ClientError, OSError)
"""What a connection raises."""
MALFORMED = (ValueError, TypeError, LookupError, AttributeError)
"""What reading an answer that is not in OpenAI's form raises."""

# It gives these mistakes in a request the status 500, which clients would retry.
_LLAMACPP_CLIENT_ERROR = re.compile(
    r"^Failed to parse (tools|messages)|is not supported|json\.exception|Jinja Exception"
)
_GIVEN_UP = ("abort", "error", "cancelled", "timeout", "network_error", "insufficient_system_resource")
"""The finish reasons with which servers report that they dropped a request."""
_BYTES_PER_TURN = 64 * 1024
_USAGE_WITHIN_S = 3
_CLOSE_WITHIN_S = 0.05
"""A stream that ends this soon after [DONE] leaves a connection that can be used again."""
LONGEST_EVENT_BYTES = 16 * MIB
_LONGEST_ERROR_BYTES = 64 * 1024


class NotReady(ReplicaFailed):
    """It has answered 503, as a server does that is starting."""


def broken_off() -> ReplicaFailed:
    return ReplicaFailed("replica_failed", "The replica broke off its answer. Send the request again.")


async def require_success(answer: aiohttp.ClientResponse, replica: Replica) -> None:
    if answer.status != 200:
        raise _refusal(answer.status, await _error_of(answer), replica)


class Events:
    """Reads a stream of server-sent events, and knows when nothing more is worth waiting for."""

    def __init__(self, answer: aiohttp.ClientResponse) -> None:
        self._content = answer.content
        self._backlog = b""
        self._unfinished = bytearray()
        self.is_done = False
        self._last_by: float | None = None

    async def receive(self, *, is_finished: bool) -> bytes:
        """Returns the next bytes, or none at the end. A backlog comes in parts, with other requests' turns between."""
        if self._backlog:
            await asyncio.sleep(0)
        data = self._backlog or await self._next(is_finished=is_finished)
        self._backlog = data[_BYTES_PER_TURN:]
        return data[:_BYTES_PER_TURN]

    async def _next(self, *, is_finished: bool) -> bytes:
        """Once every choice has finished, a failure is only the end."""
        if not (is_finished or self.is_done):
            return await _read(self._content)
        now = asyncio.get_running_loop().time()
        self._last_by = self._last_by or now + _USAGE_WITHIN_S
        with suppress(*BROKEN):
            async with asyncio.timeout_at(now + _CLOSE_WITHIN_S if self.is_done else self._last_by):
                data = await _read(self._content)
            return b"" if self.is_done else data
        return b""

    def parse(self, data: bytes) -> list[Json]:
        if self.is_done:
            return []
        *lines, rest = data.split(b"\n")
        if lines and self._unfinished:
            lines[0], self._unfinished = bytes(self._unfinished + lines[0]), bytearray()
        self._unfinished += rest
        if len(self._unfinished) > LONGEST_EVENT_BYTES:
            raise broken_off()
        payloads = [payload for line in lines if line.startswith(b"data:") and (payload := line[5:].strip())]
        if b"[DONE]" in payloads:
            self.is_done, payloads = True, payloads[: payloads.index(b"[DONE]")]
        return list(map(orjson.loads, payloads))


async def chunks_of(answer: aiohttp.ClientResponse, replica: Replica, meter: Meter) -> AsyncGenerator[list[Json], None]:
    """Yields together the chunks that arrived together, so that they cost the client one write.

    The caller gives them to the meter.
    """
    await require_success(answer, replica)
    events = Events(answer)
    while data := await events.receive(is_finished=meter.is_finished):
        for number, chunk in enumerate(chunks := events.parse(data)):
            if error := chunk.get("error"):  # vLLM reports these under status 200
                yield chunks[:number]
                if meter.is_finished:
                    return
                raise _refusal(error.get("code") if isinstance(error, dict) else None, error, replica)
            for choice in chunk.get("choices") or ():
                if choice.get("finish_reason") in _GIVEN_UP:
                    choice["finish_reason"] = None
                    yield chunks[: number + bool(estimate_output(choice))]
                    raise broken_off()
        yield chunks
    if events.is_done and (param := meter.ignored_param):
        message = f"{param}: this model's server gave fewer choices than were asked for. Send a request for each."
        raise Invalid("unsupported_parameter", message, param=param)


async def _read(content: aiohttp.StreamReader) -> bytes:
    try:
        return await content.readany()
    except aiohttp.ClientPayloadError as error:
        # aiohttp reports a dropped connection ahead of the bytes that came before it, which may end the answer.
        content.set_exception(None)  # type: ignore[arg-type]
        data = content.read_nowait()
        content.set_exception(error)
        if not data:
            raise
        return data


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
    cause = f"HTTP {status}" if isinstance(status, int) else "it reported an error during its answer."
    message = str(details.get("message") or cause)[:2000]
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
        "replica_failed", f"The replica failed: {cause if replica.is_provider else message}"
    )
