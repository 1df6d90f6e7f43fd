"""A new release makes its projection beside the running one's, since that takes as long as replaying the whole log.

It works in a folder inside the projection's, so that a repair by either release sets both aside.
"""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from cluster.common.errors import SlotbookError
from cluster.ledger.migrations import OldProjection
from cluster.ledger.projection import Projection, of_other_releases
from cluster.ledger.reader import Reader
from cluster.ledger.schema import Schema
from cluster.ledger.stores import Store

_FILES = "projection-*"


@dataclass(frozen=True)
class NextProjection:
    present: Path
    """The projection that it is to replace is in this folder."""

    @property
    def folder(self) -> Path:
        return self.present / "next"

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Keeps other processes out, since two that fill one projection would count each record twice."""
        try:
            lock = FileLock(self.present.with_suffix(".lock")).acquire(timeout=0)
        except Timeout:
            raise SlotbookError(
                f"Another Slotbook is making {self.folder}. Let it finish, or stop it, which loses none of its work."
            ) from None
        with lock:
            yield

    def prepare(self, store: Store, schema: Schema) -> bool:
        """Brings it up to date, from where any earlier attempt stopped. Returns whether the disk had room for it."""
        if not (old := OldProjection.among(schema, of_other_releases(self.present))):
            shutil.rmtree(self.folder, ignore_errors=True)
            Projection.copy(self.present, self.folder)
        reader = Reader(store, Projection(schema, self.folder))
        with closing(reader.projection.db):
            reader.catch_up(old.position.number if old else 0)  # It may be the only sign of a lost record.
        return reader.projection.is_on_disk

    def adopt(self) -> None:
        """Puts it in the place of the present one, which no ledger may have open."""
        for file in list(self.present.glob(_FILES)):
            file.unlink()
        for file in list(self.folder.glob(_FILES)):
            file.rename(self.present / file.name)
        shutil.rmtree(self.folder, ignore_errors=True)
