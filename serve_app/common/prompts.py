"""Says how many tokens a prompt has before a replica has counted them, and which earlier prompts it begins like.

A prompt's tokens are taken to be a weighted sum of things that are cheap to count: the tokens that the model's own
tokenizer finds in its text or else its characters of each kind, and the parts to which a chat template adds something.
The weights are learned from the counts that replicas report, for each model and tenant.
"""

import hashlib
import math
import string
from array import array
from collections.abc import Sequence
from itertools import compress
from operator import mul
from typing import NamedTuple

import numpy as np

BLOCK_BYTES = 1024
_LONGEST_TEXT_BYTES = 8192 * BLOCK_BYTES
"""A longer text fits no context, so it is neither hashed nor tokenized."""

_KINDS = (
    string.whitespace.encode(),
    string.ascii_lowercase.encode(),
    string.ascii_uppercase.encode(),
    string.digits.encode(),
    bytes(range(0xC0, 0xE0)),  # In UTF-8 these begin a character of two bytes, as in Greek or Cyrillic.
    bytes(range(0xE0, 0x100)),  # These begin a longer one, as in Chinese.
    bytes(range(0x80)),  # The rest of ASCII is punctuation.
)
_TO_KIND = bytes(next((kind for kind, members in enumerate(_KINDS) if byte in members), 0) for byte in range(256))
_WITHIN_A_CHARACTER = bytes(range(0x80, 0xC0))

_TEXT_PRIORS = {
    "words": (0.65, 0.15),
    "changes of kind within a word": (0.9, 0.15),
    "white space": (0.11, 0.3),
    "small letters": (0.06, 0.04),
    "capital letters": (0.1, 0.1),
    "digits": (1.0, 0.35),
    "characters of two bytes": (0.55, 0.4),
    "longer characters": (1.0, 0.8),
    "punctuation": (0.1, 0.2),
}
"""The tokens that each feature stands for until something is learned, and by how much models differ from that."""
_OTHER_PRIORS = {
    "tokens that were counted": (1.0, 0.002),
    "messages": (4.0, 4.0),
    "media": (1000.0, 1000.0),
    "bytes of tools": (0.0, 0.04),
    "bytes of tool calls": (0.0, 0.04),
    "bytes of reasoning": (0.0, 0.04),
    "chats": (4.0, 30.0),
}
"""The bytes of tools, calls and reasoning are also part of the text. A template may spread them out, or drop them."""
_TEXT_FEATURES = len(_TEXT_PRIORS)
_WEIGHTS, _DEVIATIONS = zip(*_TEXT_PRIORS.values(), *_OTHER_PRIORS.values(), strict=True)
_TEXT_WEIGHTS = np.array(_WEIGHTS) * (np.arange(len(_WEIGHTS)) < _TEXT_FEATURES)
_TOWARD_WORDS = np.eye(len(_WEIGHTS))[0] - _TEXT_WEIGHTS
_COVARIANCE = np.diag(np.square(_DEVIATIONS)) + sum(
    np.outer(way, way) for way in (_TEXT_WEIGHTS / 8, _TOWARD_WORDS / 3)
)
"""The weights of text also move together: a tokenizer cuts all text finer, or keeps more of its words whole."""
_ROWS = [slice(start, start + len(_WEIGHTS)) for start in range(0, _COVARIANCE.size, len(_WEIGHTS))]

_LEAST_NOISE, _FIRST_NOISE, _MOST_NOISE = 0.005, 0.02, 0.5
"""Two prompts with the same features differ by about this share of the tokens that no tokenizer counted."""
_FORGETTING = 0.4
"""Each request takes this share of the say from those before it, in a tenant's noise."""
_DEVIATIONS_OF_ERROR = 3
"""With real tokenizers, about 1 count in 50 is further off than this many standard deviations."""
_MOST_TENANTS = 4096
"""So many pairs of a model and a tenant are remembered, at 2.5 KB each."""
_MOST_CHARACTERS_PER_TOKEN = 6
"""An estimate that may be billed has this floor, so that no way of writing makes a long text nearly free."""


def _count_characters(text: bytes) -> list[int]:
    """Returns the values for `_TEXT_PRIORS`."""
    kinds = text.translate(_TO_KIND, _WITHIN_A_CHARACTER)
    if len(kinds) < BLOCK_BYTES:  # NumPy counts ten times as fast, but is slow to begin.
        number, words = int.from_bytes(kinds), len(text.split())
        alike = (number ^ number << 8).to_bytes(len(kinds) + 1).count(0)  # Neighbours of one kind cancel out.
        return [words, len(kinds) + 1 - alike - 2 * words, *map(kinds.count, range(len(_KINDS)))]
    numbers = np.frombuffer(b"\0%b\0" % kinds, np.uint8)
    is_space, inner = numbers == 0, numbers[1:-1]
    words = int(np.count_nonzero(is_space[:-1] > is_space[1:]))
    changes = int(np.count_nonzero(numbers[:-1] != numbers[1:])) - 2 * words
    return [words, changes, *[int(np.count_nonzero(inner == kind)) for kind in range(len(_KINDS))]]


def estimate_tokens(text: bytes) -> int:
    """Estimates the tokens of a text for which nothing is known of the tokenizer."""
    return fixed_estimate(_count_characters(text))


def fixed_estimate(features: Sequence[float]) -> int:
    """Returns the tokens by the weights that nothing has taught, so that no other request has a say in a bill."""
    tokens = list(map(mul, features, _WEIGHTS))
    in_text = max(sum(tokens[:_TEXT_FEATURES]), sum(features[2:_TEXT_FEATURES]) / _MOST_CHARACTERS_PER_TOKEN)
    return max(1, round(in_text + sum(tokens[_TEXT_FEATURES:])))


class PromptParts(NamedTuple):
    """What a prompt holds beside its text, or has a template lay out. These are the values for `_OTHER_PRIORS`."""

    token_ids: int = 0
    messages: int = 0
    media: int = 0
    tool_bytes: int = 0
    call_bytes: int = 0
    reasoning_bytes: int = 0
    chats: int = 0


class Prompt(NamedTuple):
    """What is measured of a prompt as its request is parsed, which may be in a worker process."""

    text: bytes
    """The text for a tokenizer. It is empty if it is too short to be worth the wait, or too long."""
    characters: Sequence[int]
    parts: PromptParts
    hashes: Sequence[int]
    """Each whole block has a hash of everything up to its end. The hashes are not yet salted."""

    @classmethod
    def of(cls, text: bytes, parts: PromptParts, settings: bytes, layout: bytes) -> "Prompt":
        """`layout` is the text with marks for its roles and media, and `settings` are what changes all of it."""
        hashes = []
        if BLOCK_BYTES <= len(layout) <= _LONGEST_TEXT_BYTES:
            chain = hashlib.sha256(settings)
            for end in range(BLOCK_BYTES, len(layout) + 1, BLOCK_BYTES):
                chain.update(layout[end - BLOCK_BYTES : end])
                hashes.append(int.from_bytes(chain.digest()[:8]))
        is_tokenized = BLOCK_BYTES <= len(text) <= _LONGEST_TEXT_BYTES
        return cls(text if is_tokenized else b"", _count_characters(text), parts, hashes)

    def prefix_hashes(self, salt: str) -> tuple[int, ...]:
        """Returns hashes that match only those of the same salt, which is a tenant's own and the same on all nodes."""
        if not self.hashes:
            return ()
        return tuple(map(int.from_bytes(hashlib.sha256(salt.encode()).digest()[:8]).__xor__, self.hashes))

    def features(self, tokens: int = 0, share: float = 0) -> list[float]:
        """Lists the values for all priors, given that a tokenizer found `tokens` in the first `share` of the text."""
        uncounted = [count * (1 - share) for count in self.characters] if share else self.characters
        return [*uncounted, tokens + self.parts.token_ids, *self.parts[1:]]


class PromptCount(NamedTuple):
    tokens: int
    error: float
    """The true count is very likely within this share of `tokens`."""


class _TenantWeights:
    """A Kalman filter. It knows which features it has seen, so the first Chinese after English gets a wide error.

    A request waits for `count`, and NumPy is slow to begin. So only `learn` uses that, on views of the plain arrays.
    """

    def __init__(self) -> None:
        self._weights, self._covariance = array("d", _WEIGHTS), array("d", _COVARIANCE.tobytes())
        self._noise = _FIRST_NOISE
        """This follows the errors of the latest requests."""

    def count(self, features: Sequence[float]) -> PromptCount:
        expected = max(1, sum(map(mul, self._weights, features)))
        most = expected + _DEVIATIONS_OF_ERROR * math.sqrt(self._variance(features, expected))
        tokens = round(max(expected, most / 2))  # The error is at most 1, so a count in great doubt is raised.
        return PromptCount(tokens, min(1, most / tokens - 1))

    def learn(self, features: Sequence[float], tokens: int) -> None:
        vector, weights = np.array(features, float), np.frombuffer(self._weights)
        covariance = np.frombuffer(self._covariance).reshape(_COVARIANCE.shape)
        miss, variance = tokens - sum(map(mul, self._weights, features)), self._variance(features, tokens)
        surprise = miss**2 / variance
        if surprise > _DEVIATIONS_OF_ERROR**2:  # The prompts or the model have changed, so doubt comes back.
            doubt = miss**2 / _COVARIANCE.dot(vector).dot(vector)
            covariance[:] = max(0, 1 - doubt) * covariance + min(1, doubt) * _COVARIANCE
            if doubt > _DEVIATIONS_OF_ERROR**2 and (counted := features[_TEXT_FEATURES]) > abs(miss):
                covariance[_TEXT_FEATURES, _TEXT_FEATURES] += (miss / counted) ** 2  # It is the wrong tokenizer.
            variance = self._variance(features, tokens)
        gain = (spread := covariance.dot(vector)) / variance
        weights += gain * miss
        covariance -= spread[:, None].dot(gain[None])  # This is far quicker than np.outer.
        change = math.sqrt(1 - _FORGETTING + _FORGETTING * min(surprise, 16))
        self._noise = min(max(self._noise * change, _LEAST_NOISE), _MOST_NOISE)

    def _variance(self, features: Sequence[float], tokens: float) -> float:
        """One token and the cuts between a tokenizer's pieces are its floor, which keeps the filter stable."""
        variance = (self._noise * (tokens - features[_TEXT_FEATURES])) ** 2 + 1 + (tokens / 2000) ** 2
        for row, value in compress(zip(_ROWS, features, strict=True), features):
            variance += value * sum(map(mul, self._covariance[row], features))
        return variance


class PromptCounter:
    """Learns from one gateway's requests what the replicas of each model make of each tenant's prompts.

    Tenants share nothing here, so none can skew another's counts, or learn anything from them.
    """

    def __init__(self) -> None:
        self._by_tenant: dict[tuple[str, str], _TenantWeights] = {}
        """The one that was used longest ago is first."""
        self._replicas_that_report: set[str] = set()

    def count(self, model: str, tenant: str, features: Sequence[float]) -> PromptCount:
        return (self._by_tenant.get((model, tenant)) or _TenantWeights()).count(features)

    def learn(self, model: str, tenant: str, features: Sequence[float], tokens: int) -> None:
        """Takes in the count that a replica reported for a prompt."""
        known = self._by_tenant.pop((model, tenant), None)
        self._by_tenant[model, tenant] = known = known or _TenantWeights()
        if len(self._by_tenant) > _MOST_TENANTS:
            del self._by_tenant[next(iter(self._by_tenant))]
        known.learn(features, tokens)

    def cached(self, replica: str, reported: int | None) -> int | None:
        """Returns the cached tokens of a whole answer's usage. Older vLLM reports a hit, but says nothing of a miss."""
        if reported is not None:
            self._replicas_that_report.add(replica)
        return (reported or 0) if replica in self._replicas_that_report else None
