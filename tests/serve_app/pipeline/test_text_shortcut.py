"""The shortcut for the usual event gives what the general path gives, whatever is sent and however it is cut."""

import asyncio
import json
import random
import re
import socket
from copy import deepcopy
from dataclasses import replace
from http.client import HTTPResponse

import pytest

from cluster.common.errors import Refusal
from serve_app.api.anthropic.output import MessageBuilder
from serve_app.api.anthropic.routes import StreamedMessage, WholeMessage
from serve_app.api.openai.routes import OpenAiForm, StreamedReply, WholeReply
from serve_app.api.responses.items import ReasoningForm
from serve_app.api.responses.output import OutputForm, ResponseBuilder
from serve_app.api.responses.replies import StreamedResponse, WholeResponse
from serve_app.common.bodies import BodyWriter
from serve_app.common.replica_errors import FORMAT_ERRORS
from serve_app.common.streams import TokenCounter
from serve_app.pipeline.generation import GenerationHandler
from serve_app.pipeline.handler import Attempt
from serve_app.pipeline.request import parse_request
from serve_app.scheduler.request import ScheduledRequest
from tests.support.chats import chat, client, simulated
from tests.support.pools import replica, route
from tests.support.server import HI
from tests.support.waiting import eventually

SEEDS = 250
TEXTS = [
    " word",
    "a",
    " ",
    "\n\n",
    '"',
    "\\",
    '\\"',
    "é",
    "日本",
    "😀",
    "\0",
    "\u2028",
    "</",
    '"}}]}\n\ndata: ',
    "x" * 40,
]
CALL = {"tool_calls": [{"index": 0, "id": "c", "function": {"name": "f", "arguments": "{}"}}]}
STEP = {"token": "a", "logprob": -0.5, "top_logprobs": []}
ODD_VALUES = {
    "chunk": {
        "error": {"message": "no"},
        "x_groq": {},
        "obfuscation": "ab",
        "model": "n",
        "prompt_token_ids": [3],
        "usage": {"prompt_tokens": 8},
    },
    "choice": {"index": 1, "logprobs": {"content": [STEP]}, "usage": {"prompt_tokens": 9}, "stop_reason": 7},
    "delta": {"role": "assistant", "refusal": "no", "content": [{"text": "a"}], "reasoning": "too", **CALL},
    "counts": {"prompt_tokens": 7, "prompt_n": 7, "cache_n": 2, "prompt_tokens_details": {"cached_tokens": 1}},
}
ODD_COUNTS = (0, 1, 2.0, -1, 10**6, 10**20, True, "3", None)
ODD_BYTES = (b"", b"\n", b"\r", b" ", b'"', b"\\", b"\\ud800", b"\xff", b"0", b",", b"\t")
ODD_EVENTS = (b": ping\n\n", b": ", b"\n", b"event: x\n", b"data: [DONE]\n\n", b'data: {"choices":[]}\n\n')
MADE_UP = re.compile(rb'[0-9a-f]{16,}|"(created|completed_at)":\d+')


def events_of(rng, dialect, *, is_chat, oddness, length=30):
    """Yields an answer in the manner of one server, which strays from that manner in this share of its events."""

    def is_odd():
        return rng.random() < oddness

    def in_own_order(value):
        if isinstance(value, dict):
            return {name: in_own_order(value[name]) for name in sorted(value, key=lambda name: f"{name[turn:]}{name}")}
        return list(map(in_own_order, value)) if isinstance(value, list) else value

    turn, has_ids, has_nulls, reasoning_for = (
        rng.randrange(5),
        rng.random() < 0.7,
        rng.random() < 0.3,
        rng.randrange(20),
    )
    reasoning, is_ascii, count = rng.choice(["reasoning", "reasoning_content"]), rng.random() < 0.3, 0
    call_at = rng.randrange(2 * length) if oddness else None
    for number in range(length):
        ids, text = [rng.randrange(10**5) for _ in range(rng.choice([1, 1, 1, 3]))], rng.choice(TEXTS) * (not is_odd())
        count += len(ids)
        claimed = rng.choice(ODD_COUNTS) if is_odd() else count
        delta = dict.fromkeys(["role", "content", reasoning, "tool_calls"] * has_nulls)
        delta[reasoning if number < reasoning_for else "content"] = text
        delta |= CALL if number == call_at else {}
        reason = rng.choice(["stop", "length", "abort", None]) if number == length - 1 else None
        choice = {"index": 0, "finish_reason": reason, **({"delta": delta} if is_chat else {"text": text})}
        choice |= dict.fromkeys(["logprobs", "stop_reason"] * has_nulls)
        chunk = {"id": "cmpl-1", "object": "chunk", "created": number // 9, "model": "m", "choices": [choice]}
        if dialect == "llamacpp":
            counts = {"cache_n": 1, "prompt_n": 4, "predicted_n": claimed, "predicted_ms": 100 * rng.random()}
            chunk |= {"timings": counts, "system_fingerprint": "b1"}
        else:
            chunk["usage"] = counts = {"prompt_tokens": 5, "completion_tokens": claimed, "total_tokens": 5 + count}
            counts["completion_tokens_details"] = {"reasoning_tokens": min(count, reasoning_for)} if turn else None
        if has_ids and dialect == "vllm":
            choice["token_ids"] = ids
            chunk |= {} if number else {"prompt_token_ids": [1, 2, 3, 4, 5]}
        for name, holder in {"chunk": chunk, "choice": choice, "delta": delta, "counts": counts}.items():
            holder.update([rng.choice(list(ODD_VALUES[name].items()))] * is_odd())
        separators = None if is_odd() else (",", ":")
        event = b"data: %b\n\n" % json.dumps(in_own_order(chunk), separators=separators, ensure_ascii=is_ascii).encode()
        if is_odd() and rng.random() < 0.3:
            at = rng.choice([rng.randrange(len(event)), event.find(b'content":"') + 10, event.find(b'_ids":[') + 7])
            event = event[:at] + rng.choice(ODD_BYTES) + event[at + rng.randrange(2) :]
            yield b""  # This ends a read, since the general path drops the whole of one that has a malformed event.
        yield event + rng.choice(ODD_EVENTS) * is_odd()
    yield b"data: [DONE]\n\n"


def reads_of(rng, events):
    reads = [b""]
    for event in events:
        if not event:
            reads.append(b"")
            continue
        cut = rng.choice([rng.randrange(len(event)), -1]) if rng.random() < 0.1 else len(event)
        reads[-1] += event[:cut]
        if cut != len(event) or rng.random() < 0.6:
            reads.append(event[cut:])
    return list(filter(None, reads))


def response():
    return ResponseBuilder("resp_1", 0, {}, OutputForm({}, ReasoningForm(True, True, False)))


def message():
    return MessageBuilder("m", "shown", 100, 100)


REPLIES = {
    "chunks": lambda client, request: StreamedReply(client.send, OpenAiForm(request), True, writer=client),
    "completion": lambda client, request: WholeReply(client.send, OpenAiForm(request)),
    "response events": lambda client, request: StreamedResponse(client.send, response(), None, writer=client),
    "response": lambda client, request: WholeResponse(client.send, response(), None),
    "message events": lambda client, request: StreamedMessage(client.send, message(), request, 100, writer=client),
    "message": lambda client, request: WholeMessage(client.send, message()),
}


class Exchange:
    """Is both the replica and the client of a generation, and notes all that can be seen of it before each read."""

    status, is_whole = 200, True

    def __init__(self, reply, **fields):
        endpoint = "completions" if "prompt" in fields else "chat/completions"
        body = {"model": "m", **({} if "prompt" in fields else {"messages": [{"role": "user", "content": "Hi"}]})}
        request = parse_request(endpoint, json.dumps(body | fields).encode())
        self.handler = GenerationHandler(request, "salt", REPLIES[reply](self, request))
        self.handler.demand(route(context=1000))
        self.seen, self.received, self.has_room = [], b"", lambda: True

    async def attempt(self, on, reads, *, can_continue=True):
        """Returns whether another attempt may follow."""
        self._scheduled = scheduled = ScheduledRequest("acme", 1, 0, can_continue=can_continue, replica=on)
        self._reads, attempt = list(reads), Attempt(scheduled, {}, False, lambda: self.seen.append("on"), lambda: None)
        try:
            self.seen.append(self.handler.upstream_request(scheduled, None))
            await self.handler.relay(self, attempt)
            await self.handler.reply.finish(self.handler.usage())
        except (Refusal, *FORMAT_ERRORS) as error:
            self.seen.append(type(error))
            return isinstance(error, Refusal) and self.handler.rewind(scheduled)
        finally:
            self._look()
        return False

    async def read(self):
        self._look()
        return self._reads.pop(0) if self._reads else b""

    async def send(self, message):
        self.write(message.get("body", b""))

    def write(self, data):
        self.received += data

    def _look(self):
        scheduled, transcript = self._scheduled, self.handler._transcript
        so_far = transcript and deepcopy(replace(transcript.so_far, checkpoint=None, pieces=[]))
        kept = transcript and transcript.so_far.checkpoint
        self.seen += [
            (MADE_UP.sub(b"", self.received), self.handler.count(), self.handler.usage()),
            (scheduled.progress.tokens, scheduled.cached_tokens, list(scheduled.stall_detector._waiting_since_s) != []),
            (so_far, transcript and list(transcript.so_far.pieces)),
            kept and (kept.ids[: kept.length], kept.tokens, kept.pieces),
        ]
        self.received = b""


async def exchange_of(seed):
    rng = random.Random(seed)
    reply, dialect = rng.choice(list(REPLIES)), rng.choice(["vllm", "vllm", "llamacpp", "llamacpp", "openai"])
    tools, json_only = {"tools": [{"type": "function", "function": {"name": "f"}}]}, {"type": "json_object"}
    stops = [{"stop": "aa"}, {"stop": ["d\n\n", "本é"]}]
    fields = rng.choice([{}, {}, {}, tools, tools, {"max_tokens": 20}, *stops, {"response_format": json_only}])
    if reply in ("chunks", "completion"):
        fields = rng.choice([fields, fields, fields, {"prompt": "Hi"}, {"n": 2}])
    on = replace(replica(weights_id="w", context=1000), dialect=dialect)
    exchange, can_continue = Exchange(reply, **fields), rng.random() < 0.8 and "n" not in fields
    room = random.Random(seed)
    exchange.has_room = lambda: room.random() < 0.9
    for _ in range(2):
        events = events_of(rng, dialect, is_chat="prompt" not in fields, oddness=rng.choice([0, 0.01, 0.05]))
        if not await exchange.attempt(on, reads_of(rng, events), can_continue=can_continue):
            break
    return exchange


@pytest.fixture
def short_cuts(monkeypatch):
    """Lists the running counts of the events that took the shortcut."""
    counts, read = [], TokenCounter.read_next_count
    monkeypatch.setattr(TokenCounter, "read_next_count", lambda *given: read(*given) and not counts.append(given[1]))
    return counts


def without_repeats(seen):
    """One read may be passed on in two writes, of which the shortcut makes the first."""
    return [one for at, one in enumerate(seen) if not (one == "on" and seen[at - 1] == "on")]


async def test_the_client_the_meter_the_scheduler_and_a_continuation_see_no_difference(monkeypatch, short_cuts):
    for seed in range(SEEDS):
        quick = await exchange_of(seed)
        with monkeypatch.context() as patch:
            patch.setattr(GenerationHandler, "_passes_text_on", lambda *_: False)
            general = await exchange_of(seed)
        assert without_repeats(quick.seen) == without_repeats(general.seen), seed
    assert len(short_cuts) > 3 * SEEDS


@pytest.mark.parametrize("reply", REPLIES)
@pytest.mark.parametrize("dialect", ["vllm", "llamacpp"])
async def test_nearly_all_of_an_ordinary_answer_takes_the_shortcut(reply, dialect, short_cuts):
    on = replace(replica(weights_id="w", context=1000), dialect=dialect)
    await Exchange(reply).attempt(on, events_of(random.Random(1), dialect, is_chat=True, oddness=0, length=100))
    assert len(short_cuts) >= 94


async def test_a_client_that_has_no_room_is_written_to_only_by_the_task_which_can_wait(short_cuts):
    exchange = Exchange("chunks")
    exchange.has_room = lambda: False
    await exchange.attempt(replica(), events_of(random.Random(1), "vllm", is_chat=True, oddness=0))
    assert exchange.handler.count().output_tokens >= 30
    assert not short_cuts


async def test_each_protocols_stream_waits_for_a_client_that_stops_reading_and_is_then_whole(nodes, monkeypatch):
    def with_small_buffer(writer, *_):
        writer.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        writers.append(writer)

    writers, length = [], 2000
    monkeypatch.setattr(BodyWriter, "__init__", with_small_buffer)
    async with nodes(simulated(("--step-ms", "0", "--sequence-ms", "0"), min_replicas=1)) as n:
        key = await n.key("acme")
        text = (await chat(client(n, key), max_tokens=length)).choices[0].message.content
        for path, fields, piece in [
            ("chat/completions", {"messages": HI, "max_tokens": length}, r'"delta":\{"content":"(.*?)"'),
            ("responses", {"input": HI, "max_output_tokens": length}, r'"delta":"(.*?)"'),
            ("messages", {"messages": HI, "max_tokens": length}, r'"text_delta","text":"(.*?)"'),
        ]:
            body = json.dumps({"model": "m", "stream": True, **fields})
            head = f"authorization: Bearer {key}\r\nconnection: close\r\ncontent-length: {len(body)}"
            with socket.socket() as reader:
                reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
                reader.connect(("127.0.0.1", int(n.urls["head"].rpartition(":")[2])))
                writers.clear()
                reader.sendall(f"POST /v1/{path} HTTP/1.1\r\nhost: x\r\n{head}\r\n\r\n{body}".encode())
                await eventually(lambda: writers and not writers[0].has_room())
                await eventually(
                    lambda: any(one.request.progress.writing_since_s for one in n.gateways["head"].router._leases)
                )
                (answer := HTTPResponse(reader)).begin()
                assert "".join(re.findall(piece, (await asyncio.to_thread(answer.read)).decode())) == text
