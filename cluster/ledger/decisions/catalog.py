"""The models on offer: those in the configuration file, as the operator's commands have since changed them.

A command holds for as long as the file says of that model what it said then. So editing the file always works.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from cluster.common.errors import Conflict, NotFound
from cluster.common.ids import stable_hash
from cluster.config.models import ModelConfig
from cluster.ledger.records import Event, EvidenceForgotten, ModelChanged
from cluster.ledger.state import LedgerState
from cluster.ledger.trail_values import model_settings
from cluster.protocol.booking import Booking
from cluster.protocol.snapshot import Route


@dataclass(frozen=True)
class Catalog:
    models: Mapping[str, ModelConfig]
    unloaded_at: Mapping[str, datetime] = field(default_factory=dict)

    def find(self, name: str) -> ModelConfig:
        if name not in self.models:
            raise NotFound.model(name, self.models)
        return self.models[name]


def read_catalog(configured: Sequence[ModelConfig], books: LedgerState) -> Catalog:
    models, unloaded_at = {model.name: model for model in configured}, {}
    for name, stamp in books.model_changes.items():
        change = stamp.value
        if change.in_file != _in_file(configured, name):
            continue
        if change.removed:
            models.pop(name, None)
            continue
        if change.config is not None:
            models[name] = ModelConfig.model_validate(change.config)
        if change.loaded is not None:
            least = max(1, models[name].min_replicas) if change.loaded else 0
            models[name] = models[name].model_copy(update={"min_replicas": least})
        if change.loaded is False:
            unloaded_at[name] = stamp.at
    return Catalog(models, unloaded_at)


def add(configured: Sequence[ModelConfig], books: LedgerState, model: ModelConfig, *, replace: bool) -> list[Event]:
    if model.name in read_catalog(configured, books).models:
        if not replace:
            raise Conflict("model_exists", f"A model named {model.name} exists. Replace it, or choose another name.")
        _require_unbooked(books.live.values(), model.name, "replaced")
    config = model.model_dump(mode="json", exclude_unset=True)
    return [_in_place_of_file(configured, model.name, config=config)]


def remove(configured: Sequence[ModelConfig], books: LedgerState, name: str) -> list[Event]:
    read_catalog(configured, books).find(name)
    _require_unbooked(books.live.values(), name, "removed")
    return [_in_place_of_file(configured, name, removed=True)]


def require_kept(old: Sequence[ModelConfig], new: Sequence[ModelConfig], books: LedgerState) -> None:
    """A new configuration may not take a model from under its bookings."""
    for name in read_catalog(old, books).models.keys() - read_catalog(new, books).models.keys():
        _require_unbooked(books.live.values(), name, "removed")


def set_loaded(
    configured: Sequence[ModelConfig], books: LedgerState, name: str, now: datetime, *, loaded: bool
) -> list[Event]:
    if not read_catalog(configured, books).find(name).runs_engines:
        raise Conflict("no_engines", f"Providers serve {name}, so Slotbook has nothing to load or unload.")
    if not loaded:
        _require_unbooked(books.calendar.due(now), name, "unloaded")  # a later booking loads it again
    in_file = _in_file(configured, name)
    earlier = books.model_changes[name].value if name in books.model_changes else None
    config = earlier.config if earlier and earlier.in_file == in_file else None
    return [ModelChanged(model=name, in_file=in_file, config=config, loaded=loaded)]


def forget_evidence(books: LedgerState, name: str, routes: Mapping[str, Route]) -> list[Event]:
    """What was recorded under its name, and what its replicas share with other models of the same weights."""
    if name not in routes:
        raise NotFound.model(name, routes)
    keys = {key for kept in (books.fingerprints, books.profiles) for key in kept if kept[key].model == name}
    for verification in filter(None, (replica.verification for replica in routes[name].replicas)):
        keys |= set(filter(None, (verification.fingerprint_key, verification.profile_key)))
    return [EvidenceForgotten(keys=tuple(sorted(keys)))]


def _in_place_of_file(configured: Sequence[ModelConfig], name: str, **change: Any) -> ModelChanged:
    settings = next(map(model_settings, _written(configured, name)), None)
    return ModelChanged(model=name, in_file=_in_file(configured, name), file_settings=settings, **change)


def _in_file(configured: Sequence[ModelConfig], name: str) -> str | None:
    return next(map(stable_hash, _written(configured, name)), None)


def _written(configured: Sequence[ModelConfig], name: str) -> list[dict[str, Any]]:
    return [model.model_dump(mode="json", exclude_unset=True) for model in configured if model.name == name]


def _require_unbooked(bookings: Iterable[Booking], name: str, verb: str) -> None:
    if booking := next((booking for booking in bookings if booking.model == name), None):
        raise Conflict("model_booked", f"Model {name} cannot be {verb} under booking {booking.id}. Cancel that first.")
