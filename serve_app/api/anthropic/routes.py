"""Serves /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from fastapi import APIRouter
from starlette.responses import Response

from cluster.common.chunks import Json
from cluster.common.errors import Refusal
from cluster.protocol.callers import RateLimits
from cluster.protocol.snapshot import Route
from serve_app.api.anthropic import errors, shapes
from serve_app.api.anthropic.output import MessageBuilder, ThinkingDisplay, encode_events
from serve_app.api.anthropic.translation import MessageRequest, TokenCountRequest, translate
from serve_app.api.protocol import ApiProtocol, ClientCall, RunRoute
from serve_app.common.bodies import EventStream, JsonReply, send_json
from serve_app.common.reply import ClientReply
from serve_app.pipeline.generation import GenerationHandler
from serve_app.pipeline.request import GenerationRequest, request_of, require_task
from serve_app.pipeline.run import Run

_EXAMPLE: Json = {"model": "smol", "messages": [{"role": "user", "content": "Hi"}]}
_route = partial(RunRoute, error=shapes.MessageErrorAnswer, own_refusals=shapes.OWN_REFUSALS)
_COUNT = _route("/v1/messages/count_tokens", "count_tokens", TokenCountRequest, _EXAMPLE, shapes.TokenCountAnswer)
_CREATE = _route(
    "/v1/messages",
    "create_message",
    MessageRequest,
    _EXAMPLE | {"max_tokens": 16},
    shapes.MessageAnswer,
    shapes.MessageEvent,
)


class _Parsed(NamedTuple):
    request: GenerationRequest
    thinking: ThinkingDisplay
    headers: dict[str, str]


class AnthropicProtocol(ApiProtocol):
    run_routes = (_CREATE, _COUNT)
    router = APIRouter()

    async def serve(self, call: ClientCall) -> None:
        form = TokenCountRequest if call.path == _COUNT.path else MessageRequest
        parser = partial(_parse, form=form, media_hosts=self.gateway.snapshot.config.media_hosts)
        request, thinking, headers = await call.body.parse(parser, await call.body.read())
        call.options.record.requested_model = request.model
        route, headers = self.gateway.router.route(request.model, call.caller), headers | errors.request_id_header()
        if call.path == _COUNT.path:
            answer, record = {"input_tokens": await self._count(call, request, route)}, call.options.record
            record.model, record.outcome, record.status = route.model, "completed", 200
            return await send_json(call.send, answer, headers)
        builder = MessageBuilder(request.model, thinking, request.max_tokens or 0, route.context)
        reply: ClientReply = WholeMessage(call.send, builder)
        if request.stream:
            reply = StreamedMessage(
                call.send, builder, request, route.context, bool(route.fallbacks), writer=call.writer
            )
        reply.own_headers = headers
        handler = GenerationHandler(request, self.gateway.cache_salt(call.caller), reply)
        try:
            return await Run(self.gateway, call.caller, handler, call.options).serve(call.receive)
        except Refusal as refusal:
            raise errors.reworded(refusal, request, route.context) from None

    def error_response(self, refusal: Refusal) -> Response:
        return errors.error_response(refusal)

    async def _count(self, call: ClientCall, request: GenerationRequest, route: Route) -> int:
        """Counts as the scheduler does, but past the context too. No replica is asked, so nothing is charged."""
        gateway, caller, prompt = self.gateway, call.caller, request.prompt
        require_task(route, "generate")
        # An agent counts many texts at once, and that must not use up the requests that it needs for its work.
        limits = {f"{key}/count_tokens": RateLimits(its.requests_per_minute) for key, its in caller.rate_limits.items()}
        permit = await gateway.rate_limiter.acquire(f"{caller.key}/count_tokens", limits, 0)
        permit.release(0)
        salt = gateway.cache_salt(caller)
        counted, share = await gateway.tokenizers.count(route, prompt.text, salt) if prompt.text else (0, 0)
        return gateway.prompt_counter.count(route.model, salt, prompt.features(counted, share)).tokens


@dataclass
class StreamedMessage(EventStream):
    """Sends the events that each chunk causes."""

    builder: MessageBuilder
    request: GenerationRequest
    context: int
    may_fall_back: bool = False
    """Only the first event names the model, so it then waits for the answer, and pings may come before it."""
    _has_started = False

    def opening(self) -> list[bytes]:
        return [] if self.may_fall_back else encode_events(self._start())

    def events(self, chunks: list[Json]) -> list[bytes]:
        return encode_events(self._start() + self.builder.add(chunks))

    def rename(self, model: str, context: int) -> None:
        self.builder.rename(model, context)

    def ping(self) -> list[bytes]:
        return encode_events([{"type": "ping"}])

    def closing(self, usage: Json) -> list[bytes]:
        return encode_events(self._start() + self.builder.finish(usage))

    def failure(self, refusal: Refusal) -> list[bytes]:
        return encode_events([errors.error_body(errors.reworded(refusal, self.request, self.context))])

    def _start(self) -> list[Json]:
        has_started, self._has_started = self._has_started, True
        return [] if has_started else [self.builder.opening(self.request.input_tokens)]


@dataclass
class WholeMessage(JsonReply):
    """Sends the Message once it is whole."""

    builder: MessageBuilder

    def gather(self, chunks: list[Json]) -> None:
        self.builder.add(chunks)

    def whole(self, usage: Json) -> Json:
        return self.builder.whole(usage)

    def reset(self) -> bool:
        self.builder.reset()
        return True

    def rename(self, model: str, context: int) -> None:
        self.builder.rename(model, context)


def _parse(content: bytes, form: type[TokenCountRequest], media_hosts: Collection[str]) -> _Parsed:
    chat, substitutes, thinking, dropped_tools = translate(content, form)
    headers = {"x-slotbook-dropped-tools": ", ".join(dropped_tools)} if dropped_tools else {}
    request = request_of("chat/completions", chat, media_hosts, substitutes)
    request.wants_met_stop = True
    return _Parsed(request, thinking, headers)
