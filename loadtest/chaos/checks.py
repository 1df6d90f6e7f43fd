"""Checks what must hold whatever failed. Each check yields the violations that it finds."""

import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import psutil

from cluster.control.bookings.records import BookingEnded, BookingMade
from cluster.control.plane.integrity import violations
from cluster.control.registry import SCHEMA
from cluster.control.tenants import CreditAdded
from cluster.ledger import records
from cluster.protocol.records import UsageShipped
from loadtest.chaos.client import BOOKER, RecordingClient
from loadtest.chaos.deployment import CREDIT_NANOS, GATEWAYS_PER_NODE, ChaosDeployment, require
from loadtest.chaos.history import HANGING_S, Finding, History

_ENGINE = "cluster.engines.simulator"


def oversold(log: Sequence[records.Record]) -> Iterator[Finding]:
    """Checks the ledger's invariants after every record, since a later cancellation would hide a device sold twice."""
    state, known = SCHEMA.new_state(), set[str]()
    for record in log:
        for change in record.changes:
            state.apply(change)
        for text in set(violations(state)) - known:
            known.add(text)
            yield Finding(record.changes[-1].at.timestamp(), f"After record {record.number}, {text}.")


def lost_or_repeated(history: History, events: Sequence[records.Event]) -> Iterator[Finding]:
    """Checks that whatever was acknowledged is in the log exactly once, and whatever failed at most once."""
    made = Counter(e.booking for e in events if isinstance(e, BookingMade))
    cancelled = Counter(e.booking for e in events if isinstance(e, BookingEnded) and e.state == "cancelled")
    credits = Counter(e.nanos for e in events if isinstance(e, CreditAdded) and e.nanos != CREDIT_NANOS)
    runs = Counter(run.id for e in events if isinstance(e, UsageShipped) for run in e.runs)
    sent = [*history.requests, *history.probes]
    yield from _logged_once("booking", made, history.bookings, {})
    yield from _logged_once("cancellation", cancelled, history.cancellations, {})
    yield from _logged_once("credit", credits, history.credits, {})
    yield from _logged_once(
        "request", runs, {r.id: r.sent for r in sent if not r.failure}, {r.id: r.sent for r in sent}
    )


def _logged_once(
    what: str, logged: Counter[Any], acknowledged: dict[Any, float], sent_at: dict[Any, float]
) -> Iterator[Finding]:
    for name in {*acknowledged, *logged}:
        if logged[name] != 1:
            at = acknowledged.get(name) or sent_at.get(name) or time.time()
            yield Finding(at, f"The {what} {name} is in the log {logged[name]} times.")


def wrongly_answered(history: History, ledger_down: Sequence[tuple[float, float]]) -> Iterator[Finding]:
    """Finds requests that hung, good keys that were refused, errors without a code, bugs, and wrong statuses."""
    for request in (*history.requests, *history.probes, *history.calls, *history.others):
        if request.took_s >= HANGING_S:
            yield Finding(request.sent, f"The request {request.id} ({request.kind}) was left hanging.")
        if (request.failure or "").startswith("401"):
            yield Finding(request.sent, f"A good key was refused ({request.kind}).")
        if (request.failure or "").isdigit():
            yield Finding(request.sent, f"{request.kind} got {request.failure} without an error code.")
        if (request.failure or "").endswith("internal_error"):
            yield Finding(request.sent, f"The request {request.id} ({request.kind}) met a bug. A gateway's log has it.")
    for call in history.calls:
        is_down = any(began <= call.sent <= ended for began, ended in ledger_down)
        # A 409 is expected, since the booker often finds no capacity.
        if is_down and call.failure and not call.failure.startswith(("503", "409")):
            yield Finding(call.sent, f"With the ledger down, {call.kind} got {call.failure}.")


def forgotten_by_ledger(client: RecordingClient) -> Iterator[str]:
    """Asks the running ledger for all that was acknowledged. What is acknowledged meanwhile is not judged."""
    history = client.history
    bookings, cancelled, credited = set(history.bookings), set(history.cancellations), sum(list(history.credits))
    states: dict[str, str] = {}
    while page := client.get_list("/bookings?limit=1000" + (f"&after={next(reversed(states))}" if states else "")):
        states |= {booking["id"]: booking["state"] for booking in page}
    yield from (f"The booking {name} is unknown." for name in bookings - states.keys())
    yield from (f"The cancelled booking {name} is back." for name in cancelled if states.get(name) != "cancelled")
    accounts = {account["account"]: account["nanos"] for account in client.get_list(f"/accounts?tenant={BOOKER}")}
    if -accounts["credit"] < CREDIT_NANOS + credited:
        yield f"{CREDIT_NANOS + credited + accounts['credit']} nanos of credit are missing."


def wrong_balance(client: RecordingClient, events: Sequence[records.Event]) -> Iterator[str]:
    """Checks that the spot tenant's balance is its credit less its runs in the log."""
    runs = (run for event in events if isinstance(event, UsageShipped) for run in event.runs)
    left = CREDIT_NANOS - sum(run.nanos for run in runs if run.tenant == "spot")
    if (shown := client.call("GET", "/tenants/spot")["balance_nanos"]) != left:
        yield f"The spot tenant has {shown} nanos, and its runs leave {left}."


def count_processes(deployment: ChaosDeployment) -> Counter[str]:
    """Counts the nodes' processes by their kind."""
    found: Counter[str] = Counter()
    for process in (process for node in deployment.ray.nodes for process in node.processes()):
        with suppress(psutil.NoSuchProcess):
            named = re.search(
                r"^ray::\w+|(?<= -m )\S+|\w+\.py\b|(?<=bin/)(ray|slotbook) \w+", " ".join(process.cmdline())
            )
            found[named.group() if named else process.name()] += 1
    return found


def require_no_leaks(deployment: ChaosDeployment, before: Counter[str]) -> None:
    """Requires that no slot is held and that no process is left over. The load must have stopped."""
    engines = deployment.engines()
    require(not (held := {e["id"]: e["slots_in_use"] for e in engines if e["slots_in_use"]}), f"slots are held: {held}")
    running = {process.pid for node in deployment.ray.nodes for process in node.processes(_ENGINE)}
    on_hosts = sum(host.count_engines() for host in deployment.hosts)
    is_known = running == {engine["pid"] for engine in engines} - {None} and len(running) + on_hosts == len(engines)
    require(is_known, f"{len(running) + on_hosts} engines run, and {len(engines)} are known")
    # Each gateway starts one process to check batches' files when the first comes, and keeps it.
    allowed = before | Counter({"anyio.to_process": GATEWAYS_PER_NODE * len(deployment.ray.nodes)})
    require(
        not (more := count_processes(deployment) - allowed), f"there are more processes than at the start: {dict(more)}"
    )
