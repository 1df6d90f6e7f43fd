"""Which faults come, in what order. The same seed, count and kinds give the same plan."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

WEIGHTS = {
    "kill-ledger": 12,
    "kill-cache": 8,
    "kill-owner": 9,
    "kill-gateway": 8,
    "kill-controller": 5,
    "kill-engine": 12,
    "kill-driver": 3,
    "kill-worker": 2,
    "pause-ledger": 6,
    "pause-owner": 5,
    "pause-gateway": 5,
    "pause-driver": 4,
    "full-disk": 5,
    "short-partition": 5,
    "long-partition": 0,
    "lose-cluster": 0,
}
"""Every kind comes once, and the rest are drawn by these. The slow ones are rare."""


@dataclass(frozen=True)
class Fault:
    kind: str
    victim: float
    """From 0 to 1: which of those that it could strike."""
    length: float
    """From 0 to 1: how long it lasts, between the least and the most for its kind."""


def plan(seed: int, count: int, kinds: Sequence[str]) -> list[Fault]:
    chance, weights = random.Random(seed), [WEIGHTS[kind] for kind in kinds]
    drawn = chance.sample(kinds, min(count, len(kinds)))
    drawn += chance.choices(kinds, weights if any(weights) else None, k=count - len(drawn))
    chance.shuffle(drawn)
    return [Fault(kind, chance.random(), chance.random()) for kind in drawn]
