"""When spot work may use an idle booking's room, and which of it is paused when the booking wants that back.

Work that cannot be paused stays within what all the bookings leave. All spot work together stays within what the
bookings leave that are not idle. So pausing borrowers always makes room enough.
"""

from collections.abc import Iterator

from cluster.protocol.snapshot import BookingHold, Route
from serve_app.scheduler.member import ReplicaState
from serve_app.scheduler.request import ScheduledRequest
from serve_app.scheduler.spot_room import Obstacle, SpotRoom

_LIKELY_OUTPUT_TOKENS = 256
_MARGIN = 2
"""The saving is a guess, and the cost is certain."""


def obstacle(request: ScheduledRequest, member: ReplicaState, route: Route, now_s: float) -> Obstacle | None:
    found = SpotRoom(member, route, now_s).obstacle(request)
    if not (found and (lent := member.lender.lent(now_s))):
        return found
    if not member.can_pause(request) and (firm := SpotRoom(member, route, now_s, firm_only=True).obstacle(request)):
        return firm._replace(spares_borrowers=True)
    if beside_lent := SpotRoom(member, route, now_s, lent).obstacle(request):
        return beside_lent
    return None if _pays_off(request, member, min(lent.values()), now_s) else found


def recall(
    member: ReplicaState, hold: BookingHold, slots: int, route: Route, now_s: float
) -> Iterator[ScheduledRequest]:
    """For a request of this booking. Each must have left before the next is asked for."""
    was_lent = member.lender.note_request(hold, now_s)
    if not was_lent and member.used + slots <= member.replica.slots:
        return
    room = SpotRoom(member, route, now_s, member.lender.lent(now_s))
    for borrower in member.borrowers:
        if member.used + slots <= member.replica.slots and not (was_lent and room.is_overdrawn()):
            return
        yield borrower


def _pays_off(request: ScheduledRequest, member: ReplicaState, idle_s: float, now_s: float) -> bool:
    """Whether a larger batch, for that long, saves the engine more time than one more repeated prefill costs it."""
    if not (member.headroom and (firm := member.spot_slots)):
        return True  # all that it generates is more than it would have
    speed, batch = member.headroom.latency_estimator, member.spot_slots_used + request.slots
    step_s, output_tokens = speed.step_s(batch, now_s), request.max_tokens or _LIKELY_OUTPUT_TOKENS
    # By the profile: what long contexts add to a step, they add in any batch.
    added_s = speed.profiled_step_s(batch) - speed.profiled_step_s(batch - 1)
    saved_s, decode_s = speed.profiled_step_s(firm) / firm - added_s, output_tokens * step_s / batch
    prefill_s = request.input_tokens / speed.profile.prefill_tokens_per_s
    steps = idle_s * decode_s / (decode_s + prefill_s) / step_s

    # The cheapest are paused first, so one more borrower adds the next cheapest to them.
    contexts = sorted(one.context_tokens for one in (request, *member.borrowers))
    repeated = contexts[min(max(batch - firm, 1), len(contexts)) - 1] + min(steps, output_tokens / 2)
    return steps * saved_s >= _MARGIN * repeated / speed.profile.prefill_tokens_per_s
