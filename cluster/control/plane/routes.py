"""A route tells the gateways where a model's requests may go. It follows from what is booked and what is running."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import NamedTuple

from cluster.booking import preemption
from cluster.common.identity import Same
from cluster.config.engines import DIALECTS
from cluster.config.models import ModelConfig, ProviderConfig
from cluster.config.names import fallback_order, index_names
from cluster.config.schema import GatewayConfig
from cluster.control.bookings.records import ended_since
from cluster.control.common.indexes import ObservedIndex, grouped
from cluster.control.common.service import Cached
from cluster.control.keys.records import KEYS
from cluster.control.models.records import ENGINE_LOADS, FINGERPRINTS, PROFILES, is_profiled
from cluster.control.plane.host_checks import against_trusted, with_references
from cluster.control.plane.loras import route_loras, served_loras
from cluster.control.plane.outages import OutageFinder
from cluster.control.plane.route_bookings import BookingTerms, DueBookings, untrusted_host_at
from cluster.control.plane.route_size import RouteSizes
from cluster.engines.dialects.registry import DIALECT_ADAPTERS
from cluster.ledger.state import LedgerState
from cluster.protocol.actual_state import ActualState
from cluster.protocol.agenda import in_order
from cluster.protocol.booking import Booking, EngineSize
from cluster.protocol.engine_choice import is_cpu_embedder
from cluster.protocol.engines import EngineStatus
from cluster.protocol.models import context_of
from cluster.protocol.reconcile import ReconcileStatus, TargetState
from cluster.protocol.snapshot import ANY_WEIGHTS, Replica, Route, TokenPrices
from cluster.protocol.verification import (
    Profile,
    VerificationSpec,
    engine_keys,
    profile_key_at,
    provider_device,
    provider_profile_key,
    provider_replica,
)

ASSUMED_CONTEXT = 131_072
"""Stands for the context of a provider that reports none. No prompt is refused by it, and no model answers at more."""
_MAY_RENT = " If requests keep coming, a machine may be rented for it, which takes some minutes."


class _BuiltReplica(NamedTuple):
    engine: EngineStatus
    bookings: list[Booking]
    replica: Replica


class _ByModel:
    """Groups the engines by their models, and likewise the due bookings, of which those of one place stay together."""

    def __init__(self, target: TargetState, engines: list[EngineStatus]) -> None:
        self.bookings = defaultdict[str, list[Sequence[Booking]]](list)
        self.on_device: dict[str, Sequence[Booking]] = {}
        for (model, devices), group in target.bookings_at.items():
            self.bookings[model].append(group)
            for device in devices:
                self.on_device[device] = [*self.on_device[device], *group] if device in self.on_device else group
        self.engines = defaultdict[str, list[EngineStatus]](list)
        self.on_engines = defaultdict[str, list[Sequence[Booking] | None]](list)
        """The bookings on the devices of a model's engines may be of other models."""
        for engine in engines:
            self.engines[name := engine.spec.model.name].append(engine)
            self.on_engines[name] += map(self.on_device.get, engine.spec.device_ids)


class RouteBuilder:
    """The builder makes every model's route, and reuses the routes and replicas that have not changed.

    Few change between two calls. Reusing the rest also makes two snapshots quick to compare.
    """

    def __init__(self) -> None:
        self._index = Cached[_ByModel]()
        self._basis: object = None
        self._built: dict[str, dict[str, _BuiltReplica]] = {}
        """Each model has those of its replicas that do not change as time passes."""
        self._kept: dict[str, tuple[object, Route]] = {}
        """Likewise these routes do not. Each is kept with all that it was made from."""
        self._with_keys: set[str] = set()
        """These models have bookings that are kept for some keys."""

    def routes(
        self,
        target: TargetState,
        actual: ActualState,
        status: ReconcileStatus,
        state: LedgerState,
        limits: GatewayConfig,
        now: datetime,
        provider_contexts: Mapping[tuple[str, str], int] = {},
        provider_keys: Mapping[str, str] = {},
    ) -> dict[str, Route]:
        index = self._index.get((target.bookings, actual.engines), partial(_ByModel, target, actual.engines))
        engines = index.engines
        # A model that was removed keeps a route while its engines drain, so that their load is still reported.
        models = {name: own[-1].spec.model for name, own in engines.items() if own} | dict(target.models)
        grace, has_untrusted = limits.booking_grace, any(not terms.trusted for terms in target.hosts.values())
        ended = ended_since(state, now - grace)
        in_grace = grouped((b.model, b.id) for b in ended if preemption.is_in_grace(b, grace, now))
        versions = state[FINGERPRINTS].version, state[PROFILES].version, has_untrusted and state[ENGINE_LOADS].version
        # Two models are equal even if only one has a default written out, such as a seat's price of 0.
        if (basis := (list(map(Same, models.values())), list(target.models), target.hosts, versions)) != self._basis:
            self._basis, self._built, self._kept = basis, {}, {}

        hosts = target.may_rent, target.rented, actual.hosts, actual.tunnels
        shared = limits, target.has_driver, target.autoscales, hosts

        def inputs(name: str) -> object:
            """Returns all else that a steady route depends on."""
            planned = status.models.get(name), name in status.lacking, name in status.on_untrusted_hosts
            keys = name in self._with_keys and state[KEYS].version
            bookings = index.bookings[name], index.on_engines[name], in_grace[name], keys
            # A route with no engine is sized by the model's metadata, and an untrusted engine is given a tokenizer.
            files = (has_untrusted or not self._built[name]) and (actual.caches, actual.device_ids)
            return shared, planned, engines[name], bookings, files, name in target.batch_backlog_s

        # The newer inputs are the quicker to compare next time.
        kept = ((name, known, inputs(name), route) for name, (known, route) in self._kept.items())
        self._kept = {name: (newer, route) for name, known, newer, route in kept if known == newer}
        routes = {name: route for name, (_, route) in self._kept.items()}
        if not (changed := {name: model for name, model in models.items() if name not in routes}):
            return {name: routes[name] for name in models}

        if routes:
            target = replace(
                target, bookings=tuple(in_order(group for name in changed for group in index.bookings[name]))
            )
        self._with_keys = self._with_keys - changed.keys() | {one.model for one in target.bookings if one.keys}
        booked = DueBookings(target, index.on_device, actual, state, limits.drain_timeout, now)
        names, sizes = index_names(target.models.values()), RouteSizes(target, actual)
        outages = OutageFinder(target, ObservedIndex(actual, status), state, limits, now)
        for name, model in changed.items():
            replicas = self._engines(target, actual, model, engines[name], booked, state)
            if target.most_batch_engines(model) > model.max_replicas:
                replicas = _marking_batch_only(replicas, model.max_replicas)
            for number, provider in enumerate(model.providers):
                terms = booked.terms(name, (provider_device(provider),))
                context = model.written_context or provider_contexts.get((provider.url, provider.served_name or name))
                key = provider_keys.get(provider.api_key_env or "")
                replicas.append(_provider(model, number, provider, context, key, terms, state))
            routes[name] = replace(
                _route(model, replicas, sizes.of(model, replicas), target, status),
                bookings=tuple(booked.of_model[name]),
                covered=frozenset([booking.id for booking in booked.of_model[name]] + in_grace[name]),
                outages=outages.of(model, booked.of_model[name], replicas),
                fallbacks=fallback_order(model, models, names),
                loras=route_loras(model, replicas, {engine.spec.id: engine for engine in engines[name]}),
            )
            if self._is_steady(routes[name], sum(map(len, index.bookings[name]))):
                self._kept[name] = inputs(name), routes[name]
        return {name: routes[name] for name in models}

    def _is_steady(self, route: Route, due: int) -> bool:
        """Says whether ready engines serve all of the model's bookings, so that no time, load or outage bears on it."""
        served = {booking.id for replica in route.replicas for booking in replica.bookings}
        is_ready = all(one.id in self._built[route.model] and one.state == "ready" for one in route.replicas)
        return is_ready and not route.outages and len(served) == due

    def _engines(
        self,
        target: TargetState,
        actual: ActualState,
        model: ModelConfig,
        engines: list[EngineStatus],
        booked: DueBookings,
        state: LedgerState,
    ) -> list[Replica]:
        earlier, self._built[model.name] = self._built.get(model.name, {}), {}
        replicas, trusted = [], []
        for spec in (engine.spec for engine in engines) if target.hosts else ():
            # The checks would keep a rented machine from ever falling idle.
            if not (untrusted_host_at(target, spec.devices[0].node) or spec.devices[0].node in target.rented):
                trusted.append(spec)
        # A light load goes to the first replicas, so with the oldest first the newest engines fall idle and stop.
        for engine in sorted(engines, key=partial(_order, target, actual)):
            spec, node = engine.spec, engine.spec.devices[0].node
            if node in actual.hosts and not (node in actual.tunnels and node in target.hosts):
                continue
            if node in target.hosts and target.hosts[node].fault:
                continue
            host = untrusted_host_at(target, node)
            bookings = [] if is_cpu_embedder(spec.model, spec.devices[0]) else booked.on(spec.device_ids)
            built = earlier.get(spec.id)
            # A booking's keys change with its member's, while the booking itself stays the same.
            if not built or (built.engine, built.bookings) != (engine, bookings) or any(one.keys for one in bookings):
                terms = booked.terms(model.name, spec.device_ids) if bookings else BookingTerms()
                replica = _engine(engine, model.check_tolerance, bookings, terms, state, host)
                built = _BuiltReplica(engine, bookings, replica)
            # Any other replica changes as time passes, and cannot be kept.
            if len(built.replica.bookings) == len(bookings) and not built.replica.is_changing:
                self._built[model.name][spec.id] = built
            replica = built.replica
            if node in actual.hosts:
                replica = replace(replica, node=actual.tunnels[node], host=target.hosts[node])
            if host:
                replica = with_references(replica, spec, trusted, actual)
            replicas.append(replica)
        return replicas


def _order(target: TargetState, actual: ActualState, engine: EngineStatus) -> tuple[bool, bool, bool, datetime]:
    """Hosts are further away than nodes, and take a share of what they earn, but their GPUs are faster than a CPU."""
    device = engine.spec.devices[0]
    is_slow = bool(actual.hosts) and device.kind == "cpu"
    return is_slow, device.node in actual.hosts, device.node in target.rented, engine.created_at


def _marking_batch_only(engines: list[Replica], max_replicas: int) -> list[Replica]:
    """Spot work keeps the engines with seats, and then the oldest that are ready. Those for every tenant come first."""
    shared = (one for one in engines if one.spot_slots != 0 or any(booking.seat for booking in one.bookings))
    beyond = sorted(shared, key=lambda one: (one.is_untrusted, one.state != "ready", not one.bookings))[max_replicas:]
    return [replace(one, is_batch_only=True) if one in beyond and not one.bookings else one for one in engines]


def _route(
    model: ModelConfig, replicas: list[Replica], engines: EngineSize, target: TargetState, status: ReconcileStatus
) -> Route:
    problem = status.models.get(model.name)
    no_engine = None if model.runs_engines else f"No provider of {model.name} is answering."
    shared = [one.id for one in replicas if not one.is_provider and all(booking.seat for booking in one.bookings)]
    contexts = [one.context for one in replicas if one.is_provider] + [engines.context] * model.runs_engines
    context = max(one or ASSUMED_CONTEXT for one in contexts)
    surplus = frozenset(shared[max(1, model.min_replicas) :])
    may_rent = bool(problem) and target.may_rent and model.name in status.lacking
    return Route(
        model=model.name,
        context=context,
        slots=max([engines.slots, *(provider.slots for provider in model.providers)]),
        task=model.task,
        prices=TokenPrices.of(model.prices),
        long_input=(model.long_input or context // 2) if model.task == "generate" else None,
        long_slots=model.long_slots,
        pace_seats=model.pace_seats,
        stall_s=model.stall_timeout.total_seconds(),
        replicas=tuple(replicas),
        surplus=surplus,
        problem=problem.summary + _MAY_RENT * may_rent if problem else no_engine,
        removed=model.name not in target.models,
        is_context_assumed=context not in contexts,
        listed_prices=model.prices_of().listed,
        batch_prices=TokenPrices.for_batches(model.prices_of()),
        configured_context=model.context,
        untrusted_hosts_can_serve=model.name in status.on_untrusted_hosts,
        may_rent=may_rent,
        rented=surplus.intersection(one.id for one in replicas if one.host and one.host.name in target.rented),
    )


def _engine(
    engine: EngineStatus,
    tolerance: float,
    bookings: list[Booking],
    terms: BookingTerms,
    state: LedgerState,
    untrusted_host: str | None,
) -> Replica:
    spec, model = engine.spec, engine.spec.model
    fingerprint_key, profile_key = engine_keys(engine, untrusted_host)
    profile = _profile(state, profile_key)
    kv_tokens = min(engine.size.kv_tokens, (profile and profile.kv_tokens) or engine.size.kv_tokens)
    # Until it has its own profile, seats that were sold on a smaller engine are kept by that engine's.
    sold_at = ((b.context or context_of(model, spec.metadata), b.slots or model.slots) for b in bookings if b.seat)
    sold_by = (_profile(state, profile_key_at(engine, *size, untrusted_host)) for size in sold_at)
    profile = profile or next(filter(None, sold_by), None)
    recorded = state[FINGERPRINTS].get(fingerprint_key)
    verification = VerificationSpec(
        fingerprint_key,
        profile_key,
        spec.context,
        tolerance,
        fingerprint=recorded.steps if recorded else None,
        profiled=is_profiled(state, profile_key),
        files_intact=engine.files_intact,
        hashes_suffice=model.is_pooling,
        skips_template=spec.may_show_date,
    )
    if untrusted_host:
        verification = against_trusted(verification, spec, state)
    return Replica(
        id=spec.id,
        slots=spec.slots,
        dialect=DIALECTS[spec.engine],
        served_name=model.name,
        node=spec.devices[0].node,
        state=engine.state,
        generation=engine.generation,
        socket=engine.socket,
        context=spec.context,
        kv_tokens=kv_tokens if model.task == "generate" and kv_tokens < spec.slots * spec.context else None,
        prefill_per_step=engine.prefill_per_step,
        has_priorities=engine.has_priorities,
        profile=profile,
        **terms._asdict(),
        devices=frozenset(spec.device_ids),
        verification=verification if engine.build or untrusted_host else None,
        weights_id=f"{engine.weights_digest or spec.engine} {model.quantization}",
        takes_tools=spec.takes_tools,
        loras={} if untrusted_host else served_loras(engine, terms.bookings),
        tokenizer=engine.tokenizer if model.task == "generate" else None,
    )


def _provider(
    model: ModelConfig,
    number: int,
    provider: ProviderConfig,
    context: int | None,
    key: str | None,
    terms: BookingTerms,
    state: LedgerState,
) -> Replica:
    profile = _profile(state, profile_key := provider_profile_key(model, provider))
    kv_tokens = profile and profile.kv_tokens
    # On a server that others use a profile means nothing, and its requests may cost money.
    verification = VerificationSpec(
        None, profile_key, context or ASSUMED_CONTEXT, model.check_tolerance, profiled=is_profiled(state, profile_key)
    )
    return Replica(
        id=provider_replica(model.name, number),
        slots=provider.slots,
        dialect=provider.dialect,
        served_name=provider.served_name or model.name,
        url=provider.url,
        is_provider=True,
        api_key_env=provider.api_key_env,
        api_key=key,
        api_version=provider.api_version,
        context=context,
        overflow_only=provider.overflow_only,
        is_outside=not provider.in_cluster,
        takes_batches=provider.is_own or not model.has_own_replicas,
        cost=TokenPrices.of(provider.cost) if provider.cost else None,
        kv_tokens=kv_tokens if kv_tokens and kv_tokens < provider.slots * verification.context else None,
        profile=profile,
        **terms._asdict(),
        devices=frozenset([provider_device(provider)]),
        verification=verification if provider.exclusive else None,
        weights_id=ANY_WEIGHTS if DIALECT_ADAPTERS[provider.dialect].can_continue else None,
    )


def _profile(state: LedgerState, key: str) -> Profile | None:
    return state[PROFILES][key].profile if key in state[PROFILES] else None
