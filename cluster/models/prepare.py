"""What a model needs from the store in order to run on a given device."""

from collections.abc import Sequence

from cluster.config.schema import ModelConfig
from cluster.devices.fit import check_servable
from cluster.models.hub import HubUnreachable
from cluster.models.store import ModelStore
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_for, engine_for
from cluster.protocol.facts import Facts
from cluster.protocol.progress import OnProgress
from cluster.protocol.weights import Weights


def inspect_for(store: ModelStore, model: ModelConfig, devices: Sequence[Device]) -> Facts | None:
    """Raises for a model that can never run on a node's `devices`, before any weights are downloaded."""
    try:
        facts = store.inspect(model) if model.source else None
    except HubUnreachable:
        if any(engine_for(model, device, None) != "simulated" for device in devices_for(model, devices, None)):
            raise
        facts = None  # a simulation takes only its size from the model
    for device in devices_for(model, devices, facts)[:1]:
        check_servable(model, facts, device)
    return facts


def fetch_for(
    store: ModelStore, model: ModelConfig, device: Device, facts: Facts | None, on_progress: OnProgress
) -> Weights | None:
    engine = engine_for(model, device, facts)
    return None if engine == "simulated" else store.fetch(model, on_progress, as_gguf=engine == "llamacpp")


def is_intact_for(
    store: ModelStore, model: ModelConfig, device: Device, facts: Facts | None, digest: str | None = None
) -> bool | None:
    engine = engine_for(model, device, facts)
    return engine == "simulated" or store.is_intact(model, as_gguf=engine == "llamacpp", digest=digest)
