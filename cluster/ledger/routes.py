"""Where each model's requests may go, from what is booked and what is running."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from operator import attrgetter
from typing import NamedTuple

from cluster.booking import preemption
from cluster.config.engines import DIALECTS
from cluster.config.gateway import GatewayConfig
from cluster.config.models import ModelConfig, ProviderConfig
from cluster.ledger.outages import Outages
from cluster.ledger.state import LedgerState
from cluster.protocol.booking import Booking, DeviceSet
from cluster.protocol.engine_choice import is_cpu_embedder
from cluster.protocol.engines import EngineStatus
from cluster.protocol.reconcile import ActualState, ReconcileStatus, TargetState
from cluster.protocol.snapshot import ANY_WEIGHTS, BookingHold, Replica, Route, TokenPrices
from cluster.protocol.verification import (
    Profile,
    VerificationSpec,
    engine_keys,
    provider_device,
    provider_profile_key,
    provider_replica,
)


class _Terms(NamedTuple):
    """What bookings make of a replica; `Replica` says what each means."""

    holds: tuple[BookingHold, ...] = ()
    spot_slots: int | None = None
    spot_preempt_above: int | None = None


class _Booked:
    def __init__(self, desired: TargetState, drain_timeout: timedelta, now: datetime) -> None:
        self._drain_timeout = drain_timeout
        self._now = now
        self._on_device: dict[str, list[Booking]] = defaultdict(list)
        self._holds: dict[str, BookingHold] = {}
        self.holds_of: dict[str, list[BookingHold]] = defaultdict(list)
        """By model."""
        keeping = {name for name, model in desired.models.items() if not model.lend_seats}
        for booking in desired.bookings:
            for device in booking.devices:
                self._on_device[device].append(booking)
            if booking.is_active or preemption.closes_to_spot(booking, drain_timeout, now):
                keys, lends = frozenset(booking.keys), booking.model not in keeping if booking.seat else booking.lend
                hold = BookingHold(booking.id, booking.tenant, booking.is_active, keys, booking.seat, lends)
                self._holds[booking.id] = hold
                self.holds_of[booking.model].append(hold)

    def on(self, site: DeviceSet) -> list[Booking]:
        return [booking for device in site for booking in self._on_device.get(device, ())]

    def terms(self, model: str, site: DeviceSet) -> _Terms:
        drain_timeout, now = self._drain_timeout, self._now
        bookings = {booking.id: booking for booking in self.on(site)}.values()
        if not bookings:
            return _Terms()
        if others := [b for b in bookings if b.model != model or (b.devices != site and set(b.devices) != set(site))]:
            is_overdue = any(now >= max(b.taken_at, b.made_at) + drain_timeout for b in others)
            return _Terms((), 0, 0 if is_overdue else None)  # it must make way for another engine
        closing = [booking for booking in bookings if booking.id in self._holds]
        evicting = [booking for booking in closing if preemption.preempts_spot(booking, drain_timeout, now)]
        slots = preemption.slots_left_for_spot(closing, now)
        kept = slots if len(evicting) == len(closing) else preemption.slots_left_for_spot(evicting, now)
        return _Terms(tuple(self._holds[booking.id] for booking in closing), slots, kept)


class _Made(NamedTuple):
    engine: EngineStatus
    bookings: list[Booking]
    replica: Replica


class Router:
    """Few replicas change between two steps. Keeping the rest also makes two snapshots quick to compare."""

    def __init__(self) -> None:
        self._made: dict[str, _Made] = {}
        self._basis: object = None

    def routes(
        self,
        desired: TargetState,
        observed: ActualState,
        outlook: ReconcileStatus,
        books: LedgerState,
        limits: GatewayConfig,
        now: datetime,
    ) -> dict[str, Route]:
        booked = _Booked(desired, limits.drain_timeout, now)
        # A model that was removed keeps a route while its engines drain, so that their load is still reported.
        models = {engine.spec.model.name: engine.spec.model for engine in observed.engines} | dict(desired.models)
        replicas = self._engines(observed.engines, models, booked, books)
        for name, model in models.items():
            for number, provider in enumerate(model.providers):
                terms = booked.terms(name, (provider_device(provider),))
                replicas[name].append(_provider(model, number, provider, terms, books))

        in_grace: dict[str, list[str]] = defaultdict(list)
        for ended in books.ended_since(now - limits.booking_grace):
            if preemption.is_in_grace(ended, limits.booking_grace, now):
                in_grace[ended.model].append(ended.id)
        outages = Outages(desired, observed, outlook, books, limits, now)
        return {
            name: replace(
                _route(model, replicas[name], desired, outlook),
                holds=tuple(booked.holds_of[name]),
                covered=frozenset([hold.booking for hold in booked.holds_of[name]] + in_grace[name]),
                outages=outages.of(model, booked.holds_of[name], replicas[name]),
            )
            for name, model in models.items()
        }

    def _engines(
        self, engines: Iterable[EngineStatus], models: Mapping[str, ModelConfig], booked: _Booked, books: LedgerState
    ) -> dict[str, list[Replica]]:
        basis = (models, books.fingerprints.version, books.profiles.version)
        earlier, self._made, self._basis = self._made if basis == self._basis else {}, {}, basis
        replicas: dict[str, list[Replica]] = defaultdict(list)
        for engine in sorted(engines, key=attrgetter("created_at")):  # light loads go to the first, so the newest idle
            spec, model = engine.spec, models[engine.spec.model.name]
            bookings = [] if is_cpu_embedder(spec.model, spec.devices[0]) else booked.on(spec.device_ids)
            if not (made := earlier.get(spec.id)) or (made.engine, made.bookings) != (engine, bookings):
                terms = booked.terms(model.name, spec.device_ids) if bookings else _Terms()
                made = _Made(engine, bookings, _engine(engine, model.check_tolerance, terms, books))
            if len(made.replica.holds) == len(bookings) and not made.replica.is_changing:  # else time changes it
                self._made[spec.id] = made
            replicas[model.name].append(made.replica)
        return replicas


def _route(model: ModelConfig, replicas: list[Replica], desired: TargetState, outlook: ReconcileStatus) -> Route:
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
        stall_s=model.stall_timeout.total_seconds(),
        replicas=tuple(replicas),
        problem=problem.summary if problem else no_engine,
        removed=model.name not in desired.models,
    )


def _engine(engine: EngineStatus, tolerance: float, terms: _Terms, books: LedgerState) -> Replica:
    spec, model, kv_tokens = engine.spec, engine.spec.model, engine.spec.footprint.kv_tokens
    fingerprint_key, profile_key = engine_keys(engine)
    recorded = books.fingerprints.get(fingerprint_key)
    verification = VerificationSpec(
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
        context=spec.context,
        kv_tokens=kv_tokens if model.task == "generate" and kv_tokens < model.slots * spec.context else None,
        profile=_profile(books, profile_key),
        holds=terms.holds,
        spot_slots=terms.spot_slots,
        spot_preempt_above=terms.spot_preempt_above,
        devices=frozenset(spec.device_ids),
        verification=verification if engine.build else None,
        weights=None if model.reasoning_parser else f"{engine.weights_digest or spec.engine} {model.quantization}",
    )


def _provider(model: ModelConfig, number: int, provider: ProviderConfig, terms: _Terms, books: LedgerState) -> Replica:
    profile_key = provider_profile_key(model, provider)
    # On a server that others use a profile means nothing, and its requests may cost money.
    verification = VerificationSpec(
        None, profile_key, model.context, model.check_tolerance, profiled=profile_key in books.profiles
    )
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
        holds=terms.holds,
        spot_slots=terms.spot_slots,
        spot_preempt_above=terms.spot_preempt_above,
        devices=frozenset([provider_device(provider)]),
        verification=verification if provider.exclusive else None,
        weights=None if provider.dialect == "openai" else ANY_WEIGHTS,
    )


def _profile(books: LedgerState, key: str) -> Profile | None:
    return books.profiles[key].profile if key in books.profiles else None
