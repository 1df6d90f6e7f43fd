"""A checkpoint in the store spares a machine that has no projection from replaying the whole log.

It has one file with the ledger state, which is all that serving needs, and the projection in parts, which can come
afterwards. The state is written last, and says how many parts there are. A checkpoint holds nothing that the log lacks,
so one that is damaged, or is of another version, is passed over.
"""

import logging
import math
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import orjson
import zstandard

from cluster.common.errors import SlotbookError
from cluster.ledger.log import Position
from cluster.ledger.projection import VERSION
from cluster.ledger.schema import Schema
from cluster.ledger.state import LedgerState
from cluster.ledger.stores import LARGE_FILES, Store, read_back

logger = logging.getLogger(__name__)
FOLDER = f"{LARGE_FILES}checkpoints"
SUMMED_FOLDER = f"{LARGE_FILES}summed"
"""The checkpoints here have only the state, as of the last record whose runs have been summed."""
_PART_BYTES = 16 << 20
_UNREADABLE = (zstandard.ZstdError, MemoryError, ValueError, KeyError, TypeError)
"""Damage to the size in a file's header gives a MemoryError."""


class StoredCheckpoint(NamedTuple):
    name: str
    position: Position
    parts: int
    state: LedgerState


@dataclass(frozen=True)
class Checkpoints:
    """These are the checkpoints in one folder of a store."""

    store: Store
    folder: str = FOLDER

    def listed(self) -> list[tuple[int, str]]:
        """Returns the number and the name of each checkpoint that has this version, newest first."""
        names = (name for name in self.store.names(self.folder) if name.endswith(f".{VERSION}"))
        numbered = ((name.removeprefix(f"{self.folder}/").partition("-")[0], name) for name in names)
        return sorted(((int(number), name) for number, name in numbered if number.isdecimal()), reverse=True)

    def readable(self, schema: Schema, after: int = 0) -> Iterator[StoredCheckpoint]:
        """Yields the checkpoints after this record whose state can be read, newest first."""
        for name in (name for number, name in self.listed() if number > after):
            try:
                (*position, parts), *rows = map(orjson.loads, self._read(name).splitlines())
                found = StoredCheckpoint(name, Position(*position), parts, schema.state_of(rows))
            except _UNREADABLE:
                logger.warning("%s/%s cannot be read, so more of the log is replayed.", self.store, name)
            else:
                yield found

    def download(self, checkpoint: StoredCheckpoint, to: Path) -> bool:
        """Writes a checkpoint's projection to a file, and returns whether it was whole."""
        try:
            with to.open("wb") as file:
                for name in _parts(checkpoint.name, checkpoint.parts):
                    file.write(self._read(name))
        except _UNREADABLE:
            logger.warning("%s/%s is not whole, so more of the log is replayed.", self.store, checkpoint.name)
            return False
        return True

    def write(self, position: Position, rows: Iterable[tuple[str, bytes]], history: Path | None) -> Iterator[None]:
        """Adds a checkpoint, in short steps. It keeps the one before, which a start may be reading, and no other."""
        name = f"{self.folder}/{position.number:012}-{secrets.token_hex(4)}.{VERSION}"
        earlier = self._newest(position.number)
        parts = math.ceil(history.stat().st_size / _PART_BYTES) if history else 0
        with self._adding():
            if history:
                with history.open("rb") as file:
                    for part in _parts(name, parts):
                        self._write(part, file.read(_PART_BYTES))
                        yield
            lines = [orjson.dumps([*position, parts])]
            for table, row in rows:
                lines.append(orjson.dumps([table, row.decode()]))
                yield
            self._write(name, b"\n".join(lines))
        self._keep_only(name, *earlier)

    def copy_to(self, target: Store, last: int) -> None:
        """Leaves the target with the newest checkpoint up to the record `last`, unless it has a later one."""
        theirs = Checkpoints(target, self.folder)
        for name in self._newest(last):
            if any(found >= name for _, found in theirs.listed()):
                return
            with theirs._adding():
                for file in sorted((n for n in self.store.names(self.folder) if n.startswith(name)), reverse=True):
                    if (content := self.store.read(file)) is None:
                        return  # Two newer ones have been written meanwhile.
                    target.create(file, content)
            theirs._keep_only(name)

    def _newest(self, last: int) -> list[str]:
        """Returns the name of the newest checkpoint up to this record, if there is one."""
        return [name for number, name in self.listed() if number <= last][:1]

    @contextmanager
    def _adding(self) -> Iterator[None]:
        """Deletes the parts that a crash has left, and after a failure the new ones, which may have filled the disk."""
        whole = [name for _, name in self.listed()]
        self._keep_only(*whole)
        try:
            yield
        except (OSError, SlotbookError):
            self._keep_only(*whole)
            raise

    def _keep_only(self, *names: str) -> None:
        for file in sorted(self.store.names(self.folder)):  # A state goes before its parts.
            if not file.startswith(names):
                self.store.delete(file)

    def _read(self, name: str) -> bytes:
        return zstandard.decompress(self.store.read(name) or b"")

    def _write(self, name: str, content: bytes) -> None:
        self.store.create(name, packed := zstandard.ZstdCompressor(write_checksum=True).compress(content))
        read_back(self.store, name, packed)


def _parts(name: str, count: int) -> Iterator[str]:
    return (f"{name}-{part}" for part in range(count))
