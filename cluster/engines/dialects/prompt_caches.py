"""Keeps tenants' prompt caches apart on a llama.cpp server that Slotbook started.

llama.cpp has no cache salt. Each of its slots keeps its last prompt, and a request gets the slot that is most like it,
whoever left that. So the gateway names the slot, and allows reuse only of what the same tenant left there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from cluster.common.chunks import Json

_Prompt = tuple[str | None, int | None]
"""A prompt is known by its tenant and by one of that tenant's conversations."""
_UNKNOWN: _Prompt = (None, None)


@dataclass
class SlotPlacement:
    """The choice of a slot for one request."""

    fields: Json
    """Added to the request's body, these fields keep it to its own tenant's cache."""
    is_answered: bool = False
    """The caller sets this once the replica accepts the request. Until then the slot may hold the earlier prompt."""


class PromptCaches:
    """Remembers whose prompt each slot of one replica holds."""

    def __init__(self, slots: int) -> None:
        self._free = dict.fromkeys(range(slots), _UNKNOWN)
        """The prompt that each free slot holds, with the longest unused slot first."""
        self._unplaced = 0
        """The number of running requests whose slots llama.cpp chose."""

    @contextmanager
    def place(self, tenant: str, conversation: int | None, sequences: int) -> Iterator[SlotPlacement]:
        """Chooses a slot for a request, and keeps it from other requests until the block ends."""
        if sequences > 1 or self._unplaced or not self._free:
            # Only one sequence of a request can be given a slot, so afterwards any slot may hold its prompt.
            self._unplaced += 1
            try:
                yield SlotPlacement({"cache_prompt": False})
            finally:
                self._unplaced -= 1
                self._free = dict.fromkeys(self._free, _UNKNOWN)
            return
        prompt = (tenant, conversation)
        # A slot of which nothing can be reused goes before any other conversation's.
        slot = max(self._free, key=lambda slot: (self._free[slot] == prompt, self._free[slot] == _UNKNOWN))
        held = self._free.pop(slot)
        placement = SlotPlacement({"id_slot": slot, "cache_prompt": held[0] == tenant})
        try:
            yield placement
        finally:
            # After a refusal the slot holds either prompt. If both are one tenant's, its next request may reuse that.
            self._free[slot] = prompt if placement.is_answered else held if held[0] == tenant else _UNKNOWN
