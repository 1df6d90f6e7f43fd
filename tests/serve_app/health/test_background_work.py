"""When a gateway reads a replica's KV use and measures it again, on virtual time."""

import asyncio
import time
from dataclasses import replace
from itertools import count, cycle, repeat
from unittest import mock

import pytest

from cluster.config.schema import GatewayConfig
from cluster.engines.dialects.kv_metrics import KvReading, parse_kv_metrics
from cluster.protocol.verification import Profile, VerificationSpec
from serve_app.health.embedders import watch_embedders
from serve_app.health.kv_reader import KvReader
from serve_app.health.verifier import ReplicaVerifier
from serve_app.routing.dispatcher import Dispatcher
from serve_app.routing.request_handle import RequestHandle
from serve_app.scheduler.request import ScheduledRequest
from tests.serve_app.health.test_profiler import Provider, on_virtual_time
from tests.simulation.loop import now_s
from tests.support.pools import replica, route, seated

SHORT_PROMPTS = Profile({1: 50, 4: 40}, 1000)
"""A profile as version 0.2 stored it."""


def holding(served):
    dispatcher = Dispatcher("gateway", lambda: None)
    dispatcher.update({"m": route(served)}, GatewayConfig(), {})
    return dispatcher


@pytest.mark.parametrize(
    ("served", "reading", "readings", "used"),
    [
        (seated(), KvReading(1000, 0.25), 20, {250}),
        (seated(kv_tokens=400), KvReading(None, 0.25), 20, {100}),
        (seated(), KvReading(None, 0.25), 2, set()),
        (seated(kv_tokens=400), KvReading(), 2, set()),
        (seated(state="loading"), KvReading(1000, 0.25), 0, set()),
        (replica(), KvReading(1000, 0.25), 0, set()),
    ],
)
def test_kv_use_is_read_under_seats_and_seldom_where_it_is_not_reported(served, reading, readings, used):
    upstreams, noted = mock.Mock(read_kv=mock.AsyncMock(return_value=reading)), set()

    async def work():
        dispatcher = holding(served)
        dispatcher.pool("m").replicas.note_kv_use = lambda _, tokens: noted.add(tokens)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(19.5):
                await KvReader(dispatcher, upstreams).read_forever()

    on_virtual_time(work())
    assert (upstreams.read_kv.await_count, noted) == (readings, used)


@pytest.mark.parametrize(
    ("counts", "is_stalled"), [(count(), False), (repeat(7), True), (repeat(0), True), (cycle((7, 0)), True)]
)
def test_a_silent_embedder_has_stalled_only_if_it_reads_no_tokens(counts, is_stalled):
    async def read_kv(served):
        return parse_kv_metrics(b'vllm:prompt_tokens_total{engine="0"} %e' % (next(counts) * 1e6))

    async def work():
        dispatcher = Dispatcher("gateway", lambda: None)
        dispatcher.update({"m": replace(route(replica()), task="embed")}, GatewayConfig(), {})
        (served,) = dispatcher.pool("m").replicas
        served.stall_detector.expect_output("a long job", time.monotonic())
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(100):
                await watch_embedders(dispatcher, mock.Mock(read_kv=read_kv))
        return served.stall_detector.silent_s(time.monotonic())

    assert (on_virtual_time(work()) > 60) == is_stalled


@pytest.mark.parametrize(
    ("make", "earlier", "quiet_s"), [(seated, SHORT_PROMPTS, 300), (seated, None, 1), (replica, SHORT_PROMPTS, 1)]
)
def test_an_earlier_profile_is_measured_again_but_not_between_the_requests_of_its_seats(make, earlier, quiet_s):
    provider, devices = Provider(), frozenset("a")
    served = make(profile=earlier, devices=devices, verification=VerificationSpec(None, "p", 4096, 0.25))

    async def work():
        dispatcher = holding(served)
        verifier = ReplicaVerifier(dispatcher, provider, lambda: None)
        verifying = asyncio.create_task(verifier.verify_forever())
        for _ in range(3):
            await asyncio.sleep(0.9 * quiet_s)
            request = ScheduledRequest("acme", 1, time.monotonic())
            await dispatcher.enter(RequestHandle(dispatcher.pool("m"), request, print))
            dispatcher.release(request)
        assert not verifier.unsent_records
        left_s = now_s()
        while not verifier.unsent_records and now_s() < left_s + quiet_s + 60:
            await asyncio.sleep(1)
        verifying.cancel()
        return verifier.unsent_records, now_s() - left_s

    (record,), took_s = on_virtual_time(work())
    assert record.profile.prompts
    assert took_s > quiet_s


def test_metrics_with_an_endless_label_are_read_in_one_pass():
    labels = b"x" * 4_000_000 + b',kv_cache_size_tokens="7"}'
    assert parse_kv_metrics(b"vllm:cache_config_info{" + labels).tokens == 7
