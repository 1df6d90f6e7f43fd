from datetime import UTC, date, datetime, timedelta

import pytest

from cluster.booking.usage import prorate


@pytest.mark.parametrize(
    ("period", "parts"),
    [
        ("day", {date(2030, 3, 30): 16, date(2030, 3, 31): 34, date(2030, 4, 1): 33, date(2030, 4, 2): 17}),
        ("week", {date(2030, 3, 25): 50, date(2030, 4, 1): 50}),
        ("month", {date(2030, 3, 1): 50, date(2030, 4, 1): 50}),
    ],
)
def test_an_amount_is_divided_among_periods_without_loss(period, parts):
    start = datetime(2030, 3, 30, 12, tzinfo=UTC)
    assert dict(prorate(100, start, start + timedelta(days=3), period)) == parts
