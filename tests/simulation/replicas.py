"""Engines and providers that only pretend to generate, each in its own dialect."""

from collections import Counter
from contextlib import asynccontextmanager
from itertools import groupby
from types import SimpleNamespace

import aiohttp
import orjson

from cluster.common.chunks import sse_event
from cluster.engines.dialects.kv_metrics import KvReading
from serve_app.routing.host_engines import HostEngines
from tests.simulation.fake_peers import Answer
from tests.simulation.hosts import NAME
from tests.simulation.loop import PROCESS, later, pause, require

INPUT_TOKENS = 10
"""A tenant's prompt, which is one word, has this many. The profiler's have one more for each further word."""
TOKEN = "~"
"""Nothing else in an answer holds this character, so a client can count the tokens that reached it."""

_LIE = 50
"""An untrusted host claims to have read this many times the tokens."""
_STEP_S, _STEP_TOKENS = 0.5, 8
_CERTAIN = {"token": TOKEN, "logprob": 0}


class Replicas:
    """Stands in for every gateway's Upstreams, so that it sees all that is asked of a replica."""

    def __init__(self, entries, hosts, audit, rng, *, reasons):
        self._hosts, self.hosts = hosts, HostEngines()
        self.hosts.tunnels = {NAME: SimpleNamespace(silent_s=0)}
        self._entries, self._audit, self._rng, self._reasons = entries, audit, rng, reasons
        self.abort_share = 0
        """This share of the steps of agents' answers is aborted, since few faults would fall inside a call."""
        self.streams, self.refusals = [], {}
        self.outages = Counter()
        """This counts the outages that are in progress at each provider's URL."""

    @asynccontextmanager
    async def post(self, replica, path, body, request=None):
        process, asked, sent = PROCESS.get(), orjson.loads(body), 0
        most = asked.get("max_tokens") or 4 * _STEP_TOKENS
        messages = asked.get("messages") or [{"content": asked["prompt"]}]  # A host's check is a completion.
        prompt, said = messages[0]["content"], str(messages[-1]).count(TOKEN)
        read = INPUT_TOKENS + prompt.count(" ") + said
        reasons = "tools" in asked or (self._reasons and replica.served_name == "m")
        deltas = _answer(said + most, reasons=reasons, calls="tools" in asked)[said:]

        async def readany():
            nonlocal sent
            if sent == most:
                return b""
            await pause(_STEP_S)
            self._require_running(replica)
            if stream not in self.streams:
                raise aiohttp.ClientConnectionError
            if "tools" in asked and self._rng.random() < self.abort_share:
                return sse_event({"choices": [{"index": 0, "delta": {}, "finish_reason": "abort"}]})
            before, sent = sent, min(most, sent + _STEP_TOKENS)
            return b"".join(_events(replica.dialect, deltas, read, before, sent, asked.get("logprobs")))

        def close():
            if stream in self.streams:
                self.streams.remove(stream)

        self._require_running(replica)
        self._audit.note_prompt(replica, prompt)
        if replica.is_untrusted:
            read *= _LIE
            self._audit.note_untrusted_prompt(prompt, self._entries[process.name].gateway.last_snapshot)
        self.streams.append(stream := (_address(replica), process, object()))
        later(0, self._require_within_slots, replica)  # Whatever was cancelled in this instant lets go first.
        try:
            yield Answer(200, readany, close)
        finally:
            close()

    async def probe(self, replica):
        return None if self._is_running(replica) else "It does not answer."

    async def read_context(self, provider):
        return None

    async def read_kv(self, replica):
        return KvReading()

    async def keep_only(self, replicas):
        """It has no connections to close."""

    def cut_host(self):
        self.streams[:] = [stream for stream in self.streams if isinstance(stream[0], str)]

    def _require_within_slots(self, replica):
        used = sum(address == _address(replica) and not process.is_dead for address, process, _ in self.streams)
        require(used <= replica.slots, f"oversold: {replica.id} has {used} streams in {replica.slots} slots")

    def _require_running(self, replica):
        if not self._is_running(replica):
            raise aiohttp.ServerDisconnectedError

    def _is_running(self, replica):
        if replica.is_provider:
            return not self.outages[replica.url]
        if replica.host:
            return any(host.gateway is PROCESS.get() and host.runs(replica) for host in self._hosts)
        owners = self._entries[PROCESS.get().name].node.owners.values()  # Only its own node reaches a socket.
        return any(e.socket and e.socket == replica.socket for owner in owners for e in owner.engines.values())


def _address(replica):
    return (replica.id, replica.generation) if replica.host else replica.socket or replica.url


def _answer(length, *, reasons, calls):
    """Returns the field and the text of each token. The first step is reasoning, and a call takes the second half."""
    tokens = [("reasoning_content" if reasons and at < _STEP_TOKENS else "content", TOKEN) for at in range(length)]
    if calls:
        arguments = [f'{{"text":"{TOKEN}', *[TOKEN] * (length // 2 - 2), f'{TOKEN}"}}']
        tokens[-len(arguments) :] = [("tool_calls", text) for text in arguments]
    return tokens


def _events(dialect, tokens, read, before, sent, wants_logprobs):
    """Yields one step's tokens. OpenAI's dialect has no running counts, so there each token has its own chunk."""
    for _, places in groupby(range(before, sent), lambda at: at if dialect == "openai" else tokens[at][0]):
        fields, texts = zip(*(tokens[at] for at in places), strict=True)
        before, said = before + len(texts), "".join(texts)
        if fields[0] == "tool_calls":
            opening = {"id": "call", "function": {"name": "write", "arguments": said}} if said[0] == "{" else {}
            said = [{"index": 0, "function": {"arguments": said}} | opening]
        usage = {"prompt_tokens": read, "completion_tokens": before}
        timings = {"prompt_n": read, "cache_n": 0, "predicted_n": before}
        counts = {"vllm": {"usage": usage}, "llamacpp": {"timings": timings}, "openai": {}}[dialect]
        choice = {"index": 0, "delta": {fields[0]: said}, "finish_reason": "length" if before == len(tokens) else None}
        logprobs = {"content": [_CERTAIN | {"top_logprobs": [_CERTAIN]}] * len(texts)} if wants_logprobs else None
        yield sse_event({"choices": [choice | {"logprobs": logprobs}], **counts})
    if sent == len(tokens):
        yield sse_event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n"
