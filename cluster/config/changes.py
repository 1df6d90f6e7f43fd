"""Merges changes into a model's keys, and lists how two configurations differ, both in the terms of the file."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from pydantic import BaseModel

from cluster.common.errors import Invalid
from cluster.common.units import format_duration
from cluster.config.engine_args import with_flags
from cluster.config.file import dotted

HIDDEN = "hidden"
Location = tuple[str | int, ...]


class Difference(NamedTuple):
    """A key with its two values, of which None means that it is not written."""

    location: Location
    old: Any
    new: Any


def as_written(value: Any) -> Any:
    """Returns the keys that a section was given, as plain values that could be typed again."""
    match value:
        case BaseModel():
            return as_written(value.model_dump(exclude_unset=True))
        case dict():
            return {key: as_written(one) for key, one in value.items()}
        case list() | tuple():
            return list(map(as_written, value))
        case timedelta():
            return format_duration(value)
        case Decimal():
            return f"{value:f}"
    return value


def without_secrets(value: Any, location: Sequence[str | int] = ()) -> Any:
    """Hides environments and the addresses of webhooks in a written value, since they often hold keys."""
    if isinstance(value, dict):
        return {key: without_secrets(one, (*location, key)) for key, one in value.items()}
    if isinstance(value, list):
        return [without_secrets(one, location) for one in value]
    is_secret = "engine_env" in location or "env" in location or ("webhooks" in location and "url" in location)
    is_secret |= "rent" in location and "package" in location
    return HIDDEN if is_secret and value is not None else value


def merged(written: Any, changes: Any, location: Location = ()) -> Any:
    """Merges as a JSON merge patch does: tables key by key, null unsets a key, and any other value replaces the old.

    Beyond that, a table may name the places of a list's items, or the flags of `engine_args`.
    """
    if not isinstance(changes, Mapping):
        return changes
    if location == ("engine_args",):
        return with_flags(written or [], changes)
    if isinstance(written, list) or (written is None and location == ("providers",)):
        places = {str(place): item for place, item in enumerate(written or ())}
        if not changes.keys() <= {*places, str(len(places))}:
            cure = f"give the whole list, or its items by their places from 0. It has {len(places)}."
            raise Invalid("invalid_value", f"{dotted(location)}: {cure}", param=dotted(location))
        return list(merged(places, changes, location).values())
    table = dict(written) if isinstance(written, dict) else {}
    for key, change in changes.items():
        if change is None and (key in table or location == ("engine_env",)):
            table.pop(key, None)
        else:  # Any other null stays, so that a misspelt key is refused as unknown.
            table[key] = merged(table.get(key), change, (*location, key))
    return table


def differences(old: Any, new: Any, location: Location = ()) -> Iterator[Difference]:
    """Yields the innermost keys at which two written values differ."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), (*location, key))
    elif _are_tables(old) and _are_tables(new) and len(old) == len(new):
        for place, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, (*location, place))
    elif old != new:
        yield Difference(location, old, new)


def _are_tables(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
