"""The projection keeps running sums of usage, earnings and delivered service, so that a report never reads the log.

Usage records add to the sums when they are recorded, and bookings when they end. A report adds what the live bookings
have come to so far.
"""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from operator import attrgetter
from typing import Any, get_args

from cluster.booking import pricing
from cluster.booking.usage import prorate
from cluster.common.units import MICROSECOND
from cluster.control.common.indexes import grouped, summed
from cluster.protocol.booking import Booking, OverflowReason
from cluster.protocol.records import MissReason, UsageRecord

_TOKENS = ("requests", "input_tokens", "output_tokens")
_CACHED = "cached_input_tokens"
"""It comes last, since the measures are a CSV's columns and programs may read those by position."""


@dataclass(frozen=True)
class SumTable:
    """A sum table has one row for each combination of its dimensions, and adds up its measures in that row."""

    name: str
    dimensions: tuple[str, ...]
    measures: tuple[str, ...]

    @property
    def nanos(self) -> list[str]:
        return [name for name in self.measures if name.endswith("nanos")]


USAGE = SumTable(
    "usage", ("tenant", "day", "key", "model", "tier", "user", "tags", "member"), (*_TOKENS, "charged_nanos", _CACHED)
)
"""`tags` holds all of a run's tags with commas between them, so that the run counts once."""
EARNINGS = SumTable(
    "earnings",
    ("day", "device"),
    (*_TOKENS, "booking_nanos", "spot_nanos", "booked_us", "busy_us", _CACHED, "provider_cost_nanos"),
)
RENT = SumTable("rent", ("day", "node"), ("rent_nanos",))
_TERMS = (
    *("served", "failed", "missed", "interrupted", "paused_ms"),
    *("wait_ms", "timed", "tokens_per_ks", "first_tokens", "first_token_ms"),
    *(f"missed_{reason}" for reason in get_args(MissReason)),
    *(f"{fate}_{reason}" for fate in ("overflowed", "waited") for reason in get_args(OverflowReason)),
)
DELIVERED = SumTable("delivered", ("booking",), (*_TOKENS, "charged_nanos", *_TERMS, _CACHED))
"""Each booking has a row that counts its tenant's requests. The tokens and the times are of those that it `served`.

`tokens_per_ks` adds up the speeds of the requests that were `timed`, and `first_token_ms` the waits for `first_tokens`.
"""
SQL = "".join(
    f"""CREATE TABLE IF NOT EXISTS {sums.name} (
        {", ".join((*sums.dimensions, *sums.measures))}, PRIMARY KEY ({", ".join(sums.dimensions)})
    ) WITHOUT ROWID;"""
    for sums in (USAGE, EARNINGS, RENT, DELIVERED)
)
Group = tuple[str, ...]
"""A group is the values of some dimensions."""
Totals = dict[Group, dict[str, int]]
Part = tuple[Group, Mapping[str, int]]
"""A part is a group, and amounts to add to that group's totals."""
SumRows = dict[tuple[SumTable, Group], Counter[str]]


def of_runs(runs: Sequence[UsageRecord]) -> SumRows:
    """Returns what these usage records add to the sums."""
    dimensions = attrgetter("day", "tenant", "key", "model", "tier", "replica", "devices", "user", "tags")
    rows: SumRows = defaultdict(Counter)
    for run in runs:
        if booking := run.statement_of:
            rows[DELIVERED, (booking,)].update(_delivered(run))
        for provider, nanos in run.cost_nanos.items():
            rows[EARNINGS, (str(run.day), provider)].update(provider_cost_nanos=nanos)
    for batch in grouped((dimensions(run), run) for run in runs if run.replica).values():
        run, day = batch[0], str(batch[0].day)
        tokens = {
            "requests": sum(run.count for run in batch),
            "input_tokens": sum(run.input_tokens for run in batch),
            "cached_input_tokens": sum(run.cached_input_tokens for run in batch),
            "output_tokens": sum(run.output_tokens for run in batch),
        }
        nanos, busy_us = sum(run.nanos for run in batch), 1000 * sum(run.busy_ms for run in batch)
        group = (run.tenant, day, run.key, run.model, run.tier, run.user, ",".join(run.tags), run.member or "")
        rows[USAGE, group].update(tokens, charged_nanos=nanos)
        moved = summed(part for run in batch for part in run.moved_nanos.items())
        for device, parts in divide(tokens | {"spot_nanos": nanos - moved.total()}, run.device_ids):
            rows[EARNINGS, (day, device)].update(parts, busy_us=busy_us)
        for device, its_nanos in moved.items():
            rows[EARNINGS, (day, device)].update(spot_nanos=its_nanos)
    return rows


def of_booking(booking: Booking, now: datetime) -> SumRows:
    """Returns what a booking has come to so far, spread over the days and devices on which it ran."""
    rows: SumRows = defaultdict(Counter)
    member = booking.member or ""
    for part in pricing.charge_by_assignment(booking, now):
        assignment, served, charged = part.assignment, part.served, part.nanos
        window, booked_us = (assignment.start, assignment.end), int(served // MICROSECOND * booking.share)
        days = zip(prorate(charged, *window, "day"), prorate(booked_us, *window, "day"), strict=True)
        for (day, nanos), (_, time_us) in days:
            if nanos or time_us:
                group = (booking.tenant, str(day), booking.made_by, booking.model, booking.kind, "", "", member)
                rows[USAGE, group].update(charged_nanos=nanos)
                for device, parts in divide({"booking_nanos": nanos}, assignment.devices):
                    rows[EARNINGS, (str(day), device)].update(parts, booked_us=time_us)
    return rows


def add(db: sqlite3.Connection, rows: SumRows) -> None:
    for (sums, group), measures in rows.items():
        values = (*group, *(measures[name] for name in sums.measures))
        additions = ", ".join(f"{name} = {name} + excluded.{name}" for name in sums.measures)
        places = ", ".join("?" * len(values))
        db.execute(f"INSERT INTO {sums.name} VALUES ({places}) ON CONFLICT DO UPDATE SET {additions}", values)


@dataclass(frozen=True)
class ReportQuery:
    """A query keeps the rows whose dimensions have the values in `only`, and groups them by the dimensions in `by`."""

    only: Mapping[str, str]
    by: Sequence[str] = ()
    first_day: date | None = None
    last_day: date | None = None
    tag: str | None = None
    """If this is given, a row must have it among its `tags`."""

    @property
    def days(self) -> tuple[str, str]:
        return str(self.first_day or date.min), str(self.last_day or date.max)


def total(db: sqlite3.Connection, sums: SumTable, query: ReportQuery) -> Totals:
    """Adds up the stored rows that match a query, all at once. It suits only a query that matches few rows."""
    found: Totals = {}
    for part in stored(sums, query, db.execute(*select(sums, query))):
        add_part(found, sums.measures, part)
    return found


def select(sums: SumTable, query: ReportQuery) -> tuple[str, tuple[str, ...]]:
    """Returns the SQL whose rows `stored` reads, and its parameters."""
    assert {*query.only, *query.by} <= set(sums.dimensions), "these names go into the SQL"
    days = query.days if "day" in sums.dimensions else ()
    conditions = ["day BETWEEN ? AND ?" if days else "true", *(f"{name} = ?" for name in query.only)]
    tag = () if query.tag is None else (f",{query.tag},",)
    conditions += ["instr(',' || tags || ',', ?)"] * len(tag)
    # Nanos are summed in two halves, since their sum can pass 64 bits.
    lows = [f"sum({name} & 4294967295)" if name in sums.nanos else f"sum({name})" for name in sums.measures]
    highs = [f"sum({name} >> 32)" for name in sums.nanos]
    columns = [*query.by, *(f"coalesce({term}, 0)" for term in (*lows, *highs))]
    grouping = f"GROUP BY {', '.join(query.by)}" if query.by else ""
    sql = f"SELECT {', '.join(columns)} FROM {sums.name} WHERE {' AND '.join(conditions)} {grouping}"
    return sql, (*days, *query.only.values(), *tag)


def stored(sums: SumTable, query: ReportQuery, rows: Iterable[tuple[Any, ...]]) -> Iterator[Part]:
    """Turns the rows of `select` into parts, joining the two halves of each sum of nanos."""
    nanos = sums.nanos
    for row in rows:
        measures = dict(zip(sums.measures, row[len(query.by) :], strict=False))
        for name, high in zip(nanos, row[-len(nanos) :], strict=True):
            measures[name] += high << 32
        yield row[: len(query.by)], measures


def matching(sums: SumTable, query: ReportQuery, rows: SumRows) -> Iterator[Part]:
    """Yields the parts of those rows in memory that a query asks for."""
    first, last = query.days
    for (table, dimensions), measures in rows.items():
        named = dict(zip(table.dimensions, dimensions, strict=True))
        has_tag = query.tag is None or query.tag in named.get("tags", "").split(",")
        if table == sums and has_tag and query.only.items() <= named.items() and first <= named["day"] <= last:
            yield tuple(named[name] for name in query.by), measures


def add_part(totals: Totals, names: Sequence[str], part: Part) -> None:
    group, measures = part
    found = totals.get(group) or totals.setdefault(group, dict.fromkeys(names, 0))
    for name, value in measures.items():
        found[name] += value


def _delivered(run: UsageRecord) -> dict[str, int]:
    """Returns what a usage record adds to its booking's row."""
    terms, requests = run.terms, run.requests
    sums = {"requests": requests, "failed": requests * (run.outcome == "failed"), "missed": run.missed_requests}
    if run.overflow:
        return sums | {f"overflowed_{run.overflow}": requests}
    if terms and terms.waited_for:
        sums[f"waited_{terms.waited_for}"] = requests
    if terms and terms.miss:
        sums[f"missed_{terms.miss}"] = requests
    if terms and terms.first_token_ms is not None:
        sums |= {"first_tokens": 1, "first_token_ms": terms.first_token_ms}
    if run.tokens_per_s is not None:
        sums |= {"timed": 1, "tokens_per_ks": round(1000 * run.tokens_per_s)}
    return sums | {
        "served": int(bool(run.replica)),
        "input_tokens": run.input_tokens,
        "cached_input_tokens": run.cached_input_tokens,
        "output_tokens": run.output_tokens,
        "charged_nanos": run.nanos,
        "wait_ms": run.wait_ms,
        "interrupted": int(run.paused_ms > 0),
        "paused_ms": run.paused_ms,
    }


def divide(measures: Mapping[str, int], devices: Sequence[str]) -> Iterable[tuple[str, dict[str, int]]]:
    """Splits whole numbers evenly among devices, so that the shares add up exactly."""
    for rank, device in enumerate(devices):
        yield device, {name: (value + len(devices) - 1 - rank) // len(devices) for name, value in measures.items()}
