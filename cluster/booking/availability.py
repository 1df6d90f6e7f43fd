"""What is free for the whole of a window, with nothing moved."""

from collections.abc import Sequence
from datetime import datetime

from cluster.booking import seats
from cluster.booking.draft import CalendarDraft, PlacementRequest
from cluster.booking.offers import Offer
from cluster.protocol.booking import Seat


def free_devices(draft: CalendarDraft, offers: Sequence[Offer], start: datetime, end: datetime) -> int:
    """For a model on several, only those that make up whole sites."""
    count = 0
    for offer in (offer for offer in offers if offer.starts_engines):
        want = PlacementRequest(offer.model, start, end, offer.lead)
        kept: set[str] = set()
        for site in draft.known_device_sets(offer) if offer.needed > 1 else ():
            kept.update(site if kept.isdisjoint(site) and not draft.conflicts(want, site) else ())
        free = (sum(d not in kept and not draft.conflicts(want, (d,)) for d in node) for node in offer.nodes)
        count += len(kept) + sum(on_node - on_node % offer.needed for on_node in free)
    return count


def fastest_seat(draft: CalendarDraft, offers: Sequence[Offer], start: datetime, end: datetime) -> float:
    """Of one stream."""
    fastest = 0.0
    for offer in offers:
        want = PlacementRequest(offer.model, start, end, offer.lead, Seat(0), offer.speeds)
        for site in draft.sites(want, offer):
            if not want.speeds or fastest >= want.speeds[0]:
                break
            blocking, sharing = draft.neighbours(want, site)
            fastest = max(fastest, 0 if blocking else seats.fastest_seat(want.speeds, sharing, start))
    return fastest
