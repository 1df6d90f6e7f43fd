"""What the ledger knows of the gateways. None of it is stored: each report says it all again."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from cluster.booking.usage import debits_of_runs
from cluster.protocol.callers import QuotaKey
from cluster.protocol.heartbeat import LEASE_S, Heartbeat, Peer
from cluster.protocol.reconcile import ReplicaLoad
from cluster.protocol.snapshot import SnapshotVersion

_OVERDUE_AFTER = timedelta(seconds=1)
_LIVE_FOR = timedelta(seconds=3)
_LEASED_FOR = timedelta(seconds=LEASE_S + 10)
_LEASE_SHARE = 4
"""A lease is what was asked for and this part of the rest, so that asking is rare."""


@dataclass
class _Known:
    report: Heartbeat
    heard_at: datetime
    leased: Counter[QuotaKey]
    unspent: Counter[QuotaKey]


class Gateways:
    def __init__(
        self, epoch: str, toward_makers: Callable[[Counter[QuotaKey]], Counter[QuotaKey]] = lambda _: Counter()
    ) -> None:
        self._toward_makers = toward_makers
        self.epoch = epoch
        """That of this ledger's snapshots."""
        self._known: dict[str, _Known] = {}
        self._on_node: dict[str | None, set[str]] = {}
        self.handovers = 0
        """Rises when a node seems to have two gateways. Only the one that lives can report the next snapshot."""

    @property
    def nodes(self) -> set[str | None]:
        """Whose leases are known. A report from before this ledger's time may lack what the last one granted."""
        return {known.report.node for known in self._known.values() if self._recency(known.report) > 0}

    def hear(self, report: Heartbeat, now: datetime) -> bool:
        """False for stale or repeated news, which changes nothing."""
        known = self._known.get(report.gateway)
        if known and known.report.number and report.number <= known.report.number:
            return False
        if report.node and not self._succeed(report, is_new=not known):
            return False
        leased, unspent = Counter(report.leased), Counter(report.unspent)
        leased += self._toward_makers(leased - unspent)  # a journal knows only the key that spent
        self._known[report.gateway] = _Known(report, now, leased, unspent)
        return True

    def expire(self, now: datetime) -> None:
        self._known = {name: known for name, known in self._known.items() if now - known.heard_at < _LEASED_FOR}

    def booked(self, report: Heartbeat) -> None:
        """The report's usage is in the books now, so it is no longer part of a lease."""
        if (known := self._known.get(report.gateway)) and known.report is report:
            paid = debits_of_runs(report.usage.runs if report.usage else ())
            known.leased -= paid + self._toward_makers(paid)

    def leased(self, tally: QuotaKey, *, besides: str | None = None) -> int:
        return sum(known.leased[tally] for name, known in self._known.items() if name != besides)

    def unspent(self, tally: QuotaKey, *, besides: str) -> int:
        return sum(known.unspent[tally] for name, known in self._known.items() if name != besides)

    def grant(self, gateway: str, tally: QuotaKey, wanted: int, left: int, *, sparingly: bool) -> int:
        if gateway not in self._known:
            return 0
        free = max(0, left - self.leased(tally))
        granted = min(free, wanted if sparingly else wanted + free // _LEASE_SHARE)
        self._known[gateway].leased[tally] += granted
        self._known[gateway].unspent[tally] += granted
        return granted

    def live(self, now: datetime) -> list[Heartbeat]:
        return [known.report for known in self._known.values() if now - known.heard_at < _LIVE_FOR]

    def peers(self, now: datetime, nodes_in_use: Collection[str]) -> dict[str, Peer]:
        """One that is overdue stays among them while its lease lasts, since the others may still reach it."""
        found: dict[str, Peer] = {}
        for known in sorted(self._known.values(), key=lambda known: known.heard_at):
            if (peer := known.report.peer) and known.report.version:
                if (age := now - known.heard_at) < _LIVE_FOR:
                    found[peer.node] = peer
                elif age.total_seconds() < LEASE_S and peer.node in nodes_in_use:
                    found[peer.node] = replace(peer, overdue=True)
        return found

    def all_know(self, version: SnapshotVersion, now: datetime, *, besides: str | None = None) -> bool:
        reports = (report for report in self.live(now) if report.gateway != besides)
        return all(report.version is None or report.version.covers(version) for report in reports)

    def loads(self, now: datetime) -> Mapping[str, ReplicaLoad]:
        """Of a gateway that is overdue, nothing is known to have been served since it last reported."""
        loads: dict[str, ReplicaLoad] = {}
        for known in reversed(self._known.values()):
            if (age := now - known.heard_at) < _OVERDUE_AFTER:
                loads |= known.report.loads
            elif age < _LIVE_FOR:
                reported = known.report.loads.items()
                loads |= {name: replace(load, silent_s=load.silent_s + age.total_seconds()) for name, load in reported}
        return loads

    def provider_faults(self, now: datetime) -> dict[str, str]:
        return {replica: fault for report in self.live(now) for replica, fault in report.provider_faults.items()}

    def faults(self, now: datetime) -> list[str]:
        return [fault for report in self.live(now) for fault in report.faults]

    def waiting_s(self, now: datetime) -> Mapping[str, float]:
        longest: dict[str, float] = {}
        for report in self.live(now):
            for model, waited_s in report.waiting_s.items():
                longest[model] = max(waited_s, longest.get(model, 0))
        return longest

    def _succeed(self, report: Heartbeat, *, is_new: bool) -> bool:
        """A node has one gateway at a time, so one that has seen a later snapshot than another came after it.

        The order in which reports arrive proves nothing: that of a dead gateway may come last.
        """
        names = self._on_node.get(report.node, set()) - {report.gateway}
        rivals = [self._known[name].report for name in names if name in self._known]
        if report.version and any(self._recency(rival) > self._recency(report) for rival in rivals):
            return False
        for rival in rivals:  # if it is dead, this one has its journal, and so all that it spent
            if rival.version and self._recency(rival) < self._recency(report):
                del self._known[rival.gateway]
        self._on_node[report.node] = {report.gateway, *(rival.gateway for rival in rivals)}
        self.handovers += bool(rivals) and is_new
        return True

    def _recency(self, report: Heartbeat) -> int:
        return report.version.number if report.version and report.version.epoch == self.epoch else 0
