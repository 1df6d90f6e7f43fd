"""Defines the heartbeat that each gateway sends the ledger, and the ledger's reply.

A heartbeat ships usage, asks for leases on balances and budgets, and reports the load on the gateway's replicas. A
gateway sends one at a time, and each states all that it holds. So leases need not be stored, and a lost reply loses
nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from cluster.protocol.callers import QuotaKey
from cluster.protocol.reconcile import ReplicaLoad
from cluster.protocol.records import FingerprintRecorded, HostCheckFailed, ProfileMeasured, UsageShipped
from cluster.protocol.snapshot import SnapshotVersion

VerificationRecord = FingerprintRecorded | ProfileMeasured | HostCheckFailed
"""Something that a gateway has measured on a replica, for the ledger to store."""
LEASE_S = 60
"""A gateway may work from its snapshot and its leases for this many seconds without reaching the ledger."""


class SlotCapacity(NamedTuple):
    """The free slots on one gateway's replicas, either for a model's spot requests or under one booking."""

    free: int
    """The number of free slots. When requests are waiting it is negative, by the slots that they wait for."""
    slots: int
    overflow: int = 0
    """The further slots that are free on overflow-only providers, or are lent by idle bookings."""

    @property
    def fullness(self) -> float:
        return 1 - self.free / max(self.slots, 1)


HeldSlots = Mapping[str, Mapping[str | None, int]]
"""Maps replicas to the slots in use under each of their bookings, with those of spot work under None."""


def gateway_name(node: str, number: int) -> str:
    """A node's first gateway has the node's name, and the others stand beside it as if they were nodes."""
    return f"{node}+{number}" if number else node


def node_of_gateway(name: str) -> str:
    return name.partition("+")[0]


@dataclass(frozen=True)
class Peer:
    """A gateway as the other gateways know it, so that they can send it requests for its replicas."""

    gateway: str
    node: str
    url: str
    capacities: Mapping[str, SlotCapacity] = field(default_factory=dict)
    new_conversations: tuple[tuple[str, int], ...] = ()
    """These models' conversations run here in place of the node that gateways would choose, so their prefix is here."""
    overdue: bool = False
    """The ledger has not heard from the gateway lately. It may be dead, or still be serving within its leases."""
    retired_from: str | None = None
    """The gateway has left this node to a successor, and `node` is a name of its own. It only finishes its streams."""
    held: HeldSlots = field(default_factory=dict)
    """A retired gateway's streams still use these slots, which its successor must not grant."""
    siblings: tuple[str, ...] | None = None
    """The names of the node's other gateways. With None, the gateway does not know that a node can have several."""
    devices: tuple[str, ...] = ()
    """Of its node's several gateways, this one schedules the engines on these devices."""


@dataclass(frozen=True)
class Heartbeat:
    """A gateway's whole state, as far as the ledger needs to know it."""

    gateway: str
    version: SnapshotVersion | None = None
    """The gateway is working from the snapshot of this version."""
    number: int = 0
    """Numbers the gateway's heartbeats, so that the ledger can recognise one that arrives late."""
    node: str | None = None
    peer: Peer | None = None
    usage: UsageShipped | None = None
    verification_records: tuple[VerificationRecord, ...] = ()
    leased: Mapping[QuotaKey, int] = field(default_factory=dict)
    """For each balance and budget, the gateway holds or has spent this many nanos that are not yet recorded."""
    unspent: Mapping[QuotaKey, int] = field(default_factory=dict)
    """The part of `leased` that has not been spent, and may yet be given back."""
    wanted: Mapping[QuotaKey, int] = field(default_factory=dict)
    """The gateway asks to lease this many more nanos."""
    loads: Mapping[str, ReplicaLoad] = field(default_factory=dict)
    """Maps the id of each replica that the gateway schedules to its load."""
    waiting_s: Mapping[str, float] = field(default_factory=dict)
    """Maps each model to how long its oldest spot request has waited for a slot."""
    provider_faults: Mapping[str, str] = field(default_factory=dict)
    unfinished: int = 0
    """Counts the requests in flight and the runs whose usage has not been shipped."""
    ready: bool = False
    faults: tuple[str, ...] = ()
    """Messages that say what is wrong with the gateway itself, or with its journal."""
    provider_contexts: Mapping[tuple[str, str], int] = field(default_factory=dict)
    """Maps a provider's `address` to the context that it reports."""
    batch_backlog_s: Mapping[str, float] = field(default_factory=dict)
    """Maps each model that has batch work to how long some of that has waited for slots, without a break."""
    opted_in_waiting_s: Mapping[str, float] = field(default_factory=dict)
    opted_in_backlog_s: Mapping[str, float] = field(default_factory=dict)
    """These two are like `waiting_s` and `batch_backlog_s`, but only of work that may go to untrusted hosts."""


class HeartbeatReply(NamedTuple):
    """The ledger's answer to a heartbeat."""

    recorded: bool
    """The heartbeat's usage and verification records have been stored, so the gateway may forget them."""
    granted: Mapping[QuotaKey, int]
    """The gateway may add this many nanos to its leases."""
    is_stalled: bool = False
    """The ledger grants nothing, because it cannot write or has yet to hear what other gateways hold."""
    peers: Mapping[str, Peer] | None = None
    """Maps each node to its gateway. It is None until the ledger has heard from them all."""
    now: datetime | None = None
    """The ledger's time, which the gateway's clock follows."""
    elsewhere: Mapping[QuotaKey, int] = {}
    """For each quota that was wanted, other gateways hold this many nanos that they have not spent."""
