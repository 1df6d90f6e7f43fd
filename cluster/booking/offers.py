"""What there is to sell of a model: which devices can serve it, at what price, how soon and how fast."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from cluster.booking import pricing
from cluster.booking.booking import Booking, Seat, Site
from cluster.booking.seats import Speeds, speeds_for_sale
from cluster.config import Config, EngineName, ModelConfig
from cluster.devices.device import Device
from cluster.engines.choice import devices_needed, engine_for, serves_everyone
from cluster.errors import Conflict, Invalid, NotFound, Refusal, Unavailable
from cluster.evidence import provider_device, provider_profile_key
from cluster.ledger.records import EngineLoaded, ProfileMeasured
from cluster.models.weights import cache_key
from cluster.reconcile.floor import Floor, equal_sets
from cluster.reconcile.state import Observed

PROVIDER = "provider"
"""In place of a type of device."""

_UNMEASURED_LOAD_S: dict[EngineName, int] = {"simulated": 3, "onnx": 20, "llamacpp": 60, "vllm": 300}
_LOAD_MARGIN = 1.5
_STOP_AND_CHECK_S = 5


@dataclass(frozen=True)
class Offer:
    """One model on devices that are equal for it."""

    model: str
    type: str
    nodes: tuple[Site, ...]
    """The devices in service, node by node."""
    needed: int = 1
    lead: timedelta = timedelta(0)
    gpu_hour_nanos: int = 0
    """For a whole site."""
    speeds: Speeds | None = None
    """None until it is profiled."""
    warm: frozenset[Site] = frozenset()
    """Where the model runs now."""
    occupied: frozenset[str] = frozenset()
    """Devices where another model runs now."""

    @property
    def starts_engines(self) -> bool:
        return self.type != PROVIDER


@dataclass(frozen=True)
class Market:
    config: Config
    models: Mapping[str, ModelConfig]
    observed: Observed
    device_types: Mapping[str, str]
    """Of every device that was ever seen."""
    loads: Sequence[EngineLoaded]
    """The most recent last."""
    profiles: Mapping[str, ProfileMeasured]
    margin_percent: int
    _offers: dict[str, list[Offer]] = field(default_factory=dict)

    def offers(self, name: str, *, seats: bool, gpu_type: str | None = None) -> list[Offer]:
        """Cheapest first, and never none."""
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
        if chosen := [offer for offer in offers if gpu_type is None or pricing.names_type(gpu_type, offer.type)]:
            return chosen
        types = ", ".join(sorted({offer.type for offer in offers}))
        raise Invalid("not_bookable", f"No {gpu_type!r} can serve {model.name}. These can: {types}.", param="gpu_type")

    def all_offers(self, name: str | None, gpu_type: str | None) -> list[Offer]:
        """Of devices and of seats; none if it cannot be booked now. Without a model, the bare devices."""
        if name is None:
            devices = (status.device for status in self.observed.devices if status.state == "ready")
            bare = tuple(d.id for d in devices if d.bookable and pricing.names_type(gpu_type or "", d.type))
            return [Offer("", "", (bare,))]
        try:
            return self.offers(
                name, seats=name in self.models and self.models[name].task == "generate", gpu_type=gpu_type
            )
        except (Invalid, Conflict, Unavailable):
            return []

    def of_type(self, name: str, device_type: str | None) -> Offer | None:
        try:
            return next((offer for offer in self._device_offers(self.models[name]) if offer.type == device_type), None)
        except (KeyError, Refusal):
            return None

    def equal_to(self, booking: Booking) -> Offer | None:
        """Where else the booking could be kept."""
        offer = self.of_type(booking.model, self.device_types.get(booking.devices[0]))
        return offer if offer and offer.needed == len(booking.devices) and (offer.speeds or not booking.seat) else None

    def hour_nanos(self, offer: Offer, seat: Seat | None) -> int:
        price = self.models[offer.model].prices.seat_tok_s_hour
        return pricing.seat_hour_price(price, seat) if seat else offer.gpu_hour_nanos

    def _device_offers(self, model: ModelConfig) -> list[Offer]:
        if model.name not in self._offers:
            by_type: dict[str, list[Device]] = defaultdict(list)
            for device in _suitable(model, self.observed):
                by_type[device.type].append(device)
            offers = (self._device_offer(model, devices) for devices in by_type.values())
            self._offers[model.name] = sorted((o for o in offers if o.nodes), key=lambda offer: offer.gpu_hour_nanos)
        return self._offers[model.name]

    def _device_offer(self, model: ModelConfig, devices: Sequence[Device]) -> Offer:
        needed, device_type, settings = devices_needed(model), devices[0].type, cache_key(model)
        nodes: dict[str, list[str]] = defaultdict(list)
        for device in devices:
            nodes[device.node].append(device.id)
        loads = [load for load in self.loads if (load.settings, load.device_type) == (settings, device_type)]
        guess_s = _UNMEASURED_LOAD_S[engine_for(model, devices[0], self.observed.facts(model))]
        load_s = max((load.slowest_s for load in loads), default=guess_s)
        specs = [e.spec for e in self.observed.engines if not serves_everyone(e.spec.model, e.spec.devices[0])]
        return Offer(
            model.name,
            device_type,
            tuple(tuple(node) for node in nodes.values() if len(node) >= needed),
            needed,
            self.config.gateway.drain_timeout + timedelta(seconds=math.ceil(load_s * _LOAD_MARGIN) + _STOP_AND_CHECK_S),
            needed * pricing.hour_price(self.config.prices.gpu_hour, device_type),
            self._speeds(loads[-1].profile_key, min(load.most_streams for load in loads))
            if loads and model.task == "generate"
            else None,
            frozenset(spec.device_ids for spec in specs if spec.model.name == model.name),
            frozenset(device.id for spec in specs if spec.model.name != model.name for device in spec.devices),
        )

    def _provider_offers(self, model: ModelConfig) -> list[Offer]:
        offers = []
        for provider in (provider for provider in model.providers if provider.exclusive):
            site = (provider_device(provider),)
            speeds = self._speeds(provider_profile_key(model, provider), provider.slots)
            lead = self.config.gateway.drain_timeout + timedelta(seconds=_STOP_AND_CHECK_S)
            offers.append(Offer(model.name, PROVIDER, (site,), lead=lead, speeds=speeds, warm=frozenset([site])))
        return offers

    def _speeds(self, profile_key: str, most_streams: int) -> Speeds | None:
        measured = self.profiles.get(profile_key)
        return speeds_for_sale(measured.profile, most_streams, self.margin_percent) if measured else None


def _suitable(model: ModelConfig, observed: Observed) -> list[Device]:
    """Devices that could serve the model if nobody had booked them; enough for at least one site."""
    needed, floor = devices_needed(model), Floor(observed.devices)
    bookable = [
        d for d in observed.devices_for(model, in_service=False) if d.bookable and not serves_everyone(model, d)
    ]
    if not equal_sets(bookable, needed):
        providers = "providers serve it, and only one marked `exclusive` has seats"
        why = "no bookable device can run it" if model.runs_engines else providers
        raise Invalid("not_bookable", f"Model {model.name} cannot be booked: {why}.", param="model")

    in_service = {status.device.id for status in observed.devices if status.state == "ready"}
    usable = [device for device in bookable if device.id in in_service]
    if not equal_sets(usable, needed):
        raise Unavailable("no_device_in_service", f"No device that can serve {model.name} is in service now.")

    caches = {node: observed.cached(node, model) for node in {device.node for device in usable}}
    fitting = [d for d in usable if not caches[d.node].inspected or floor.fits_alone(model, caches[d.node].facts, d)]
    if not equal_sets(fitting, needed):
        why = floor.why_not(model, caches[usable[0].node].facts, usable, observed.engines)
        raise Conflict("does_not_fit", why, param="model")
    return fitting
