"""Lists the ways to sell a number of bare GPUs, or explains why there is none."""

from bisect import bisect_left
from itertools import accumulate

from cluster.booking.offers import Offer, OfferCatalog
from cluster.booking.pricing import matches_device_type
from cluster.common.errors import Conflict, Invalid, Refusal, Unavailable


def bare_offers(catalog: OfferCatalog, gpus: int, max_nodes: int | None, gpu_type: str | None) -> list[Offer]:
    """Returns the offers on the fewest nodes first, and among those the cheapest.

    Each type has one on as few nodes as could ever hold the GPUs, and one on as many as the tenant allows.
    """
    offers, most = list[Offer](), min(max_nodes or gpus, gpus)
    for name, nodes in catalog.bookable.gpus_by_type.items():
        fewest = 1 + bisect_left(list(accumulate(sorted(map(len, nodes), reverse=True))), gpus)
        if matches_device_type(gpu_type or "", name) and fewest <= most:
            offers += filter(None, (catalog.bare_offer(name, gpus, count) for count in {fewest, most}))
    if not offers:
        raise _refusal(catalog, gpus, most, gpu_type)
    return sorted(offers, key=lambda offer: (offer.max_nodes, offer.gpu_hour_nanos))


def _refusal(catalog: OfferCatalog, gpus: int, max_nodes: int, gpu_type: str | None) -> Refusal:
    by_type: dict[str, dict[str, int]] = {}
    for device in (status.device for status in catalog.bookable.actual.devices):
        if device.bookable and device.kind != "cpu" and device.node not in catalog.bookable.actual.hosts:
            nodes = by_type.setdefault(device.type, {})
            nodes[device.node] = nodes.get(device.node, 0) + 1
    if not by_type:
        hosts = " Those of hosts are not lent bare." if catalog.bookable.actual.hosts else ""
        return Invalid("not_bookable", f"A bare booking needs GPUs, and Slotbook sees none here.{hosts}", param="gpus")
    if not (matching := [nodes for name, nodes in by_type.items() if matches_device_type(gpu_type or "", name)]):
        message = f"There is no {gpu_type!r}. The GPUs here are: {', '.join(sorted(by_type))}."
        return Invalid("not_bookable", message, param="gpu_type")
    if (most := max(sum(sorted(nodes.values(), reverse=True)[:max_nodes]) for nodes in matching)) >= gpus:
        return Unavailable("no_device_in_service", f"Fewer than {gpus} such GPUs are in service now.")
    where = "" if max_nodes == gpus else " on one node" if max_nodes == 1 else f" on {max_nodes} nodes"
    message = f"A booking's GPUs are all of one type, so it can have at most {most}{where} here, not {gpus}."
    return Conflict("does_not_fit", message, param="gpus")
