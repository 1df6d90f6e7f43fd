"""Works out which of the machines that can be rented would serve a model, before any is paid for."""

from contextlib import suppress
from dataclasses import replace

from cluster.common.errors import SlotbookError
from cluster.config.models import ModelConfig
from cluster.config.rent import FlavorConfig, RentConfig
from cluster.devices.fit import check_servable, least_bytes
from cluster.protocol.actual_state import ActualState
from cluster.protocol.devices import SIMULATED_TYPE, Device
from cluster.protocol.engine_choice import devices_for
from cluster.protocol.host_offer import HostOffer
from cluster.protocol.hosts import HostTerms

_HOST = "a rented host"


def flavors_for(rent: RentConfig, model: ModelConfig, actual: ActualState) -> list[FlavorConfig]:
    """Returns the flavors that could run the model, with the cheapest first. Its size must have been read."""
    is_inspected = any(cached.inspected for cached in actual.cached_by_node(model).values())
    terms, offer = HostTerms(_HOST, rent.trusted), HostOffer(allows=rent.allow)
    joined = replace(actual, hosts={**actual.hosts, _HOST: terms}, offers={**actual.offers, _HOST: offer})
    if not is_inspected or joined.refusal(model, _HOST) or not (rent.trusted or actual.is_cleared(model)):
        return []
    suited = (f for f in rent.flavors if f.gpus >= model.gpus and can_run(model, _device_of(f), actual))
    return sorted(suited, key=lambda flavor: flavor.hour_price)


def can_run(model: ModelConfig, device: Device, actual: ActualState) -> bool:
    """Says whether the model would run on such devices, if it had them to itself."""
    metadata = actual.metadata(model)
    with suppress(SlotbookError):
        if devices_for(model, [device], metadata):
            check_servable(model, metadata, device)
            return least_bytes(model, metadata, device) <= device.memory_bytes
    return False


def _device_of(flavor: FlavorConfig) -> Device:
    return Device(
        "", "", "simulated" if flavor.gpu_type == SIMULATED_TYPE else "gpu", flavor.gpu_type, flavor.gpu_memory
    )
