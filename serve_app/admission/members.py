"""A pool's replicas, and what the gateway has seen of their health."""

from collections.abc import Iterator, Sequence

from cluster.ledger.messages import Replica
from serve_app.admission.lanes import Lane, serves
from serve_app.admission.member import Member
from serve_app.admission.ticket import OPERATOR, Ticket


class Members:
    def __init__(self) -> None:
        self._by_id: dict[str, Member] = {}

    def __iter__(self) -> Iterator[Member]:
        return iter(self._by_id.values())

    def get(self, replica_id: str) -> Member | None:
        return self._by_id.get(replica_id)

    def update(self, replicas: Sequence[Replica], now_s: float) -> None:
        listed = {replica.id for replica in replicas}
        # One that is no longer listed keeps its count while its requests run, in case it comes back.
        self._by_id = {name: member for name, member in self._by_id.items() if member.running or name in listed}
        for replica in replicas:
            if replica.id in self._by_id:
                self._by_id[replica.id].update(replica, now_s)
            else:
                self._by_id[replica.id] = Member(replica, now_s)
        for name, member in self._by_id.items():
            member.listed = name in listed

    def open_to(self, lane: Lane, ticket: Ticket | None = None) -> list[Member]:
        is_operators = ticket is not None and ticket.tenant == OPERATOR  # who may look into a rejected replica
        usable = (member for member in self if member.can_answer and (is_operators or not member.rejected))
        return [m for m in usable if serves(m, lane) and (ticket is None or ticket.may_use(m.replica))]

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

    def _of_generation(self, replica: Replica) -> Member | None:
        member = self.get(replica.id)
        return member if member and member.replica.generation == replica.generation else None
