"""Writes JSON whose large parts were encoded beforehand, so that a large answer holds up no other stream."""

import asyncio
from collections.abc import Iterable
from typing import Any, Self

import orjson
from starlette.types import Send

from cluster.common.units import MIB

_WRITE_BYTES = MIB // 4
_GAP = orjson.Fragment(b"\0")
"""It marks where an encoded part belongs. JSON never holds this byte."""


class EncodedList(list[bytes]):
    """A JSON array that was encoded as it grew. Each entry holds one or more of its items."""

    @classmethod
    def of(cls, items: list[Any]) -> Self:
        return cls([orjson.dumps(items)[1:-1]] if items else [])


def encode(value: object) -> bytes:
    """For JSON that is kept. orjson's own result may take several times the memory that its length suggests."""
    return bytes(memoryview(orjson.dumps(value)))


def dump(value: object) -> bytes:
    """Any `bytes` within the value are taken to be JSON already."""
    return b"".join(dump_in_parts(value))


def dump_in_parts(value: object) -> list[bytes]:
    """Gives the same bytes as `dump`, without copying what was already encoded."""
    fillings: list[list[bytes]] = []

    def leave_gap(encoded: object) -> orjson.Fragment:
        if isinstance(encoded, bytes):
            fillings.append([encoded])
        elif isinstance(encoded, EncodedList):
            separated = [b","] * (2 * len(encoded) - 1)
            separated[::2] = encoded
            fillings.append([b"[", *separated, b"]"])
        else:
            raise TypeError
        return _GAP

    first, *rest = orjson.dumps(value, leave_gap, orjson.OPT_PASSTHROUGH_SUBCLASS | orjson.OPT_UTC_Z).split(b"\0")
    parts = [first]
    for filling, after in zip(fillings, rest, strict=True):
        parts += filling
        parts.append(after)
    return parts


async def send_body(send: Send, parts: Iterable[bytes], *, more: bool = False) -> None:
    """Lets other requests run between the writes of a large body."""
    unsent = bytearray()
    for part in parts:
        for start in range(0, len(part), _WRITE_BYTES):
            if len(unsent) >= _WRITE_BYTES:
                await send({"type": "http.response.body", "body": bytes(unsent), "more_body": True})
                unsent.clear()
                await asyncio.sleep(0)
            unsent += part[start : start + _WRITE_BYTES]
    await send({"type": "http.response.body", "body": bytes(unsent), "more_body": more})
