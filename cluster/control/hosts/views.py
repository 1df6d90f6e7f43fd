"""The views show the operator each host's terms, whether it is connected, and what its owner offers."""

from collections.abc import Mapping
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from cluster.control.common.indexes import grouped
from cluster.control.devices import DEVICES, DRAINS, DeviceSeen
from cluster.control.hosts.records import HOSTS, Host
from cluster.ledger.state import LedgerState
from cluster.protocol.actual_state import ActualState
from cluster.protocol.engines import DeviceState
from cluster.protocol.host_offer import HostOffer
from cluster.protocol.snapshot import Route

HostState = Literal["new", "connected", "paused", "leaving", "unreachable", "lost"]
BestCheck = Literal["hidden_checks", "model_check", "none"]


class HostDevice(BaseModel):
    id: str
    type: str
    bookable: bool
    state: DeviceState
    offered: bool = Field(description="Whether its owner offers it")


class HostView(BaseModel):
    name: str
    trusted: bool = Field(description="Whether it may serve every tenant, and not only those that have opted in")
    share_percent: int = Field(description="It earns this share of what its devices are paid")
    gpu_type: str = Field(description="While it is untrusted, its GPUs are priced no higher than this type")
    state: HostState = Field(
        description="`new` until it first joins, and `lost` once its bookings no longer wait for it"
    )
    fault: str | None = Field(description="The check that it failed, which keeps it out of the pool")
    drained: bool = Field(description="The operator has taken it off sale")
    gateway: str | None = Field(description="The node at which its tunnel ends")
    devices: list[HostDevice]
    engines: list[str]
    checks: dict[str, BestCheck] = Field(description="While it is untrusted, the best check of each model that it runs")
    hours: str | None = Field(description="When its owner offers it; null for always, or while it is lost")
    allows: list[str] = Field(description="What its owner allows beyond Slotbook's own engines and flags")
    added_at: datetime


class HostWithToken(HostView):
    token: str | None = Field(description="It is shown only once, so a repeated request gets null")


def host_views(
    state: LedgerState, actual: ActualState, routes: Mapping[str, Route] = {}, only: str | None = None
) -> list[HostView]:
    seen = grouped((stamp.value.node, stamp.value) for stamp in state[DEVICES].values())
    checks, names = _best_checks(routes), [only] if only else sorted(state[HOSTS])
    return [_host(state, state[HOSTS][name], actual, seen[name], checks.get(name, {})) for name in names]


def _best_checks(routes: Mapping[str, Route]) -> dict[str, dict[str, BestCheck]]:
    found: dict[str, dict[str, BestCheck]] = {}
    for name, route in routes.items():
        for replica in route.replicas:
            if replica.host and replica.is_untrusted and (spec := replica.verification):
                can_judge = spec.references and route.task == "generate"
                best: BestCheck = "hidden_checks" if can_judge else "model_check" if spec.fingerprint else "none"
                found.setdefault(replica.host.name, {})[name] = best
    return found


def _host(
    state: LedgerState, host: Host, actual: ActualState, seen: list[DeviceSeen], checks: dict[str, BestCheck]
) -> HostView:
    name, offer = host.name, actual.offers.get(host.name) or HostOffer()
    statuses = [actual.by_id[one.device] for one in seen if one.device in actual.by_id]
    devices = [
        HostDevice(
            id=s.device.id,
            type=s.device.type,
            bookable=s.device.bookable,
            state=s.state,
            offered=offer.offers(s.device.id),
        )
        for s in statuses
    ]
    return HostView(
        **vars(host),
        state=host_state(name, actual, has_joined=bool(seen)),
        drained=name in state[DRAINS],
        gateway=actual.tunnels.get(name),
        devices=devices or [_gone(one) for one in seen],
        engines=[engine.spec.id for status in statuses for engine in status.engines],
        checks=checks,
        hours=str(offer.hours) if offer.hours else None,
        allows=sorted(offer.allows),
    )


def _gone(seen: DeviceSeen) -> HostDevice:
    return HostDevice(id=seen.device, type=seen.device_type, bookable=seen.bookable, state="lost", offered=False)


def host_state(name: str, actual: ActualState, *, has_joined: bool) -> HostState:
    if name not in actual.tunnels:
        return "new" if not has_joined else "lost" if name in actual.lost_hosts else "unreachable"
    offered = actual.offers[name].state
    return "connected" if offered == "offering" else offered
