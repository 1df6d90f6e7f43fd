"""Which requests are refused rather than kept waiting, since no wait would get them slots."""

from cluster.errors import Invalid, Refusal, Unavailable
from cluster.ledger.messages import Route
from serve_app.admission.lanes import SPOT, Holds, serves, streams
from serve_app.admission.members import Members
from serve_app.admission.ticket import OPERATOR, Ticket


def hopeless(ticket: Ticket, route: Route, members: Members, holds: Holds) -> Refusal | None:
    if ticket.only:
        member = members.get(ticket.only)
        if not (member and member.can_answer):
            return Unavailable("model_unavailable", f"{ticket.only} is not answering.")
        is_booked = ticket.tenant == OPERATOR and not serves(member, SPOT)
        return Unavailable("device_booked", f"{ticket.only} is booked whole.") if is_booked else None
    lane = holds.lanes(ticket)[0]
    if (counts := streams(lane)) and ticket.slots > max(counts):
        message = f"This request needs {ticket.slots} streams at once, and your seat has {max(counts)}."
        return Invalid("too_many_sequences", message, param="n")
    if route.problem and lane == SPOT and not holds.is_awaiting(ticket) and not _has_prospect(ticket, members):
        return Unavailable("model_unavailable", route.problem)
    return None


def _has_prospect(ticket: Ticket, members: Members) -> bool:
    """An answer that has begun waits even for a replica that is down."""
    return any(
        serves(member, SPOT, ticket) and (ticket.is_resumed or (member.can_answer and not member.rejected))
        for member in members
    )
