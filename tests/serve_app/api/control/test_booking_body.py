import pytest
from pydantic import ValidationError

from cluster.protocol.booking import Seat
from cluster.protocol.callers import Caller
from serve_app.api.control.bookings import NewBooking


def test_its_enumerated_values_are_taken_in_any_letter_case():
    repeat = {"days": "MON,Thu", "timezone": "UTC", "count": 2}
    seat = {"kind": "Seat", "tokens_per_s": 5, "overflow": "WAIT"}
    body = NewBooking(model="m", duration="1h", start="2030-01-01T00:00:00Z", repeat=repeat, **seat)
    request = body.request(Caller("key", "acme"))
    assert (request.seat.overflow, request.repeat.weekdays) == ("wait", {0, 3})


def test_a_seat_takes_its_size():
    size = {"prompt_tokens": 30_000, "requests_per_minute": 0.5}
    body = NewBooking(model="m", duration="1h", kind="seat", tokens_per_s=40, **size)
    assert body.request(Caller("key", "acme")).seat == Seat(40, **size)


@pytest.mark.parametrize("term", ["prompt_tokens", "requests_per_minute"])
@pytest.mark.parametrize("value", [0, -1, True, float("nan"), float("inf"), 10**9, "many"])
def test_a_size_that_means_nothing_is_refused(term, value):
    with pytest.raises(ValidationError, match=term):
        NewBooking(model="m", duration="1h", kind="seat", tokens_per_s=40, **{term: value})


def test_a_whole_device_has_no_size():
    with pytest.raises(ValidationError, match="takes `prompt_tokens`"):
        NewBooking(model="m", duration="1h", prompt_tokens=8000)
