"""Reads a model's dimensions from its config.json, in which each family of models has its own names for them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from cluster.protocol.models import Layers, ModelMetadata, Shape

_DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
_MOST_LAYERS = 4096
_GEMMA = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": True}
_LLAMA = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096, "vocab_size": 32000}
_FAMILY_DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"num_key_value_heads": 8, "sliding_window_pattern": 0},
    "phi3": {"sliding_window_pattern": 0},
    "gemma2": _GEMMA | {"sliding_window_pattern": 2},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 6, "vocab_size": 262_208, "max_position_embeddings": 131_072},
    "gpt_oss": {"sliding_window_pattern": 2},
    "llama4_text": {"sliding_window_pattern": 4},
    "nemotron_h": {"mamba_ssm_cache_dtype": "float32"},
}
"""Publishers leave out what equals their family's default. A pattern of 0 gives every layer the window."""
_RECURRENT_KEYS = ("mamba", "ssm_", "conv_", "linear_", "hybrid_", "attn_type_list")
_ENCODER_KEYS = ("vision_", "audio_")
_LAYER_KINDS = {
    **dict.fromkeys(["sliding_attention", "chunked_attention"], "window"),
    **dict.fromkeys(["linear_attention", "mamba", "conv", "M"], "recurrent"),
    **dict.fromkeys(["mlp", "moe", "-", "E"], "none"),
}
"""Any other type of layer is taken to attend to the whole context, so an unknown model is overestimated."""


def from_transformers_config(config: Mapping[str, Any], weights_bytes: int, revision: str | None) -> ModelMetadata:
    """Reads the contents of a config.json."""
    text = _TextConfig(config)
    native = text.number("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
    dtype = text.get("dtype") or text.get("torch_dtype") or "bfloat16"  # A guess of 32 bits would halve the estimate.
    is_quantised = any(text.get(key) for key in ("quantization_config", "compression_config", "quantization"))
    return ModelMetadata(
        format="safetensors",
        revision=revision,
        architecture=(config.get("architectures") or [config.get("model_type", "unknown")])[0],
        longest_context=_stretched(text, native) or None,
        native_context=min(native, text.number("model_max_length") or native) or None,
        weights_bytes=weights_bytes,
        bytes_per_weight=None if is_quantised else _DTYPE_BYTES.get(dtype),
        layers=_layers(text),
        shape=_shape(text),
    )


def max_seq_length(longest: int | None, sentence_bert: Mapping[str, Any], tokenizer: Mapping[str, Any]) -> int | None:
    """Returns the length to which sentence-transformers cuts input, given the model's positions and two files."""
    limits = (longest, sentence_bert.get("max_seq_length") or tokenizer.get("model_max_length"))
    return min((int(limit) for limit in limits if limit), default=None)


def layer_indexes(depth: int) -> range:
    if depth > _MOST_LAYERS:
        raise ValueError(f"it claims {depth} layers")
    return range(depth)


def counted(layers: Sequence[Layers]) -> tuple[Layers, ...]:
    """Merges single layers that are alike."""
    return tuple(one._replace(number=count) for one, count in Counter(layers).items())


class _TextConfig(dict[str, Any]):
    """The keys of the language model, which a model that also sees or hears keeps in a table of their own."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        outer = {**config, **(config.get("thinker_config") or {})}
        written = {**outer, **(outer.get("text_config") or outer.get("llm_config") or {})}
        super().__init__({**_FAMILY_DEFAULTS.get(written.get("model_type", ""), {}), **written})
        self.depth = self.number("num_hidden_layers", "n_layer", "n_layers", "num_layers")
        self.hidden_size = self.number("hidden_size", "n_embd", "d_model")
        self.heads = self.number("num_attention_heads", "n_head", "n_heads") or 1
        self.head_size = self.number("head_dim", "attention_head_dim") or self.hidden_size // self.heads

    def number(self, *names: str) -> int:
        """Returns the first of these keys that is set, or 0. Of a value for each layer it returns the largest."""
        value = next(filter(None, map(self.get, names)), 0)
        if (number := int(max(value) if isinstance(value, list) else value)) < 0:
            raise ValueError(f"its {names[0]} is negative")
        return number

    def has_key(self, prefixes: tuple[str, ...]) -> bool:
        return any(key.startswith(prefixes) for key in self)


def _stretched(text: _TextConfig, native: int) -> int:
    """Returns the most positions that the scaling of the rotary embedding allows. Gemma 3 counts it in already."""
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    is_scaled = rope.get("rope_type", rope.get("type")) in ("yarn", "linear", "dynamic")
    if not is_scaled or text.get("model_type") == "gemma3_text":
        return native
    return max(native, int(rope.get("original_max_position_embeddings", native) * (rope.get("factor") or 1)))


def _layers(text: _TextConfig) -> tuple[Layers, ...]:
    kv_heads = text.number("num_key_value_heads", "multi_query_group_num") or text.heads
    local = Layers(1, kv_heads, text.head_size + (text.number("v_head_dim") or text.head_size))
    if latent := text.number("kv_lora_rank"):  # Latent attention stores one compressed vector, and perhaps an index.
        local = Layers(1, 1, latent + text.number("qk_rope_head_dim") + text.number("index_head_dim"))
    full = local
    if head_size := text.number("global_head_dim"):
        full = Layers(1, text.number("num_global_key_value_heads") or kv_heads, 2 * head_size)
    state = _state_bytes(text)
    by_kind = {
        "full": [full],
        "window": [local._replace(window=text.number("sliding_window", "attention_chunk_size") or None)],
        "recurrent": [Layers(1, state_bytes=state) if state else full],
        "both": [full, Layers(1, state_bytes=state)],
        "none": [],
    }
    kinds = _layer_kinds(text)
    own = kinds[: len(kinds) - text.number("num_kv_shared_layers")]  # The last layers may read others' caches.
    return counted([layers for kind in own for layers in by_kind[kind]])


def _layer_kinds(text: _TextConfig) -> list[str]:
    indexes = layer_indexes(text.depth)
    if types := text.get("layer_types") or text.get("layers_block_type") or text.get("hybrid_override_pattern"):
        return [_LAYER_KINDS.get(name, "full") for name in types]
    if text.get("model_type") == "falcon_h1":
        return ["both" for _ in indexes]
    if interval := text.number("full_attention_interval", "attn_layer_period"):
        return ["recurrent" if (index + 1) % interval else "full" for index in indexes]
    listed = (text.get("linear_attn_config") or {}).get("full_attn_layers")
    if full := len(listed or text.get("attn_layer_indices") or text.get("full_attn_idxs") or ()):
        return ["full" if index < full else "recurrent" for index in indexes]
    if isinstance(pattern := text.get("sliding_window_pattern"), int) and text.get("use_sliding_window", True):
        return ["window" if not pattern or (index + 1) % pattern else "full" for index in indexes]
    return ["full" for _ in indexes]


def _state_bytes(text: _TextConfig) -> int:
    """Returns what one recurrent layer keeps of a request: the last inputs of its convolution, and a matrix."""
    matrix_bytes = _DTYPE_BYTES.get(text.get("mamba_ssm_dtype") or text.get("mamba_ssm_cache_dtype") or "", 2)
    if values := text.number("linear_num_value_heads") * text.number("linear_value_head_dim"):  # Gated DeltaNet.
        kernel, size = text.number("linear_conv_kernel_dim"), text.number("linear_key_head_dim")
        channels = values + 2 * text.number("linear_num_key_heads") * size
    elif delta := text.get("linear_attn_config"):  # Kimi Delta Attention.
        kernel, size, values = (
            delta["short_conv_kernel_size"],
            delta["head_dim"],
            delta["num_heads"] * delta["head_dim"],
        )
        channels, matrix_bytes = 3 * values, 4
    elif size := text.number("mamba_d_state", "ssm_state_size"):
        in_heads = text.number("mamba_n_heads", "mamba_num_heads") * text.number("mamba_d_head", "mamba_head_dim")
        kernel, values = text.number("mamba_d_conv", "conv_kernel"), in_heads or 2 * text.hidden_size
        channels = values + 2 * text.number("mamba_n_groups", "n_groups") * size
    else:  # A short convolution, or nothing.
        kernel, channels = text.number("conv_L_cache"), text.hidden_size
    return int(max(kernel - 1, 0) * channels * 2 + values * size * matrix_bytes)


def _shape(text: _TextConfig) -> Shape:
    hidden, mlp_size = text.hidden_size, text.number("intermediate_size", "ffn_hidden_size", "n_inner")
    experts = text.number("num_experts", "num_local_experts", "n_routed_experts")
    expert_size = text.number("moe_intermediate_size") or mlp_size
    chosen = text.number("num_experts_per_tok")
    # The rest of a layer is its attention and about one shared expert. It is seldom quantised, so it counts double.
    in_experts, in_rest = 3 * experts * expert_size, 2 * (4 * text.heads * text.head_size + 3 * expert_size)
    return Shape(
        depth=max(text.depth, 1),
        hidden_size=hidden,
        heads=text.heads,
        mlp_size=expert_size,
        active_mlp_size=max(mlp_size or 4 * hidden, chosen * (expert_size + hidden // 2)),
        vocabulary=text.number("vocab_size", "padded_vocab_size"),
        ties_embeddings=bool(text.get("tie_word_embeddings")),
        experts=experts,
        expert_share=in_experts / (in_experts + in_rest) if in_experts else 0,
        is_latent=bool(text.get("kv_lora_rank")),
        has_encoder=text.has_key(_ENCODER_KEYS),
        needs_long_steps=text.has_key(_ENCODER_KEYS + _RECURRENT_KEYS),
    )
