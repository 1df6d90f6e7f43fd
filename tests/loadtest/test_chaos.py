"""The chaos run's plan is repeatable, and its checks find what they are meant to."""

from datetime import timedelta

import pytest

from cluster.common.clock import utc_now
from cluster.control.bookings.records import BookingEnded, BookingMade
from cluster.control.tenants import CreditAdded, TenantCreated
from cluster.ledger import records
from cluster.protocol.records import UsageRecord, UsageShipped
from loadtest.chaos import checks
from loadtest.chaos.history import HANGING_S, Finding, History, SentRequest
from loadtest.chaos.plan import WEIGHTS, plan
from loadtest.chaos.report import FaultOutcome, print_report

KINDS, NOW = list(WEIGHTS), utc_now()


def shipped(*ids):
    usage = {"tenant": "t", "key": "k", "model": "m", "replica": "r", "input_tokens": 1, "output_tokens": 1, "nanos": 1}
    runs = [UsageRecord(id=name, at=NOW, tier="spot", outcome="completed", **usage) for name in ids]
    return UsageShipped(journal="j", first=0, runs=runs)


def made(booking):
    terms = {"kind": "gpu", "model": "m", "devices": ["d"], "hour_nanos": 0}
    return BookingMade(booking=booking, tenant="t", start=NOW, end=NOW + timedelta(hours=1), **terms)


def request(name="a", failure=None, sent=1, took_s=1):
    return SentRequest(name, "spot", sent, took_s, failure)


def texts(findings):
    return sorted(finding.text for finding in findings)


def test_a_seed_repeats_the_plan_and_every_kind_is_in_it():
    assert plan(1, 100, KINDS) == plan(1, 100, KINDS) != plan(2, 100, KINDS)
    assert sorted(fault.kind for fault in plan(3, len(KINDS), KINDS)) == sorted(KINDS)
    assert [fault.kind for fault in plan(3, 2, ["lose-cluster"])] == ["lose-cluster"] * 2
    assert len(plan(3, 2, KINDS)) == 2


def test_what_was_acknowledged_is_in_the_log_once_and_what_failed_at_most_once():
    sent_requests = [request("kept"), request("lost"), request("refused", "503"), request("twice", "cut off")]
    history = History(requests=sent_requests, bookings={"b": 1}, cancellations={"b": 2}, credits={7: 3})
    credit = CreditAdded(tenant="t", nanos=7)
    assert texts(checks.lost_or_repeated(history, [made("b"), credit, credit, shipped("kept", "twice", "twice")])) == [
        "The cancellation b is in the log 0 times.",
        "The credit 7 is in the log 2 times.",
        "The request lost is in the log 0 times.",
        "The request twice is in the log 2 times.",
    ]


def test_a_device_sold_twice_is_found_though_one_booking_was_cancelled_later():
    ended = BookingEnded(booking="b", state="cancelled", end=NOW, nanos=0)
    log = [
        records.Record(number=number, previous=None, changes=[records.Change(at=NOW, actor="ledger", events=[event])])
        for number, event in enumerate([TenantCreated(tenant="t", prepaid=False), made("a"), made("b"), ended])
    ]
    (text,) = texts(checks.oversold(log))
    assert "record 2, device d is oversold" in text


@pytest.mark.parametrize(
    ("call", "is_wrong"),
    [
        (request(failure="503 restarting"), False),
        (request(failure="502 replica_failed"), True),
        (request(failure="502 replica_failed", sent=3), False),  # The ledger is up by then.
        (request(failure="401 invalid_api_key", sent=3), True),
        (request(failure="no answer", sent=3, took_s=HANGING_S), True),
    ],
)
def test_wrong_answers_and_hanging_requests_are_found(call, is_wrong):
    assert len(list(checks.wrongly_answered(History(calls=[call]), [(0, 2)]))) == is_wrong


@pytest.mark.parametrize("kind", ["requests", "probes", "calls", "others"])
def test_an_answer_without_a_code_and_a_bug_are_found_whoever_met_them(kind):
    def is_found(failure):
        return bool(list(checks.wrongly_answered(History(**{kind: [request(failure=failure)]}), [])))

    assert all(map(is_found, ["404", "500", "503", "500 internal_error", "broken: internal_error"]))
    assert not any(map(is_found, [None, "503 no_gateway", "no answer", "cut off"]))


def test_a_finding_counts_against_the_fault_under_way(capsys):
    outcomes = [FaultOutcome("kill-ledger", 0, 2, 1, 1), FaultOutcome("full-disk", 3, 5, 1, 2)]
    print_report(outcomes, History(requests=[request(), request("b", "503", 4)], findings=[Finding(4, "Lost.")]))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[2:4] == [
        "| kill-ledger | 1 of 1 | 0 of 1 | 1.0, 1.0 | 1.0, 1.0 |",
        "| full-disk | 0 of 1 | 1 of 1 | 1.0, 1.0 | 2.0, 2.0 |",
    ]
    assert lines[-1] == "Fault 2, full-disk: Lost."
