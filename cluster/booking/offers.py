"""Works out what there is to sell of a model: which devices can serve it, at what price, how soon and how fast.

An offer takes no account of what is booked. `draft` and `placement` find time on its devices.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from itertools import chain, islice

from cluster.booking import pricing
from cluster.booking.bookable_devices import BookableDevices, EligibleDevices
from cluster.booking.calendar import Calendar
from cluster.booking.host_rules import HostRules
from cluster.common.errors import Conflict, Forbidden, Invalid, NotFound, Refusal, Unavailable
from cluster.config.engines import ENGINES
from cluster.config.models import ModelConfig
from cluster.config.schema import Config
from cluster.perf.seat_capacity import SeatCapacity
from cluster.perf.step_model import StepModel
from cluster.protocol.booking import CLEANUP, NO_MODEL, Booking, DeviceSet, Seat
from cluster.protocol.engine_choice import devices_needed, engine_for
from cluster.protocol.host_models import without_adapters
from cluster.protocol.models import cache_key
from cluster.protocol.records import EngineLoaded, ProfileMeasured
from cluster.protocol.snapshot import TokenPrices
from cluster.protocol.verification import Profile, provider_device, provider_profile_key

PROVIDER = "provider"
"""An offer of seats on a provider has this in place of a type of device."""

WAKES_AHEAD = timedelta(hours=12)
"""A sleeping engine is promised to a booking at most this long before its start."""

_LOAD_MARGIN = 1.5
"""A changeover allows this multiple of the slowest load that was measured."""
_STOP_AND_CHECK_S = 5
"""A changeover also allows this many seconds to stop the old engine and check the new one."""
_UNMEASURED_PROFILE = Profile({1: 1000}, 1000)
"""The speed that prices a device that has no profile, since a busy replica may never be quiet enough to measure."""


@dataclass(frozen=True)
class Offer:
    """One model on one type of device or one provider, or bare GPUs of one type. Its devices are interchangeable."""

    model: str
    type: str
    nodes: tuple[DeviceSet, ...]
    """The ids of the devices in service, node by node."""
    device_count: int = 1
    """One replica takes this many devices."""
    max_nodes: int = 1
    """They lie on at most this many nodes. Only a bare booking may have several."""
    tail: timedelta = timedelta(0)
    """A bare booking keeps its devices for this long after its end."""
    lead: timedelta = timedelta(0)
    """The changeover before a booking takes this long."""
    gpu_hour_nanos: int = 0
    """The price of an hour of all the devices of one replica."""
    context: int | None = None
    slots: int | None = None
    """A booking is promised an engine with at least this context and these slots."""
    profile: Profile | None = None
    capacity: SeatCapacity | None = None
    """Seats are sold from this. It is None until the model has been profiled on this type of device."""
    warm: frozenset[DeviceSet] = frozenset()
    """The model is running on these sets of devices."""
    occupied: frozenset[str] = frozenset()
    """Another model is running on these devices."""
    with_weights: frozenset[str] = frozenset()
    """The devices whose nodes need no new download."""
    failing: frozenset[str] = frozenset()
    """The devices whose nodes could not prepare the model's files, or for bare GPUs those that others use."""
    is_outside: bool = False
    """The offer is of a provider outside the cluster."""
    asleep: frozenset[str] = frozenset()
    """An engine of the model sleeps on these devices."""
    wake_lead: timedelta | None = None
    """The changeover takes only this long where the model sleeps. It is None until a wake has been measured."""
    wakes_until: datetime | None = None
    """If this is set, `lead` is the time to wake an engine, and the offer holds for no start later than this."""
    untrusted_host: str | None = None
    """The devices are all of this untrusted host."""

    @property
    def starts_engines(self) -> bool:
        return self.type != PROVIDER

    def device_sets_among(self, nodes: Iterable[Sequence[str]]) -> Iterator[DeviceSet]:
        """Yields the first devices of each node that has enough. If none has, it joins as few nodes as will do."""
        count, nodes = self.device_count, list(nodes)
        enough = [node for node in nodes if len(node) >= count]
        for devices in enough or [list(chain(*sorted(nodes, key=len, reverse=True)[: self.max_nodes]))]:
            if len(chosen := tuple(sorted(islice(devices, count)))) == count:
                yield chosen

    def nodes_spanned(self, devices: DeviceSet) -> int:
        return sum(not set(node).isdisjoint(devices) for node in self.nodes)

    def by_waking(self, calendar: Calendar, now: datetime) -> Iterator["Offer"]:
        """Yields an offer with the short changeover for each device on which the model sleeps.

        It holds until that device's next booking that has not begun, whose engine may need the sleeper's memory.
        """
        for device in sorted(self.asleep.intersection(chain.from_iterable(self.nodes))) if self.wake_lead else ():
            claims = calendar.timelines[device].between(now, now + WAKES_AHEAD)
            others = (c for c in claims if not (isinstance(c, Booking) and (c.is_active or c.model == self.model)))
            until = min((claim.taken_at for claim in others), default=now + WAKES_AHEAD)
            yield replace(self, nodes=((device,),), lead=self.wake_lead or self.lead, wakes_until=until)


@dataclass(frozen=True)
class OfferCatalog:
    """Makes the offers of every model from one moment's configuration, devices and measurements, and caches them."""

    config: Config
    models: Mapping[str, ModelConfig]
    bookable: BookableDevices
    device_types: Mapping[str, str]
    """Maps the id of every device that was ever seen to its type."""
    loads: Sequence[EngineLoaded]
    """The recorded loads of engines, with the most recent last."""
    profiles: Mapping[str, ProfileMeasured]
    margin_percent: int
    """Seats are sold this far below the predicted speed."""
    opted_in: frozenset[str] = frozenset()
    """These tenants may book untrusted hosts."""
    _offers: dict[str, list[Offer]] = field(default_factory=dict, init=False)
    _unbookable: set[str] = field(default_factory=set, init=False)

    def offers(self, name: str, *, seats: bool, gpu_type: str | None = None, tenant: str | None = None) -> list[Offer]:
        """Returns the model's offers, or raises why it has none. With `seats`, exclusive providers count too.

        GPUs come before CPUs, and within each the cheapest comes first. Providers follow, and last come the
        untrusted hosts, if the `tenant` has opted in.
        """
        if not (model := self.models.get(name)):
            raise NotFound.model(name, self.models)
        if seats and model.task != "generate":
            raise Invalid("not_bookable", f"Model {model.name} {model.task}s, so it has no seats.", param="kind")
        providers = self._provider_offers(model) if seats else []
        untrusted = list(self._untrusted_offers(model)) if tenant in self.opted_in else []
        try:
            offers = [*self._device_offers(model), *providers, *untrusted]
        except Refusal as refusal:
            if not (offers := providers + untrusted):
                can_serve = any(catalog._own_offers(name) for catalog in self._of_hosts.values())
                raise self.hosts.explained(refusal, model, tenant, untrusted_can_serve=can_serve) from None
        if chosen := [offer for offer in offers if pricing.matches_device_type(gpu_type or "", offer.type)]:
            return chosen
        types = ", ".join(sorted({offer.type for offer in offers}))
        raise Invalid("not_bookable", f"No {gpu_type!r} can serve {model.name}. These can: {types}.", param="gpu_type")

    def all_offers(self, name: str | None, gpu_type: str | None, tenant: str | None = None) -> list[Offer]:
        """Returns the offers of both devices and seats, or none if the model cannot be booked now.

        Without a model's name, it returns one offer that holds every bookable device of that type.
        """
        if name is None:
            devices = (status.device for status in self.bookable.for_sale.devices if status.state == "ready")
            bare = tuple(d.id for d in devices if d.bookable and pricing.matches_device_type(gpu_type or "", d.type))
            return [Offer("", "", (bare,))]
        has_seats = name in self.models and self.models[name].task == "generate"
        try:
            return self.offers(name, seats=has_seats, gpu_type=gpu_type, tenant=tenant)
        except (Invalid, Conflict, Forbidden, Unavailable):
            return []

    def bare_offer(self, gpu_type: str, gpus: int, max_nodes: int, without: Set[str] = frozenset()) -> Offer | None:
        """Returns the offer of bare GPUs of one type, unless that many nodes have too few of them in service."""
        nodes = (tuple(d for d in node if d not in without) for node in self.bookable.gpus_by_type.get(gpu_type, ()))
        offer = Offer(
            NO_MODEL,
            gpu_type,
            tuple(node for node in nodes if len(node) >= (gpus if max_nodes == 1 else 1)),
            device_count=gpus,
            max_nodes=max_nodes,
            tail=self.config.bare.grace + CLEANUP,
            lead=self._changeover(0),
            gpu_hour_nanos=gpus * self._bare_price(gpu_type),
            occupied=self.bookable.occupied(besides=NO_MODEL),
            failing=self.bookable.used_by_others,
        )
        return offer if any(offer.device_sets_among(offer.nodes)) else None

    def types_for_sale(self, name: str, *, seats: bool, tenant: str | None = None) -> list[str]:
        """Returns the types of device on which the model can be booked in that way, which may be none."""
        try:
            return sorted({offer.type for offer in self.offers(name, seats=seats, tenant=tenant)})
        except Refusal:
            return []

    def of_type(self, name: str, device_type: str | None) -> Offer | None:
        """Returns the model's offer on that type of device, if it has one."""
        return next((offer for offer in self._own_offers(name) if offer.type == device_type), None)

    def alternative_for(self, booking: Booking) -> Offer | None:
        """Returns the offer whose devices could take the place of the booking's own."""
        if booking.bare:
            gpu_type = self.device_types.get(booking.devices[0], "")
            return self.bare_offer(gpu_type, len(booking.devices), booking.bare.nodes, self.bookable.used_by_others)
        host = None if self.hosts.is_misplaced(booking) else self.hosts.untrusted_host_of(booking)
        return (self._of_hosts[host] if host else self)._equal_to(booking)

    def refuges_for(self, booking: Booking) -> Iterator[Offer]:
        """Yields the offers for a booking that must leave its devices. Only then does it go to an untrusted host."""
        yield from filter(None, [self.alternative_for(booking) if booking.bare else self._equal_to(booking)])
        model = self.models.get(booking.model)
        if model and booking.tenant in self.opted_in and self.bookable.actual.is_cleared(model):
            for host, catalog in self._of_hosts.items():
                offer = catalog._equal_to(booking)
                if offer and (offer.capacity if booking.seat else self.hosts.is_priced_as(host, offer.type)):
                    yield offer

    def at_place(self, name: str, place: str) -> Offer | None:
        """Returns the model's offer on a type of device or an untrusted host. One without a profile comes first."""
        if place not in self._of_hosts or name not in self.models:
            return self.of_type(name, place)
        return min(self._of_hosts[place]._own_offers(name), key=lambda offer: bool(offer.capacity), default=None)

    def capacity_for(self, booking: Booking) -> SeatCapacity | None:
        """Returns the capacity of the replica that a booking is on, which may be a provider."""
        if booking.bare:
            return None
        providers = self._provider_offers(self.models[booking.model]) if booking.model in self.models else []
        offer = next((offer for offer in providers if booking.devices in offer.nodes), self.alternative_for(booking))
        return offer.capacity if offer else None

    def hour_nanos(self, offer: Offer, seat: Seat | None) -> int:
        """Returns the price of an hour of a whole device, or of a seat that has been sized for this offer.

        If the operator set no price, it is the booking's share of what the replica could earn from spot requests.
        """
        if not seat:
            return offer.gpu_hour_nanos
        assert offer.profile is not None and offer.capacity is not None
        model = self.models[offer.model]
        if _has_seat_price(model):
            return pricing.seat_hour_price(model.prices.seat_tok_s_hour, seat, offer.capacity)
        return math.ceil(seat.replica_share * pricing.replica_spot_value(TokenPrices.of(model.prices), offer.profile))

    def opening_nanos(self, offer: Offer, seat: Seat | None) -> int:
        """Returns the one-off price of the input that a seat may send at once, which a short one would get for free."""
        if not seat or _has_seat_price(model := self.models[offer.model]):
            return 0
        tokens = (seat.prompt_tokens or 0) * max(1, seat.requests_per_minute or 1)
        return TokenPrices.of(model.prices).charge(round(tokens), 0)

    @cached_property
    def hosts(self) -> HostRules:
        return HostRules(self.config, self.models, self.bookable.actual, self.opted_in)

    @cached_property
    def _of_hosts(self) -> dict[str, "OfferCatalog"]:
        hosts = self.bookable.untrusted_hosts
        models = {name: without_adapters(model) for name, model in self.models.items()} if hosts else {}
        return {name: replace(self, bookable=bookable, models=models) for name, bookable in hosts.items()}

    def _untrusted_offers(self, model: ModelConfig) -> Iterator[Offer]:
        for catalog in self._of_hosts.values() if self._of_hosts and self.bookable.actual.is_cleared(model) else ():
            yield from catalog._own_offers(model.name)

    def _equal_to(self, booking: Booking) -> Offer | None:
        offer = self.of_type(booking.model, self.device_types.get(booking.devices[0]))
        return offer if offer and offer.device_count == len(booking.devices) else None

    def _own_offers(self, name: str) -> list[Offer]:
        if name in self._unbookable or name not in self.models:
            return []
        try:
            return self._device_offers(self.models[name])
        except Refusal:
            self._unbookable.add(name)
            return []

    def _device_offers(self, model: ModelConfig) -> list[Offer]:
        if model.name not in self._offers:
            eligible = self.bookable.eligible_for(model)
            offers = [self._device_offer(model, devices) for devices in eligible]
            cpus = {devices.sample.type for devices in eligible if devices.sample.kind == "cpu"}
            self._offers[model.name] = sorted(offers, key=lambda offer: (offer.type in cpus, offer.gpu_hour_nanos))
        return self._offers[model.name]

    def _device_offer(self, model: ModelConfig, eligible: EligibleDevices) -> Offer:
        device_type, settings = eligible.sample.type, cache_key(model)
        host = self.bookable.untrusted_host
        loads = [
            x for x in self.loads if (x.settings, x.device_type, x.untrusted_host) == (settings, device_type, host)
        ]
        guess_s = ENGINES[engine_for(model, eligible.sample, self.bookable.for_sale.metadata(model))].typical_load_s
        wakes_s = [load.slowest_wake_s for load in loads if load.slowest_wake_s is not None]
        offer = Offer(
            model.name,
            device_type,
            eligible.nodes,
            device_count=devices_needed(model),
            lead=self._changeover(max((load.slowest_s for load in loads), default=guess_s)),
            wake_lead=self._changeover(max(wakes_s)) if wakes_s else None,
            asleep=self.bookable.asleep(model),
            warm=self.bookable.warm(model.name),
            occupied=self.bookable.occupied(besides=model.name),
            with_weights=self.bookable.with_weights(model),
            failing=self.bookable.failing(model),
            untrusted_host=host,
        )
        if loads and model.task == "generate":
            offer = self._as_loaded(offer, model, loads)
        else:
            alone = self.bookable.spec_alone(model, eligible.sample)
            offer = replace(offer, context=alone.context, slots=alone.slots)
        return replace(offer, gpu_hour_nanos=self._device_set_price(model, offer))

    def _as_loaded(self, offer: Offer, model: ModelConfig, loads: Sequence[EngineLoaded]) -> Offer:
        """Sells what every engine that exists can hold, since a booking may get any, or else the most that one has."""

        def size(load: EngineLoaded) -> tuple[int, int]:
            return load.context or model.context, load.slots or model.slots

        largest = max(map(size, loads))
        loads = [one for one in loads if one.replica in self.bookable.replicas] or [
            one for one in loads if size(one) == largest
        ]
        context = model.at_most_written("context", min(size(load)[0] for load in loads))
        slots = model.at_most_written("slots", min(size(load)[1] for load in loads))
        kv_tokens = min(load.kv_tokens or load.most_streams * context for load in loads)
        return self._with_seats(offer, model, min(reversed(loads), key=size).profile_key, slots, context, kv_tokens)

    def _changeover(self, load_s: float) -> timedelta:
        return self.config.gateway.drain_timeout + timedelta(
            seconds=math.ceil(_LOAD_MARGIN * load_s) + _STOP_AND_CHECK_S
        )

    def _device_set_price(self, model: ModelConfig, offer: Offer) -> int:
        """An untrusted host's word for its type, and a speed that it may fake, can only lower its price."""

        def price(device_type: str, profile: Profile | None) -> int:
            if (listed := pricing.hour_price(self.config.prices.gpu_hour, device_type)) is not None:
                return offer.device_count * listed
            return pricing.replica_spot_value(TokenPrices.of(model.prices), profile or _UNMEASURED_PROFILE)

        claimed = price(offer.type, offer.profile)
        if not offer.untrusted_host:
            return claimed
        confirmed = self.bookable.actual.hosts[offer.untrusted_host].gpu_type
        return min(claimed, price(confirmed, offer.profile if confirmed else None))

    def _bare_price(self, gpu_type: str) -> int:
        """Without a listed price a GPU costs what it would with the dearest model, which its tenant could run there."""
        if (listed := pricing.hour_price(self.config.prices.gpu_hour, gpu_type)) is not None:
            return listed
        offers = filter(None, (self.of_type(name, gpu_type) for name in self.models))
        return max((offer.gpu_hour_nanos // offer.device_count for offer in offers), default=0)

    def _provider_offers(self, model: ModelConfig) -> list[Offer]:
        offers = []
        for provider in (provider for provider in model.providers if provider.exclusive):
            devices = (provider_device(provider),)
            offer = Offer(
                model.name,
                PROVIDER,
                (devices,),
                lead=self._changeover(0),
                warm=frozenset([devices]),
                is_outside=not provider.in_cluster,
            )
            key = provider_profile_key(model, provider)
            offers.append(self._with_seats(offer, model, key, provider.slots, self._provider_context(model, key)))
        return offers

    def _provider_context(self, model: ModelConfig, key: str) -> int:
        """Goes by the profile, which stays as it is under the seats that were sold from it."""
        if model.written_context or key not in self.profiles:
            return model.context
        profile = self.profiles[key].profile
        return profile.context or max([model.context, *(prompt.tokens for prompt in profile.prompts)])

    def _with_seats(
        self, offer: Offer, model: ModelConfig, key: str, slots: int, context: int, kv_tokens: int | None = None
    ) -> Offer:
        """Adds the profile with this key to the offer, and the capacity for seats if the profile measured prompts."""
        offer = replace(offer, context=context, slots=slots)
        profile = self.profiles[key].profile if key in self.profiles else None
        if not profile or not profile.prompts:
            return replace(offer, profile=profile)
        kv_tokens = min(filter(None, (kv_tokens, profile.kv_tokens, slots * context)))
        limit = kv_tokens if kv_tokens < slots * context else None
        capacity = SeatCapacity(StepModel.fit(profile), slots, context, limit, self.margin_percent, model.context)
        return replace(offer, profile=profile, capacity=capacity)


def _has_seat_price(model: ModelConfig) -> bool:
    """Says whether the operator wrote a price for seats. A written 0 makes them free."""
    return "seat_tok_s_hour" in model.prices.model_fields_set
