"""A segment holds a thousand consecutive records of the log in one compressed file.

Its first line is the SHA-256 of the rest, and its second is a header. Then comes a Zstandard frame with the records'
files, each after a line with its size. Where a segment exists it is the log, and loose files under its numbers are not.
"""

import hashlib
import io
import secrets
from collections.abc import Iterator
from contextlib import suppress

import zstandard
from pydantic import BaseModel

from cluster.common.units import Instant
from cluster.ledger.stores import LARGE_FILES, Store, read_back

FORMAT = 2
SIZE = 1000
"""A record's number gives its segment's name, so that no reader has to list the store. This is stored data."""
FOLDER = f"{LARGE_FILES}segments"
STAGING = f"{LARGE_FILES}staging"
DAMAGED_SUFFIX = ".damaged"
TOMBSTONE = b'{"format":2}\n'
"""This takes the place of a packed record whose name must stay taken. An earlier release reads it as "upgrade"."""
_SUFFIX = ".segment"


class SegmentHeader(BaseModel):
    format: int = FORMAT
    packed_at: Instant
    changed_at: Instant
    """The last record was written at this time."""
    is_summed: bool
    """Single runs have given way to their totals, which may be in an earlier record of the segment."""


def block_of(number: int) -> range:
    """Returns the numbers of the records that share a segment with this one."""
    first = number - (number - 1) % SIZE
    return range(first, first + SIZE)


def segment_name(number: int) -> str:
    return f"{FOLDER}/{block_of(number).start:012}{_SUFFIX}"


def is_packed(store: Store, number: int) -> bool:
    return store.has(segment_name(number))


def listed(store: Store) -> list[range]:
    """Returns the blocks that have a segment, in order."""
    stems = (name.removeprefix(f"{FOLDER}/").removesuffix(_SUFFIX) for name in store.names(FOLDER))
    return sorted((block_of(int(stem)) for stem in stems if stem.isdecimal()), key=lambda block: block.start)


def peek(store: Store, number: int) -> SegmentHeader | None:
    """Returns a segment's header without checking it, or None if there is none to read."""
    with suppress(ValueError):
        return _header(store.read_range(segment_name(number), 0, 512) or b"")
    return None


def checked_header(segment: bytes) -> SegmentHeader | None:
    """Returns a segment's header, or None if the segment is damaged."""
    is_whole = segment[:65] == b"%b\n" % hashlib.sha256(memoryview(segment)[65:]).hexdigest().encode()
    return _header(segment) if is_whole else None


def unpack(segment: bytes) -> Iterator[bytes]:
    """Yields the records' files one at a time. Of a damaged segment it yields what it can, which may be wrong."""
    source = io.BytesIO(segment)
    source.readline(), source.readline()
    files = io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(source))
    with suppress(zstandard.ZstdError, ValueError):
        while size := files.readline():
            yield files.read(int(size))


def install(store: Store, name: str, content: bytes) -> None:
    """Puts a file in place in one step, over any that is there, once it has been read back."""
    store.create(staged := f"{STAGING}/{secrets.token_hex(8)}", content)
    read_back(store, staged, content)
    store.rename(staged, name)


def replace_file(store: Store, name: str, content: bytes) -> str | None:
    """Writes a file so that its name is never free, and returns the name under which any old bytes are kept."""
    if not store.has(name):
        store.create(name, content)
        return None
    kept = keep_damaged(store, name)
    install(store, name, content)
    return kept


def keep_damaged(store: Store, name: str) -> str:
    """Copies a file that is about to be replaced, and returns the name under which it is kept."""
    store.create(kept := f"{name}.{secrets.token_hex(4)}{DAMAGED_SUFFIX}", store.read(name) or b"")
    return kept


def _header(segment: bytes) -> SegmentHeader:
    return SegmentHeader.model_validate_json(segment[65 : segment.index(b"\n", 65)])
