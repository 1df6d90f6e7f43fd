"""Answers of providers that break off, restart or fall silent."""

import json
import threading
from contextlib import closing

import openai
import pytest

from tests.support.chats import PRICES, chat, client, whole
from tests.support.fake_provider import chunk
from tests.support.local_http import LocalHttp

ROLE = chunk({"role": "assistant", "content": ""})
START, REST = [ROLE, chunk({"content": "Hel"})], [ROLE, chunk({"content": "lo"}, "stop")]
CUT, SILENCE, DEATH = "cut", "silence", "death"


class Provider(LocalHttp):
    """Each request takes the next of `answers`: a status, or events and then perhaps a way to fail."""

    def __init__(self, answers):
        self.answers, self.is_dead, self.closed = answers, False, threading.Event()
        super().__init__()

    def handle(self, request):
        request.rfile.read(int(request.headers.get("content-length", 0)))
        if self.is_dead or request.command == "GET":
            return request.answer(502 if self.is_dead else 200, b'{"data": [{"id": "m"}]}')
        if isinstance(answer := self.answers.pop(0), int):
            return request.answer(answer, b'{"message": "It exceeds the context size."}' if answer == 400 else b"{}")
        body = b"".join(b"data: %b\n\n" % json.dumps(event).encode() for event in answer if isinstance(event, dict))
        self.is_dead = DEATH in answer
        request.answer(200, body, len(body) + isinstance(answer[-1], str), content_type="text/event-stream")
        return SILENCE in answer and self.closed.wait()

    def close(self):
        self.closed.set()
        super().close()


def served_by(*providers, **keys):
    return {"name": "m", "providers": [{"url": provider.url, "dialect": "llamacpp"} for provider in providers], **keys}


async def heard(n, node="head", credit=None, **fields):
    return (await whole(await chat(client(n, await n.key("acme", credit), node), stream=True, **fields)))[0]


@pytest.mark.parametrize("node", ["head", "one"], ids=["its own gateway", "a peer"])
@pytest.mark.parametrize(
    "answers",
    [
        pytest.param([[*START, CUT], 503, REST], id="restarts"),
        pytest.param([[ROLE, CUT], [*START, REST[1]]], id="breaks off before a token"),
        pytest.param([[*START, SILENCE], REST], id="falls silent"),
    ],
)
async def test_an_answer_is_continued_if_its_provider(nodes, answers, node, monkeypatch):
    monkeypatch.setattr("serve_app.health.prober._PROVIDERS_EVERY_S", 0.2)
    with closing(Provider(list(answers))) as provider:
        async with nodes(served_by(provider, stall_timeout="2s")) as n:
            assert await heard(n, node) == "Hello"
            assert n.metric("interruptions_total", "failure") == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_a_provider_that_is_starting_fails_a_new_request_as_any_other_failure_does(nodes, stream):
    with closing(Provider([503])) as provider:
        async with nodes(served_by(provider)) as n:
            answer = await n.chat("head", await n.key("acme"), stream=stream)
            assert (answer.status_code, json.loads(await answer.aread())["error"]["code"]) == (502, "replica_failed")


async def test_being_told_to_try_later_uses_up_no_tries(nodes, monkeypatch):
    monkeypatch.setattr("serve_app.pipeline.relay._LONGEST_BACK_OFF_S", 0.01)
    with closing(Provider([[*START, CUT], *[503, 429] * 10, REST])) as provider:
        async with nodes(served_by(provider)) as n:
            assert await heard(n) == "Hello"


async def test_but_it_uses_up_the_time(nodes):
    with closing(Provider([[*START, CUT], *[503] * 10])) as provider:
        async with nodes(served_by(provider), gateway={"resume_timeout": "1s"}) as n:
            with pytest.raises(openai.APIError) as failed:
                await heard(n)
            assert failed.value.code == "resume_timeout"


async def test_every_attempt_is_sent_again_without_a_balance_cap_that_does_not_fit_the_context(nodes):
    with closing(provider := Provider([400, [*START, CUT], 400, REST])):
        async with nodes(served_by(provider, prices=PRICES)) as n:
            assert (await heard(n, credit="0.004", max_tokens=None), provider.answers) == ("Hello", [])


async def test_an_answer_returns_to_the_provider_that_failed_it_when_the_other_dies(nodes):
    answers = [500, [*START, DEATH], REST]
    with closing(Provider(answers)) as one, closing(Provider(answers)) as other:
        async with nodes(served_by(one, other)) as n:
            assert await heard(n) == "Hello"


async def test_a_provider_that_also_fails_its_probes_is_not_waited_for_so_long(nodes, monkeypatch):
    monkeypatch.setattr("serve_app.health.prober._DEAD_AFTER_S", 1)
    monkeypatch.setattr("serve_app.health.prober._PROVIDERS_EVERY_S", 0.2)
    answers = [[*START, DEATH, SILENCE], REST]
    with closing(Provider(answers)) as one, closing(Provider(answers)) as other:
        async with nodes(served_by(one, other, stall_timeout="1h")) as n:
            assert await heard(n) == "Hello"
