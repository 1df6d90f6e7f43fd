"""Which batches and requests a gateway takes, and what it does with refusals, on a fake clock."""

import random
from collections import Counter
from concurrent.futures import Future
from datetime import timedelta

import pytest

from cluster.common.errors import Busy, Invalid, NotFound, OutOfFunds, ReplicaFailed, Unavailable
from cluster.protocol.batches import BatchTerms, PublishedBatch
from cluster.protocol.callers import QuotaKey
from serve_app.api.batches.running.backlog import Backlog
from serve_app.api.batches.running.order import MOST_ACTIVE, TURN, choose_active, share_of
from serve_app.limits.lease_pool import HoldRequest, LeasePool
from tests.support.builders import NOW

FAILED, CRASHED = ReplicaFailed("replica_failed", ""), ReplicaFailed("request_suspected", "")
NO_MONEY = OutOfFunds("insufficient_quota", "Ask for more.")


def batch(name, tenant, hours_left=24, model="m"):
    expires_at = NOW + timedelta(hours=hours_left)
    terms = {"key": "k", "endpoint": "/v1/embeddings", "input_file": "f", "requests": 1, "created_at": NOW}
    return PublishedBatch(BatchTerms(id=name, tenant=tenant, model=model, expires_at=expires_at, **terms))


def chosen(batches, now=NOW):
    return [one.terms.id for one in choose_active(batches, now)]


def test_a_tenant_with_many_batches_keeps_out_neither_another_tenant_nor_its_own_other_model():
    many = [batch(f"a{number}", "a", 10 + number / 100) for number in range(99)]
    names = chosen([batch("late", "b"), batch("other model", "a", model="o"), *reversed(many)])
    assert (sorted(names[:2]), names[2:]) == (["a0", "late"], ["other model", *(f"a{n}" for n in range(1, 62))])


def test_too_many_tenants_take_turns_and_one_near_its_deadline_always_has_one():
    batches = [*(batch(str(number), str(number)) for number in range(2 * MOST_ACTIVE)), batch("urgent", "u", 1)]
    turns = Counter(name for turn in range(100) for name in chosen(batches, NOW + turn * TURN))
    assert turns.pop("urgent") == 100
    assert len(turns) == 2 * MOST_ACTIVE
    assert 30 <= min(turns.values()) <= max(turns.values()) <= 70


def test_nodes_divide_a_batch_evenly_and_only_a_lost_nodes_share_moves():
    random.Random(0).shuffle(order := list(range(50_000)))
    before, after = ({node: list(share_of(node, nodes, "b", order)) for node in nodes} for nodes in ("wxyz", "xyz"))
    for shares in (before, after):
        assert sorted(number for share in shares.values() for number in share) == sorted(order)
        assert max(map(len, shares.values())) < 1.25 * len(order) / len(shares)
    assert all({*before[node]} < {*after[node]} for node in after)
    assert list(share_of("x", (), "b", order)) == []


def play(requests, refusal_of, window=8):
    """Sends a window of requests each second. Returns the backlog, the failures, the tries and the seconds taken."""
    backlog, failures, tries = Backlog(requests), {}, Counter()
    backlog.assign(range(requests))
    for now_s in range(86_400):
        if backlog.is_empty or backlog.stop:
            break
        tries.update(sent := [number for _ in range(window) if (number := backlog.take(now_s)) is not None])
        for number in sent:
            if not (refusal := refusal_of(number, sent, now_s)):
                backlog.note_result(number, is_answer=True)
            elif not backlog.give_back(number, refusal, now_s):
                failures[number] = refusal.code
                backlog.note_result(number, is_answer=False)
    return backlog, failures, tries, now_s


@pytest.mark.parametrize(
    "refusal",
    [
        FAILED,
        Busy("queue_full", ""),
        Unavailable("model_unavailable", ""),
        NotFound.model("m", []),
        NO_MONEY.with_headers({"x-should-retry": "true"}),
    ],
)
def test_an_outage_of_an_hour_fails_nothing_and_is_not_hammered(refusal):
    backlog, failures, tries, took_s = play(2000, lambda number, sent, now_s: refusal if 10 < now_s < 3600 else None)
    assert (backlog.is_empty, failures) == (True, {})
    assert tries.total() < 2000 + 1100
    assert took_s < 3600 + 2000 / 8 + 300


@pytest.mark.parametrize(
    ("requests", "refusal", "most_tries"), [(200, Invalid("bad", ""), 1), (200, FAILED, 3), (1, FAILED, 9)]
)
def test_a_request_that_always_fails_is_given_up_alone(requests, refusal, most_tries):
    _, failures, tries, _ = play(requests, lambda number, *_: None if number else refusal)
    assert (failures, tries[0], tries.total()) == ({0: refusal.code}, most_tries, requests - 1 + most_tries)


@pytest.mark.parametrize("seed", range(20))
def test_only_requests_that_crash_engines_are_blamed_and_three_stop_the_batch(seed):
    crashers = set((rng := random.Random(seed)).sample(range(100), rng.randint(1, 6)))
    backlog, failures, tries, _ = play(100, lambda number, sent, _: CRASHED if crashers & {*sent} else None)
    assert set(failures) <= crashers
    assert (len(failures), bool(backlog.stop)) == (min(3, len(crashers)), len(crashers) >= 3)
    assert max(tries.values()) == 2


def test_an_answer_is_not_cut_short_for_money_that_its_neighbours_only_hold():
    pool, bounds = LeasePool(lambda: None), [QuotaKey("balance", "a")]
    pool.top_up({bounds[0]: 110}, 0)
    pool.reserve(bounds, 100)
    pool.enqueue(HoldRequest(bounds, 1, 100, 0, outcome := Future(), 100, is_batch=True))
    pool.wanted()
    pool.top_up({}, 60)
    assert outcome.exception(0).headers["x-should-retry"] == "true"


@pytest.mark.parametrize(("balance", "held"), [(1000, [100] * 9), (150, [75, 37]), (1, [1])])
def test_a_batch_leaves_money_for_its_tenants_other_requests_while_there_is_any(balance, held):
    pool, bounds, outcomes = LeasePool(lambda: None), [QuotaKey("balance", "a")], [Future() for _ in range(20)]
    for outcome in outcomes:
        pool.enqueue(HoldRequest(bounds, 1, 100, 0, outcome, 100, is_batch=True))
    pool.wanted()
    pool.top_up({bounds[0]: balance}, 60)
    assert [outcome.result().nanos for outcome in outcomes if not outcome.exception(0)] == held


def test_a_batch_stops_for_money_only_if_a_request_cannot_be_paid_even_alone():
    backlog, *_ = play(50, lambda number, sent, _: NO_MONEY if len(sent) > 1 else None)
    assert (backlog.is_empty, backlog.stop) == (True, None)
    backlog, failures, *_ = play(50, lambda number, *_: NO_MONEY if number > 20 else None)
    assert (backlog.stop.code, failures) == ("insufficient_quota", {})
