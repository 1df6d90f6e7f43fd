"""What a run pays for when a booking covers only some of its attempts."""

import pytest

from cluster.protocol.snapshot import PublishedBooking, TokenPrices
from serve_app.common.streams import TokenCount
from serve_app.pipeline.settle import Meter
from serve_app.scheduler.request import ScheduledRequest
from tests.support.pools import replica


@pytest.mark.parametrize(
    ("booked", "nanos"),
    [((False, False), 10 + 9000), ((True, False), 5000), ((False, True), 10 + 4000), ((True, True), 0)],
)
def test_each_token_is_paid_for_as_the_attempt_that_it_came_in(booked, nanos):
    meter = Meter()
    for is_booked, tokens in zip(booked, (4, 9), strict=True):
        booking = PublishedBooking("b", "acme", True) if is_booked else None
        meter.add_attempt(ScheduledRequest("acme", 1, 0, booking=booking), TokenCount(10, tokens, False, True))
    assert (meter.owed(TokenPrices(10**6, 10**9)), bool(meter.first_request.booking)) == (nanos, booked[0])


def test_what_a_booking_covered_of_an_answer_that_began_again_is_not_taken_off_the_next():
    meter, request = Meter(), ScheduledRequest("acme", 1, 0, booking=PublishedBooking("b", "acme", True))
    meter.note_booking_end(request, TokenCount(10, 4, False, False))
    meter.add_attempt(request, None)
    meter.add_attempt(ScheduledRequest("acme", 1, 0), TokenCount(10, 9, False, True))
    assert (meter.owed(TokenPrices(10**6, 10**9)), meter.first_request.booking) == (9010, None)


@pytest.mark.parametrize(("booked", "nanos"), [(False, 2 * 1000 + 8), (True, 0)])
def test_cached_input_is_paid_for_at_its_own_price_unless_a_booking_covered_it(booked, nanos):
    meter, booking = Meter(), PublishedBooking("b", "acme", True) if booked else None
    count = TokenCount(10, 0, False, True, billed_cached_tokens=8)
    meter.add_attempt(ScheduledRequest("acme", 1, 0, booking=booking), count)
    assert meter.owed(TokenPrices(10**9, 0, 10**6)) == nanos


CONTINUED = {
    "each earns its output, and the last the prompt": ([("a", 4), ("b", 9)], {"b": 5010}),
    "a pair of devices shares its part": ([("a", 4), ("cd", 9)], {"c": 2505, "d": 2505}),
    "back on the first": ([("a", 2), ("b", 5), ("a", 9)], {"b": 3000}),
    "one that added nothing": ([("a", 4), ("b", 4), ("c", 9)], {"c": 5010}),
    "the last added nothing": ([("a", 4), ("b", 4)], {}),
    "tokens that were taken back": ([("a", 2), ("b", 8), ("c", 3), ("d", 9)], {"b": 1000, "d": 6010}),
}


@pytest.mark.parametrize("case", CONTINUED)
def test_a_continued_run_is_divided_among_its_replicas(case):
    (attempts, moved), meter, prices = CONTINUED[case], Meter(), TokenPrices(10**6, 10**9)
    for devices, tokens in attempts:
        request = ScheduledRequest("acme", 1, 0, replica=replica(devices, devices=frozenset(devices)))
        meter.add_attempt(request, TokenCount(10, tokens, False, True))
    assert meter.moved_nanos(prices, meter.owed(prices), meter.first_request.replica) == moved
    assert meter.moved_nanos(prices, 0, meter.first_request.replica) == {}
