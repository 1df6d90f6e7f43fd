"""What must hold whatever failed. Each yields what does not."""

import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import psutil

from cluster.ledger import records
from cluster.ledger.invariants import violations
from cluster.ledger.state import LedgerState
from cluster.protocol.records import UsageShipped
from loadtest.chaos.client import CLERK, Client
from loadtest.chaos.heard import HANGING_S, Finding, Heard
from loadtest.chaos.stage import CREDIT_NANOS, Stage, require

_ENGINE = "cluster.engines.simulator"


def oversold(log: Sequence[records.Record]) -> Iterator[Finding]:
    """After every record, since a cancellation would hide it."""
    state, known = LedgerState(), set[str]()
    for record in log:
        for change in record.changes:
            state.apply(change)
        for text in set(violations(state)) - known:
            known.add(text)
            yield Finding(record.changes[-1].at.timestamp(), f"After record {record.number}, {text}.")


def lost_or_repeated(heard: Heard, events: Sequence[records.Event]) -> Iterator[Finding]:
    made = Counter(e.booking for e in events if isinstance(e, records.BookingMade))
    cancelled = Counter(e.booking for e in events if isinstance(e, records.BookingEnded) and e.state == "cancelled")
    credits = Counter(e.nanos for e in events if isinstance(e, records.CreditAdded) and e.nanos != CREDIT_NANOS)
    runs = Counter(run.id for e in events if isinstance(e, UsageShipped) for run in e.runs)
    asked = [*heard.requests, *heard.probes]
    yield from _once("booking", made, heard.bookings, {})
    yield from _once("cancellation", cancelled, heard.cancellations, {})
    yield from _once("credit", credits, heard.credits, {})
    yield from _once("request", runs, {r.id: r.sent for r in asked if not r.failure}, {r.id: r.sent for r in asked})


def _once(
    what: str, logged: Counter[Any], acknowledged: dict[Any, float], asked: dict[Any, float]
) -> Iterator[Finding]:
    for name in {*acknowledged, *logged}:
        if logged[name] != 1:
            at = acknowledged.get(name) or asked.get(name) or time.time()
            yield Finding(at, f"The {what} {name} is in the log {logged[name]} times.")


def wrongly_answered(heard: Heard, ledger_down: Sequence[tuple[float, float]]) -> Iterator[Finding]:
    for request in (*heard.requests, *heard.probes, *heard.calls):
        if request.took_s >= HANGING_S:
            yield Finding(request.sent, f"The request {request.id} ({request.kind}) was left hanging.")
        if (request.failure or "").startswith("401"):
            yield Finding(request.sent, f"A good key was refused ({request.kind}).")
    for call in heard.calls:
        is_down = any(began <= call.sent <= ended for began, ended in ledger_down)
        if is_down and call.failure and not call.failure.startswith(("503", "409")):  # the clerk often finds no room
            yield Finding(call.sent, f"With the ledger down, {call.kind} got {call.failure}.")


def forgotten(client: Client) -> Iterator[str]:
    """By the running ledger. What is acknowledged while this looks is not judged."""
    heard = client.heard
    bookings, cancelled, credited = set(heard.bookings), set(heard.cancellations), sum(list(heard.credits))
    states: dict[str, str] = {}
    while page := client.listed("/bookings?limit=1000" + (f"&after={next(reversed(states))}" if states else "")):
        states |= {booking["id"]: booking["state"] for booking in page}
    yield from (f"The booking {name} is unknown." for name in bookings - states.keys())
    yield from (f"The cancelled booking {name} is back." for name in cancelled if states.get(name) != "cancelled")
    accounts = {account["account"]: account["nanos"] for account in client.listed(f"/accounts?tenant={CLERK}")}
    if -accounts["credit"] < CREDIT_NANOS + credited:
        yield f"{CREDIT_NANOS + credited + accounts['credit']} nanos of credit are missing."


def wrong_balance(client: Client, events: Sequence[records.Event]) -> Iterator[str]:
    runs = (run for event in events if isinstance(event, UsageShipped) for run in event.runs)
    left = CREDIT_NANOS - sum(run.nanos for run in runs if run.tenant == "spot")
    if (shown := client.call("GET", "/tenants/spot")["balance_nanos"]) != left:
        yield f"The spot tenant has {shown} nanos, and its runs leave {left}."


def census(stage: Stage) -> Counter[str]:
    """The nodes' processes, by what they are."""
    found: Counter[str] = Counter()
    for process in (process for node in stage.ray.nodes for process in node.processes()):
        with suppress(psutil.NoSuchProcess):
            named = re.search(
                r"^ray::\w+|(?<= -m )\S+|\w+\.py\b|(?<=bin/)(ray|slotbook) \w+", " ".join(process.cmdline())
            )
            found[named.group() if named else process.name()] += 1
    return found


def require_no_leaks(stage: Stage, before: Counter[str]) -> None:
    """With no load."""
    engines = stage.engines()
    require(not (held := {e["id"]: e["slots_in_use"] for e in engines if e["slots_in_use"]}), f"slots are held: {held}")
    running = {process.pid for node in stage.ray.nodes for process in node.processes(_ENGINE)}
    require(
        running == {engine["pid"] for engine in engines}, f"{len(running)} engines run, and {len(engines)} are known"
    )
    require(not (more := census(stage) - before), f"there are more processes than at the start: {dict(more)}")
