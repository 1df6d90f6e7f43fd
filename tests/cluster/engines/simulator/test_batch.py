"""The simulator's scheduling. `loadtest.real_engines` checks the same behaviour against vLLM."""

import random
from collections import Counter

import pytest

from cluster.engines.simulator.batch import RunningBatch, Sequence, Settings
from cluster.engines.simulator.blocks import hash_parts, hash_tokens
from cluster.engines.simulator.costs import LinearCosts


def new_batch(slots=4, **settings):
    return RunningBatch(Settings(slots, **settings), LinearCosts(0.01, 0, 0))


def add(batch, prompt, length=1, name=None, *, salt=None, priority=0):
    hashes = hash_parts([(name, prompt)], salt) if name else ()
    batch.add(sequence := Sequence(prompt, length, lambda: None, hashes, priority))
    return sequence


def step(batch, count=1):
    """Returns the tokens that each sequence computed in the last of the steps."""
    for _ in range(count):
        batch.schedule()
        scheduled = dict(batch.scheduled)
        batch.finish_step()
    return scheduled


def cached(batch, prompt, name, **keys):
    sequence = add(batch, prompt, 1, name, **keys)
    while not sequence.generated:
        step(batch)
    return sequence.cached_tokens


def test_a_stream_advances_once_for_each_chunk_of_another_prompt():
    batch = new_batch(max_num_batched_tokens=101)
    stream = add(batch, 10, 100)
    step(batch)
    long = add(batch, 450, 5)
    assert [step(batch)[long] for _ in range(5)] == [100, 100, 100, 100, 50]
    assert (stream.generated, long.generated) == (6, 1)


def test_a_prompt_that_has_begun_takes_the_whole_budget_whatever_its_priority():
    batch = new_batch(max_num_batched_tokens=100, scheduling_policy="priority")
    long = add(batch, 250, priority=1)
    step(batch)
    urgent = add(batch, 10)
    assert [step(batch), step(batch)] == [{long: 100}, {long: 50, urgent: 10}]


def test_the_threshold_caps_each_prompt_unless_it_is_alone():
    batch = new_batch(max_num_batched_tokens=100, long_prefill_token_threshold=30)
    first = add(batch, 500)
    assert step(batch) == {first: 100}
    second = add(batch, 500)
    assert step(batch) == {first: 30, second: 30}


def test_without_chunks_a_prompt_waits_for_a_step_that_holds_all_of_it():
    batch = new_batch(max_num_batched_tokens=100, enable_chunked_prefill=False)
    first, second = add(batch, 60), add(batch, 60)
    assert [step(batch), step(batch)] == [{first: 60}, {second: 60}]


@pytest.mark.parametrize(("prompt", "found"), [(16, 0), (17, 16), (64, 48), (65, 64), (79, 64)])
def test_only_whole_blocks_are_cached_and_never_the_last_token(prompt, found):
    batch = new_batch()
    assert [cached(batch, prompt, "a"), cached(batch, prompt, "a")] == [0, found]


def test_another_salt_or_a_cache_that_is_off_finds_nothing():
    batch, off = new_batch(), new_batch(enable_prefix_caching=False)
    assert [cached(batch, 40, "a", salt=salt) for salt in ("x", "y", None, "x")] == [0, 0, 0, 32]
    assert [cached(off, 40, "a"), cached(off, 40, "a")] == [0, 0]


def test_eviction_takes_the_end_of_the_prompt_that_was_used_longest_ago():
    batch = new_batch(kv_tokens=16 * 12)
    for name in "abac":
        cached(batch, 65, name)
    assert [cached(batch, 65, name) for name in "ab"] == [64, 48]


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [5, 1, 3, 1]), ("priority", [1, 1, 3, 5])])
def test_priority_orders_the_queue_and_displaces_nothing(policy, order):
    batch = new_batch(1, scheduling_policy=policy)
    running = add(batch, 10, 3, priority=9)
    step(batch)
    for priority in (5, 1, 3, 1):
        add(batch, 10, priority=priority)
    assert step(batch, 2) == {running: 1}
    assert [sequence.priority for _ in range(4) for sequence in step(batch)] == order


@pytest.mark.parametrize(("policy", "preemptions"), [("fcfs", [0, 1]), ("priority", [1, 0])])
def test_full_memory_preempts_the_newest_or_the_least_urgent(policy, preemptions):
    batch = new_batch(kv_tokens=128, scheduling_policy=policy)
    first = add(batch, 40, 50, priority=1)
    step(batch)
    second = add(batch, 40, 50)
    step(batch, 100)
    assert [first.preemptions, second.preemptions] == preemptions
    assert (first.generated, second.generated, first.cached_tokens, second.cached_tokens) == (50, 50, 0, 0)


def test_a_step_that_preempts_gives_the_victim_s_tokens_to_running_sequences_and_admits_nothing():
    sizes = {"max_num_batched_tokens": 12, "long_prefill_token_threshold": 5, "block_size": 1, "kv_tokens": 42}
    batch = new_batch(scheduling_policy="priority", **sizes)
    victim = add(batch, 30, priority=9)
    step(batch)
    first, second = add(batch, 15), add(batch, 15)
    assert step(batch, 2) == {victim: 5, first: 5, second: 2}
    newcomer = add(batch, 1)
    assert step(batch) == {first: 5, second: 5}
    assert batch.waiting == [newcomer, victim]


def test_nothing_passes_a_prompt_that_does_not_fit_whole():
    batch = new_batch(kv_tokens=160, max_num_batched_tokens=32)
    running = add(batch, 20, 10)
    add(batch, 140), add(batch, 5)
    assert step(batch, 5) == {running: 1}


def test_an_aborted_prompt_frees_its_memory_and_leaves_its_chunks_cached():
    batch = new_batch(max_num_batched_tokens=64)
    aborted = add(batch, 300, 1, "a")
    step(batch, 2)
    batch.abort(aborted)
    assert (batch.used_kv_tokens, cached(batch, 300, "a")) == (0, 128)


def test_a_sequence_that_could_never_end_is_refused():
    for batch in (new_batch(kv_tokens=64), new_batch(max_num_batched_tokens=64, enable_chunked_prefill=False)):
        with pytest.raises(ValueError, match="never end"):
            add(batch, 60, 6)


def test_hashes_agree_exactly_as_far_as_the_texts_do():
    def shared(one, other):
        return [a == b for a, b in zip(one, other, strict=True)]

    tokens = list(range(70))
    assert shared(hash_tokens(tokens), hash_tokens([*tokens[:40], 0, *tokens[41:]])) == [True, True, False, False]
    parts = hash_parts([("a", 40), ("b", 30)])
    assert shared(parts, hash_parts([("a", 40), ("c", 30)])) == [True, True, False, False]
    assert shared(parts, hash_parts([("a", 36), ("b", 34)])) == [True, True, False, False]
    assert not any(shared(parts, hash_parts([("c", 40), ("b", 30)])))


@pytest.mark.parametrize("seed", range(40))
def test_any_traffic_keeps_the_invariants_and_ends(seed):
    rng = random.Random(seed)
    is_chunked, block_size = rng.random() < 0.8, rng.choice((1, 4, 16))
    settings = Settings(
        max_num_seqs=rng.randint(2, 8),
        max_num_batched_tokens=rng.randint(8, 64) if is_chunked else 160,
        long_prefill_token_threshold=rng.choice((0, 5, 20)) * is_chunked,
        enable_chunked_prefill=is_chunked,
        enable_prefix_caching=rng.random() < 0.8,
        scheduling_policy=rng.choice(("fcfs", "priority")),
        block_size=block_size,
        kv_tokens=rng.choice((160, 240, 2000)),
    )
    batch, tokens, sequences, aborted = RunningBatch(settings, LinearCosts(1, 1, 1, 1)), Counter(), [], set()
    read = set()
    for _ in range(5000):
        if len(sequences) < 30 and rng.random() < 0.3:
            parts = [(rng.randrange(3), rng.randint(1, 50)) for _ in range(2)]
            hashes, number = hash_parts(parts, None, block_size), len(sequences)
            prompt, length = sum(count for _, count in parts), rng.randint(1, 60)
            sequences.append(Sequence(prompt, length, lambda n=number: tokens.update([n]), hashes, rng.randrange(3)))
            batch.add(sequences[-1])
        batch.schedule()
        assert sum(batch.scheduled.values()) <= settings.max_num_batched_tokens
        assert all(count > 0 and one in batch.running for one, count in batch.scheduled.items())
        assert len(batch.running) <= settings.max_num_seqs
        for one, count in batch.scheduled.items():
            # Whatever a sequence does not compute itself must have been computed before, from the same tokens.
            before, after = (one.computed - count) // block_size, one.computed // block_size
            assert read.issuperset(map(one.block_hash, range(before)))
            read.update(map(one.block_hash, range(before, after)))
        if batch.running and rng.random() < 0.02:
            aborted.add(victim := rng.choice(batch.running + batch.waiting))
            batch.abort(victim)
        batch.finish_step()

        users = Counter(block for one in batch.running for block in one.blocks)
        assert len(users) + batch.pool.free == batch.pool.total and batch.pool.free >= 0
        assert all(block.users == count for block, count in users.items())
        assert sum(map(len, batch.pool._cached.values())) <= batch.pool.total
        for one in batch.running:
            assert len(one.blocks) == -(-one.computed // block_size)
            assert all(block.hash in (None, one.block_hash(index)) for index, block in enumerate(one.blocks))
        if len(sequences) == 30 and not (batch.running or batch.waiting):
            break

    assert (len(sequences), batch.waiting, batch.used_kv_tokens) == (30, [], 0)
    assert batch.counts.prefix_cache_hits == sum(one.cached_tokens for one in sequences)
    assert batch.counts.num_preemptions == sum(one.preemptions for one in sequences)
    for number, one in enumerate(sequences):
        assert tokens[number] == one.generated
        assert one.generated < one.length if one in aborted else one.generated == one.length
        assert one.cached_tokens < one.prompt_tokens
