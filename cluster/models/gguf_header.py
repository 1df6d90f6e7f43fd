"""Reads a GGUF file's settings from its first bytes. gguf's own reader needs the whole file on disk."""

import struct
from collections.abc import Iterable
from typing import Any

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LONGEST_HEADER_BYTES = 128 << 20


def read_gguf_settings(chunks: Iterable[bytes]) -> dict[str, Any]:
    """Raises ValueError for anything but a GGUF file."""
    reader = _GgufCursor(chunks)
    if reader.take(4) != b"GGUF" or reader.unpack("I") not in (2, 3):
        raise ValueError("it does not start as a GGUF file does")
    reader.unpack("Q")  # tensors
    settings: dict[str, Any] = {}
    for _ in range(reader.unpack("Q")):
        key = reader.value(_STRING)
        if key == "tokenizer.ggml.tokens" and any(name.endswith(".block_count") for name in settings):
            break  # megabytes of vocabulary follow the dimensions
        settings[key] = reader.value(reader.unpack("I"))
    return settings


class _GgufCursor:
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._buffer = bytearray()
        self._at = 0

    def take(self, count: int) -> bytes:
        start, self._at = self._at, self._at + count
        while len(self._buffer) < self._at:
            chunk = next(self._chunks, None)
            if chunk is None or self._at > _LONGEST_HEADER_BYTES:
                raise ValueError("its header is cut short or damaged")
            self._buffer += chunk
        return bytes(self._buffer[start : self._at])

    def unpack(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.take(self.unpack("Q")).decode(errors="replace")
        if kind == _ARRAY:
            item_kind = self.unpack("I")
            return [self.value(item_kind) for _ in range(self.unpack("Q"))]
        if kind not in _SCALARS:
            raise ValueError("its header is damaged")
        return self.unpack(_SCALARS[kind])
