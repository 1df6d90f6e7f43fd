"""Times, days and durations are read as people type them, and unclear ones are refused."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from cluster.cli import times
from cluster.common.errors import SlotbookError
from cluster.common.units import format_duration, parse_duration, parse_time

BERLIN = ZoneInfo("Europe/Berlin")
EVE_OF_SUMMER_TIME = datetime(2030, 3, 30, 23, 30, 7, 5, tzinfo=BERLIN).astimezone(UTC)


def read(text):
    return times.read_time(text, BERLIN, EVE_OF_SUMMER_TIME)


@pytest.mark.parametrize(
    ("text", "utc"),
    [
        ("tomorrow 14:00", "03-31 12:00:00"),
        ("  Tomorrow at 2 PM ", "03-31 12:00:00"),
        ("tomorrow noon", "03-31 10:00:00"),
        ("14:00", "03-31 12:00:00"),
        ("23:45", "03-30 22:45:00"),
        ("monday 9:00", "04-01 07:00:00"),
        ("in 12 hours", "03-31 10:30:07"),
        ("+90m", "03-31 00:00:07"),
        ("2030-04-05T09:00", "04-05 07:00:00"),
        ("2030-04-05 09:00", "04-05 07:00:00"),
        ("2030-04-05t09:00:00z", "04-05 09:00:00"),
        ("2030-10-27T02:30+01:00", "10-27 01:30:00"),
        ("2030-10-27 02:30:00 CEST", "10-27 00:30:00"),
        ("Fri 2030-04-05 09:00:00 CEST", "04-05 07:00:00"),
        ("5 April 9am", "04-05 07:00:00"),
        ("13/04/2030 10:00", "04-13 08:00:00"),
        ("tomorrow 14:00 utc", "03-31 14:00:00"),
        ("tomorrow 14:00 -05:00", "03-31 19:00:00"),
        ("tomorrow 14:00 America/New_York", "03-31 18:00:00"),
    ],
)
def test_a_time_that_names_one_instant(text, utc):
    assert f"{read(text).astimezone(UTC):%Y-%m-%d %H:%M:%S}" == f"2030-{utc}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("03/04/2030 10:00", "ambiguous: it could be 3 April 2030 or 4 March 2030"),
        ("tomorrow 2:30", "does not exist in Europe/Berlin"),
        ("2030-10-27T02:30", r"occurs twice .* 2030-10-27T02:30:00\+02:00 or 2030-10-27T02:30:00\+01:00"),
        ("tomorrow 9:00-10:00", "range of times"),
        ("2030-04-05 22:00-06:00", "range of times"),
        ("tomorrow 14:00 CST", "ambiguous"),
        ("tomorrow 14:00 cst", "unclear"),
        ("tomorrow 14:00 Mars/Olympus", "not a time zone"),
        *(
            (text, "no clear time of day")
            for text in ("tomorrow", "2030-04-05", "tomorrow 9", "tomorrow 25:00", "2 hours")
        ),
        *((text, "not a time") for text in ("soon", "2030-02-30T10:00", "x" * 999)),
    ],
)
def test_a_time_that_does_not_name_one_instant_is_refused(text, message):
    with pytest.raises(SlotbookError, match=message):
        read(text)


def test_a_day_is_read_unless_it_is_ambiguous():
    assert times.read_day("friday", BERLIN, EVE_OF_SUMMER_TIME) == date(2030, 4, 5)
    assert times.read_day("yesterday", BERLIN, EVE_OF_SUMMER_TIME, "past") == date(2030, 3, 29)
    for text in ("03/04/2030", "April", "9"):
        with pytest.raises(SlotbookError):
            times.read_day(text, BERLIN, EVE_OF_SUMMER_TIME)


def test_the_window_is_echoed_with_its_zone():
    assert times.show_window({"start": "2030-03-31T00:30:00Z", "end": "2030-03-31T02:00:00Z"}, BERLIN) == (
        "Sun 2030-03-31 01:30:00 CET to Sun 2030-03-31 04:00:00 CEST (1h30m; Europe/Berlin, UTC+01:00)"
    )


@pytest.mark.parametrize("text", ["90m", "1h30m", "1.5h", "1.5 hours", "1 hour 30 minutes"])
def test_a_duration_can_be_written_in_several_ways(text):
    assert (parse_duration(text), format_duration(parse_duration(text))) == (timedelta(minutes=90), "1h30m")


@pytest.mark.parametrize(
    "value", ["2030-01-31T14:00:00", "2030-01-31", "tomorrow", 1896091200, "9999-12-31T23:59:59-10:00"]
)
def test_the_api_takes_only_a_time_with_an_offset(value):
    with pytest.raises(ValueError, match=r"no offset|not a time|out of range"):
        parse_time(value)
    assert parse_time("2030-01-31T14:00:00 01:00") == parse_time("2030-01-31T13:00:00Z")
