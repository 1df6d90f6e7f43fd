"""A channel's frames, and an answer that is copied into it at one end and read at the other."""

import asyncio
import random
import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace

import orjson
import pytest

from cluster.common.units import MIB
from cluster.protocol.hosts import HostTerms
from cluster.protocol.snapshot import Replica
from serve_app.peers import channel
from serve_app.peers.answer_copy import AnswerCopy
from serve_app.peers.channel import PeerChannel
from serve_app.peers.messages import AnswerBegun, AnswerEnded, LeaseEvent
from serve_app.peers.relayed_answer import RelayedAnswer
from serve_app.scheduler.request import ScheduledRequest
from tests.support.waiting import eventually

BEGUN = AnswerBegun(status=200, retry_after=None)


@asynccontextmanager
async def connected():
    ends = PeerChannel(), PeerChannel()
    for end, own in zip(ends, socket.socketpair(), strict=True):
        transport, _ = await asyncio.get_running_loop().create_connection(lambda: end, sock=own)  # noqa: B023
    ends[1].accept(transport)
    try:
        yield ends
    finally:
        for end in ends:
            end.close()


@pytest.mark.parametrize("seed", range(10))
async def test_frames_arrive_whole_however_they_are_cut(seed):
    rng, written, received = random.Random(seed), [], []
    sent = [rng.choice([BEGUN, b"", rng.randbytes(rng.randrange(300))]) for _ in range(50)]
    sender, receiver = PeerChannel(), PeerChannel()
    sender.accept(SimpleNamespace(write=written.append, is_closing=lambda: False))
    for one in sent:
        sender.send_body(one) if isinstance(one, bytes) else sender.send(one)
    receiver.on_incoming, data = received.append, b"".join(written)
    while data:
        receiver.data_received(data[: (size := rng.choice([1, 3, 40, 900]))])
        data = data[size:]
    assert received == sent


async def test_a_refused_password_and_a_silent_peer_each_end_a_channel(monkeypatch):
    (refused := PeerChannel()).data_received(b"HTTP/1.1 401 Unauthorized\r\n")
    assert refused.closed.done()
    monkeypatch.setattr(channel, "PING_EVERY_S", 0.01)
    await eventually(PeerChannel().closed.done)


async def test_a_slow_reader_holds_up_the_sender_and_loses_nothing():
    async with connected() as (asking, serving):
        answer = RelayedAnswer(asking, "completions", b"{}")
        asking.on_incoming = answer.receive
        serving.send(BEGUN)
        async with answer:
            parts = 1
            while not (waiting := serving.send_body(bytes(4096))) or not asking._is_paused:
                parts += 1
                await asyncio.sleep(0)
            assert 4096 * parts < 16 * MIB
            serving.send(AnswerEnded(is_whole=True))
            received = 0
            while data := await answer.read():
                received += len(data)
            await waiting
        assert received == 4096 * parts


async def test_a_part_that_waits_for_more_arrives_although_none_comes():
    async with connected() as (asking, serving):
        asking.on_incoming = (heard := []).append
        serving.send_body(b"part", more=True)
        await eventually(lambda: heard == [b"part"])


async def test_the_rest_of_an_aborted_answer_does_not_reach_the_next():
    async with connected() as (asking, serving):
        serving.on_incoming = (heard := []).append
        asking.on_incoming = (first := RelayedAnswer(asking, "completions", b"1")).receive
        serving.send(AnswerBegun(status=429, retry_after="7"))
        async with first:
            assert (first.status, first.headers) == (429, {"retry-after": "7"})
        await eventually(lambda: LeaseEvent(type="abort") in heard)

        asking.on_incoming = (second := RelayedAnswer(asking, "completions", b"2")).receive
        for one in (b"old", AnswerEnded(is_whole=True), BEGUN, b"new", AnswerEnded(is_whole=False)):
            serving.send_body(one) if isinstance(one, bytes) else serving.send(one)
        async with second:
            assert await second.read() == b"new"
            with pytest.raises(ConnectionResetError):
                await second.read()


def event(text, **fields):
    return b"data: %b\n\n" % orjson.dumps({"choices": [{"index": 0, "delta": {"content": text}}], **fields})


@pytest.mark.parametrize(
    ("dialect", "host", "counts", "tokens"),
    [
        ("vllm", None, lambda n: {"usage": {"prompt_tokens": 900, "completion_tokens": 3 * n}}, 30),
        ("llamacpp", None, lambda n: {"timings": {"prompt_n": 900, "predicted_n": 3 * n, "predicted_ms": 9}}, 30),
        ("vllm", None, lambda n: {}, 10),
        ("openai", None, lambda n: {}, 10),
        ("vllm", HostTerms("theirs", False), lambda n: {"usage": {"completion_tokens": 3 * n}}, 10),
    ],
)
@pytest.mark.parametrize("size", [7, 150, 10_000])
async def test_a_copy_counts_the_tokens_and_changes_no_byte(dialect, host, counts, tokens, size):
    whole = b"".join(event(" a word", **counts(n + 1)) for n in range(10)) + b"data: [DONE]\n\n"
    parts, written = [whole[start : start + size] for start in range(0, len(whole), size)], []
    assert await copied(parts, written, Replica("m@gpu", 1, dialect, "m", host=host)) == tokens
    assert b"".join(written) == whole


async def test_a_models_text_does_not_pass_for_a_count():
    assert await copied([event('"completion_tokens":900,')], [], Replica("m@gpu", 1, "vllm", "m")) < 20


async def copied(parts, written, replica):
    async def read():
        return parts.pop(0) if parts else b""

    request = ScheduledRequest("acme", 1, 0, replica=replica)
    answer = SimpleNamespace(read=read, is_whole=False, headers={"content-type": "text/event-stream"})
    sink = SimpleNamespace(begin_answer=lambda _: None, send_body=lambda data, more: written.append(data))
    await AnswerCopy(answer, request, sink, lambda *_: None).run()
    return request.progress.tokens
