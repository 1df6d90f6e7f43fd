"""Bounds how many users and tags the sums of usage tell apart, since a client may send a new one with each request.

What comes past a bound is summed under one name, so every total still adds up. Each tenant and day has its own bounds.
"""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator

from cluster.protocol.records import UsageRecord

OTHER = "(other)"
MOST = {"user": 5000, "tag": 1000, "combination": 20_000}
"""A combination is a user with a set of tags. Each takes a row for every key and model that it was used with."""

SQL = """
    CREATE TABLE IF NOT EXISTS labels (tenant, day, kind, label, PRIMARY KEY (tenant, day, kind, label)) WITHOUT ROWID;
"""


def within_bounds(db: sqlite3.Connection, runs: Iterable[UsageRecord]) -> Iterator[UsageRecord]:
    """Yields the runs with `OTHER` in place of each label that is one too many."""
    counts: Counter[tuple[str, str, str]] = Counter()

    def admits(run: UsageRecord, kind: str, label: str) -> bool:
        scope, where = (run.tenant, str(run.day), kind), "FROM labels WHERE tenant = ? AND day = ? AND kind = ?"
        if not label or db.execute(f"SELECT 1 {where} AND label = ?", (*scope, label)).fetchone():
            return True
        counts[scope] = counts[scope] or db.execute(f"SELECT count(*) {where}", scope).fetchone()[0]
        if counts[scope] >= MOST[kind]:
            return False
        counts[scope] += 1
        db.execute("INSERT INTO labels VALUES (?, ?, ?, ?)", (*scope, label))
        return True

    for run in runs:
        if run.replica and (run.user or run.tags):
            user = run.user if admits(run, "user", run.user) else OTHER
            tags = tuple(sorted({tag if admits(run, "tag", tag) else OTHER for tag in run.tags}))
            if not admits(run, "combination", "\n".join((user, *tags))):
                user, tags = user and OTHER, tags and (OTHER,)
            if (user, tags) != (run.user, run.tags):
                run = run.model_copy(update={"user": user, "tags": tags})
        yield run
