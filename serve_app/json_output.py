"""Writes JSON whose large parts were encoded beforehand, so that a large answer holds up no other stream."""

import asyncio
from collections.abc import Iterable

import orjson
from starlette.types import Send

from cluster.units import MIB

_WRITE_BYTES = MIB // 4
_GAP = b"\0"
"""It marks where an `EncodedList` belongs. JSON never holds this byte."""


class EncodedList(list[bytes]):
    """A JSON array whose items are already encoded."""


def encode(value: object) -> bytes:
    """For JSON that is kept. orjson's own result may take several times the memory that its length suggests."""
    return bytes(memoryview(orjson.dumps(value)))


def dump(value: object) -> bytes:
    """Any `bytes` within the value are taken to be JSON already."""
    return b"".join(dump_in_parts(value))


def dump_in_parts(value: object) -> list[bytes]:
    """Gives the same bytes as `dump`, without copying the items of an `EncodedList`."""
    lists: list[EncodedList] = []

    def encoded(part: bytes | EncodedList) -> orjson.Fragment:
        if isinstance(part, bytes):
            return orjson.Fragment(part)
        if not isinstance(part, EncodedList):
            raise TypeError
        lists.append(part)
        return orjson.Fragment(b"[%b]" % _GAP)

    outline = orjson.dumps(value, encoded, orjson.OPT_PASSTHROUGH_SUBCLASS | orjson.OPT_UTC_Z)
    first, *rest = outline.split(_GAP, len(lists))
    parts = [first]
    for items, after in zip(lists, rest, strict=True):
        separated = [b","] * (2 * len(items) - 1)
        separated[::2] = items
        parts += [*separated, after]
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
