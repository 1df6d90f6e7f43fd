"""Dictionaries that remember what changed, so that a change can be tried and taken back, or saved without the rest."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Table(dict[K, V], Generic[K, V]):
    """Its values are immutable, and `put` is the only way to change it."""

    def __init__(self, tables: "Tables", name: str, row: Any, watch: Callable[[V | None, V | None], None] | None):
        self.name = name
        self.row = row
        """The type of a key and its value."""
        self.version = 0
        self._tables = tables
        self._watch = watch

    def put(self, key: K, value: V | None) -> None:
        """None removes it."""
        self._tables.history.append((self, key, self.get(key)))
        self.restore(key, value)

    def restore(self, key: K, value: V | None) -> None:
        if self._watch:
            self._watch(self.get(key), value)
        self.version += 1
        if value is None:
            self.pop(key, None)
        else:
            self[key] = value


class Tables:
    def __init__(self) -> None:
        self.tables: dict[str, Table[Any, Any]] = {}
        self.history: list[tuple[Table[Any, Any], Any, Any]] = []

    def table(
        self, name: str, key: type[K], value: type[V], watch: Callable[[V | None, V | None], None] | None = None
    ) -> Table[K, V]:
        self.tables[name] = Table(self, name, tuple[key, value], watch)  # type: ignore[valid-type]
        return self.tables[name]

    @contextmanager
    def trial(self, *, keep: bool = False) -> Iterator[None]:
        """Takes back what is changed within it; with `keep`, only if that raises."""
        mark = len(self.history)
        try:
            yield
            mark = len(self.history) if keep else mark
        finally:
            while len(self.history) > mark:
                table, key, old = self.history.pop()
                table.restore(key, old)

    def take_changes(self) -> list[tuple[Table[Any, Any], Any]]:
        """Each key that has changed since the last call, in the order of its first change."""
        changed = {(table.name, key): (table, key) for table, key, _ in self.history}
        self.history.clear()
        return list(changed.values())

    def differences(self, other: "Tables") -> list[str]:
        return [name for name, table in self.tables.items() if table != other.tables[name]]
