"""Makes a segment from a block's files."""

import hashlib
from collections.abc import Iterable
from datetime import datetime

import zstandard

from cluster.ledger.log import Log
from cluster.ledger.record_files import is_summed
from cluster.ledger.segments import SegmentHeader


class Packer:
    """A packer checks and compresses files as they come, so that it never holds more than one of them whole."""

    def __init__(self, log: Log, block: range) -> None:
        self._log, self._block = log, block
        self._compressor = zstandard.ZstdCompressor(level=6).compressobj()
        self._chunks: list[bytes] = []
        self._last_body, self._is_summed = b"", False

    def add(self, content: bytes) -> None:
        self._last_body, _ = self._log.unwrap(self._block[len(self._chunks)], content)
        self._is_summed |= is_summed(content)
        self._chunks.append(self._compressor.compress(b"%d\n%b" % (len(content), content)))

    def finish(self, now: datetime) -> bytes:
        if lacking := self._block[len(self._chunks) :]:
            raise self._log.missing(lacking.start)
        changed_at = max((one.at for one in self._log.parse(self._block[-1], self._last_body).changes), default=now)
        header = SegmentHeader(packed_at=now, changed_at=changed_at, is_summed=self._is_summed)
        rest = b"".join([header.model_dump_json().encode(), b"\n", *self._chunks, self._compressor.flush()])
        return b"%b\n%b" % (hashlib.sha256(rest).hexdigest().encode(), rest)


def pack(log: Log, block: range, contents: Iterable[bytes], now: datetime) -> bytes:
    packer = Packer(log, block)
    for content in contents:
        packer.add(content)
    return packer.finish(now)
