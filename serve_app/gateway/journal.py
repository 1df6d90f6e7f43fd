"""Keeps usage on the gateway's own disk, from a run's end until the ledger has recorded it.

A run's line is appended before the last byte of its answer, synced within 100 ms, and shipped with a later heartbeat.
The space for the line is written before the run is admitted, so a disk that fills up loses nothing that was served.
Each line states its position, by which the ledger recognises a repeat, so shipping a line twice does no harm. A new
gateway takes over and ships the files that an earlier one left.
"""

import asyncio
import fcntl
import logging
import os
import time
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from io import FileIO
from itertools import islice
from pathlib import Path

import orjson

from cluster.booking.usage import debits_of_runs
from cluster.common import files
from cluster.common.chunks import Json
from cluster.common.errors import explain
from cluster.common.ids import new_id
from cluster.common.units import MIB
from cluster.ledger import journal_file
from cluster.protocol.callers import QuotaKey
from cluster.protocol.heartbeat import gateway_name
from cluster.protocol.records import TermsRecord, UsageRecord, UsageShipped

logger = logging.getLogger(__name__)

_SYNC_EVERY_S = 0.1
_RUNS_PER_FILE = 100_000
_RUNS_PER_BATCH = 5_000
_MOST_UNSHIPPED = 500_000
_BYTES_PER_RUN = 2048
"""A line usually takes 400 bytes, and more with long names and many devices."""
_SPARE_BYTES = MIB
"""Bookings are paid for by time, so on a full disk their requests go on until they have used this much."""
_GROW_BY_BYTES = 64 * 1024
_DEFAULTS = {name: declared.default for name, declared in UsageRecord.model_fields.items()}


def encode_line(position: int, run: Json) -> bytes:
    """Encodes the fields of a `UsageRecord`, id first, in the format that `cluster.ledger.journal_file` reads."""
    given = {name: value for name, value in run.items() if value != _DEFAULTS[name]}
    fields = b'%b,"position":%d' % (orjson.dumps(given, _fields_of, orjson.OPT_UTC_Z)[:-1], position)
    return b'%b,"crc32":%d}\n' % (fields, zlib.crc32(fields))


def _fields_of(terms: TermsRecord) -> Json:
    return terms.model_dump(exclude_defaults=True)


@dataclass
class _Segment:
    """One of the journal's files, which is locked for as long as a gateway has it. The ledger knows it by its name."""

    path: Path
    file: FileIO | None = None
    unshipped: dict[int, Json] = field(default_factory=dict)
    """The runs' fields are keyed by their lines' positions. Damage leaves gaps between these."""
    lines: int = 0
    used_bytes: int = 0
    size_bytes: int = 0
    """The file's size, with the padding that reserves space beyond the used bytes."""
    adopted: bool = False
    """An earlier gateway wrote the file."""
    on_disk: bool = True
    """No write to the file has failed. After one has, some of its runs are only in memory."""
    since_s: float = field(default_factory=time.monotonic)
    """None of the unshipped runs was added before this time."""
    rest_since_s: float = 0
    """The value that `since_s` takes once the ledger has acknowledged the batch that is being shipped."""

    @property
    def free_bytes(self) -> int:
        return self.size_bytes - self.used_bytes

    def write(self, offset: int, content: bytes) -> None:
        if self.file is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.file = _open_locked(self.path)
        self.file.seek(offset)
        while content:
            written = self.file.write(content)
            content, offset = content[written:], offset + written
            self.size_bytes = max(self.size_bytes, offset)


class Journal:
    """Keeps the files in one folder: the one that is being written, and those that still have runs to ship."""

    def __init__(self, folder: Path, number: int = 0, count: int = 1) -> None:
        """A node's `count` gateways share the folder, and each file has the `number` of the one that wrote it."""
        self._folder, self._number, self._count = folder, number, count
        self._segments: list[_Segment] = []
        self._damage = {path: journal_file.damage_message(path) for path in self._files(journal_file.DAMAGED_SUFFIX)}
        """What is wrong with each damaged file. It is reported until the operator takes the file away."""
        self._charges: Counter[QuotaKey] = Counter()
        self._unsummed: list[Json] = []
        """These runs are not yet among the charges. Checking and adding them together takes that off each request."""
        self._tallies: dict[tuple[object, ...], UsageRecord] = {}
        self._current: _Segment | None = None
        self._unsynced: set[Path] = set()
        self._disk_fault: str | None = None
        self.adopt_abandoned()

    def adopt_abandoned(self) -> None:
        """Takes over the files that no living gateway has."""
        for path in sorted(self._files(journal_file.SUFFIX) - {s.path for s in self._segments}):
            self._adopt(path)
        self._discard_finished()

    @property
    def unshipped(self) -> int:
        return len(self._tallies) + sum([len(segment.unshipped) for segment in self._segments])

    @property
    def waited_s(self) -> float:
        """No unshipped run has waited longer than this."""
        return max((time.monotonic() - segment.since_s for segment in self._segments if segment.unshipped), default=0)

    @property
    def is_replayed(self) -> bool:
        """All the usage that earlier gateways left has been shipped."""
        return not any(segment.adopted for segment in self._segments)

    @property
    def is_on_disk(self) -> bool:
        """No usage is kept only in memory."""
        return all(segment.on_disk for segment in self._segments)

    @property
    def is_behind(self) -> bool:
        """A full batch or several files are waiting, so the next heartbeat should ship without delay."""
        return self.unshipped >= _RUNS_PER_BATCH or sum(bool(segment.unshipped) for segment in self._segments) > 1

    @property
    def is_full(self) -> bool:
        return self.unshipped >= _MOST_UNSHIPPED

    @property
    def is_writable(self) -> bool:
        return self.is_on_disk and not (self.is_full or self._disk_fault)

    def faults(self) -> tuple[str, ...]:
        """Returns the messages for the operator about a disk that fails, and about damaged files."""
        damage = (fault for path, fault in self._damage.items() if os.path.lexists(path))
        return tuple(filter(None, (self._disk_fault, *damage)))

    def reserve(self, runs: int, *, booked: bool) -> bool:
        """Reserves disk space for the lines of that many runs, and returns whether they may be served."""
        if self.is_full or not self.is_on_disk:
            return False
        needed_bytes = runs * _BYTES_PER_RUN
        return self._grow(needed_bytes + _SPARE_BYTES).free_bytes >= needed_bytes + (0 if booked else _SPARE_BYTES)

    def charges(self) -> Counter[QuotaKey]:
        """Returns what the runs that the ledger has not yet recorded have spent of each balance and budget."""
        self._charges += debits_of_runs(map(UsageRecord.model_validate, self._unsummed))
        self._unsummed.clear()
        return self._charges.copy()

    def append(self, run: Json) -> None:
        """Adds the fields of a `UsageRecord`. If the disk fails in spite of the reserved space, they stay in memory."""
        segment = self._current or self._begin_segment()
        if not segment.unshipped:
            segment.since_s = time.monotonic()
        line = encode_line(segment.lines, run)
        segment.unshipped[segment.lines] = run
        segment.lines += 1
        self._unsummed.append(run)
        try:
            segment.write(segment.used_bytes, line)
        except OSError as error:
            logger.error("Usage could not be journalled. %s", explain(error))
            segment.on_disk = False
        else:
            self._unsynced |= {segment.path} if segment.used_bytes else {segment.path, self._folder}
            segment.used_bytes += len(line)

    def tally(self, run: UsageRecord) -> None:
        """Counts a run that nobody answered. All that are alike become one line, when the next batch is shipped."""
        assert run.terms is not None
        alike = (run.key, run.outcome, run.terms.booking, run.terms.overflow, run.terms.miss)
        if (earlier := self._tallies.get(alike)) and earlier.terms:
            largest = max(earlier.terms, run.terms, key=lambda terms: terms.prompt_tokens)
            terms = largest.model_copy(update={"requests": earlier.requests + 1})
            run = earlier.model_copy(update={"terms": terms, "missed_ms": earlier.missed_ms + run.missed_ms})
        self._tallies[alike] = run

    def next_batch(self) -> UsageShipped | None:
        """Returns the oldest unshipped runs that have consecutive positions. They stay until `acknowledge`."""
        while self._tallies:
            self.append(dict(self._tallies.popitem()[1]))
        for segment in self._segments:
            if (first := next(iter(segment.unshipped), None)) is not None:
                numbered = enumerate(islice(segment.unshipped.items(), _RUNS_PER_BATCH), first)
                runs = tuple(run for expected, (position, run) in numbered if position == expected)
                segment.rest_since_s = time.monotonic() if len(runs) == len(segment.unshipped) else segment.since_s
                return UsageShipped.model_validate({"journal": segment.path.stem, "first": first, "runs": runs})
        return None

    def acknowledge(self, batch: UsageShipped) -> None:
        """Forgets a batch that the ledger has recorded."""
        segment = next(segment for segment in self._segments if segment.path.stem == batch.journal)
        segment.since_s = segment.rest_since_s
        self._charges = self.charges() - debits_of_runs(batch.runs)
        for position in range(batch.first, batch.first + len(batch.runs)):
            del segment.unshipped[position]
        if segment is self._current and not segment.on_disk:
            self._current = None  # The ledger can write, so a new file is worth a try.
        self._discard_finished()

    async def sync_forever(self) -> None:
        while True:
            await asyncio.sleep(_SYNC_EVERY_S)
            if self._disk_fault and self._current:  # The fault must clear even if no request comes.
                self._grow(max(_SPARE_BYTES, self._current.free_bytes + 1))
            while self._unsynced:
                try:
                    await asyncio.to_thread(files.sync, self._unsynced.pop())
                except FileNotFoundError:
                    pass  # The file was shipped and discarded meanwhile.
                except OSError as error:
                    logger.error("The usage journal could not be synced. %s", explain(error))

    def close(self) -> None:
        """Unlocks the files, so that the next gateway can take them over."""
        for file in filter(None, (segment.file for segment in self._segments)):
            file.close()

    def _files(self, suffix: str) -> set[Path]:
        """The ledger frees a dead gateway's leases once its own successor reports, so no other may take its usage."""
        numbers = {path: path.stem.partition("+")[2] for path in self._folder.glob(f"*{suffix}")}
        return {path for path, n in numbers.items() if (int(n) if n.isdecimal() else 0) % self._count == self._number}

    def _grow(self, free_bytes: int) -> _Segment:
        """Returns the current segment, with that much free space if the disk has it."""
        segment = self._current or self._begin_segment()
        try:
            if segment.lines >= _RUNS_PER_FILE and not self._disk_fault:
                segment = self._rotate(free_bytes)
            if segment.free_bytes < free_bytes:
                missing_bytes = free_bytes - segment.free_bytes + _GROW_BY_BYTES
                segment.write(segment.size_bytes, journal_file.PADDING * missing_bytes)
                self._disk_fault = None
        except OSError as error:
            self._disk_fault = f"Usage cannot be recorded in {self._folder}, so requests are refused. {explain(error)}"
        return segment

    def _rotate(self, free_bytes: int) -> _Segment:
        """Starts a new file. The old one stays in use unless the new one has space for the runs in flight."""
        old, new = self._current, self._begin_segment()
        try:
            new.write(0, journal_file.PADDING * free_bytes)
        except OSError:
            self._current = old
            raise
        finally:
            self._discard_finished()
        return new

    def _begin_segment(self) -> _Segment:
        self._current = _Segment(self._folder / f"{gateway_name(new_id('journal'), self._number)}{journal_file.SUFFIX}")
        self._segments.append(self._current)
        return self._current

    def _adopt(self, path: Path) -> None:
        """Takes over the file of a gateway that has gone."""
        try:
            file = _open_locked(path)
            runs, is_damaged = journal_file.decode(path.read_bytes())
        except BlockingIOError:
            return  # The file's gateway is still alive.
        except OSError as error:
            self._damage[path] = journal_file.unreadable_message(error)
            return
        unshipped = {position: dict(run) for position, run in runs.items()}
        self._segments.append(_Segment(path, file, unshipped, adopted=True))
        self._unsummed += unshipped.values()
        if is_damaged:
            logger.error("%s", message := journal_file.damage_message(path))
            self._damage |= dict.fromkeys((path, path.with_suffix(journal_file.DAMAGED_SUFFIX)), message)

    def _discard_finished(self) -> None:
        """Deletes the files that have been shipped. A damaged one is renamed instead, so that its bytes are kept."""
        for segment in [s for s in self._segments if not s.unshipped and s is not self._current]:
            self._segments.remove(segment)
            if segment.file:
                with suppress(OSError), segment.file:  # A file that stays is shipped again, and counted once.
                    if segment.path in self._damage:
                        segment.path.rename(segment.path.with_suffix(journal_file.DAMAGED_SUFFIX))
                    else:
                        segment.path.unlink()


def _open_locked(path: Path) -> FileIO:
    file = FileIO(path, "r+", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o600))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        file.close()
        raise
    return file
