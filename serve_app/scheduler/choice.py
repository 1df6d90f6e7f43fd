"""Which of the replicas that have room a request gets."""

from collections import OrderedDict
from collections.abc import Sequence

from serve_app.scheduler.member import ReplicaState
from serve_app.scheduler.request import ScheduledRequest

_CONVERSATIONS = 20_000
BUSIER_BY = 0.25
"""Of its slots. Beyond this, a cached prefix is not worth the larger batch."""
_SHUNNED_S = 5


class Chooser:
    def __init__(self) -> None:
        self._last_seen_by: OrderedDict[int, str] = OrderedDict()

    def choose(self, request: ScheduledRequest, members: Sequence[ReplicaState], now_s: float) -> ReplicaState:
        if len(members) == 1 and request.conversation is None:
            return members[0]

        def standing(member: ReplicaState) -> tuple[bool, bool, bool]:
            would_borrow = member.lender.is_lending and member.spot_slots_free() < request.slots
            return now_s - member.failed_s < _SHUNNED_S, member.replica.overflow_only, would_borrow

        # Ties go to the first, so that under a light load the later replicas fall idle and can be unloaded.
        chosen = min(members, key=lambda member: (standing(member), member.fullness))
        if request.conversation is None:
            return chosen
        last = self._last_seen_by.pop(request.conversation, None)
        for member in (member for member in members if member.replica.id == last):
            if standing(member) == standing(chosen) and member.fullness - chosen.fullness <= BUSIER_BY:
                chosen = member
        self._last_seen_by[request.conversation] = chosen.replica.id
        if len(self._last_seen_by) > _CONVERSATIONS:
            self._last_seen_by.popitem(last=False)
        return chosen
