"""Sends one of a batch's requests to its endpoint as a client would, and makes a line of the results of the answer."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import orjson
from starlette.types import Message

from cluster.common.chunks import Json
from cluster.common.errors import Refusal
from cluster.common.ids import new_id
from cluster.protocol.batches import BatchStop, BatchTerms
from cluster.protocol.callers import Caller
from cluster.protocol.records import UsageRecord
from serve_app.api.batches.store import FileStore, IndexEntry
from serve_app.api.protocol import ClientCall
from serve_app.common.bodies import BodyLimiter, RunBody, parse_aside
from serve_app.common.errors import error_body, status_of
from serve_app.common.request_record import RequestRecord
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.context import RunOptions

_REASONING_TOKENS = re.compile(rb'"reasoning_tokens":(\d+)')


class Endpoints(NamedTuple):
    """What all batches of a gateway share in order to send their requests."""

    gateway: Gateway
    store: FileStore
    serve: Callable[[ClientCall], Awaitable[None]]
    body_limiter: BodyLimiter
    """Batches have one of their own, so they take none of the room that their tenants have for other requests."""


class Result(NamedTuple):
    line: bytes
    run: UsageRecord | None = None
    """An answer has its usage, and an error has none."""
    reasoning_tokens: int = 0


@dataclass
class BatchRequest:
    """One try at a request."""

    _endpoints: Endpoints
    _terms: BatchTerms
    _number: int
    _entry: IndexEntry

    id: str = field(default_factory=lambda: new_id("req"))
    withdrawn: asyncio.Event = field(default_factory=asyncio.Event)
    """Setting this ends the run, as when a client leaves."""
    _custom_id: str | None = None
    _answer: bytearray = field(default_factory=bytearray)

    async def answer(self, caller: Caller) -> Result:
        """Returns the answer, or raises the endpoint's refusal. The answer's usage is left in `gateway.batch_usage`."""
        (gateway, _, serve, limiter), terms = self._endpoints, self._terms
        record = RequestRecord(self.id, gateway.clock(), terms.endpoint, time.monotonic())
        options = RunOptions(self.id, record, in_background=True, batch_deadline=terms.expires_at)
        body = RunBody(limiter, terms.tenant, gateway.snapshot.config, self._read, self._entry.size, "")
        try:
            await serve(ClientCall(terms.endpoint, {}, caller, options, body, self._until_withdrawn, self._write))
        except BaseException:
            gateway.batch_usage.release([self.id])
            raise
        finally:
            body.release()
        answer = bytes(self._answer).replace(b"\n", b" ")  # JSON has line breaks only between its values.
        reasoning_tokens = int(found[-1]) if (found := _REASONING_TOKENS.findall(answer)) else 0
        return Result(self._line(200, orjson.Fragment(answer)), gateway.batch_usage.runs[self.id], reasoning_tokens)

    @property
    def was_read(self) -> bool:
        return self._custom_id is not None

    def failure(self, refusal: Refusal) -> Result:
        return Result(self._line(status_of(refusal), error_body(refusal)))

    def _line(self, status: int, body: object) -> bytes:
        response = {"status_code": status, "request_id": self.id, "body": body}
        return _line(self._terms, self._number, self._custom_id, response, None)

    async def _read(self) -> Message:
        """The line is read only when the endpoint has found room for it."""
        line = await self._endpoints.store.request(self._terms.input_file, self._entry)
        self._custom_id, body = await parse_aside(_id_and_body, line)
        return {"type": "http.request", "body": body}

    async def _until_withdrawn(self) -> Message:
        await self.withdrawn.wait()
        return {"type": "http.disconnect"}

    async def _write(self, message: Message) -> None:
        self._answer += message.get("body", b"")


def never_run(terms: BatchTerms, number: int, custom_id: str, stop: BatchStop) -> Result:
    return Result(_line(terms, number, custom_id, None, {"code": stop.code, "message": stop.message}))


def _line(terms: BatchTerms, number: int, custom_id: str | None, response: Json | None, error: Json | None) -> bytes:
    """The ids sort in the order of the input file."""
    name = f"batch_req_{terms.id.removeprefix('batch_')}{number:05}"
    line = {"id": name, "custom_id": custom_id, "response": response, "error": error}
    return orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z)


def _id_and_body(line: bytes) -> tuple[str, bytes]:
    """An answer comes whole. A Response is stored only if it asks to be, or a batch would crowd out all the others."""
    request = orjson.loads(line)
    body = {name: value for name, value in request["body"].items() if name not in ("stream", "stream_options")}
    if request["url"] == "/v1/responses":
        body = {"store": False} | body | {"background": False}
    return request["custom_id"], orjson.dumps(body)
