"""Lets a value that is reported again and again be pickled only once."""

import pickle
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache


@dataclass(frozen=True)
class PickledOnce:
    """An unchanged value also arrives as the same object as before, which makes it quick to compare."""

    def __reduce__(self) -> tuple[object, tuple[type, bytes]]:
        return _unpickle, (type(self), self._pickled)

    @cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps([getattr(self, part.name) for part in fields(self)])


@lru_cache(maxsize=16_384)
def _unpickle(kind: type, pickled: bytes) -> object:
    return kind(*pickle.loads(pickled))
