"""Chooses the actors to poll in a round, since a call through Ray costs the driver about a millisecond.

Actors are polled in rotation, for their readings and to find those that have fallen silent. If one round cannot take
them all, each is also left a call that it answers once it has changed, and it is then polled at once.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Collection, Iterable, Mapping
from typing import Protocol

from cluster.protocol.devices import Device

QUIET_POLLS_A_ROUND = 8
"""The rotation takes this many. With 500 GPUs it reaches each node every 2 s, and each GPU every 17 s."""

ActorKey = Device | str
"""A device stands for its owner, and a node's name for its cache."""


class WatchedActor(Protocol):
    def until_changed(self) -> Awaitable[None]: ...


class Polls:
    def __init__(self) -> None:
        self._watches: dict[ActorKey, asyncio.Future[None]] = {}
        self._due: set[ActorKey] = set()
        self._rotation = deque[ActorKey]()

    def ask_next(self, actors: Iterable[ActorKey]) -> None:
        self._due.update(actors)

    def choose(self, actors: Mapping[ActorKey, WatchedActor]) -> Collection[ActorKey]:
        """An actor that is not watched is new, has changed or restarted, or is of a build that takes no such call."""
        due, self._due, everyone = self._due, set(), set(actors)
        watched = set(self._watches)
        for gone in watched - everyone:
            self._watches.pop(gone).cancel()
        if len(actors) <= QUIET_POLLS_A_ROUND:
            return actors.keys()
        due |= everyone - watched
        if len(self._rotation) < QUIET_POLLS_A_ROUND:
            self._rotation += _across_nodes(actors)
        return everyone & due.union(self._rotation.popleft() for _ in range(QUIET_POLLS_A_ROUND))

    def note_answers(self, actors: Mapping[ActorKey, WatchedActor], answers: Mapping[ActorKey, object]) -> None:
        """Watches the actors that have reported. The others are asked again, along with the rest of their nodes."""
        if silent := {_node(key) for key, answer in answers.items() if isinstance(answer, Exception)}:
            self.ask_next(key for key in actors if _node(key) in silent)
        for key in answers if len(actors) > QUIET_POLLS_A_ROUND else ():
            if key not in self._watches and not isinstance(answers[key], Exception):
                self._watch(key, actors[key])

    def close(self) -> None:
        while self._watches:
            self._watches.popitem()[1].cancel()

    def _watch(self, key: ActorKey, actor: WatchedActor) -> None:
        def forget(watch: asyncio.Future[None]) -> None:
            if self._watches.get(key) is watch:
                del self._watches[key]
            if not watch.cancelled():
                watch.exception()  # The poll that follows finds the cause.

        self._watches[key] = asyncio.ensure_future(actor.until_changed())
        self._watches[key].add_done_callback(forget)


def _node(key: ActorKey) -> str:
    return key.node if isinstance(key, Device) else key


def _across_nodes(actors: Iterable[ActorKey]) -> Iterable[ActorKey]:
    """Spreads each node's actors evenly over the rotation, so that a silent node is soon found."""
    by_node = defaultdict[str, list[ActorKey]](list)
    for key in actors:
        by_node[_node(key)].append(key)
    places = {key: number / len(keys) for keys in by_node.values() for number, key in enumerate(keys)}
    return sorted(places, key=places.__getitem__)
