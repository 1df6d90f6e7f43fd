"""Estimates the memory of llama.cpp, which loads GGUF and allocates every slot's whole context.

It also says which safetensors can be converted to GGUF and how large they become, which the estimate needs before
`cluster.models.convert` has run.
"""

import math

from cluster.common.errors import SlotbookError
from cluster.common.units import MIB
from cluster.config.engine_args import flag_number, has_flag
from cluster.config.models import ModelConfig
from cluster.devices.estimate import AGENT_CONTEXT, CPU_GROWTH, LONGEST_CONTEXT, Estimate, Growth
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_needed
from cluster.protocol.engines import Footprint
from cluster.protocol.models import Layers, ModelMetadata

_GPU_GROWTH: Growth = (
    *(("context", AGENT_CONTEXT), ("slots", 4)),
    *(("context", 2 * AGENT_CONTEXT), ("slots", 8)),
    *(("context", LONGEST_CONTEXT), ("slots", 16)),
)
_KV_BYTES = {"f32": 4, "q8_0": 34 / 32, "q5_1": 24 / 32, "q5_0": 22 / 32, "q4_1": 20 / 32, "q4_0": 18 / 32}
_PADDING_TOKENS = 256
_MASK_BYTES = 6
"""A step's mask has an entry for each pair of a token and a position, in both 32 and 16 bits."""
_WEIGHT_BYTES = {"q8_0": 34 / 32, "f16": 2, "bf16": 2, "f32": 4}
_CONVERTIBLE = ("LlamaForCausalLM", "MistralForCausalLM")


class PerSlotEstimate(Estimate):
    """GPUs take whole layers, so each has an equal part of the weights and of the KV cache."""

    fewest_slots = 1

    def __init__(self, model: ModelConfig, metadata: ModelMetadata, device: Device) -> None:
        is_gguf, draft = metadata.format == "gguf", metadata.draft
        weights = metadata.weights_bytes if is_gguf else converted_bytes(model, metadata)
        self._devices = devices_needed(model)
        self._weights_bytes = (weights + (draft.weights_bytes if draft else 0)) // self._devices
        self._layers = (*metadata.layers, *(draft.layers if draft else ()))
        self._has_windows = is_gguf and not has_flag(model.engine_args, ["--swa-full"])  # A conversion has none.
        self._step_tokens = int(flag_number(model.engine_args, "--ubatch-size", "-ub") or 512)
        self._value_bytes = _KV_BYTES.get(model.kv_cache_dtype or "f16", 2)
        self._runtime_bytes = (256 if device.kind == "cpu" else 768) * MIB + self._weights_bytes * 3 // 100
        self.growth = CPU_GROWTH if device.kind == "cpu" else _GPU_GROWTH

    def footprint(self, context: int, slots: int, free_bytes: int) -> Footprint:
        slot_bytes = sum(layers.number * self._layer_bytes(layers, context) for layers in self._layers)
        overhead = self._runtime_bytes + context * self._step_tokens * _MASK_BYTES
        return Footprint(self._weights_bytes, overhead, math.ceil(slots * slot_bytes / self._devices), slots * context)

    def _layer_bytes(self, layers: Layers, context: int) -> float:
        tokens = min(context, layers.window + self._step_tokens) if layers.window and self._has_windows else context
        cells = math.ceil(tokens / _PADDING_TOKENS) * _PADDING_TOKENS
        return cells * layers.kv_heads * layers.head_values * self._value_bytes + layers.state_bytes


class NotConvertible(SlotbookError):
    """The model cannot be converted. Its argument completes the words "cannot convert"."""

    def __str__(self) -> str:
        return (
            f"Slotbook converts only Llama-family safetensors for llama.cpp, and cannot convert {self.args[0]}. "
            "Use a GGUF file as the source, or serve the model with vLLM."
        )


def target_type(model: ModelConfig) -> str:
    """Returns the GGUF type that the model's weights become."""
    target = (model.quantization or "q8_0").lower()
    if target not in _WEIGHT_BYTES:
        raise NotConvertible(f"to {model.quantization}, only to {', '.join(_WEIGHT_BYTES)}")
    return target


def converted_bytes(model: ModelConfig, metadata: ModelMetadata) -> int:
    """Returns the size of the converted weights, or raises for a model that cannot be converted."""
    if metadata.architecture not in _CONVERTIBLE:
        raise NotConvertible(f"{model.source}, which is a {metadata.architecture}")
    if metadata.bytes_per_weight is None:
        raise NotConvertible(f"{model.source}, which is already quantised")
    return int(metadata.weights_bytes / metadata.bytes_per_weight * _WEIGHT_BYTES[target_type(model)])
