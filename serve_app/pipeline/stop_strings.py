"""Matches stop strings in the gateway, since a replica cannot see one that began in an earlier attempt."""

from collections.abc import Sequence


class StopMatcher:
    """Reads the text of one answer, however that is cut into pieces."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.met: str | None = None
        """The stop string that ended the text."""

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def read(self, text: str, *, is_last: bool) -> str:
        """Returns the text that may go out: nothing from a stop string on, nor an ending that may yet become one."""
        text = self._held + text
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, self.met = min(found)
            return text[:end]
        end = len(text) if is_last else min(_start_of_unfinished(stop, text) for stop in self._stops)
        self._held = text[end:]
        return text[:end]


def _start_of_unfinished(stop: str, text: str) -> int:
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((at for at in starts if stop.startswith(text[at:])), len(text))
