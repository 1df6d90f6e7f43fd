"""Plans a model on imagined devices, with the same functions that place and start a real engine."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from cluster.common.errors import SlotbookError
from cluster.common.paths import Paths
from cluster.common.units import MIB, format_size
from cluster.config.models import ModelConfig
from cluster.config.schema import CacheConfig
from cluster.devices.fit import check_servable, engine_spec, explain_misfit, least_bytes
from cluster.engines.adapter import EngineLaunch, EngineProgram, adapter_for
from cluster.models.outline import list_outline
from cluster.models.store import ModelStore
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_for, devices_needed
from cluster.protocol.engines import EngineSpec
from cluster.protocol.models import Weights


def parse_memory(text: str) -> int:
    try:
        size = int(TypeAdapter(ByteSize).validate_python(text.strip()))
    except ValidationError:
        size = 0
    if size < MIB:
        raise SlotbookError(f"--gpu-memory {text} is not the size of a GPU. Write it with its unit, as in 80GiB.")
    return size


def plan_model(model: ModelConfig, memory_bytes: int) -> dict[str, Any]:
    """Raises only if the source cannot be read. A model that runs on the CPU is given as much memory there."""
    # The real cache would pin the repository's branch to today's commit.
    with TemporaryDirectory() as scratch:
        metadata = ModelStore(Path(scratch), CacheConfig(), list_outline).inspect(model)
    gpu, cpu = Device("the GPU", "", "gpu", "", memory_bytes), Device("the CPU", "", "cpu", "", memory_bytes)
    device = next(iter(devices_for(model, [gpu, cpu], metadata)), replace(gpu, kind="simulated"))
    try:
        check_servable(model, metadata, device)
    except SlotbookError as error:
        return {"fits": False, "summary": str(error), "context": model.context, "slots": model.slots, "command": []}
    spec = engine_spec(model, metadata, (device,) * devices_needed(model), memory_bytes)
    where = f"each of {model.gpus} GPUs" if model.gpus > 1 else device.id
    summary = f"It fits, in {format_size(spec.footprint.total_bytes)} of {format_size(memory_bytes)} on {where}."
    if not (fits := least_bytes(model, metadata, device) <= memory_bytes):
        summary = explain_misfit(model, metadata, device, memory_bytes)
    chosen = {key: getattr(spec, key) for key in ("engine", "context", "slots", "tool_parser", "reasoning_parser")}
    memory = {key: getattr(spec.footprint, key) for key in ("weights_bytes", "kv_bytes", "kv_tokens", "overhead_bytes")}
    return {"fits": fits, "summary": summary, **chosen, **memory, "command": _command(spec)}


def _command(spec: EngineSpec) -> list[str]:
    """Returns the engine's command, with capitals for the paths that only a node knows."""
    adapter = adapter_for(spec.engine)
    weights = Weights(Path("WEIGHTS"), "FILE", "")
    return adapter.command(
        EngineLaunch(spec, EngineProgram(Path(adapter.program), ""), weights, Path("SOCKET"), Paths.find())
    )
