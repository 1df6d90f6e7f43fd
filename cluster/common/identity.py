"""Tells what has changed by the identity of immutable values, which is far quicker than comparing them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, compress
from operator import is_not
from typing import Generic, TypeVar

T = TypeVar("T")


def added(items: Sequence[T], earlier: Sequence[T]) -> list[T]:
    """Returns the items that are not among the earlier ones. One that is merely equal to an earlier one is new."""
    moved = list(map(is_not, items, earlier))  # Most keep their places, and need no closer look.
    known = set(map(id, chain(compress(earlier, moved), earlier[len(moved) :])))
    return [item for item in chain(compress(items, moved), items[len(moved) :]) if id(item) not in known]


@dataclass(eq=False)
class Same(Generic[T]):
    """Equals only another of the very same object."""

    value: T

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value
