"""Has the nodes of a large cluster take turns, since a call through Ray costs the driver half a millisecond.

In its turn a node's actors are polled, and are then given the plan's steps. So no step follows from an old report. A
node that was given one is polled again next, or its memory could be given out twice.
"""

from collections.abc import Iterable, Mapping, Set

CALLS_A_ROUND = 36
"""A cluster with no more actors than this has no turns."""
QUIET_CALLS_A_ROUND = 20
"""Nodes on which nothing is known to happen get no more of them than this."""


class Turns:
    def __init__(self) -> None:
        self.skipped: frozenset[str] = frozenset()
        """It is not these nodes' turn in this round."""
        self._round = self._steps = 0
        self._last_turn: dict[str, int] = {}
        self._stepped: set[str] = set()
        self._urgent: set[str] = set()

    def hurry(self, nodes: Iterable[str]) -> None:
        """Notes that something is happening on these nodes, or should, which brings their next turn forward."""
        self._urgent.update(nodes)

    def note_step(self, node: str, *, has_ended: bool) -> None:
        self._steps += not has_ended
        self._stepped.add(node)

    def begin_round(self, actors: Mapping[str, int], unknown: Set[str]) -> set[str]:
        """Takes the number of actors on each node, and returns the nodes to poll. The `unknown` ones cannot wait."""
        self._round += 1
        polled, total = (self._stepped | unknown) & actors.keys(), sum(actors.values())
        calls = self._steps + sum(map(actors.__getitem__, polled))
        # An urgent node passes the others until they have waited twice as long as usual.
        usual, last, urgent = total / QUIET_CALLS_A_ROUND, self._last_turn, self._urgent
        chosen = set[str]()
        for node in sorted(actors, key=lambda node: last.get(node, 0) + usual * (node not in urgent)):
            most = CALLS_A_ROUND if node in urgent else QUIET_CALLS_A_ROUND
            if total <= CALLS_A_ROUND or not chosen or calls + actors[node] <= most:
                chosen.add(node)
                calls += actors[node]
        self._last_turn = {node: self._round if node in chosen else last.get(node, 0) for node in actors}
        self.skipped = frozenset(actors.keys() - chosen)
        self._steps, self._stepped, self._urgent = 0, set(), self._urgent & self.skipped
        return polled | chosen
