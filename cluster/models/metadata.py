"""Reads what a model's metadata says."""

from collections.abc import Mapping
from typing import Any

from cluster.protocol.models import ModelMetadata

_DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


def from_transformers_config(config: Mapping[str, Any], weights_bytes: int, revision: str | None) -> ModelMetadata:
    text = {**config, **config.get("text_config", {})}  # models that also see images nest their dimensions

    def dimension(*names: str) -> int:
        return next((int(text[name]) for name in names if text.get(name)), 0)

    heads = dimension("num_attention_heads", "n_head", "n_heads") or 1
    kv_heads = dimension("num_key_value_heads") or heads
    head_size = dimension("head_dim") or dimension("hidden_size", "n_embd", "d_model") // heads
    per_layer = 2 * kv_heads * head_size
    if latent := dimension("kv_lora_rank"):  # latent attention stores one compressed vector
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


def from_gguf_settings(settings: Mapping[str, Any], weights_bytes: int, revision: str | None) -> ModelMetadata:
    architecture = settings.get("general.architecture", "unknown")

    def dimension(name: str) -> int:
        value = settings.get(f"{architecture}.{name}", 0)
        return int(max(value) if isinstance(value, list) else value)  # a list has one for each layer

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
