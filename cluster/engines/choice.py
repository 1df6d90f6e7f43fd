"""Which devices a model may run on, and which engine serves it there."""

from collections.abc import Iterable

from cluster.config import Dialect, EngineName, ModelConfig
from cluster.devices.device import Device
from cluster.models.facts import Facts

DIALECTS: dict[EngineName, Dialect] = {"vllm": "vllm", "llamacpp": "llamacpp", "simulated": "vllm"}


def devices_for(model: ModelConfig, devices: Iterable[Device]) -> list[Device]:
    if not model.runs_engines:
        return []
    return [device for device in devices if _suits(model, device)]


def engine_for(model: ModelConfig, device: Device, facts: Facts | None) -> EngineName:
    if device.kind == "simulated":
        return "simulated"
    if model.engine != "auto":
        return model.engine
    return "llamacpp" if device.kind == "cpu" or (facts and facts.format == "gguf") else "vllm"


def is_simulated(model: ModelConfig, device: Device) -> bool:
    return engine_for(model, device, None) == "simulated"


def devices_needed(model: ModelConfig) -> int:
    return max(model.gpus, 1)


def _suits(model: ModelConfig, device: Device) -> bool:
    if device.kind == "cpu":
        # A CPU beside GPUs is not bookable, and generates only when a model asks for it.
        return model.gpus == 0 or (model.gpus == 1 and device.bookable)
    if device.kind == "gpu" and model.engine == "simulated":
        return False
    return model.gpus > 0
