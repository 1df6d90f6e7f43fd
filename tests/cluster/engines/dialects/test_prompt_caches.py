"""No tenant's request is allowed to reuse what another left in one of llama.cpp's slots."""

import random
from contextlib import ExitStack

import pytest

from cluster.engines.dialects.prompt_caches import PromptCaches


def ask(caches, tenant, conversation=0):
    with caches.place(tenant, conversation, 1) as placement:
        placement.is_answered = True
    return placement.fields


def test_conversations_return_to_their_slots_and_keep_their_caches():
    caches, turns = PromptCaches(3), [("acme", 1), ("acme", 2), ("rival", 1)]
    first, second = ([ask(caches, *turn) for turn in turns] for _ in range(2))
    assert second == [fields | {"cache_prompt": True} for fields in first]
    assert not any(fields["cache_prompt"] for fields in first)


def test_checks_that_give_way_again_and_again_cost_no_conversation_its_cache():
    caches = PromptCaches(2)
    ask(caches, "acme")
    for _ in range(3):
        with caches.place("", None, 1):
            pass
    assert ask(caches, "acme")["cache_prompt"]


@pytest.mark.parametrize("seed", range(50))
def test_whatever_is_refused_or_has_several_choices(seed):
    chance, caches = random.Random(seed), PromptCaches(4)
    cached, running, hits = dict.fromkeys(range(4)), [], 0
    for _ in range(300):
        free = [slot for slot in cached if not any(slot in slots for _, slots in running)]
        tenant, sequences = chance.choice("ab"), chance.choice([1] * 15 + [2])
        if len(free) < sequences or (running and chance.random() < 0.6):
            running.pop(chance.randrange(len(running)))[0].close()
            continue
        placement = (stack := ExitStack()).enter_context(caches.place(tenant, chance.randrange(2), sequences))
        slots = [placement.fields["id_slot"]] if "id_slot" in placement.fields else chance.sample(free, sequences)
        assert set(slots) <= set(free)
        if placement.fields["cache_prompt"]:
            hits += 1
            assert cached[slots[0]] == tenant
        if chance.random() < 0.9:
            placement.is_answered = True
            cached |= dict.fromkeys(slots, tenant)
        running.append((stack, slots))
    assert hits


def test_a_refusal_costs_a_conversation_none_of_its_cache():
    first = ask(caches := PromptCaches(2), "acme", 1)
    with caches.place("acme", 1, 1):
        pass
    assert ask(caches, "acme", 1) == first | {"cache_prompt": True}
