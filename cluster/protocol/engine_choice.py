"""Which devices a model may run on, and which engine serves it there."""

from collections.abc import Iterable

from cluster.config.engines import EngineName
from cluster.config.schema import ModelConfig
from cluster.protocol.devices import Device
from cluster.protocol.facts import ModelMetadata


def devices_for(model: ModelConfig, devices: Iterable[Device], facts: ModelMetadata | None) -> list[Device]:
    """Without `facts`, wherever a model of unknown format would go."""
    if not model.runs_engines:
        return []
    on_cpu = model.gpus == 0 or _is_onnx(model, facts)
    return [device for device in devices if _suits(model, device, on_cpu)]


def engine_for(model: ModelConfig, device: Device, facts: ModelMetadata | None) -> EngineName:
    if _is_onnx(model, facts):
        return "onnx"
    if device.kind == "simulated":
        return "simulated"
    if model.engine != "auto":
        return model.engine
    if model.task == "embed":
        return "onnx" if device.kind == "cpu" else "vllm"
    return "llamacpp" if device.kind == "cpu" or (facts and facts.format == "gguf") else "vllm"


def devices_needed(model: ModelConfig) -> int:
    return max(model.gpus, 1)


def serves_everyone(model: ModelConfig, device: Device) -> bool:
    """An embedder on a CPU, which a booking of that CPU does not displace."""
    return model.task == "embed" and device.kind == "cpu"


def _is_onnx(model: ModelConfig, facts: ModelMetadata | None) -> bool:
    if model.engine == "auto" and model.task == "embed":
        return facts is None or facts.format == "onnx"
    return model.engine == "onnx"


def _suits(model: ModelConfig, device: Device, on_cpu: bool) -> bool:
    if device.kind == "cpu":
        # A CPU beside GPUs is not bookable, and takes only what cannot go elsewhere.
        return on_cpu or (model.gpus == 1 and device.bookable)
    return not on_cpu and not (device.kind == "gpu" and model.engine == "simulated")
