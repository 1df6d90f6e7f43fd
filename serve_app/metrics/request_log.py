"""Keeps the records of a node's recent requests in a SQLite file, within a bound on their age and their size.

A request only adds its record to a list. The records are written once a second, in a thread, and a search writes them
first. All work is done in a few statements, since the thread must wait for the GIL after each one and after each row.
"""

import asyncio
import logging
import math
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import TypeVar

import orjson
from pydantic import BaseModel

from cluster.common.clock import Clock
from cluster.common.event_loop import within
from cluster.common.units import Instant
from cluster.config.schema import GatewayConfig
from serve_app.common.request_record import RequestOutcome, RequestRecord

logger = logging.getLogger(__name__)

T = TypeVar("T")
_Row = tuple[float, str, str | None, str | None, int, int, str]

_WRITE_EVERY_S, _WRITE_WITHIN_S = 1, 10
_LOCKED_WITHIN_S = 600
"""The node's other gateways lock the file for their searches, and giving up would leave the records in memory."""
_TRIM_EVERY_S = 600
_TRIM_AFTER = 0.05
"""A trim leaves this share of the size free, and the next comes when that is used up."""
_UNANSWERED_SHARE = 0.01
"""One key's requests that got no answer may keep this share of the size."""
_BATCH_SHARE = 0.1
"""Those of one key's batches may keep this share, out of what their tenant's other records leave."""
_OF_BATCH = 2
"""The column `is_answered` has this for a request of the tier `batch`, and 0 or 1 for any other."""
_SIZE_ON_DISK = 1.75
"""A record takes up to this many times the size of its JSON, with the indexes and the pages that are not full."""
_ROWS_AT_ONCE = 128
_MOST_WAITING = 50_000
"""No more records than this wait for a disk that hangs."""

_SCHEMA = """
    PRAGMA page_size = 16384;
    PRAGMA journal_mode = TRUNCATE;
    PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS requests (at, id, tenant, key, is_answered, size, record);
    CREATE INDEX IF NOT EXISTS by_time ON requests (at, id);
    CREATE INDEX IF NOT EXISTS by_key ON requests (tenant, key, is_answered, at, size);
"""
_USED = """
    SELECT json_group_array(json_array(tenant, key, is_answered, used))
    FROM (SELECT tenant, key, is_answered, sum(size) AS used FROM requests GROUP BY tenant, key, is_answered)
"""
_SHARE = "tenant IS :tenant AND key IS :key AND is_answered = :is_answered"
_DROP_OLDEST = f"""
    DELETE FROM requests WHERE rowid IN (SELECT rowid FROM requests WHERE {_SHARE} ORDER BY at LIMIT (
        SELECT number FROM (
            SELECT count(*) OVER oldest AS number, sum(size) OVER oldest AS freed FROM requests WHERE {_SHARE}
            WINDOW oldest AS (ORDER BY at ROWS UNBOUNDED PRECEDING)
        ) WHERE freed >= :excess LIMIT 1
    ))
"""
_CONDITIONS = {
    **{name: f"{name} = :{name}" for name in ("id", "tenant", "key")},
    **{name: f"json_extract(record, '$.{name}') = :{name}" for name in ("member", "user", "outcome", "status")},
    "owner": ":owner IN (key, json_extract(record, '$.parent_key'))",
    "model": ":model IN (json_extract(record, '$.model'), json_extract(record, '$.requested_model'))",
    "tag": ":tag IN (SELECT value FROM json_each(record, '$.tags'))",
    "slower_than_s": "json_extract(record, '$.duration_s') > :slower_than_s",
    "first_token_after_s": "json_extract(record, '$.first_token_s') > :first_token_after_s",
    "since": "at >= :since",
    "before": "at < :before",
}


class RequestQuery(BaseModel):
    """Asks for the newest records that meet all of the conditions that are given."""

    limit: int
    id: str | None = None
    tenant: str | None = None
    key: str | None = None
    owner: str | None = None
    """The request was made with this key, or with one that this key made."""
    member: str | None = None
    model: str | None = None
    user: str | None = None
    tag: str | None = None
    outcome: RequestOutcome | None = None
    status: int | None = None
    slower_than_s: float | None = None
    first_token_after_s: float | None = None
    since: Instant | None = None
    before: Instant | None = None


class RequestLog:
    def __init__(
        self, path: Path, clock: Clock, on_ended: Callable[[list[RequestRecord]], None], writers: int = 1
    ) -> None:
        """Each of a node's gateways is one of the file's `writers`."""
        self.config: GatewayConfig | None = None
        """Nothing is written until it is known, since a default could drop what the operator wants kept."""
        self.recent: list[RequestRecord] = []
        """Each request adds its record when it arrives. It stays here until it has ended and is written."""
        self._path, self._clock, self._on_ended, self._writers = path, clock, on_ended, writers
        self._db: sqlite3.Connection | None = None
        self._lock = asyncio.Lock()
        self._thread: asyncio.Task[str | None] | None = None
        self._trimmed_s, self._added_bytes = -math.inf, 0

    async def search(self, query: RequestQuery) -> bytes:
        """Returns a JSON list of records, the newest first. It includes the requests that are still running."""
        given = {name: value.timestamp() if isinstance(value, datetime) else value for name, value in query}
        conditions = ["at >= :oldest", *(sql for name, sql in _CONDITIONS.items() if given[name] is not None)]
        newest = f"SELECT record FROM requests WHERE {' AND '.join(conditions)} ORDER BY at DESC LIMIT :limit"
        found = await self._write_and_select(f"SELECT group_concat(record) FROM ({newest})", given)
        return f"[{found or ''}]".encode()

    async def write(self) -> None:
        await self._write_and_select(None, {})

    async def write_when_due(self) -> None:
        await asyncio.sleep(_WRITE_EVERY_S)
        if self.recent or time.monotonic() - self._trimmed_s > _TRIM_EVERY_S:
            with suppress(TimeoutError):  # A disk that hangs must not let the records pile up.
                await within(_WRITE_WITHIN_S, self.write())
            del self.recent[_MOST_WAITING:]

    def close(self) -> None:
        if self._db and self._thread and self._thread.done():  # Closing it under a thread would crash the process.
            self._db.close()

    async def _write_and_select(self, sql: str | None, parameters: dict[str, object]) -> str | None:
        """Writes the records of the requests that have ended, and then selects one value in the same thread."""
        if not (config := self.config):
            return None
        async with self._lock:
            if self._thread:  # A thread cannot be cancelled, so it may have outlasted the caller who began it.
                await asyncio.wait([self._thread])
            ended = [record for record in self.recent if record._has_ended]
            self.recent = [record for record in self.recent if not record._has_ended]
            self._on_ended(ended)
            rows, running = list(map(_row, ended)), [_row(_so_far(record)) for record in self.recent if sql]
            oldest = (self._clock() - config.keep_requests_for).timestamp()

            def work(db: sqlite3.Connection) -> str | None:
                with db:
                    self._add(db, rows, oldest, config.request_log_size)
                try:
                    _insert(db, running)  # They are in the table only for this search.
                    return sql and db.execute(sql, parameters | {"oldest": oldest}).fetchone()[0]
                finally:
                    db.rollback()

            self._thread = asyncio.create_task(asyncio.to_thread(self._with_db, work))
            return await asyncio.shield(self._thread)

    def _with_db(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return work(self._db or self._open_file())
        except (sqlite3.Error, OSError) as error:
            logger.error("Requests cannot be kept in %s, so they are kept in memory for now: %s", self._path, error)
            if type(error) is sqlite3.DatabaseError:  # The file is damaged, and the next gateway begins a new one.
                with suppress(OSError):
                    self._path.unlink()
            return work(self._open(":memory:"))

    def _open_file(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch(0o600)
        return self._open(self._path)

    def _open(self, path: Path | str) -> sqlite3.Connection:
        self._db = sqlite3.connect(path, timeout=_LOCKED_WITHIN_S, check_same_thread=False)
        self._db.executescript(_SCHEMA)
        return self._db

    def _add(self, db: sqlite3.Connection, rows: list[_Row], oldest: float, size_bytes: int) -> None:
        _insert(db, rows)
        self._added_bytes += self._writers * sum(row[-2] for row in rows)
        if self._added_bytes > _TRIM_AFTER * size_bytes or time.monotonic() - self._trimmed_s > _TRIM_EVERY_S:
            db.execute("DELETE FROM requests WHERE at < ?", (oldest,))
            _trim(db, size_bytes)
            self._trimmed_s, self._added_bytes = time.monotonic(), 0


def _so_far(record: RequestRecord) -> RequestRecord:
    record.duration_s = time.monotonic() - record._arrived_s
    return record._so_far() if record._so_far else record


def _row(record: RequestRecord) -> _Row:
    text, is_answered = orjson.dumps(record), _OF_BATCH if record.tier == "batch" else int(record.input_tokens > 0)
    size = int(_SIZE_ON_DISK * len(text))
    return record.at.timestamp(), record.id, record.tenant, record.key, is_answered, size, text.decode()


def _insert(db: sqlite3.Connection, rows: list[_Row]) -> None:
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[first : first + _ROWS_AT_ONCE]
        db.execute(f"INSERT INTO requests VALUES {', '.join(['(?,?,?,?,?,?,?)'] * len(some))}", [*chain(*some)])


def _trim(db: sqlite3.Connection, size_bytes: int) -> None:
    """Drops the oldest records of the tenants that have the most, and within a tenant of the keys that have."""
    used: defaultdict[str | None, dict[tuple[str | None, int], int]] = defaultdict(dict)
    for tenant, key, is_answered, size in orjson.loads(db.execute(_USED).fetchone()[0]):
        used[tenant][key, is_answered] = size
    most = (int(_UNANSWERED_SHARE * size_bytes), size_bytes, int(_BATCH_SHARE * size_bytes))
    wanted = {tenant: {part: min(size, most[part[1]]) for part, size in its.items()} for tenant, its in used.items()}
    totals = {tenant: sum(its.values()) for tenant, its in wanted.items()}
    for tenant, share in _fair_shares(totals, int((1 - _TRIM_AFTER) * size_bytes)).items():
        shares = _fair_shares({part: size for part, size in wanted[tenant].items() if part[1] != _OF_BATCH}, share)
        batches = {part: size for part, size in wanted[tenant].items() if part not in shares}
        for (key, is_answered), kept in (shares | _fair_shares(batches, share - sum(shares.values()))).items():
            if excess := used[tenant][key, is_answered] - kept:
                db.execute(_DROP_OLDEST, {"tenant": tenant, "key": key, "is_answered": is_answered, "excess": excess})


def _fair_shares(wanted: Mapping[T, int], total: int) -> dict[T, int]:
    """Gives each what it wants, up to an equal share of what the more modest ones leave."""
    shares: dict[T, int] = {}
    for name in sorted(wanted, key=wanted.__getitem__):
        shares[name] = min(wanted[name], total // (len(wanted) - len(shares)))
        total -= shares[name]
    return shares
