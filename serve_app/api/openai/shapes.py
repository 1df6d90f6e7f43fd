"""The answers under /v1, for the schema alone. Replicas may add fields, and nothing is validated on its way out."""

from typing import Literal

from pydantic import BaseModel, Field

from cluster.common.chunks import Json


class Model(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int = Field(description="Its context, in tokens")


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[Model]


class InputUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class Usage(InputUsage):
    completion_tokens: int


class _Choice(BaseModel):
    index: int
    finish_reason: str | None
    logprobs: Json | None


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    tool_calls: list[Json] = []


class ChatChoice(_Choice):
    message: AssistantMessage


class CompletionChoice(_Choice):
    text: str


class _Generated(BaseModel):
    id: str
    created: int
    model: str
    usage: Usage


class ChatCompletion(_Generated):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class Completion(_Generated):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class _Piece(BaseModel):
    index: int
    finish_reason: str | None = None
    logprobs: Json | None = None


class ChatPiece(_Piece):
    delta: Json


class CompletionPiece(_Piece):
    text: str


class _Chunk(BaseModel):
    id: str
    created: int
    model: str
    usage: Usage | None = Field(default=None, description="In a last chunk with no choices, with `include_usage`")


class ChatChunk(_Chunk):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatPiece]


class CompletionChunk(_Chunk):
    object: Literal["text_completion"]
    choices: list[CompletionPiece]


class Vector(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str = Field(description="In base64, if that was asked for")


class Embeddings(BaseModel):
    object: Literal["list"]
    model: str
    data: list[Vector]
    usage: InputUsage


class OutputItem(BaseModel):
    id: str
    type: Literal["message", "reasoning", "function_call"]


class ResponseUsage(BaseModel):
    input_tokens: int
    output_tokens: int
    total_tokens: int


class ResponseFailure(BaseModel):
    code: str
    message: str
    slotbook_code: str


class Response(BaseModel):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["queued", "in_progress", "completed", "incomplete", "cancelled", "failed"]
    output: list[OutputItem]
    usage: ResponseUsage | None
    error: ResponseFailure | None
    incomplete_details: Json | None


class ResponseEvent(BaseModel):
    type: str
    sequence_number: int
    response: Response | None = None


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response"]
    deleted: Literal[True]
