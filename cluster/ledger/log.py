"""The log is append-only: it has one immutable file for each record, under consecutive numbers.

Old records are packed into segments, which changes nothing for whoever reads them through a `Log`.

A store shows a file only once it is whole, so one that is cut short was damaged later, and never by a crash.
"""

import hashlib
import logging
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import orjson
from pydantic import ValidationError

from cluster.common.errors import SlotbookError, explain
from cluster.ledger import segments
from cluster.ledger.record_files import FORMAT, previous_of, wrap, writer_of
from cluster.ledger.records import Change, Record
from cluster.ledger.schema import Schema
from cluster.ledger.segments import TOMBSTONE, SegmentHeader, block_of, segment_name
from cluster.ledger.stores import Store, name_of

logger = logging.getLogger(__name__)
_LAST = ".last"
"""This file names the last record that was acknowledged, whose deletion would otherwise leave no trace."""
_CURE = (
    "`slotbook ledger restore` puts it back from a backup. Without one, `slotbook ledger repair` recovers what it can."
)


class DamagedLog(SlotbookError):
    """The log cannot be trusted, so nothing may be built on it."""


class AnotherWriter(SlotbookError):
    """Another process has written the record with the next number."""


class Position(NamedTuple):
    """A position is the number and checksum of the last record that was read or written."""

    number: int = 0
    checksum: str | None = None


class Log:
    """A log reads and appends records in a store, and checks that each is whole and follows the one before."""

    def __init__(self, store: Store, schema: Schema, position: Position | None = None) -> None:
        self.store = store
        self._schema = schema
        self.position = position or Position()
        self._writer = secrets.token_hex(8)

    def resume(self, position: Position) -> bool:
        """Returns whether this log has exactly that record. If it has, `replay` continues after it."""
        with suppress(DamagedLog):
            header = segments.peek(self.store, position.number)
            is_summed_past = header and header.is_summed and position.number != block_of(position.number)[-1]
            if not is_summed_past and self.checksum_of(position.number) == position.checksum:
                self.position = position
                return True
        return False

    def last_acknowledged(self) -> Position:
        """Returns the position that the store has noted. It may lag behind the records, but is never ahead."""
        with suppress(SlotbookError):
            return Position(*orjson.loads(self.unwrap(0, self.store.read(_LAST))[0]))
        return Position()

    def note_acknowledged(self, position: Position) -> None:
        self.store.overwrite(_LAST, wrap(orjson.dumps(tuple(position)))[0])

    def checksum_of(self, number: int) -> str:
        """Returns a record's checksum, or raises if the record is missing or damaged."""
        return self.unwrap(number, self.content_of(number))[1]

    def is_overtaken(self) -> bool:
        """Says whether another writer has made the next record."""
        following = self.content_of(self.position.number + 1)
        return following is not None and writer_of(following) != self._writer

    def content_of(self, number: int) -> bytes | None:
        """Returns a record's file, whether it is loose or packed."""
        loose = self.store.read(name_of(number))
        if segments.is_packed(self.store, number):
            return next(self.contents(number), None)
        return None if loose == TOMBSTONE else loose

    def contents(self, number: int, *, to_apply: bool = False) -> Iterator[bytes]:
        """Yields the records' files from this number on, until one is absent."""
        while True:
            block = block_of(number)
            if segments.is_packed(self.store, number):
                segment, header = self._segment(number)
                if to_apply and header.is_summed and number != block.start:
                    raise SlotbookError(f"The runs in record {number} have been summed meanwhile. Start again.")
                yield from islice(segments.unpack(segment), number - block.start, None)
                number = block.stop
                continue
            for content in islice(self.store.read_from(number), block.stop - number):
                if content == TOMBSTONE:
                    break
                yield content
                number += 1
            if number in block and not segments.is_packed(self.store, number):  # It may have been packed meanwhile.
                return

    def whole_segment(self, number: int) -> bytes:
        """Returns the segment that has this record, or raises if it is missing or damaged."""
        return self._segment(number)[0]

    def replay(self, acknowledged: int = 0) -> Iterator[Record]:
        """Yields and checks every record after `position`. The records must reach the number `acknowledged`."""
        return (record for record, _ in self.files(acknowledged))

    def check(self, first: int, last: int) -> Iterator[None]:
        """Checks that these records are whole and follow each other. It yields after each, and parses no event."""
        contents, previous = self.contents(first), None
        for number in range(first, last + 1):
            body, checksum = self.unwrap(number, next(contents, None))
            if number > first and previous_of(body) != previous:
                raise self._damaged(number, "does not follow the record before it")
            previous = checksum
            yield

    def append(self, changes: Sequence[Change]) -> Record:
        """Writes the next record and returns it once it is durable.

        If an earlier append seemed to fail but had in fact arrived, that record is returned instead, with its own
        changes.
        """
        number, previous = self.position.number + 1, self.position.checksum
        record = Record(number=number, previous=previous, writer=self._writer, changes=tuple(changes))
        content, checksum = wrap(record.model_dump_json().encode())
        found: bytes | None = content
        try:
            self.store.create(name_of(number), content)
        except FileExistsError:
            if (found := self.store.read(name_of(number))) is None:
                raise  # A bucket also says so while another write of that name is under way.
        # A name is freed only once its segment exists, so asking after the write leaves no gap.
        if segments.is_packed(self.store, number):
            raise self._another_writer()
        if found is not None and found != content:
            if writer_of(found) != self._writer:
                raise self._another_writer()
            record, checksum = self.take(found), self.unwrap(number, found)[1]
        self.position = Position(number, checksum)
        try:
            self.note_acknowledged(self.position)
        except OSError as error:  # The record is durable, so its changes stand.
            logger.warning("The ledger could not note its last record. %s", explain(error))
        return record

    def parse(self, number: int, body: bytes) -> Record:
        try:
            return self._schema.record.model_validate_json(body)
        except ValidationError:
            raise self._too_new(number) from None  # The record is whole, so some release wrote it like this.

    def unwrap(self, number: int, content: bytes | None) -> tuple[bytes, str]:
        """Returns a file's body, and the checksum by which the next record knows it."""
        if content is None:
            raise self.missing(number)
        first_line, _, body = content.partition(b"\n")
        try:
            header = orjson.loads(first_line)
            if header["format"] > FORMAT:
                raise self._too_new(number)
            checksum = hashlib.sha256(body[:-1]).hexdigest()
            if header["sha256"] != checksum or not body.endswith(b"\n"):
                raise self._damaged(number, "does not match its checksum")
        except (ValueError, KeyError, TypeError):
            raise self._damaged(number, "has no readable header") from None
        return body, header.get("replaces", checksum)

    def files(self, acknowledged: int = 0) -> Iterator[tuple[Record, bytes]]:
        """Does what `replay` does, and gives each record's file too."""
        from_first = self.position.number == 0
        while True:
            for content in self.contents(self.position.number + 1, to_apply=True):
                yield self.take(content), content
            following = self.position.number + 1
            # No log ends with a segment, so the next one may be lost, which leaves a wide gap.
            thorough = from_first or segments.is_packed(self.store, self.position.number)
            if following > acknowledged and not self.store.has_later(following, thorough=thorough):
                return
            if self.content_of(following) is None:  # Otherwise a writer has just added it.
                raise self.missing(following)

    def take(self, content: bytes) -> Record:
        """Checks that a file is the next record, and moves on to it."""
        number = self.position.number + 1
        body, checksum = self.unwrap(number, content)
        record = self.parse(number, body)
        if (record.number, record.previous) != (number, self.position.checksum):
            raise self._damaged(number, "does not follow the record before it")
        self.position = Position(number, checksum)
        return record

    def missing(self, number: int) -> DamagedLog:
        is_first = number == block_of(number).start
        return self._damaged(number, "is missing" + f", and so is its segment, {segment_name(number)}" * is_first)

    def _segment(self, number: int) -> tuple[bytes, SegmentHeader]:
        segment, block = self.store.read(name := segment_name(number)), block_of(number)
        if not segment or not (header := segments.checked_header(segment)):
            which = f"The segment with records {block.start} to {block[-1]} of the ledger"
            raise DamagedLog(f"{which}, {self.store}/{name}, does not match its checksum. {_CURE}")
        if header.format > segments.FORMAT:
            raise self._too_new(number)
        return segment, header

    def _another_writer(self) -> AnotherWriter:
        return AnotherWriter(
            f"Another writer made record {self.position.number + 1} in {self.store}, so this Slotbook has stopped. "
            "Only one may use a ledger."
        )

    def _damaged(self, number: int, how: str) -> DamagedLog:
        return DamagedLog(f"Record {number} of the ledger, {self.store}/{name_of(number)}, {how}. {_CURE}")

    def _too_new(self, number: int) -> SlotbookError:
        return SlotbookError(f"{self.store}/{name_of(number)} was written by a newer Slotbook. Upgrade this one.")
