"""A repair makes a damaged log whole again, from what is left of its records and from the projection's copies.

A record that is written anew keeps the checksum by which the next one knows it, so the whole records stay untouched.
"""

import hashlib
import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from cluster.common.errors import SlotbookError
from cluster.common.units import format_time
from cluster.ledger import checkpoints, segments
from cluster.ledger.log import DamagedLog, Log, Position
from cluster.ledger.migrations import OldProjection
from cluster.ledger.packing import pack
from cluster.ledger.projection import Projection
from cluster.ledger.record_files import is_summed, is_whole, previous_of, wrap
from cluster.ledger.records import Change, Event, Record
from cluster.ledger.schema import Schema
from cluster.ledger.segments import TOMBSTONE, block_of, replace_file, segment_name
from cluster.ledger.state import Events, LedgerState
from cluster.ledger.stores import Store, name_of

_UNKNOWN = (
    "What a lost record held is undone. That may be usage, a credit, a booking, a cancellation or the revocation of a "
    "key, so repeat what was done at that time."
)


class Repair(ABC):
    """Constructing a repair reads the log and plans what to do. Only `carry_out` changes anything.

    A subclass supplies the abstract methods, which need to know what the events mean.
    """

    def __init__(self, store: Store, saved: Projection) -> None:
        self.report: list[str] = []
        """The report tells the operator what is recovered and what is lost. It is empty if nothing is damaged."""
        self._schema = schema = saved.schema
        self._store, self._log, self.state = store, Log(store, schema), schema.new_state()
        self._acknowledged = self._log.last_acknowledged()
        self._position = Position()
        self._new: dict[int, bytes] = {}
        self._lost: list[int] = []
        """No copy is left of these records, which follow the last whole one."""
        self._lost_after: datetime | None = None
        self._has_lost = False
        self._packed = segments.listed(store)
        self._damaged_segments = set[range]()
        self._block = lru_cache(2)(self._read_block)
        last_packed = self._packed[-1][-1] if self._packed else 0
        self._last_present = max(last_packed, max((number for number, _ in store.stamps()), default=0))
        if not saved.last_known:  # On a new machine only a checkpoint has the copies.
            for checkpoint in (stored := checkpoints.Checkpoints(store)).readable(schema):
                if saved.load(partial(stored.download, checkpoint)):
                    break
        found = saved.old if saved.old and not saved.position.number else saved
        self._saved: Projection | OldProjection = found
        if not self._is_of_this_log(found):
            self._saved = Projection(schema)
        last = max(self._last_present, self._acknowledged.number, self._saved.position.number)
        for number, content in enumerate(self._contents(last), 1):
            self._take(number, content)
            self.state.take_changes()
            if number == self._saved.position.number and self.report:
                self.report += self.losses(self._saved.restore() or schema.new_state())
        self._report_lost(None)
        damaged = sorted(segment_name(block.start) for block in self._damaged_segments)
        self.report += [f"The damaged segment {name} is written anew." for name in damaged]
        if self._saved is not found and found.position.number > self._position.number:
            self.report.append("The projection is of another, longer log. It is set aside.")
        if self.report:
            self.report += [_UNKNOWN] * self._has_lost
            self.report += [f"To put right after the start: {wrong}." for wrong in self.violations()]

    def carry_out(self, projection: Path, now: datetime) -> list[str]:
        """Writes the repaired records, and returns where the old files are kept.

        If it is interrupted, a new repair goes on from where it stopped.
        """
        for folder in (checkpoints.FOLDER, checkpoints.SUMMED_FOLDER):  # They would bring back what was undone.
            self._store.delete_folder(folder)
        repacked = self._damaged_segments | {block_of(number) for number in self._new}.intersection(self._packed)
        replaced = [
            replace_file(self._store, name_of(number), content)
            for number, content in self._new.items()
            if block_of(number) not in repacked
        ]
        for block in repacked:
            contents = (self._new.get(number) or self._read(number) or b"" for number in block)
            segment = pack(self._log, block, contents, now)
            replaced.append(replace_file(self._store, segment_name(block.start), segment))
        kept = [f"{self._store}/{name}" for name in replaced if name]
        if self._position.number or self._acknowledged.number:
            self._log.note_acknowledged(self._position)
        with suppress(FileNotFoundError):
            kept.append(str(projection.rename(f"{projection}-before-repair-{secrets.token_hex(4)}")))
        return kept

    def _contents(self, last: int) -> Iterator[bytes | None]:
        """Yields the content of each record up to `last`, or None for one that is missing."""
        return map(self._read, range(1, last + 1))

    def _read(self, number: int) -> bytes | None:
        return self._block(block_of(number)).get(number) if number <= self._last_present else None

    def _read_block(self, block: range) -> dict[int, bytes]:
        """Returns what is left of a block's records, in its segment and in loose files."""
        found: dict[int, bytes] = {}
        if (segment := self._store.read(segment_name(block.start))) is not None:
            found = {
                n: content for n, content in zip(block, segments.unpack(segment), strict=False) if is_whole(content)
            }
            if not segments.checked_header(segment):
                self._damaged_segments.add(block)
            if block not in self._damaged_segments or any(map(is_summed, found.values())):
                return found  # A loose record's runs may be in another one's totals.
        number = block.start
        while number < block.stop and number <= self._last_present:
            for content in islice(self._store.read_from(number), block.stop - number):
                if content != TOMBSTONE:
                    found.setdefault(number, content)
                number += 1
            number += 1
        return found

    def _take(self, number: int, content: bytes | None) -> None:
        """Applies one record, and plans to write it anew if it is damaged or must change."""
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
        """Returns a record's body if that is whole, and its checksum if the whole file is."""
        with suppress(DamagedLog):
            body, checksum = self._log.unwrap(number, content)
            return body[:-1], checksum
        if not content:
            return None, None
        known = f"{self._acknowledged.checksum} {self._saved.position.checksum}".encode()
        return _whole_body(content, (content, self._read(number + 1) or b"", known)), None

    def _known_as(self, number: int) -> str | None:
        """Returns the checksum by which the next record knows this one."""
        body, _ = self._body(number + 1, self._read(number + 1))
        return previous_of(body) if body else None

    def _recover(self, number: int, content: bytes | None) -> list[Change]:
        """Returns the changes that can be recovered for a damaged record, and reports them."""
        readable = list(_readable_changes(self._schema, content or b""))
        changes = _usable_changes(self._schema, content)
        if (copy := self._saved.copy_of(number)) is not None:
            changes = changes + [change for change in copy if change not in changes]
            if changes or content is not None or not self.report:
                self.report.append(f"Record {number} is recovered from the projection, except for any usage in it.")
        else:
            if not self._lost:
                self._lost_after = self.state.status.changed_at
            self._lost.append(number)
            if readable and not changes:
                self._list(f"Not used from record {number}, since it may have been altered", readable)
        self._list(f"Recovered from record {number}", changes)
        return changes

    def _fit(self, number: int, change: Change) -> Change:
        """Applies a change, and returns it with the events that it needs and without those that can no longer stand."""
        events = []
        for event in change.events:
            for needed in list(self.prerequisites(event)):
                self._apply(change, needed)
                events.append(needed)
                self.report.append(f"Made again, since record {number} needs it: {self.describe(needed)}.")
            if not self.is_orphan(event) and self._apply(change, event):
                events.append(event)
            else:
                self.report.append(f"Lost from record {number}, with what it refers to: {self.describe(event)}.")
        return change.model_copy(update={"events": tuple(events)})

    def _list(self, heading: str, changes: Sequence[Change]) -> None:
        self.report += [f"{heading}: {self.describe(event)}." for change in changes for event in change.events]

    def _report_lost(self, before: datetime | None) -> None:
        if not self._lost:
            return
        first, last, after = self._lost[0], self._lost[-1], self._lost_after
        which = f"record {first}" if first == last else f"records {first} to {last}"
        times = [f"{word} {format_time(at)}" for word, at in (("after", after), ("before", before)) if at]
        written = f", written {' and '.join(times)}" if times else ""
        self.report.append(f"Lost: {which}{written}, except for what is listed as recovered.")
        self._lost, self._has_lost = [], True

    def _remains(self, last: int) -> Iterator[tuple[int, Sequence[Change], bool]]:
        """Yields each record's number, the changes that are left of it, and whether those are all."""
        for number, content in zip(range(1, last + 1), self._contents(last), strict=False):
            body, _ = self._body(number, content)
            if not body:
                yield number, _usable_changes(self._schema, content), False
            elif (record := self._log.parse(number, body)).number == number:
                yield number, record.changes, True
            else:
                yield number, (), False

    def _is_of_this_log(self, saved: Projection | OldProjection) -> bool:
        if isinstance(saved, OldProjection):
            return saved.match(self._remains(saved.position.number))
        for number, checksum in saved.copied():
            with suppress(DamagedLog):
                return self._log.unwrap(number, self._read(number))[1] == checksum
        return True

    def _apply(self, change: Change, event: Event) -> bool:
        """Applies one event of a change, and returns False if it refers to something that was lost."""
        with suppress(LookupError), self.state.trial(keep=True):
            self.state.apply(change.model_copy(update={"events": (event,)}))
            return True
        return False

    @abstractmethod
    def prerequisites(self, event: Event) -> Events:
        """Yields events that make again what this event relies on, so that its loss takes no whole event with it."""

    @abstractmethod
    def is_orphan(self, event: Event) -> bool:
        """Says whether an event must be dropped, although it would apply, because what it belongs to is lost."""

    @abstractmethod
    def describe(self, event: Any) -> str:
        """Returns a few words about an event for the report."""

    @abstractmethod
    def losses(self, checkpoint: LedgerState) -> Iterator[str]:
        """Yields a line of the report for each thing that the projection's checkpoint has and `state` lacks."""

    @abstractmethod
    def violations(self) -> list[str]:
        """Returns the invariants that the repaired state breaks."""


def _whole_body(content: bytes, witnesses: Collection[bytes]) -> bytes | None:
    """Returns the body of a file whose damage is all around it, provided that one of the witnesses has its checksum."""
    body = content[content.find(b'{"number":') : content.rfind(b"}") + 1]
    checksum = hashlib.sha256(body).hexdigest().encode()
    return body if any(checksum in witness for witness in witnesses) else None


def _usable_changes(schema: Schema, content: bytes | None) -> list[Change]:
    """Returns the complete changes of a file that was cut short, since what is left of it is as it was written.

    A file with any other damage gives none, because a digit in it may have changed.
    """
    if not content or b"\n" in content.partition(b'"changes":[')[2] or content.rstrip(b"\0").endswith(b"]}]}"):
        return []
    return list(_readable_changes(schema, content))


def _readable_changes(schema: Schema, content: bytes) -> Iterator[Change]:
    """Yields the changes at the start of a damaged file that are complete."""
    text, decoder = content.partition(b'"changes":[')[2].decode(errors="replace"), json.JSONDecoder()
    with suppress(ValueError):
        while True:
            end = decoder.raw_decode(text)[1]
            yield schema.change.model_validate_json(text[:end])
            text = text[end + 1 :]
