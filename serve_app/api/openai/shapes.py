"""Describes OpenAI's answers for /openapi.json. Replicas may add fields, and nothing is validated on its way out."""

from typing import Literal

from pydantic import BaseModel, Field

from cluster.common.chunks import Json


class Prices(BaseModel):
    input_mtok: str = Field(description="Of a million input tokens of spot requests")
    cached_input_mtok: str
    output_mtok: str
    seat_tok_s_hour: str | None = Field(description="Of one token/s for an hour. If null, a quote derives it")
    batch_factor: str | None = Field(default=None, description="A batch pays this share of the prices of tokens")


class Model(BaseModel):
    """Anthropic's clients read this route too, so their names follow OpenAI's."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int = Field(description="Its context, in tokens")
    context: int | None = Field(description="The same, but null where Slotbook can only assume it")
    prices: Prices | None
    display_name: str
    max_input_tokens: int
    type: Literal["model"] = "model"
    created_at: str = "1970-01-01T00:00:00Z"
    lifecycle: Literal["active"] = "active"


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[Model]
    has_more: Literal[False] = False


class InputUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class Usage(InputUsage):
    completion_tokens: int


FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]


class _WholeChoice(BaseModel):
    index: int
    finish_reason: FinishReason
    logprobs: Json | None


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    refusal: str | None
    annotations: list[Json]
    reasoning_content: str | None = None
    reasoning: str | None = Field(default=None, description="The same as `reasoning_content`")
    tool_calls: list[Json] = []


class ChatChoice(_WholeChoice):
    message: AssistantMessage


class CompletionChoice(_WholeChoice):
    text: str


class _Generated(BaseModel):
    id: str
    created: int
    model: str


class _Whole(_Generated):
    usage: Usage


class ChatCompletion(_Whole):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class Completion(_Whole):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class _StreamedChoice(BaseModel):
    index: int
    finish_reason: FinishReason | None
    logprobs: Json | None


class ChatChunkChoice(_StreamedChoice):
    delta: Json


class CompletionChunkChoice(_StreamedChoice):
    text: str


class _Chunk(_Generated):
    usage: Usage | None = Field(default=None, description="In a last chunk with no choices, with `include_usage`")


class ChatChunk(_Chunk):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]


class CompletionChunk(_Chunk):
    object: Literal["text_completion"]
    choices: list[CompletionChunkChoice]


class Vector(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str = Field(description="In base64, if that was asked for")


class Embeddings(BaseModel):
    object: Literal["list"]
    model: str
    data: list[Vector]
    truncated: Literal[True] | None = Field(default=None, description="An input was cut to the model's context")
    usage: InputUsage
