"""Numbers the tool calls in a stream, since some providers give them no index, or give them all the same one."""

from collections import Counter
from dataclasses import dataclass

from cluster.common.chunks import Json


@dataclass
class _NumberedCall:
    index: int
    id: str | None
    last_character: str = ""
    """The last character of its arguments so far, apart from white space."""


class ToolCallIndexes:
    """Clients join the deltas of a call by their index, so with a wrong one two calls would become one, or one two."""

    def __init__(self) -> None:
        self._latest: dict[tuple[int, int | None], _NumberedCall] = {}
        """The latest call of each choice, under each index that the replica gave."""
        self._calls_by_choice: Counter[int] = Counter()

    def assign(self, choice: int, deltas: list[Json]) -> None:
        """Sets the `index` of each tool-call delta in one chunk of a choice."""
        for delta in deltas:
            call = self._latest.get(key := (choice, delta.get("index")))
            if call is None or _begins_another(delta, call):
                call = self._latest[key] = _NumberedCall(self._calls_by_choice[choice], delta.get("id"))
                self._calls_by_choice[choice] += 1
            call.last_character = _arguments(delta).rstrip()[-1:] or call.last_character
            delta["index"] = call.index


def _begins_another(delta: Json, call: _NumberedCall) -> bool:
    """Some servers repeat the name, with a new id, in every delta of one call, so the arguments must agree."""
    if not (delta.get("function") or {}).get("name") or (call.id and delta.get("id") == call.id):
        return False
    return delta.get("index") is None or (call.last_character == "}" and _arguments(delta).startswith("{"))


def _arguments(delta: Json) -> str:
    return str((delta.get("function") or {}).get("arguments") or "")
