"""The catalog is the models on offer: those in the configuration file, as the operator's commands have changed them.

A command holds for as long as the file says of that model what it said then, so editing the file always works.
"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from cluster.booking.calendar import Calendar
from cluster.common.errors import Conflict, Invalid, NotFound
from cluster.common.ids import stable_hash
from cluster.config.changes import as_written, differences, merged
from cluster.config.file import model_from_keys
from cluster.config.models import ModelConfig
from cluster.config.names import index_names, name_problems
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.hosts.records import HOSTS
from cluster.control.models import records
from cluster.control.models.changes import keys_that_break
from cluster.control.models.records import ENGINE_LOADS, FINGERPRINTS, MODEL_CHANGES, PROFILES, ModelChanged
from cluster.ledger.records import Event
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import Booking
from cluster.protocol.engines import changed_settings
from cluster.protocol.heartbeat import VerificationRecord
from cluster.protocol.models import cache_key
from cluster.protocol.records import EngineLoaded, HostCheckFailed
from cluster.protocol.snapshot import Route
from cluster.protocol.verification import engine_keys

_FADING = 0.9
"""A slow load, such as one from a cold disk, counts for this much less with each quick load after it."""


class Catalog:
    """The models on offer as of one state, and the decisions that change them."""

    def __init__(self, configured: Sequence[ModelConfig], state: LedgerState) -> None:
        self._state = state
        self._written = {model.name: model.model_dump(mode="json", exclude_unset=True) for model in configured}
        self.models = models = {model.name: model for model in configured}
        self.unloaded_at: dict[str, datetime] = {}
        """The operator unloaded each of these models at that time. Its engines from before then must stop."""
        for name, stamp in state[MODEL_CHANGES].items():
            change = stamp.value
            if change.in_file != self._in_file(name):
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
                self.unloaded_at[name] = change.unloaded_at or stamp.at
        self.names = index_names(models.values())

    def find(self, name: str) -> ModelConfig:
        if name not in self.models:
            raise NotFound.model(name, self.models)
        return self.models[name]

    def add(self, model: ModelConfig, *, replace: bool) -> list[Event]:
        if model.name in self.models:
            if not replace:
                message = f"A model named {model.name} exists. Replace it, or choose another name."
                raise Conflict("model_exists", message)
            _require_unbooked(self._state[LIVE_BOOKINGS].values(), model.name, "replaced")
        self.require_names_agree(self.models | {model.name: model})
        return self._in_place_of_file(model.name, config=model.model_dump(mode="json", exclude_unset=True))

    def written(self, name: str) -> ModelConfig:
        """Returns the model as the file or a command gave it, whether or not it was loaded or unloaded since."""
        self.find(name)
        change = self._change_in_force(name)
        return ModelConfig.model_validate(change.config if change and change.config else self._written[name])

    def with_changes(self, name: str, changes: Mapping[str, Any]) -> ModelConfig:
        if changes.get("name", name) != name:
            raise Invalid(
                "invalid_value", "name: a model keeps its name. Add the new one to its aliases.", param="name"
            )
        return model_from_keys(merged(as_written(self.written(name)), changes))

    def change(self, name: str, changes: Mapping[str, Any]) -> list[Event]:
        """Changes some keys of a model. It stays loaded or unloaded, unless they include its `min_replicas`."""
        old, new, earlier = self.written(name), self.with_changes(name, changes), self._change_in_force(name)
        self.require_names_agree(self.models | {name: new})
        self.require_bookings_kept({name: new})
        keys = dict.fromkeys(str(one.location[0]) for one in differences(as_written(old), as_written(new)))
        loaded, unloaded_at = earlier and earlier.loaded, self.unloaded_at.get(name)
        if "min_replicas" in changes and loaded is not None:
            keys["min_replicas"] = loaded = unloaded_at = None
        config = new.model_dump(mode="json", exclude_unset=True)
        change = {"config": config, "keys": tuple(keys), "loaded": loaded, "unloaded_at": unloaded_at}
        return self._in_place_of_file(name, **change) if keys else []

    def require_bookings_kept(self, changed: Mapping[str, ModelConfig]) -> None:
        """Refuses new settings with which a current or future booking would not get what it was sold."""
        edited = {n for n, new in changed.items() if n in self.models and as_written(new) != as_written(self.models[n])}
        for booking in (booking for booking in self._state[LIVE_BOOKINGS].values() if booking.model in edited):
            if keys := keys_that_break(booking, self.models[booking.model], changed[booking.model]):
                raise Conflict(
                    "model_booked",
                    f"The {' and '.join(keys)} of {booking.model} cannot change under booking {booking.id}, which was "
                    "sold by that. Wait for its end, or cancel it first.",
                    param=keys[0],
                )

    def remove(self, name: str) -> list[Event]:
        _require_unbooked(self._state[LIVE_BOOKINGS].values(), self.find(name).name, "removed")
        self.require_names_agree({other: model for other, model in self.models.items() if other != name})
        return self._in_place_of_file(name, removed=True)

    def require_names_agree(self, changed: Mapping[str, ModelConfig]) -> None:
        """Refuses a change that would make names clash. A clash that is already there must not block its own cure."""
        if new := set(name_problems(changed.values())) - set(name_problems(self.models.values())):
            raise Conflict("name_conflict", f"Nothing was changed: {min(new)}.")

    def require_kept_by(self, configured: Sequence[ModelConfig]) -> None:
        """Refuses a new configuration that would take a model from under its bookings, or make names clash."""
        self.require_names_agree(kept := Catalog(configured, self._state).models)
        for name in self.models.keys() - kept.keys():
            _require_unbooked(self._state[LIVE_BOOKINGS].values(), name, "removed")

    def set_loaded(self, name: str, now: datetime, *, loaded: bool) -> list[Event]:
        """Keeps at least one replica of a model loaded, or unloads it until it is next wanted."""
        if not self.find(name).runs_engines:
            raise Conflict("no_engines", f"Providers serve {name}, so Slotbook has nothing to load or unload.")
        if not loaded:
            _require_unbooked(self._state[Calendar].due(now), name, "unloaded")  # A later booking loads it again.
        config = earlier.config if (earlier := self._change_in_force(name)) else None
        return [ModelChanged(model=name, in_file=self._in_file(name), config=config, loaded=loaded)]

    def drop_replaced_changes(self) -> Events:
        """Drops the commands that an edit of the file has replaced, or undoing that edit would bring them back."""
        for name in self._written:
            stamp = self._state[MODEL_CHANGES].get(name)
            if stamp and not (stamp.value.is_empty or self._change_in_force(name)):
                yield from self._in_place_of_file(name)

    def _change_in_force(self, name: str) -> ModelChanged | None:
        stamp = self._state[MODEL_CHANGES].get(name)
        return stamp.value if stamp and stamp.value.in_file == self._in_file(name) else None

    def _in_place_of_file(self, name: str, **change: Any) -> list[Event]:
        settings = records.audited_settings(self._written[name]) if name in self._written else None
        return [ModelChanged(model=name, in_file=self._in_file(name), file_settings=settings, **change)]

    def _in_file(self, name: str) -> str | None:
        """Returns a hash of what the configuration file says of a model, or None if it does not name it."""
        return stable_hash(self._written[name]) if name in self._written else None


def forget_measurements(state: LedgerState, name: str, routes: Mapping[str, Route]) -> list[Event]:
    """Drops a model's fingerprints and profiles, including those it shares with models of the same weights."""
    if name not in routes:
        raise NotFound.model(name, routes)
    keys = {key for kept in (state[FINGERPRINTS], state[PROFILES]) for key in kept if kept[key].model == name}
    for verification in filter(None, (replica.verification for replica in routes[name].replicas)):
        keys |= set(filter(None, (verification.fingerprint_key, verification.profile_key)))
    return [records.MeasurementsForgotten(keys=tuple(sorted(keys)))]


def record_measurements(state: LedgerState, verification_records: Iterable[VerificationRecord]) -> Events:
    """Records what a gateway has measured. The first complete fingerprint or profile for each key stands."""
    for record in verification_records:
        if isinstance(record, HostCheckFailed):
            if (host := state[HOSTS].get(record.host)) and not (host.trusted or host.fault):
                yield record
        elif not (record.key in state[FINGERPRINTS] or records.is_profiled(state, record.key)):
            yield record


def record_loads(state: LedgerState, models: Mapping[str, ModelConfig], actual: ActualState) -> Events:
    """Records how long each new engine took to load or to wake, from which a booking's changeover is worked out."""
    keys = {name: cache_key(model) for name, model in models.items()}
    for engine in actual.engines:
        spec, name = engine.spec, engine.spec.model.name
        earlier = state[ENGINE_LOADS][spec.id].value if spec.id in state[ENGINE_LOADS] else None
        if engine.start_s is None or engine.state != "ready" or name not in models:
            continue
        host = None if actual.is_trusted(spec.devices[0].node) else spec.devices[0].node
        earlier = earlier if earlier and earlier.untrusted_host == host else None
        if earlier and host and state[ENGINE_LOADS][spec.id].at > engine.created_at:
            continue  # By claiming restarts, the host could fill the log and use up the cluster's starts for the hour.
        known = earlier and (earlier.generation, earlier.settings, earlier.context, earlier.slots or spec.model.slots)
        if known == (engine.generation, keys[name], spec.context, spec.slots):
            continue
        if not changed_settings(models[name], spec):
            same = earlier if earlier and earlier.settings == keys[name] else None
            start_s, wake_s = (same.slowest_s, same.slowest_wake_s) if same else (engine.start_s, None)
            fingerprint_key, profile_key = engine_keys(engine, host)
            yield EngineLoaded(
                replica=spec.id,
                generation=engine.generation,
                settings=keys[name],
                device_type=spec.devices[0].type,
                slowest_s=_slowest(engine.start_s, start_s) if engine.wake_s is None else start_s,
                slowest_wake_s=wake_s if engine.wake_s is None else _slowest(engine.wake_s, wake_s or 0),
                profile_key=profile_key,
                most_streams=min(spec.slots, engine.size.kv_tokens // spec.context),
                context=spec.context,
                kv_tokens=engine.size.kv_tokens,
                slots=spec.slots,
                untrusted_host=host,
                fingerprint_key=None if host or spec.is_stand_in else fingerprint_key,
            )


def _slowest(latest_s: float, earlier_s: float) -> float:
    return round(max(latest_s, earlier_s * _FADING), 3)


def _require_unbooked(bookings: Iterable[Booking], name: str, verb: str) -> None:
    if booking := next((booking for booking in bookings if booking.model == name), None):
        raise Conflict("model_booked", f"Model {name} cannot be {verb} under booking {booking.id}. Cancel that first.")
