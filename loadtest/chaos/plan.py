"""Decides which faults come, and in what order. The same seed, count and kinds give the same plan."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

WEIGHTS = {
    "kill-ledger": 12,
    "kill-compacting-ledger": 3,
    "kill-cache": 8,
    "kill-owner": 9,
    "kill-gateway": 8,
    "kill-sibling": 6,
    "kill-controller": 5,
    "kill-engine": 12,
    "kill-driver": 3,
    "kill-worker": 2,
    "pause-ledger": 6,
    "pause-owner": 5,
    "pause-gateway": 5,
    "pause-sibling": 3,
    "pause-driver": 4,
    "full-disk": 5,
    "short-partition": 5,
    "cut-host": 5,
    "delay-host": 3,
    "restart-host": 3,
    "silence-host": 2,
    "lose-host": 1,
    "long-partition": 0,
    "lose-cluster": 0,
}
"""Every kind comes once, and the other faults are drawn with these weights. The slow kinds are rare."""


@dataclass(frozen=True)
class Fault:
    kind: str
    target: float
    """A number from 0 to 1 that picks one of the processes or nodes that the fault could hit."""
    length: float
    """A number from 0 to 1 that picks how long the fault lasts, between the bounds for its kind."""

    def length_s(self, bounds: tuple[float, float]) -> float:
        return bounds[0] + self.length * (bounds[1] - bounds[0])


def plan(seed: int, count: int, kinds: Sequence[str]) -> list[Fault]:
    rng, weights = random.Random(seed), [WEIGHTS[kind] for kind in kinds]
    drawn = rng.sample(kinds, min(count, len(kinds)))
    drawn += rng.choices(kinds, weights if any(weights) else None, k=count - len(drawn))
    rng.shuffle(drawn)
    return [Fault(kind, rng.random(), rng.random()) for kind in drawn]
