"""The types of a request's fields, as far as Slotbook checks them. They also describe it in /openapi.json."""

from typing import Annotated, Any

from pydantic import Field, SkipValidation, field_validator

from cluster.common.chunks import Json
from serve_app.common.json_input import Strict

Inputs = Annotated[str | list[int] | list[str | list[int]], SkipValidation]
"""Typed for the schema. `list_inputs` checks it, with a plainer refusal."""
_Window = Annotated[int, Field(ge=-1, le=1 << 20)]
_FewWords = Annotated[list[str], Field(max_length=32, fail_fast=True)]


class LlamaCppSampling(Strict):
    """llama.cpp ignores a value of the wrong type, and allocates whatever it is asked, so these are checked."""

    repeat_penalty: float | None = None
    repeat_last_n: _Window | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: _Window | None = None
    dry_penalty_last_n: _Window | None = None
    dry_sequence_breakers: _FewWords | None = None
    mirostat: int | None = Field(default=None, ge=0, le=2)
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    adaptive_target: float | None = None
    adaptive_decay: float | None = None
    min_keep: _Window | None = None
    samplers: _FewWords | None = None
    n_indent: _Window | None = None
    t_max_predict_ms: int | None = None
    grammar: str | None = None
    json_schema: Json | None = None
    thinking_budget_tokens: int | None = None


class StreamOptions(Strict):
    include_usage: bool | None = None


class _Common(LlamaCppSampling):
    model: str = Field(max_length=1024)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = Field(default=None, ge=1)
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    # llama.cpp would ignore a value of the wrong type.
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


class Message(Strict):
    role: str
    content: SkipValidation[str | list[Json] | None] = None


class ChatRequest(_Common):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    tools: list[Any] | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=20)
    chat_template_kwargs: Json | None = None

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, variables: Json | None) -> Json | None:
        if reserved := {"chat_template", "tokenize"} & (variables or {}).keys():
            raise ValueError(f"{min(reserved)} is no variable of the template. Leave it out")
        return variables


class CompletionRequest(_Common):
    prompt: Inputs
    logprobs: int | None = Field(default=None, ge=0, le=20)
