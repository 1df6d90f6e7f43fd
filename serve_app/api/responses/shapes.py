"""Describes the answers of /v1/responses for /openapi.json. Nothing is validated on its way out."""

from typing import Literal

from pydantic import BaseModel

from cluster.common.chunks import Json


class OutputItem(BaseModel):
    id: str
    type: Literal["message", "reasoning", "function_call", "custom_tool_call", "compaction"]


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


class CompactedResponse(BaseModel):
    id: str
    object: Literal["response.compaction"]
    created_at: int
    output: list[OutputItem]
    usage: ResponseUsage


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response"]
    deleted: Literal[True]
