"""Stop strings, matched here as well as in the replica, which cannot see one that began in an earlier piece."""

from collections.abc import Sequence


class Stops:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.is_met = False

    def read(self, text: str, *, is_last: bool) -> str:
        """What may go out: nothing from a stop string on, nor an ending that may yet become one."""
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.is_met = True
            return text[: min(found)]
        end = len(text) if is_last else min(_start_of_unfinished(stop, text) for stop in self._stops)
        self._held = text[end:]
        return text[:end]


def _start_of_unfinished(stop: str, text: str) -> int:
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((at for at in starts if stop.startswith(text[at:])), len(text))
