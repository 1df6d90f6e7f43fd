"""Keeps the usage of batches' answers until the ledger has it. It goes there with them, and not by the journal."""

from collections import Counter
from collections.abc import Iterable

from cluster.booking.usage import debits_of_runs
from cluster.protocol.callers import QuotaKey
from cluster.protocol.records import UsageRecord


class BatchUsage:
    def __init__(self) -> None:
        self.runs: dict[str, UsageRecord] = {}
        self.charges: Counter[QuotaKey] = Counter()
        """Heartbeats claim what the runs have spent, so that the ledger leases it to nobody else."""

    def add(self, run: UsageRecord) -> None:
        self.runs[run.id] = run
        self.charges.update(debits_of_runs([run]))

    def release(self, ids: Iterable[str]) -> None:
        """Forgets runs that the ledger has recorded, or whose answers were thrown away and so cost nothing."""
        self.charges -= debits_of_runs([run for name in ids if (run := self.runs.pop(name, None))])
