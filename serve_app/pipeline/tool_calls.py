"""Numbers the tool calls in a stream, since some providers give them no index, or the same one."""

from collections import Counter
from dataclasses import dataclass

from cluster.common.chunks import Json


@dataclass
class _Call:
    index: int
    id: str | None
    last_character: str = ""


class ToolCallIndexes:
    """Pieces are joined by their index, so without it two calls would become one, or one call two."""

    def __init__(self) -> None:
        self._latest: dict[tuple[int, int | None], _Call] = {}
        """By choice, and by the index that the replica gave."""
        self._counts: Counter[int] = Counter()

    def assign(self, choice: Json) -> None:
        for piece in (choice.get("delta") or {}).get("tool_calls") or ():
            number, given = choice.get("index", 0), piece.get("index")
            call = self._latest.get((number, given))
            if call is None or _begins_another(piece, call):
                call = self._latest[number, given] = _Call(self._counts[number], piece.get("id"))
                self._counts[number] += 1
            call.last_character = _arguments(piece).rstrip()[-1:] or call.last_character
            piece["index"] = call.index


def _begins_another(piece: Json, call: _Call) -> bool:
    """Some servers repeat the name, with a new id, in every piece of one call, so the arguments must agree."""
    if not (piece.get("function") or {}).get("name") or (call.id and piece.get("id") == call.id):
        return False
    return piece.get("index") is None or (call.last_character == "}" and _arguments(piece).startswith("{"))


def _arguments(piece: Json) -> str:
    return str((piece.get("function") or {}).get("arguments") or "")
