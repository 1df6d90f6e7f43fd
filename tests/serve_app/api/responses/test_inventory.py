"""Which responses make room for new ones, and how a conversation's segments merge."""

import random
from collections import Counter

import pytest

from cluster.common.units import MIB
from cluster.protocol.callers import Caller
from serve_app.api.responses.history import merge
from serve_app.api.responses.inventory import StoredResponses
from serve_app.api.responses.store import RunKey, TurnSegment, new_response_id


def key_of(tenant, api_key, at=0):
    return RunKey.of(new_response_id(at, Caller(api_key, tenant), "gateway_0123abcd"), tenant)


@pytest.mark.parametrize("seed", range(5))
def test_the_limits_hold_and_the_busy_evict_only_their_own_oldest(seed):
    dice, inventory, kept = random.Random(seed), StoredResponses(), {}
    spared = [key_of("acme", "quiet"), key_of("small", "key")]
    for key in spared:
        inventory.add(key, kept.setdefault(key, MIB), is_background=False)
    inventory.add(key_of("acme", "a"), 500 * MIB, is_background=True)
    for at in range(300):
        key = key_of(dice.choice(["acme", "rival"]), dice.choice("ab"), at)
        inventory.add(key, kept.setdefault(key, dice.randint(1, 4) * MIB), is_background=False)
        for victim in inventory.evict(12, 55 * MIB):
            assert victim == next(one for one in kept if (one.owner, one.api_key) == (victim.owner, victim.api_key))
            del kept[victim]
        assert max(Counter(key.owner for key in kept).values()) <= 12 and sum(kept.values()) <= 55 * MIB
    assert kept.keys() >= set(spared) and len(kept) > 12
    assert set(inventory.evict(0, 55 * MIB)) == kept.keys()


def test_a_chain_of_a_thousand_turns_has_at_most_ten_segments_and_stores_a_turn_about_five_times():
    segments, stored = [], 0
    for turn in range(1, 1001):
        shared, turns = merge(segments, is_oldest_fresh=True)
        segments, stored = [*shared, TurnSegment(str(turn), turns)], stored + turns
        assert sum(segment.turns for segment in segments) == turn and len(segments) <= 10
    assert stored < 5500
    assert merge(segments, is_oldest_fresh=False) == ([], 1001)
