"""Engines and providers that only pretend to generate, each in its own dialect."""

from collections import Counter
from contextlib import asynccontextmanager

import aiohttp
import orjson

from cluster.common.chunks import sse_event
from cluster.engines.dialects.kv_metrics import KvReading
from tests.simulation.fake_peers import Answer
from tests.simulation.loop import PROCESS, later, pause, require

INPUT_TOKENS = 10
"""A tenant's prompt, which is one word, has this many. The profiler's have one more for each further word."""
TOKEN = "~"
"""Nothing else in an answer holds this character, so a client can count the tokens that reached it."""

_STEP_S, _STEP_TOKENS = 0.5, 8
_LOGPROBS = {"content": [{"top_logprobs": [{"token": TOKEN, "logprob": 0}]}]}


class Replicas:
    """Stands in for every gateway's Upstreams, so that it sees all that is asked of a replica."""

    def __init__(self, nodes, audit, *, reasons):
        self._nodes, self._audit, self._reasons = nodes, audit, reasons
        self.streams = []
        self.outages = Counter()
        """This counts the outages that are in progress at each provider's URL."""

    @asynccontextmanager
    async def post(self, replica, path, body, request=None):
        process, asked, sent = PROCESS.get(), orjson.loads(body), 0
        most = asked.get("max_tokens") or 4 * _STEP_TOKENS
        prompt = asked["messages"][0]["content"]
        read = INPUT_TOKENS + prompt.count(" ")

        async def readany():
            nonlocal sent
            if sent == most:
                return b""
            await pause(_STEP_S)
            self._require_running(replica)
            if stream not in self.streams:
                raise aiohttp.ClientConnectionError
            field = "reasoning_content" if self._reasons and replica.served_name == "m" and not sent else "content"
            before, sent = sent, min(most, sent + _STEP_TOKENS)
            return b"".join(_events(replica.dialect, field, read, before, sent, most, asked.get("logprobs")))

        def close():
            if stream in self.streams:
                self.streams.remove(stream)

        self._require_running(replica)
        self._audit.note_prompt(replica, prompt)
        self.streams.append(stream := (_address(replica), process, object()))
        later(0, self._require_within_slots, replica)  # Whatever was cancelled in this instant lets go first.
        try:
            yield Answer(200, readany, close)
        finally:
            close()

    async def probe(self, replica):
        return None if self._is_running(replica) else "It does not answer."

    async def read_kv(self, replica):
        return KvReading()

    async def keep_only(self, replicas):
        """It has no connections to close."""

    def _require_within_slots(self, replica):
        used = sum(address == _address(replica) and not process.is_dead for address, process, _ in self.streams)
        require(used <= replica.slots, f"oversold: {replica.id} has {used} streams in {replica.slots} slots")

    def _require_running(self, replica):
        if not self._is_running(replica):
            raise aiohttp.ServerDisconnectedError

    def _is_running(self, replica):
        if replica.is_provider:
            return not self.outages[replica.url]
        owners = self._nodes[PROCESS.get().node].owners.values()  # A socket is reached only from its own node.
        return any(e.socket and e.socket == replica.socket for owner in owners for e in owner.engines.values())


def _address(replica):
    return replica.socket or replica.url


def _events(dialect, field, read, before, sent, most, wants_logprobs):
    """Yields one step's tokens. OpenAI's dialect has no running counts, so there each token has its own chunk."""
    usage = {"prompt_tokens": read, "completion_tokens": sent}
    timings = {"prompt_n": read, "cache_n": 0, "predicted_n": sent}
    counts = {"vllm": {"usage": usage}, "llamacpp": {"timings": timings}, "openai": {}}[dialect]
    size = sent - before if counts else 1
    for tokens in range(before + size, sent + 1, size):
        choice = {"index": 0, "delta": {field: TOKEN * size}, "finish_reason": "length" if tokens == most else None}
        yield sse_event({"choices": [choice | {"logprobs": _LOGPROBS if wants_logprobs else None}], **counts})
    if sent == most:
        yield sse_event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n"
