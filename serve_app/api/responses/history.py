"""Resolves `previous_response_id` and `item_reference` from the store.

If each response stored its whole conversation, a chain would take quadratic space, and if each stored only its own
turn, a follow-up would read them all. So each stores a segment, the last few turns, and names the responses that hold
the segments before it. Segments of equal length merge, like the digits of a binary counter: a chain of n turns has at
most log n of them, which are read at once, and a turn is copied at most log n times.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cluster.common.chunks import Json
from cluster.common.errors import Invalid, NotFound, Refusal
from cluster.protocol.callers import Caller
from serve_app.api.responses.messages import item_type
from serve_app.api.responses.retention import Retention
from serve_app.api.responses.store import RunKey, TurnSegment, response_of_item, split_input
from serve_app.api.responses.translation import ResponseRequest, input_items
from serve_app.common.bodies import RunBody, StrictModel, validate
from serve_app.common.errors import invalid_value

_MOST_REFERENCES = 4096
_RESEND = "Send the item itself, as SDKs do with `store: false`."


class References(NamedTuple):
    """What a request needs from the store."""

    previous: str | None
    items: dict[str, str]
    """The place in the body of each item that is referred to, by the item's id."""


class _ItemReference(StrictModel):
    id: str


def references_in(body: Json) -> References | None:
    fields = validate(body, ResponseRequest)
    items: dict[str, str] = {}
    for index, item in enumerate(input_items(fields.input)):
        if item_type(item, at := f"input[{index}]") == "item_reference":
            item_id = validate(item, _ItemReference, at).id[:80]
            if item_id in items or len(items) == _MOST_REFERENCES:
                raise invalid_value(at, f"refer to an item only once, and to at most {_MOST_REFERENCES} items.")
            items[item_id] = at
    return References(fields.previous_response_id or None, items) if fields.previous_response_id or items else None


def resolved(items: list[Any], outputs: Sequence[list[Json]]) -> list[Any]:
    """Returns the items of a request's input with each reference replaced."""
    known = {item["id"]: item for output in outputs for item in output}
    for index, item in enumerate(items := items.copy()):
        if item_type(item, at := f"input[{index}]") == "item_reference":
            if item["id"] not in known:
                raise NotFound("item_not_found", f"The response has no item {item['id'][:80]!r}.", param=at)
            items[index] = known[item["id"]]
    return items


@dataclass
class HistoryReader:
    """Reads the history of one request."""

    _retention: Retention
    _caller: Caller
    _body: RunBody
    _size: int
    """The bytes of the body, and of all that has been read for it."""

    async def outputs(self, items: dict[str, str]) -> list[bytes]:
        """Returns the outputs that hold these items."""
        missing = {
            RunKey.for_caller(response_of_item(item_id), self._caller): NotFound(
                "item_not_found", f"There is no item {item_id!r}. {self._retention.terms()} {_RESEND}", param=at
            )
            for item_id, at in items.items()
        }
        return await _all(self._read(self._retention.store.output, key, refusal) for key, refusal in missing.items())

    async def conversation(self, previous: str) -> tuple[list[TurnSegment], list[bytes]]:
        """Returns the segments up to this response, and their items followed by its output. It takes two rounds."""
        store, key = self._retention.store, RunKey.for_caller(previous, self._caller)
        message = f"The response {previous[:80]!r}, or one before it, is not stored or has not ended."
        missing = Invalid(
            "previous_response_not_found", f"{message} {self._retention.terms()}", param="previous_response_id"
        )
        last, output = await _all(self._read(method, key, missing) for method in (store.input, store.output))
        segments, items = split_input(last)
        keys = [key._replace(id=segment.response_id) for segment in segments[:-1]]
        earlier = await _all(self._read(store.input, one, missing) for one in keys)
        return segments, [*(split_input(one)[1] for one in earlier), items, output]

    async def _read(self, method: Callable[[RunKey], bytes | None], key: RunKey, missing: Refusal) -> bytes:
        async with self._retention.read_turns[key.owner]:
            if self._retention.has_expired(key) or (content := await self._retention.call(method, key)) is None:
                raise missing
        self._size += len(content)
        self._body.count_as(self._size)
        return content


def merge(segments: list[TurnSegment], *, is_oldest_fresh: bool) -> tuple[list[TurnSegment], int]:
    """Returns the segments that a follow-up only names, and the turns in its own, which takes in the rest.

    It takes in all if the oldest would expire or be evicted long before it, so a conversation outlives its start.
    """
    shared, turns = segments.copy(), 1
    while shared and (shared[-1].turns <= turns or not is_oldest_fresh):
        turns += shared.pop().turns
    return shared, turns


async def _all(reads: Iterable[Coroutine[Any, Any, bytes]]) -> list[bytes]:
    """Runs the reads at once. The first that fails ends the others."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(read) for read in reads]
    except* Refusal as refusals:
        raise refusals.exceptions[0] from None
    return [task.result() for task in tasks]
