"""Where each model's requests may go, from what is booked and what is running."""

from collections.abc import Mapping
from datetime import datetime

from cluster.booking.booking import Booking
from cluster.booking.pricing import TokenPrices
from cluster.config import ModelConfig, ProviderConfig
from cluster.engines.choice import DIALECTS, serves_everyone
from cluster.evidence import Evidence, key_of
from cluster.ledger.books import Books
from cluster.ledger.messages import Hold, Replica, Route
from cluster.reconcile.state import Desired, Observed, Outlook
from cluster.runtime.status import EngineStatus


def build_routes(
    desired: Desired, observed: Observed, outlook: Outlook, books: Books, now: datetime
) -> dict[str, Route]:
    holds = {device: _hold(booking, desired, now) for booking in desired.bookings for device in booking.devices}
    engines = observed.engines
    # A model that was removed keeps a route while its engines drain, so that their load is still reported.
    models = {engine.spec.model.name: engine.spec.model for engine in engines} | dict(desired.models)
    routes = {}
    for name, model in models.items():
        replicas = [
            _engine(engine, model.check_tolerance, holds, books) for engine in engines if engine.spec.model.name == name
        ]
        replicas += [_provider(model, number, provider, books) for number, provider in enumerate(model.providers)]
        routes[name] = _route(model, replicas, desired, outlook)
    return routes


def _route(model: ModelConfig, replicas: list[Replica], desired: Desired, outlook: Outlook) -> Route:
    bookers: dict[str, bool] = {}
    for booking in desired.bookings:
        if booking.model == model.name:
            bookers[booking.tenant] = booking.is_active or bookers.get(booking.tenant, False)
    problem = outlook.models.get(model.name)
    no_engine = None if model.runs_engines else f"No provider of {model.name} is answering."
    return Route(
        model=model.name,
        context=model.context,
        slots=max([model.slots if model.runs_engines else 0, *(provider.slots for provider in model.providers)]),
        task=model.task,
        prices=TokenPrices.of(model.prices),
        replicas=tuple(replicas),
        bookers=bookers,
        problem=problem.summary if problem else no_engine,
        removed=model.name not in desired.models,
    )


def _engine(engine: EngineStatus, tolerance: float, holds: Mapping[str, Hold], books: Books) -> Replica:
    spec, model = engine.spec, engine.spec.model
    held = (holds.get(device.id) for device in spec.devices if not serves_everyone(model, device))
    # Whatever can change an answer; then, whatever else can change the speed.
    numerics = (engine.weights_digest, engine.build, spec.devices[0].type, len(spec.devices), model.task)
    settings = (model.quantization, model.kv_cache_dtype, model.reasoning_parser, model.engine_args, model.engine_env)
    fingerprint_key, profile_key = key_of(*numerics, *settings), key_of(*numerics, *settings, model.slots, spec.context)
    recorded = books.fingerprints.get(fingerprint_key)
    evidence = Evidence(
        fingerprint_key,
        profile_key,
        spec.context,
        tolerance,
        fingerprint=recorded.steps if recorded else None,
        profiled=profile_key in books.profiles,
        files_intact=engine.files_intact,
        hashes_suffice=model.task == "embed",
    )
    return Replica(
        id=spec.id,
        slots=model.slots,
        dialect=DIALECTS[spec.engine],
        served_name=model.name,
        state=engine.state,
        generation=engine.generation,
        socket=engine.socket,
        hold=next(filter(None, held), None),
        devices=frozenset(spec.device_ids),
        evidence=evidence if engine.build else None,
    )


def _provider(model: ModelConfig, number: int, provider: ProviderConfig, books: Books) -> Replica:
    served_name = provider.served_name or model.name
    profile_key = key_of(provider.url, served_name, provider.slots, model.context)
    # On a server that others use a profile means nothing, and its requests may cost money.
    evidence = Evidence(None, profile_key, model.context, model.check_tolerance, profiled=profile_key in books.profiles)
    return Replica(
        id=f"{model.name}@provider-{number}",
        slots=provider.slots,
        dialect=provider.dialect,
        served_name=served_name,
        url=provider.url,
        is_provider=True,
        api_key_env=provider.api_key_env,
        devices=frozenset([provider.url]),
        evidence=evidence if provider.exclusive else None,
    )


def _hold(booking: Booking, desired: Desired, now: datetime) -> Hold:
    evict = booking.is_active or now - booking.start >= desired.drain_timeout
    return Hold(booking.id, booking.tenant, booking.is_active, evict)
