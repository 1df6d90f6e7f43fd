"""These views show what only a bare booking has: its terms, where its devices are, and its warnings."""

from datetime import datetime

from pydantic import BaseModel, Field

from cluster.common.units import format_duration, format_time
from cluster.control.common.indexes import ObservedIndex, grouped
from cluster.control.devices import DEVICES
from cluster.ledger.state import LedgerState
from cluster.protocol.booking import Booking

OCCUPIED = "A program that Slotbook did not start uses its GPUs, and no equal ones are free."


class NodeDevices(BaseModel):
    node: str
    devices: list[str]
    cuda_visible_devices: str = Field(description="The value for `CUDA_VISIBLE_DEVICES` on that node")


class BareTermsView(BaseModel):
    gpus: int
    max_nodes: int = Field(description="Its GPUs are on at most this many nodes")
    grace_s: float = Field(description="Its processes must have ended this long after its end")
    notice_s: float = Field(description="How long before its end, or its release, the warning comes")
    release_idle_after_s: float | None = Field(description="Idle for this long, it is warned and then released")


class BareView(BareTermsView):
    nodes: list[NodeDevices] = Field(description="They may change until it is active, and never after")
    release_at: datetime | None = Field(description="It ends then, unless its GPUs are used")
    warning: str | None = Field(description="That it ends soon, or will be released")


def bare_terms_view(booking: Booking) -> BareTermsView | None:
    if not (terms := booking.bare):
        return None
    return BareTermsView(
        gpus=len(booking.devices),
        max_nodes=terms.nodes,
        grace_s=terms.grace.total_seconds(),
        notice_s=terms.notice.total_seconds(),
        release_idle_after_s=terms.idle_after and terms.idle_after.total_seconds(),
    )


def bare_view(state: LedgerState, booking: Booking, now: datetime) -> BareView | None:
    if not (terms := bare_terms_view(booking)):
        return None
    seen = state[DEVICES]
    nodes = grouped((seen[device].value.node, device) for device in booking.devices if device in seen)
    return BareView(
        **dict(terms),
        nodes=[NodeDevices(node=n, devices=ids, cuda_visible_devices=",".join(ids)) for n, ids in nodes.items()],
        release_at=booking.release_at if booking.is_live else None,
        warning=_warning(booking, now),
    )


def waiting_for_devices(booking: Booking, index: ObservedIndex, now: datetime) -> str:
    """Says what a bare booking waits for while its devices are in service."""
    if index.actual.occupied.intersection(booking.devices):
        return OCCUPIED
    if booking.state == "verifying" and now < booking.start:
        return f"Its GPUs are free, and it starts at {format_time(booking.start)}."
    return "Other work is leaving its GPUs."


def _warning(booking: Booking, now: datetime) -> str | None:
    if not (booking.bare and booking.is_active):
        return None
    if booking.release_at:
        return f"Its GPUs are idle, so it will be released at {format_time(booking.release_at)} unless they are used."
    if now >= booking.end - booking.bare.notice:
        grace = format_duration(booking.bare.grace)
        return f"It ends at {format_time(booking.end)}, and its processes must stop within {grace} of that."
    return None
