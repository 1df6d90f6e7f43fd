"""Keeps a copy of some tables in another process, by sending only the rows that have changed.

The sender keeps a `ChangeLog`, and the receiver a `TableCopy`. The receiver says how far it has come each time that it
asks, so the sender remembers nothing of it, and a lost reply loses nothing.
"""

import pickle
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import compress
from operator import is_not, itemgetter
from typing import Any, NamedTuple

Tables = defaultdict[str, dict[Any, Any]]
"""Maps the name of each table to its rows. No row is None."""


class LogPosition(NamedTuple):
    """Says how much of a log a receiver has."""

    epoch: str
    number: int
    began_at: int
    """The log had come this far when the receiver began with no rows, so earlier removals do not concern it."""


@dataclass(frozen=True)
class ChangePage:
    """The rows that have changed since some position, or the first of them if they are many."""

    rows: Mapping[str, Mapping[Any, Any]]
    """Maps tables to their rows, with None for a row that was removed."""
    position: LogPosition
    follows: int | None
    """The page adds to the changes up to this number. With None the receiver is new or too far behind."""
    is_last: bool

    @property
    def is_first(self) -> bool:
        """Says whether the receiver must begin again with no rows."""
        return self.follows is None

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        """Pickles the rows only once, however many receivers they are sent to."""
        return _unpickle_page, (self._pickled,)

    @cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps([getattr(self, part.name) for part in fields(self)])


def _unpickle_page(pickled: bytes) -> ChangePage:
    return ChangePage(*pickle.loads(pickled))


class ChangeLog:
    """Holds the tables, and the order in which their rows changed."""

    def __init__(self, epoch: str, page_rows: int = 5000, kept_changes: int = 10_000) -> None:
        self.tables: Tables = defaultdict(dict)
        self.number = 0
        """This many changes have been made."""
        self._epoch, self._page_rows, self._kept_changes = epoch, page_rows, kept_changes
        self._changes: list[tuple[int, str, Hashable]] = []
        self._forgotten = 0
        """The removals up to this number are no longer known."""
        self._compact_at = 2 * kept_changes
        self._last: tuple[object, ChangePage] | None = None

    def put(self, table: str, key: Hashable, row: object) -> None:
        """Sets a row, or removes it if it is None. A row that equals the present one changes nothing."""
        present = self.tables[table].get(key)
        _put(self.tables[table], key, row)  # The newer of two equal rows is the quicker to compare next time.
        if present is row or present == row:
            return
        self.number += 1
        self._changes.append((self.number, table, key))
        if len(self._changes) >= self._compact_at:
            self._compact()

    def put_table(self, table: str, rows: Mapping[Any, object]) -> None:
        present = self.tables[table]
        for key in list(compress(rows, map(is_not, rows.values(), map(present.get, rows)))):
            self.put(table, key, rows[key])
        for key in [key for key in present if key not in rows] if len(present) > len(rows) else ():
            self.put(table, key, None)

    def since(self, seen: LogPosition | None) -> ChangePage:
        if not seen or seen.epoch != self._epoch or max(seen.number, seen.began_at) < self._forgotten:
            seen = None
        elif seen.began_at <= seen.number:  # All receivers that are equally far then share one answer.
            seen = seen._replace(began_at=0)
        if not self._last or self._last[0] != (seen, self.number):
            self._last = (seen, self.number), self._page(seen)
        return self._last[1]

    def _page(self, seen: LogPosition | None) -> ChangePage:
        first = bisect_right(self._changes, seen.number, key=itemgetter(0)) if seen else 0
        page, rows = self._changes[first : first + self._page_rows], Tables(dict)
        for _, table, key in page:
            rows[table][key] = self.tables[table].get(key)
        is_last = first + len(page) == len(self._changes)
        number, began_at = self.number if is_last else page[-1][0], seen.began_at if seen else self.number
        return ChangePage(rows, LogPosition(self._epoch, number, began_at), seen.number if seen else None, is_last)

    def _compact(self) -> None:
        """Keeps the latest changes, and of the earlier ones only the last of each row that still exists."""
        earlier, latest = self._changes[: -self._kept_changes], self._changes[-self._kept_changes :]
        last = {change[1:]: change for change in earlier if change[2] in self.tables[change[1]]}
        self._changes, self._forgotten = sorted(last.values()) + latest, earlier[-1][0]
        self._compact_at = 2 * len(self._changes)


class TableCopy:
    """Holds the tables as they were at one moment. They stay so until every page of the next changes has come."""

    def __init__(self) -> None:
        self.tables: Tables = defaultdict(dict)
        self.position: LogPosition | None = None
        self._next = self.tables
        self._pages: list[ChangePage] = []

    def take(self, changed: ChangePage) -> None:
        if changed.is_first:
            self._next, self._pages = defaultdict(dict), []
        self._pages.append(changed)
        if changed.is_last or self._next is not self.tables:
            for page in self._pages:
                for table, rows in page.rows.items():
                    for key, row in rows.items():
                        _put(self._next[table], key, row)
            self._pages = []
        if changed.is_last:
            self.tables = self._next
        self.position = changed.position


def _put(rows: dict[Any, Any], key: Hashable, row: object) -> None:
    if row is None:
        rows.pop(key, None)
    else:
        rows[key] = row
