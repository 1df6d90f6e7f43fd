"""A conversation returns to the replica that has its prefix, and agents that share a prompt do not pile up on one."""

from collections import Counter
from zlib import crc32

import pytest

from cluster.protocol.heartbeat import Peer, SlotCapacity
from serve_app.scheduler.node_directory import NodeDirectory
from serve_app.scheduler.pool import Pool
from serve_app.scheduler.request import AwaitedReplica, ScheduledRequest
from tests.support.pools import enter, queue, replica, route, where

NAMES, BLOCK = "abcd", 250


def prompt(agent, own=8000, shared=0):
    """An agent's own tokens follow those of a system prompt that all agents share."""
    blocks = [(crc32(str(agent).encode()) if start >= shared else 0, start) for start in range(0, shared + own, BLOCK)]
    return {
        "input_tokens": shared + own,
        "prefix_hashes": tuple(map(hash, blocks)),
        "conversation": crc32(b"%r" % agent),
    }


def pool_of(slots=16, names=NAMES, **changes):
    return Pool(route(*(replica(name, slots) for name in names), context=100_000, **changes), queue(), 0)


def answered(pool, **fields):
    pool.leave(request := enter(pool, **fields), 0)
    return request.replica.id


@pytest.mark.parametrize("cache_key", [None, 7])
@pytest.mark.parametrize("is_at_once", [False, True])
def test_agents_with_one_system_prompt_spread_and_each_returns_to_its_own_replica(is_at_once, cache_key):
    pool, homes = pool_of(), []
    for own in (3000, 6000, 9000):
        turns = [prompt(agent, own, shared=12_000) | {"cache_key": cache_key} for agent in range(32)]
        if is_at_once:
            homes.append(where(*(requests := [enter(pool, **turn) for turn in turns])))
            for request in requests:
                pool.leave(request, 0)
        else:
            homes.append([answered(pool, **turn) for turn in turns])
    assert max(Counter(homes[-1]).values()) <= 32 * (0.75 if cache_key else 0.5)
    assert sum(first == last for first, last in zip(homes[1], homes[2], strict=True)) >= 28


def test_requests_that_only_open_alike_spread_too():
    pool = pool_of()
    requests = [enter(pool, **prompt(agent, 500, shared=12_000) | {"conversation": 1}) for agent in range(24)]
    assert max(Counter(where(*requests)).values()) <= 8


def test_a_key_keeps_different_prompts_together_and_a_prefix_is_found_without_one():
    pool = pool_of()
    assert {answered(pool, **prompt(agent, 1000), cache_key=7) for agent in range(8)} == {"a"}
    home = answered(pool, **prompt("document"))
    assert answered(pool, **prompt("document", 8500) | {"conversation": 2}) == home != "a"


def test_a_light_load_fills_all_caches_but_leaves_idle_what_can_be_unloaded():
    pool = pool_of(surplus=frozenset("cd"))
    assert Counter(answered(pool, **prompt(agent)) for agent in range(20)) == {"a": 10, "b": 10}
    assert set(where(*(enter(pool, **prompt(agent)) for agent in range(20, 28)))) == set(NAMES)


def test_a_rented_replica_takes_what_the_others_have_no_room_for_and_keeps_those_conversations():
    pool = pool_of(3, "ab", surplus=frozenset("b"), rented=frozenset("b"))
    running = [enter(pool, **prompt(agent)) for agent in range(3)]
    assert (where(*running), answered(pool, **prompt("late"))) == (["a"] * 3, "b")
    pool.leave(running[0], 0)
    assert (answered(pool, **prompt("late", 9000)), answered(pool, **prompt("new"))) == ("b", "a")


def waiting_for_a_full_replica():
    pool = pool_of(1, "ab")
    assert answered(pool, **prompt("mine")) == "a"
    other = enter(pool, avoid=frozenset("b"))
    return pool, other, enter(pool, **prompt("mine", 9000))


def test_a_turn_waits_for_its_replica_and_lets_others_pass():
    pool, other, turn = waiting_for_a_full_replica()
    assert (where(turn), pool.needs_timer) == (["slots"], True)
    assert where(enter(pool, **prompt("new"))) == ["b"]
    pool.leave(other, 0.1)
    assert (pool.schedule(0.1), where(turn), pool.needs_timer) == ([turn], ["a"], False)


def test_beside_an_idle_replica_it_waits_no_longer_than_reading_its_prefix_would_take():
    pool, _, turn = waiting_for_a_full_replica()
    assert (pool.schedule(0.7), pool.schedule(0.8), where(turn)) == ([], [turn], ["b"])


def test_it_does_not_wait_for_a_replica_that_is_down():
    pool, other, turn = waiting_for_a_full_replica()
    pool.replicas.set_down(other.replica, True)
    assert (pool.schedule(0), where(turn)) == ([turn], ["b"])


def test_on_a_lone_replica_a_cached_prompt_passes_none_of_its_tenants_others():
    pool = pool_of(2, "a")
    answered(pool, **prompt("mine"))
    enter(pool)
    assert where(enter(pool, slots=2, at=11), enter(pool, at=11, **prompt("mine"))) == ["slots", "slots"]


def test_a_restarted_replica_has_nothing_cached_and_only_one_that_reports_hits_has_any_billed():
    pool, likely = pool_of(names="a"), []
    for generation, reported in ((0, None), (0, 7000), (0, None), (1, None)):
        pool.update(route(replica("a", generation=generation)), queue(), 0)
        request = enter(pool, **prompt("mine"))
        likely.append((request.expected_cached_tokens > 7000, request.likely_cached_tokens > 7000))
        request.cached_tokens = reported
        pool.leave(request, 0)
    assert likely == [(False, False), (True, False), (True, True), (False, False)]


NODES = route(*(replica(name, 16, node=name) for name in NAMES))


def first_choices(fields, free=(), moved=(), nodes=NODES):
    """Returns the nodes that the four gateways would ask first."""
    capacities = {node: {"m": SlotCapacity(dict(free).get(node, 16), 16)} for node in NAMES}
    peers = {node: Peer(node, node, "", capacities[node], dict(moved).get(node, ())) for node in NAMES}
    found = set()
    for directory in map(NodeDirectory, NAMES):
        directory.update(peers)
        found.add(directory.ranked(ScheduledRequest("acme", 1, 0, **fields), nodes, capacities[directory.node], 0)[0])
    return found


def test_every_gateway_sends_a_conversation_to_one_node_even_if_that_is_full_but_not_beside_an_idle_one():
    (home,) = first_choices(prompt(1))
    assert first_choices(prompt(1), dict.fromkeys(NAMES, 3) | {home: 0}) == {home}
    assert home not in first_choices(prompt(1), {home: 0})


def test_gateways_follow_a_key_but_a_conversation_stays_where_it_has_moved():
    (home,) = set.union(*(first_choices(prompt(agent) | {"cache_key": 7}) for agent in range(8)))
    other, turn = next(node for node in NAMES if node != home), prompt(1) | {"cache_key": 7}
    assert first_choices(turn, moved={other: (("m", turn["conversation"]),)}) == {other}


def test_nodes_get_conversations_in_proportion_to_their_replicas():
    nodes = route(replica("a", node="a"), *(replica(f"b{number}", node="b") for number in range(3)))
    homes = Counter(node for agent in range(200) for node in first_choices(prompt(agent, BLOCK), nodes=nodes))
    assert 130 < homes["b"] == 200 - homes["a"] < 170


def test_a_request_leaves_its_node_only_once_it_has_waited_for_what_its_prefix_is_worth():
    directory, request = NodeDirectory("a"), ScheduledRequest("acme", 1, 0, awaited=AwaitedReplica("a", 0.5))
    directory.update({"b": Peer("b", "b", "", {"m": SlotCapacity(13, 16)})})
    own = {"m": SlotCapacity(-1, 16)}
    assert [directory.better_than("a", request, NODES, own, at_s) for at_s in (1.9, 2)] == [None, "b"]
