"""Copies a log to another store, for a backup or a restore, while it is written and compacted."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice

from cluster.common.clock import utc_now
from cluster.common.errors import SlotbookError
from cluster.ledger import segments
from cluster.ledger.checkpoints import Checkpoints
from cluster.ledger.compaction import sweep
from cluster.ledger.log import DamagedLog, Log, is_same, replace_file
from cluster.ledger.segments import TOMBSTONE, block_of, segment_name
from cluster.ledger.stores import name_of


def copy_log(source: Log, target: Log) -> int:
    """Gives `target` each record that it lacks or has in damaged form, and returns how many those were."""
    copied, files = 0, source.files()
    for _, first in files:
        block = block_of(source.position.number)
        contents = chain([first], (content for _, content in islice(files, len(block) - 1)))
        if segments.is_packed(source.store, block.start) or segments.is_packed(target.store, block.start):
            copied += _copy_segment(source, target, block, contents)
        else:
            copied += sum(
                _copy_record(target, number, content) for number, content in zip(block, contents, strict=False)
            )
    if target.last_acknowledged().number < source.position.number:
        target.note_acknowledged(source.position)
    Checkpoints(source.store).copy_to(target.store, source.position.number)
    return copied


def _copy_record(target: Log, number: int, content: bytes) -> bool:
    found = target.store.read(name_of(number))
    if _has(target, number, content, found):
        return False
    replace_file(target.store, name_of(number), content)
    return True


def _copy_segment(source: Log, target: Log, block: range, contents: Iterator[bytes]) -> int:
    """Copies a block in one piece, since some of a summed segment's records must never be mixed with the originals."""
    try:
        packed = segments.unpack(target.whole_segment(block.start))
    except DamagedLog:
        packed = None
    loose, lacking = (target.store.read(name_of(number)) for number in block), 0
    theirs: Iterator[bytes | None] = packed or loose

    def compared() -> Iterator[bytes]:
        nonlocal lacking
        for number, content, found in zip(block, contents, theirs, strict=False):
            lacking += not _has(target, number, content, found)
            yield content

    if packed:
        deque(compared(), maxlen=0)
    else:
        segment = source.pack_at_once(block, compared(), utc_now())
        replace_file(target.store, segment_name(block.start), segment)
    if not packed or target.store.read(name_of(block[-1])) not in (None, TOMBSTONE):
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
