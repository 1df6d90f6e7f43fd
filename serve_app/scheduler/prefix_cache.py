"""Predicts how much of a prompt a replica will find in its prefix cache."""

import math
from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from serve_app.scheduler.constants import REMEMBERED_PREFIXES
from serve_app.scheduler.request import ScheduledRequest


class PrefixMatch(NamedTuple):
    """The replica has read this many of a prompt's first tokens before, and `age` tokens of other prompts since."""

    tokens: int
    age: int


class PrefixCachePredictor:
    """Remembers the blocks that one replica has read. Their hashes are a tenant's own, so no tenant matches another's.

    Engines evict what was used longest ago. So a prefix is taken to be cached up to an age, which hits and misses move.
    On an engine without a cache the first miss brings that age to nothing.
    """

    def __init__(self) -> None:
        self._read_tokens = 0
        self._read_at: OrderedDict[int, int] = OrderedDict()
        """Maps each block's hash to what `_read_tokens` was when the block was last used."""
        self._eviction_age = math.inf
        self._reports_hits = False
        self.sent: dict[ScheduledRequest, PrefixMatch] = {}
        """Each running request had this match when it was sent."""

    @property
    def has_cache(self) -> bool:
        return self._eviction_age > 0

    def has_seen(self, name: int | None) -> bool:
        return name in self._read_at

    def match(self, request: ScheduledRequest) -> PrefixMatch:
        hashes = request.prefix_hashes
        if not (known := list(takewhile(self._read_at.__contains__, hashes))):
            return PrefixMatch(0, 0)
        # What follows the last whole block has no hash, and counts as one more block that is new.
        tokens = request.input_tokens * len(known) // (len(hashes) + 1)
        return PrefixMatch(tokens, self._read_tokens - self._read_at[known[-1]])

    def cached_tokens(self, request: ScheduledRequest) -> int:
        match = self.match(request)
        return match.tokens if match.age < self._eviction_age else 0

    def note_sent(self, request: ScheduledRequest, *, is_unreported: bool = False) -> None:
        """An untrusted host's hits are `is_unreported`, so the prediction alone says what is billed as cached."""
        self.sent[request], request.expected_cached_tokens = self.match(request), self.cached_tokens(request)
        request.likely_cached_tokens = request.expected_cached_tokens if self._reports_hits or is_unreported else 0

    def note_left(self, request: ScheduledRequest) -> None:
        match = self.sent.pop(request)
        if request.cached_tokens is not None:
            self._reports_hits |= request.cached_tokens > 0
            self.note_outcome(match, request.cached_tokens)

    def note_outcome(self, match: PrefixMatch, cached_tokens: int) -> None:
        """Learns from how much of a matched prefix was really cached."""
        if cached_tokens < match.tokens / 2:
            self._eviction_age = min(self._eviction_age, match.age / 2)
        elif match.tokens:
            self._eviction_age = max(self._eviction_age, match.age + 1)

    def note_read(self, request: ScheduledRequest, cached_tokens: int) -> None:
        self._read_tokens += max(0, request.input_tokens - cached_tokens)
        self.remember(reversed(request.prefix_hashes))  # The end of a prompt is forgotten before its start.

    def remember(self, hashes: Iterable[int]) -> None:
        """Takes the hashes of blocks, or those of conversations and their keys, which are kept in the same way."""
        for block in hashes:
            self._read_at[block] = self._read_tokens
            self._read_at.move_to_end(block)
        while len(self._read_at) > REMEMBERED_PREFIXES:
            self._read_at.popitem(last=False)
