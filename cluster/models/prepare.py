"""What a model needs from the store in order to run on a given device."""

from cluster.config import ModelConfig
from cluster.devices.device import Device
from cluster.devices.fit import check_servable
from cluster.engines.choice import engine_for, is_simulated
from cluster.models.facts import Facts
from cluster.models.hub import HubUnreachable
from cluster.models.progress import OnProgress
from cluster.models.store import ModelStore
from cluster.models.weights import Weights


def inspect_for(store: ModelStore, model: ModelConfig, device: Device) -> Facts | None:
    """Raises for a model that can never run there, before any weights are downloaded."""
    try:
        facts = store.inspect(model) if model.source else None
    except HubUnreachable:
        if not is_simulated(model, device):
            raise
        facts = None  # a simulation takes only its size from the model
    check_servable(model, facts, device)
    return facts


def fetch_for(
    store: ModelStore, model: ModelConfig, device: Device, facts: Facts | None, on_progress: OnProgress
) -> Weights | None:
    engine = engine_for(model, device, facts)
    return None if engine == "simulated" else store.fetch(model, on_progress, as_gguf=engine == "llamacpp")
