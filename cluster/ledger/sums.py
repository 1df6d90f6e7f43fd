"""The projection's tables of sums, and what runs and bookings add to them."""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime

from cluster.booking import pricing
from cluster.booking.booking import Booking
from cluster.booking.periods import MICROSECOND, spread
from cluster.ledger.records import Run

_TOKENS = ("requests", "input_tokens", "output_tokens")


@dataclass(frozen=True)
class Sums:
    name: str
    dimensions: tuple[str, ...]
    figures: tuple[str, ...]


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
Rows = dict[tuple[Sums, Group], Counter[str]]


def of_runs(runs: Iterable[Run]) -> Rows:
    alike: dict[tuple[object, ...], list[Run]] = defaultdict(list)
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
    for booking, (stay, served, charged) in ((b, part) for b in bookings for part in pricing.by_stay(b, now)):
        window, booked_us = (stay.start, stay.end), int(served // MICROSECOND * booking.share)
        days = zip(spread(charged, *window, "day"), spread(booked_us, *window, "day"), strict=True)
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


def total(db: sqlite3.Connection, sums: Sums, query: Query, accruing: Rows) -> Totals:
    """What is stored, and with it the rows that are still growing."""
    assert {*query.only, *query.by} <= set(sums.dimensions), "these names go into the SQL"
    first, last = str(query.first_day or date.min), str(query.last_day or date.max)
    days = (first, last) if "day" in sums.dimensions else ()
    conditions = ["day BETWEEN ? AND ?" if days else "true", *(f"{name} = ?" for name in query.only)]
    # Nanos are summed in two halves, since their sum can pass 64 bits.
    large = [name for name in sums.figures if name.endswith("nanos")]
    lows = [f"sum({name} & 4294967295)" if name in large else f"sum({name})" for name in sums.figures]
    columns = [*query.by, *(f"coalesce({term}, 0)" for term in (*lows, *(f"sum({name} >> 32)" for name in large)))]
    grouping = f"GROUP BY {', '.join(query.by)}" if query.by else ""
    sql = f"SELECT {', '.join(columns)} FROM {sums.name} WHERE {' AND '.join(conditions)} {grouping}"

    found: Totals = {}
    for row in db.execute(sql, (*days, *query.only.values())):
        totals = found[row[: len(query.by)]] = dict(zip(sums.figures, row[len(query.by) :], strict=False))
        for name, high in zip(large, row[-len(large) :], strict=True):
            totals[name] += high << 32
    for (table, dimensions), figures in accruing.items():
        named = dict(zip(table.dimensions, dimensions, strict=True))
        if table == sums and query.only.items() <= named.items() and first <= named["day"] <= last:
            totals = found.setdefault(tuple(named[name] for name in query.by), dict.fromkeys(sums.figures, 0))
            totals.update({name: totals[name] + figure for name, figure in figures.items()})
    return found


def _terms_kept(runs: Sequence[Run]) -> dict[str, int]:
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
