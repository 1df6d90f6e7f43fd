"""Passes the target state and the actual state between the ledger and the driver, as changes.

Each group of bookings, each device and each entry of a mapping is a row of its own. What has not changed stays the same
object at the receiver, whose caches can therefore tell at a glance.
"""

import sys
from collections.abc import Mapping
from dataclasses import fields, replace
from operator import attrgetter
from typing import Any, Generic, TypeVar

from cluster.protocol.actual_state import ActualState
from cluster.protocol.agenda import Agenda
from cluster.protocol.changes import ChangeLog, ChangePage, LogPosition, TableCopy
from cluster.protocol.reconcile import ReplicaLoad, TargetState

State = TypeVar("State", TargetState, ActualState)


class StateSender:
    def __init__(self, epoch: str) -> None:
        self._log = ChangeLog(epoch, page_rows=sys.maxsize)
        self._sent: dict[str, object] = {}

    def changes(self, state: TargetState | ActualState, seen: LogPosition | None) -> ChangePage:
        for name, value in ((part.name, getattr(state, part.name)) for part in fields(state)):
            if value is not self._sent.get(name):
                self._put(name, state.bookings_at if name == "bookings" and isinstance(state, TargetState) else value)
                self._sent[name] = value
        return self._log.since(seen)

    def _put(self, name: str, value: Any) -> None:
        if name == "models":  # Two models are equal even if only one has a default written out.
            self._log.put_table(name, {})
        if name == "devices":
            value = dict(zip(map(attrgetter("device.id"), value), value, strict=True))
        if isinstance(value, Mapping):
            self._log.put_table(name, value)
            self._log.put("orders", name, tuple(value))
        else:
            self._log.put("fields", name, value)


class StateReceiver(Generic[State]):
    def __init__(self, empty: State) -> None:
        self.state: State = empty
        self._empty: State = empty
        self._copy = TableCopy()

    @property
    def position(self) -> LogPosition | None:
        return self._copy.position

    def take(self, page: ChangePage) -> bool:
        """Returns False, and changes nothing, for a page that is late or follows rows which this never had."""
        known = self.position.number if self.position and self.position.epoch == page.position.epoch else -1
        if known > page.position.number or (page.follows is not None and known < page.follows):
            return False
        self._copy.take(page)
        tables, touched = self._copy.tables, {*page.rows, *page.rows.get("orders", ())}
        changed: dict[str, Any] = {name: tables["fields"].get(name) for name in page.rows.get("fields", ())}
        for name in touched & tables["orders"].keys():
            order = tables["orders"][name]
            rows = dict(zip(order, map(tables[name].__getitem__, order), strict=True))
            changed[name] = (
                tuple(rows.values()) if name == "devices" else Agenda.of(rows) if name == "bookings" else rows
            )
        if changed:
            self.state = replace(self._empty if page.is_first else self.state, **changed)
        return True


class LoadFilter:
    """Holds back the changes of replicas' loads that no plan could notice, since each heartbeat brings some.

    A plan asks only whether a replica is in use, and needs its times only to the second.
    """

    def __init__(self) -> None:
        self._passed: dict[str, tuple[object, ReplicaLoad]] = {}

    def of(self, loads: Mapping[str, ReplicaLoad]) -> dict[str, ReplicaLoad]:
        earlier, self._passed = self._passed, {}
        for name, one in loads.items():
            gist = one.generation, not one.running, one.closed, one.down, one.checks, one.idle_s // 1, one.silent_s // 1
            passed = earlier.get(name)
            self._passed[name] = passed if passed and passed[0] == gist else (gist, one)
        return {name: load for name, (_, load) in self._passed.items()}
