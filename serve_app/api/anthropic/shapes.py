"""Describes the answers of /v1/messages for /openapi.json. Nothing is validated on its way out."""

from typing import Literal

from pydantic import BaseModel, Field

OWN_REFUSALS = {
    402: "The balance or a budget does not cover it",
    429: "A rate limit does not allow it",
    504: "The client's own deadline has passed",
    529: "No slot came free",
}


class MessageBlock(BaseModel):
    type: Literal["text", "thinking", "tool_use"]


class MessageUsage(BaseModel):
    input_tokens: int = Field(description="Without those that were read from the cache")
    cache_read_input_tokens: int
    output_tokens: int


class MessageAnswer(BaseModel):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[MessageBlock]
    stop_reason: str | None
    stop_sequence: str | None
    usage: MessageUsage


class MessageEvent(BaseModel):
    type: str
    index: int | None = None
    message: MessageAnswer | None = None
    usage: MessageUsage | None = None


class TokenCountAnswer(BaseModel):
    input_tokens: int


class MessageError(BaseModel):
    type: str
    message: str
    code: str = Field(description="Stable, unlike the message. The reference lists them")


class MessageErrorAnswer(BaseModel):
    type: Literal["error"]
    error: MessageError
    request_id: str
