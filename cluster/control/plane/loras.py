"""Says which replicas serve a model's LoRA adapters, and why an adapter has none."""

from collections.abc import Mapping, Sequence

from cluster.config.engines import ENGINES
from cluster.config.models import ModelConfig
from cluster.protocol.engines import EngineStatus
from cluster.protocol.snapshot import PublishedBooking, Replica, RouteLora, TokenPrices


def served_loras(engine: EngineStatus, bookings: Sequence[PublishedBooking]) -> dict[str, str]:
    """Returns a replica's `loras`."""
    if _would_stall_seats(engine, bookings):
        return {}
    return {key: lora.served_as for key, lora in engine.loras.items() if lora.served_as}


def route_loras(
    model: ModelConfig, replicas: Sequence[Replica], engines: Mapping[str, EngineStatus]
) -> dict[str, RouteLora]:
    """Returns a route's `loras`. `engines` are by their ids."""
    found = {}
    for key, lora in model.loras.items():
        config = model.adapters[lora.name]
        able = (one for one in replicas if not (one.is_provider or one.is_untrusted))
        reasons = [_why_not(key, engines[one.id], one.bookings) for one in able]
        problem = f"The adapter {lora.name} {reasons[0]}." if reasons and all(reasons) else None
        prices = model.prices_of(config)
        found[lora.name] = RouteLora(
            lora.name,
            key,
            TokenPrices.of(prices),
            prices.listed,
            config.tenants,
            problem,
            TokenPrices.for_batches(prices),
        )
    return found


def _why_not(key: str, engine: EngineStatus, bookings: Sequence[PublishedBooking]) -> str | None:
    """Returns why waiting would not get the adapter from this engine, in words that tenants may read."""
    state = engine.loras[key].state if key in engine.loras else "loading"
    if state == "failed":
        return "could not be loaded. Ask the operator, who can see why"
    if state == "needs_restart" and bookings:
        return "is new, and its model's engine can take it only once no booking is using that"
    return "is not served while its model's engine has seats" if _would_stall_seats(engine, bookings) else None


def _would_stall_seats(engine: EngineStatus, bookings: Sequence[PublishedBooking]) -> bool:
    """llama.cpp steps only sequences with the same adapter together, and the others stand still meanwhile."""
    return ENGINES[engine.spec.engine].loras == "at_start" and any(booking.seat for booking in bookings)
