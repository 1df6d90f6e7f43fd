"""The benchmarks judge answers as a seat's promise requires."""

import pytest

from loadtest.scoring import StreamResult, percentile, too_slow


def result(wait_s=0.25, tokens=31, error=None):
    """Makes a result whose tokens take one second from the first to the last."""
    return StreamResult(sent_s=8, first_s=8 + wait_s, last_s=9 + wait_s, ended_s=10, tokens=tokens, error=error)


@pytest.mark.parametrize(
    ("answer", "is_kept"),
    [
        (result(), True),
        (result(wait_s=0.5), True),
        (result(wait_s=0.75), False),
        (result(tokens=30), False),  # The first token is not part of the speed.
        (result(error="cut short"), False),
        (StreamResult(sent_s=8, ended_s=8.25), False),
    ],
)
def test_a_seat_is_kept_by_a_whole_answer_that_starts_in_time_at_its_rate(answer, is_kept):
    assert answer.meets_promise(30) == is_kept


@pytest.mark.parametrize(
    ("misses", "planned", "refuted"), [(0, 30, False), (1, 99, True), (1, 100, False), (2, 199, True)]
)
def test_a_limit_is_refuted_once_99_percent_is_out_of_reach(misses, planned, refuted):
    assert too_slow([result(wait_s=2), *[result(tokens=10)] * misses], 30, planned) == refuted


def test_a_percentile_is_a_value_that_was_seen():
    assert [percentile(range(1, count + 1), 99) for count in (1, 10, 100, 200)] == [1, 10, 99, 198]
