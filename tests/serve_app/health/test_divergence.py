"""Seeded models with known probabilities answer, with and without the noise of other hardware."""

import math
import random

import pytest

from serve_app.health.divergence import ReferenceDelta, ReferenceToken, evidence_of
from serve_app.health.hidden_checks import GUILTY

WORDS = [f" w{number:02}" for number in range(12)]


def step(rng):
    """Returns the logits of one step. As in real answers, some steps are nearly certain and others are open."""
    spread = rng.choice([0.5, 2, 6, 12])
    return {word: rng.gauss(0, spread) for word in WORDS}


def probabilities(logits, temperature=1):
    weights = {word: math.exp((logit - max(logits.values())) / temperature) for word, logit in logits.items()}
    return {word: weight / sum(weights.values()) for word, weight in weights.items()}


def answers_until_caught(noise, temperature, most):
    rng, evidence = random.Random(0), 0
    for number in range(most):
        reference, answer = [], ""
        for logits in (step(rng) for _ in range(24)):
            others, best = probabilities(logits), max(logits, key=logits.get)
            reference.append(ReferenceDelta(best, [ReferenceToken(others.pop(best), others)]))
            own = probabilities({word: rng.gauss(logit, noise) for word, logit in logits.items()}, temperature or 1e-3)
            answer += rng.choices(list(own), list(own.values()))[0]
        evidence = max(0, evidence + evidence_of(answer, reference, 0.25, is_greedy=not temperature))
        if evidence >= GUILTY:
            return number
    return None


@pytest.mark.parametrize("temperature", [0, 0.7, 1])
def test_other_hardware_is_let_be_and_other_weights_are_caught(temperature):
    assert answers_until_caught(0.15, temperature, 500) is None
    assert answers_until_caught(4, temperature, 500) is not None


def certain(*texts):
    return [ReferenceDelta(text, [ReferenceToken(1, {})]) for text in texts]


@pytest.mark.parametrize("answer", ["The cat sat", "\nThe  cat sat down", "The ca", ""])
def test_white_space_and_an_earlier_or_later_end_are_no_evidence(answer):
    assert evidence_of(answer, certain("The", " cat", " sat"), 0.25, is_greedy=True) <= 0


def test_a_near_tie_is_no_evidence_even_where_it_shows_only_in_the_next_token():
    tie = [ReferenceDelta(" the", [ReferenceToken(0.5, {" there": 0.45})]), *certain(" cat")]
    assert evidence_of(" there is", tie, 0.25, is_greedy=True) == 0
    assert evidence_of(" the dog", tie, 0.25, is_greedy=True) > 0
