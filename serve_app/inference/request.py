"""A tenant's request, checked as far as slots, money and safety depend on it. The replica checks the rest."""

import sys
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, Field, SkipValidation, ValidationError

from cluster.chunks import Json
from cluster.config import Task
from cluster.errors import Invalid
from cluster.ledger.messages import Route
from serve_app.errors import invalid_field, invalid_json
from serve_app.inference.exchange import Demand
from serve_app.inference.media import MEDIUM_TOKENS, checked_media
from serve_app.inference.sizing import estimate_tokens

Endpoint = Literal["chat/completions", "completions"]

_READ_BY_THE_MODEL: dict[Endpoint, tuple[str, ...]] = {
    "chat/completions": ("messages", "tools", "response_format", "chat_template_kwargs"),
    "completions": ("prompt", "suffix"),
}
_COMPLETION_TOKENS = 16
"""OpenAI's default; llama.cpp's is no limit."""
_TEMPLATE_TOKENS = 512
"""Allowed for what a chat template adds to the prompt."""
_OPENING_BYTES = 256

Inputs = Annotated[str | list[int] | list[str | list[int]], SkipValidation]
"""Typed for the schema. `count_inputs` checks it, with a plainer refusal."""


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class StreamOptions(Strict):
    include_usage: bool | None = None


class _Common(Strict):
    model: str
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = Field(default=None, ge=1)
    max_tokens: int | None = Field(default=None, ge=1)
    # llama.cpp would ignore a value of the wrong type.
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = None


class Message(Strict):
    role: str
    content: SkipValidation[str | list[Json] | None] = None


class ChatRequest(_Common):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    top_logprobs: int | None = Field(default=None, ge=0, le=20)
    chat_template_kwargs: dict[str, Any] | None = None


class CompletionRequest(_Common):
    prompt: Inputs
    logprobs: int | None = Field(default=None, ge=0, le=20)
    best_of: Literal[1] | None = None


@dataclass(frozen=True)
class Request:
    endpoint: Endpoint
    body: Json
    input_bytes: int
    input_tokens: int
    """An estimate."""
    has_media: bool
    model: str
    stream: bool
    wants_usage: bool
    max_tokens: int | None
    n: int
    prompts: int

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
                max(self.input_bytes + template, self.input_tokens, room if self.has_media else 0), billable
            ),
            max_tokens=self.max_tokens,
            conversation=zlib.crc32(salt.encode() + self._opening()) if len(route.replicas) > 1 else None,
        )

    def _opening(self) -> bytes:
        """What every later turn of a conversation repeats."""
        if self.endpoint == "completions":
            return orjson.dumps(self.body["prompt"])[:_OPENING_BYTES]
        roles = [message["role"] for message in self.body["messages"]]
        return orjson.dumps(self.body["messages"][: roles.index("user") + 1 if "user" in roles else 1])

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


Fields = TypeVar("Fields", bound=Strict)


def parse_body(content: bytes, fields: type[Fields]) -> tuple[Json, Fields]:
    try:
        body = orjson.loads(content)
    except orjson.JSONDecodeError as error:
        raise invalid_json(error) from None
    if not isinstance(body, dict):
        raise Invalid("invalid_json", "The body must be a JSON object.")
    try:
        return body, fields.model_validate(body)
    except ValidationError as error:
        raise invalid_field(error.errors()[0]) from None


def require_task(route: Route, task: Task) -> None:
    if route.task != task:
        use = "/v1/embeddings" if route.task == "embed" else "/v1/chat/completions or /v1/completions"
        raise Invalid("wrong_endpoint", f"The model {route.model} is served at {use}.", param="model")


def parse_request(endpoint: Endpoint, content: bytes, media_hosts: Collection[str] = ()) -> Request:
    fields: ChatRequest | CompletionRequest
    is_chat = endpoint == "chat/completions"
    body, fields = parse_body(content, ChatRequest) if is_chat else parse_body(content, CompletionRequest)
    if isinstance(fields, ChatRequest):
        media = checked_media(body["messages"], media_hosts)
        max_tokens, prompts = fields.max_completion_tokens or fields.max_tokens, 1
    else:
        media, max_tokens, prompts = [], fields.max_tokens or _COMPLETION_TOKENS, count_inputs(fields.prompt, "prompt")
    text = b"".join(dump(body[name]) for name in _READ_BY_THE_MODEL[endpoint] if body.get(name))
    in_media = dump(media) if media else b""
    return Request(
        endpoint=endpoint,
        body=body,
        input_bytes=len(text) - len(in_media),
        input_tokens=estimate_tokens(text, besides=in_media) + MEDIUM_TOKENS * len(media),
        has_media=bool(media),
        model=fields.model,
        stream=bool(fields.stream),
        wants_usage=bool(fields.stream_options and fields.stream_options.include_usage),
        max_tokens=max_tokens,
        n=fields.n or 1,
        prompts=prompts,
    )


def dump(value: object) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        raise Invalid("invalid_json", "The body is nested too deeply.") from None


def count_inputs(prompt: object, param: str) -> int:
    def is_one(value: object) -> bool:
        # Never empty: llama.cpp answers that with the token counts of whoever had the slot before.
        is_tokens = isinstance(value, list) and all(type(token) is int for token in value)
        return bool(value) and (isinstance(value, str) or is_tokens)

    if is_one(prompt):
        return 1
    if isinstance(prompt, list) and prompt and all(map(is_one, prompt)):
        return len(prompt)
    raise Invalid("invalid_value", f"{param}: give text, token ids, or a list of either; none empty.", param=param)
