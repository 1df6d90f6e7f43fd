import asyncio
import time
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest

from cluster.common.chunks import DONE, sse_event
from cluster.common.ids import stable_hash
from cluster.config.schema import GatewayConfig
from cluster.protocol.snapshot import Replica, Route
from cluster.protocol.verification import VerificationSpec, distance
from serve_app.health.canary import CanaryFailed, CanaryResult, take_fingerprint
from serve_app.health.check_history import CheckHistory
from serve_app.health.timings import shared_steps
from serve_app.routing.dispatcher import Dispatcher, GaveWay
from serve_app.routing.request_handle import RequestHandle
from serve_app.scheduler.request import ScheduledRequest
from tests.simulation.fake_peers import Answer

RIGHT = ({"a": 0.6, "b": 0.3}, {"c": 0.9, "d": 0.05})
NOISY = ({"a": 0.58, "b": 0.31}, {"c": 0.91, "e": 0.04})
WRONG = ({"x": 0.7, "a": 0.1},)


def verification(fingerprint=RIGHT, files_intact=True):
    return VerificationSpec("f", "p", 100, 0.25, fingerprint, files_intact=files_intact)


def test_distance_forgives_noise_and_near_ties_but_not_other_weights():
    assert distance(RIGHT, NOISY) == pytest.approx(0.02)
    assert distance(({"a": 0.41, "b": 0.4}, {"c": 1.0}), ({"a": 0.4, "b": 0.41}, {"z": 1.0})) == pytest.approx(0.01)
    assert distance(RIGHT, WRONG) == pytest.approx(0.7)
    assert distance(RIGHT, ()) is None


@pytest.mark.parametrize(
    "logprobs", [{"content": [{"top_logprobs": []}]}, {"content": [None]}, {"top_logprobs": [[0]]}, "none"], ids=str
)
async def test_a_replica_whose_probabilities_are_malformed_fails_a_check_with_that_reason(logprobs):
    choice = {"index": 0, "delta": {"content": "a"}, "finish_reason": "stop", "logprobs": logprobs}
    answer = Answer(200, mock.AsyncMock(side_effect=[sse_event({"choices": [choice]}) + DONE, b""]), None)
    upstreams = SimpleNamespace(refusals={}, post=lambda *_: nullcontext(answer))
    with pytest.raises(CanaryFailed, match="not in OpenAI's form"):
        await take_fingerprint(upstreams, Replica("a", 1, "vllm", "m"))


def test_stored_keys_never_change():
    assert stable_hash("digest", None, ("--flag",), {"b": "2", "a": "1"}, 4) == "409572017f843f3bc02466ac75a074c8"


@pytest.mark.parametrize(
    ("rounds", "expected"),
    [
        ([[RIGHT, NOISY]], "passed"),
        ([[RIGHT, WRONG]], "differs"),
        ([[RIGHT]], "inconclusive"),
        ([[RIGHT, RIGHT], [WRONG]], "differs"),
        ([[RIGHT, RIGHT], []], "inconclusive"),
    ],
)
def test_the_self_check_compares_with_the_first_answer_and_only_warns(rounds, expected):
    history = CheckHistory()
    for answers in rounds:
        history.note_restart()
        history.note_self_check(verification(), answers)
    assert (history.results.self_check, history.results.rejected) == (expected, False)


@pytest.mark.parametrize(
    ("known", "answer", "expected"),
    [
        (verification(), NOISY, "passed"),
        (verification(), WRONG, "failed"),
        (verification(files_intact=False), RIGHT, "failed"),
        (verification(fingerprint=None), None, "inconclusive"),
        (verification(), None, "inconclusive"),
    ],
)
def test_the_model_check(known, answer, expected):
    (history := CheckHistory()).note_model_check(known, answer)
    assert (history.results.model_check, history.results.rejected) == (expected, False)


def test_only_repeated_failure_rejects_and_only_a_pass_restores():
    history, rejected = CheckHistory(), []
    for answer in (WRONG, WRONG, RIGHT, WRONG, WRONG, WRONG, None, "restart", RIGHT):
        history.note_restart() if answer == "restart" else history.note_model_check(verification(), answer)
        rejected.append(history.results.rejected)
    assert rejected == [False] * 5 + [True] * 3 + [False]


def test_decode_speed_counts_only_while_the_whole_batch_runs():
    early = CanaryResult(0, counts=[(1, 1), (1.5, 50), (2, 60), (4, 100)])
    late = CanaryResult(0, counts=[(2, 1), (4, 41), (4.5, 100)])
    assert shared_steps([early, late]) == (0.05, 2, 101, 60)


def dispatcher_with(**devices):
    replicas = {name: Replica(name, 2, "vllm", name, devices=frozenset(device)) for name, device in devices.items()}
    dispatcher = Dispatcher("gateway", lambda: None)
    routes = {name: Route(name, 100, 2, replicas=(replica,)) for name, replica in replicas.items()}
    dispatcher.update(routes, GatewayConfig(queue_size=0), {})
    return dispatcher, replicas


@pytest.mark.parametrize(("asked", "gives_way"), [("measured", True), ("neighbour", True), ("elsewhere", False)])
async def test_best_effort_work_gives_way_before_a_tenant_on_its_device_would_have_to_queue(asked, gives_way):
    dispatcher, replicas = dispatcher_with(measured="a", neighbour="a", elsewhere="b")

    async def profile():
        async with dispatcher.internal_slots(dispatcher.pool("measured"), replicas["measured"], 2, best_effort=True):
            await asyncio.Event().wait()

    profiling = asyncio.create_task(profile())
    await asyncio.sleep(0)
    request = ScheduledRequest("acme", 2, time.monotonic())
    await dispatcher.enter(RequestHandle(dispatcher.pool(asked), request, print))
    assert (request.reason, profiling.done()) == ("none", gives_way)
    assert not gives_way or isinstance(profiling.exception(), GaveWay)


async def test_a_model_check_waits_for_a_slot_like_any_request_and_leaves_the_replica_idle():
    dispatcher, replicas = dispatcher_with(m="a")
    pool, request = dispatcher.pool("m"), ScheduledRequest("acme", 2, time.monotonic())
    await dispatcher.enter(RequestHandle(pool, request, print))

    async def check():
        async with dispatcher.internal_slots(pool, replicas["m"], 1, best_effort=False):
            return dispatcher.loads()["m"]

    checking = asyncio.create_task(check())
    await asyncio.sleep(0)
    assert not checking.done()
    dispatcher.release(request)
    load = await checking
    assert (load.running, load.idle_s > 0) == (1, True)
