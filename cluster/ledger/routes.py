"""Where each model's requests may go, from what is booked and what is running."""

from collections.abc import Mapping
from datetime import datetime

from cluster.booking.booking import Booking
from cluster.booking.pricing import TokenPrices
from cluster.config import ModelConfig
from cluster.engines.choice import DIALECTS
from cluster.ledger.messages import Hold, Replica, Route
from cluster.reconcile.state import Desired, Observed, Outlook
from cluster.runtime.status import EngineStatus


def build_routes(desired: Desired, observed: Observed, outlook: Outlook, now: datetime) -> dict[str, Route]:
    holds = {device: _hold(booking, desired, now) for booking in desired.bookings for device in booking.devices}
    return {name: _route(model, desired, observed, outlook, holds) for name, model in desired.models.items()}


def providers_of(model: ModelConfig) -> list[Replica]:
    return [
        Replica(
            id=f"{model.name}@provider-{number}",
            slots=provider.slots,
            dialect=provider.dialect,
            served_name=provider.served_name or model.name,
            url=provider.url,
            is_provider=True,
            api_key_env=provider.api_key_env,
        )
        for number, provider in enumerate(model.providers)
    ]


def _route(
    model: ModelConfig, desired: Desired, observed: Observed, outlook: Outlook, holds: Mapping[str, Hold]
) -> Route:
    engines = [_replica(engine, holds) for engine in observed.engines if engine.spec.model.name == model.name]
    providers = providers_of(model)
    bookers: dict[str, bool] = {}
    for booking in desired.bookings:
        if booking.model == model.name:
            bookers[booking.tenant] = booking.is_active or bookers.get(booking.tenant, False)
    problem = outlook.models.get(model.name)
    no_engine = None if model.runs_engines else f"No provider of {model.name} is answering."
    return Route(
        model=model.name,
        context=model.context,
        slots=max([model.slots if model.runs_engines else 0, *(provider.slots for provider in providers)]),
        prices=TokenPrices.of(model.prices),
        replicas=(*engines, *providers),
        bookers=bookers,
        problem=problem.summary if problem else no_engine,
    )


def _replica(engine: EngineStatus, holds: Mapping[str, Hold]) -> Replica:
    spec = engine.spec
    return Replica(
        id=spec.id,
        slots=spec.model.slots,
        dialect=DIALECTS[spec.engine],
        served_name=spec.model.name,
        state=engine.state,
        generation=engine.generation,
        socket=engine.socket,
        hold=next((holds[device] for device in spec.device_ids if device in holds), None),
    )


def _hold(booking: Booking, desired: Desired, now: datetime) -> Hold:
    evict = booking.is_active or now - booking.start >= desired.drain_timeout
    return Hold(booking.id, booking.tenant, booking.is_active, evict)
