"""Makes a damaged log whole again, from what is left of its records and from the projection's copies.

A record that is written anew keeps the checksum by which the next one knows it, so the whole ones stay untouched.
"""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from cluster.common.errors import SlotbookError
from cluster.common.units import format_nanos, format_time
from cluster.ledger import salvage
from cluster.ledger.invariants import violations
from cluster.ledger.log import DamagedLog, Log, Position, previous_of, replace_record, wrap
from cluster.ledger.old_projection import OldProjection
from cluster.ledger.projection import Projection
from cluster.ledger.records import Change, Record
from cluster.ledger.state import LedgerState
from cluster.ledger.stores import Store, name_of

_UNKNOWN = (
    "What a lost record held is undone. That may be usage, a credit, a booking, a cancellation or the revocation of a "
    "key, so repeat what was done at that time."
)


class Repair:
    """Making one reads the log and plans the repair. Only `carry_out` changes anything."""

    def __init__(self, store: Store, saved: Projection) -> None:
        self.report: list[str] = []
        self._store, self._log, self._books = store, Log(store), LedgerState()
        self._acknowledged = self._log.last_acknowledged()
        self._position = Position()
        self._new: dict[int, bytes] = {}
        self._lost: list[int] = []
        """The records, since the last whole one, of which there is no copy."""
        self._lost_after: datetime | None = None
        self._has_lost = False
        self._last_present = max((number for number, _ in store.stamps()), default=0)
        found = saved.old if saved.old and not saved.position.number else saved
        self._saved: Projection | OldProjection = found
        if not self._is_of_this_log(found):
            self._saved = Projection()
        last = max(self._last_present, self._acknowledged.number, self._saved.position.number)
        for number, content in enumerate(self._contents(last), 1):
            self._take(number, content)
            self._books.take_changes()
            if number == self._saved.position.number and self.report:
                self._report_lost_usage()
        self._report_lost(None)
        if self._saved is not found and found.position.number > self._position.number:
            self.report.append("The projection is of another, longer log. It is set aside.")
        if self.report:
            self.report += [_UNKNOWN] * self._has_lost
            self.report += [f"To put right after the start: {wrong}." for wrong in violations(self._books)]

    @property
    def is_needed(self) -> bool:
        return bool(self.report)

    def carry_out(self, projection: Path) -> list[str]:
        """Returns where the old files are kept. If it is interrupted, a new repair goes on from there."""
        kept = []
        for number, content in self._new.items():
            if self._store.read(name_of(number)) is None:
                self._store.create(name_of(number), content)
            else:
                kept.append(f"{self._store}/{replace_record(self._store, number, content)}")
        if self._position.number or self._acknowledged.number:
            self._log.note_acknowledged(self._position)
        with suppress(FileNotFoundError):
            kept.append(str(projection.rename(f"{projection}-before-repair-{secrets.token_hex(4)}")))
        return kept

    def _contents(self, last: int) -> Iterator[bytes | None]:
        number = 1
        while number <= last:
            for content in self._store.read_from(number) if number <= self._last_present else ():
                yield content
                number += 1
            if number <= last:
                yield None
                number += 1

    def _take(self, number: int, content: bytes | None) -> None:
        body, checksum = self._body(number, content)
        record = self._log.parse(number, body) if body else None
        if record and (record.number, record.previous) != (number, self._position.checksum):
            if record.number == number and checksum and self._known_as(number) == checksum:
                raise SlotbookError(
                    f"Records {number - 1} and {number} are of different ledgers, and each may be the right one. Move "
                    "the wrong records out of the log, and repair it then."
                )
            record = content = None  # Nothing in another ledger's record is of use.
        if record is None:
            changes = self._recover(number, content)
        else:
            changes = list(record.changes)
            self._report_lost(changes[0].at if changes else None)
            if checksum is None:
                self.report.append(f"Record {number} is recovered in full.")
        changes = [fitted for change in changes if (fitted := self._fit(number, change)).events]
        if record and body and tuple(changes) == record.changes:
            self._position = Position(number, checksum) if checksum else self._write(number, body)
        elif changes or number <= self._last_present:  # After the last file, no empty record need fill a gap.
            at, previous = self._position.number + 1, self._position.checksum
            record = Record(number=at, previous=previous, writer="repair", changes=tuple(changes))
            self._position = self._write(at, record.model_dump_json().encode())

    def _write(self, number: int, body: bytes) -> Position:
        self._new[number], checksum = wrap(body, self._known_as(number))
        return Position(number, checksum)

    def _body(self, number: int, content: bytes | None) -> tuple[bytes | None, str | None]:
        """The body if that is whole, and its checksum if the whole file is."""
        with suppress(DamagedLog):
            body, checksum = self._log.unwrap(number, content)
            return body[:-1], checksum
        if not content:
            return None, None
        known = f"{self._acknowledged.checksum} {self._saved.position.checksum}".encode()
        return salvage.whole_body(content, (content, self._store.read(name_of(number + 1)) or b"", known)), None

    def _known_as(self, number: int) -> str | None:
        body, _ = self._body(number + 1, self._store.read(name_of(number + 1)))
        return previous_of(body) if body else None

    def _recover(self, number: int, content: bytes | None) -> list[Change]:
        readable, changes = list(salvage.readable_changes(content or b"")), salvage.usable_changes(content)
        if (copy := self._saved.copy_of(number)) is not None:
            changes = changes + [change for change in copy if change not in changes]
            if changes or content is not None or not self.report:
                self.report.append(f"Record {number} is recovered from the projection, except for any usage in it.")
        else:
            if not self._lost:
                self._lost_after = self._books.status.changed_at
            self._lost.append(number)
            if readable and not changes:
                self._list(f"Not used from record {number}, since it may have been altered", readable)
        self._list(f"Recovered from record {number}", changes)
        return changes

    def _fit(self, number: int, change: Change) -> Change:
        """Applies a change, with what it needs and without what can no longer stand."""
        events = []
        for event in change.events:
            for needed in list(salvage.prerequisites(self._books, event)):
                salvage.apply(self._books, change, needed)
                events.append(needed)
                self.report.append(f"Made again, since record {number} needs it: {salvage.describe(needed)}.")
            if salvage.apply(self._books, change, event):
                events.append(event)
            else:
                self.report.append(f"Lost from record {number}, with what it refers to: {salvage.describe(event)}.")
        return change.model_copy(update={"events": tuple(events)})

    def _list(self, heading: str, changes: Sequence[Change]) -> None:
        self.report += [f"{heading}: {salvage.describe(event)}." for change in changes for event in change.events]

    def _report_lost(self, before: datetime | None) -> None:
        if not self._lost:
            return
        first, last, after = self._lost[0], self._lost[-1], self._lost_after
        which = f"record {first}" if first == last else f"records {first} to {last}"
        times = [f"{word} {format_time(at)}" for word, at in (("after", after), ("before", before)) if at]
        written = f", written {' and '.join(times)}" if times else ""
        self.report.append(f"Lost: {which}{written}, except for what is listed as recovered.")
        self._lost, self._has_lost = [], True

    def _report_lost_usage(self) -> None:
        true = self._saved.restore() or LedgerState()
        for tenant in true.tenants:
            if (nanos := true.amount(tenant, "spot") - self._books.amount(tenant, "spot")) > 0:
                self.report.append(f"Lost: usage of {tenant} that had been charged {format_nanos(nanos)}.")

    def _remains(self, last: int) -> Iterator[tuple[int, Sequence[Change], bool]]:
        """Yields each record's number, the changes that are left of it, and whether those are all."""
        for number, content in zip(range(1, last + 1), self._contents(last), strict=False):
            body, _ = self._body(number, content)
            if not body:
                yield number, salvage.usable_changes(content), False
            elif (record := self._log.parse(number, body)).number == number:
                yield number, record.changes, True
            else:
                yield number, (), False

    def _is_of_this_log(self, saved: Projection | OldProjection) -> bool:
        if isinstance(saved, OldProjection):
            return saved.match(self._remains(saved.position.number))
        for number, checksum in saved.copied():
            with suppress(DamagedLog):
                return self._log.unwrap(number, self._store.read(name_of(number)))[1] == checksum
        return True
