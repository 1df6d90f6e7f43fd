"""The memory that an engine will take on each of its devices, from the model's metadata alone."""

import math
from dataclasses import dataclass, replace

from cluster.common.errors import SlotbookError
from cluster.common.units import GIB, MIB, format_size
from cluster.config.engine_args import flag_value
from cluster.config.schema import EngineName, ModelConfig
from cluster.models.convertible import converted_bytes
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_needed, engine_for
from cluster.protocol.facts import Facts, context_of

_KV_BYTES = {"f32": 4, "q8_0": 34 / 32, "q5_1": 24 / 32, "q5_0": 22 / 32, "q4_1": 20 / 32, "q4_0": 18 / 32}
_VLLM_QUANTIZED_BYTES = {"fp8": 1.0, "bitsandbytes": 0.6}
_VLLM_SPARE_TOKENS = 256
"""vLLM rounds its pool down to whole blocks, and keeps one back."""


@dataclass(frozen=True)
class Footprint:
    weights_bytes: int
    overhead_bytes: int
    kv_bytes_per_token: int
    kv_tokens: int

    @property
    def kv_bytes(self) -> int:
        return self.kv_bytes_per_token * self.kv_tokens

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.kv_bytes + self.overhead_bytes

    def tokens_within(self, room_bytes: int) -> int:
        return max(0, room_bytes - self.weights_bytes - self.overhead_bytes) // max(self.kv_bytes_per_token, 1)


def footprint(model: ModelConfig, facts: Facts | None, device: Device, room_bytes: int) -> Footprint:
    """The largest that is of use within `room_bytes`; where none fits, the smallest that would work."""
    engine = engine_for(model, device, facts)
    context = context_of(model, facts)
    tokens = model.slots * context
    if stated := _stated_bytes(model, facts, engine, device):
        return Footprint(stated, 0, 0, tokens)
    assert facts is not None
    if engine == "onnx":
        return Footprint(2 * facts.weights_bytes, 384 * MIB, 0, 0)  # it keeps a repacked copy of the weights
    if engine == "llamacpp" or facts.format == "gguf":
        return _llamacpp(model, facts, device, tokens)  # it allocates every slot's whole context
    full = _vllm(model, facts, tokens + _VLLM_SPARE_TOKENS)  # it pages one pool, which may be smaller
    pool = max(context + _VLLM_SPARE_TOKENS, min(full.kv_tokens, full.tokens_within(room_bytes)))
    return replace(full, kv_tokens=pool) if full.kv_bytes_per_token else full


def check_servable(model: ModelConfig, facts: Facts | None, device: Device) -> None:
    """Raises what would stop this model on this kind of device, however much room there were."""
    engine = engine_for(model, device, facts)
    if facts and facts.format == "gguf" and engine == "vllm":
        raise SlotbookError(
            f"Model {model.name} is a GGUF file, which vLLM needs a plugin for. Use engine: llamacpp, or safetensors."
        )
    if facts and facts.format != "onnx" and engine == "onnx":
        raise SlotbookError(
            f"{model.source} has no model.onnx, which embedding on a CPU needs. Use an ONNX export of it, such as "
            "Xenova/all-MiniLM-L6-v2, or serve it with vLLM on a GPU."
        )
    footprint(model, facts, device, device.memory_bytes)


def misfit(model: ModelConfig, facts: Facts | None, device: Device, room_bytes: int) -> str:
    """States need, room and what would fit."""
    need = footprint(model, facts, device, room_bytes)
    parts = (
        f" ({format_size(need.weights_bytes)} of weights, {format_size(need.kv_bytes)} of KV cache and "
        f"{format_size(need.overhead_bytes)} of overhead)"
        if need.kv_bytes
        else ""
    )
    each = f" on each of {model.gpus} GPUs" if model.gpus > 1 else ""
    return (
        f"Model {model.name} does not fit: it needs {format_size(need.total_bytes)}{each}{parts}, and the most "
        f"room is {format_size(max(room_bytes, 0))}, on {device.id}. {_cure(model, facts, device, room_bytes)}"
    )


def _cure(model: ModelConfig, facts: Facts | None, device: Device, room_bytes: int) -> str:
    def fits(**changes: int) -> bool:
        return footprint(model.model_copy(update=changes), facts, device, room_bytes).total_bytes <= room_bytes

    context = context_of(model, facts)
    options = {
        "slots": range(model.slots - 1, 0, -1),
        "context": [context >> halvings for halvings in range(1, 20) if context >> halvings >= 256],
        "gpus": [count for count in (2, 4, 8, 16) if count > model.gpus and device.kind != "cpu"],
    }
    best = {key: next((n for n in values if fits(**{key: n})), None) for key, values in options.items()}
    cures = [f"{key}: {value}" for key, value in best.items() if value]
    if cures:
        return f"It would fit with {' or '.join(cures)}."
    return "Free some memory, or choose a smaller or more quantised model."


def _stated_bytes(model: ModelConfig, facts: Facts | None, engine: EngineName, device: Device) -> int | None:
    """A size that needs no estimate, because the operator gave it or there is no model behind it."""
    try:
        if engine == "simulated" and device.kind == "cpu":
            return 64 * MIB
        if model.engine == "simulated" and (size := flag_value(model.engine_args, "--memory-gib")):
            return math.ceil(float(size) * GIB)
        share = flag_value(model.engine_args, "--gpu-memory-utilization")
        if share and device.kind != "cpu":
            return math.ceil(float(share) * device.memory_bytes)
    except (ValueError, OverflowError) as error:
        raise SlotbookError(f"The engine_args of model {model.name} need a number: {error}.") from None
    return 2 * GIB if facts is None else None


def _llamacpp(model: ModelConfig, facts: Facts, device: Device, tokens: int) -> Footprint:
    count = devices_needed(model)
    weights = (facts.weights_bytes if facts.format == "gguf" else converted_bytes(model, facts)) // count
    per_token = facts.kv_values_per_token * _KV_BYTES.get(model.kv_cache_dtype or "f16", 2)
    fixed = 256 * MIB if device.kind == "cpu" else 768 * MIB
    return Footprint(weights, fixed + weights * 3 // 100, math.ceil(per_token / count), tokens)


def _vllm(model: ModelConfig, facts: Facts, tokens: int) -> Footprint:
    count = devices_needed(model)
    # vLLM runs even 32-bit weights at 16 unless it is told otherwise.
    precision = 4 if flag_value(model.engine_args, "--dtype") in ("float32", "float") else 2
    weights = facts.weights_bytes // count
    if facts.bytes_per_weight:
        loaded = _VLLM_QUANTIZED_BYTES.get((model.quantization or "").lower(), precision)
        weights = int(weights / facts.bytes_per_weight * loaded)
    per_token = facts.kv_values_per_token * (1 if (model.kv_cache_dtype or "").startswith("fp8") else precision)
    if model.task == "embed" and not facts.architecture.endswith("CausalLM"):
        per_token = 0  # an encoder keeps no KV cache
    # With more GPUs than KV heads, each GPU holds a whole head.
    return Footprint(weights, 2 * GIB + weights * 4 // 100, per_token // min(count, facts.kv_heads), tokens)
