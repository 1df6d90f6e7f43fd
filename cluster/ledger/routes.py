"""Where each model's requests may go, from what is booked and what is running."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from cluster.booking import clearing
from cluster.booking.booking import Booking
from cluster.booking.pricing import TokenPrices
from cluster.config import GatewayConfig, ModelConfig, ProviderConfig
from cluster.engines.choice import DIALECTS, serves_everyone
from cluster.evidence import Evidence, Profile, engine_keys, provider_device, provider_profile_key, provider_replica
from cluster.ledger.books import Books
from cluster.ledger.messages import Hold, Replica, Route
from cluster.reconcile.state import Desired, Observed, Outlook
from cluster.runtime.status import EngineStatus


def build_routes(
    desired: Desired, observed: Observed, outlook: Outlook, books: Books, limits: GatewayConfig, now: datetime
) -> dict[str, Route]:
    on_device: dict[str, list[Booking]] = defaultdict(list)
    for booking in desired.bookings:
        for device in booking.devices:
            on_device[device].append(booking)

    def booked(replica: Replica, model: str) -> Replica:
        bookings = list({b.id: b for device in sorted(replica.devices) for b in on_device[device]}.values())
        return _with_bookings(replica, model, bookings, limits, now) if bookings else replica

    replicas: dict[str, list[Replica]] = defaultdict(list)
    # A model that was removed keeps a route while its engines drain, so that their load is still reported.
    models = {engine.spec.model.name: engine.spec.model for engine in observed.engines} | dict(desired.models)
    for engine in observed.engines:
        name = engine.spec.model.name
        replica = _engine(engine, models[name].check_tolerance, books)
        replicas[name].append(
            replica if serves_everyone(engine.spec.model, engine.spec.devices[0]) else booked(replica, name)
        )
    for name, model in models.items():
        replicas[name] += [
            booked(_provider(model, n, provider, books), name) for n, provider in enumerate(model.providers)
        ]

    closing = [booking for booking in desired.bookings if clearing.is_closed(booking, limits.drain_timeout, now)]
    ended = books.ended_since(now - limits.booking_grace)
    in_grace = [booking for booking in ended if clearing.is_in_grace(booking, limits.booking_grace, now)]
    return {
        name: replace(
            _route(model, replicas[name], desired, outlook),
            holds=tuple(_hold(booking) for booking in closing if booking.model == name),
            covered=frozenset(b.id for b in (*closing, *in_grace) if b.model == name),
        )
        for name, model in models.items()
    }


def _route(model: ModelConfig, replicas: list[Replica], desired: Desired, outlook: Outlook) -> Route:
    problem = outlook.models.get(model.name)
    no_engine = None if model.runs_engines else f"No provider of {model.name} is answering."
    return Route(
        model=model.name,
        context=model.context,
        slots=max([model.slots if model.runs_engines else 0, *(provider.slots for provider in model.providers)]),
        task=model.task,
        prices=TokenPrices.of(model.prices),
        long_input=(model.long_input or model.context // 2) if model.task == "generate" else None,
        long_slots=model.long_slots,
        pace_seats=model.pace_seats,
        replicas=tuple(replicas),
        problem=problem.summary if problem else no_engine,
        removed=model.name not in desired.models,
    )


def _with_bookings(
    replica: Replica, model: str, bookings: Sequence[Booking], limits: GatewayConfig, now: datetime
) -> Replica:
    ours = [b for b in bookings if b.model == model and replica.devices == set(b.devices)]
    if others := [booking for booking in bookings if booking not in ours]:  # it must make way for another engine
        is_overdue = any(now >= max(b.taken_at, b.made_at) + limits.drain_timeout for b in others)
        return replace(replica, spot_slots=0, spot_kept=0 if is_overdue else None)
    closing = [booking for booking in ours if clearing.is_closed(booking, limits.drain_timeout, now)]
    evicting = [booking for booking in closing if clearing.evicts(booking, limits.drain_timeout, now)]
    return replace(
        replica,
        holds=tuple(map(_hold, closing)),
        spot_slots=clearing.spot_room(closing, now),
        spot_kept=clearing.spot_room(evicting, now),
    )


def _engine(engine: EngineStatus, tolerance: float, books: Books) -> Replica:
    spec, model, kv_tokens = engine.spec, engine.spec.model, engine.spec.footprint.kv_tokens
    fingerprint_key, profile_key = engine_keys(engine)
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
        node=spec.devices[0].node,
        state=engine.state,
        generation=engine.generation,
        socket=engine.socket,
        kv_tokens=kv_tokens if model.task == "generate" and kv_tokens < model.slots * spec.context else None,
        profile=_profile(books, profile_key),
        devices=frozenset(spec.device_ids),
        evidence=evidence if engine.build else None,
    )


def _provider(model: ModelConfig, number: int, provider: ProviderConfig, books: Books) -> Replica:
    profile_key = provider_profile_key(model, provider)
    # On a server that others use a profile means nothing, and its requests may cost money.
    evidence = Evidence(None, profile_key, model.context, model.check_tolerance, profiled=profile_key in books.profiles)
    return Replica(
        id=provider_replica(model.name, number),
        slots=provider.slots,
        dialect=provider.dialect,
        served_name=provider.served_name or model.name,
        url=provider.url,
        is_provider=True,
        api_key_env=provider.api_key_env,
        overflow_only=provider.overflow_only,
        profile=_profile(books, profile_key),
        devices=frozenset([provider_device(provider)]),
        evidence=evidence if provider.exclusive else None,
    )


def _profile(books: Books, key: str) -> Profile | None:
    return books.profiles[key].profile if key in books.profiles else None


def _hold(booking: Booking) -> Hold:
    return Hold(booking.id, booking.tenant, booking.is_active, frozenset(booking.keys), booking.seat)
