"""Parses a request in vLLM's dialect, and builds the chunks that answer it."""

import sys
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from pydantic import BaseModel, Field

from cluster.common.chunks import Json
from cluster.engines.simulator.markup import ASSISTANT_ID, END_THINK, THINK, TOOLS, Habits, Parser, script_for
from cluster.engines.simulator.text import Candidates, Script, Token, continuation, tokenize

_DEFAULT_ANSWER_TOKENS = 16


class SimulatedMessage(BaseModel):
    role: str
    content: str | list[Json] | None = None
    reasoning: str | None = None

    def text(self) -> str:
        parts = [{"text": self.content}] if isinstance(self.content, str) else self.content or []
        reasoning = (THINK, self.reasoning, END_THINK) if self.reasoning else ()
        return " ".join([f"<{self.role}>", *reasoning, *(str(part.get("text", "")) for part in parts)])


class SimulatedStreamOptions(BaseModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SimulatedRequest(BaseModel):
    """The fields of a chat or completion request that the simulator honours."""

    model: str
    messages: list[SimulatedMessage] | None = None
    prompt: str | list[str] | list[int] | list[list[int]] = ""
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0)
    n: int = Field(default=1, ge=1, le=128)
    stop: str | list[str] | None = None
    logprobs: bool | int | None = None
    top_logprobs: int | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    response_format: Json | None = None
    ignore_eos: bool = False
    continue_final_message: bool = False
    kv_transfer_params: dict[str, list[int]] | None = None
    include_stop_str_in_output: bool = False
    return_token_ids: bool = False
    cache_salt: str | None = None
    priority: int = 0
    stream: bool = False
    stream_options: SimulatedStreamOptions = SimulatedStreamOptions()

    def prompts(self, habits: Habits) -> list[list[int]]:
        """Returns the token ids of each prompt."""
        if self.messages is not None:
            if ids := (self.kv_transfer_params or {}).get("prompt_token_ids"):
                return [ids]
            tools = [TOOLS, str(self.tools)] if habits.calls_tools and self.tools and self.tool_choice != "none" else []
            tokens = tokenize(" ".join([*tools, *(message.text() for message in self.messages)]))
            return [tokens if self.continue_final_message else [*tokens, ASSISTANT_ID]]
        single = isinstance(self.prompt, str) or all(isinstance(item, int) for item in self.prompt)
        prompts: list[Any] = [self.prompt] if single else list(self.prompt)
        return [tokenize(prompt if isinstance(prompt, str) else " ".join(map(str, prompt))) for prompt in prompts]

    def script(self, prompt: list[int], habits: Habits) -> Script | None:
        tools, choice = self.tools or [], self.tool_choice
        is_forced = habits.calls_tools and bool(tools) and choice not in (None, "none", "auto")
        is_json = (self.response_format or {}).get("type") in ("json_object", "json_schema")
        if isinstance(choice, dict):
            tools = [tool for tool in tools if tool.get("function", {}).items() >= choice.get("function", {}).items()]
        return script_for(prompt, habits, tools, is_forced=is_forced, is_json=is_json)


@dataclass
class SimulatedChoice:
    """One sequence of a response. Its length and finish reason are known before it starts."""

    index: int
    prompt: list[int]
    length: int
    finish_reason: str
    tokens: Iterator[Token]
    characters_left: int
    """This many more characters are shown before the text is cut at a stop string."""
    script: Script | None
    parser: Parser | None
    generated: int = 0


@dataclass
class SimulatedResponse:
    """Builds a response's chunks, one token at a time."""

    request: SimulatedRequest
    choices: list[SimulatedChoice]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    @classmethod
    def plan(cls, request: SimulatedRequest, context: int, weights: str, habits: Habits) -> "SimulatedResponse":
        """Works out how each choice will end, or raises ValueError for a request that does not fit the context."""
        choices: list[SimulatedChoice] = []
        for prompt in request.prompts(habits):
            max_tokens = request.max_completion_tokens or request.max_tokens
            if len(prompt) + (max_tokens or 1) > context:
                raise ValueError(
                    f"This model's maximum context length is {context} tokens, but the request has "
                    f"{len(prompt)} input tokens and asks for {max_tokens or 1} more."
                )
            limit = max_tokens or context - len(prompt)
            if script := request.script(prompt, habits):
                script[-1:] = [None] * (limit + 1) if request.ignore_eos else script[-1:]
                natural_length = len(script) if len(script) <= limit else None
            else:
                natural_length = _natural_length(request, prompt, max_tokens, context - len(prompt))
            length = natural_length or limit
            stop = _first_stop(request, islice(continuation(prompt, weights, script), length))
            reason, (length, characters) = "stop" if natural_length or stop else "length", stop or (length, sys.maxsize)
            for _ in range(request.n):
                tokens, parser = continuation(prompt, weights, script), Parser.after(prompt) if script else None
                choices.append(
                    SimulatedChoice(len(choices), prompt, length, reason, tokens, characters, script, parser)
                )
        return cls(request, choices)

    def opening(self) -> list[Json]:
        """Returns the chunks that come before the first token, which only a chat has."""
        if self.request.messages is None:
            return []
        role = {"delta": {"role": "assistant", "content": ""}}
        return [self._chunk(choice, role) | self._prompt_ids(choice) for choice in self.choices]

    def next_token(self, choice: SimulatedChoice) -> Json:
        """Advances the choice by one token, and returns its chunk."""
        token = next(choice.tokens)
        choice.generated += 1
        last = choice.generated == choice.length
        text = token.text[: choice.characters_left]
        choice.characters_left -= len(text)
        part: Json = {"text": text}
        if self.request.messages is not None:
            part = {"delta": choice.parser.delta(text) if choice.parser else {"content": text}}
        if self.request.return_token_ids:
            part["token_ids"] = [token.id]
        if self.request.messages is None and choice.generated == 1:
            part |= self._prompt_ids(choice)
        if self.request.logprobs:
            part["logprobs"] = self._logprobs(token.candidates)
        has_called = choice.finish_reason == "stop" and choice.parser and choice.parser.calls
        reason = "tool_calls" if has_called and not isinstance(self.request.tool_choice, dict) else choice.finish_reason
        return self._chunk(choice, part | {"finish_reason": reason if last else None})

    def closing(self, cached_tokens: int | None) -> Json:
        """Returns the last chunk, which has the usage. As in vLLM, no other says what was cached."""
        prompt_tokens = sum(len(choice.prompt) for choice in self.choices[:: self.request.n])
        usage = _usage(prompt_tokens, sum(choice.generated for choice in self.choices))
        if cached_tokens is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": cached_tokens}
        return self._envelope() | {"choices": [], "usage": usage}

    def _prompt_ids(self, choice: SimulatedChoice) -> Json:
        return {"prompt_token_ids": choice.prompt} if self.request.return_token_ids else {}

    def _chunk(self, choice: SimulatedChoice, part: Json) -> Json:
        chunk = self._envelope()
        chunk["choices"] = [{"index": choice.index, "logprobs": None, "finish_reason": None, **part}]
        if self.request.stream_options.include_usage and self.request.stream_options.continuous_usage_stats:
            chunk["usage"] = _usage(len(choice.prompt), choice.generated)
        return chunk

    def _envelope(self) -> Json:
        is_chat = self.request.messages is not None
        prefix, kind = ("chatcmpl", "chat.completion.chunk") if is_chat else ("cmpl", "text_completion")
        return {"id": f"{prefix}-{self.id}", "object": kind, "created": self.created, "model": self.request.model}

    def _logprobs(self, candidates: Candidates) -> Json:
        token, logprob = candidates[0]
        if self.request.messages is None:
            top = dict(candidates[: self.request.logprobs])
            return {"tokens": [token], "token_logprobs": [logprob], "top_logprobs": [top]}
        entries = [{"token": text, "logprob": value, "bytes": list(text.encode())} for text, value in candidates]
        return {"content": [entries[0] | {"top_logprobs": entries[: self.request.top_logprobs or 0]}]}


def _natural_length(
    request: SimulatedRequest, prompt: list[int], max_tokens: int | None, tokens_left: int
) -> int | None:
    """Returns the length at which an answer with no limit ends by itself, or None if it runs to its limit.

    An answer that is continued from token ids can name only the rest of the context as its limit, so that counts as
    none.
    """
    if max_tokens not in (None, tokens_left):
        return None
    said = prompt[::-1].index(ASSISTANT_ID) if ASSISTANT_ID in prompt else None
    if max_tokens and (request.messages or not said or said >= _DEFAULT_ANSWER_TOKENS):
        return None
    return min(max(1, _DEFAULT_ANSWER_TOKENS - (said or 0)), tokens_left)


def _first_stop(request: SimulatedRequest, tokens: Iterator[Token]) -> tuple[int, int] | None:
    """Returns how many tokens it takes to meet a stop string and how many characters are shown, if one is met."""
    stops, text = list(filter(None, [request.stop] if isinstance(request.stop, str) else request.stop or [])), ""
    for count, token in enumerate(tokens if stops else (), 1):
        searched, text = len(text), text + token.text
        for stop in stops:
            if (at := text.find(stop, max(0, searched - len(stop)))) >= 0:
                return count, at + len(stop) * request.include_stop_str_in_output
    return None


def _usage(prompt_tokens: int, completion_tokens: int) -> Json:
    total = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}
