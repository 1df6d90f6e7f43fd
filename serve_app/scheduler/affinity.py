"""Sends a request to the replica that has its prefix cached, unless that would pile work on one replica.

A replica's cost is counted in tokens. It rises with the contexts that the replica runs or is awaited for, and with the
prompts that it was lately given to read, so that all the caches fill alike. It falls with the prefix that it has
cached. So a conversation stays where it is, but agents that share only a system prompt soon go elsewhere too.
"""

import math
from collections.abc import Collection, Iterable, Sequence

from cluster.perf.seat_capacity import ANSWER_TOKENS
from serve_app.scheduler.constants import (
    AFFINITY_MARGIN,
    AVOID_FAILED_S,
    CONVERSATION_TOKENS,
    FILL_HORIZON_TOKENS,
    OWN_PREFIX_WEIGHT,
    SHARED_PREFIX_WEIGHT,
    UNPROFILED_PREFILL_TOKENS_PER_S,
)
from serve_app.scheduler.replica_state import ReplicaState
from serve_app.scheduler.request import AwaitedReplica, ScheduledRequest


class ReplicaPicker:
    """Picks the replica that costs least.

    Last come surplus replicas on rented machines, unless the request continues its conversation there. After them come
    those on which it would borrow, `overflow_only` providers, and any that has just failed a request.
    """

    def __init__(self) -> None:
        self.surplus: Collection[str] = ()
        """These replicas are unloaded once they are idle, so they get no work for the sake of filling their caches."""
        self.rented: Collection[str] = ()
        self._fills: dict[str, float] = {}
        """Each replica was given this many tokens to read. They count for less and less as more are given out."""

    def pick(self, request: ScheduledRequest, replicas: Sequence[ReplicaState], now_s: float) -> ReplicaState:
        """Returns one of the replicas on which the request may start now."""
        chosen = replicas[0] if len(replicas) == 1 else self._cheapest(request, replicas, (), now_s)
        chosen.prefixes.remember(filter(None, (request.conversation, request.cache_key)))
        tokens = request.input_tokens - chosen.prefixes.cached_tokens(request)
        kept = math.exp(-tokens / FILL_HORIZON_TOKENS)
        self._fills = {name: fill * kept for name, fill in self._fills.items() if fill >= 1}
        self._fills[chosen.info.id] = self._fills.get(chosen.info.id, 0) + tokens
        return chosen

    def worth_waiting_for(
        self,
        request: ScheduledRequest,
        replicas: Sequence[ReplicaState],
        waiting: Iterable[ScheduledRequest],
        now_s: float,
    ) -> AwaitedReplica | None:
        """Returns the replica for which the request should pass up a free slot on another, if there is one."""
        if not (replicas and request.prefix_hashes) or request.is_resumed or request.overflow:
            return None
        best = self._cheapest(request, replicas, waiting, now_s)
        elsewhere = min((other.prefixes.match(request).tokens for other in replicas if other is not best), default=0)
        if (saved := best.prefixes.match(request).tokens - elsewhere) <= 0 or not best.prefixes.has_cache:
            return None
        speed = best.info.profile.prefill_tokens_per_s if best.info.profile else UNPROFILED_PREFILL_TOKENS_PER_S
        return AwaitedReplica(best.info.id if len(replicas) > 1 else None, saved / speed)

    def _cheapest(
        self,
        request: ScheduledRequest,
        replicas: Sequence[ReplicaState],
        waiting: Iterable[ScheduledRequest],
        now_s: float,
    ) -> ReplicaState:
        work = {replica.info.id: sum(map(_work, replica.running)) for replica in replicas}
        for other in waiting:
            if other.awaited_replica in work:
                work[other.awaited_replica] += _work(other)
        fills = {replica: self._fills.get(replica.info.id, 0) for replica in replicas}
        most_slots, least_full = max(one.info.slots for one in replicas), min(one.fullness for one in replicas)

        def cost(replica: ReplicaState) -> tuple[bool, bool, bool, bool, float]:
            info, prefixes = replica.info, replica.prefixes
            would_borrow = replica.idle_bookings.may_lend and replica.spot_slots_free() < request.slots
            fill = max(fills.values()) if info.id in self.surplus else fills[replica]
            weight = OWN_PREFIX_WEIGHT if _continues(request, replica) else SHARED_PREFIX_WEIGHT
            tokens = work[info.id] * most_slots / info.slots + fill - weight * prefixes.match(request).tokens
            if prefixes.has_seen(request.affinity) and replica.fullness - least_full <= AFFINITY_MARGIN:
                tokens -= CONVERSATION_TOKENS
            has_failed = now_s - replica.failed_s < AVOID_FAILED_S
            would_keep_rented = info.id in self.rented and not _continues(request, replica)
            return has_failed, info.overflow_only, would_borrow, would_keep_rented, tokens

        return min(replicas, key=cost)


def _continues(request: ScheduledRequest, replica: ReplicaState) -> bool:
    """A conversation has one turn at a time, so requests that overlap have only their opening in common."""
    overlaps = any(other.conversation == request.conversation for other in replica.running)
    return replica.prefixes.has_seen(request.conversation) and not overlaps


def _work(request: ScheduledRequest) -> int:
    return request.input_tokens + request.slots * ANSWER_TOKENS
