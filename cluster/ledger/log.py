"""The append-only log: one immutable file per record, under consecutive numbers.

A file is two lines of JSON: a header with the format and the SHA-256 of the second line, then the record.
"""

import hashlib
import logging
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import orjson
from pydantic import ValidationError

from cluster.errors import SlotbookError
from cluster.ledger.records import Change, Record
from cluster.ledger.stores import Store, name_of

logger = logging.getLogger(__name__)

FORMAT = 1


class DamagedLog(SlotbookError):
    """The log cannot be trusted, so nothing may be built on it."""


class AnotherWriter(SlotbookError):
    """Someone else took the next number."""


class Position(NamedTuple):
    """Of the last record read or written."""

    number: int = 0
    checksum: str | None = None


class Log:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.position = Position()
        self.has_torn_tail = False
        self._writer = secrets.token_hex(8)

    def resume(self, position: Position) -> bool:
        """Whether this log has that very record. If so, `replay` continues after it."""
        try:
            _, checksum = self._unwrap(position.number, self.store.read(name_of(position.number)))
        except DamagedLog:
            return False
        if checksum == position.checksum:
            self.position = position
        return checksum == position.checksum

    def replay(self) -> Iterator[Record]:
        """Every record after `position`, each checked."""
        return (record for record, _ in self._files())

    def copy_to(self, target: Store) -> int:
        """Gives `target` each record that it lacks or has in damaged form. Returns how many."""
        copied = 0
        for record, content in self._files():
            name = name_of(record.number)
            if (found := target.read(name)) == content:
                continue
            if found is not None:
                with suppress(DamagedLog):
                    self._unwrap(record.number, found)
                    raise SlotbookError(
                        f"{target} holds another ledger: its record {record.number} is whole, and differs. Move it "
                        "out of the way, or name another place."
                    )
                target.rename(name, f"{name}.damaged")
            target.create(name, content)
            copied += 1
        return copied

    def audit(self, position: Position) -> Iterator[None]:
        """Checks the records up to `position` without reading their events, newest first, one for each step."""
        last, expected = position
        for number in range(last, 0, -1):
            body, checksum = self._unwrap(number, self.store.read(name_of(number)))
            if checksum != expected:
                raise self._damaged(number, "is not the one that the record after it follows")
            expected = orjson.loads(body)["previous"]
            yield

    def set_aside_torn_tail(self) -> None:
        """For the writer, after `replay`. A record that was never whole was never acknowledged."""
        if self.has_torn_tail:
            name = name_of(self.position.number + 1)
            logger.warning("Dropped the torn last record %s/%s.", self.store, name)
            self.store.rename(name, f"{name.partition('.')[0]}.torn")
            self.has_torn_tail = False

    def append(self, changes: Sequence[Change]) -> Record:
        """The next record, now durable. It has other changes if an earlier append that failed had in fact arrived."""
        number, previous = self.position.number + 1, self.position.checksum
        record = Record(number=number, previous=previous, writer=self._writer, changes=tuple(changes))
        body = record.model_dump_json().encode()
        checksum = hashlib.sha256(body).hexdigest()
        content = b"%b\n%b\n" % (orjson.dumps({"format": FORMAT, "sha256": checksum}), body)
        try:
            self.store.create(name_of(number), content)
        except FileExistsError:
            if (found := self.store.read(name_of(number))) is None:
                raise  # a bucket says so too while another write of that name is under way
            if found != content:
                return self._take_own(found)
        self.position = Position(number, checksum)
        return record

    def _files(self) -> Iterator[tuple[Record, bytes]]:
        from_first, self.has_torn_tail = self.position.number == 0, False
        while True:
            for content in self.store.read_from(self.position.number + 1):
                if _is_torn(content) and not self.store.has_later(self.position.number + 1, thorough=from_first):
                    self.has_torn_tail = True
                    return
                yield self._take(content), content
            following = self.position.number + 1
            if not self.store.has_later(following, thorough=from_first):
                return
            if self.store.read(name_of(following)) is None:  # else a writer has just gone on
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
        body, checksum = self._unwrap(number, content)
        try:
            record = Record.model_validate_json(body)
        except ValidationError:
            raise self._too_new(number) from None  # it is whole, so it is as some release wrote it
        if (record.number, record.previous) != (number, self.position.checksum):
            raise self._damaged(number, "does not follow the record before it")
        self.position = Position(number, checksum)
        return record

    def _unwrap(self, number: int, content: bytes | None) -> tuple[bytes, str]:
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
        return body, checksum

    def _damaged(self, number: int, how: str) -> DamagedLog:
        return DamagedLog(
            f"Record {number} of the ledger, {self.store}/{name_of(number)}, {how}. `slotbook ledger restore` "
            "puts it back from a backup."
        )

    def _too_new(self, number: int) -> SlotbookError:
        return SlotbookError(f"{self.store}/{name_of(number)} was written by a newer Slotbook. Upgrade this one.")


def _is_torn(content: bytes) -> bool:
    """Cut short, as opposed to altered."""
    header, newline, body = content.partition(b"\n")
    if not body:
        return not newline or b'"changes"' not in header
    return not body.endswith(b"\n") and hashlib.sha256(body[:-1]).hexdigest().encode() not in header
