"""Where a model's weights are, node by node."""

from datetime import datetime
from enum import IntEnum

from cluster.config.schema import ModelConfig
from cluster.protocol.reconcile import ActualState
from cluster.protocol.weights import CacheStatus
from cluster.runtime.restarts import FAILED_FOR


class Nearness(IntEnum):
    """Of the weights to one node, the best first."""

    FETCHED = 0
    FETCHING = 1
    ABSENT = 2
    UNKNOWN = 3
    RETRYING = 4
    FAILED_EARLIER = 5
    """Before one that has just failed, so that a node which always fails does not take every attempt."""
    FAILED = 6

    @property
    def is_failing(self) -> bool:
        return self >= Nearness.RETRYING


class Copies:
    def __init__(self, model: ModelConfig, observed: ActualState, now: datetime) -> None:
        self._model = model
        self._by_node = observed.cached_by_node(model)
        self._nearness = {node: _nearness(cached, now) for node, cached in self._by_node.items()}
        self.facts = observed.facts(model)
        self.inspected = {node for node, cached in self._by_node.items() if cached.inspected}

    def on(self, node: str) -> CacheStatus:
        return self._by_node.get(node) or CacheStatus(self._model)

    def nearness(self, node: str) -> Nearness:
        return self._nearness.get(node, Nearness.UNKNOWN)

    def expect(self, node: str) -> None:
        """A fetch is planned, which the model's other engines should share."""
        if self.nearness(node) in (Nearness.ABSENT, Nearness.UNKNOWN):
            self._nearness[node] = Nearness.FETCHING


def _nearness(cached: CacheStatus, now: datetime) -> Nearness:
    if cached.fetched:
        return Nearness.FETCHED
    if not cached.error:
        return Nearness.FETCHING if cached.fetching else Nearness.ABSENT if cached.inspected else Nearness.UNKNOWN
    if cached.fetching:
        return Nearness.RETRYING
    return Nearness.FAILED_EARLIER if cached.failed_at and now - cached.failed_at >= FAILED_FOR else Nearness.FAILED
