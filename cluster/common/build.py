"""Names the build of Slotbook that this process runs, and encodes what it sends to a process of another build.

During an upgrade two builds call each other, and their classes may differ. A plain pickle would then fail or leave a
field unset, so each of Slotbook's own values travels as its class's name and its fields' names instead. The receiver
drops the fields that it does not know, and gives the missing ones their defaults.
"""

import dataclasses
import hashlib
import io
import pickle
import pkgutil
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel

PACKAGES = ("cluster", "serve_app")
_SOURCE_SUFFIXES = (".py", ".js", ".css", ".html")


def _digest_of_source() -> str:
    root, digest = Path(__file__).parents[2], hashlib.sha256()
    for file in sorted(file for package in PACKAGES for file in (root / package).rglob("*")):
        digest.update(file.read_bytes() if file.suffix in _SOURCE_SUFFIXES else b"")
    return digest.hexdigest()[:8]


BUILD = f"{version('slotbook')}+{_digest_of_source()}"
"""This is read at the import, since the files may be replaced while the process runs."""


def encode(value: object, *, for_any_build: bool) -> bytes:
    """Returns bytes for `pickle.loads`. Those for any build are slower to write and to read."""
    if not for_any_build:
        return pickle.dumps(value)
    _ByName(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def field_names(kind: type) -> tuple[str, ...] | None:
    """Returns the fields from which a value of this class is built, or None if it is no record of fields."""
    if issubclass(kind, BaseModel):
        return tuple(kind.model_fields)
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind) if field.init)
    return getattr(kind, "_fields", None)


class _ByName(pickle.Pickler):
    def reducer_override(self, value: Any) -> tuple[Callable[..., object], tuple[object, ...]]:
        kind = type(value)
        if kind.__module__.partition(".")[0] not in PACKAGES or (names := field_names(kind)) is None:
            return NotImplemented  # type: ignore[no-any-return]
        fields = {name: getattr(value, name) for name in names}
        return rebuild, (f"{kind.__module__}:{kind.__qualname__}", fields, getattr(value, "model_fields_set", None))


def rebuild(class_name: str, fields: Mapping[str, object], written: set[str] | None) -> object:
    """Builds a value that another build has sent. Every build's messages name this function, so it must stay here."""
    try:
        kind = pkgutil.resolve_name(class_name)
    except (ImportError, AttributeError):
        return None  # A class that this build lacks can only be in a field that it lacks too.
    known = {name: fields[name] for name in field_names(kind) or () if name in fields}
    return kind(**known) if written is None else kind.model_construct(written & known.keys(), **known)
