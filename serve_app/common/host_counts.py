"""Counts the answer of an untrusted host from its text alone, since a count that it claims could move money.

While the answer streams, each delta counts as a token, but only as far as the text could really hold so many. Once it
is whole, the model's own tokenizer counts the prompt and the text, if the cluster has one.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import orjson

from cluster.common.chunks import Json
from cluster.common.units import MIB
from cluster.protocol.snapshot import Replica
from serve_app.common.prompts import estimate_tokens
from serve_app.common.replica_errors import broken_off
from serve_app.common.streams import TokenBounds, TokenCount, TokenCounter, estimate_output

CountBody = Callable[[bytes], Awaitable[int]]
"""Returns the tokens of the input in a request's body, or 0 if they cannot be counted."""

_LEAST_SHARE, _MOST_SHARE = 0.5, 1.25
"""However a host cuts its text into deltas, the count stays between these shares of the text's estimate."""
_SPARE_TOKENS = 64
"""An answer is cut off only this far beyond its limit, since some tokens are far longer than any estimate."""
_BYTES_PER_TOKEN = 4096
"""This is room for a token's chunk with 20 log probabilities."""
_BYTES_PER_INPUT_TOKEN = 8
_MARKUP_OF_A_CALL = 12
"""A tool parser takes about this many tokens from around a call's name and arguments."""


@dataclass
class _ReceivedChoice:
    said: bytearray = field(default_factory=bytearray)
    """The reasoning and the content."""
    called: bytearray = field(default_factory=bytearray)
    """The tool calls' names and arguments."""
    markup: int = 0
    """The model must have generated this many tokens that have no text, such as the one that ends its answer."""
    deltas: int = 0
    estimate: int = 0
    estimated_bytes: int = 0

    def add(self, choice: Json) -> None:
        delta = choice.get("delta") or {"content": choice.get("text")}
        for text in (delta.get("reasoning") or delta.get("reasoning_content"), delta.get("content")):
            self.said += (text or "").encode()
        for function in (call.get("function") or {} for call in delta.get("tool_calls") or ()):
            self.called += ((name := function.get("name") or "") + (function.get("arguments") or "")).encode()
            self.markup += _MARKUP_OF_A_CALL * bool(name)
        self.deltas += estimate_output(choice)

    def tokens(self, *, is_last: bool) -> int:
        """The estimate is renewed only when the text has grown by a part of itself, so that the work stays linear."""
        if (size := len(self.said) + len(self.called)) > self.estimated_bytes * (1 if is_last else 17 / 16):
            self.estimate, self.estimated_bytes = estimate_tokens(bytes(self.said + self.called)), size
        return max(int(_LEAST_SHARE * self.estimate), min(self.deltas, round(_MOST_SHARE * self.estimate)))


class HostTokenCounter(TokenCounter):
    """It believes no usage and no timings. The prompt's cached part is what the gateway itself predicts."""

    def __init__(self, bounds: TokenBounds, replica: Replica, likely_cached_tokens: int = 0) -> None:
        super().__init__(bounds, replica, likely_cached_tokens)
        self._most_generated = min(self._most_generated, replica.context or self._most_generated)
        self._choices: defaultdict[int, _ReceivedChoice] = defaultdict(_ReceivedChoice)
        self._bytes_left = MIB + _BYTES_PER_TOKEN * self._most_generated * bounds.sequences
        self._bytes_left += _BYTES_PER_INPUT_TOKEN * min(bounds.most_input_tokens, MIB * bounds.sequences)
        self._context = replica.context or bounds.most_input_tokens
        self._counted_input = 0
        self._is_exact = False

    @property
    def text(self) -> str:
        """The reasoning and the content of the first choice."""
        return self._choices[0].said.decode()

    def read(self, chunk: Json) -> None:
        chunk.pop("usage", None)
        chunk.pop("timings", None)
        self._bytes_left -= len(orjson.dumps(chunk))
        if self._bytes_left < 0:
            raise broken_off()
        for choice in chunk.get("choices") or ():
            choice.pop("usage", None)
            index, reason = choice.get("index", 0), choice.get("finish_reason")
            if index not in range(self._bounds.sequences):
                raise ValueError("The answer has a choice that was not asked for.")
            self.has_begun, received = True, self._choices[index]
            received.add(choice)
            if reason and index not in self._finished_choices:
                self._finished_choices.add(index)
                received.markup += reason != "length"
            if (tokens := received.tokens(is_last=bool(reason))) > self._most_generated + _SPARE_TOKENS:
                raise broken_off()
            self._advance(index, min(tokens + received.markup, self._most_generated))

    async def recount(self, body: bytes | None, count_body: CountBody) -> None:
        """Has a tokenizer count the whole answer, and the prompt if its `body` is given."""
        self._counted_input = await count_body(body) if body else 0
        self._is_exact = self._counted_input > 0
        for index, received in self._choices.items():
            if text := (received.said + received.called).decode():
                if tokens := await count_body(orjson.dumps({"prompt": text, "add_special_tokens": False})):
                    self._advance(index, min(tokens + received.markup, self._most_generated))
                self._is_exact &= tokens > 0

    def count(self, *, delivered: bool = False) -> TokenCount:
        bounds = self._bounds
        input_tokens = min(self._counted_input or bounds.input_tokens, self._context * bounds.sequences // bounds.n)
        cached = min(input_tokens, self._likely_cached_tokens)
        output_tokens = sum(self._output_by_choice.values())
        return TokenCount(input_tokens, output_tokens, not self._is_exact, delivered, billed_cached_tokens=cached)


def counter_for(bounds: TokenBounds, replica: Replica) -> TokenCounter:
    return (HostTokenCounter if replica.is_untrusted else TokenCounter)(bounds, replica)
