"""Keeps the calendar in step with what hosts' owners offer."""

from datetime import datetime, timedelta

from cluster.control.common.host_offers import HOST_OFFERS, HOURS_AHEAD, HostOffered
from cluster.control.common.indexes import grouped
from cluster.control.hosts.records import HOSTS
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import NEVER
from cluster.protocol.host_offer import HostOffer

_RENEWED_EVERY = timedelta(days=1)
_AT_MOST_EVERY = timedelta(seconds=5)
"""A host could otherwise fill the log. A change that withholds more devices is never delayed."""


def record_offers(state: LedgerState, actual: ActualState, now: datetime) -> Events:
    """Records the offers of connected hosts that have changed, and extends their hours as time passes."""
    devices_seen = actual.devices if actual.tunnels else ()
    connected = (s.device for s in devices_seen if s.device.node in actual.tunnels and s.state != "unreachable")
    for name, devices in grouped((device.node, device.id) for device in connected).items():
        offer, stamp = actual.offers[name], state[HOST_OFFERS].get(name)
        withheld = tuple(device for device in devices if not offer.takes_work_on(device))
        if name not in state[HOSTS] or not (stamp or withheld or offer.hours):
            continue
        if stamp:
            earlier, age = stamp.value, now - stamp.at
            if (earlier.devices, earlier.withheld, earlier.hours) == (tuple(devices), withheld, offer.hours):
                if not offer.hours or age < _RENEWED_EVERY:
                    continue
            elif age < _AT_MOST_EVERY and set(withheld) <= set(earlier.withheld):
                continue
        yield HostOffered(
            host=name, devices=tuple(devices), withheld=withheld, hours=offer.hours, closed=_closed(offer, now)
        )


def _closed(offer: HostOffer, now: datetime) -> tuple[tuple[datetime, datetime], ...]:
    if not (closed := offer.closed_between(now, horizon := now + HOURS_AHEAD)):
        return ()
    return (*closed[:-1], (closed[-1][0], NEVER)) if closed[-1][1] == horizon else (*closed, (horizon, NEVER))
