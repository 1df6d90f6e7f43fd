"""Decides what each step computes, by the rules of vLLM's scheduler. It has no clock.

A step has a budget of tokens. The running sequences draw on it in the order in which they were admitted, and waiting
ones are admitted with what is left. A sequence generates a token in each step in which it has computed all that it has.
"""

import itertools
import sys
from bisect import insort
from collections import abc
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal

from cluster.engines.simulator.blocks import BLOCK_SIZE, Block, BlockPool
from cluster.engines.simulator.costs import Costs, Step

_RANK = attrgetter("priority", "arrival")


@dataclass(frozen=True)
class Settings:
    """All but `kv_tokens` are vLLM's flags of the same names."""

    max_num_seqs: int
    max_num_batched_tokens: int = sys.maxsize
    long_prefill_token_threshold: int = 0
    enable_chunked_prefill: bool = True
    enable_prefix_caching: bool = True
    scheduling_policy: Literal["fcfs", "priority"] = "fcfs"
    block_size: int = BLOCK_SIZE
    kv_tokens: int = 1 << 22


@dataclass(eq=False, slots=True)
class Sequence:
    """One choice in the batch, which ends after `length` tokens."""

    prompt_tokens: int
    length: int
    on_token: abc.Callable[[], object]
    block_hashes: abc.Sequence[int] = ()
    """These stand for the prompt followed by the answer. Blocks beyond them match no other sequence's."""
    priority: int = 0
    """A lower one goes first."""
    generated: int = 0
    cached_tokens: int = 0
    """So much of the prompt was found in the cache when the sequence was first admitted."""
    preemptions: int = 0
    arrival: int = 0
    computed: int = 0
    """So many of its tokens are in KV memory, or will be at the end of this step."""
    blocks: list[Block] = field(default_factory=list)

    def block_hash(self, index: int) -> int:
        return self.block_hashes[index] if index < len(self.block_hashes) else hash((self.arrival, index))


@dataclass
class Counts:
    """Totals since the start, under the names of vLLM's metrics."""

    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    num_preemptions: int = 0
    prompt_tokens: int = 0
    generation_tokens: int = 0


class RunningBatch:
    """The running and waiting sequences. Its user calls `schedule`, waits that long, and calls `finish_step`."""

    def __init__(self, settings: Settings, costs: Costs) -> None:
        self.settings, self.costs = settings, costs
        self.pool = BlockPool(settings.kv_tokens // settings.block_size)
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.scheduled: dict[Sequence, int] = {}
        """Each of these computes so many tokens in the step that is under way."""
        self.counts = Counts()
        self._arrivals = itertools.count()
        self._by_priority = settings.scheduling_policy == "priority"
        # It saves searching the cache in every step for a sequence that cannot fit until memory is freed.
        self._too_large: Sequence | None = None

    @property
    def used_kv_tokens(self) -> int:
        """Returns the memory that running sequences hold. As in vLLM's metric, what is only cached counts as free."""
        return (self.pool.total - self.pool.free) * self.settings.block_size

    def add(self, sequence: Sequence) -> None:
        settings = self.settings
        most = sys.maxsize if settings.enable_chunked_prefill else settings.max_num_batched_tokens
        if sequence.prompt_tokens + sequence.length - 1 > min(most, self.pool.total * settings.block_size):
            raise ValueError("The sequence could never end: it exceeds KV memory, or a step without chunks.")
        sequence.arrival = next(self._arrivals)
        self._enqueue(sequence, len(self.waiting))

    def abort(self, sequence: Sequence) -> None:
        """Forgets the sequence, unless it has ended. What it has computed stays cached."""
        if sequence.blocks:
            self._stop(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> float:
        """Chooses the step's work, and returns how long it takes."""
        is_alone = len(self.running) + len(self.waiting) == 1
        longest = sys.maxsize if is_alone else self.settings.long_prefill_token_threshold or sys.maxsize
        preemptions = self.counts.num_preemptions
        budget = self._continue_running(longest)
        if self.counts.num_preemptions == preemptions:
            self._admit_waiting(budget, longest)

        context, chunks = 0, []
        for sequence, tokens in self.scheduled.items():
            if tokens == 1 and sequence.computed >= sequence.prompt_tokens:
                context += sequence.computed + 1
            else:
                chunks.append((sequence.computed, tokens))
            sequence.computed += tokens
        return self.costs.seconds(Step(len(self.scheduled) - len(chunks), context, chunks)) if self.scheduled else 0

    def finish_step(self) -> None:
        scheduled, self.scheduled = self.scheduled, {}
        for sequence in scheduled:
            if sequence.blocks and sequence.computed == sequence.prompt_tokens + sequence.generated:
                if not sequence.generated:
                    self.counts.prompt_tokens += sequence.prompt_tokens
                self.counts.generation_tokens += 1
                sequence.generated += 1
                if sequence.generated == sequence.length:
                    self._stop(sequence)
                sequence.on_token()

    def _continue_running(self, longest: int) -> int:
        """Schedules the running sequences, and returns what is left of the budget."""
        budget, block_size = self.settings.max_num_batched_tokens, self.settings.block_size
        for sequence in tuple(self.running):
            if not budget:
                break
            if not sequence.blocks:  # It has just been preempted.
                continue
            tokens = sequence.prompt_tokens + sequence.generated - sequence.computed
            if tokens > 1:
                tokens = min(tokens, longest, budget)
            if not 0 < sequence.computed % block_size < block_size - tokens:
                while self._blocks_for(sequence.computed + tokens) - len(sequence.blocks) > self.pool.free:
                    victim = max(self.running, key=_RANK) if self._by_priority else self.running[-1]
                    budget += self.scheduled.get(victim, 0)
                    self._preempt(victim)
                    if victim is sequence:
                        return budget
                self._allocate(sequence, tokens)
            self.scheduled[sequence] = tokens
            budget -= tokens
        return budget

    def _admit_waiting(self, budget: int, longest: int) -> None:
        """Admits from the head of the queue. None passes a sequence that does not fit, or displaces another."""
        settings = self.settings
        while budget and self.waiting and len(self.running) < settings.max_num_seqs:
            if (sequence := self.waiting[0]) is self._too_large:
                return
            known = sequence.prompt_tokens + sequence.generated
            # The last token is always computed, because its logits give the next one.
            found = self.pool.find(map(sequence.block_hash, range((known - 1) // settings.block_size)))
            cached = len(found) * settings.block_size
            tokens = min(known - cached, longest)
            if tokens > budget and not settings.enable_chunked_prefill:
                return
            # The whole prompt must fit now, although its blocks are taken only chunk by chunk.
            if self._blocks_for(known) - sum(block.users > 0 for block in found) > self.pool.free:
                self._too_large = sequence
                return
            if not sequence.preemptions:
                sequence.cached_tokens = cached
                self.counts.prefix_cache_queries += known * settings.enable_prefix_caching
                self.counts.prefix_cache_hits += cached
            self.pool.share(found)
            sequence.blocks, sequence.computed = found, cached
            self.scheduled[sequence] = tokens = min(tokens, budget)
            self._allocate(sequence, tokens)
            self.running.append(self.waiting.pop(0))
            budget -= tokens

    def _allocate(self, sequence: Sequence, tokens: int) -> None:
        """Takes the blocks for more tokens. Those that fill up are cached at once, for others in the same step too."""
        end, block_size = sequence.computed + tokens, self.settings.block_size
        sequence.blocks += self.pool.take(self._blocks_for(end) - len(sequence.blocks))
        if self.settings.enable_prefix_caching:
            for index in range(sequence.computed // block_size, end // block_size):
                self.pool.cache(sequence.blocks[index], sequence.block_hash(index))

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.settings.block_size)

    def _preempt(self, sequence: Sequence) -> None:
        """Frees the sequence's memory. It keeps its answer so far, and later computes again what has been evicted."""
        self._stop(sequence)
        sequence.preemptions += 1
        self.counts.num_preemptions += 1
        self._enqueue(sequence, 0)

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.scheduled.pop(sequence, None)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed, self._too_large = [], 0, None

    def _enqueue(self, sequence: Sequence, place: int) -> None:
        if self._by_priority:
            insort(self.waiting, sequence, key=_RANK)
        else:
            self.waiting.insert(place, sequence)
