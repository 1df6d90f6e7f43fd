"""Requests that could be left waiting, through a real gateway with nothing tuned."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from serve_app.scheduler.queues import FairQueue
from tests.support.builders import gpu
from tests.support.fake_provider import FakeProvider
from tests.support.standalone import Standalone
from tests.support.waiting import until


class HeldProvider(FakeProvider):
    """It answers no chat until the test lets it."""

    def __init__(self):
        self.may_answer = threading.Event()
        super().__init__()

    def handle(self, request):
        if request.command == "POST":
            self.may_answer.wait()
        return super().handle(request)

    def close(self):
        self.may_answer.set()
        super().close()


def metric(server, name):
    lines = server.api.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"slotbook_{name}{{"))


def text_of(stream):
    deltas = (chunk.choices[0].delta.to_dict() for chunk in stream if chunk.choices)
    return "".join(delta.get("content") or delta.get("reasoning_content") or "" for delta in deltas)


def test_a_provider_answers_five_streamed_chats_at_once_and_a_sixth_later(paths):
    with closing(HeldProvider()) as provider:
        models = [{"name": "m", "providers": [{"url": provider.url}]}]
        with Standalone(paths, [gpu("gpu-0")], models=models) as server, ThreadPoolExecutor(5) as clients:
            tenant = server.tenant()
            chats = [clients.submit(lambda: text_of(tenant.stream("m"))) for _ in range(5)]
            until(lambda: metric(server, "queue_depth") == 1)
            provider.may_answer.set()
            assert [chat.result() for chat in chats] == ["Hello"] * 5
            assert text_of(tenant.stream("m")) == "Hello"


def test_an_engine_with_a_reasoning_parser_answers_a_chat_that_had_to_wait(paths):
    models = [{"name": "m", "engine": "simulated", "reasoning_parser": "qwen3", "engine_args": "--part-tokens 9000"}]
    with Standalone(paths, [gpu("gpu-0")], models=models) as server, ThreadPoolExecutor(1) as clients:
        tenant = server.tenant()
        running = [tenant.stream("m") for _ in range(4)]
        fifth = clients.submit(lambda: text_of(tenant.stream("m", 3)))
        until(lambda: metric(server, "queue_depth") == 1)
        for stream in running:
            stream.close()
        assert fifth.result()
        assert text_of(tenant.stream("m", 3))


def test_a_bug_in_one_requests_scheduling_fails_only_it_and_gives_back_all_that_it_held(paths, monkeypatch):
    def note_start(queue, request, note_start=FairQueue.note_start):
        note_start(queue, request)
        assert request.max_tokens != 999  # By now it has been given a slot.

    monkeypatch.setattr(FairQueue, "note_start", note_start)
    with closing(HeldProvider()) as provider:
        models = [{"name": "m", "providers": [{"url": provider.url}], "prices": {"output_mtok": "1000"}}]
        with Standalone(paths, [gpu("gpu-0")], models=models) as server, ThreadPoolExecutor(6) as clients:
            other, unlucky = server.tenant(), server.tenant(credit="1")
            chats = [clients.submit(other.chat, "m") for _ in range(4)]
            until(lambda: metric(server, "slots_in_use") == 4)
            failing = clients.submit(unlucky.chat, "m", 999)
            until(lambda: metric(server, "queue_depth") == 1)
            chats.append(clients.submit(other.chat, "m"))
            until(lambda: metric(server, "queue_depth") == 2)
            provider.may_answer.set()
            assert (failing.result().status_code, failing.result().json()["error"]["code"]) == (500, "internal_error")
            assert [chat.result().status_code for chat in chats] == [200] * 5
            until(lambda: metric(server, "slots_in_use") == 0)
            assert unlucky.chat("m", 1000).status_code == 200  # This holds its whole balance.
            assert server.api.get("/readyz").status_code == 200


def test_a_booking_whose_device_is_under_maintenance_says_so(paths):
    with Standalone(paths, [gpu("gpu-0")], models=[{"name": "m", "engine": "simulated"}]) as server:
        tenant = server.tenant()
        booking = tenant.http.post("/api/v1/bookings", json={"model": "m", "duration": "1h"}).raise_for_status().json()
        until(lambda: tenant.http.get(f"/api/v1/bookings/{booking['id']}").json()["state"] == "active")
        server.api.post("/api/v1/maintenance", json={"devices": ["gpu-0"], "duration": "30m"}).raise_for_status()
        until(lambda: not server.engines("m"))
        answer = tenant.chat("m")
        assert (answer.status_code, answer.json()["error"]["code"]) == (503, "model_unavailable")
        assert f"{booking['id']} is down: its device is under maintenance until" in answer.json()["error"]["message"]
