"""Prepares a model for a device, which decides the engine and so the files that the store must provide."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cluster.config.engines import ENGINES, EngineName, WeightsFormat
from cluster.config.models import ModelConfig
from cluster.config.source import parse_source
from cluster.devices.fit import check_servable
from cluster.devices.placement_map import PlacementMap
from cluster.models.hub import HubUnreachable, is_public
from cluster.models.store import ModelStore
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_for, engine_for, speculation
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.models import ModelMetadata, OnProgress, Sharing, Weights


@dataclass(frozen=True)
class ModelFit:
    """Where and how a model would run if it had the devices to itself."""

    device: Device
    engine: EngineName
    metadata: ModelMetadata | None
    need_bytes: int


def check_fit(model: ModelConfig, store: ModelStore, statuses: Sequence[DeviceStatus]) -> ModelFit | str:
    """Returns where the model would run, or the reason why it does not fit. It raises if the model is misconfigured."""
    usable = [status.device for status in statuses if status.state == "ready"]
    metadata = inspect_for(store, model, usable)
    devices = devices_for(model, usable, metadata)
    empty = PlacementMap(replace(status, engines=()) for status in statuses)
    if (placement := empty.find_placement(model, metadata, devices)) is None:
        return empty.explain_no_capacity(model, metadata, devices, ())
    spec = placement.spec
    return ModelFit(spec.devices[0], spec.engine, metadata, spec.footprint.total_bytes)


def inspect_for(store: ModelStore, model: ModelConfig, devices: Sequence[Device]) -> ModelMetadata | None:
    """Reads the model's metadata, and raises if it could never run on `devices`, before any weights are downloaded."""
    require_servable(model, metadata := read_metadata(store, model, devices), devices)
    return metadata


def read_metadata(store: ModelStore, model: ModelConfig, devices: Sequence[Device]) -> ModelMetadata | None:
    try:
        return store.inspect(model) if model.source else None
    except HubUnreachable:
        if any(_format_needed(model, device, None) for device in devices_for(model, devices, None)):
            raise
        return None  # The simulator takes only its size from the metadata, and can do without.


def require_servable(model: ModelConfig, metadata: ModelMetadata | None, devices: Sequence[Device]) -> None:
    for device in devices_for(model, devices, metadata)[:1]:
        check_servable(model, metadata, device)


def sharing_of(store: ModelStore, model: ModelConfig) -> Sharing:
    """Asks the hub whether the model and its draft model are public, and fetches the tokenizer of one that is."""
    for source in map(parse_source, filter(None, (model.source, speculation(model).source))):
        if isinstance(source, Path) or not is_public(source.repo):
            return Sharing()
    tokenizer = store.fetch_tokenizer(model) if model.source else None
    return Sharing(is_public=True, tokenizer=str(tokenizer) if tokenizer else None)


def fetch_for(
    store: ModelStore, model: ModelConfig, device: Device, metadata: ModelMetadata | None, on_progress: OnProgress
) -> Weights | None:
    """Fetches the weights in the format that the device's engine loads. It returns None if the engine needs none."""
    needed = _format_needed(model, device, metadata)
    return store.fetch(model, on_progress, as_gguf=needed == "gguf", as_onnx=needed == "onnx") if needed else None


def is_intact_for(
    store: ModelStore, model: ModelConfig, device: Device, metadata: ModelMetadata | None, digest: str | None = None
) -> bool | None:
    """Says whether the files that the device's engine loads have the right hashes, or None if some are missing."""
    needed = _format_needed(model, device, metadata)
    return not needed or store.is_intact(model, as_gguf=needed == "gguf", as_onnx=needed == "onnx", digest=digest)


def _format_needed(model: ModelConfig, device: Device, metadata: ModelMetadata | None) -> WeightsFormat | None:
    return ENGINES[engine_for(model, device, metadata)].weights_format
