"""The values that each event sets, from which the audit trail works out what it changed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cluster.common.ids import stable_hash
from cluster.config.booking import CapacityConfig
from cluster.config.models import ModelConfig, ModelPrices
from cluster.ledger import records

HIDDEN = "hidden"
IN_FILE = "as in the file"
"""The earlier value of a model's setting, in a record that lacks what the configuration file said."""

_SHOWN_OF_A_MODEL = (
    *("engine", "task", "revision", "quantization", "gpus", "context", "slots"),
    *("min_replicas", "max_replicas", "idle_timeout"),
)
"""Any other setting may hold a secret, as `engine_env` does, so the trail says only that it changed."""


class Values(NamedTuple):
    of: str
    """Names what has the values. An event is compared with the earlier ones that name the same."""
    new: Mapping[str, Any]
    initial: Mapping[str, Any] = {}
    """What they are before any event sets them, where that is not null."""


class FieldChange(NamedTuple):
    field: str
    old: Any
    new: Any


def values_of(event: records.Event) -> Values | None:
    match event:
        case records.BudgetSet():
            return Values(f"tenant {event.tenant}", {"monthly_budget_nanos": event.monthly_nanos})
        case records.WeightSet():
            return Values(f"tenant {event.tenant}", {"weight": event.weight}, {"weight": 1})
        case records.KeyLimited():
            limits = event.model_dump(mode="json", exclude={"type", "key", "monthly_nanos"})
            return Values(event.key, {"monthly_budget_nanos": event.monthly_nanos, **limits})
        case records.CapacitySet():
            return Values("capacity", event.limits, CapacityConfig().model_dump(mode="json"))
        case records.BookingMade():
            booked = event.model_dump(mode="json", include={"start", "end", "devices"})
            return Values(event.booking, booked, initial=booked)
        case (
            records.BookingMoved() | records.ActiveBookingMoved() | records.BookingExtended() | records.BookingStarted()
        ):
            return Values(event.booking, event.model_dump(mode="json", include={"start", "end", "devices"}))
        case records.ModelChanged():
            settings = model_settings(event.config or {}) if event.config or event.removed else {}
            unknown = {name: IN_FILE for name, value in settings.items() if event.in_file and value is not None}
            initial = event.file_settings or unknown
            return Values(f"model {event.model} {event.in_file}", {**settings, "loaded": event.loaded}, initial)
    return None


def changes(earlier: Mapping[str, Any], values: Values) -> list[FieldChange]:
    old = {**values.initial, **earlier}
    return [
        FieldChange(name, _shown(old.get(name)), _shown(new))
        for name, new in values.new.items()
        if old.get(name) != new
    ]


def model_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    settings = {
        name: config.get(name)
        if name in _SHOWN_OF_A_MODEL or name not in config
        else {"hash": stable_hash(config[name])}
        for name in ModelConfig.model_fields
        if name not in ("name", "prices")
    }
    return settings | {f"prices.{name}": config.get("prices", {}).get(name) for name in ModelPrices.model_fields}


def _shown(value: Any) -> Any:
    return HIDDEN if isinstance(value, dict) else value
