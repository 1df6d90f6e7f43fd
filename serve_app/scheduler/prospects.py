"""Which requests are refused rather than kept waiting, since no wait would get them slots."""

from cluster.common.errors import Invalid, Refusal, Unavailable
from cluster.protocol.snapshot import Route
from serve_app.scheduler.lanes import SPOT, Holds, Lane, serves, streams
from serve_app.scheduler.members import Members
from serve_app.scheduler.request import OPERATOR_TENANT, ScheduledRequest


def hopeless(request: ScheduledRequest, route: Route, members: Members, holds: Holds) -> Refusal | None:
    if request.only_replica:
        member = members.get(request.only_replica)
        if not (member and member.can_answer):
            return Unavailable("model_unavailable", f"{request.only_replica} is not answering.")
        is_booked = request.tenant == OPERATOR_TENANT and not serves(member, SPOT)
        return Unavailable("device_booked", f"{request.only_replica} is booked whole.") if is_booked else None
    lane = holds.lanes(request)[0]
    if lane == SPOT:
        is_stranded = bool(route.problem) and not holds.is_awaiting(request)
    else:
        sizes = streams(lane) or [member.replica.slots for member in members if serves(member, lane)]
        if sizes and request.slots > max(sizes):
            booked = "seat" if streams(lane) else "booked replica"
            message = f"This request needs {request.slots} streams at once, and your {booked} has {max(sizes)}."
            return Invalid("too_many_sequences", message, param="n")
        is_stranded = all(map(holds.is_down, lane))
    if not is_stranded or _has_prospect(request, lane, members):
        return None
    reasons = [*holds.why_down(request), route.problem if lane == SPOT else None]
    return Unavailable("model_unavailable", " ".join(filter(None, reasons)))


def _has_prospect(request: ScheduledRequest, lane: Lane, members: Members) -> bool:
    """An answer that has begun waits even for a replica that is down."""
    return any(
        serves(member, lane, request) and (request.is_resumed or (member.can_answer and not member.rejected))
        for member in members
    )
