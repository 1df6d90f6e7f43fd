from cluster.protocol.callers import Caller
from serve_app.api.control.bookings import NewBooking


def test_its_enumerated_values_are_taken_in_any_letter_case():
    repeat = {"days": "MON,Thu", "timezone": "UTC", "count": 2}
    seat = {"kind": "Seat", "tokens_per_s": 5, "overflow": "WAIT"}
    body = NewBooking(model="m", duration="1h", start="2030-01-01T00:00:00Z", repeat=repeat, **seat)
    request = body.request(Caller("key", "acme"))
    assert (request.seat.overflow, request.repeat.weekdays) == ("wait", {0, 3})
