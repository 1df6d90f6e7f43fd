"""What the statement of a seat is told of a request, for each way in which that can end."""

from types import SimpleNamespace

import pytest

from cluster.common.errors import Abandoned, Busy, Invalid, OutOfFunds, RateLimited, ReplicaFailed, Unavailable
from cluster.protocol.booking import Seat
from cluster.protocol.records import UsageRecord
from cluster.protocol.snapshot import PublishedBooking, Route, RouteOutage
from serve_app.common.request_record import RequestRecord
from serve_app.common.streams import TokenCount
from serve_app.pipeline.context import RunOptions
from serve_app.pipeline.settle import Meter, _usage_of, overflow_header
from serve_app.scheduler.request import ScheduledRequest, SeatOverflow
from tests.support.builders import NOW
from tests.support.pools import replica

SEAT = PublishedBooking("b", "acme", True, seat=Seat(10, prompt_tokens=100, requests_per_minute=1, first_token_s=2))
ON_SEAT = {"booking": SEAT, "replica": replica()}
TOO_LONG = {"overflow": SeatOverflow("b", "prompt_tokens")}
LEFT, TIMED_OUT = Abandoned("disconnected", ""), Busy("queue_timeout", "")


def recorded(error=None, tokens_at=(), ended_s=5, is_down=False, tenant="acme", told=None, **fields):
    request, meter = ScheduledRequest(tenant, 1, 0, **fields), Meter()
    for number, at_s in enumerate(tokens_at):
        request.progress.advance(number + 1, at_s)
    meter.add_attempt(request, count := TokenCount(50, len(tokens_at), False, True) if tokens_at else None)
    route = Route("m", 4096, 4, bookings=(SEAT,), outages={"b": RouteOutage("Down.", 0)} if is_down else {})
    run = SimpleNamespace(
        gateway=SimpleNamespace(router=SimpleNamespace(routes={}), journal=SimpleNamespace(is_writable=True)),
        handler=SimpleNamespace(model="m", count=lambda: count),
        demand=SimpleNamespace(input_tokens=50),
        caller=SimpleNamespace(member=None),
        options=RunOptions("r", RequestRecord("r", None, "/v1/completions", 0)),
        outcome="abandoned" if isinstance(error, Abandoned) else "failed" if error else "completed",
        **{"route": route, "admitted_at": NOW, "error": error, "result_sha256": None, "overflow": told},
        fell_back_from=[],
    )
    return (usage := _usage_of(run, meter, request, 0, ended_s)) and UsageRecord(**usage)


def judged(**how):
    """Returns the reason for the overflow, the reason for the miss, and the milliseconds that are credited."""
    record = recorded(**how)
    return record and record.terms and (record.overflow, record.terms.miss, record.missed_ms)


KEPT = (None, None, 0)
ENDINGS = {
    "kept": (KEPT, {"tokens_at": (1, 1.05), **ON_SEAT}),
    "slow": ((None, "rate", 3000), {"tokens_at": (1, 3), **ON_SEAT}),
    "timed out in the queue": ((None, "failed", 5000), {"error": TIMED_OUT}),
    "refused at once": ((None, "failed", 1), {"error": Busy("queue_full", ""), "ended_s": 0}),
    "broke off": ((None, "failed", 5000), {"error": ReplicaFailed("x", ""), "tokens_at": (1, 1.05), **ON_SEAT}),
    "met a bug": ((None, "failed", 5000), {"error": ValueError()}),
    "left in time": (KEPT, {"error": LEFT, "ended_s": 1.9, **ON_SEAT}),
    "left when it was late": ((None, "first_token", 5000), {"error": LEFT, **ON_SEAT}),
    "left the queue when it was late": ((None, "first_token", 5000), {"error": LEFT}),
    "left after its own wait": (KEPT, {"error": LEFT, "granted_s": 4, **ON_SEAT, **TOO_LONG}),
    "asked for too much": (KEPT, {"error": Unavailable("run_timeout", ""), "tokens_at": (1, 1.05), **ON_SEAT}),
    "was a bad request": (None, {"error": Invalid("invalid_value", ""), **ON_SEAT}),
    "crashed engines": (None, {"error": ReplicaFailed("request_suspected", ""), **ON_SEAT}),
    "met its key's limit": (None, {"error": RateLimited("rate_limit_exceeded", "")}),
    "ran as spot": (("prompt_tokens", None, 0), {"tokens_at": (3, 5), "replica": replica(), **TOO_LONG}),
    "timed out as spot": (("prompt_tokens", None, 0), {"error": TIMED_OUT, **TOO_LONG}),
    "could not pay for spot": (("prompt_tokens", None, 0), {"error": OutOfFunds("x", ""), **TOO_LONG}),
    "got the seat after all": (KEPT, {"tokens_at": (1, 1.05), **ON_SEAT, **TOO_LONG}),
    "went round its seat": (("unavailable", None, 0), {"tokens_at": (1,), "replica": replica(), "pays_per_token": 1}),
    "waited for a seat that was down": (("unavailable", None, 0), {"error": TIMED_OUT, "is_down": True}),
    "had no seat": (None, {"error": TIMED_OUT, "tenant": "other", "pays_per_token": True}),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_a_request_that(name):
    expected, how = ENDINGS[name]
    assert judged(**how) == expected


def test_only_a_request_that_got_the_seat_beyond_its_terms_has_waited_for_it():
    waited = {name: recorded(**ENDINGS[name][1]).terms.waited_for for name in ("kept", "ran as spot")}
    assert waited == {"kept": None, "ran as spot": None}
    assert recorded(**ENDINGS["got the seat after all"][1]).terms.waited_for == "prompt_tokens"


@pytest.mark.parametrize(("reported", "cached"), [(None, 40), (0, 0), (48, 48)])
def test_a_statement_takes_the_predicted_cache_hit_where_the_replica_reports_none(reported, cached):
    record = recorded(tokens_at=[1], **ON_SEAT, expected_cached_tokens=40, cached_tokens=reported)
    assert record.terms.cached_tokens == cached


def test_an_overflow_that_the_client_was_told_of_counts_although_a_later_attempt_knows_nothing_of_it():
    record = recorded(tokens_at=[1], replica=replica(), told=SeatOverflow("b", "unavailable"))
    assert record.overflow == "unavailable"


def test_an_overflow_that_the_client_was_told_of_is_a_wait_if_a_later_attempt_got_the_seat():
    terms = recorded(tokens_at=(1, 1.1), told=SeatOverflow("b", "streams"), **ON_SEAT).terms
    assert (terms.overflow, terms.waited_for) == (None, "streams")


@pytest.mark.parametrize(("has_delivered", "told"), [(False, TOO_LONG["overflow"]), (True, None)])
def test_an_overflow_is_remembered_only_while_the_client_can_still_be_told(has_delivered, told):
    run = SimpleNamespace(overflow=None, handler=SimpleNamespace(reply=SimpleNamespace(has_delivered=has_delivered)))
    overflow_header(run, ScheduledRequest("acme", 1, 0, **TOO_LONG))
    assert run.overflow == told
