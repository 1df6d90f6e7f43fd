"""A stream's events keep their order."""

import asyncio
from types import SimpleNamespace

from serve_app.common.bodies import EventStream


class Plain(EventStream):
    def events(self, chunks):
        return [b"text"]

    def ping(self):
        return [b"ping"]

    def closing(self, usage):
        return [b"end"]

    def failure(self, refusal):
        return [b"error"]


async def test_no_ping_follows_the_last_event():
    sent = []

    async def send(message):
        sent.append(message.get("body"))

    await (stream := Plain(send)).add([{}])
    pinging = asyncio.create_task(stream.keep_alive())
    await asyncio.sleep(0)
    await stream.finish({})
    await pinging
    assert sent == [None, b"text", b"end"]


async def test_no_text_passes_a_ping_that_waits_for_the_client():
    async def send(message):
        if message.get("body") == b"ping":
            is_waiting.set()
            await has_read.wait()

    is_waiting, has_read = asyncio.Event(), asyncio.Event()
    await (stream := Plain(send, writer=SimpleNamespace(has_room=lambda: True))).add([{}])
    pinging = asyncio.create_task(stream.keep_alive())
    await is_waiting.wait()
    assert not stream.has_room()
    has_read.set()
    await pinging
    assert stream.has_room()
