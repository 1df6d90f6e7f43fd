"""Runs the pipeline's handler against an engine whose answers are cut off after a chosen number of events."""

import json
from typing import NamedTuple

from cluster.common.chunks import ChunkAssembler
from cluster.common.errors import ReplicaFailed
from serve_app.common.reply import Reply
from serve_app.pipeline.generation import GenerationHandler
from serve_app.pipeline.handler import Attempt
from serve_app.pipeline.request import parse_request
from serve_app.scheduler.request import ScheduledRequest
from tests.support.pools import route


class Outcome(NamedTuple):
    """What a client got, without what differs between any two runs, and what it is billed for."""

    reasoning: str
    content: str
    calls: list[tuple[str, str]]
    finish_reason: str
    input_tokens: int
    output_tokens: int


class RecordedReply(Reply):
    def __init__(self):
        self.chunks = []

    async def add(self, chunks):
        self.has_delivered = True
        self.chunks += json.loads(json.dumps(chunks))

    async def finish(self, usage):
        raise NotImplementedError


class CannedAnswer:
    """Stands in for an `UpstreamResponse`, and gives one event for each read."""

    def __init__(self, status, events):
        self.status, self.headers, self.is_whole = status, {}, True
        form = b"data: %b\n\n" if status == 200 else b"%b"
        self._unread = [form % json.dumps(event).encode() for event in events]

    async def read(self):
        return self._unread.pop(0) if self._unread else b""


class CutChat:
    """One streamed chat. `engine(path, body)` returns a status, and all of the events or the error that it answers."""

    def __init__(self, engine, replica, **fields):
        body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "Hi"}], **fields}
        self.reply, self.asked, self.attempts, self.is_warned = RecordedReply(), [], [], False
        self.handler = GenerationHandler(parse_request("chat/completions", json.dumps(body).encode()), "s", self.reply)
        self._can_continue = self.handler.demand(route()).can_continue
        self._engine, self._replica = engine, replica

    async def run(self, *cuts):
        """Cuts an attempt for each number, and returns the outcome, or None if the answer cannot go on."""
        for cut in (*cuts, None, None, None):
            scheduled = ScheduledRequest("acme", 1, 0, can_continue=self._can_continue, replica=self._replica)
            self.attempts.append(scheduled)
            path, body = self.handler.upstream_request(scheduled, None)
            self.asked.append((path, json.loads(body)))
            status, events = self._engine(*self.asked[-1])
            self.events = len(events)
            attempt = Attempt(scheduled, {}, False, lambda: None, lambda: setattr(self, "is_warned", True))
            try:
                await self.handler.relay(CannedAnswer(status, events[:cut] if status == 200 else events), attempt)
            except ReplicaFailed:
                if not self.handler.rewind(scheduled):
                    return None
            else:
                return self._outcome()
        return None

    def _outcome(self):
        whole, chunks, count = ChunkAssembler(), self.reply.chunks, self.handler.count()
        choices = [chunk["choices"][0] for chunk in chunks]
        assert [number for number, choice in enumerate(choices) if choice.get("finish_reason")] == [len(choices) - 1]
        for chunk in chunks:
            whole.add(chunk)
        choice = whole.answer({})["choices"][0]
        message, calls = choice["message"], choice["message"].get("tool_calls") or []
        assert len({call["id"] for call in calls}) == len(calls)
        functions = [(call["function"]["name"], call["function"].get("arguments")) for call in calls]
        said = message.get("reasoning_content") or "", message["content"] or "", functions
        return Outcome(*said, choice["finish_reason"], count.input_tokens, count.output_tokens)
