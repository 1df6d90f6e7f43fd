"""Which notices are due: what is so now, less what a webhook has been told."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

import orjson

from cluster.common.units import Instant, to_nanos
from cluster.config.schema import WebhookConfig, WebhookEvent
from cluster.control.webhooks.scene import Scene
from cluster.ledger.views.tenants import tenant_view
from cluster.protocol.booking import Booking
from cluster.protocol.engines import DeviceStatus

OLD_AFTER = timedelta(hours=24)

_PAST = ("booking.started", "booking.failed")
_RECURRING = ("booking.at_risk", "device.quarantined", "balance.low")
_AT_RISK_FOR = timedelta(seconds=10)
"""A booking that moves to another device, or whose engine restarts, is at risk for a moment only."""
_CLEAR_FOR = timedelta(minutes=1)


@dataclass(frozen=True)
class Notice:
    id: str
    at: Instant
    body: str


@dataclass(frozen=True)
class Mark:
    since: Instant
    is_told: bool = False
    cleared_at: Instant | None = None


Marks = Mapping[WebhookEvent, Mapping[str, Mark]]
"""By event, then by subject."""


class _Facts(NamedTuple):
    holding: Mapping[str, Any]
    """By subject."""
    describe: Callable[[Any], dict[str, Any] | None]
    """None where it is too early to tell."""
    is_clear: Callable[[str], bool] = lambda subject: True
    """Of a subject that is not among them. False where there is no telling at this look."""
    terms: object = None
    """The webhook's own setting. Two webhooks that differ in it may have one receiver."""


def decide(webhook: WebhookConfig, marks: Marks | None, scene: Scene, room: int) -> tuple[Marks, list[Notice]]:
    """A new webhook has no marks. What finds no `room` is not marked as told, and so comes up again."""
    now, notices = scene.now, list[Notice]()
    after: dict[WebhookEvent, dict[str, Mark]] = {}
    for event, facts in _facts(webhook, scene):
        before = (marks or {}).get(event, {})
        after[event] = dict(_fading(event, before, facts, now))
        is_silent = event in _PAST and (marks is None or event not in webhook.events)
        for subject, value in facts.holding.items():
            mark = before.get(subject) or Mark(now, is_told=is_silent)
            if mark.cleared_at:
                mark = replace(mark, cleared_at=None)
            is_due = not mark.is_told and (event != "booking.at_risk" or now - mark.since >= _AT_RISK_FOR)
            if is_due and event in webhook.events and len(notices) < room and (data := facts.describe(value)):
                notices.append(_notice(event, (subject, facts.terms, event in _RECURRING and mark.since), data, now))
                mark = replace(mark, is_told=True)
            after[event][subject] = mark
    return after, notices


def _fading(event: WebhookEvent, marks: Mapping[str, Mark], facts: _Facts, now: datetime) -> Iterator[tuple[str, Mark]]:
    """Those that stay though their subject is not seen to hold, so that a condition which wavers is told once."""
    for subject, mark in marks.items():
        if subject in facts.holding:
            continue
        if not facts.is_clear(subject):
            yield subject, mark
        elif event in _RECURRING and mark.is_told and now - (mark.cleared_at or now) < _CLEAR_FOR:
            yield subject, mark if mark.cleared_at else replace(mark, cleared_at=now)


def _facts(webhook: WebhookConfig, scene: Scene) -> Iterator[tuple[WebhookEvent, _Facts]]:
    """Starts and failures are followed even if unwanted, so that asking for them later brings no history."""
    live, booking, recently = scene.state.live, partial(_booking, scene), scene.now - OLD_AFTER
    yield "booking.started", _Facts({b.id: b for b in scene.started if b.start > recently}, booking)
    yield "booking.failed", _Facts({b.id: b for b in scene.failed if (b.settled_at or b.end) > recently}, booking)
    if "booking.ending" in webhook.events:
        soon = scene.now + webhook.ending_notice
        ending = {f"{b.id} {b.end.timestamp()}": b for b in scene.active if scene.now < b.end <= soon}
        yield "booking.ending", _Facts(ending, booking, terms=webhook.ending_notice.total_seconds())
    if "device.quarantined" in webhook.events:
        statuses = scene.observed.devices if scene.observed else ()
        quarantined = {status.device.id: status for status in statuses if status.state == "restart_required"}
        ready = {status.device.id for status in statuses if status.state == "ready"}
        yield "device.quarantined", _Facts(quarantined, _device, lambda device: device in ready)
    if "balance.low" in webhook.events:
        least = to_nanos(webhook.low_balance)
        low = {tenant: tenant for tenant, nanos in scene.available.items() if nanos < least}
        yield "balance.low", _Facts(low, partial(_tenant, scene, least), terms=least)
    if "booking.at_risk" in webhook.events:  # last, as there may be thousands
        at_risk = {name: live[name] for name, is_at_risk in scene.at_risk.items() if is_at_risk}
        yield "booking.at_risk", _Facts(at_risk, booking, lambda name: name in scene.at_risk or name not in live)


def _booking(scene: Scene, booking: Booking) -> dict[str, Any] | None:
    """Nothing until the gateways know that it is active: the receiver may send a request at once."""
    view = scene.view(booking)
    return view.model_dump(mode="json") if view.state == booking.state else None


def _device(status: DeviceStatus) -> dict[str, Any]:
    return {"id": status.device.id, "node": status.device.node, "type": status.device.type, "cause": status.cause}


def _tenant(scene: Scene, least: int, name: str) -> dict[str, Any]:
    view = tenant_view(scene.state, scene.state.tenants[name], scene.now)
    return view.model_dump(mode="json") | {"low_balance_nanos": least}


def _notice(event: WebhookEvent, identity: object, data: dict[str, Any], now: datetime) -> Notice:
    digest = hashlib.sha256(orjson.dumps([event, identity])).hexdigest()
    body = orjson.dumps({"type": event, "timestamp": now, "data": data}, option=orjson.OPT_UTC_Z)
    return Notice(f"msg_{digest[:32]}", now, body.decode())
