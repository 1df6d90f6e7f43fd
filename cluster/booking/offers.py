"""What there is to sell of a model: which devices can serve it, at what price, how soon and how fast."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta

from cluster.booking import pricing
from cluster.booking.bookable_devices import BookableDevices, DeviceGroup
from cluster.booking.seats import Speeds, input_for_sale, speeds_for_sale
from cluster.common.errors import Conflict, Invalid, NotFound, Refusal, Unavailable
from cluster.config.engines import ENGINES
from cluster.config.schema import Config, ModelConfig
from cluster.protocol.booking import Booking, DeviceSet, Seat
from cluster.protocol.engine_choice import devices_needed, engine_for
from cluster.protocol.gateway import TokenPrices
from cluster.protocol.records import EngineLoaded, ProfileMeasured
from cluster.protocol.verification import Profile, provider_device, provider_profile_key
from cluster.protocol.weights import cache_key

PROVIDER = "provider"
"""In place of a type of device."""

_LOAD_MARGIN = 1.5
_STOP_AND_CHECK_S = 5
_UNMEASURED = Profile({1: 1000}, 1000)
"""This speed prices a device that has no profile, since a busy replica may never be quiet enough to be measured."""


@dataclass(frozen=True)
class Offer:
    """One model on devices that are equal for it."""

    model: str
    type: str
    nodes: tuple[DeviceSet, ...]
    """The devices in service, node by node."""
    needed: int = 1
    lead: timedelta = timedelta(0)
    gpu_hour_nanos: int = 0
    """For a whole site."""
    profile: Profile | None = None
    speeds: Speeds | None = None
    """None until it is profiled."""
    warm: frozenset[DeviceSet] = frozenset()
    """Where the model runs now."""
    occupied: frozenset[str] = frozenset()
    """Devices where another model runs now."""
    input_tokens_per_s: float = 0
    """For all the seats on one replica."""
    with_weights: frozenset[str] = frozenset()
    """Devices whose node needs no new download."""
    failing: frozenset[str] = frozenset()
    """Devices whose node could not prepare the model's files."""

    @property
    def starts_engines(self) -> bool:
        return self.type != PROVIDER


@dataclass(frozen=True)
class OfferCatalog:
    config: Config
    models: Mapping[str, ModelConfig]
    bookable: BookableDevices
    device_types: Mapping[str, str]
    """Of every device that was ever seen."""
    loads: Sequence[EngineLoaded]
    """The most recent last."""
    profiles: Mapping[str, ProfileMeasured]
    margin_percent: int
    _offers: dict[str, list[Offer]] = field(default_factory=dict)
    _unbookable: set[str] = field(default_factory=set)

    def offers(self, name: str, *, seats: bool, gpu_type: str | None = None) -> list[Offer]:
        """Cheapest first, but GPUs before CPUs, and never none."""
        if not (model := self.models.get(name)):
            raise NotFound.model(name, self.models)
        if seats and model.task != "generate":
            raise Invalid("not_bookable", f"Model {model.name} embeds, so it has no seats.", param="kind")
        providers = self._provider_offers(model) if seats else []
        try:
            offers = [*self._device_offers(model), *providers]
        except Refusal:
            if not (offers := providers):
                raise
        if chosen := [
            offer for offer in offers if gpu_type is None or pricing.matches_device_type(gpu_type, offer.type)
        ]:
            return chosen
        types = ", ".join(sorted({offer.type for offer in offers}))
        raise Invalid("not_bookable", f"No {gpu_type!r} can serve {model.name}. These can: {types}.", param="gpu_type")

    def all_offers(self, name: str | None, gpu_type: str | None) -> list[Offer]:
        """Of devices and of seats; none if it cannot be booked now. Without a model, the bare devices."""
        if name is None:
            devices = (status.device for status in self.bookable.observed.devices if status.state == "ready")
            bare = tuple(d.id for d in devices if d.bookable and pricing.matches_device_type(gpu_type or "", d.type))
            return [Offer("", "", (bare,))]
        try:
            return self.offers(
                name, seats=name in self.models and self.models[name].task == "generate", gpu_type=gpu_type
            )
        except (Invalid, Conflict, Unavailable):
            return []

    def types_for_sale(self, name: str, *, seats: bool) -> list[str]:
        """The types of device on which it can be booked in that way; none if it cannot."""
        try:
            return sorted({offer.type for offer in self.offers(name, seats=seats)})
        except Refusal:
            return []

    def of_type(self, name: str, device_type: str | None) -> Offer | None:
        if name in self._unbookable or name not in self.models:
            return None
        try:
            return next((offer for offer in self._device_offers(self.models[name]) if offer.type == device_type), None)
        except Refusal:
            self._unbookable.add(name)
            return None

    def alternative_for(self, booking: Booking) -> Offer | None:
        """Where else the booking could be kept."""
        offer = self.of_type(booking.model, self.device_types.get(booking.devices[0]))
        return offer if offer and offer.needed == len(booking.devices) else None

    def hour_nanos(self, offer: Offer, seat: Seat | None) -> int:
        """A price that the operator left out is that of the tokens, so that a booking cannot undercut spot requests."""
        if not seat:
            return offer.gpu_hour_nanos
        model = self.models[offer.model]
        if _has_seat_price(model):
            return pricing.seat_hour_price(model.prices.seat_tok_s_hour, seat)
        assert offer.profile is not None
        return pricing.seat_spot_value(TokenPrices.of(model.prices), seat, offer.profile, is_paced=model.pace_seats)

    def opening_nanos(self, offer: Offer, seat: Seat | None) -> int:
        """A seat begins with a full context of input for each stream, which a short one would get almost free."""
        model = self.models[offer.model]
        if not seat or _has_seat_price(model):
            return 0
        return TokenPrices.of(model.prices).charge(model.context * seat.streams, 0)

    def _device_offers(self, model: ModelConfig) -> list[Offer]:
        if model.name not in self._offers:
            found = [(lot.sample.kind == "cpu", self._device_offer(model, lot)) for lot in self.bookable.lots(model)]
            found.sort(key=lambda one: (one[0], one[1].gpu_hour_nanos))
            self._offers[model.name] = [offer for _, offer in found]
        return self._offers[model.name]

    def _device_offer(self, model: ModelConfig, lot: DeviceGroup) -> Offer:
        device_type, settings = lot.sample.type, cache_key(model)
        loads = [load for load in self.loads if load.settings == settings and load.device_type == device_type]
        guess_s = ENGINES[engine_for(model, lot.sample, self.bookable.observed.facts(model))].typical_load_s
        load_s = math.ceil(_LOAD_MARGIN * max((load.slowest_s for load in loads), default=guess_s))
        offer = Offer(
            model.name,
            device_type,
            lot.nodes,
            needed=devices_needed(model),
            lead=self.config.gateway.drain_timeout + timedelta(seconds=load_s + _STOP_AND_CHECK_S),
            warm=self.bookable.warm(model.name),
            occupied=self.bookable.occupied(besides=model.name),
            with_weights=self.bookable.with_weights(model),
            failing=self.bookable.failing(model),
        )
        if loads and model.task == "generate":
            offer = self._with_seats(offer, loads[-1].profile_key, min(load.most_streams for load in loads))
        return replace(offer, gpu_hour_nanos=self._site_price(model, offer))

    def _site_price(self, model: ModelConfig, offer: Offer) -> int:
        if (listed := pricing.hour_price(self.config.prices.gpu_hour, offer.type)) is not None:
            return offer.needed * listed
        return pricing.replica_spot_value(TokenPrices.of(model.prices), offer.profile or _UNMEASURED)

    def _provider_offers(self, model: ModelConfig) -> list[Offer]:
        offers = []
        for provider in (provider for provider in model.providers if provider.exclusive):
            site = (provider_device(provider),)
            lead = self.config.gateway.drain_timeout + timedelta(seconds=_STOP_AND_CHECK_S)
            offer = Offer(model.name, PROVIDER, (site,), lead=lead, warm=frozenset([site]))
            offers.append(self._with_seats(offer, provider_profile_key(model, provider), provider.slots))
        return offers

    def _with_seats(self, offer: Offer, profile_key: str, most_streams: int) -> Offer:
        if not (measured := self.profiles.get(profile_key)):
            return offer
        return replace(
            offer,
            profile=measured.profile,
            speeds=speeds_for_sale(measured.profile, most_streams, self.margin_percent),
            input_tokens_per_s=input_for_sale(measured.profile, self.margin_percent),
        )


def _has_seat_price(model: ModelConfig) -> bool:
    return "seat_tok_s_hour" in model.prices.model_fields_set
