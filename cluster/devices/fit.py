"""Estimates the memory that an engine will take on each of its devices, from the model's metadata alone.

There is one estimate for each layout of KV cache that `cluster.config.engines` names. All take every layer to attend
to the whole context, which overestimates a model with sliding windows. Once an engine has loaded, what it really takes
replaces the estimate.

The last part of this file says which safetensors can be converted to GGUF and how large they become, which the estimate
needs before `cluster.models.convert` has run.
"""

import math
from dataclasses import replace

from cluster.common.errors import SlotbookError
from cluster.common.units import GIB, MIB, format_size
from cluster.config.engine_args import flag_value
from cluster.config.engines import ENGINES, EngineName
from cluster.config.models import ModelConfig
from cluster.devices.sleep import can_sleep, reserved_bytes
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_needed, engine_for, parsers_for
from cluster.protocol.engines import EngineSpec, Footprint
from cluster.protocol.models import ModelMetadata, context_of

_GGUF_KV_BYTES = {"f32": 4, "q8_0": 34 / 32, "q5_1": 24 / 32, "q5_0": 22 / 32, "q4_1": 20 / 32, "q4_0": 18 / 32}
_QUANTIZED_WEIGHT_BYTES = {"fp8": 1.0, "bitsandbytes": 0.6}
_PAGED_SPARE_TOKENS = 256
"""A paged pool needs this many extra tokens, because vLLM rounds it down to whole blocks and keeps one back."""
_GGUF_WEIGHT_BYTES = {"q8_0": 34 / 32, "f16": 2, "bf16": 2, "f32": 4}
_CONVERTIBLE = ("LlamaForCausalLM", "MistralForCausalLM")


def engine_spec(
    model: ModelConfig, metadata: ModelMetadata | None, devices: tuple[Device, ...], free_bytes: int
) -> EngineSpec:
    """Settles all that the configuration leaves open, for an engine that has `free_bytes` on each of its devices."""
    engine = engine_for(model, devices[0], metadata)
    sleeps = can_sleep(model, engine, devices[0])
    return EngineSpec(
        model,
        engine,
        context_of(model, metadata),
        model.slots,
        devices,
        footprint(model, metadata, devices[0], free_bytes - sleeps * reserved_bytes(devices[0])),
        metadata,
        *parsers_for(model, engine, metadata),
        sleeps=sleeps,
    )


def with_smaller_pool(spec: EngineSpec) -> EngineSpec | None:
    """Returns the same engine with a quarter less KV memory, or None if it could then not keep its context."""
    need = spec.footprint
    smaller = footprint(spec.model, spec.metadata, spec.devices[0], need.total_bytes - need.kv_bytes // 4)
    return replace(spec, footprint=smaller) if smaller.total_bytes < need.total_bytes else None


def footprint(model: ModelConfig, metadata: ModelMetadata | None, device: Device, free_bytes: int) -> Footprint:
    """Returns the largest useful footprint within `free_bytes` or, if none fits, the smallest that would work."""
    engine = engine_for(model, device, metadata)
    context = context_of(model, metadata)
    tokens = model.slots * context
    if stated := _stated_bytes(model, metadata, engine, device):
        return Footprint(stated, 0, 0, tokens)
    assert metadata is not None
    layout = ENGINES[engine].kv_cache
    if layout == "none":  # ONNX Runtime keeps a repacked copy of the weights.
        return Footprint(2 * (metadata.onnx_bytes or metadata.weights_bytes), 384 * MIB, 0, 0)
    if layout == "per_slot" or metadata.format == "gguf":
        return _per_slot_footprint(model, metadata, device, tokens)
    # All slots share a paged pool, so it may shrink until it holds just one whole context.
    full = _paged_footprint(model, metadata, tokens + _PAGED_SPARE_TOKENS)
    pool = max(context + _PAGED_SPARE_TOKENS, min(full.kv_tokens, full.tokens_within(free_bytes)))
    return replace(full, kv_tokens=pool) if full.kv_bytes_per_token else full


def check_servable(model: ModelConfig, metadata: ModelMetadata | None, device: Device) -> None:
    """Raises whatever would stop this model on this kind of device, however much memory were free."""
    engine = ENGINES[engine_for(model, device, metadata)]
    if metadata and engine.weights_format not in metadata.formats and engine.wrong_format_error:
        raise SlotbookError(engine.wrong_format_error.format(model=model))
    footprint(model, metadata, device, device.memory_bytes)


def explain_misfit(model: ModelConfig, metadata: ModelMetadata | None, device: Device, free_bytes: int) -> str:
    """Tells the operator how much memory the model needs, how much is free, and which setting would make it fit."""
    need = footprint(model, metadata, device, free_bytes)
    parts = (
        f" ({format_size(need.weights_bytes)} of weights, {format_size(need.kv_bytes)} of KV cache and "
        f"{format_size(need.overhead_bytes)} of overhead)"
        if need.kv_bytes
        else ""
    )
    fix = _suggest_fix(model, metadata, device, free_bytes)
    each = f" on each of {model.gpus} GPUs" if model.gpus > 1 else ""
    return (
        f"Model {model.name} does not fit: it needs {format_size(need.total_bytes)}{each}{parts}, and the most "
        f"room is {format_size(max(free_bytes, 0))}, on {device.id}. {fix}"
    )


def _suggest_fix(model: ModelConfig, metadata: ModelMetadata | None, device: Device, free_bytes: int) -> str:
    """Names the smallest change of `slots`, `context` or `gpus` that makes the model fit by itself."""

    def fits(**changes: int) -> bool:
        return footprint(model.model_copy(update=changes), metadata, device, free_bytes).total_bytes <= free_bytes

    context = context_of(model, metadata)
    options = {
        "slots": range(model.slots - 1, 0, -1),
        "context": [context >> halvings for halvings in range(1, 20) if context >> halvings >= 256],
        "gpus": [count for count in (2, 4, 8, 16) if count > model.gpus and device.kind != "cpu"],
    }
    best = {key: next((n for n in values if fits(**{key: n})), None) for key, values in options.items()}
    if fixes := [f"{key}: {value}" for key, value in best.items() if value]:
        return f"It would fit with {' or '.join(fixes)}."
    return "Free some memory, or choose a smaller or more quantised model."


def _stated_bytes(model: ModelConfig, metadata: ModelMetadata | None, engine: EngineName, device: Device) -> int | None:
    """Returns the size if it needs no estimate, because the operator gave it or the model is only simulated."""
    try:
        if engine == "simulated" and device.kind == "cpu":
            return 64 * MIB
        if model.engine == "simulated" and (size := flag_value(model.engine_args, "--memory-gib")):
            return math.ceil(float(size) * GIB)
        fraction = flag_value(model.engine_args, "--gpu-memory-utilization")
        if fraction and device.kind != "cpu":
            return math.ceil(float(fraction) * device.memory_bytes)
    except (ValueError, OverflowError) as error:
        raise SlotbookError(f"The engine_args of model {model.name} need a number: {error}.") from None
    return 2 * GIB if metadata is None else None


def _per_slot_footprint(model: ModelConfig, metadata: ModelMetadata, device: Device, tokens: int) -> Footprint:
    """Estimates an engine such as llama.cpp, which loads GGUF and allocates every slot's whole context."""
    count = devices_needed(model)
    weights = (metadata.weights_bytes if metadata.format == "gguf" else converted_bytes(model, metadata)) // count
    per_token = metadata.kv_values_per_token * _GGUF_KV_BYTES.get(model.kv_cache_dtype or "f16", 2)
    fixed = 256 * MIB if device.kind == "cpu" else 768 * MIB
    return Footprint(weights, fixed + weights * 3 // 100, math.ceil(per_token / count), tokens)


def _paged_footprint(model: ModelConfig, metadata: ModelMetadata, tokens: int) -> Footprint:
    """Estimates an engine such as vLLM, which loads safetensors and pages one pool of `tokens`."""
    count = devices_needed(model)
    # vLLM runs even 32-bit weights at 16 bits unless it is told otherwise.
    precision = 4 if flag_value(model.engine_args, "--dtype") in ("float32", "float") else 2
    weights = metadata.weights_bytes // count
    if metadata.bytes_per_weight:
        loaded = _QUANTIZED_WEIGHT_BYTES.get((model.quantization or "").lower(), precision)
        weights = int(weights / metadata.bytes_per_weight * loaded)
    per_token = metadata.kv_values_per_token * (1 if (model.kv_cache_dtype or "").startswith("fp8") else precision)
    if model.is_pooling and not metadata.architecture.endswith("CausalLM"):
        per_token = 0  # An encoder keeps no KV cache.
    # With more GPUs than KV heads, each GPU still holds a whole head.
    return Footprint(weights, 2 * GIB + weights * 4 // 100, per_token // min(count, metadata.kv_heads), tokens)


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
    if target not in _GGUF_WEIGHT_BYTES:
        raise NotConvertible(f"to {model.quantization}, only to {', '.join(_GGUF_WEIGHT_BYTES)}")
    return target


def converted_bytes(model: ModelConfig, metadata: ModelMetadata) -> int:
    """Returns the size of the converted weights, or raises for a model that cannot be converted."""
    if metadata.architecture not in _CONVERTIBLE:
        raise NotConvertible(f"{model.source}, which is a {metadata.architecture}")
    if metadata.bytes_per_weight is None:
        raise NotConvertible(f"{model.source}, which is already quantised")
    return int(metadata.weights_bytes / metadata.bytes_per_weight * _GGUF_WEIGHT_BYTES[target_type(model)])
