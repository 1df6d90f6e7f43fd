"""This module writes a ledger from which the control routes return their largest bodies."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

from cluster.common.paths import Paths
from cluster.control.bookings.records import BookingEnded, BookingMade
from cluster.control.devices import DeviceSeen
from cluster.control.feeds import FeedSet
from cluster.control.keys.records import KeyCreated, KeyRevoked
from cluster.control.registry import SCHEMA
from cluster.control.tenants import TenantCreated
from cluster.ledger.log import Log
from cluster.ledger.records import Change, Event
from cluster.ledger.stores import Folder
from cluster.protocol.callers import sha256
from cluster.protocol.records import UsageRecord, UsageShipped

TENANT, FEED = "large", "large"
_DAYS = 199


def routes(now: datetime) -> list[str]:
    """Returns the routes with large bodies. All need an operator's key, except for the feed."""
    reports = [
        f"usage?tenant={TENANT}&group_by=tenant,day,key,model,tier",
        f"earnings?group_by=node,device,day&from={(now - timedelta(days=_DAYS - 2)).date()}",
        "accounts?",
        "bookings/bk_0/statement?",
    ]
    lists = ["keys", "tenants", "audit?limit=1000", "bookings?limit=1000", "devices", "nodes", "models", "maintenance"]
    paths = [*(f"{path}&format={form}" for path in reports for form in ("json", "csv")), *lists, f"feeds/{FEED}.ics"]
    return ["/openapi.json", *(f"/api/v1/{path}" for path in paths)]


def fill(paths: Paths, now: datetime, model: str = "m", share: float = 1) -> None:
    """Writes the log before Slotbook starts: 5,000 tenants, 10,000 keys, and reports of nearly 100,000 rows.

    All but 500 of the keys are revoked. With a `share` below 1 there is that much of each.
    """
    tenants, key_count, devices, bookings = (round(share * most) for most in (5000, 10_000, 500, 1000))
    log, began = Log(Folder(paths.ledger), SCHEMA), now - timedelta(days=_DAYS)

    def write(at: datetime, events: Iterable[Event]) -> None:
        log.append([Change(at=at, actor="operator", events=tuple(events))])

    write(began, (TenantCreated(tenant=name, prepaid=False) for name in (TENANT, *map(str, range(tenants - 1)))))
    write(began, (DeviceSeen(device=f"d{n}", node=f"n{n // 8}", device_type="H100") for n in range(devices)))
    keys = [f"key_{n:016x}" for n in range(key_count)]
    write(began, (KeyCreated(key=key, tenant=TENANT, sha256=sha256(key), name="n" * 64) for key in keys))
    write(began, (KeyRevoked(key=key) for key in keys[devices:]))
    write(began, [FeedSet(tenant=TENANT, sha256=sha256(FEED))])
    used: Any = {
        "input_tokens": 20_000,
        "output_tokens": 500,
        "nanos": 12_345_678,
        "busy_ms": 5000,
        "outcome": "completed",
    }
    for day in range(_DAYS):
        of_day: Any = {"id": "run", "at": began + timedelta(days=day), "tenant": TENANT, "model": model, "tier": "spot"}
        runs = tuple(UsageRecord(**of_day, **used, key=keys[n], replica=f"{model}@d{n}") for n in range(devices))
        write(of_day["at"], [UsageShipped(journal=str(day), first=0, runs=runs)])
    for n in range(bookings):
        start, booking = now + timedelta(days=30 + n // devices), f"bk_{n}"
        terms: Any = {
            "tenant": TENANT,
            "kind": "gpu",
            "model": model,
            "devices": (f"d{n % devices}",),
            "hour_nanos": 10**9,
        }
        made = BookingMade(booking=booking, start=start, end=start + timedelta(hours=1), **terms)
        ended = BookingEnded(booking=booking, state="cancelled", end=start, nanos=0)
        write(now, [made, ended] if n < bookings // 5 else [made])
