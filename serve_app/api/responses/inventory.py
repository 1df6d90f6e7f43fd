"""Counts what each tenant has in the store, and decides which responses make room for new ones."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from itertools import islice

from serve_app.api.responses.store import RunKey

_LEAST_BYTES = 32 * 1024
"""A response counts as at least this, so that the limit on bytes also bounds the files that a sweep must list."""


class StoredResponses:
    """A background run stays until it expires. Any other response may be evicted before that.

    The victim is the oldest response of the API key that has the most, so one busy program ends nobody else's
    conversation.
    """

    def __init__(self) -> None:
        self.background: defaultdict[str, Counter[RunKey]] = defaultdict(Counter)
        """The bytes of each background run, by owner."""
        self._queues: defaultdict[str, dict[str, OrderedDict[RunKey, int]]] = defaultdict(dict)
        """The bytes of each other response, oldest first, by owner and API key."""
        self._bytes_by_key: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._bytes_by_owner: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()

    def add(self, key: RunKey, size: int, *, is_background: bool) -> None:
        self.remove(key)
        if is_background:
            self.background[key.owner][key] = size
        else:
            size = max(size, _LEAST_BYTES)
            self._queues[key.owner].setdefault(key.api_key, OrderedDict())[key] = size
            self._count(key, 1, size)

    def remove(self, key: RunKey) -> None:
        self.background[key.owner].pop(key, None)
        queues = self._queues[key.owner]
        if key in (queue := queues.get(key.api_key, OrderedDict())):
            self._count(key, -1, -queue.pop(key))
            if not queue:
                del queues[key.api_key], self._bytes_by_key[key.owner][key.api_key]

    def evict(self, most_per_owner: int, most_bytes: int) -> Iterator[RunKey]:
        """Removes and yields responses until the limits hold."""
        for owner in [owner for owner, count in self._counts.items() if count > most_per_owner]:
            while self._counts[owner] > most_per_owner:
                yield self._pop_oldest(max(self._queues[owner].values(), key=len))
        while self._bytes_by_owner.total() > most_bytes:
            ((owner, _),) = self._bytes_by_owner.most_common(1)
            ((api_key, _),) = self._bytes_by_key[owner].most_common(1)
            yield self._pop_oldest(self._queues[owner][api_key])

    def is_near_eviction(self, key: RunKey) -> bool:
        """Says whether the response is in the older half of its API key's."""
        queue = self._queues[key.owner].get(key.api_key, OrderedDict())
        return key in queue and key not in islice(reversed(queue), len(queue) // 2)

    def _pop_oldest(self, queue: OrderedDict[RunKey, int]) -> RunKey:
        self.remove(oldest := next(iter(queue)))
        return oldest

    def _count(self, key: RunKey, responses: int, size: int) -> None:
        self._counts[key.owner] += responses
        self._bytes_by_owner[key.owner] += size
        self._bytes_by_key[key.owner][key.api_key] += size
