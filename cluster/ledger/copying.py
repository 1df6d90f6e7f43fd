"""Copies a log to another store, for a backup or a restore, while it is written and compacted."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice

from cluster.common.clock import utc_now
from cluster.common.errors import SlotbookError
from cluster.ledger import segments
from cluster.ledger.checkpoints import SUMMED_FOLDER, Checkpoints
from cluster.ledger.compaction import sweep
from cluster.ledger.log import DamagedLog, Log
from cluster.ledger.packing import pack
from cluster.ledger.record_files import is_same
from cluster.ledger.segments import TOMBSTONE, block_of, replace_file, segment_name
from cluster.ledger.stores import name_of


def copy_log(source: Log, target: Log) -> int:
    """Gives `target` each record that it lacks or has in damaged form, and returns how many those were."""
    copied, files = 0, source.files()
    for _, first in files:
        block = block_of(source.position.number)
        contents = chain([first], (content for _, content in islice(files, len(block) - 1)))
        if segment := _whole_segment(target, block):
            _compare(target, block, contents, segment)
        elif _needs_segment(source, target, block):
            copied += _copy_segment(source, target, block, contents)
        else:
            copied += sum(map(partial(_copy_record, target), block, contents))
    if copied:  # Single runs may have come back, which must be summed again.
        target.store.delete_folder(SUMMED_FOLDER)
    if target.last_acknowledged().number < source.position.number:
        target.note_acknowledged(source.position)
    Checkpoints(source.store).copy_to(target.store, source.position.number)
    return copied


def _whole_segment(log: Log, block: range) -> bytes | None:
    with suppress(DamagedLog):
        return log.whole_segment(block.start)
    return None


def _needs_segment(source: Log, target: Log, block: range) -> bool:
    """A source that ends within a damaged segment gives its records as loose files, which a repair then uses."""
    mends = segments.is_packed(target.store, block.start) and source.content_of(block[-1]) is not None
    return mends or segments.is_packed(source.store, block.start)


def _compare(target: Log, block: range, contents: Iterator[bytes], segment: bytes) -> None:
    """Checks that the target's segment has these records, and finishes a sweep that was cut short."""
    for number, content, found in zip(block, contents, segments.unpack(segment), strict=False):
        _has(target, number, content, found)
    if target.store.read(name_of(block[-1])) not in (None, TOMBSTONE):
        deque(sweep(target, block), maxlen=0)


def _copy_record(target: Log, number: int, content: bytes) -> bool:
    found = target.store.read(name_of(number))
    if _has(target, number, content, found):
        return False
    replace_file(target.store, name_of(number), content)
    return True


def _copy_segment(source: Log, target: Log, block: range, contents: Iterator[bytes]) -> int:
    """Copies a block in one piece, since some of a summed segment's records must never be mixed with the originals."""
    lacking = 0

    def compared() -> Iterator[bytes]:
        nonlocal lacking
        for number, content in zip(block, contents, strict=False):
            lacking += not _has(target, number, content, target.store.read(name_of(number)))
            yield content

    replace_file(target.store, segment_name(block.start), pack(source, block, compared(), utc_now()))
    deque(sweep(target, block), maxlen=0)
    return lacking


def _has(target: Log, number: int, content: bytes, found: bytes | None) -> bool:
    """Says whether the target's file is this record, and raises if it is a whole one that differs."""
    if found is None or found == TOMBSTONE:
        return False
    if is_same(found, content):
        return True
    with suppress(DamagedLog):
        target.unwrap(number, found)
        raise SlotbookError(
            f"{target.store} holds another ledger: its record {number} is whole, and differs, as it does after a "
            "repair. Move it out of the way, or name another place."
        )
    return False
