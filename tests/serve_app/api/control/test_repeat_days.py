"""The days of a series are taken as people type them."""

import pytest

from serve_app.api.control.bookings import RepeatRule


def days(typed):
    return " ".join(RepeatRule(days=typed, timezone="UTC", count=2).days)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("Mon, Thursday", "mon thu"),
        ("mon-wed", "mon tue wed"),
        ("Monday \N{EN DASH} Tuesday, fri", "mon tue fri"),
        ("sat - mon", "sat sun mon"),
        (["weekends", "tue-wed"], "sat sun tue wed"),
    ],
)
def test_days_may_be_named_singly_in_sets_or_from_one_to_another(typed, meant):
    assert days(typed) == meant


@pytest.mark.parametrize("typed", ["mo", "mon-", "mon-wed-fri", "mon-daily"])
def test_what_is_no_day_is_named(typed):
    with pytest.raises(ValueError, match=f"'{typed}' is no day"):
        days(typed)
