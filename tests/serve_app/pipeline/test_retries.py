"""How often a request that may be crashing engines is tried, and how long it is then refused."""

from serve_app.common.poison_list import PoisonList
from serve_app.pipeline.relay import RetryBudget
from tests.support.pools import replica


def test_a_stream_outlasts_the_crashes_that_a_poisoned_prompt_is_allowed_and_neither_uses_up_the_restarts():
    poison, bystander, used_up = RetryBudget(), RetryBudget(), []
    for generation in range(4):
        poison.note_failure(replica(generation=generation), answered=False)
        bystander.note_failure(replica(generation=generation), answered=True)
        used_up.append((poison.is_used_up, bystander.is_used_up))
    assert used_up == [(False, False), (False, False), (True, False), (True, True)]


def test_a_poisoned_request_is_refused_for_ten_minutes():
    (poison_list := PoisonList()).add(b"a", 0)
    asked = (b"b", 1), (b"a", 599), (b"a", 600)
    assert [poison_list.includes(identity, at_s) for identity, at_s in asked] == [False, True, False]
