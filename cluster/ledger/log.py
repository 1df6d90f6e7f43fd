"""The log is append-only: it has one immutable file for each record, under consecutive numbers.

A file is two lines of JSON: a header with the format and the SHA-256 of the second line, and then the record. A store
shows a file only once it is whole, so one that is cut short was damaged later, and never by a crash.
"""

import hashlib
import logging
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import orjson
from pydantic import ValidationError

from cluster.common.errors import SlotbookError, explain
from cluster.ledger.records import Change, Record
from cluster.ledger.schema import Schema
from cluster.ledger.stores import Store, name_of

logger = logging.getLogger(__name__)
FORMAT = 1
DAMAGED_SUFFIX = ".damaged"
_LAST = ".last"
"""This file names the last record that was acknowledged, whose deletion would otherwise leave no trace."""
_PREVIOUS = re.compile(rb'"previous": ?(?:"(\w+)"|null)')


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

    def __init__(self, store: Store, schema: Schema) -> None:
        self.store = store
        self._schema = schema
        self.position = Position()
        self._writer = secrets.token_hex(8)

    def resume(self, position: Position) -> bool:
        """Returns whether this log has exactly that record. If it has, `replay` continues after it."""
        with suppress(DamagedLog):
            if self.checksum_of(position.number) == position.checksum:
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
        return self.unwrap(number, self.store.read(name_of(number)))[1]

    def replay(self, acknowledged: int = 0) -> Iterator[Record]:
        """Yields and checks every record after `position`. The records must reach the number `acknowledged`."""
        return (record for record, _ in self._files(acknowledged))

    def copy_to(self, target: Store) -> int:
        """Gives `target` each record that it lacks or has in damaged form, and returns how many those were."""
        copied = 0
        for record, content in self._files():
            name = name_of(record.number)
            if (found := target.read(name)) == content:
                continue
            if found is None:
                target.create(name, content)
            else:
                with suppress(DamagedLog):
                    self.unwrap(record.number, found)
                    raise SlotbookError(
                        f"{target} holds another ledger: its record {record.number} is whole, and differs, as it "
                        "does after a repair. Move it out of the way, or name another place."
                    )
                replace_record(target, record.number, content)
            copied += 1
        if (copy := Log(target, self._schema)).last_acknowledged().number < self.position.number:
            copy.note_acknowledged(self.position)
        return copied

    def check(self, first: int, last: int) -> Iterator[None]:
        """Checks that these records are whole and follow each other. It yields after each, and parses no event."""
        contents, previous = self.store.read_from(first), None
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
        try:
            self.store.create(name_of(number), content)
        except FileExistsError:
            if (found := self.store.read(name_of(number))) is None:
                raise  # A bucket also says so while another write of that name is under way.
            if found != content:
                record = self._take_own(found)
                checksum = self.unwrap(number, found)[1]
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
            raise self._damaged(number, "is missing")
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

    def _files(self, acknowledged: int = 0) -> Iterator[tuple[Record, bytes]]:
        from_first = self.position.number == 0
        while True:
            for content in self.store.read_from(self.position.number + 1):
                yield self._take(content), content
            following = self.position.number + 1
            if following > acknowledged and not self.store.has_later(following, thorough=from_first):
                return
            if self.store.read(name_of(following)) is None:  # Otherwise a writer has just added it.
                raise self._damaged(following, "is missing")

    def _take_own(self, content: bytes) -> Record:
        if b'"writer":"%b"' % self._writer.encode() not in content[:400]:
            raise AnotherWriter(
                f"Another writer made record {self.position.number + 1} in {self.store}, so this Slotbook has "
                "stopped. Only one may use a ledger."
            )
        return self._take(content)

    def _take(self, content: bytes) -> Record:
        number = self.position.number + 1
        body, checksum = self.unwrap(number, content)
        record = self.parse(number, body)
        if (record.number, record.previous) != (number, self.position.checksum):
            raise self._damaged(number, "does not follow the record before it")
        self.position = Position(number, checksum)
        return record

    def _damaged(self, number: int, how: str) -> DamagedLog:
        return DamagedLog(
            f"Record {number} of the ledger, {self.store}/{name_of(number)}, {how}. `slotbook ledger restore` "
            "puts it back from a backup. Without one, `slotbook ledger repair` recovers what it can."
        )

    def _too_new(self, number: int) -> SlotbookError:
        return SlotbookError(f"{self.store}/{name_of(number)} was written by a newer Slotbook. Upgrade this one.")


def wrap(body: bytes, known_as: str | None = None) -> tuple[bytes, str]:
    """Returns a file's content and its checksum. A repaired record keeps the one by which the next record knows it."""
    header = {"format": FORMAT, "sha256": (checksum := hashlib.sha256(body).hexdigest())}
    if known_as and known_as != checksum:
        header["replaces"] = checksum = known_as
    return b"%b\n%b\n" % (orjson.dumps(header), body), checksum


def previous_of(body: bytes) -> str | None:
    """Finds the `previous` field of a record without parsing the rest."""
    found = _PREVIOUS.search(body)
    return found[1].decode() if found and found[1] else None


def replace_record(store: Store, number: int, content: bytes) -> str:
    """Replaces a record so that it is never absent, and returns the name under which its old bytes are kept."""
    name = name_of(number)
    unique = f"{name}.{secrets.token_hex(4)}"
    store.create(kept := f"{unique}{DAMAGED_SUFFIX}", store.read(name) or b"")
    store.create(staged := f"{unique}.new", content)
    store.rename(staged, name)
    return kept
