"""Reads a replica's streamed answer, and counts its tokens as they come.

The pipeline uses this for tenants' answers, the peer handler for those that it passes on, and the checks for their own.
"""

import asyncio
import re
import sys
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import NamedTuple

import orjson

from cluster.common.chunks import Json
from cluster.common.units import MIB
from cluster.engines.dialects.adapter import DialectAdapter, RunningCounts
from cluster.engines.dialects.registry import DIALECT_ADAPTERS
from cluster.protocol.snapshot import Replica
from serve_app.common.errors import unsupported
from serve_app.common.prompts import estimate_tokens
from serve_app.common.replica_errors import CONNECTION_ERRORS, broken_off, read_refusal, refusal_for
from serve_app.common.upstream_response import HasShortcut, Shortcut, UpstreamResponse

LONGEST_EVENT_BYTES = 16 * MIB
_PAYLOAD = re.compile(rb"^data:[ \t]*(\[DONE\]|\S.*)", re.MULTILINE)
_BYTES_PER_TURN = 64 * 1024
_USAGE_WITHIN_S = 3
"""How long the final counts are waited for, once every choice has finished."""
_CLOSE_WITHIN_S = 0.05
"""A stream that ends this soon after [DONE] leaves a connection that can be used again."""
_DROPPED = ("abort", "error", "cancelled", "timeout", "network_error", "insufficient_system_resource")
"""The finish reasons with which servers report that they dropped a request."""

MOST_TEMPLATE_TOKENS = 4096
"""The most tokens that a replica is believed to add to a prompt."""
_MOST_OUTPUT_TOKENS = 262_144
"""The most tokens that one choice is believed to have, unless max_tokens or a longer context says otherwise."""
_LONGEST_TOKEN_CHARACTERS = 16
"""A chunk with more text than this is taken to hold several tokens."""

_WHOLE_NUMBER = rb"(?:[1-9][0-9]{0,15}|0)"
_NUMBER = _WHOLE_NUMBER + rb"(?:\.[0-9]{1,30}|)"
_TEXT, _TOKEN_IDS = rb'(?P<text>"[^"\\]*(?:\\.[^"\\]*)*")', rb"(?P<ids>\[[0-9,]*\])"
_COUNT_GROUPS = (b"output", b"input", b"cached")
_SAME, _NO_MATCH = b"", b"(?!)"
_ENVELOPE = {"id": rb'"[ !#-\[\]-~]*"', "created": _WHOLE_NUMBER}
_ENVELOPE |= dict.fromkeys(("object", "model", "system_fingerprint"), _SAME)


class TokenCount(NamedTuple):
    """The tokens of a run so far, over all of its attempts."""

    input_tokens: int
    output_tokens: int
    estimated: bool
    delivered: bool
    """Some of the answer has gone to the client, even if the run now fails."""
    cached_tokens: int = 0
    """The input tokens that came from the replica's cache."""
    repeated_tokens: int = 0
    """The tokens that were prefilled again for later attempts, at the operator's cost."""
    held_tokens: int = 0
    """The output tokens that are still held back from the client. A run that fails is not charged for them."""
    billed_cached_tokens: int | None = None
    """The cached tokens that the tenant is shown and pays less for. It is None if unknown, or if a cache is shared."""


class TokenBounds(NamedTuple):
    """What is known of a request's size beforehand. A replica's counts are believed only within these bounds."""

    sequences: int
    n: int
    """The number of choices for each prompt."""
    input_tokens: int
    """The estimate that stands in if the replica gives no believable count."""
    most_input_tokens: int = sys.maxsize
    max_tokens: int | None = None
    context: int = 0


class TokenCounter:
    """Counts an answer's tokens at any point: by the replica's own counts if they can be true, or else by estimate."""

    def __init__(self, bounds: TokenBounds, replica: Replica, likely_cached_tokens: int = 0) -> None:
        """vLLM reports a cache hit only at the end, so `likely_cached_tokens` stands in if an answer is cut short."""
        self._bounds, self._likely_cached_tokens = bounds, likely_cached_tokens
        self._adapter = adapter = DIALECT_ADAPTERS[replica.dialect]
        self._has_separate_caches = adapter.has_cache_salt or bool(adapter.prompt_caches and not replica.is_provider)
        self._most_generated = bounds.max_tokens or max(bounds.context, _MOST_OUTPUT_TOKENS)
        self._input_by_prompt: dict[int, int] = {}
        self._cached_by_prompt: dict[int, int] = {}
        self._output_by_choice: dict[int, int] = {}
        """Each choice's last running count, plus an estimate of what has come since."""
        self._estimated_choices: set[int] = set()
        self._finished_choices: set[int] = set()
        self._usage: Json = {}
        """The replica's counts for the whole answer. Those of its output are dropped if more tokens follow."""
        self._count: TokenCount | None = None
        """The result of `count`, which is asked for several times after the last chunk."""
        self.cached_tokens: int | None = None
        """The replica found this much of the prompt in its prefix cache. It is None until the replica says."""
        self.has_begun = False
        self.longest = 0
        """The tokens of the longest choice so far."""

    def read(self, chunk: Json) -> None:
        """Counts a chunk, and takes the counts out of it, since some show what other tenants left in a cache."""
        self._count, choices = None, chunk.get("choices") or ()
        first_choice = choices[0].get("index", 0) if choices else None
        running = self._adapter.take_running_counts(chunk, first_choice, self._bounds.sequences)
        is_counted = running is not None and self._believe(running)
        usage = chunk.pop("usage", None)
        chunk.pop("timings", None)  # A llama.cpp server gives these, whichever dialect it is configured with.
        for choice in choices:
            self.has_begun, usage = True, choice.pop("usage", None) or usage  # Some providers put it here.
            if choice.get("finish_reason"):
                self._finished_choices.add(choice.get("index", 0))
            if not is_counted and (tokens := estimate_output(choice)):
                self._estimated_choices.add(index := choice.get("index", 0))
                self._advance(index, min(self._output_by_choice.get(index, 0) + tokens, self._most_generated))
                self._usage |= {"completion_tokens": None, "total_tokens": None}
        if usage and isinstance(usage, dict) and any(usage.values()):
            self._usage = usage | {"prompt_tokens": usage.get("prompt_tokens") or self._usage.get("prompt_tokens")}
            self._note_cached(0, usage.get("prompt_tokens_details"))

    def read_next_count(self, generated: int) -> bool:
        """Counts a chunk that differs from the last only in its text and this running count, if that can be true."""
        if not self.longest < generated <= self._most_generated:
            return False
        self._count = None
        self._estimated_choices.discard(0)
        self._output_by_choice[0] = self.longest = generated
        return True

    @property
    def is_finished(self) -> bool:
        return len(self._finished_choices) >= self._bounds.sequences

    @property
    def whole_input(self) -> int:
        """The replica's count of all the prompts, or 0 until it has given one that can be true."""
        bounds, running = self._bounds, self._input_by_prompt
        in_all = sum(running.values()) if len(running) * bounds.n >= bounds.sequences else 0
        most = bounds.most_input_tokens
        return as_count(self._usage.get("prompt_tokens"), most) or as_count(in_all, most)

    @property
    def ignored_param(self) -> str | None:
        """Names the field that asked for more choices, if those that began have finished and others never began."""
        if self._finished_choices and not self.is_finished and self._output_by_choice.keys() <= self._finished_choices:
            return "n" if self._bounds.n > 1 else "prompt"
        return None

    def count(self, *, delivered: bool = False) -> TokenCount:
        """Returns the tokens so far. A prompt counts once, however many choices it has."""
        if self._count and self._count.delivered == delivered:
            return self._count
        bounds, usage = self._bounds, self._usage
        counted_input = self.whole_input or as_count(sum(self._input_by_prompt.values()), bounds.most_input_tokens)
        most_output = self._most_generated * bounds.sequences
        counted_output = _claimed_output(usage, most_output)
        input_tokens = counted_input or bounds.input_tokens
        if (cached := self.cached_tokens) is None and not usage.get("prompt_tokens"):
            cached = self._likely_cached_tokens
        self._count = TokenCount(
            input_tokens,
            counted_output or min(sum(self._output_by_choice.values()), most_output),
            estimated=not counted_input or bool(self._estimated_choices and not counted_output),
            delivered=delivered,
            cached_tokens=min(input_tokens, self.cached_tokens or 0),
            billed_cached_tokens=cached and min(input_tokens, cached) if self._has_separate_caches else None,
        )
        return self._count

    def details(self, count: TokenCount) -> Json:
        """Returns the parts of the usage that a tenant may see, which leaves out a cache that tenants may share."""
        details: Json = {}
        for name, total in zip(("prompt_tokens_details", "completion_tokens_details"), count[:2], strict=True):
            if isinstance(parts := self._usage.get(name), dict):
                shown = (part for part in parts if self._has_separate_caches or "cache" not in part)
                if counts := {part: as_count(parts[part], total) for part in shown}:
                    details[name] = counts
        return details

    def _believe(self, running: RunningCounts) -> bool:
        """Keeps what can be true of one choice's running counts, and says whether that includes its output."""
        prompt, input_tokens = running.choice // self._bounds.n, as_count(running.input_tokens)
        if running.cached_tokens is not None:
            self._note_cached(prompt, {"cached_tokens": running.cached_tokens})
            input_tokens = as_count(input_tokens + as_count(running.cached_tokens))
        elif running.prompt_details:
            self._note_cached(prompt, running.prompt_details)
        if input_tokens:
            self._input_by_prompt[prompt] = input_tokens
        if generated := as_count(running.output_tokens, self._most_generated):
            self._estimated_choices.discard(running.choice)
            self._advance(running.choice, generated)
        return generated > 0

    def _note_cached(self, prompt: int, details: object) -> None:
        if isinstance(details, dict) and (cached := details.get("cached_tokens")) is not None:
            # Some servers give the hit in their first chunk alone, and 0 in the others.
            earlier = self._cached_by_prompt.get(prompt, 0)
            self._cached_by_prompt[prompt] = as_count(cached, self._bounds.most_input_tokens) or earlier
            self.cached_tokens = sum(self._cached_by_prompt.values())

    def _advance(self, choice: int, tokens: int) -> None:
        self._output_by_choice[choice] = tokens
        if tokens > self.longest:
            self.longest = tokens


class EventReader:
    """Reads a stream of server-sent events, and knows when nothing more is worth waiting for."""

    def __init__(self, answer: UpstreamResponse) -> None:
        self._answer = answer
        self._backlog = b""
        self._unfinished_line = bytearray()
        self._usage_by: float | None = None
        self.is_done = False
        """The replica has sent [DONE]."""
        self.last_event = b""
        """The event that was parsed last, unless another has begun since."""
        self.shortcut: Shortcut | None = None
        """If this is set, `receive` gives it the bytes first, and returns only when it leaves some."""

    async def receive(self, *, is_finished: bool) -> bytes:
        """Returns the next bytes, or none at the end. A backlog comes in parts, with other requests' turns between."""
        if data := self._backlog:
            await asyncio.sleep(0)
        elif is_finished or self.is_done:
            data = await self._read_tail()
        else:
            data = await (self._read_past(self.shortcut) if self.shortcut else self._answer.read())
        self._backlog = data[_BYTES_PER_TURN:]
        return data[:_BYTES_PER_TURN]

    def poll(self) -> None:
        """Spares the next `receive` a turn of the event loop, where an event is sent right behind the last."""
        if isinstance(self._answer, HasShortcut) and not self._answer.is_whole:
            self._answer.poll()

    def parse(self, data: bytes) -> list[Json]:
        """Returns the chunks of the events that `data` completes."""
        if self.is_done:
            return []
        if self._unfinished_line or not data.endswith(b"\n"):
            data = self._whole_lines(data)
        payloads = _PAYLOAD.findall(data)
        if b"[DONE]" in payloads:
            self.is_done, payloads = True, payloads[: payloads.index(b"[DONE]")]
        self.last_event = b"data: %b\n\n" % payloads[-1] if payloads and not self._unfinished_line else b""
        return list(map(orjson.loads, payloads))

    def _whole_lines(self, data: bytes) -> bytes:
        """Returns the lines that `data` completes, and keeps the rest for later."""
        if end := data.rfind(b"\n") + 1:
            lines, self._unfinished_line = b"".join((self._unfinished_line, data[:end])), bytearray(data[end:])
            return lines
        self._unfinished_line += data
        if len(self._unfinished_line) > LONGEST_EVENT_BYTES:
            raise broken_off()
        return b""

    async def _read_past(self, shortcut: Shortcut) -> bytes:
        answer = self._answer if isinstance(self._answer, HasShortcut) else HasShortcut()
        answer.shortcut = shortcut
        try:
            while (data := await self._answer.read()) and not (data := shortcut(data)):
                pass
        finally:
            answer.shortcut = None
        return data

    async def _read_tail(self) -> bytes:
        """Reads what follows the last token. The answer is whole by then, so a failure only ends the stream."""
        self.poll()
        if self._answer.is_whole:
            return b"" if self.is_done else await self._answer.read()
        now = asyncio.get_running_loop().time()
        self._usage_by = self._usage_by or now + _USAGE_WITHIN_S
        with suppress(*CONNECTION_ERRORS):
            async with asyncio.timeout_at(now + _CLOSE_WITHIN_S if self.is_done else self._usage_by):
                data = await self._answer.read()
            return b"" if self.is_done else data
        return b""


def match_text_event(event: bytes, adapter: DialectAdapter, *, is_chat: bool) -> re.Match[bytes] | None:
    """If the event only adds text to one choice and counts it, returns its match with a pattern for all such events.

    The pattern is the event's own JSON, with gaps for the values that change. So whatever a replica's order of keys,
    what matches would parse to the same chunk but for those values. Its groups are `text`, `ids` and `_COUNT_GROUPS`,
    which are empty where the event has no such value. A replica's answers share patterns, so `re` compiles few.
    """
    chunk, (counted_in, *names) = orjson.loads(event.removeprefix(b"data:")), adapter.running_count_fields
    counts: Json = {"*": _NUMBER, "completion_tokens_details": {"*": _NUMBER}}
    counts |= {name: b"(?P<%b>%b)" % (group, _WHOLE_NUMBER) for name, group in zip(names, _COUNT_GROUPS, strict=False)}
    said: Json = (
        {"delta": dict.fromkeys(("content", "reasoning", "reasoning_content"), _TEXT)} if is_chat else {"text": _TEXT}
    )
    choice = {"index": b"0", "token_ids": _TOKEN_IDS, **said}
    pattern = _pattern_of(chunk, {**_ENVELOPE, "choices": [choice], counted_in: counts})
    if _NO_MATCH in pattern or pattern.count(_TEXT) != 1 or b"(?P<output>" not in pattern:
        return None
    lacking = [b"(?P<%b>)" % group for group in (b"ids", *_COUNT_GROUPS) if b"(?P<%b>" % group not in pattern]
    return re.fullmatch(b"data: %b\n\n%b" % (pattern, b"".join(lacking)), event)


def _pattern_of(value: object, form: object) -> bytes:
    """The `form` is shaped like the value, and has a pattern for each part that may be other than null.

    Its key "*" stands for all that it does not name.
    """
    if value is None or form == _SAME:
        return re.escape(orjson.dumps(value))
    match value, form:
        case _, bytes(pattern):
            return pattern
        case [item], [its_form]:
            return rb"\[%b\]" % _pattern_of(item, its_form)
        case dict(fields), dict(forms):
            parts = (
                (_pattern_of(name, _SAME), _pattern_of(one, forms.get(name, forms.get("*"))))
                for name, one in fields.items()
            )
            return rb"\{%b\}" % b",".join(map(b":".join, parts))
    return _NO_MATCH


async def read_chunks(
    answer: UpstreamResponse, replica: Replica, counter: TokenCounter, events: EventReader | None = None
) -> AsyncGenerator[list[Json], None]:
    """Yields together the chunks that arrived together, so that they cost the client one write.

    The caller must give each chunk to `counter`. An error that the replica reports is raised as a refusal.
    """
    if answer.status != 200:
        raise await read_refusal(answer, replica)
    events = events or EventReader(answer)
    while data := await events.receive(is_finished=counter.is_finished):
        for number, chunk in enumerate(chunks := events.parse(data)):
            if error := chunk.get("error"):  # A stream that has begun has the status 200, whatever happens next.
                yield chunks[:number]
                if counter.is_finished:
                    return
                raise refusal_for(error.get("code") if isinstance(error, dict) else None, error, replica)
            for choice in chunk.get("choices") or ():
                if choice.get("finish_reason") in _DROPPED:
                    choice["finish_reason"] = None
                    yield chunks[: number + bool(estimate_output(choice))]
                    raise broken_off()
        yield chunks
    if events.is_done and (param := counter.ignored_param):
        raise unsupported(param, "this model's server gave fewer choices than were asked for. Send a request for each.")


def as_count(reported: object, most: int = 1 << 31) -> int:
    """Gives 0 for a count that cannot be true. A provider's nonsense must not reach the ledger, which keeps it."""
    if type(reported) is int:
        return reported if 0 <= reported <= most else 0
    return int(reported) if type(reported) is float and 0 <= reported <= most else 0


def estimate_output(choice: Json) -> int:
    """Estimates the tokens in one choice of one chunk."""
    delta = choice.get("delta") or {"text": choice.get("text")}
    if not any(value for name, value in delta.items() if name != "role"):
        return 0
    arguments = [(call.get("function") or {}).get("arguments") for call in delta.get("tool_calls") or ()]
    said = (delta.get("content") or delta.get("text"), delta.get("reasoning") or delta.get("reasoning_content"))
    text = "".join(part for part in (*said, *arguments) if isinstance(part, str))
    return estimate_tokens(text.encode()) if len(text) > _LONGEST_TOKEN_CHARACTERS else 1


def _claimed_output(usage: Json, most: int) -> int:
    """Returns the output tokens that a whole answer's usage claims, or 0 if that cannot be true.

    Some providers do not count hidden reasoning against max_tokens, and some pass that limit by a little.
    """
    most += as_count(_detail(usage, "completion_tokens_details", "reasoning_tokens"), _MOST_OUTPUT_TOKENS)
    prompt, total = as_count(usage.get("prompt_tokens")), as_count(usage.get("total_tokens"))
    # Some count hidden reasoning only in the total. One with its own counts of a cache may add those to it as well.
    beyond_prompt = total - prompt if prompt and "cache" not in " ".join(usage) else 0
    return min(most, max(as_count(usage.get("completion_tokens"), 2 * most), as_count(beyond_prompt, 2 * most)))


def _detail(usage: Json, details: str, name: str) -> int:
    return as_count(parts.get(name)) if isinstance(parts := usage.get(details), dict) else 0
