"""What must be done before the last byte of an answer, and what a client need not wait for."""

import pytest

from serve_app.api.app import App
from serve_app.gateway.journal import Journal
from serve_app.metrics.request_metrics import RequestMetrics
from tests.support.chats import chat, client, simulated
from tests.support.waiting import eventually


@pytest.mark.parametrize("stream", [False, True])
async def test_usage_is_journalled_between_the_status_and_the_last_byte(nodes, monkeypatch, stream):
    async def serve(app, scope, receive, send, serve=App.__call__):
        async def send_and_note(message):
            if scope["path"] == "/v1/chat/completions" and not message.get("more_body"):
                steps.append(message.get("status", "last byte"))
            await send(message)

        await serve(app, scope, receive, send_and_note)

    def note(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: steps.append(name) or method(*given))

    steps = []
    monkeypatch.setattr(App, "__call__", serve)
    note(Journal, "append")
    note(RequestMetrics, "note_run")
    async with nodes(simulated()) as n:
        answer = await chat(client(n, await n.key("acme", "10")), stream=stream, max_tokens=3)
        assert [chunk async for chunk in answer] if stream else answer.usage.completion_tokens == 3
        await eventually(lambda: "note_run" in steps)
    assert steps == [200, "append", "last byte", "note_run"]
