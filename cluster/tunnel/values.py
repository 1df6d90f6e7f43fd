"""Sends values through a stream as JSON, and checks those that arrive against their declared types."""

import dataclasses
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

from cluster.common.errors import Invalid
from cluster.common.units import MIB
from cluster.tunnel.multiplexer import Stream

T = TypeVar("T")

_MOST_BYTES = 4 * MIB
_MOST_VALUES = 50_000
"""Pydantic describes every wrong value before the first is refused."""
_SIZE_BYTES = 4
_LONGEST_TEXT = 64 * 1024
_LARGEST_NUMBER = 1 << 53
_YEARS = range(1970, 3000)


class MalformedValue(Invalid):
    """What the other end has sent is too large, or is not of its declared type."""


class Codec(Generic[T]):
    """Ignores the fields that it does not know, so that the two ends may be of different releases."""

    def __init__(self, kind: type[T], check: Callable[[T], None] = lambda value: None) -> None:
        self._adapter, self._check = TypeAdapter(kind), check

    def encode(self, value: T) -> bytes:
        """Leaves out the keys of a model's configuration that are not written, since a written default means more."""
        return self._adapter.dump_json(value, exclude_unset=True)

    def decode(self, data: bytes) -> T:
        if data.count(b",") > _MOST_VALUES:
            raise _malformed("it holds too many values")
        try:
            value = self._adapter.validate_json(data, extra="ignore", context={"is_remote": True})
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            raise _malformed(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        self._check(value)
        return value

    async def read(self, stream: Stream) -> T:
        return self.decode(await read_sized(stream))

    async def write(self, stream: Stream, value: T) -> None:
        await write_sized(stream, self.encode(value))


async def write_sized(stream: Stream, data: bytes) -> None:
    await stream.write(len(data).to_bytes(_SIZE_BYTES))
    await stream.write(data)


async def read_sized(stream: Stream, most_bytes: int = _MOST_BYTES) -> bytes:
    if (size := int.from_bytes(await stream.read_exactly(_SIZE_BYTES))) > most_bytes:
        raise _malformed(f"it has {size:,} bytes, and at most {most_bytes:,} are allowed")
    return await stream.read_exactly(size)


def require_ordinary(value: Any) -> None:
    """Refuses what has the right type, and yet would break the sums, comparisons or storage that it reaches."""
    if isinstance(value, str):
        if len(value) > _LONGEST_TEXT:
            raise _malformed("a text is too long")
    elif isinstance(value, int | float):
        if not 0 <= value <= _LARGEST_NUMBER:
            raise _malformed("a number is out of range")
    elif isinstance(value, datetime):
        if value.tzinfo is None or value.year not in _YEARS:
            raise _malformed("a time has no zone, or is out of range")
    elif isinstance(value, tuple | list | frozenset | Mapping) or dataclasses.is_dataclass(value):
        parts = vars(value) if dataclasses.is_dataclass(value) else value
        for part in (*parts, *parts.values()) if isinstance(parts, Mapping) else parts:
            require_ordinary(part)


def _malformed(cause: str) -> MalformedValue:
    return MalformedValue("invalid_tunnel_message", f"A message in the tunnel cannot be read: {cause[:200]!a}.")
