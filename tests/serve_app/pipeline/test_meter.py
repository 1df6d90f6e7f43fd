"""What a run pays for when a booking covers only some of its attempts."""

import pytest

from cluster.protocol.snapshot import PublishedBooking, TokenPrices
from serve_app.common.streams import TokenCount
from serve_app.pipeline.settle import Meter
from serve_app.scheduler.request import ScheduledRequest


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
