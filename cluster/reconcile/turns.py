"""Has the nodes take turns when a plan has more steps than a round has time for."""

from collections.abc import Iterable, Mapping

STEPS_A_ROUND = 12
"""Once a round has begun this many steps, other nodes wait. Each step costs two calls, since a poll follows it."""


class Turns:
    def __init__(self) -> None:
        self.skipped: frozenset[str] = frozenset()
        """These nodes still wait in the next round, so its plan need not size their engines."""
        self.waiting: dict[str, int] = {}
        """Maps the nodes that wait, the first to come first, to the number of steps that they had."""

    def take(self, steps: Mapping[str, int]) -> set[str]:
        """Takes the number of steps that could begin on each node, and returns the nodes whose turn it is."""
        still = {node: count for node, count in self.waiting.items() if node in self.skipped or node in steps}
        queue = still | {node: count for node, count in steps.items() if node not in self.skipped}
        chosen = _first_round((node, count) for node, count in queue.items() if node not in self.skipped)
        self.waiting = {node: count for node, count in queue.items() if node not in chosen}
        self.skipped = frozenset(self.waiting.keys() - _first_round(self.waiting.items()))
        return chosen


def _first_round(queue: Iterable[tuple[str, int]]) -> set[str]:
    nodes, steps = set[str](), 0
    for node, count in queue:
        if steps >= STEPS_A_ROUND:
            break
        nodes.add(node)
        steps += count
    return nodes
