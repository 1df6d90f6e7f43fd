"""Weighs the place at which a host's answer leaves a trusted replica's. This module is pure.

The trusted replica takes its likeliest token at each step, and gives the probabilities. They bound the chance that the
same weights, on any hardware, would say something else there. An answer that does so where the chance was small is
evidence of other weights, and each step that it follows is evidence against. The evidence is the logarithm of a
likelihood ratio, so that it can be added up over answers.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

_CHEATING_SHARE = 0.2
"""Other weights are taken to leave at this share of the steps at which the right ones would not."""
_LEAST_CHANCE = 0.01
"""The right weights may leave this often where they seem certain, since templates and parsers differ too."""
_NOISE = 1.5
"""Other hardware may make the other tokens this many times as likely, or move as many times the tolerance."""


class ReferenceToken(NamedTuple):
    probability: float
    others: Mapping[str, float]
    """The probabilities of the likeliest other candidates."""


class ReferenceDelta(NamedTuple):
    """One delta of the trusted replica's answer. A parser may have kept back the text of some of its tokens."""

    text: str
    tokens: Sequence[ReferenceToken]


def evidence_of(answer: str, reference: Iterable[ReferenceDelta], tolerance: float, *, is_greedy: bool) -> float:
    """Returns the evidence in one answer, which must have been sampled at a temperature of at most 1."""

    def chance_of(token: ReferenceToken, others: Iterable[float], in_all: float) -> float:
        if is_greedy:
            return float(token.probability - max(others, default=0) <= _NOISE * tolerance)
        return _NOISE * in_all

    rest, evidence, chance = _squeezed(answer), 0.0, _LEAST_CHANCE
    for delta in reference:
        chance += sum(chance_of(token, token.others.values(), 1 - token.probability) for token in delta.tokens)
        if not (text := _squeezed(delta.text)):
            continue
        if not rest.startswith(text):
            has_ended = text.startswith(rest)
            return evidence if has_ended else evidence + math.log1p(_CHEATING_SHARE * max(0, 1 / chance - 1))
        evidence += math.log1p(-_CHEATING_SHARE) if chance < 1 else 0
        # The host may have chosen another token that begins alike, which shows only in the next step.
        for token in delta.tokens[-1:]:
            alike = [p for other, p in token.others.items() if rest.startswith(_squeezed(other))]
            chance = _LEAST_CHANCE + (chance_of(token, alike, sum(alike)) if alike else 0)
        chance, rest = chance if len(delta.tokens) == 1 else 1, rest[len(text) :]
    return evidence


def _squeezed(text: str) -> str:
    """Engines' parsers trim white space differently."""
    return "".join(text.split())
