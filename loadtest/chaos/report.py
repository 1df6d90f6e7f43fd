"""Faults survived, requests failed and recovery times, by kind."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from loadtest.chaos.heard import Heard
from loadtest.chaos.plan import WEIGHTS
from loadtest.tables import print_table


@dataclass
class Outcome:
    kind: str
    began: float
    ended: float = 0
    """When all was well again, or the harness gave up."""
    recovery_s: float | None = None
    """From the end of the fault until its probe passed."""
    whole_s: float | None = None
    """Until every node, device, engine, gateway and booking was well too."""


def blame(outcomes: Sequence[Outcome], at: float) -> int | None:
    """The fault under way then, or else the next: a request may be struck after it was sent."""
    return next((number for number, outcome in enumerate(outcomes) if at <= outcome.ended), None)


def print_report(outcomes: Sequence[Outcome], heard: Heard) -> None:
    fatal = {blame(outcomes, finding.at) for finding in heard.findings}
    sent = Counter(blame(outcomes, request.sent) for request in heard.requests)
    failed = Counter(blame(outcomes, request.sent) for request in heard.requests if request.failure)

    def row(name: str, numbers: Sequence[int]) -> list[str]:
        return [
            name,
            f"{len(set(numbers) - fatal)} of {len(numbers)}",
            f"{sum(failed[n] for n in numbers):,} of {sum(sent[n] for n in numbers):,}",
            _spread([outcomes[n].recovery_s for n in numbers]),
            _spread([outcomes[n].whole_s for n in numbers]),
        ]

    by_kind = {kind: [n for n, outcome in enumerate(outcomes) if outcome.kind == kind] for kind in WEIGHTS}
    print_table(
        ["fault", "survived", "requests failed", "recovery, s: median, worst", "all well, s: median, worst"],
        [*(row(kind, numbers) for kind, numbers in by_kind.items() if numbers), row("all", range(len(outcomes)))],
    )
    causes = Counter(request.failure for request in heard.requests if request.failure)
    print(
        "Requests failed with:", ", ".join(f"{cause} ({count})" for cause, count in causes.most_common()) or "nothing"
    )
    print(f"The longest took {max((request.took_s for request in heard.requests), default=0):.1f} s.")
    answered = sum(not request.failure for request in (*heard.requests, *heard.probes))
    print(
        f"Looked for in the log: {len(heard.bookings):,} bookings, {len(heard.cancellations):,} cancellations, "
        f"{len(heard.credits):,} credits and {answered:,} answered requests."
    )
    for finding in sorted(heard.findings):
        number = blame(outcomes, finding.at)
        print("At the end:" if number is None else f"Fault {number + 1}, {outcomes[number].kind}:", finding.text)


def _spread(times_s: Sequence[float | None]) -> str:
    known = [time_s for time_s in times_s if time_s is not None]
    return f"{median(known):.1f}, {max(known):.1f}" if known else "never"
