"""A pool's replicas, and what the gateway has seen of their health."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from cluster.protocol.heartbeat import SlotCapacity
from cluster.protocol.snapshot import Replica
from serve_app.scheduler.lanes import SPOT, Lane, serves
from serve_app.scheduler.member import ReplicaState
from serve_app.scheduler.request import OPERATOR_TENANT, ScheduledRequest

_BORROWER = ScheduledRequest("anyone", 1, 0, can_continue=True)


class Members:
    def __init__(self) -> None:
        self._by_id: dict[str, ReplicaState] = {}

    def __iter__(self) -> Iterator[ReplicaState]:
        return iter(self._by_id.values())

    def get(self, replica_id: str) -> ReplicaState | None:
        return self._by_id.get(replica_id)

    def update(self, replicas: Sequence[Replica], lend_after_s: float, now_s: float) -> None:
        listed = {replica.id for replica in replicas}
        # One that is no longer listed keeps its count while its requests run, in case it comes back.
        self._by_id = {name: member for name, member in self._by_id.items() if member.running or name in listed}
        for replica in replicas:
            if replica.id in self._by_id:
                self._by_id[replica.id].update(replica, now_s)
            else:
                self._by_id[replica.id] = ReplicaState(replica, now_s)
        for name, member in self._by_id.items():
            member.listed, member.lender.after_s = name in listed, lend_after_s

    def open_to(self, lane: Lane, request: ScheduledRequest | None = None) -> list[ReplicaState]:
        is_operators = request is not None and request.tenant == OPERATOR_TENANT  # who may look into a rejected replica
        usable = (member for member in self if member.can_answer and (is_operators or not member.rejected))
        return [m for m in usable if serves(m, lane, request) and (request is None or request.may_use(m.replica))]

    def capacities(self, model: str, waiting: Mapping[Lane, int], now_s: float) -> dict[str, SlotCapacity]:
        """For other gateways to go by: under the model's name for spot work, and under each booking's id."""
        capacities = {}
        if members := self.open_to(SPOT, _BORROWER):
            free = Counter[bool]()
            for member in members if not waiting[SPOT] else ():
                free[member.replica.overflow_only] += (firm := max(0, member.spot_slots_free()))
                free[True] += max(0, member.spot_slots_free(member.lender.lent(now_s)) - firm)
            slots = sum(member.replica.slots for member in members if not member.replica.overflow_only)
            capacities[model] = SlotCapacity(free[False] - waiting[SPOT], slots, overflow=free[True])
        for member in (member for member in self if member.can_answer and not member.rejected):
            for hold in member.replica.holds:
                slots = hold.seat.streams if hold.seat else member.replica.slots
                wanted = member.used_under(hold) + sum(count for lane, count in waiting.items() if hold in lane)
                capacities[hold.booking] = SlotCapacity(slots - wanted, slots)
        return capacities

    def can_answer(self, replica: Replica) -> bool:
        return self._by_id[replica.id].can_answer

    def is_current(self, replica: Replica) -> bool:
        """Whether what was granted on it may still be sent."""
        member = self._of_generation(replica)
        return member is not None and member.listed and member.replica.state in ("ready", "draining")

    def down(self) -> list[Replica]:
        return [member.replica for member in self if member.down and member.listed]

    def set_down(self, replica: Replica, down: bool) -> None:
        if member := self._of_generation(replica):
            member.down = down

    def set_rejected(self, replica: Replica, rejected: bool) -> None:
        if member := self.get(replica.id):
            member.rejected = rejected

    def note_failure(self, replica: Replica, now_s: float) -> None:
        """It is chosen last for a while. It is not taken out, since a tenant's request may be what failed."""
        if member := self._of_generation(replica):
            member.failed_s = now_s

    def note_more_than_text(self, replica: Replica) -> None:
        """As from a model that reasons. Its other answers are likely to be no easier to continue."""
        if member := self._of_generation(replica):
            member.answers_in_text = False

    def _of_generation(self, replica: Replica) -> ReplicaState | None:
        member = self.get(replica.id)
        return member if member and member.replica.generation == replica.generation else None
