"""The ledger state is what the log adds up to: a set of typed tables in memory.

A feature declares a table as `TENANTS = TableSpec("tenants", str, Tenant)` and reads it as `state[TENANTS]`. Tables
remember what changed, so that a decision can be tried and taken back, and so that the projection saves only the rows
that differ.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, Generic, Protocol, TypeVar, cast, overload

from pydantic import TypeAdapter

from cluster.ledger.records import Change, Event

K = TypeVar("K")
V = TypeVar("V")

Events = Iterator[Event]
Apply = Callable[["LedgerState", Any, datetime, str], None]
"""A function of this type changes the state for one event, given the time and the author of its change."""
Decide = Callable[["LedgerState", datetime], Iterable[Event]]
"""A decision takes the state and the time, and yields events or raises a refusal. It may be run more than once."""
ChangedRows = Sequence[tuple["Table[Any, Any]", Any]]
"""Each pair is a table and the key of a row in it that was set or removed."""


class Index(Protocol):
    """An index is derived from one or more tables, which tell it of every change. It is never stored."""

    def replace_claim(self, old: Any, new: Any) -> None:
        """Takes note that a row changed. None stands for a row that is absent."""


IndexT = TypeVar("IndexT", bound=Index)


@dataclass(frozen=True)
class Stamped(Generic[V]):
    """A stamped value carries the time and the author of the change that set it."""

    at: datetime
    actor: str
    value: V


@dataclass(frozen=True, eq=False)
class TableSpec(Generic[K, V]):
    """A table spec declares one table, and is the handle by which code reads that table from the state."""

    name: str
    """The projection saves rows under this name, as JSON, so the name and the types are stored data."""
    key: type[K]
    value: type[V]
    index: type[Index] | None = None
    """Tables that name the same class share one instance of it, which is read as `state[TheClass]`."""
    keep_for: timedelta | None = None
    """Rows are dropped once they are this old. The values must be `Stamped`, and be added in order of time."""
    key_label: str = ""
    """If the key is a named tuple, the projection's text for it begins with this label, which is stored data too."""
    in_snapshot: bool = True
    """A change to the table makes the ledger build a new snapshot for the gateways, unless this is false."""

    def key_text(self, key: K) -> str:
        """Returns the text by which the projection finds a row. It does not depend on the name of the key's class."""
        return self.key_label + repr(key).removeprefix(self.key.__name__)

    @cached_property
    def row(self) -> TypeAdapter[tuple[K, V]]:
        """Converts a key and its value to and from JSON."""
        return TypeAdapter(cast(Any, tuple)[self.key, self.value])


class Table(dict[K, V]):
    """A table is a dictionary of immutable values, which must be changed only through `put`."""

    def __init__(self, spec: TableSpec[K, V], history: list[Any], index: Index | None) -> None:
        self.spec = spec
        self.version = 0
        """The version rises with every change, so that a cache can tell that it is stale."""
        self._history = history
        self._index = index
        self._watchers: list[dict[K, V | None]] = []

    def watch(self) -> Callable[[], dict[K, V | None]]:
        """Returns a function that gives the rows touched since its last call, each with the value that it had then.

        Its first call gives every row. A trial touches rows too, although it takes its changes back.
        """
        self._watchers.append(touched := dict.fromkeys(self))

        def take() -> dict[K, V | None]:
            taken = dict(touched)
            touched.clear()
            return taken

        return take

    def put(self, key: K, value: V | None) -> None:
        """Sets a row, or removes it if the value is None."""
        self._history.append((self, key, self.get(key)))
        self.restore(key, value)

    def restore(self, key: K, value: V | None) -> None:
        """Sets or removes a row without recording that as a change."""
        if self._index:
            self._index.replace_claim(self.get(key), value)
        for touched in self._watchers:
            touched.setdefault(key, self.get(key))
        self.version += 1
        if value is None:
            self.pop(key, None)
        else:
            self[key] = value


@dataclass(frozen=True)
class Status:
    """The status is the one row of facts about the ledger as a whole."""

    changed_at: datetime | None = None
    boot: str | None = None
    operator_key: str | None = None
    """Slotbook was last started with the operator's key that has this id."""


STATUS = TableSpec("status", str, Status, in_snapshot=False)


class LedgerState:
    """The state holds every feature's tables. `Schema.new_state` makes an empty one."""

    def __init__(self, specs: Sequence[TableSpec[Any, Any]], appliers: Mapping[type, Sequence[Apply]]) -> None:
        self._appliers = appliers
        self._history: list[tuple[Table[Any, Any], Any, Any]] = []
        """Each entry is a table, a key, and the value that the key had before it was changed."""
        self._parts: dict[object, Any] = {spec.index: spec.index() for spec in specs if spec.index}
        self.tables = {spec.name: Table(spec, self._history, self._parts.get(spec.index)) for spec in specs}
        self._parts |= {table.spec: table for table in self.tables.values()}
        self._expiring = [(self[spec], spec.keep_for) for spec in specs if spec.keep_for]

    @overload
    def __getitem__(self, part: TableSpec[K, V]) -> Table[K, V]: ...
    @overload
    def __getitem__(self, part: type[IndexT]) -> IndexT: ...
    def __getitem__(self, part: object) -> Any:
        return self._parts[part]

    @property
    def status(self) -> Status:
        return self[STATUS].get("", Status())

    def update_status(self, **changes: Any) -> None:
        self[STATUS].put("", replace(self.status, **changes))

    def apply(self, change: Change) -> None:
        """Applies a change from the log, after dropping the rows that have expired by its time."""
        for table, keep_for in self._expiring:
            while table and table[oldest := next(iter(table))].at < change.at - keep_for:
                table.put(oldest, None)
        self.follow(change.events, change.at, change.actor)

    def follow(self, events: Iterable[Event], at: datetime, author: str) -> tuple[Event, ...]:
        """Applies each event as it is yielded, so that a decision sees the effect of its own earlier events."""
        followed = []
        for event in events:
            for apply in self._appliers[type(event)]:
                apply(self, event, at, author)
            followed.append(event)
        if followed:
            self.update_status(changed_at=at)
        return tuple(followed)

    @contextmanager
    def trial(self, *, keep: bool = False) -> Iterator[None]:
        """Takes back whatever is changed within the block. With `keep`, it does so only if the block raises."""
        mark = len(self._history)
        try:
            yield
            mark = len(self._history) if keep else mark
        finally:
            while len(self._history) > mark:
                table, key, old = self._history.pop()
                table.restore(key, old)

    def take_changes(self) -> ChangedRows:
        """Returns each row that has changed since the last call, in the order of its first change."""
        changed = {(table.spec, key): (table, key) for table, key, _ in self._history}
        self._history.clear()
        return list(changed.values())

    def rows(self) -> Iterator[tuple[str, bytes]]:
        """Yields each row as JSON, with the name of its table. `Schema.state_of` reads them."""
        for name, table in self.tables.items():
            for row in table.items():
                yield name, table.spec.row.dump_json(row)

    def differences(self, other: "LedgerState") -> list[str]:
        """Returns the names of the tables whose rows differ from those of the other state."""
        return [name for name, table in self.tables.items() if table != other.tables[name]]
