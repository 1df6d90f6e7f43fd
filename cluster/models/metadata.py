"""Reads a model's dimensions from its config.json or from its GGUF header, without any of its weights."""

import struct
from collections.abc import Iterable, Mapping
from typing import Any

from cluster.protocol.models import ModelMetadata

_DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LONGEST_HEADER_BYTES = 128 << 20


def from_transformers_config(config: Mapping[str, Any], weights_bytes: int, revision: str | None) -> ModelMetadata:
    """Reads a config.json, in which each family of models has its own names for the same dimensions."""
    text = {**config, **config.get("text_config", {})}  # Models that also see images nest their dimensions.

    def dimension(*names: str) -> int:
        return next((int(text[name]) for name in names if text.get(name)), 0)

    heads = dimension("num_attention_heads", "n_head", "n_heads") or 1
    kv_heads = dimension("num_key_value_heads") or heads
    head_size = dimension("head_dim") or dimension("hidden_size", "n_embd", "d_model") // heads
    per_layer = 2 * kv_heads * head_size
    if latent := dimension("kv_lora_rank"):  # Latent attention stores one compressed vector.
        kv_heads, per_layer = 1, latent + dimension("qk_rope_head_dim")

    longest = dimension("max_position_embeddings", "n_positions")
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) in ("yarn", "linear", "dynamic"):
        trained = rope.get("original_max_position_embeddings", longest)
        longest = max(longest, int(trained * rope.get("factor", 1)))

    dtype = text.get("dtype") or text.get("torch_dtype") or "float32"
    return ModelMetadata(
        format="safetensors",
        revision=revision,
        architecture=(config.get("architectures") or [config.get("model_type", "unknown")])[0],
        longest_context=longest or None,
        weights_bytes=weights_bytes,
        bytes_per_weight=None if config.get("quantization_config") else _DTYPE_BYTES.get(dtype),
        kv_values_per_token=dimension("num_hidden_layers", "n_layer", "n_layers") * per_layer,
        kv_heads=kv_heads,
    )


def max_seq_length(longest: int | None, sentence_bert: Mapping[str, Any], tokenizer: Mapping[str, Any]) -> int | None:
    """Returns the length to which sentence-transformers cuts input, given the model's positions and two files."""
    limits = (longest, sentence_bert.get("max_seq_length") or tokenizer.get("model_max_length"))
    return min((int(limit) for limit in limits if limit), default=None)


def from_gguf_settings(settings: Mapping[str, Any], weights_bytes: int, revision: str | None) -> ModelMetadata:
    """Reads the settings that `read_gguf_settings` found."""
    architecture = settings.get("general.architecture", "unknown")

    def dimension(name: str) -> int:
        value = settings.get(f"{architecture}.{name}", 0)
        return int(max(value) if isinstance(value, list) else value)  # A list has one value for each layer.

    heads = dimension("attention.head_count") or 1
    kv_heads = dimension("attention.head_count_kv") or heads
    key_size = dimension("attention.key_length") or dimension("embedding_length") // heads
    value_size = dimension("attention.value_length") or key_size
    return ModelMetadata(
        format="gguf",
        revision=revision,
        architecture=architecture,
        longest_context=dimension("context_length") or None,
        weights_bytes=weights_bytes,
        bytes_per_weight=None,
        kv_values_per_token=dimension("block_count") * kv_heads * (key_size + value_size),
        kv_heads=kv_heads,
    )


def read_gguf_settings(chunks: Iterable[bytes]) -> dict[str, Any]:
    """Reads a GGUF file's settings from its first bytes, or raises ValueError if it is no GGUF file.

    The gguf library's own reader needs the whole file on disk.
    """
    cursor = _GgufCursor(chunks)
    if cursor.take(4) != b"GGUF" or cursor.unpack("I") not in (2, 3):
        raise ValueError("it does not start as a GGUF file does")
    cursor.unpack("Q")  # This skips the number of tensors.
    settings: dict[str, Any] = {}
    for _ in range(cursor.unpack("Q")):
        key = cursor.value(_STRING)
        value = cursor.value(cursor.unpack("I"))
        if not key.startswith("tokenizer.ggml."):  # The chat template follows these megabytes of vocabulary.
            settings[key] = value
    return settings


class _GgufCursor:
    """Reads values from a stream of bytes, and takes no more chunks than it needs."""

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
