"""Reads a model's dimensions from the header of its GGUF file, without any of its weights."""

import math
import struct
from collections.abc import Iterable, Mapping
from typing import Any

from cluster.models.metadata import counted, layer_indexes
from cluster.protocol.models import Layers, ModelMetadata

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LONGEST_HEADER_BYTES = 128 << 20
_WINDOW_PATTERNS = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "cohere2": 4, "gpt-oss": 2, "olmo2": 4, "llama4": 4}
"""llama.cpp knows that one in so many of a family's layers has no window. It ignores other families' windows."""
_FAMILY_DEFAULTS = {
    "llama4.attention.sliding_window": 8192,
    "qwen3next.full_attention_interval": 4,
    "qwen35.full_attention_interval": 4,
    "qwen35moe.full_attention_interval": 4,
}


def from_gguf_settings(settings: Mapping[str, Any], weights_bytes: int, revision: str | None) -> ModelMetadata:
    """Reads the settings that `read_gguf_settings` found."""
    architecture = settings.get("general.architecture", "unknown")
    header = _Header(architecture, {**_FAMILY_DEFAULTS, **settings})
    depth = header.number("block_count") - header.number("attention.shared_kv_layers")
    return ModelMetadata(
        format="gguf",
        revision=revision,
        architecture=architecture,
        longest_context=header.number("context_length") or None,
        native_context=header.number("context_length") or None,
        weights_bytes=weights_bytes,
        bytes_per_weight=None,
        layers=counted([header.layer(index) for index in layer_indexes(depth)]),
    )


class _Header:
    """The settings of one architecture."""

    def __init__(self, architecture: str, settings: Mapping[str, Any]) -> None:
        self._architecture = architecture
        self._settings = {key.removeprefix(f"{architecture}."): value for key, value in settings.items()}

    def number(self, name: str, layer: int = 0) -> int:
        value = self._settings.get(name, 0)
        return int(value[layer] if isinstance(value, list) else value)

    def layer(self, index: int) -> Layers:
        """Returns what llama.cpp allocates for one layer. It keeps a recurrent state in 32 bits."""
        heads = self.number("attention.head_count", index)
        is_grouped = "attention.head_count_kv" in self._settings
        kv_heads = self.number("attention.head_count_kv", index) if is_grouped else heads
        interval = self.number("full_attention_interval")
        if not kv_heads or (interval and (index + 1) % interval):
            return Layers(1, state_bytes=4 * self._state_values())
        window = self._window(index)
        suffix = "_swa" if window and "attention.key_length_swa" in self._settings else ""
        key = self.number(f"attention.key_length{suffix}") or self.number("embedding_length") // (heads or 1)
        # Latent attention keeps only keys. Files from before llama.cpp had it lack this setting, and keep it all.
        is_latent = "attention.key_length_mla" in self._settings
        value = 0 if is_latent else self.number(f"attention.value_length{suffix}") or key
        state = self._state_values() if self._architecture == "falcon-h1" else 0
        return Layers(1, kv_heads, key + value, window, 4 * state)

    def _window(self, index: int) -> int | None:
        pattern = self._settings.get("attention.sliding_window_pattern", _WINDOW_PATTERNS.get(self._architecture, 1))
        slides = pattern[index] if isinstance(pattern, list) else not pattern or (index + 1) % pattern
        return (self.number("attention.sliding_window") or None) if slides else None

    def _state_values(self) -> int:
        inner, size = self.number("ssm.inner_size"), self.number("ssm.state_size")
        channels = inner + 2 * self.number("ssm.group_count") * size
        short = max(self.number("shortconv.l_cache") - 1, 0) * self.number("embedding_length")
        return max(self.number("ssm.conv_kernel") - 1, 0) * channels + inner * size + short


def read_gguf_settings(chunks: Iterable[bytes]) -> dict[str, Any]:
    """Reads a GGUF file's settings from its first bytes, or raises ValueError if it is no GGUF file.

    The gguf library's own reader needs the whole file on disk.
    """
    cursor = _GgufCursor(chunks)
    settings: dict[str, Any] = {}
    for _ in range(cursor.setting_count):
        key = cursor.value(_STRING)
        settings[key] = cursor.value(cursor.unpack("I"))
    return settings


def read_tensors_bytes(chunks: Iterable[bytes]) -> int:
    """Reads the size of a GGUF file's tensors from its header."""
    from gguf import GGML_QUANT_SIZES  # It imports numpy, which an idle cache need not hold.

    cursor, end = _GgufCursor(chunks), 0
    for _ in range(cursor.setting_count):
        cursor.value(_STRING)
        cursor.value(cursor.unpack("I"))
    for _ in range(cursor.tensor_count):
        cursor.value(_STRING)
        weights = math.prod(cursor.unpack("Q") for _ in range(cursor.unpack("I")))
        in_block, block_bytes = GGML_QUANT_SIZES[cursor.unpack("I")]
        end = max(end, cursor.unpack("Q") + weights // in_block * block_bytes)
    return end


class _GgufCursor:
    """Reads values from a stream of bytes, and takes no more chunks than it needs."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._buffer = bytearray()
        self._at = 0
        if self.take(4) != b"GGUF" or self.unpack("I") not in (2, 3):
            raise ValueError("it does not start as a GGUF file does")
        self.tensor_count, self.setting_count = self.unpack("Q"), self.unpack("Q")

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
