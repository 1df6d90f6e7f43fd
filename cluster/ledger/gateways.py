"""What the ledger knows of the gateways. None of it is stored: each report says it all again."""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from cluster.booking.tallies import Tally, paid_from
from cluster.ledger.messages import LEASE_S, Peer, Report, Version
from cluster.reconcile.state import Load

_OVERDUE_AFTER = timedelta(seconds=1)
_LIVE_FOR = timedelta(seconds=3)
_LEASED_FOR = timedelta(seconds=LEASE_S + 10)
_LEASE_SHARE = 4
"""A lease is what was asked for and this part of the rest, so that asking is rare."""


@dataclass
class _Known:
    report: Report
    heard_at: datetime
    leased: Counter[Tally]


class Gateways:
    def __init__(self) -> None:
        self._known: dict[str, _Known] = {}
        self._replaced: deque[str] = deque(maxlen=1000)

    @property
    def nodes(self) -> set[str | None]:
        return {known.report.node for known in self._known.values()}

    def hear(self, report: Report, now: datetime) -> bool:
        """False for stale news, which changes nothing."""
        if known := self._known.get(report.gateway):
            if report.number < known.report.number:
                return False
        elif report.gateway in self._replaced:
            return False
        elif report.node:  # the last one there is dead, and this one has its journal, and so all that it spent
            for name in [name for name, known in self._known.items() if known.report.node == report.node]:
                self._replaced.append(name)
                del self._known[name]
        self._known[report.gateway] = _Known(report, now, Counter(report.leased))
        return True

    def expire(self, now: datetime) -> None:
        self._known = {name: known for name, known in self._known.items() if now - known.heard_at < _LEASED_FOR}

    def booked(self, report: Report) -> None:
        """The report's usage is in the books now, so it is no longer part of a lease."""
        if (known := self._known.get(report.gateway)) and known.report is report:
            known.leased -= paid_from(report.usage.runs if report.usage else ())

    def leased(self, tally: Tally, *, besides: str | None = None) -> int:
        return sum(known.leased[tally] for name, known in self._known.items() if name != besides)

    def grant(self, gateway: str, tally: Tally, wanted: int, left: int, *, sparingly: bool) -> int:
        if gateway not in self._known:
            return 0
        free = max(0, left - self.leased(tally))
        granted = min(free, wanted if sparingly else wanted + free // _LEASE_SHARE)
        self._known[gateway].leased[tally] += granted
        return granted

    def live(self, now: datetime) -> list[Report]:
        return [known.report for known in self._known.values() if now - known.heard_at < _LIVE_FOR]

    def peers(self, now: datetime) -> dict[str, Peer]:
        return {report.peer.node: report.peer for report in self.live(now) if report.peer and report.version}

    def all_know(self, version: Version, now: datetime, *, besides: str | None = None) -> bool:
        reports = (report for report in self.live(now) if report.gateway != besides)
        return all(report.version is None or report.version.covers(version) for report in reports)

    def loads(self, now: datetime) -> Mapping[str, Load]:
        """Of a gateway that is overdue, nothing is known to have been served since it last reported."""
        loads: dict[str, Load] = {}
        for known in reversed(self._known.values()):
            if (age := now - known.heard_at) < _OVERDUE_AFTER:
                loads |= known.report.loads
            elif age < _LIVE_FOR:
                reported = known.report.loads.items()
                loads |= {name: replace(load, silent_s=load.silent_s + age.total_seconds()) for name, load in reported}
        return loads

    def provider_faults(self, now: datetime) -> dict[str, str]:
        return {replica: fault for report in self.live(now) for replica, fault in report.provider_faults.items()}

    def waiting_s(self, now: datetime) -> Mapping[str, float]:
        longest: dict[str, float] = {}
        for report in self.live(now):
            for model, waited_s in report.waiting_s.items():
                longest[model] = max(waited_s, longest.get(model, 0))
        return longest
