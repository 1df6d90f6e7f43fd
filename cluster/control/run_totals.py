"""Past their retention, the single runs in the log give way to totals, which are usage records too.

Runs of one quarter of an hour that differ only in their amounts become one, with the place and time of the first.
A booking's runs are not added up, since its statement is made from their overlaps and speeds. They lose only their ids.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from cluster.ledger.records import Change, Record, StillServing
from cluster.protocol.records import UsageRecord, UsageShipped

_Reach = Literal["records", "batch", "run"]
_MOST_HELD = 20_000
_FIELDS = UsageRecord.model_fields
_AMOUNTS = [name for name, spec in _FIELDS.items() if spec.annotation is int]
_AMOUNTS_BY_NAME = [name for name, spec in _FIELDS.items() if spec.annotation == dict[str, int]]
_DROPPED = {"id": "", "result_sha256": None}
_ALIKE = [name for name in _FIELDS if name not in {"at", *_DROPPED, *_AMOUNTS, *_AMOUNTS_BY_NAME}]


@dataclass
class _Total:
    first: UsageRecord
    changes: dict[str, Any] = field(default_factory=dict)

    def add(self, run: UsageRecord) -> None:
        for name in _AMOUNTS:
            self.changes[name] = self.changes.get(name, 0) + getattr(run, name)
        for name in _AMOUNTS_BY_NAME:
            self.changes.setdefault(name, Counter()).update(getattr(run, name))

    def record(self) -> UsageRecord:
        return self.first.model_copy(update=self.changes | _DROPPED)


class _Stretch:
    """A stretch is some consecutive records, which are held back since later runs may yet be added to their totals."""

    def __init__(self, reach: _Reach) -> None:
        self._reach = reach
        self._open: dict[Hashable, _Total] = {}
        self._records: list[tuple[Record, list[list[_Total]]]] = []
        """The records are held without their runs, of which a busy segment has half a million."""
        self.held = 0

    def add(self, record: Record) -> None:
        batches = []
        for event in (event for change in record.changes for event in change.events):
            if isinstance(event, UsageShipped):
                batches.append(self._totals(event))
            # Any other event, such as an invoice, may depend on the usage before it.
            if self._reach != "records" or not isinstance(event, UsageShipped | StillServing):
                self._open.clear()
        self._records.append((_with_runs(record, ([] for _ in batches)), batches))
        self.held += sum(map(len, batches))

    def records(self) -> Iterator[Record]:
        for record, batches in self._records:
            yield _with_runs(record, ([total.record() for total in totals] for totals in batches))

    def _totals(self, batch: UsageShipped) -> list[_Total]:
        totals = []
        for run in batch.runs:
            if run.statement_of or self._reach == "run":
                totals.append(_Total(run))
                continue
            quarter = run.at.replace(minute=run.at.minute // 15 * 15, second=0, microsecond=0)
            # Amounts are divided among several devices, and rounded, batch by batch.
            within = (batch.journal, batch.first) if len(run.devices) > 1 else None
            key = quarter, within, bool(run.nanos), *(getattr(run, name) for name in _ALIKE)
            if key not in self._open:
                self._open[key] = _Total(run)
                totals.append(self._open[key])
            self._open[key].add(run)
        return totals


def _with_runs(record: Record, batches: Iterator[list[UsageRecord]]) -> Record:
    """Returns the record with these runs in its batches of usage."""

    def refilled(batch: UsageShipped) -> UsageShipped:
        runs = tuple(next(batches))
        # The batch ends where it did in its journal, so that it is still recognised if it is shipped again.
        return batch.model_copy(update={"first": batch.first + len(batch.runs) - len(runs), "runs": runs})

    def changed(change: Change) -> Change:
        events = tuple(refilled(event) if isinstance(event, UsageShipped) else event for event in change.events)
        return change.model_copy(update={"events": events})

    return record.model_copy(update={"changes": tuple(map(changed, record.changes))})


def _sum(reach: _Reach, records: Iterable[Record]) -> Iterator[Iterable[Record]]:
    stretch = _Stretch(reach)
    for record in records:
        stretch.add(record)
        if stretch.held > _MOST_HELD:
            yield stretch.records()
            stretch = _Stretch(reach)
        yield ()
    yield stretch.records()


SUMMERS = [partial(_sum, reach) for reach in ("records", "batch", "run")]
"""Each adds up less than the one before, in case a feature rounds or counts in a way that the totals would change."""
