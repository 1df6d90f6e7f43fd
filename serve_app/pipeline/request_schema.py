"""The types of a request's fields, as far as Slotbook checks them. They also describe it in /openapi.json."""

from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation, field_validator

from cluster.common.chunks import Json
from cluster.engines.dialects.llamacpp import LlamaCppSampling
from serve_app.common.bodies import StrictModel
from serve_app.common.errors import invalid_value

Inputs = Annotated[str | list[int] | list[str | list[int]], SkipValidation]
"""The type only describes the field in the schema. `list_inputs` checks the value, and gives a plainer refusal."""


def list_inputs(given: Any, param: str) -> list[str | list[int]]:
    """Takes text, token ids or a list of either, and returns a list."""

    def is_one(value: object) -> bool:
        # None may be empty: llama.cpp answers that with the token counts of whoever had the slot before.
        is_tokens = isinstance(value, list) and all(type(token) is int for token in value)
        return bool(value) and (isinstance(value, str) or is_tokens)

    if is_one(given):
        return [given]
    if isinstance(given, list) and given and all(map(is_one, given)):
        return given
    raise invalid_value(param, "give text, token ids, or a list of either; none empty.")


class ChatStreamOptions(StrictModel):
    include_usage: bool | None = None


class _GenerationFields(StrictModel, LlamaCppSampling):
    model: str = Field(max_length=1024)
    stream: bool | None = None
    stream_options: ChatStreamOptions | None = None
    n: int | None = Field(default=None, ge=1)
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    prompt_cache_key: str | None = Field(default=None, description="Requests with the same key prefer the same replica")
    # The rest are checked only because llama.cpp would ignore a value of the wrong type.
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: float | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    thinking_token_budget: int | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    stop: SkipValidation[str | list[str] | None] = None
    response_format: Json | None = None
    structured_outputs: Json | None = None


class Message(StrictModel):
    role: str
    content: SkipValidation[str | list[Json] | None] = None


class ChatRequest(_GenerationFields):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    tools: list[Any] | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=20)
    chat_template_kwargs: Json | None = None

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, variables: Json | None) -> Json | None:
        """vLLM would take these two names for arguments of its own, and let a tenant replace the template."""
        if reserved := {"chat_template", "tokenize"} & (variables or {}).keys():
            raise ValueError(f"{min(reserved)} is no variable of the template. Leave it out")
        return variables


class CompletionRequest(_GenerationFields):
    prompt: Inputs
    logprobs: int | None = Field(default=None, ge=0, le=20)


class EmbeddingRequest(StrictModel):
    model: str = Field(max_length=1024)
    input: Inputs
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(default=None, ge=1)
    own_token_ids: bool | None = Field(default=None, description="The token ids in `input` are this model's own")


class RerankRequest(StrictModel):
    model: str = Field(max_length=1024)
    query: str = Field(min_length=1)
    documents: list[str | Json] = Field(min_length=1, fail_fast=True)
    top_n: int | None = Field(default=None, ge=0, description="How many results to give. By default, or with 0, all")
    return_documents: bool | None = None
    rank_fields: list[str] | None = Field(default=None, max_length=32, description="Of documents that are objects")
    max_tokens_per_doc: int | None = Field(default=None, ge=0)
    max_chunks_per_doc: int | None = None
    instruction: str | None = Field(default=None, max_length=4096)
