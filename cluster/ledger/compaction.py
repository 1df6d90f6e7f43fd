"""Compaction keeps the log small, and a start short. It works beside the writer, and never on the newest records.

It writes checkpoints, packs records into segments, deletes their loose files, and with a retention sums old runs. What
is left to do is read from the store each time, and the log is whole after every write, so it may die at any point.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from datetime import datetime
from itertools import islice

from cluster.common.errors import SlotbookError
from cluster.config.schema import LedgerConfig
from cluster.ledger import segments
from cluster.ledger.checkpoints import SUMMED_FOLDER, Checkpoints
from cluster.ledger.log import Log, Position
from cluster.ledger.packing import Packer
from cluster.ledger.projection import Projection, saved_rows
from cluster.ledger.reader import Reader
from cluster.ledger.record_files import is_same, wrap, writer_of
from cluster.ledger.records import Record
from cluster.ledger.segments import TOMBSTONE, block_of, segment_name
from cluster.ledger.state import LedgerState
from cluster.ledger.stores import name_of

Summer = Callable[[Iterable[Record]], Iterator[Iterable[Record]]]
"""A summer puts totals in place of single runs. After each record it yields those that it has finished, often none."""


class Compactor:
    def __init__(self, reader: Reader, summers: Sequence[Summer]) -> None:
        """The summers are tried in order, until one's records have exactly the effect of the originals."""
        self._reader, self._summers = reader, summers
        self._store, self._schema = reader.log.store, reader.projection.schema
        self._log = Log(self._store, self._schema)
        self.checkpointed = self.swept = self.summed = 0
        """The newest checkpoint, the last deleted file and the last summed segment end at these numbers."""

    def work(self, config: LedgerConfig, now: datetime) -> Iterator[None]:
        """Does all that is due, in short steps. Damage stops it, so that nothing near it is deleted."""
        if self._reader.log.is_overtaken():
            return  # An idle ledger is not fenced out until it next writes.
        self._store.delete_folder(segments.STAGING)
        loose = set[int]()
        for number, stamp in self._store.stamps():
            if not stamp.startswith(f"{len(TOMBSTONE)} "):
                loose.add(block_of(number).start)
            yield
        self.swept = min(loose, default=1) - 1
        for block in map(block_of, sorted(loose)):
            if block.stop > self._reader.log.position.number:
                break
            if not segments.is_packed(self._store, block.start):
                yield from self._pack(block, now)
                yield from self._checkpoint()  # Packing the log of an earlier release may take days.
            header = segments.peek(self._store, block.start)
            # A clock that was far ahead at the packing must not keep the files for that long.
            if not header or abs(now - header.packed_at) >= config.delete_delay:
                yield from sweep(self._log, block)
                loose.remove(block.start)
                self.swept = min(loose, default=block.stop) - 1
        yield from self._checkpoint()  # It comes late, since it may fail for want of the space that packing frees.
        self._require_segments()
        if config.keep_runs_for is not None:
            yield from self._sum(now - config.keep_runs_for, now)

    def _require_segments(self) -> None:
        """Raises if a segment has been deleted, while a backup may still have it."""
        listed = {block.start for block in segments.listed(self._store)}
        for first in range(1, self.swept, segments.SIZE):
            if first not in listed:
                self._log.checksum_of(first)

    def _checkpoint(self) -> Iterator[None]:
        """Writes one in each block, so that a start replays at most that block."""
        checkpoints, projection = Checkpoints(self._store), self._reader.projection
        last = projection.position.number
        self.checkpointed = max((number for number, _ in checkpoints.listed() if number <= last), default=0)
        if last > segments.SIZE and self.checkpointed < block_of(last).start and projection.is_on_disk:
            with projection.snapshot() as (file, position, db):
                yield from checkpoints.write(position, saved_rows(db), file)
            self.checkpointed = position.number

    def _pack(self, block: range, now: datetime) -> Iterator[None]:
        yield from self._log.check(block.start, block.stop)
        packer = Packer(self._log, block)
        for content in islice(self._log.contents(block.start), len(block)):
            packer.add(content)
            yield
        segment = packer.finish(now)
        for packed, content in zip(segments.unpack(segment), self._log.contents(block.start), strict=False):
            if content != packed:
                raise SlotbookError(f"Records {block.start} to {block[-1]} read differently each time.")
            yield
        segments.install(self._store, segment_name(block.start), segment)

    def _sum(self, before: datetime, now: datetime) -> Iterator[None]:
        """Sums the runs in each segment that is old enough, following the state as it was at the time."""
        checkpoints = Checkpoints(self._store, SUMMED_FOLDER)
        self.summed = max((number for number, _ in checkpoints.listed()), default=0)
        if not self._is_due(self.summed + 1, before):
            return
        found = (saved for saved in checkpoints.readable(self._schema) if self._log.resume(saved.position))
        position, state = next(((c.position, c.state) for c in found), (Position(), self._schema.new_state()))
        while header := self._is_due(position.number + 1, before):
            if header.is_summed:  # The checkpoint is behind, after a crash or an upgrade.
                position, _ = yield from self._replay(
                    segments.unpack(self._log.whole_segment(position.number + 1)), position, state
                )
            else:
                position = yield from self._sum_segment(position, state, now)
            if not header.is_summed or not self._is_due(position.number + 1, before):
                yield from checkpoints.write(position, state.rows(), None)
            self.summed = position.number

    def _is_due(self, number: int, before: datetime) -> segments.SegmentHeader | None:
        header = segments.peek(self._store, number) if number <= self.swept else None
        return header if header and (header.is_summed or header.changed_at < before) else None

    def _sum_segment(self, start: Position, state: LedgerState, now: datetime) -> Generator[None, None, Position]:
        """Replaces the segment after `start`, and moves the state on to its end."""
        block, rows = block_of(start.number + 1), []
        for row in state.rows():
            rows.append(row)
            yield
        files = self._log.whole_segment(block.start)
        expected = yield from self._replay(segments.unpack(files), start, state)
        for summer in self._summers:
            summed = yield from self._summed(files, start, summer, now)
            other = self._schema.state_of(rows)
            found = yield from self._replay(segments.unpack(summed), start, other)
            if found == expected and not state.differences(other):
                segments.install(self._store, segment_name(block.start), summed)
                return expected[0]
        raise SlotbookError(
            f"Summing records {block.start} to {block[-1]} would change a total, so they stay as they are."
        )

    def _summed(self, segment: bytes, start: Position, summer: Summer, now: datetime) -> Generator[None, None, bytes]:
        """Returns a segment with its runs summed. A record that has none stays the same, byte for byte."""
        ahead, log = (Log(self._store, self._schema, start) for _ in range(2))
        packer, originals = Packer(log, block_of(start.number + 1)), segments.unpack(segment)
        for finished in summer(map(ahead.take, segments.unpack(segment))):
            for record, content in zip(finished, originals, strict=False):
                if record != log.take(content):
                    content, _ = wrap(record.model_dump_json().encode(), log.position.checksum, is_summed=True)
                packer.add(content)
                yield
            yield
        return packer.finish(now)

    def _replay(
        self, contents: Iterable[bytes], start: Position, state: LedgerState
    ) -> Generator[None, None, tuple[Position, dict[str, int]]]:
        """Applies one segment to a state, and returns its end, and a digest of all that it adds to any projection."""
        log, projection = Log(self._store, self._schema, start), Projection(self._schema)
        for record in map(log.take, contents):
            for change in record.changes:
                state.apply(change)
            projection.fold(record, log.position, state.take_changes())
            yield
        return log.position, projection.digests()


def sweep(log: Log, block: range) -> Iterator[None]:
    """Deletes the loose files of a block whose segment is whole, and keeps aside any that differs from it.

    A writer that was replaced would next write where its successor began, so that name stays taken.
    """
    store = log.store
    yield from log.check(block.start, block[-1])
    writer, openings = writer_of(log.content_of(block.start - 1) or b"") if block.start > 1 else None, []
    for number, packed in zip(block, segments.unpack(log.whole_segment(block.start)), strict=True):
        is_opening, writer = writer_of(packed) != writer, writer_of(packed)
        loose = store.read(name := name_of(number))
        if loose is not None and loose != TOMBSTONE and not is_same(loose, packed):
            segments.keep_damaged(store, name)
        if is_opening and loose != TOMBSTONE:
            openings.append(name)
        elif not is_opening and loose is not None:
            store.delete(name)
        yield
    for name in openings:  # These come last, since on a full disk only the deletions make room for them.
        segments.install(store, name, TOMBSTONE)
        yield
