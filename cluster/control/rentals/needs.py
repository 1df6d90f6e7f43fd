"""Lists what machines could be rented for: the needs that Ray's autoscaler follows, and the waitlist's.

No booking is sold on a machine that is still to come, since its provider may have none. It waits on the waitlist
instead, which sells it once the machine has joined.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from itertools import islice

from cluster.booking import pricing
from cluster.booking.calendar import Calendar
from cluster.booking.flavors import can_run, flavors_for
from cluster.config.rent import FlavorConfig, RentConfig
from cluster.control.common.service import ServiceContext
from cluster.control.devices import DEVICES, drained_devices
from cluster.control.keys.records import funds_left
from cluster.control.waitlist.records import WAITING, Entry, in_order
from cluster.devices.placement_map import device_groups
from cluster.protocol.callers import QuotaKey
from cluster.protocol.demand import GpuNeed, booking_needs, queue_needs
from cluster.protocol.engine_choice import devices_needed

_MOST_ENTRIES = 100
"""Only this many entries that are due are looked at, since sales wait meanwhile."""


def needs_now(context: ServiceContext, rent: RentConfig, lacking: Iterable[str], now: datetime) -> list[GpuNeed]:
    """Returns the needs of models, in the order in which they get machines. Bare GPUs are never on a host.

    An untrusted machine helps only tenants that have opted in, so `lacking` must hold only their queues.
    """
    state, actual, models = context.state, context.cluster.require_actual(), context.models
    target = context.target_state()
    backlog = target.batch_backlog_s if rent.trusted else target.opted_in_backlog_s
    coming = state[Calendar].due(now + rent.ahead)
    # A booking moves only to the type of device that it was sold.
    types = {b.id: seen.value.device_type for b in coming if (seen := state[DEVICES].get(b.devices[0]))}
    of_bookings = (
        need
        for need in booking_needs(models, coming, actual, drained_devices(state))
        if need.tenant or (need.model in models and models[need.model].written_min_replicas)
    )
    needs: dict[str, GpuNeed] = {}
    for need in (
        *(replace(need, sold_type=types.get(need.key)) for need in of_bookings),
        *islice(_of_waitlist(context, rent, now), _MOST_ENTRIES),
        *queue_needs(models, (*lacking, *_without_devices(context, backlog))),
    ):
        if need.model in models and (rent.trusted or need.is_queue or need.tenant in target.opted_in):
            needs.setdefault(need.key, need)
    return list(needs.values())


def _without_devices(context: ServiceContext, backlog: Iterable[str]) -> Iterator[str]:
    """Batches only fill idle time, so they need a machine only where no device could ever run their model."""
    actual = context.cluster.require_actual()
    for model in filter(None, map(context.models.get, backlog)):
        fitting = (device for device in actual.devices_for(model, in_service=True) if can_run(model, device, actual))
        if not (model.providers or device_groups(fitting, devices_needed(model))):
            yield model.name


def _of_waitlist(context: ServiceContext, rent: RentConfig, now: datetime) -> Iterator[GpuNeed]:
    for entry in in_order(context.state):
        request, notice = entry.terms.request, entry.terms.notice
        is_due = entry.earliest_start - notice <= now + rent.ahead
        is_hindered = (hindrance := context.waitlist.hindrance(entry.id)) and hindrance.code != "not_profiled"
        if is_due and not is_hindered and (model := context.models.get(request.model)):
            until = max(entry.earliest_start, now + notice) + request.duration
            why = f"{request.tenant} waits to book {model.name}"
            yield GpuNeed(entry.id, why, model.name, model.gpus, request.tenant, until=until)


def flavors_meeting(context: ServiceContext, rent: RentConfig, need: GpuNeed) -> list[FlavorConfig]:
    """Returns the flavors that could really meet the need, with the cheapest first."""
    flavors = flavors_for(rent, context.models[need.model], context.cluster.require_actual())
    if entry := context.state[WAITING].get(need.key):
        return [flavor for flavor in flavors if _would_book(context, entry, need, flavor)]
    return [f for f in flavors if not need.sold_type or pricing.matches_device_type(f.gpu_type, need.sold_type)]


def _would_book(context: ServiceContext, entry: Entry, need: GpuNeed, flavor: FlavorConfig) -> bool:
    """Says whether the entry takes this type of GPU, and would pay for it. A price that is not listed is not known."""
    request = entry.terms.request
    most = request.max_price_nanos or 0
    listed = None if request.seat else pricing.hour_price(context.config.prices.gpu_hour, flavor.gpu_type)
    price = most if listed is None else pricing.time_charge(need.gpus * listed, request.duration)
    left = funds_left(context.state, QuotaKey("balance", request.tenant))
    is_affordable = price <= most and (left is None or price <= left)
    return is_affordable and pricing.matches_device_type(request.gpu_type or "", flavor.gpu_type)
