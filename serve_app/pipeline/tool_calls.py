"""Gives the tool calls in a stream OpenAI's form. Some servers give them no index or id, or all the same one."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import orjson

from cluster.common.chunks import Json
from cluster.common.ids import new_id


@dataclass
class _Call:
    index: int
    given_id: str | None
    name: str | None = None
    last_character: str = ""
    """The last character of its arguments so far, apart from white space."""


class ToolCallMender:
    """Clients join the deltas of a call by their index, so with a wrong one two calls would become one, or one two."""

    def __init__(self, earlier_ids: Iterable[str] = ()) -> None:
        """Some servers number each answer's calls anew, and agents refuse an id that their conversation has had."""
        self._latest: dict[tuple[int, int | None], _Call] = {}
        """The latest call of each choice, under each index that the replica gave."""
        self._calls: defaultdict[int, list[_Call]] = defaultdict(list)
        self._ids: set[str | None] = {None, "", *earlier_ids}
        """The ids that a new call cannot have."""

    def mend(self, choice: Json) -> None:
        """Takes one choice of a chunk that has tool calls, or that may end an answer with some."""
        number, reason = choice.get("index", 0), choice.get("finish_reason")
        deltas = (choice.get("delta") or {}).get("tool_calls") or []
        for delta in deltas:
            self._mend_delta(number, delta)
        if reason in ("stop", "tool_calls"):  # Agents run the calls only if the answer ends for their sake.
            choice["finish_reason"] = "tool_calls" if self._calls[number] else "stop"
            if empty := [call for call in self._calls[number] if not call.last_character]:
                closing = [{"index": call.index, "function": {"arguments": "{}"}} for call in empty]
                choice["delta"] = (choice.get("delta") or {}) | {"tool_calls": deltas + closing}

    def _mend_delta(self, choice: int, delta: Json) -> None:
        """Clients join every id and name that comes, so each is left only where it first does."""
        given_id, kind = delta.pop("id", None), delta.pop("type", None)
        function = delta["function"] = delta.get("function") or {}
        name, arguments = function.pop("name", None), function.get("arguments") or ""
        arguments = function["arguments"] = (
            arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()
        )
        call = self._latest.get(key := (choice, delta.get("index")))
        if call is None or (name and _begins_another(call, given_id, name, delta)):
            call = self._latest[key] = _Call(len(self._calls[choice]), given_id)
            self._calls[choice].append(call)
            delta |= {"id": new_id("call") if given_id in self._ids else given_id, "type": kind or "function"}
            self._ids.add(given_id)
        if name and name != call.name:
            call.name = function["name"] = name
        call.last_character = arguments.rstrip()[-1:] or call.last_character
        delta["index"] = call.index


def _begins_another(call: _Call, given_id: str | None, name: str, delta: Json) -> bool:
    """Some servers repeat the name, with a new id, in every delta of one call, so the arguments must agree."""
    if call.given_id and given_id == call.given_id:
        return False
    if delta.get("index") is None or (given_id and call.name not in (None, name)):
        return True
    return call.last_character == "}" and delta["function"]["arguments"][:1] == "{"
