"""Expands a compressed body a piece at a time, so that its reader can stop at a limit. A bomb is never held whole."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Iterator
from functools import partial

import zstandard

from cluster.common.errors import Invalid, UnsupportedEncoding

_PIECE_BYTES = 256 * 1024


async def expand(content: bytes, encoding: str) -> AsyncIterator[bytes]:
    """Yields the pieces. A thread makes each, since both libraries let go of the GIL."""
    if encoding not in _DECODERS:
        message = f"Send the body as it is, or with one of these as its Content-Encoding: {_ACCEPTED}."
        raise UnsupportedEncoding("unsupported_encoding", message, headers={"accept-encoding": _ACCEPTED})
    pieces = _DECODERS[encoding](content)
    try:
        while (piece := await asyncio.to_thread(next, pieces, None)) is not None:
            yield piece
    except (zlib.error, zstandard.ZstdError) as error:
        raise Invalid("invalid_encoding", f"The body is not valid {encoding}: {error}.") from None


def _inflate(content: bytes) -> Iterator[bytes]:
    """Takes gzip's header, zlib's or none, since clients disagree on what `deflate` means."""
    has_header = content.startswith(b"\x1f\x8b") or (content[0] & 15 == 8 and int.from_bytes(content[:2]) % 31 == 0)
    decoder = zlib.decompressobj(zlib.MAX_WBITS + 32 if has_header else -zlib.MAX_WBITS)
    for start in range(0, len(content), _PIECE_BYTES):
        unread = content[start : start + _PIECE_BYTES]
        while unread:
            yield decoder.decompress(unread, _PIECE_BYTES)
            if decoder.unused_data:
                raise zlib.error("more follows its end")
            unread = decoder.unconsumed_tail
    yield decoder.flush()
    if not decoder.eof:
        raise zlib.error("it is cut short")


def _unzstd(content: bytes) -> Iterator[bytes]:
    reader = zstandard.ZstdDecompressor().stream_reader(content, read_across_frames=True)
    return iter(partial(reader.read, _PIECE_BYTES), b"")


_DECODERS = {"gzip": _inflate, "x-gzip": _inflate, "deflate": _inflate, "zstd": _unzstd}
_ACCEPTED = "gzip, deflate, zstd"
