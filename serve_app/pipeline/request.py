"""A tenant's request, checked as far as slots, money and safety depend on it. The replica checks the rest."""

import hashlib
import sys
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import orjson

from cluster.common.chunks import Json
from cluster.common.errors import Invalid
from cluster.config.models import Task
from cluster.protocol.snapshot import Replica, Route
from serve_app.common.json_input import parse_object, validate
from serve_app.pipeline import continuation
from serve_app.pipeline.dialects import Translations, metering_fields
from serve_app.pipeline.exchange import Demand
from serve_app.pipeline.fields import Endpoint
from serve_app.pipeline.media import MEDIUM_TOKENS, checked_media
from serve_app.pipeline.meter import Shape
from serve_app.pipeline.request_schema import ChatRequest, CompletionRequest
from serve_app.pipeline.sizing import estimate_input, estimate_tokens

_READ_BY_THE_MODEL: dict[Endpoint, tuple[str, ...]] = {
    "chat/completions": ("messages", "tools", "response_format", "chat_template_kwargs", "documents"),
    "completions": ("prompt", "suffix"),
}
_COMPLETION_TOKENS = 16
"""OpenAI's default; llama.cpp's is no limit."""
_TEMPLATE_TOKENS = 512
"""Held from a balance for what a chat template adds to the prompt."""
_MOST_TEMPLATE_TOKENS, _MOST_MEDIUM_TOKENS = 4096, 65_536
"""The most that a replica is believed to add to a prompt, and to make of one image, sound or video."""
_MOST_ECHOED_LOGPROBS = 50_000
"""A prompt's log probabilities all come in one event, which is parsed at once."""
_OPENING_BYTES = 256


@dataclass(frozen=True)
class Request:
    """A request for generation. It holds no parsed part of the body, so a worker process can return it cheaply."""

    endpoint: Endpoint
    translations: Translations
    identity: bytes
    """A digest of the body."""
    opening: bytes
    """A digest of what every later turn of its conversation repeats."""
    input_bytes: int
    """Without those of media."""
    input_tokens: int
    """An estimate."""
    media: int
    media_bytes: int
    model: str
    stream: bool
    wants_usage: bool
    max_tokens: int | None
    uses_max_completion_tokens: bool
    n: int
    prompts: int
    can_continue: bool
    stops: list[str]
    """The stop strings of a request that can be continued."""

    @property
    def sequences(self) -> int:
        return self.n * self.prompts

    def demand(self, route: Route, salt: str) -> Demand:
        """`salt` keeps apart the conversations of different tenants."""
        self._check_against(route)
        room = route.context * self.prompts
        # A provider may take a longer prompt than the configuration says, and it is billed all the same.
        billable = sys.maxsize if any(replica.is_provider for replica in route.replicas) else room
        template = _TEMPLATE_TOKENS if self.endpoint == "chat/completions" else self.prompts
        return Demand(
            self.sequences,
            input_tokens=min(self.input_tokens, room),
            input_bytes=min(max(self.input_bytes, self.input_tokens), billable),
            most_input_tokens=min(
                max(self.input_bytes + template, self.input_tokens, room if self.media else 0), billable
            ),
            max_tokens=self.max_tokens,
            conversation=zlib.crc32(salt.encode() + self.opening),
            can_continue=self.can_continue,
            unsuitable=self.translations.unsuitable(route.replicas),
        )

    def shape(self, context: int = 0) -> Shape:
        """A token is at least a byte, so only a template and media can make more tokens than the request has bytes."""
        added = self.prompts * _MOST_TEMPLATE_TOKENS + self.media * max(context, _MOST_MEDIUM_TOKENS)
        most_input = self.input_bytes + self.media_bytes + added
        return Shape(self.sequences, self.n, self.input_tokens, most_input, self.max_tokens, context)

    def fields_for(self, replica: Replica, cache_salt: str, cap: int | None = None) -> Json:
        """`cap` stands in for a missing max_tokens."""
        fields = self.translations.fields_for(replica) | metering_fields(replica.dialect, cache_salt)
        if max_tokens := self.max_tokens or cap:
            # OpenAI's newer models know only the newer name, and most other servers only the older.
            newer = replica.dialect == "openai" and self.uses_max_completion_tokens
            fields["max_completion_tokens" if newer else "max_tokens"] = max_tokens
        return fields

    def _check_against(self, route: Route) -> None:
        require_task(route, "generate")
        if self.sequences > route.slots:
            raise Invalid(
                "too_many_sequences",
                f"This request needs {self.sequences} slots, one for each choice of each prompt, and a replica "
                f"of {route.model} has {route.slots}. Split it up.",
                param="n" if self.n > 1 else "prompt",
            )
        if (self.max_tokens or 0) > route.context:
            raise Invalid(
                "context_length_exceeded",
                f"max_tokens is {self.max_tokens}, but the context of {route.model} is {route.context} tokens.",
                param="max_tokens",
            )


def require_task(route: Route, task: Task) -> None:
    if route.task != task:
        use = "/v1/embeddings" if route.task == "embed" else "/v1/chat/completions or /v1/completions"
        raise Invalid("wrong_endpoint", f"The model {route.model} is served at {use}.", param="model")


def parse_request(endpoint: Endpoint, content: bytes, media_hosts: Collection[str] = ()) -> Request:
    return request_of(endpoint, parse_object(content), media_hosts)


def request_of(endpoint: Endpoint, body: Json, media_hosts: Collection[str] = ()) -> Request:
    fields = validate(body, ChatRequest) if endpoint == "chat/completions" else validate(body, CompletionRequest)
    stops, max_tokens = _list_stops(fields.stop), fields.max_completion_tokens or fields.max_tokens
    media = checked_media(body["messages"], media_hosts) if isinstance(fields, ChatRequest) else []
    text = b"".join(orjson.dumps(body[name]) for name in _READ_BY_THE_MODEL[endpoint] if body.get(name))
    in_media = orjson.dumps(media) if media else b""
    if isinstance(fields, ChatRequest):
        prompts, opening = 1, _opening_of(body["messages"])
        input_tokens = estimate_tokens(text, besides=in_media) + MEDIUM_TOKENS * len(media)
    else:
        inputs = list_inputs(fields.prompt, "prompt")
        sizes = list(map(estimate_input, inputs))
        if body.get("echo") and fields.logprobs is not None:
            _require_few_logprobs(max(sizes) * (fields.logprobs + 1))
        prompts, opening, input_tokens = len(inputs), text[:_OPENING_BYTES], sum(sizes)
        max_tokens, body["prompt"] = max_tokens or _COMPLETION_TOKENS, inputs if prompts > 1 else inputs[0]
    can_continue = (fields.n or 1) * prompts == 1 and continuation.can_continue(endpoint, body, stops)
    return Request(
        endpoint=endpoint,
        translations=Translations(endpoint, body),
        identity=hashlib.sha256(orjson.dumps(body)).digest(),
        opening=hashlib.sha256(opening).digest(),
        input_bytes=len(text) - len(in_media),
        input_tokens=input_tokens,
        media=len(media),
        media_bytes=len(in_media),
        model=fields.model,
        stream=bool(fields.stream),
        wants_usage=bool(fields.stream_options and fields.stream_options.include_usage),
        max_tokens=max_tokens,
        uses_max_completion_tokens=isinstance(fields, ChatRequest) and bool(fields.max_completion_tokens),
        n=fields.n or 1,
        prompts=prompts,
        can_continue=can_continue,
        stops=stops if can_continue else [],
    )


def list_inputs(given: Any, param: str) -> list[str | list[int]]:
    def is_one(value: object) -> bool:
        # Never empty: llama.cpp answers that with the token counts of whoever had the slot before.
        is_tokens = isinstance(value, list) and all(type(token) is int for token in value)
        return bool(value) and (isinstance(value, str) or is_tokens)

    if is_one(given):
        return [given]
    if isinstance(given, list) and given and all(map(is_one, given)):
        return given
    raise Invalid("invalid_value", f"{param}: give text, token ids, or a list of either; none empty.", param=param)


def _list_stops(stop: Any) -> list[str]:
    stops = stop if isinstance(stop, list) else [] if stop in (None, "") else [stop]
    if not all(isinstance(one, str) for one in stops):
        raise Invalid("invalid_value", "stop: give text or a list of texts.", param="stop")
    return stops


def _opening_of(messages: list[Json]) -> bytes:
    roles = [message["role"] for message in messages]
    return orjson.dumps(messages[: roles.index("user") + 1 if "user" in roles else 1])


def _require_few_logprobs(echoed: int) -> None:
    if echoed > _MOST_ECHOED_LOGPROBS:
        message = f"logprobs: with echo, a prompt may have about {_MOST_ECHOED_LOGPROBS} in all. Ask for fewer."
        raise Invalid("invalid_value", message, param="logprobs")
