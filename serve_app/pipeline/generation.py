"""The handler for chats and text completions. It streams from the replica, whether or not the client asked for that.

An answer that was preempted or broke off is continued, so that its client sees one unbroken stream. The answer so far
becomes a part of the next attempt's prompt. A replica that streamed its token ids is given those back. It gets the text
instead, as a last message to continue or at the end of a completion's prompt, if it streams no ids, if the request has
media, if another kind of replica began the answer, or if the last chunk held several tokens.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing
from functools import partial

import aiohttp
import orjson

from cluster.common.chunks import FINISH_REASONS, Json, mend_choice
from cluster.common.errors import Invalid, ReplicaFailed
from cluster.engines.dialects.adapter import DialectAdapter, Endpoint
from cluster.engines.dialects.llamacpp import completion_logprobs
from cluster.engines.dialects.registry import DIALECT_ADAPTERS
from cluster.protocol.snapshot import Replica, Route
from serve_app.common.bodies import dump, parse_aside
from serve_app.common.prompts import PromptCount, fixed_estimate
from serve_app.common.replica_errors import CONNECTION_ERRORS, broken_off
from serve_app.common.reply import Reply
from serve_app.common.streams import TokenCount, TokenCounter, read_chunks
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.handler import Attempt, Demand
from serve_app.pipeline.pacer import WriteChunks, pacing
from serve_app.pipeline.request import GenerationRequest
from serve_app.pipeline.revision import revise, revisions_for
from serve_app.pipeline.tool_calls import ToolCallMender
from serve_app.scheduler.request import ScheduledRequest

_FOR_THE_TEMPLATE = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "add_generation_prompt"),
    *("reasoning_effort", "include_reasoning", "verbosity", "logprobs", "top_logprobs"),
)
"""A chat that is continued from its token ids is sent as a completion, without these fields."""


class GenerationHandler:
    """Implements `Handler`: it counts each chunk, keeps a transcript to continue from, and writes to the reply."""

    def __init__(self, request: GenerationRequest, cache_salt: str, reply: Reply) -> None:
        self.model, self.identity, self.reply = request.model, request.identity, reply
        self._request = request
        self._cache_salt = cache_salt
        self._context = 0
        self._most_tokens = math.inf
        self._counter: TokenCounter | None = None
        """The counter counts only the attempt that is under way."""
        self._earlier: TokenCount | None = None
        """The tokens of the attempts before this one, if they are part of the answer."""
        self._transcript: Transcript | None = None
        """Only an answer that can be continued has a transcript."""
        self._tool_calls: ToolCallMender | None = None
        self._demand: Demand | None = None
        self._learn: Callable[[int], None] | None = None
        """This is called once, with the replica's count of the prompt."""

    def demand(self, route: Route) -> Demand:
        self._context = route.context
        self._demand = self._request.demand(route, self._cache_salt)
        return self._demand

    async def count_prompt(self, gateway: Gateway, route: Route) -> tuple[Demand, PromptCount]:
        request, salt, prompt = self._request, self._cache_salt, self._request.prompt
        request.prompt = prompt._replace(text=b"")  # A waiting request is to take no more memory than its body did.
        counted, share = await gateway.tokenizers.count(route, prompt.text, salt) if prompt.text else (0, 0)
        features = prompt.features(counted, share)
        if share:
            request.input_tokens, self._demand = fixed_estimate(features), None
        if not request.may_be_truncated:  # Or a tenant could teach that its long prompts are short.
            self._learn = partial(gateway.prompt_counter.learn, route.model, salt, features)
        tokens, error = gateway.prompt_counter.count(route.model, salt, features)
        return self._demand or self.demand(route), PromptCount(min(tokens, route.context * request.prompts), error)

    def upstream_request(self, scheduled: ScheduledRequest, cap: int | None) -> tuple[str, bytes]:
        request, replica = self._request, scheduled.granted_replica
        body = request.body_for(replica, self._cache_salt, cap)
        self._most_tokens = cap or request.max_tokens or math.inf
        if scheduled.can_continue and replica.weights_id and not self._transcript:
            self._transcript = Transcript(request.endpoint, request.stops, has_media=request.media > 0)
        endpoint = self._transcript.begin_attempt(body, replica) if self._transcript else request.endpoint
        return endpoint, dump(body)

    async def relay(self, answer: aiohttp.ClientResponse, attempt: Attempt) -> None:
        if not self._earlier:
            self.reply.headers = attempt.headers
        write, seat = partial(self._write, attempt), attempt.request.seat
        if not (attempt.is_paced and seat):
            return await self._read_attempt(answer, attempt, write)
        async with pacing(write, attempt.request.progress, seat.tokens_per_s) as write_when_due:
            return await self._read_attempt(answer, attempt, write_when_due)

    async def revise(self, body: bytes, refusal: Invalid) -> bytes | None:
        revisions = revisions_for(refusal)
        return await parse_aside(partial(revise, revisions), body) if revisions else None

    def rewind(self, scheduled: ScheduledRequest) -> bool:
        count, transcript = self.count(), self._transcript
        if count is None or (self._earlier and not (self._counter and self._counter.has_begun)):
            self._counter = None  # This attempt produced nothing, so the next begins where it did.
            return True
        if transcript and transcript.is_plain and scheduled.granted_replica.weights_id:
            kept = count._replace(output_tokens=transcript.tokens)
            self._counter, self._earlier = None, kept if transcript.tokens else None
            return True
        if can_begin_again := self.reply.reset():
            self._counter = self._earlier = self._transcript = None
        return can_begin_again

    def count(self) -> TokenCount | None:
        counter, earlier, delivered = self._counter, self._earlier, self.reply.has_delivered
        if counter is None or not counter.has_begun:
            return earlier and earlier._replace(delivered=delivered)
        count = counter.count(delivered=delivered)
        if not earlier:
            return count
        repeated = self._transcript.repeated if self._transcript else 0
        return earlier._replace(
            output_tokens=earlier.output_tokens + count.output_tokens - repeated,
            estimated=earlier.estimated or count.estimated,
            delivered=delivered,
            repeated_tokens=earlier.repeated_tokens + count.input_tokens - count.cached_tokens,
        )

    def usage(self) -> Json:
        if not (count := self.count()):
            return {}
        usage = {"prompt_tokens": count.input_tokens, "completion_tokens": count.output_tokens}
        details = self._counter.details(count) if self._counter and not self._earlier else {}
        if count.billed_cached_tokens is not None:
            details.setdefault("prompt_tokens_details", {})["cached_tokens"] = count.billed_cached_tokens
        return usage | {"total_tokens": sum(usage.values())} | details

    async def _read_attempt(self, answer: aiohttp.ClientResponse, attempt: Attempt, write: WriteChunks) -> None:
        """Returns if the answer is whole, which it may be although the connection broke, and raises otherwise."""
        scheduled, transcript = attempt.request, self._transcript
        bounds = self._request.token_bounds(self._context, self._earlier.output_tokens if self._earlier else 0)
        counter = TokenCounter(bounds, scheduled.granted_replica, scheduled.likely_cached_tokens)
        self._counter, self._tool_calls = counter, None
        try:
            await self._read_stream(answer, attempt, counter, write)
            if not (transcript.is_finished if transcript else counter.is_finished):
                raise broken_off()
        except (*CONNECTION_ERRORS, ReplicaFailed):
            if not transcript or not (transcript.is_finished or transcript.tokens >= self._most_tokens):
                raise
            if not transcript.is_finished:
                await write([transcript.last_chunk()])
        scheduled.stall_detector.note_output(scheduled, time.monotonic())
        scheduled.progress.finish(counter.count(delivered=self.reply.has_delivered).output_tokens // scheduled.slots)

    async def _read_stream(
        self, answer: aiohttp.ClientResponse, attempt: Attempt, counter: TokenCounter, write: WriteChunks
    ) -> None:
        """Passes the chunks on and tells the scheduler of their progress. This loop runs for every token."""
        scheduled, transcript = attempt.request, self._transcript
        async with aclosing(read_chunks(answer, scheduled.granted_replica, counter)) as batches:
            async for chunks in batches:
                for_client = []
                for chunk in chunks:
                    if transcript and transcript.has_met_stop and not counter.is_finished:
                        break
                    counter.read(chunk)
                    if chunk.get("choices"):
                        self._normalise(chunk)
                        if shown := transcript.read(chunk, counter.longest) if transcript else chunk:
                            for_client.append(shown)
                scheduled.cached_tokens = counter.cached_tokens
                scheduled.note_output(counter.longest, time.monotonic())
                if transcript and scheduled.can_continue and not transcript.is_plain:
                    attempt.note_cannot_continue()
                if for_client:
                    await write(for_client)
                if self._learn and not self._earlier and (input_tokens := counter.whole_input):
                    self._learn(input_tokens)
                    self._learn = None
                if transcript and transcript.has_met_stop and not counter.is_finished:
                    return  # The stop string began in an earlier attempt, so the replica would go on.
                scheduled.stall_detector.expect_output(scheduled, time.monotonic())

    def _normalise(self, chunk: Json) -> None:
        """Puts a chunk into OpenAI's form. A provider of any dialect may need any of these corrections."""
        chunk.pop("x_groq", None)  # It repeats the usage, with the count of a cache that all tenants share.
        for choice in chunk["choices"]:
            delta = choice.get("delta") or {}
            if "reasoning" in delta:
                delta["reasoning_content"] = delta.pop("reasoning") or delta.get("reasoning_content")
            if choice.get("finish_reason") not in FINISH_REASONS or type(delta.get("content")) is list:
                mend_choice(choice)
            if self._request.endpoint == "completions":
                choice["logprobs"] = choice.get("logprobs") and completion_logprobs(choice["logprobs"])
            elif delta.get("tool_calls") or self._tool_calls or choice.get("finish_reason") == "tool_calls":
                self._tool_calls = self._tool_calls or ToolCallMender()
                self._tool_calls.mend(choice)

    async def _write(self, attempt: Attempt, chunks: list[Json]) -> None:
        """Times the write, so that a client that reads slowly is not taken for a replica that generates slowly."""
        progress = attempt.request.progress
        progress.writing_since_s = time.monotonic()
        try:
            await self.reply.add(chunks)
        finally:
            progress.written(time.monotonic())
        attempt.after_write()


class Transcript:
    """Keeps what an answer has said so far, asks for the rest, and joins the chunks of its attempts into one stream.

    It takes tokens in only together with their text. Any after that are part of a character, and are generated again.
    """

    def __init__(self, endpoint: Endpoint, stops: list[str], *, has_media: bool) -> None:
        self.tokens = 0
        self.is_finished = False
        self.is_plain = True
        """The answer holds nothing but text. Reasoning, for one, cannot be put back into a template."""
        self.has_met_stop = False
        self.repeated = 0
        """The tokens at the start of this attempt that only said the trimmed white space again."""
        self._endpoint = endpoint
        self._has_media = has_media
        self._stops = StopMatcher(stops) if stops else None
        self._texts: list[str] = []
        self._first_chunk: Json = {}
        self._is_later_attempt = False
        self._earlier_tokens = 0
        self._ids: list[int] = []
        """The token ids of this attempt: those of its prompt, and then those that it generated."""
        self._prompt_length = 0
        self._ends_on_a_character = True
        self._tokenizer: str | None = None
        self._trimmed = 0
        """Characters of white space that the client has, and that this attempt may begin by saying again."""

    def begin_attempt(self, body: Json, replica: Replica) -> Endpoint:
        """Changes the `body` of the whole request into one for the rest of the answer, and returns where it goes."""
        adapter = DIALECT_ADAPTERS[replica.dialect]
        body |= adapter.continuation_fields(has_stops=self._stops is not None, has_media=self._has_media)
        # What a provider makes of token ids is known to itself alone.
        tokenizer = (replica.id if replica.is_provider else replica.weights_id) if adapter.streams_token_ids else None
        ids = self._ids_so_far() if self.tokens and tokenizer and tokenizer == self._tokenizer else []
        if "max_tokens" in body:
            body["max_tokens"] = max(1, body["max_tokens"] - self.tokens)
        elif not replica.context:
            ids = []  # Token ids go as a completion, which ends after 16 tokens unless it has a limit.
        self._is_later_attempt, self._earlier_tokens = bool(self._first_chunk), self.tokens
        self._ids, self._prompt_length, self._tokenizer = ids, len(ids), tokenizer
        self._ends_on_a_character, self._trimmed, self.repeated = True, 0, 0
        if not ids:
            body |= self._prompt_with_text(body, adapter) if self.tokens else {}
            return self._endpoint
        for name in _FOR_THE_TEMPLATE:
            body.pop(name, None)
        body["prompt"] = ids
        if context := replica.context:
            body["max_tokens"] = max(1, min(body.get("max_tokens", context), context - len(ids)))
        return "completions"

    def read(self, chunk: Json, attempt_tokens: int) -> Json | None:
        """Takes in a chunk, by which this attempt has `attempt_tokens`. Returns the chunk for the client, if any."""
        choice = chunk["choices"][0]
        if prompt_ids := chunk.pop("prompt_token_ids", None) or choice.pop("prompt_token_ids", None):
            self._ids, self._prompt_length = prompt_ids, len(prompt_ids)
        self._ids += (ids := choice.pop("token_ids", None) or ())
        part, name = (choice["delta"], "content") if "delta" in choice else (choice, "text")
        if (text := part.get(name) or "") and self._trimmed:
            text = part[name] = self._without_repeat(text, attempt_tokens)
        if text:
            self._texts.append(text)
            self.tokens = self._earlier_tokens + attempt_tokens - self.repeated
            self._ends_on_a_character = len(ids) == 1  # The last of several tokens may be part of the next character.
        if part is not choice and (len(part) > 1 or not text):
            self.is_plain &= not any(value for key, value in part.items() if key not in ("role", "content"))
        reason = choice.get("finish_reason")
        if self._stops:
            text = part[name] = self._stops.read(text, is_last=bool(reason))
            if self._stops.is_met:
                self.has_met_stop = True
                reason = choice["finish_reason"] = "stop"
        self.is_finished |= bool(reason)
        if not self._is_later_attempt:
            self._first_chunk = self._first_chunk or chunk
            return chunk
        if self.is_plain:
            return self._chunk(text, reason) if text or reason else None
        return chunk | {key: self._first_chunk[key] for key in ("id", "created") if key in self._first_chunk}

    def last_chunk(self) -> Json:
        """Ends an answer that has all the tokens that it may have, but was broken off before it said so."""
        self.is_finished = True
        return self._chunk(self._stops.read("", is_last=True) if self._stops else "", "length")

    def _ids_so_far(self) -> list[int]:
        """Returns the ids of the prompt and the answer, or none unless they are known and match the text exactly."""
        length = self._prompt_length + self.repeated + self.tokens - self._earlier_tokens
        is_whole = self._prompt_length and len(self._ids) >= length and self._ends_on_a_character
        return self._ids[:length] if is_whole and not self._has_media else []

    def _prompt_with_text(self, body: Json, adapter: DialectAdapter) -> Json:
        """The prompt is JSON bytes, so the answer so far goes in before their closing bracket or quote."""
        text = "".join(self._texts)
        if messages := body.get("messages"):
            sent = text.rstrip() if adapter.trims_continued_message else text
            self._trimmed = len(text) - len(sent)
            messages = b"%b,%b]" % (messages[:-1], orjson.dumps({"role": "assistant", "content": sent}))
            return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
        prompt, said = body["prompt"], orjson.dumps(text)
        if prompt.startswith(b'"'):
            return {"prompt": prompt[:-1] + said[1:]}
        if adapter.takes_mixed_prompt:
            return {"prompt": b"%b,%b]" % (prompt[:-1], said)}
        raise broken_off()

    def _without_repeat(self, text: str, attempt_tokens: int) -> str:
        """Leaves out the white space that was trimmed from the prompt, if the model says it again."""
        rest = text[: self._trimmed].lstrip() + text[self._trimmed :]
        if rest:
            self._trimmed = 0
        else:
            self._trimmed, self.repeated = self._trimmed - len(text), attempt_tokens
        return rest

    def _chunk(self, text: str, finish_reason: str | None) -> Json:
        """Makes a chunk in the form of the first attempt's, whichever endpoint the text came from."""
        said = {"text": text} if self._endpoint == "completions" else {"delta": {"content": text}}
        return self._first_chunk | {"choices": [{"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}]}


class StopMatcher:
    """Matches stop strings in the gateway, since a replica cannot see one that began in an earlier attempt."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.is_met = False

    def read(self, text: str, *, is_last: bool) -> str:
        """Returns the text that may go out: nothing from a stop string on, nor an ending that may yet become one."""
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.is_met = True
            return text[: min(found)]
        end = len(text) if is_last else min(_start_of_unfinished(stop, text) for stop in self._stops)
        self._held = text[end:]
        return text[:end]


def _start_of_unfinished(stop: str, text: str) -> int:
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((at for at in starts if stop.startswith(text[at:])), len(text))
