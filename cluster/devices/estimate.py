"""The interface of an estimate of an engine's memory, of which there is one for each layout of KV cache."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cluster.protocol.engines import Footprint

Growth = Sequence[tuple[Literal["context", "slots"], int]]
"""Each of these keys in turn is raised toward its limit, for as long as there is memory."""

AGENT_CONTEXT = 32_768
"""A coding agent's first request has up to 20,000 tokens, so this much context comes before a second slot."""
LONGEST_CONTEXT = 131_072
"""A longer context must be written, because one such prompt keeps a GPU busy for minutes."""
CPU_GROWTH: Growth = (("context", AGENT_CONTEXT), ("slots", 4))
"""More slots would make a CPU's streams slower and its profile longer, and serve no more tokens."""


class Estimate(ABC):
    """Says how much memory one model takes on each of its devices, for any context and slots."""

    growth: Growth = ()
    fewest_slots: int | None = None
    """A model whose slots are not written may get so few, if that is below the default."""
    limit_bytes: float = math.inf
    """The operator's flags hold the engine to this much."""

    @abstractmethod
    def footprint(self, context: int, slots: int, free_bytes: int) -> Footprint:
        """Returns the largest useful footprint within `free_bytes` or, if none fits, the smallest that would work."""

    def suits(self, context: int, slots: int, free_bytes: int) -> bool:
        """Says whether these are sound defaults in so much memory."""
        return self.footprint(context, slots, free_bytes).total_bytes <= free_bytes


@dataclass
class FixedEstimate(Estimate):
    """The size of an engine that is only simulated, or that keeps no KV cache."""

    weights_bytes: int
    overhead_bytes: int = 0

    def footprint(self, context: int, slots: int, free_bytes: int) -> Footprint:
        return Footprint(self.weights_bytes, self.overhead_bytes, 0, slots * context)
