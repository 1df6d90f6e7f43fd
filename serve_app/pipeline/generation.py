"""The handler for chats and text completions. It streams from the replica, whether or not the client asked for that.

An answer that is preempted or breaks off goes on in another attempt, and its client sees one unbroken stream. Reasoning
and text are passed on as they come, and `continuation` asks for their rest. Tool calls and constrained output are
`held_back` until the answer is whole.
"""

import asyncio
import math
import re
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from functools import partial

import orjson

from cluster.common.chunks import FINISH_REASONS, Json, mend_choice
from cluster.common.errors import Invalid, ReplicaFailed
from cluster.engines.dialects.adapter import Endpoint
from cluster.engines.dialects.llamacpp import completion_logprobs
from cluster.engines.dialects.registry import DIALECT_ADAPTERS
from cluster.protocol.snapshot import Replica, Route
from serve_app.common.bodies import dump, parse_aside
from serve_app.common.host_counts import HostTokenCounter
from serve_app.common.prompts import PromptCount, fixed_estimate
from serve_app.common.replica_errors import CONNECTION_ERRORS, broken_off
from serve_app.common.reply import AddTexts, Reply
from serve_app.common.streams import EventReader, TokenCount, TokenCounter, match_text_event, read_chunks
from serve_app.common.upstream_response import UpstreamResponse
from serve_app.gateway.gateway import Gateway
from serve_app.health.hidden_checks import Answered
from serve_app.pipeline.continuation import CONTENT, REASONING, AnswerSoFar, Checkpoint, Continuation
from serve_app.pipeline.handler import Attempt, Demand
from serve_app.pipeline.held_back import HeldBack
from serve_app.pipeline.pacer import WriteChunks, pacing
from serve_app.pipeline.request import GenerationRequest
from serve_app.pipeline.revision import revise, revisions_for
from serve_app.pipeline.stop_strings import StopMatcher
from serve_app.pipeline.tool_calls import ToolCallMender
from serve_app.scheduler.request import ScheduledRequest

_FIELDS_OF_TEXT = (REASONING, CONTENT)
_CONTINUED_FIELDS = frozenset({"role", *_FIELDS_OF_TEXT})
_LAST_WRITE_S = 1


class GenerationHandler:
    """Implements `Handler`: it counts each chunk, keeps a transcript to continue from, and writes to the reply."""

    _gateway: Gateway
    _route: Route

    def __init__(self, request: GenerationRequest, cache_salt: str, reply: Reply) -> None:
        self.model, self.labels, self.reply = request.model, request.fields.labels, reply
        self._request = request
        self._cache_salt = cache_salt
        self._context = 0
        self._most_tokens = math.inf
        self._counter: TokenCounter | None = None
        """The counter counts only the attempt that is under way."""
        self._earlier: TokenCount | None = None
        """The tokens of the attempts before this one, if they are part of the answer."""
        self._first_hit: int | None = None
        """The first attempt's cached tokens are billed even if the answer begins again, and finds its own prompt."""
        self._transcript: Transcript | None = None
        """Only a request that may be continued, or whose stop strings the gateway matches, has a transcript."""
        self._tool_calls: ToolCallMender | None = None
        self._demand: Demand | None = None
        self._learn: Callable[[int], None] | None = None
        """This is called once, with the replica's count of the prompt."""

    @property
    def identity(self) -> bytes:
        return self._request.identity

    def demand(self, route: Route) -> Demand:
        self._context = route.context
        self._demand = self._request.demand(route, self._cache_salt + (route.lora.key if route.lora else ""))
        return self._demand

    async def count_prompt(self, gateway: Gateway, route: Route) -> tuple[Demand, PromptCount]:
        request, salt, prompt = self._request, self._cache_salt, self._request.prompt
        self._gateway, self._route = gateway, route
        counted, share = 0, 0.0
        if prompt.text:
            request.prompt = prompt._replace(text=b"")  # A waiting request is to take no more memory than its body did.
            counted, share = await gateway.tokenizers.count(route, prompt.text, salt)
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
        if self._earlier and not self._prepare_for(replica):
            raise broken_off()
        if not self._transcript and (scheduled.can_continue or request.keeps_stops_from(replica)):
            self._transcript = Transcript(request, replica)
            self._transcript.can_go_on = scheduled.can_continue
        lora = DIALECT_ADAPTERS[replica.dialect].lora_fields(replica.loras[scheduled.lora]) if scheduled.lora else {}
        if not (transcript := self._transcript):
            return request.endpoint, dump(body | lora)
        endpoint = transcript.begin_attempt(body, replica, self._earlier.input_tokens if self._earlier else 0)
        self._earlier = self._earlier and self._earlier._replace(output_tokens=transcript.so_far.tokens)
        return endpoint, dump(body | lora)

    async def relay(self, answer: UpstreamResponse, attempt: Attempt) -> None:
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
        count = self.count()
        if self._first_hit is None and (count or scheduled.preempted_for):
            self._first_hit = count.billed_cached_tokens if count else scheduled.likely_cached_tokens
        if count and not self._prepare_for(scheduled.granted_replica):
            return False
        self._counter = None
        if count and self._transcript:
            self._earlier = count._replace(output_tokens=self._transcript.so_far.tokens, held_tokens=0)
        return True

    def begin_again(self, model: str, route: Route) -> None:
        self._counter = self._earlier = self._first_hit = self._transcript = self._demand = self._learn = None
        self.reply.reset()
        self.reply.rename(model, route.context)

    def count(self) -> TokenCount | None:
        counter, earlier, delivered = self._counter, self._earlier, self.reply.has_delivered
        if counter is None or not counter.has_begun:
            return earlier and earlier._replace(delivered=delivered)
        count, transcript = counter.count(delivered=delivered), self._transcript
        if self._first_hit is not None and count.billed_cached_tokens is not None:
            count = count._replace(billed_cached_tokens=min(self._first_hit, count.input_tokens))
        if earlier and transcript and (earlier.output_tokens or not earlier.estimated):
            count = earlier._replace(
                output_tokens=earlier.output_tokens + count.output_tokens - transcript.repeated,
                estimated=earlier.estimated or count.estimated,
                delivered=delivered,
                repeated_tokens=earlier.repeated_tokens + count.input_tokens - count.cached_tokens,
            )
        if transcript and not transcript.is_finished:
            count = count._replace(held_tokens=max(0, count.output_tokens - transcript.so_far.tokens))
        return count

    def attempt_count(self) -> TokenCount:
        assert self._counter is not None
        return self._counter.count(delivered=self.reply.has_delivered)

    def usage(self) -> Json:
        if not (count := self.count()):
            return {}
        usage = {"prompt_tokens": count.input_tokens, "completion_tokens": count.output_tokens}
        details = self._counter.details(count) if self._counter and not self._earlier else {}
        if count.billed_cached_tokens is not None:
            details.setdefault("prompt_tokens_details", {})["cached_tokens"] = count.billed_cached_tokens
        return usage | {"total_tokens": sum(usage.values())} | details

    def _prepare_for(self, replica: Replica) -> bool:
        """Goes back to the start if the replica cannot continue the answer. Returns False if that is too late."""
        continuation = self._transcript.continuation() if self._transcript else None
        if continuation and continuation.is_possible_on(replica):
            return True
        if self.reply.reset():
            self._transcript = self._earlier = None
            return True
        return continuation is not None and continuation.begin_again()

    async def _read_attempt(self, answer: UpstreamResponse, attempt: Attempt, write: WriteChunks) -> None:
        """Returns if the answer is whole, which it may be although the connection broke, and raises otherwise."""
        scheduled, transcript = attempt.request, self._transcript
        bounds = self._request.token_bounds(self._context, self._earlier.output_tokens if self._earlier else 0)
        make_counter = TokenCounter
        if scheduled.granted_replica.is_untrusted:
            left = min(self._most_tokens, self._context) - (self._earlier.output_tokens if self._earlier else 0)
            make_counter, bounds = HostTokenCounter, bounds._replace(max_tokens=max(1, int(left)))
        counter = make_counter(bounds, scheduled.granted_replica, scheduled.likely_cached_tokens)
        self._counter, self._tool_calls = counter, None
        try:
            await self._read_stream(answer, attempt, counter, write)
            if not (transcript.is_finished if transcript else counter.is_finished):
                raise broken_off()
        except asyncio.CancelledError:
            # The run was ended from outside, and its client may pay for the text that was held back.
            if transcript and (chunks := transcript.release_text(counter)):
                with suppress(Exception):  # The client may have left, or may not be reading.
                    async with asyncio.timeout(_LAST_WRITE_S):
                        await self.reply.add(chunks)
            raise
        except Invalid as refusal:
            if revisions_for(refusal) or not (transcript and transcript.give_up_way()):
                raise
            raise broken_off() from refusal
        except (*CONNECTION_ERRORS, ReplicaFailed):
            if not (transcript and scheduled.granted_replica.weights_id and transcript.is_whole(self._most_tokens)):
                raise
            if not transcript.is_finished:
                await write([transcript.last_chunk()])
        finally:
            self._warn_scheduler(attempt)
            self._learn_soon(counter)
        scheduled.stall_detector.note_output(scheduled, time.monotonic())
        if isinstance(counter, HostTokenCounter):
            await self._verify(scheduled.granted_replica, counter)
        scheduled.progress.finish(counter.count(delivered=self.reply.has_delivered).output_tokens // scheduled.slots)

    async def _verify(self, replica: Replica, counter: HostTokenCounter) -> None:
        """Counts an untrusted host's whole answer with the cluster's tokenizer, and offers it for a hidden check."""
        request, gateway, salt = self._request, self._gateway, self._cache_salt
        if replica.tokenizer:
            body = None if request.media else dump(request.body_for(replica, salt))
            await counter.recount(body, partial(gateway.tokenizers.count_body, replica, salt))
        if request.sequences == 1 and not (self._earlier or request.media):
            size = counter.count().input_tokens
            answered = Answered(request.endpoint, request.identity, size, request.body_for, counter.text)
            gateway.hidden_checker.offer(self._route.model, replica, answered)

    async def _read_stream(
        self, answer: UpstreamResponse, attempt: Attempt, counter: TokenCounter, write: WriteChunks
    ) -> None:
        """Passes the chunks on and tells the scheduler of their progress. Most take the `TextShortcut` instead."""
        scheduled, transcript, events = attempt.request, self._transcript, EventReader(answer)
        shortcut: TextShortcut | None = None
        async with aclosing(read_chunks(answer, scheduled.granted_replica, counter, events)) as batches:
            async for chunks in batches:
                for_client: list[Json] = []
                for chunk in chunks:
                    if transcript and transcript.has_met_stop and not counter.is_finished:
                        break
                    counter.read(chunk)
                    if chunk.get("choices"):
                        self._normalise(chunk)
                        for_client += transcript.read(chunk, counter) if transcript else (chunk,)
                scheduled.cached_tokens = counter.cached_tokens
                scheduled.note_output(counter.longest, time.monotonic())
                self._warn_scheduler(attempt)
                if for_client:
                    await write(for_client)
                elif counter.longest:
                    attempt.after_write()  # Tokens that are held back end a pause too.
                if goes_on := counter.longest > 1 and not counter.is_finished:
                    self._learn_soon(counter)
                elif not counter.longest:
                    events.poll()  # The first token follows the role.
                if transcript and transcript.has_met_stop and not counter.is_finished:
                    return  # The replica lacks the stop string, or its start, so it would go on.
                scheduled.stall_detector.expect_output(scheduled, time.monotonic())
                events.shortcut = None
                if goes_on and for_client and self._passes_text_on(attempt):
                    is_chat = self._request.endpoint != "completions"
                    shortcut = shortcut or TextShortcut(attempt, counter, transcript, self.reply, is_chat=is_chat)
                    events.shortcut = shortcut.take if shortcut.follow(events.last_event, for_client[-1]) else None

    def _passes_text_on(self, attempt: Attempt) -> bool:
        """Says whether the next text would go to the reply as it is, and be counted as the replica counts it."""
        replica = attempt.request.granted_replica
        if self._request.sequences > 1 or replica.is_untrusted or (attempt.is_paced and attempt.request.seat):
            return False
        has_counts = bool(DIALECT_ADAPTERS[replica.dialect].running_count_fields)
        return has_counts and (not self._transcript or self._transcript.passes_text_on)

    def _learn_soon(self, counter: TokenCounter) -> None:
        """Has the replica's count of the prompt learned, once the client has been sent what there is."""
        if self._learn and not self._earlier and (input_tokens := counter.whole_input):
            asyncio.get_running_loop().call_soon(self._learn, input_tokens)
            self._learn = None

    def _warn_scheduler(self, attempt: Attempt) -> None:
        """Keeps answers from borrowing on a replica that has shown that it may be unable to continue them."""
        if self._transcript and not self._transcript.so_far.is_safe_to_preempt and attempt.request.is_preemptible:
            attempt.note_cannot_continue()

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
                self._tool_calls = self._tool_calls or ToolCallMender(self._request.call_ids)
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


class TextShortcut:
    """Does the work of `_read_stream` for the usual event, which differs from the last only in its text and its count.

    It parses no more than those, and never waits, so it can run in the callback of the replica's socket. It leaves
    whatever else comes to `_read_stream`, which then shows it the next event to `follow`.
    """

    _field: str
    _add_texts: AddTexts
    _prompt_counts: tuple[bytes, ...]

    def __init__(
        self, attempt: Attempt, counter: TokenCounter, transcript: "Transcript | None", reply: Reply, *, is_chat: bool
    ) -> None:
        self._is_chat = is_chat
        self._request, self._after_write = attempt.request, attempt.after_write
        self._counter, self._transcript, self._reply = counter, transcript, reply
        self._stop_initials = transcript.stop_initials if transcript else frozenset()
        self._pattern: re.Pattern[bytes] | None = None
        self._misses = 0

    def follow(self, event: bytes, chunk: Json) -> bool:
        """Says whether it can take events like this one, which was the last, and went to the reply as `chunk`."""
        if not (match := self._pattern and self._pattern.fullmatch(event)):
            self._misses += 1  # A replica whose events never fit is to cost little, so it tries ever more rarely.
            if not (event and self._misses.bit_count() == 1 and (match := self._learn(event, chunk))):
                return False
        self._prompt_counts = match.group("input", "cached")
        return True

    def take(self, data: bytes) -> bytes:
        """Passes on the events at the start of `data` that fit, and returns the rest."""
        if not (self._pattern and self._reply.has_room()):
            return data
        texts, end = [], 0
        while (match := self._pattern.match(data, end)) and match.group("input", "cached") == self._prompt_counts:
            try:
                text, ids = orjson.loads(match["text"]), orjson.loads(match["ids"] or b"[]")
            except orjson.JSONDecodeError:
                break
            is_plain = text and self._stop_initials.isdisjoint(text)
            if not (is_plain and self._counter.read_next_count(tokens := int(match["output"]))):
                break
            if self._transcript:
                self._transcript.add_text(self._field, text, ids, tokens)
            texts.append(text)
            end = match.end()
        if texts:
            request, now_s, self._misses = self._request, time.monotonic(), 0
            request.note_output(self._counter.longest, now_s)
            self._add_texts(texts)
            self._after_write()
            request.stall_detector.expect_output(request, now_s)
        return data[end:]

    def _learn(self, event: bytes, chunk: Json) -> re.Match[bytes] | None:
        choice, adapter = chunk["choices"][0], DIALECT_ADAPTERS[self._request.granted_replica.dialect]
        match = match_text_event(event, adapter, is_chat=self._is_chat)
        if not match or match["text"] == b'""':
            return None
        if match["ids"] and not self._transcript:  # The client has asked for them.
            return None
        field = REASONING if self._is_chat and choice["delta"].get(REASONING) else CONTENT

        def chunk_of(text: object) -> Json:
            return chunk | {"choices": [choice | ({"delta": {field: text}} if self._is_chat else {"text": text})]}

        if not (add_texts := self._reply.text_adder(chunk_of)):
            return None
        self._pattern, self._field, self._add_texts = match.re, field, add_texts
        return match


class Transcript:
    """Keeps what an answer has said so far, holds back what could not be continued, and joins its attempts' chunks.

    It takes tokens in only together with their text. Any after that are markup or part of a character, and are
    generated again.
    """

    def __init__(self, request: GenerationRequest, replica: Replica) -> None:
        self.so_far = AnswerSoFar()
        self.is_finished = False
        self.has_met_stop = False
        self.can_go_on = True
        """The client has had nothing but reasoning and content."""
        self._request, self._replica = request, replica
        self._stops = StopMatcher(request.stops) if request.stops and replica.weights_id else None
        self.stop_initials = frozenset(stop[0] for stop in request.stops) if self._stops else frozenset()
        self._continuation: Continuation | None = None
        self._held: HeldBack | None = None
        self._earlier_tokens = 0
        self._ids: list[int] = []
        """The token ids of this attempt: those of its prompt, and then those that it generated."""
        self._prompt_length = 0

    @property
    def repeated(self) -> int:
        return self._continuation.repeated if self._continuation else 0

    @property
    def passes_text_on(self) -> bool:
        """Text that comes now is neither changed nor held back, unless it has one of the `stop_initials`."""
        is_holding = self._held or self._request.is_constrained or (self._stops and self._stops.is_holding)
        return not (is_holding or self._continuation or self.is_finished)

    def is_whole(self, most_tokens: float) -> bool:
        return self.is_finished or self.so_far.tokens >= most_tokens

    def continuation(self) -> Continuation | None:
        """Returns what prepares another attempt, unless the client has had something that none can follow."""
        self._continuation = self._continuation or Continuation(self._request, self.so_far)
        return self._continuation if self.can_go_on and not self.is_finished else None

    def give_up_way(self) -> bool:
        return self._continuation is not None and self._continuation.give_up_way()

    def begin_attempt(self, body: Json, replica: Replica, input_tokens: int) -> Endpoint:
        """Changes the `body` of the whole request into one for the rest of the answer, and returns where it goes."""
        adapter, endpoint, self._replica = DIALECT_ADAPTERS[replica.dialect], self._request.endpoint, replica
        body |= adapter.continuation_fields(has_stops=self._stops is not None, has_media=self._request.media > 0)
        if self._stops and self._request.keeps_stops_from(replica):
            del body["stop"]
        if self._continuation:
            endpoint = self._continuation.ask_for_rest(body, replica, input_tokens)
        self._earlier_tokens, self._held, self._ids, self._prompt_length = self.so_far.tokens, None, [], 0
        return endpoint

    def read(self, chunk: Json, counter: TokenCounter) -> list[Json]:
        """Takes in a chunk that `counter` has counted, and returns the chunks for the client."""
        choice, continuation = chunk["choices"][0], self._continuation
        calls: list[Json] = []
        if prompt_ids := chunk.pop("prompt_token_ids", None) or choice.pop("prompt_token_ids", None):
            if not self._replica.is_untrusted:  # Its ids would become another replica's prompt.
                self._ids, self._prompt_length = prompt_ids, len(prompt_ids)
            if "delta" in choice and not DIALECT_ADAPTERS[self._replica.dialect].can_parse_rest(prompt_ids):
                self.so_far.can_parse_rest = self.so_far.is_safe_to_preempt = False
        self._ids += (ids := choice.pop("token_ids", None) or ())
        if (delta := choice.get("delta")) is None:
            delta = {CONTENT: choice.get("text")}
        reason = choice.get("finish_reason")
        if continuation:
            continuation.read(delta, counter)
        must_hold = delta.get("tool_calls") or (self._request.is_constrained and delta.get(CONTENT))
        if held := self._held or (HeldBack() if must_hold and not self.is_finished else None):
            held.add(delta)
            self._held = None if reason else held
            if not reason:
                return []
            delta, calls = held.release()
        self._take_in(delta, len(ids), counter.longest)
        if self._stops and (delta.get(CONTENT) or reason):
            delta[CONTENT] = self._stops.read(delta.get(CONTENT) or "", is_last=bool(reason))
            if self._stops.met:
                self.has_met_stop = True
                choice |= {"finish_reason": reason if calls else "stop", "stop_reason": self._stops.met}
            if "text" in choice:
                choice["text"] = delta[CONTENT]
        self.is_finished |= bool(choice.get("finish_reason"))
        return self._chunks([delta, *calls], choice) if held or continuation else [chunk]

    def add_text(self, name: str, text: str, ids: Sequence[int], attempt_tokens: int) -> None:
        """Does what `read` would for a chunk of nothing but text, while the transcript `passes_text_on`."""
        self._ids += ids
        self.so_far.pieces.append((name, text))
        self._advance_with_text(len(ids), attempt_tokens, self._earlier_tokens + attempt_tokens)

    def release_text(self, counter: TokenCounter) -> list[Json]:
        """Returns the text that was held back, for an answer that ends here. Calls are left out, being unfinished."""
        held, self._held = self._held, None
        delta, calls = held.release() if held else ({}, [])
        if not calls:
            self._take_in(delta, 0, counter.longest)
        return self._chunks([delta], {})

    def last_chunk(self) -> Json:
        """Ends an answer that has all the tokens that it may have, but was broken off before it said so."""
        self.is_finished = True
        rest = self._stops.read("", is_last=True) if self._stops else ""
        return self._chunk({CONTENT: rest}, {"finish_reason": "length"})

    def _take_in(self, delta: Json, chunk_tokens: int, attempt_tokens: int) -> None:
        """Adds the delta's text to the answer so far, and leaves in the delta what the client has not yet seen."""
        so_far, continuation, has_text = self.so_far, self._continuation, False
        if not _CONTINUED_FIELDS.issuperset(delta) and any(delta[name] for name in delta.keys() - _CONTINUED_FIELDS):
            self.can_go_on = so_far.is_safe_to_preempt = False
        for name in _FIELDS_OF_TEXT:
            if text := delta.get(name):
                has_text = True
                so_far.pieces.append((name, text))
                if continuation:
                    delta[name] = continuation.unseen(name, text)
        tokens = self._earlier_tokens + attempt_tokens - self.repeated
        if has_text:
            self._advance_with_text(chunk_tokens, attempt_tokens, tokens)
        elif not self.can_go_on:
            so_far.tokens = tokens

    def _advance_with_text(self, chunk_tokens: int, attempt_tokens: int, tokens: int) -> None:
        """Notes that the answer has this many `tokens` with its last piece, and whether their ids say just the same."""
        so_far = self.so_far
        before, so_far.tokens = so_far.tokens, tokens
        if not self._prompt_length:
            return
        # The last of several tokens may be part of the next character. The token that begins a call may come with
        # white space of its own, or with text that the parser had kept back.
        may_be_markup = self._request.has_tools and (so_far.tokens > before + 1 or so_far.pieces[-1][1].isspace())
        if chunk_tokens == 1 and not may_be_markup and len(self._ids) == self._prompt_length + attempt_tokens:
            so_far.checkpoint = Checkpoint(self._ids, len(self._ids), self._replica, so_far.tokens, len(so_far.pieces))

    def _chunks(self, deltas: list[Json], choice: Json) -> list[Json]:
        """Returns the chunks for these deltas, of which the last ends as `choice` does."""
        ending = {name: value for name, value in choice.items() if name not in ("delta", "text")}
        deltas = [{name: value for name, value in delta.items() if value} for delta in deltas if any(delta.values())]
        if ending.get("finish_reason") and (not deltas or "tool_calls" in deltas[-1]):
            deltas.append({})
        return [self._chunk(delta, ending if delta is deltas[-1] else {}) for delta in deltas]

    def _chunk(self, delta: Json, ending: Json) -> Json:
        """Makes a chunk in the form of the client's endpoint, whichever the text came from."""
        said = {"text": delta.get(CONTENT, "")} if self._request.endpoint == "completions" else {"delta": delta}
        return {"choices": [{"index": 0, **said, "logprobs": None, "finish_reason": None} | ending]}
