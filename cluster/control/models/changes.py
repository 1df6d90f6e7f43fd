"""Tells which changes to a model need new engines, and which a booking could not survive."""

from collections.abc import Set

from cluster.config.changes import as_written, differences
from cluster.config.models import ModelConfig
from cluster.protocol.booking import Booking
from cluster.protocol.verification import provider_device, provider_profile_key

_DERIVED_UNLESS_WRITTEN = frozenset({"context", "slots"})


def needs_new_engines(old: ModelConfig | None, new: ModelConfig) -> bool:
    if old is None or new.takes_loras > old.takes_loras:  # Room for adapters takes memory, which the model may lack.
        return new.runs_engines
    return new.runs_engines and bool(_changed(old, new, {*new.engine_settings, "context"}))


def keys_that_break(booking: Booking, old: ModelConfig, new: ModelConfig) -> list[str]:
    """Returns the changed keys that the booking was sold by: those of its engine, or of the provider that it is on."""
    if not (sold_from := _profile_keys(old, booking)):
        return _changed(old, new, {*new.engine_settings, "context"})
    return _changed(old, new, {"task", "context"}) or (
        [] if sold_from <= _profile_keys(new, booking) else ["providers"]
    )


def _changed(old: ModelConfig, new: ModelConfig, keys: Set[str]) -> list[str]:
    """Writing out a default changes nothing, unless that key is derived while it is not written."""
    edited = {str(difference.location[0]) for difference in differences(as_written(old), as_written(new))}
    return sorted(
        key for key in edited & keys if key in _DERIVED_UNLESS_WRITTEN or getattr(old, key) != getattr(new, key)
    )


def _profile_keys(model: ModelConfig, booking: Booking) -> set[str]:
    booked = (one for one in model.providers if one.exclusive and provider_device(one) in booking.devices)
    return {provider_profile_key(model, provider) for provider in booked}
