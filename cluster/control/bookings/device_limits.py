"""These checks keep one tenant or member from taking every device.

`gpus_at_once` says how many a tenant may have. Where nobody has set it and there are several tenants, each has a
default share: half of the devices at once, and as much time booked as those have in a month. A member who is no admin
has such a share of what the tenant may have. A device counts once however many seats are on it, since even one seat
keeps other models off.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence, Set
from datetime import datetime, timedelta
from itertools import pairwise
from typing import NamedTuple, cast

from cluster.booking.calendar import Calendar
from cluster.common.errors import Conflict
from cluster.common.units import format_time
from cluster.control.capacity import limit_refusal, limits_of
from cluster.control.common.accounts import TENANTS
from cluster.ledger.state import LedgerState
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import Booking
from cluster.protocol.callers import Caller

_SHARE_HOURS = 31 * 24
"""A default share has this many hours for each of its devices. The hours come back when their booking ends."""


class _Use(NamedTuple):
    """Some bookings have this many devices from `start` to `end`."""

    start: datetime
    end: datetime
    devices: int


def require_devices(state: LedgerState, caller: Caller, added: Sequence[Booking], actual: ActualState) -> None:
    """Refuses a sale, which the state shows already, if its tenant or its member now has too many devices.

    `added` has only the time that was sold, so a limit that was lowered stands in the way of nothing else.
    """
    tenant, calendar, shared = added[0].tenant, state[Calendar], _shared_devices(actual)
    # Untrusted hosts are shared apart, or what they claim would let one tenant book all that the others can use.
    trusted = {device for device in shared if actual.is_trusted(actual.by_id[device].device.node)}
    shared = shared - trusted if trusted.isdisjoint(added[0].devices) else trusted
    held = cast(Collection[Booking], calendar.of_tenant[tenant].claims.values())
    most = limits_of(state, tenant).gpus_at_once
    if most is not None and most < len(calendar.timelines) and (at := _first_beyond(most, _uses(held), added)):
        problem = f"{tenant} may have {most} GPUs at once, and would have more at {format_time(at)}"
        raise Conflict("limit_exceeded", limit_refusal(state, "gpus_at_once", problem, tenant))
    if shared.isdisjoint(added[0].devices):
        return
    if most is None and any(other.name != tenant and not other.archived_at for other in state[TENANTS].values()):
        most = _half(len(shared))
        if problem := _beyond_share(most, _uses(held, shared), added):
            message = (
                f"{tenant} shares the GPUs with other tenants, so it {problem}. "
                f"The operator can allow more with `slotbook tenant set {tenant} gpus_at_once=N`."
            )
            raise Conflict("limit_exceeded", message)
    if member := caller.only_member:
        own = _uses((booking for booking in held if booking.member == member), shared)
        if problem := _beyond_share(_half(min(len(shared), most or len(shared))), own, added):
            message = f"{member} shares the GPUs with the rest of {tenant}, and so {problem}. An admin can book more."
            raise Conflict("limit_exceeded", message)


def _half(devices: int) -> int:
    return max(1, devices // 2)


def _beyond_share(share: int, uses: Sequence[_Use], added: Sequence[Booking]) -> str:
    """Says how these uses go beyond a share of devices, if they do. One replica may be booked however large it is."""
    most = share if added[0].bare else max(share, len(added[0].devices))
    if at := _first_beyond(most, uses, added):
        return f"may have {most} at once, and would have more at {format_time(at)}"
    hours = sum(((use.end - use.start) * use.devices for use in uses), timedelta(0)) / timedelta(hours=1)
    if hours > share * _SHARE_HOURS:
        return f"may have {share * _SHARE_HOURS} GPU-hours in bookings that have not ended, and would have {hours:.6g}"
    return ""


def _shared_devices(actual: ActualState) -> set[str]:
    """Returns the GPUs that are for sale, or the CPUs if there are none. A provider is not among them."""
    bookable = [status.device for status in actual.devices if status.device.bookable]
    return {device.id for device in bookable if device.kind != "cpu"} or {device.id for device in bookable}


def _uses(bookings: Iterable[Booking], among: Set[str] | None = None) -> list[_Use]:
    """Returns how many devices the bookings have at each time, in order. With `among`, only those devices count."""
    edges = sorted(
        (at, change, device)
        for booking in bookings
        for at, change in ((booking.start, 1), (booking.end, -1))
        for device in booking.devices
        if among is None or device in among
    )
    uses, in_use = [], Counter[str]()
    for (at, change, device), (until, _, _) in pairwise(edges):
        in_use[device] += change
        if not in_use[device]:
            del in_use[device]
        if at < until and in_use:
            uses.append(_Use(at, until, len(in_use)))
    return uses


def _first_beyond(most: int, uses: Iterable[_Use], added: Sequence[Booking]) -> datetime | None:
    """Returns the first time within the added bookings at which more than `most` devices are in use."""
    beyond = (use for use in uses if use.devices > most)
    return next((max(u.start, b.start) for u in beyond for b in added if u.start < b.end and b.start < u.end), None)
