from datetime import timedelta
from decimal import Decimal

import pytest

from cluster.common.units import format_nanos, parse_amount, parse_duration, to_nanos


def test_amounts_are_exact():
    assert to_nanos(parse_amount("999999999.999999999")) == 10**18 - 1
    assert parse_amount(0.1) == Decimal("0.1")
    assert to_nanos(parse_amount(1e-7)) == 100
    assert [format_nanos(n) for n in (0, 2 * 10**9, 15_300, -5 * 10**8)] == ["0.00", "2.00", "0.0000153", "-0.50"]


@pytest.mark.parametrize("amount", ["-1", "$2", "1e3", "NaN", "0.0000000001", "1000000000", "", True, float("inf")])
def test_what_is_not_plainly_an_amount_is_refused(amount):
    with pytest.raises(ValueError, match="is not an amount"):
        parse_amount(amount)


@pytest.mark.parametrize("text", ["90m", "1h30m", "1.5h", " 1 hour 30 minutes ", 5400])
def test_durations_as_people_type_them(text):
    assert parse_duration(text) == timedelta(minutes=90)


@pytest.mark.parametrize(
    "text", ["30", "1:30", "soon", "0m", "-5m", "9999999999999d", "inf", "nan", float("nan"), None]
)
def test_ambiguous_and_impossible_durations_are_refused(text):
    with pytest.raises(ValueError, match=r"not a duration|out of range"):
        parse_duration(text)
