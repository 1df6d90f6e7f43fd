import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from pydantic import TypeAdapter, ValidationError

from cluster.protocol.hours import DAY_MINUTES, WEEK_MINUTES, Hours


def daily(opens_h, closes_h, zone="Europe/Berlin"):
    days = range(0, WEEK_MINUTES, DAY_MINUTES)
    return Hours(zone, tuple((day + int(opens_h * 60), day + int(closes_h * 60)) for day in days))


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def test_a_night_keeps_its_local_times_when_the_clocks_change():
    assert daily(22, 24 + 7).closed_between(utc("2030-03-30T00:00"), utc("2030-04-01T00:00")) == [
        (utc("2030-03-30T06:00"), utc("2030-03-30T21:00")),
        (utc("2030-03-31T05:00"), utc("2030-03-31T20:00")),
    ]


def test_a_time_that_occurs_twice_is_read_so_that_less_is_on_offer():
    night = utc("2030-10-26T23:00"), utc("2030-10-27T03:00")
    assert daily(2.5, 7).closed_between(*night) == [(night[0], utc("2030-10-27T01:30"))]
    assert daily(0, 2.5).closed_between(*night) == [(utc("2030-10-27T00:30"), night[1])]


def test_windows_that_touch_leave_no_gap_when_the_clocks_change():
    assert daily(2.5, 24 + 2.5).closed_between(utc("2030-01-01T00:00"), utc("2031-01-01T00:00")) == []


@pytest.mark.parametrize("seed", range(20))
def test_it_is_open_only_when_the_owners_clock_shows_an_offered_time(seed):
    draw = random.Random(seed)
    zone = draw.choice(["Europe/Berlin", "Australia/Lord_Howe", "America/Santiago", "Asia/Kathmandu"])
    starts = [draw.randrange(0, WEEK_MINUTES, 15) for _ in range(draw.randrange(8))]
    hours = Hours(zone, tuple((start, start + draw.randrange(15, 3 * DAY_MINUTES, 15)) for start in starts))
    begin = utc("2030-03-27T00:00") + timedelta(minutes=draw.randrange(5000))
    closed = hours.closed_between(begin, begin + timedelta(days=14))
    withheld = 0
    for at in (begin + timedelta(minutes=minutes) for minutes in range(0, 14 * DAY_MINUTES, 45)):
        local = at.astimezone(ZoneInfo(zone))
        minute = local.weekday() * DAY_MINUTES + local.hour * 60 + local.minute
        is_offered = any((minute - opens) % WEEK_MINUTES < closes - opens for opens, closes in hours.windows)
        assert hours.is_open(at) == (not any(start <= at < end for start, end in closed))
        assert is_offered or not hours.is_open(at)
        withheld += is_offered and not hours.is_open(at)
    assert withheld <= 2  # These lie within an hour of a change of the clocks.


@pytest.mark.parametrize(("zone", "windows"), [("../x", []), ("UTC", [[0, 10**18]]), ("UTC", [[0, 1]] * 65)])
def test_hours_that_a_host_makes_up_are_refused(zone, windows):
    with pytest.raises(ValidationError):
        TypeAdapter(Hours).validate_python({"zone": zone, "windows": windows})
