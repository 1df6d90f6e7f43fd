"""The append-only log: one immutable file per record, under consecutive numbers.

A file is two lines of JSON: a header with the format and the SHA-256 of the second line, then the record.
"""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import orjson
from pydantic import ValidationError

from cluster import files
from cluster.errors import SlotbookError
from cluster.ledger.records import Change, Record

logger = logging.getLogger(__name__)

FORMAT = 1

_SUFFIX = ".record"


class DamagedLog(SlotbookError):
    """The log cannot be trusted, so nothing may be built on it."""


class AnotherWriter(SlotbookError):
    """Someone else took the next number."""


class Log:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.last_number = 0
        self.last_checksum: str | None = None
        self.has_torn_tail = False

    def replay(self) -> Iterator[Record]:
        """Every record from the first, each checked. `append` continues from the last one read."""
        self.last_number, self.last_checksum = 0, None
        stems = (path.stem for path in self._folder.glob(f"*{_SUFFIX}"))
        highest = max((int(stem) for stem in stems if stem.isdecimal()), default=0)
        for number in range(1, highest + 1):
            if not self._path(number).exists():
                raise self._damaged(number, "is missing")
            content = self._path(number).read_bytes()
            if number == highest and _is_torn(content):
                self.has_torn_tail = True
                return
            record, checksum = self._decode(number, content)
            self.last_number, self.last_checksum = number, checksum
            yield record

    def set_aside_torn_tail(self) -> None:
        """For the writer, after `replay`. A record that was never whole was never acknowledged."""
        if self.has_torn_tail:
            path = self._path(self.last_number + 1)
            logger.warning("Dropped the torn last record %s.", path)
            path.replace(path.with_suffix(".torn"))

    def append(self, changes: Sequence[Change]) -> Record:
        """Durable once it returns."""
        record = Record(number=self.last_number + 1, previous=self.last_checksum, changes=tuple(changes))
        body = record.model_dump_json().encode()
        checksum = hashlib.sha256(body).hexdigest()
        content = b"%b\n%b\n" % (orjson.dumps({"format": FORMAT, "sha256": checksum}), body)
        path = self._path(record.number)
        try:
            files.create(path, content)
        except FileExistsError:
            if path.read_bytes() != content:
                raise AnotherWriter(
                    f"Another writer made {path}, so this ledger accepts no more changes. Stop the other "
                    "Slotbook that uses this log, then start this one again."
                ) from None
        self.last_number, self.last_checksum = record.number, checksum
        return record

    def _decode(self, number: int, content: bytes) -> tuple[Record, str]:
        first_line, _, rest = content.partition(b"\n")
        try:
            header = orjson.loads(first_line)
            if header["format"] > FORMAT:
                raise self._too_new(number)
            checksum = hashlib.sha256(rest[:-1]).hexdigest()
            if header["sha256"] != checksum or not rest.endswith(b"\n"):
                raise self._damaged(number, "does not match its checksum")
        except (ValueError, KeyError, TypeError):
            raise self._damaged(number, "has no readable header") from None
        try:
            record = Record.model_validate_json(rest)
        except ValidationError:
            raise self._too_new(number) from None  # it is whole, so it is as some release wrote it
        if (record.number, record.previous) != (number, self.last_checksum):
            raise self._damaged(number, "does not follow the record before it")
        return record, checksum

    def _damaged(self, number: int, how: str) -> DamagedLog:
        return DamagedLog(
            f"Record {number} of the ledger, {self._path(number)}, {how}. Restore it from a backup; "
            "Slotbook has changed nothing."
        )

    def _too_new(self, number: int) -> SlotbookError:
        return SlotbookError(f"{self._path(number)} was written by a newer Slotbook. Upgrade this one.")

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:012}{_SUFFIX}"


def _is_torn(content: bytes) -> bool:
    """Cut short, as opposed to altered."""
    header, newline, body = content.partition(b"\n")
    if not body:
        return not newline or b'"changes"' not in header
    return not body.endswith(b"\n") and hashlib.sha256(body[:-1]).hexdigest().encode() not in header
