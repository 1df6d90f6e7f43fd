"""The ledger records the operator's changes to models, and what gateways and owners have measured of them."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal

from cluster.booking.usage import engine_starts_quota
from cluster.common.ids import stable_hash
from cluster.common.units import Instant
from cluster.config.models import ModelConfig, ModelPrices
from cluster.control.common.accounts import add_quota_usage
from cluster.ledger.schema import AuditedValues, Feature, Summary
from cluster.ledger.state import LedgerState, Stamped, TableSpec
from cluster.protocol.records import EngineLoaded, FingerprintRecorded, ProfileMeasured, Stored

_IN_FILE = "as in the file"
"""The audit log shows this as a setting's earlier value if the event lacks what the configuration file said."""
_SHOWN_OF_A_MODEL = (
    *("engine", "task", "revision", "quantization", "gpus", "context", "slots"),
    *("min_replicas", "max_replicas", "idle_timeout"),
)
"""Any other setting may hold a secret, as `engine_env` does, so the audit log says only that it changed."""


class ModelChanged(Stored):
    """The event holds all that the operator's commands say of one model, and replaces the last such event."""

    type: Literal["model_changed"] = "model_changed"
    model: str
    in_file: str | None
    """The hash stands for what the configuration file said of the model at the time, if it named the model."""
    config: dict[str, Any] | None = None
    loaded: bool | None = None
    removed: bool = False
    file_settings: dict[str, Any] | None = None
    """The file's settings are kept as `audited_settings` gives them, so that the audit log has the old values."""
    keys: tuple[str, ...] = ()
    """The operator changed only these keys, and the rest of the event repeats the last one."""
    unloaded_at: Instant | None = None
    """Such an event repeats that the model was unloaded at this earlier time."""

    @property
    def is_empty(self) -> bool:
        return self.config is None and self.loaded is None and not self.removed


class MeasurementsForgotten(Stored):
    """The fingerprints and profiles under these keys are dropped, so that they are measured again."""

    type: Literal["evidence_forgotten"] = "evidence_forgotten"
    keys: tuple[str, ...]


ModelEvent = ModelChanged | FingerprintRecorded | ProfileMeasured | MeasurementsForgotten | EngineLoaded

MODEL_CHANGES = TableSpec("model_changes", str, Stamped[ModelChanged])
FINGERPRINTS = TableSpec("fingerprints", str, FingerprintRecorded)
PROFILES = TableSpec("profiles", str, ProfileMeasured)
ENGINE_LOADS = TableSpec("loads", str, Stamped[EngineLoaded])
"""Each replica's last load is kept under the replica's id."""


def is_profiled(state: LedgerState, key: str) -> bool:
    """A profile without prompts serves the seats that were sold from it, but is measured again."""
    return key in state[PROFILES] and bool(state[PROFILES][key].profile.prompts)


def _apply(state: LedgerState, event: ModelEvent, at: datetime, author: str) -> None:
    match event:
        case ModelChanged():
            state[MODEL_CHANGES].put(event.model, Stamped(at, author, event))
        case FingerprintRecorded():
            state[FINGERPRINTS].put(event.key, event)
        case ProfileMeasured():
            state[PROFILES].put(event.key, event)
        case MeasurementsForgotten():
            for key in event.keys:
                state[FINGERPRINTS].put(key, None)
                state[PROFILES].put(key, None)
        case EngineLoaded():
            earlier = state[ENGINE_LOADS].get(event.replica)
            if not earlier or earlier.value.generation != event.generation:
                add_quota_usage(state, {engine_starts_quota(at): 1})
            state[ENGINE_LOADS].put(event.replica, Stamped(at, author, event))


def _summarize(event: ModelChanged | MeasurementsForgotten | EngineLoaded, *_: object) -> Summary:
    match event:
        case ModelChanged() if event.is_empty:
            return event.model, f"Took the model {event.model} from the file again, since its entry was edited"
        case ModelChanged() if event.keys:
            return event.model, f"Changed {', '.join(event.keys)} of the model {event.model}"
        case ModelChanged():
            actions = {True: "Asked to load", False: "Unloaded", None: "Added or replaced"}
            return event.model, f"{'Removed' if event.removed else actions[event.loaded]} the model {event.model}"
        case MeasurementsForgotten():
            return "models", "Forgot a model's fingerprints and profiles"
        case EngineLoaded():
            return event.replica, f"Loaded the engine {event.replica}"


def _audited_values(event: ModelEvent) -> AuditedValues | None:
    if not isinstance(event, ModelChanged):
        return None
    settings = audited_settings(event.config or {}) if event.config or event.removed else {}
    unknown = {name: _IN_FILE for name, value in settings.items() if event.in_file and value is not None}
    initial = event.file_settings or unknown
    return AuditedValues(f"model {event.model} {event.in_file}", {**settings, "loaded": event.loaded}, initial)


def audited_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a model's settings for the audit log, with a hash in place of each that may be secret."""
    settings = {name: config.get(name) for name in ModelConfig.model_fields if name not in ("name", "prices")}
    for name in (settings.keys() & config.keys()) - set(_SHOWN_OF_A_MODEL):
        settings[name] = {"hash": stable_hash(config[name])}
    return settings | {f"prices.{name}": config.get("prices", {}).get(name) for name in ModelPrices.model_fields}


FEATURE = Feature(
    ModelEvent,
    _apply,
    [MODEL_CHANGES, FINGERPRINTS, PROFILES, ENGINE_LOADS],
    _summarize,
    routine=FingerprintRecorded | ProfileMeasured,
    audited_values=_audited_values,
)
