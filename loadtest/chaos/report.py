"""Prints the faults that were survived, the requests that failed and the recovery times, by kind of fault."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from loadtest.chaos.history import History
from loadtest.chaos.plan import WEIGHTS
from loadtest.tables import print_table


@dataclass
class FaultOutcome:
    """How one fault went. Its times are None if Slotbook did not recover."""

    kind: str
    began: float
    ended: float = 0
    """The time at which all was healthy again, or at which the run gave up."""
    recovery_s: float | None = None
    """The seconds from the end of the fault until its probe passed."""
    healthy_s: float | None = None
    """The seconds until every node, device, engine, gateway and booking was healthy too."""


def blame(outcomes: Sequence[FaultOutcome], at: float) -> int | None:
    """Returns the index of the fault under way at a time, or else of the next, which may hit a request sent earlier."""
    return next((number for number, outcome in enumerate(outcomes) if at <= outcome.ended), None)


def print_report(outcomes: Sequence[FaultOutcome], history: History) -> None:
    fatal = {blame(outcomes, finding.at) for finding in history.findings}
    sent = Counter(blame(outcomes, request.sent) for request in history.requests)
    failed = Counter(blame(outcomes, request.sent) for request in history.requests if request.failure)

    def row(name: str, numbers: Sequence[int]) -> list[str]:
        return [
            name,
            f"{len(set(numbers) - fatal)} of {len(numbers)}",
            f"{sum(failed[n] for n in numbers):,} of {sum(sent[n] for n in numbers):,}",
            _spread([outcomes[n].recovery_s for n in numbers]),
            _spread([outcomes[n].healthy_s for n in numbers]),
        ]

    by_kind = {kind: [n for n, outcome in enumerate(outcomes) if outcome.kind == kind] for kind in WEIGHTS}
    print_table(
        ["fault", "survived", "requests failed", "recovery, s: median, worst", "all well, s: median, worst"],
        [*(row(kind, numbers) for kind, numbers in by_kind.items() if numbers), row("all", range(len(outcomes)))],
    )
    causes = Counter(request.failure for request in history.requests if request.failure)
    print(
        "Requests failed with:", ", ".join(f"{cause} ({count})" for cause, count in causes.most_common()) or "nothing"
    )
    print(f"The longest took {max((request.took_s for request in history.requests), default=0):.1f} s.")
    answered = sum(not request.failure for request in (*history.requests, *history.probes))
    print(
        f"Looked for in the log: {len(history.bookings):,} bookings, {len(history.cancellations):,} cancellations, "
        f"{len(history.credits):,} credits and {answered:,} answered requests."
    )
    for finding in sorted(history.findings):
        number = blame(outcomes, finding.at)
        print("At the end:" if number is None else f"Fault {number + 1}, {outcomes[number].kind}:", finding.text)


def _spread(times_s: Sequence[float | None]) -> str:
    known = [time_s for time_s in times_s if time_s is not None]
    return f"{median(known):.1f}, {max(known):.1f}" if known else "never"
