"""Usage on the gateway's own disk, from a run's end until the ledger has booked it."""

import asyncio
import fcntl
import logging
import os
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path

from pydantic import ValidationError

from cluster import files
from cluster.booking.tallies import Tally, paid_from
from cluster.errors import explain
from cluster.ledger.callers import new_id
from cluster.ledger.records import Run, UsageShipped

logger = logging.getLogger(__name__)

_SYNC_EVERY_S = 0.1
_RUNS_PER_FILE = 100_000
_RUNS_PER_BATCH = 5_000
_MOST_UNSHIPPED = 500_000


@dataclass
class _Segment:
    """One file, locked for as long as a gateway has it. Its name is the journal's name in the ledger."""

    path: Path
    file: FileIO | None = None
    shipped: int = 0
    unshipped: list[Run] = field(default_factory=list)
    adopted: bool = False
    on_disk: bool = True
    since_s: float = field(default_factory=time.monotonic)
    """None of the unshipped runs was added before this."""
    rest_since_s: float = 0
    """The same of those that the batch under way leaves."""


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._segments = [segment for path in sorted(folder.glob("*.jsonl")) if (segment := _adopt(path))]
        self._charges = paid_from(run for segment in self._segments for run in segment.unshipped)
        self._unsummed: list[Run] = []
        """Not yet among the charges: adding them up together takes that work off each request."""
        self._current: _Segment | None = None
        self._unsynced: set[Path] = set()
        self._discard_finished()

    @property
    def unshipped(self) -> int:
        return sum(len(segment.unshipped) for segment in self._segments)

    @property
    def waited_s(self) -> float:
        return max((time.monotonic() - segment.since_s for segment in self._segments if segment.unshipped), default=0)

    @property
    def is_replayed(self) -> bool:
        return not any(segment.adopted for segment in self._segments)

    @property
    def is_on_disk(self) -> bool:
        """False while some usage is only in memory."""
        return all(segment.on_disk for segment in self._segments)

    @property
    def is_behind(self) -> bool:
        return self.unshipped >= _RUNS_PER_BATCH or sum(bool(segment.unshipped) for segment in self._segments) > 1

    @property
    def is_full(self) -> bool:
        return self.unshipped >= _MOST_UNSHIPPED

    def charges(self) -> Counter[Tally]:
        """Of all the runs that the ledger has not booked."""
        self._charges += paid_from(self._unsummed)
        self._unsummed.clear()
        return self._charges.copy()

    def append(self, run: Run) -> None:
        """Never raises: on a full disk the run is kept in memory."""
        segment = self._current or self._begin_segment()
        if not segment.unshipped:
            segment.since_s = time.monotonic()
        segment.unshipped.append(run)
        self._unsummed.append(run)
        line = run.model_dump_json(exclude_defaults=True).encode() + b"\n"
        try:
            if segment.file is None and segment.on_disk:
                self._folder.mkdir(parents=True, exist_ok=True)
                segment.file = _open_locked(segment.path)
                self._unsynced.add(self._folder)
            while line and segment.file and segment.on_disk:  # nothing may follow a torn line
                line = line[segment.file.write(line) :]
            self._unsynced.add(segment.path)
        except OSError as error:
            logger.error("Usage could not be journalled. %s", explain(error))
            segment.on_disk = False
        if segment.shipped + len(segment.unshipped) >= _RUNS_PER_FILE:
            self._current = None

    def next_batch(self) -> UsageShipped | None:
        for segment in self._segments:
            if runs := segment.unshipped[:_RUNS_PER_BATCH]:
                segment.rest_since_s = time.monotonic() if len(runs) == len(segment.unshipped) else segment.since_s
                return UsageShipped(journal=segment.path.stem, first=segment.shipped, runs=tuple(runs))
        return None

    def booked(self, batch: UsageShipped) -> None:
        segment = next(segment for segment in self._segments if segment.path.stem == batch.journal)
        segment.shipped += len(batch.runs)
        segment.since_s = segment.rest_since_s
        self._charges = self.charges() - paid_from(batch.runs)
        del segment.unshipped[: len(batch.runs)]
        if segment is self._current and not segment.on_disk:
            self._current = None  # the ledger can write, so a new file is worth a try
        self._discard_finished()

    async def sync_forever(self) -> None:
        while True:
            await asyncio.sleep(_SYNC_EVERY_S)
            while self._unsynced:
                try:
                    await asyncio.to_thread(files.sync, self._unsynced.pop())
                except FileNotFoundError:
                    pass  # booked and discarded meanwhile
                except OSError as error:
                    logger.error("The usage journal could not be synced. %s", explain(error))

    def _begin_segment(self) -> _Segment:
        self._current = _Segment(self._folder / f"{new_id('journal')}.jsonl")
        self._segments.append(self._current)
        return self._current

    def _discard_finished(self) -> None:
        for segment in [s for s in self._segments if not s.unshipped and s is not self._current]:
            self._segments.remove(segment)
            if segment.file:
                with suppress(OSError), segment.file:  # one that stays is shipped again, and counted once
                    segment.path.unlink()


def _open_locked(path: Path) -> FileIO:
    file = FileIO(path, "a", opener=lambda name, flags: os.open(name, flags, 0o600))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        file.close()
        raise
    return file


def _adopt(path: Path) -> _Segment | None:
    """The file of a gateway that has gone; None while its gateway lives."""
    try:
        segment = _Segment(path, _open_locked(path), adopted=True)
    except BlockingIOError:
        return None
    with suppress(ValidationError):  # a crash can tear the last line
        for line in path.read_bytes().splitlines():
            segment.unshipped.append(Run.model_validate_json(line))
    return segment
