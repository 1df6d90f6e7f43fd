"""Keeps the end of an answer from the client until it is whole, so that it can be generated again unseen.

No engine can take up a tool call or constrained output in the middle: its parser and its grammar would start over.
"""

import orjson

from cluster.common.chunks import ChunkAssembler, Json
from cluster.common.errors import ReplicaFailed
from cluster.common.units import MIB

_MOST_BYTES = 64 * MIB
"""Counted in deltas as JSON, this is more than the longest answer that a replica is believed to give."""


class HeldBack:
    """Joins deltas as they come, so that it takes no more memory than their text."""

    def __init__(self) -> None:
        self._assembler = ChunkAssembler()
        self._bytes = 0

    def add(self, delta: Json) -> None:
        self._bytes += len(orjson.dumps(delta))
        if self._bytes > _MOST_BYTES:
            raise ReplicaFailed("replica_failed", f"The replica's answer is longer than {_MOST_BYTES // MIB} MiB.")
        self._assembler.add({"choices": [{"index": 0, "delta": delta}]})

    def release(self) -> tuple[Json, list[Json]]:
        """Returns one delta with all but the tool calls, and then one for each whole call."""
        message = self._assembler.answer({})["choices"][0]["message"]
        calls = enumerate(message.pop("tool_calls", ()))
        rest = {name: value for name, value in message.items() if value and name != "role"}
        return rest, [{"tool_calls": [call | {"index": index}]} for index, call in calls]
