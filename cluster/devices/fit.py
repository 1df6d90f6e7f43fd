"""Settles an engine's context and slots, and says whether it fits, from the model's metadata alone.

What the operator wrote stays as it is. What was left out starts small, and grows in the order that the engine's
`Estimate` gives for as long as there is memory. Once an engine has loaded, what it really takes replaces the estimate.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

from cluster.common.errors import SlotbookError
from cluster.common.units import GIB, MIB, format_size
from cluster.config.engine_args import flag_number
from cluster.config.engines import ENGINES
from cluster.config.models import ModelConfig
from cluster.devices.estimate import Estimate, FixedEstimate
from cluster.devices.paged import PagedEstimate
from cluster.devices.per_slot import PerSlotEstimate
from cluster.devices.sleep import can_sleep
from cluster.protocol.booking import EngineSize
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import engine_for, parsers_for
from cluster.protocol.engines import EngineSpec, Footprint
from cluster.protocol.models import ModelMetadata, context_of

_CHOICES = {"context": [4096 * n for n in (2, 3, 4, 6, 8, 12, 16, 24, 32)], "slots": [2, 4, 8, 16, 32, 64]}
"""There are few, so that engines with about as much memory get the same values, and share a profile."""
_LEFT_FREE = 0.05
"""A pool that is larger than it must be leaves this part of the memory, for sleeping engines and for errors."""


def engine_spec(
    model: ModelConfig,
    metadata: ModelMetadata | None,
    devices: tuple[Device, ...],
    free_bytes: int,
    sold: EngineSize | None = None,
) -> EngineSpec:
    """Settles all that the configuration leaves open, for an engine that has `free_bytes` on each of its devices.

    It has at least the context and slots that were `sold`. If nothing fits, it is the smallest that would work.
    """
    engine, estimate = engine_for(model, devices[0], metadata), _estimate(model, metadata, devices[0])
    if devices[0].kind == "cpu" and estimate.growth:  # The rest of the machine needs memory too.
        free_bytes = (free_bytes + _least(model, metadata, devices[0])[0].total_bytes) // 2
    size = _grown(model, metadata, estimate, sold, free_bytes)
    need = estimate.footprint(**size, free_bytes=int(free_bytes * (1 - _LEFT_FREE)))
    if sold and need.kv_tokens * need.short_request_share < sold.kv_tokens:
        need = estimate.footprint(**size, free_bytes=free_bytes)
    parsers = parsers_for(model, engine, metadata)
    sleeps = can_sleep(model, engine, devices[0])
    return EngineSpec(model, engine, size["context"], size["slots"], devices, need, metadata, *parsers, sold, sleeps)


def least_bytes(model: ModelConfig, metadata: ModelMetadata | None, device: Device) -> float:
    """Returns the least memory in which the model runs, which is infinite if it cannot run on such a device."""
    try:
        need, estimate = _least(model, metadata, device)
    except SlotbookError:  # A node has refused such a model already, but a host may say that it did not.
        return math.inf
    return need.total_bytes if need.total_bytes <= estimate.limit_bytes else math.inf


def with_smaller_pool(spec: EngineSpec) -> EngineSpec | None:
    """Returns the engine with a quarter less KV memory, or None if it would lack the context written or sold."""
    need, estimate = spec.footprint, _estimate(spec.model, spec.metadata, spec.devices[0])
    free_bytes = need.total_bytes - need.kv_bytes // 4
    size = _grown(spec.model, spec.metadata, estimate, spec.sold, free_bytes)
    footprint = estimate.footprint(**size, free_bytes=free_bytes)
    smaller = replace(spec, context=size["context"], slots=size["slots"], footprint=footprint)
    return smaller if smaller.footprint.total_bytes < need.total_bytes else None


def with_shorter_context(spec: EngineSpec, longest: int) -> EngineSpec | None:
    """Returns the engine with a context of at most `longest` in the same pool, unless more was written or sold."""
    estimate = _estimate(spec.model, spec.metadata, spec.devices[0])
    least = _smallest(spec.model, spec.metadata, estimate, spec.sold)["context"]
    fitting = [one for one in (least, *_CHOICES["context"]) if least <= one <= min(longest, spec.context - 1)]
    return replace(spec, context=max(fitting)) if fitting else None


def check_servable(model: ModelConfig, metadata: ModelMetadata | None, device: Device) -> None:
    """Raises whatever would stop this model on this kind of device, however much memory were free."""
    engine = ENGINES[engine_for(model, device, metadata)]
    if metadata and engine.weights_format not in metadata.formats and engine.wrong_format_error:
        raise SlotbookError(engine.wrong_format_error.format(model=model))
    _least(model, metadata, device)


def explain_misfit(model: ModelConfig, metadata: ModelMetadata | None, device: Device, free_bytes: int) -> str:
    """Tells the operator how much memory the model needs, how much is free, and which setting would make it fit."""
    try:
        need, estimate = _least(model, metadata, device)
    except SlotbookError as error:
        return str(error)
    each = f" on each of {model.gpus} GPUs" if model.gpus > 1 else ""
    weights, kv, overhead = map(format_size, (need.weights_bytes, need.kv_bytes, need.overhead_bytes))
    parts = f" ({weights} of weights, {kv} of KV cache and {overhead} of overhead)" if need.kv_bytes else ""
    room = f"the most room is {format_size(max(free_bytes, 0))}, on {device.id}"
    if need.total_bytes > estimate.limit_bytes:
        room = f"its --gpu-memory-utilization allows {format_size(int(estimate.limit_bytes))} of {device.id}"
    fix = _suggest_fix(model, metadata, device, free_bytes)
    return f"Model {model.name} does not fit: it needs {format_size(need.total_bytes)}{each}{parts}, and {room}. {fix}"


def _suggest_fix(model: ModelConfig, metadata: ModelMetadata | None, device: Device, free_bytes: int) -> str:
    """Names the smallest change of `slots`, `context` or `gpus` that makes the model fit by itself."""

    def fits(**changes: int) -> bool:
        return least_bytes(model.model_copy(update=changes), metadata, device) <= free_bytes

    context = context_of(model, metadata)
    options: dict[str, Iterable[int]] = {
        "slots": range(model.slots - 1, 0, -1),
        "context": [context >> halvings for halvings in range(1, 20) if context >> halvings >= 256],
        "gpus": [count for count in (2, 4, 8, 16) if count > model.gpus and device.kind != "cpu"],
    }
    best = {key: next((n for n in values if fits(**{key: n})), None) for key, values in options.items()}
    if fixes := [f"{key}: {value}" for key, value in best.items() if value]:
        return f"It would fit with {' or '.join(fixes)}."
    return "Free some memory, or choose a smaller or more quantised model."


def _least(model: ModelConfig, metadata: ModelMetadata | None, device: Device) -> tuple[Footprint, Estimate]:
    estimate = _estimate(model, metadata, device)
    return estimate.footprint(**_smallest(model, metadata, estimate, None), free_bytes=0), estimate


def _smallest(
    model: ModelConfig, metadata: ModelMetadata | None, estimate: Estimate, sold: EngineSize | None
) -> dict[str, int]:
    context = context_of(model, metadata)
    slots = model.slots if "slots" in model.model_fields_set else estimate.fewest_slots or model.slots
    if sold:
        longest = (metadata and metadata.longest_context) or sold.context  # The operator may have changed the source.
        context, slots = max(context, min(sold.context, longest)), max(slots, sold.slots or model.slots)
    return {"context": context, "slots": slots}


def _grown(
    model: ModelConfig, metadata: ModelMetadata | None, estimate: Estimate, sold: EngineSize | None, free_bytes: int
) -> dict[str, int]:
    size = _smallest(model, metadata, estimate, sold)
    for key, most in (step for step in estimate.growth if step[0] not in model.model_fields_set):
        limit = min(most, (metadata and metadata.native_context) or size[key]) if key == "context" else most
        for value in (value for value in (*_CHOICES[key], limit) if size[key] < value <= limit):
            if not estimate.suits(**size | {key: value}, free_bytes=free_bytes):
                break
            size[key] = value
    return size


def _estimate(model: ModelConfig, metadata: ModelMetadata | None, device: Device) -> Estimate:
    engine = engine_for(model, device, metadata)
    if engine == "simulated" and device.kind == "cpu":
        return FixedEstimate(64 * MIB)
    if model.engine == "simulated" and (gib := flag_number(model.engine_args, "--memory-gib")) is not None:
        return FixedEstimate(math.ceil(gib * GIB))
    if metadata is None:
        share = flag_number(model.engine_args, "--gpu-memory-utilization")
        return FixedEstimate(math.ceil(share * device.memory_bytes) if share else 2 * GIB)
    if ENGINES[engine].kv_cache == "none":  # ONNX Runtime keeps a repacked copy of the weights.
        return FixedEstimate(2 * (metadata.onnx_bytes or metadata.weights_bytes), 384 * MIB)
    is_per_slot = ENGINES[engine].kv_cache == "per_slot" or metadata.format == "gguf"
    return (PerSlotEstimate if is_per_slot else PagedEstimate)(model, metadata, device)
