"""Sends OpenTelemetry traces to a collector, by OTLP over HTTP.

A request only gets its ids. Its spans are made from its record after it has ended, so they hold no text, and no request
waits for a collector. What a collector does not take is dropped.
"""

import asyncio
import logging
import os
import re
import secrets
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from importlib.metadata import version
from typing import Any
from urllib.parse import unquote

import aiohttp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.sdk.resources import OTELResourceDetector

from cluster.common.event_loop import in_slices
from cluster.common.proxies import proxy_for
from cluster.config.schema import GatewayConfig
from serve_app.common.replica_errors import CONNECTION_ERRORS
from serve_app.common.request_record import RequestRecord

logger = logging.getLogger(__name__)

_PATH = "/v1/traces"
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")
_MOST_WAITING, _REQUESTS_PER_BATCH = 10_000, 250
_MOST_UNANSWERED = 100
"""Of one key's requests that got no answer, this many a second are traced."""
_SEND_WITHIN_S, _RETRY_AFTER_S = 10, 5
_OPERATIONS = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/responses/compact"), "chat"),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank"), "rerank"),
    "/v1/completions": "text_completion",
    "/v1/embeddings": "embeddings",
}


class Tracer:
    def __init__(self, node: str) -> None:
        self.url: str | None = None
        """Tracing is off without it."""
        self._node = node
        self._waiting: deque[RequestRecord] = deque(maxlen=_MOST_WAITING)
        self._has_work = asyncio.Event()
        self._is_failing = False

    def configure(self, config: GatewayConfig) -> None:
        """The variables are OpenTelemetry's own. The one for traces is a whole URL, and the other lacks the path."""
        base = config.otlp_endpoint or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT", "").strip()
        whole = "" if config.otlp_endpoint else os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "").strip()
        self.url = whole or (base.rstrip("/").removesuffix(_PATH) + _PATH if base else None)

    def begin(self, record: RequestRecord, traceparent: bytes) -> str:
        """Gives a request its place in the client's trace, or in a new one. Returns the header for its replica."""
        parent = _TRACEPARENT.fullmatch(traceparent.decode("latin-1").strip())
        trace_id, parent_id, flags = parent.groups()[:3] if parent else (secrets.token_hex(16), "", "01")
        if not int(flags, 16) & 1:  # The client has decided not to keep this trace.
            return f"00-{trace_id}-{parent_id}-00"
        record.trace_id, record._span_id, record._parent_span_id = trace_id, secrets.token_hex(8), parent_id
        return f"00-{trace_id}-{record._span_id}-01"

    def add(self, ended: Iterable[RequestRecord]) -> None:
        unanswered: Counter[str | None] = Counter()
        for record in (record for record in ended if record.trace_id):
            unanswered[record.key] += not record.input_tokens
            if record.input_tokens or unanswered[record.key] <= _MOST_UNANSWERED:
                self._waiting.append(record)
                self._has_work.set()

    async def send_when_due(self) -> None:
        await self._has_work.wait()
        self._has_work.clear()
        await self.send()
        await asyncio.sleep(_RETRY_AFTER_S if self._is_failing else 0)

    async def send(self) -> None:
        """Sends all that waits. After a failure it drops the rest, so a dead collector costs little time either."""
        while self._waiting and (url := self.url):
            batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), _REQUESTS_PER_BATCH))]
            fault = await _post(url, await self._encode(batch))
            if fault and not self._is_failing:
                logger.warning("Traces are dropped until the collector takes them again: %s", fault)
            self._is_failing = bool(fault)
            if fault:
                break
        self._waiting.clear()

    async def _encode(self, records: list[RequestRecord]) -> bytes:
        message = ExportTraceServiceRequest()
        own = message.resource_spans.add()
        own.resource.attributes.extend(_attributes(self._resource))
        scope = own.scope_spans.add(scope={"name": "slotbook"})
        async for record in in_slices(records, 10):
            scope.spans.extend(_spans_of(record))
        return bytes(message.SerializeToString())

    @cached_property
    def _resource(self) -> dict[str, object]:
        """OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES replace these values, and add to them."""
        own = {"service.name": "slotbook", "service.version": version("slotbook"), "service.instance.id": self._node}
        return {**own, **OTELResourceDetector().detect().attributes}


async def _post(url: str, body: bytes) -> str | None:
    """Returns why the collector did not take the spans, in words that hold neither its URL nor a header."""
    given = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_HEADERS") or os.environ.get("OTEL_EXPORTER_OTLP_HEADERS", "")
    pairs = (part.partition("=") for part in given.split(",") if "=" in part)
    headers = {name.strip(): unquote(value).strip() for name, _, value in pairs}
    headers["content-type"] = "application/x-protobuf"
    options: dict[str, Any] = {"timeout": aiohttp.ClientTimeout(_SEND_WITHIN_S), "allow_redirects": False}
    try:
        async with aiohttp.request("POST", url, data=body, headers=headers, proxy=proxy_for(url), **options) as answer:
            return None if answer.status < 300 else f"it answers HTTP {answer.status}."
    except (*CONNECTION_ERRORS, ValueError) as error:
        return f"it does not answer ({type(error).__name__}). It must take OTLP over HTTP, usually on port 4318."


def _spans_of(record: RequestRecord) -> Iterator[Span]:
    """Yields the request's span, and within it one for each wait and for each attempt at a replica."""
    arrived_ns, trace_id = round(record.at.timestamp() * 1e6) * 1000, bytes.fromhex(record.trace_id or "")

    def span(name: str, start_s: float, end_s: float, attributes: Mapping[str, object], **fields: Any) -> Span:
        fields = {"span_id": secrets.token_bytes(8), "parent_span_id": bytes.fromhex(record._span_id), **fields}
        return Span(
            name=name,
            trace_id=trace_id,
            start_time_unix_nano=arrived_ns + round(start_s * 1e9),
            end_time_unix_nano=arrived_ns + round(end_s * 1e9),
            attributes=_attributes(attributes),
            **fields,
        )

    # Only a model that exists goes into the name, of which there must be few.
    name = " ".join(filter(None, (_OPERATIONS.get(record.endpoint, record.endpoint), record.model)))
    ids = {"span_id": bytes.fromhex(record._span_id), "parent_span_id": bytes.fromhex(record._parent_span_id)}
    status = Status(code=Status.STATUS_CODE_ERROR) if record.outcome in ("failed", "refused") else None
    yield span(name, 0, record.duration_s, _describe(record), kind=Span.SPAN_KIND_SERVER, status=status, **ids)
    for one in record.attempts:
        if one.queue_reason != "none":
            queue = {"slotbook.model": one.model, "slotbook.queue_reason": one.queue_reason}
            yield span("queue", one.queued_s, one.started_s or one.ended_s, queue, kind=Span.SPAN_KIND_INTERNAL)
        if one.started_s is not None:
            names = ("model", "replica", "tier", "preempted_for")
            place = {f"slotbook.{name}": getattr(one, name) for name in names}
            yield span("attempt", one.started_s, one.ended_s, place, kind=Span.SPAN_KIND_INTERNAL)


def _describe(record: RequestRecord) -> dict[str, object]:
    """Uses the names of the GenAI conventions where they have one."""
    own = ("tenant", "key", "member", "tags", "tier", "booking", "overflow", "outcome", "tokens_per_s", "charged_nanos")
    answer = {
        "gen_ai.response.model": record.model,
        "gen_ai.response.id": record.response_id,
        "gen_ai.response.time_to_first_chunk": record.first_token_s,
        "gen_ai.usage.input_tokens": record.input_tokens,
        "gen_ai.usage.cache_read.input_tokens": record.cached_input_tokens,
        "gen_ai.usage.output_tokens": record.output_tokens,
    }
    return {
        "gen_ai.operation.name": _OPERATIONS.get(record.endpoint),
        "gen_ai.provider.name": "slotbook",
        "gen_ai.request.model": record.requested_model,
        "gen_ai.request.max_tokens": record.max_tokens,
        **(answer if record.input_tokens else {}),
        "error.type": record.error,
        "http.request.method": "POST",
        "http.route": record.endpoint,
        "http.response.status_code": record.status,
        "user.id": record.user,
        "slotbook.request_id": record.id,
        **{f"slotbook.{name}": getattr(record, name) for name in own},
    }


def _attributes(named: Mapping[str, object]) -> list[KeyValue]:
    return [KeyValue(key=name, value=_value(value)) for name, value in named.items() if value not in (None, "", ())]


def _value(value: Any) -> AnyValue:
    if isinstance(value, tuple):
        return AnyValue(array_value=ArrayValue(values=map(_value, value)))
    return AnyValue(**{{str: "string_value", int: "int_value", float: "double_value"}[type(value)]: value})
