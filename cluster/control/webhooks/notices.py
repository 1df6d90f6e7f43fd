"""Decides which notices are due: those for whatever is true now and has not yet been told to the webhook.

Each event is a condition that holds for some subjects, such as bookings or devices. A `Mark` remembers since when it
has held for one subject, and whether that has been told. Marks and notices are saved by field name.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

import orjson

from cluster.common.units import Instant, to_nanos
from cluster.config.schema import WebhookConfig, WebhookEvent
from cluster.control.batches.records import BATCHES, PROGRESS, Batch
from cluster.control.batches.views import batch_view
from cluster.control.bookings.records import ENDED_BOOKINGS, LIVE_BOOKINGS
from cluster.control.common.accounts import TENANTS
from cluster.control.hosts.views import HostView, host_views
from cluster.control.tenants import tenant_view
from cluster.control.waitlist.records import ENDED_ENTRIES, Entry
from cluster.control.waitlist.views import entry_view
from cluster.control.webhooks.snapshot import WebhookSnapshot
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import Booking
from cluster.protocol.callers import sha256
from cluster.protocol.engines import DeviceStatus

MAX_NOTICE_AGE = timedelta(hours=24)
"""Nothing older than this is sent."""

_ONE_OFF = (
    "booking.started",
    "booking.failed",
    "booking.released",
    "batch.ended",
    "waitlist.booked",
    "waitlist.lapsed",
)
_RECURRING = ("booking.at_risk", "device.quarantined", "host.lost", "balance.low")
"""The conditions that can end and come back. They are then told again."""
_AT_RISK_FOR = timedelta(seconds=10)
"""A risk is told once it has lasted this long. A move or an engine's restart causes one for a moment only."""
_CLEAR_FOR = timedelta(minutes=1)
"""A recurring condition counts as new only after it has been absent for this long."""


@dataclass(frozen=True)
class Notice:
    """One message for a webhook. Its id depends only on what it tells, so a receiver can recognise a repeat."""

    id: str
    at: Instant
    body: str


@dataclass(frozen=True)
class Mark:
    """Remembers that a condition has held for one subject."""

    since: Instant
    is_told: bool = False
    cleared_at: Instant | None = None


Marks = Mapping[WebhookEvent, Mapping[str, Mark]]
"""Maps an event, and then a subject, to its mark."""


class _Condition(NamedTuple):
    """The subjects for which one event's condition holds at this tick."""

    subjects: Mapping[str, Any]
    """Maps each subject to the value that `describe` takes."""
    describe: Callable[[Any], dict[str, Any] | None]
    """Returns the notice's data, or None if it is too early to send it."""
    is_clear: Callable[[str], bool] = lambda subject: True
    """Says whether a subject that is not listed is known to be clear, rather than not checked."""
    setting: object = None
    """The webhook's own threshold. It goes into the id, as two webhooks may share one receiver."""


def due_notices(
    webhook: WebhookConfig, marks: Marks | None, snapshot: WebhookSnapshot, limit: int
) -> tuple[Marks, list[Notice]]:
    """Returns the webhook's new marks, and at most `limit` notices to send.

    A new webhook has no marks, and is not told of earlier starts and failures. Whatever exceeds the limit is not marked
    as told, and so comes up again.
    """
    now, notices = snapshot.now, list[Notice]()
    after: dict[WebhookEvent, dict[str, Mark]] = {}
    for event, condition in _conditions(webhook, snapshot):
        before = (marks or {}).get(event, {})
        after[event] = dict(_lingering(event, before, condition, now))
        is_silent = event in _ONE_OFF and (marks is None or event not in webhook.events)
        for subject, value in condition.subjects.items():
            mark = before.get(subject) or Mark(now, is_told=is_silent)
            if mark.cleared_at:
                mark = replace(mark, cleared_at=None)
            is_due = not mark.is_told and (event != "booking.at_risk" or now - mark.since >= _AT_RISK_FOR)
            if is_due and event in webhook.events and len(notices) < limit and (data := condition.describe(value)):
                identity = (subject, condition.setting, event in _RECURRING and mark.since)
                notices.append(_notice(event, identity, data, now))
                mark = replace(mark, is_told=True)
            after[event][subject] = mark
    return after, notices


def _lingering(
    event: WebhookEvent, marks: Mapping[str, Mark], condition: _Condition, now: datetime
) -> Iterator[tuple[str, Mark]]:
    """Yields the marks that are kept although their condition is not seen, so that one which wavers is told once."""
    for subject, mark in marks.items():
        if subject in condition.subjects:
            continue
        if not condition.is_clear(subject):
            yield subject, mark
        elif event in _RECURRING and mark.is_told and now - (mark.cleared_at or now) < _CLEAR_FOR:
            yield subject, mark if mark.cleared_at else replace(mark, cleared_at=now)


def _conditions(webhook: WebhookConfig, snapshot: WebhookSnapshot) -> Iterator[tuple[WebhookEvent, _Condition]]:
    """Yields each event with its condition.

    One-off events are followed even if the webhook does not want them, so that asking for them later brings no history.
    """
    booking = partial(_booking_data, snapshot)
    recently = snapshot.now - MAX_NOTICE_AGE
    yield "booking.started", _Condition({b.id: b for b in snapshot.started if b.start > recently}, booking)
    failed = {b.id: b for b in snapshot.failed if (b.settled_at or b.end) > recently}
    yield "booking.failed", _Condition(failed, booking)
    over = (stamp.value for stamp in snapshot.state[ENDED_BOOKINGS].values() if stamp.at > recently)
    yield "booking.released", _Condition({b.id: b for b in over if b.state == "cancelled" and b.reason}, booking)
    if "booking.idle" in webhook.events:
        idle = {f"{b.id} {b.release_at.timestamp()}": b for b in snapshot.active if b.release_at}
        yield "booking.idle", _Condition(idle, booking)
    ended = {b.terms.id: b for b in snapshot.state[BATCHES].values() if b.ended_at and b.ended_at > recently}
    yield "batch.ended", _Condition(ended, partial(_batch_data, snapshot))
    entries = [stamp.value for stamp in snapshot.state[ENDED_ENTRIES].values() if stamp.at > recently]
    entry = partial(_entry_data, snapshot)
    yield "waitlist.booked", _Condition({e.id: e for e in entries if e.state == "booked"}, entry)
    yield "waitlist.lapsed", _Condition({e.id: e for e in entries if e.state == "lapsed"}, entry)
    if "booking.ending" in webhook.events:
        soon = snapshot.now + webhook.ending_notice
        ending = {f"{b.id} {b.end.timestamp()}": b for b in snapshot.active if snapshot.now < b.end <= soon}
        yield "booking.ending", _Condition(ending, booking, setting=webhook.ending_notice.total_seconds())
    if "device.quarantined" in webhook.events:
        statuses = snapshot.actual.devices if snapshot.actual else ()
        quarantined = {status.device.id: status for status in statuses if status.state == "restart_required"}
        ready = {status.device.id for status in statuses if status.state == "ready"}
        yield "device.quarantined", _Condition(quarantined, _device_data, lambda device: device in ready)
    if "host.lost" in webhook.events:
        hosts = {view.name: view for view in host_views(snapshot.state, snapshot.actual or ActualState())}
        lost = {name: view for name, view in hosts.items() if view.state == "lost"}
        yield (
            "host.lost",
            _Condition(lost, _host_data, lambda name: name not in hosts or hosts[name].gateway is not None),
        )
    if "balance.low" in webhook.events:
        threshold = to_nanos(webhook.low_balance)
        low = {tenant: tenant for tenant, nanos in snapshot.available.items() if nanos < threshold}
        yield "balance.low", _Condition(low, partial(_tenant_data, snapshot, threshold), setting=threshold)
    if "booking.at_risk" in webhook.events:  # This comes last, as there may be thousands.
        live = snapshot.state[LIVE_BOOKINGS]
        at_risk = {name: live[name] for name, is_at_risk in snapshot.at_risk.items() if is_at_risk}
        yield "booking.at_risk", _Condition(at_risk, booking, lambda name: name in snapshot.at_risk or name not in live)


def _booking_data(snapshot: WebhookSnapshot, booking: Booking) -> dict[str, Any] | None:
    """Returns None until the gateways know that the booking is active, as the receiver may send a request at once."""
    view = snapshot.view(booking)
    return view.model_dump(mode="json") if view.state == booking.state else None


def _batch_data(snapshot: WebhookSnapshot, batch: Batch) -> dict[str, Any]:
    return batch_view(batch, snapshot.state[PROGRESS][batch.terms.id], is_own_tenant=False).model_dump(mode="json")


def _entry_data(snapshot: WebhookSnapshot, entry: Entry) -> dict[str, Any]:
    return entry_view(snapshot.state, entry).model_dump(mode="json")


def _device_data(status: DeviceStatus) -> dict[str, Any]:
    return {"id": status.device.id, "node": status.device.node, "type": status.device.type, "cause": status.cause}


def _host_data(view: HostView) -> dict[str, Any]:
    return view.model_dump(mode="json")


def _tenant_data(snapshot: WebhookSnapshot, threshold: int, name: str) -> dict[str, Any]:
    view = tenant_view(snapshot.state, snapshot.state[TENANTS][name], snapshot.now)
    return view.model_dump(mode="json") | {"low_balance_nanos": threshold}


def _notice(event: WebhookEvent, identity: object, data: dict[str, Any], now: datetime) -> Notice:
    digest = sha256(orjson.dumps([event, identity]).decode())
    body = orjson.dumps({"type": event, "timestamp": now, "data": data}, option=orjson.OPT_UTC_Z)
    return Notice(f"msg_{digest[:32]}", now, body.decode())
