"""The ledger records each host with its terms. Only the SHA-256 of its token is ever stored."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from cluster.control.common.host_offers import HOST_OFFERS, OWNER_BLOCKS, HostOffered
from cluster.control.devices import FORMER_HOSTS, DeviceSeen
from cluster.ledger.schema import AuditedValues, Feature, Summary
from cluster.ledger.state import LedgerState, Stamped, TableSpec
from cluster.protocol.hosts import HostTerms
from cluster.protocol.records import HostCheckFailed, Stored


class HostAdded(Stored):
    type: Literal["host_added"] = "host_added"
    host: str
    id: str
    sha256: str
    trusted: bool
    share_percent: int
    is_single_use: bool = False
    gpu_type: str = ""


class HostChanged(Stored):
    """All the terms are given each time."""

    type: Literal["host_changed"] = "host_changed"
    host: str
    trusted: bool
    share_percent: int
    gpu_type: str = ""


class HostTokenSet(Stored):
    """The host's earlier token opens nothing from now on."""

    type: Literal["host_token_set"] = "host_token_set"
    host: str
    sha256: str
    is_exchange: bool = False
    """A machine has used a single-use token. The hash is of that token together with the machine's own secret."""


class HostRemoved(Stored):
    type: Literal["host_removed"] = "host_removed"
    host: str
    has_left: bool = False
    """Its owner removed it."""


class HostReinstated(Stored):
    type: Literal["host_reinstated"] = "host_reinstated"
    host: str


HostEvent = HostCheckFailed | HostReinstated | HostAdded | HostChanged | HostTokenSet | HostRemoved | HostOffered


@dataclass(frozen=True)
class Host:
    name: str
    id: str
    """A name can be added again once it is removed, but with another id."""
    sha256: str
    trusted: bool
    share_percent: int
    is_single_use: bool
    added_at: datetime
    fault: str | None = None
    gpu_type: str = ""

    @property
    def terms(self) -> HostTerms:
        return HostTerms(self.name, self.trusted, self.fault, self.gpu_type)


HOSTS = TableSpec("hosts", str, Host)
_TERMS = {"trusted", "share_percent", "gpu_type"}


def is_host(state: LedgerState, node: str) -> bool:
    """Says whether the node is a host, or was one."""
    return node in state[HOSTS] or node in state[FORMER_HOSTS]


def failures_of_hosts(state: LedgerState) -> list[str]:
    return [
        f"The host {host.name} is out of the pool. {host.fault} `slotbook host reinstate {host.name}` puts it back."
        for host in state[HOSTS].values()
        if host.fault
    ]


def _apply(state: LedgerState, event: HostEvent | DeviceSeen, at: datetime, author: str) -> None:
    hosts, name = state[HOSTS], event.node if isinstance(event, DeviceSeen) else event.host
    match event:
        case HostAdded():
            terms = event.trusted, event.share_percent, event.is_single_use
            hosts.put(name, Host(name, event.id, event.sha256, *terms, at, gpu_type=event.gpu_type))
            state[FORMER_HOSTS].put(name, None)
        case HostChanged():
            hosts.put(name, replace(hosts[name], **event.model_dump(include=_TERMS)))
        case HostCheckFailed():
            hosts.put(name, replace(hosts[name], fault=event.reason))
        case HostReinstated():
            hosts.put(name, replace(hosts[name], fault=None))
        case HostTokenSet():
            hosts.put(name, replace(hosts[name], sha256=event.sha256, is_single_use=False))
        case HostRemoved():
            hosts.put(name, None)
            state[FORMER_HOSTS].put(name, at)
            _replace_offer(state, name, None)
        case HostOffered():
            _replace_offer(state, name, Stamped(at, author, event))
        case DeviceSeen() if name not in hosts and name in state[FORMER_HOSTS]:  # A node has taken the name.
            state[FORMER_HOSTS].put(name, None)


def _replace_offer(state: LedgerState, name: str, new: Stamped[HostOffered] | None) -> None:
    old = state[HOST_OFFERS].get(name)
    for block in old.value.blocks(old.at) if old else ():
        state[OWNER_BLOCKS].put(block.id, None)
    for block in new.value.blocks(new.at) if new else ():
        state[OWNER_BLOCKS].put(block.id, block)
    state[HOST_OFFERS].put(name, new)


def _summarize(event: HostEvent, *_: object) -> Summary:
    name = event.host
    match event:
        case HostAdded():
            return name, f"Added the {'trusted' if event.trusted else 'untrusted'} host {name}"
        case HostChanged():
            return name, f"Changed the host {name}"
        case HostCheckFailed():
            return name, f"Took the host {name} out of the pool. {event.reason}"
        case HostReinstated():
            return name, f"Reinstated the host {name}"
        case HostTokenSet() if event.is_exchange:
            return name, f"Bound the token of the host {name} to the machine that used it"
        case HostTokenSet():
            return name, f"Replaced the token of the host {name}"
        case HostRemoved():
            return name, f"Removed the host {name}{', which its owner took away' * event.has_left}"
        case HostOffered():
            offered, when = len(event.devices) - len(event.withheld), event.hours or "at all hours"
            return name, f"Noted that the host {name} offers {offered} of its {len(event.devices)} devices, {when}"


def _audited_values(event: HostEvent) -> AuditedValues | None:
    if not isinstance(event, HostAdded | HostChanged):
        return None
    return AuditedValues(f"host {event.host}", event.model_dump(include=_TERMS))


FEATURE = Feature(
    HostEvent,
    _apply,
    [HOSTS, HOST_OFFERS, OWNER_BLOCKS],
    _summarize,
    audited_values=_audited_values,
    also_applies=DeviceSeen,
)
