"""The projection's tables of sums, and what runs and bookings add to them."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from itertools import chain
from typing import Any

from cluster.booking import pricing
from cluster.booking.usage import prorate
from cluster.common.units import MICROSECOND
from cluster.protocol.booking import Booking
from cluster.protocol.records import UsageRecord

_TOKENS = ("requests", "input_tokens", "output_tokens")


@dataclass(frozen=True)
class Sums:
    name: str
    dimensions: tuple[str, ...]
    figures: tuple[str, ...]

    @property
    def nanos(self) -> list[str]:
        return [name for name in self.figures if name.endswith("nanos")]


USAGE = Sums("usage", ("tenant", "day", "key", "model", "tier"), (*_TOKENS, "charged_nanos"))
EARNINGS = Sums("earnings", ("day", "device"), (*_TOKENS, "booking_nanos", "spot_nanos", "booked_us", "busy_us"))
_TERMS = ("wait_ms", "timed", "tokens_per_ks", "missed", "interrupted", "paused_ms")
DELIVERED = Sums("delivered", ("booking",), (*_TOKENS, "charged_nanos", *_TERMS))
"""`tokens_per_ks` adds up the speeds of the requests that were `timed`."""

SCHEMA = "".join(
    f"""CREATE TABLE IF NOT EXISTS {sums.name} (
        {", ".join((*sums.dimensions, *sums.figures))}, PRIMARY KEY ({", ".join(sums.dimensions)})
    ) WITHOUT ROWID;"""
    for sums in (USAGE, EARNINGS, DELIVERED)
)

Group = tuple[str, ...]
Totals = dict[Group, dict[str, int]]
Part = tuple[Group, Mapping[str, int]]
"""Figures to add to a group's totals."""
Rows = dict[tuple[Sums, Group], Counter[str]]


def of_runs(runs: Iterable[UsageRecord]) -> Rows:
    alike: dict[tuple[object, ...], list[UsageRecord]] = defaultdict(list)
    for run in runs:
        alike[run.day, run.tenant, run.key, run.model, run.tier, run.booking, run.replica, run.devices].append(run)
    rows: Rows = defaultdict(Counter)
    for batch in alike.values():
        run, day = batch[0], str(batch[0].day)
        tokens = {
            "requests": len(batch),
            "input_tokens": sum(run.input_tokens for run in batch),
            "output_tokens": sum(run.output_tokens for run in batch),
        }
        nanos, busy_us = sum(run.nanos for run in batch), 1000 * sum(run.busy_ms for run in batch)
        rows[USAGE, (run.tenant, day, run.key, run.model, run.tier)].update(tokens, charged_nanos=nanos)
        if run.booking:
            rows[DELIVERED, (run.booking,)].update(tokens | _terms_kept(batch), charged_nanos=nanos)
        devices = run.devices or (run.replica.removeprefix(f"{run.model}@"),)
        for device, parts in _divide(tokens | {"spot_nanos": nanos}, devices):
            rows[EARNINGS, (day, device)].update(parts, busy_us=busy_us)
    return rows


def of_bookings(bookings: Iterable[Booking], now: datetime) -> Rows:
    """What they have come to so far, over the days and devices on which they ran."""
    rows: Rows = defaultdict(Counter)
    for booking, (stay, served, charged) in (
        (b, part) for b in bookings for part in pricing.charge_by_assignment(b, now)
    ):
        window, booked_us = (stay.start, stay.end), int(served // MICROSECOND * booking.share)
        days = zip(prorate(charged, *window, "day"), prorate(booked_us, *window, "day"), strict=True)
        for (day, nanos), (_, time_us) in days:
            if nanos or time_us:
                group = (booking.tenant, str(day), booking.made_by, booking.model, booking.kind)
                rows[USAGE, group].update(charged_nanos=nanos)
                for device, parts in _divide({"booking_nanos": nanos}, stay.devices):
                    rows[EARNINGS, (str(day), device)].update(parts, booked_us=time_us)
    return rows


def add(db: sqlite3.Connection, rows: Rows) -> None:
    for (sums, group), figures in rows.items():
        values = (*group, *(figures[name] for name in sums.figures))
        additions = ", ".join(f"{name} = {name} + excluded.{name}" for name in sums.figures)
        places = ", ".join("?" * len(values))
        db.execute(f"INSERT INTO {sums.name} VALUES ({places}) ON CONFLICT DO UPDATE SET {additions}", values)


@dataclass(frozen=True)
class Query:
    only: Mapping[str, str]
    by: Sequence[str] = ()
    first_day: date | None = None
    last_day: date | None = None

    @property
    def days(self) -> tuple[str, str]:
        return str(self.first_day or date.min), str(self.last_day or date.max)


def total(db: sqlite3.Connection, sums: Sums, query: Query, accruing: Rows) -> Totals:
    """What is stored, and with it the rows that are still growing."""
    found: Totals = {}
    for part in chain(stored(sums, query, db.execute(*select(sums, query))), matching(sums, query, accruing)):
        add_part(found, sums.figures, part)
    return found


def select(sums: Sums, query: Query) -> tuple[str, tuple[str, ...]]:
    """The SQL whose rows `stored` reads, and its parameters."""
    assert {*query.only, *query.by} <= set(sums.dimensions), "these names go into the SQL"
    days = query.days if "day" in sums.dimensions else ()
    conditions = ["day BETWEEN ? AND ?" if days else "true", *(f"{name} = ?" for name in query.only)]
    # Nanos are summed in two halves, since their sum can pass 64 bits.
    lows = [f"sum({name} & 4294967295)" if name in sums.nanos else f"sum({name})" for name in sums.figures]
    highs = [f"sum({name} >> 32)" for name in sums.nanos]
    columns = [*query.by, *(f"coalesce({term}, 0)" for term in (*lows, *highs))]
    grouping = f"GROUP BY {', '.join(query.by)}" if query.by else ""
    sql = f"SELECT {', '.join(columns)} FROM {sums.name} WHERE {' AND '.join(conditions)} {grouping}"
    return sql, (*days, *query.only.values())


def stored(sums: Sums, query: Query, rows: Iterable[tuple[Any, ...]]) -> Iterator[Part]:
    nanos = sums.nanos
    for row in rows:
        figures = dict(zip(sums.figures, row[len(query.by) :], strict=False))
        for name, high in zip(nanos, row[-len(nanos) :], strict=True):
            figures[name] += high << 32
        yield row[: len(query.by)], figures


def matching(sums: Sums, query: Query, rows: Rows) -> Iterator[Part]:
    first, last = query.days
    for (table, dimensions), figures in rows.items():
        named = dict(zip(table.dimensions, dimensions, strict=True))
        if table == sums and query.only.items() <= named.items() and first <= named["day"] <= last:
            yield tuple(named[name] for name in query.by), figures


def add_part(totals: Totals, names: Sequence[str], part: Part) -> None:
    group, figures = part
    found = totals.get(group) or totals.setdefault(group, dict.fromkeys(names, 0))
    for name, figure in figures.items():
        found[name] += figure


def _terms_kept(runs: Sequence[UsageRecord]) -> dict[str, int]:
    speeds = [round(1000 * run.tokens_per_s) for run in runs if run.tokens_per_s is not None]
    return {
        "wait_ms": sum(run.wait_ms for run in runs),
        "timed": len(speeds),
        "tokens_per_ks": sum(speeds),
        "missed": sum(run.missed_ms > 0 for run in runs),
        "interrupted": sum(run.paused_ms > 0 for run in runs),
        "paused_ms": sum(run.paused_ms for run in runs),
    }


def _divide(figures: Mapping[str, int], devices: Sequence[str]) -> Iterable[tuple[str, dict[str, int]]]:
    for rank, device in enumerate(devices):
        yield device, {name: (figure + len(devices) - 1 - rank) // len(devices) for name, figure in figures.items()}
