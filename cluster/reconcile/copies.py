"""Where a model's weights are, node by node."""

from datetime import datetime
from enum import IntEnum

from cluster.config.models import ModelConfig
from cluster.protocol.models import CacheStatus
from cluster.protocol.reconcile import ActualState
from cluster.runtime.restarts import FAILED_FOR


class WeightLocality(IntEnum):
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
        return self >= WeightLocality.RETRYING


class WeightLocations:
    def __init__(self, model: ModelConfig, actual: ActualState, now: datetime) -> None:
        self._model = model
        self._by_node = actual.cached_by_node(model)
        self._locality = {node: _locality(cached, now) for node, cached in self._by_node.items()}
        self.metadata = actual.metadata(model)
        self.inspected = {node for node, cached in self._by_node.items() if cached.inspected}

    def on(self, node: str) -> CacheStatus:
        return self._by_node.get(node) or CacheStatus(self._model)

    def locality(self, node: str) -> WeightLocality:
        return self._locality.get(node, WeightLocality.UNKNOWN)

    def expect(self, node: str) -> None:
        """A fetch is planned, which the model's other engines should share."""
        if self.locality(node) in (WeightLocality.ABSENT, WeightLocality.UNKNOWN):
            self._locality[node] = WeightLocality.FETCHING


def _locality(cached: CacheStatus, now: datetime) -> WeightLocality:
    if cached.fetched:
        return WeightLocality.FETCHED
    if not cached.error:
        return (
            WeightLocality.FETCHING
            if cached.fetching
            else WeightLocality.ABSENT
            if cached.inspected
            else WeightLocality.UNKNOWN
        )
    if cached.fetching:
        return WeightLocality.RETRYING
    return (
        WeightLocality.FAILED_EARLIER
        if cached.failed_at and now - cached.failed_at >= FAILED_FOR
        else WeightLocality.FAILED
    )
