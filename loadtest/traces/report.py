"""Prints the tables of results."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from loadtest.scoring import StreamResult, percentile
from loadtest.tables import print_table
from loadtest.traces.engines import EngineChoice
from loadtest.traces.outcome import Outcome, SeatRequest, share
from loadtest.traces.references import ConstantLimit, References
from loadtest.traces.workloads import Workload


@dataclass(frozen=True)
class Row:
    """One replay through Slotbook, or those of several seeds together."""

    workload: Workload
    choice: EngineChoice
    seeds: Sequence[int]
    outcome: Outcome
    references: References

    @property
    def label(self) -> dict[str, str]:
        names = {"trace": self.workload.name, "shape": self.choice.shape, "as": self.choice.mode}
        return names | {"seed": " ".join(map(str, self.seeds))}

    def best_limit(self, kept_share: float) -> ConstantLimit | None:
        return self.references.best_limit(self.choice, self.seeds, self.outcome.seats, kept_share)


def print_rows(title: str, rows: Iterable[dict[str, str]]) -> None:
    """Prints a table. A column is left empty in the rows that lack it."""
    if found := list(rows):
        heading = max((list(row) for row in found), key=len)
        print(f"\n{title}\n")
        print_table(heading, [[row.get(name, "") for name in heading] for row in found])


def seat_cells(row: Row) -> dict[str, str]:
    requests = row.outcome.requests
    within = [request for request in requests if request.is_within_terms]
    return row.label | {
        "seats sold": str(row.outcome.seats),
        "requests": str(len(requests)),
        "kept the rate": _percent(requests, lambda request: request.kept_rate),
        "on the seat": _percent(requests, lambda request: request.is_on_seat),
        "overflowed": _counted(request.result.overflow for request in requests),
        "failed": _counted(request.result.error for request in requests),
        "promised, s": f"{max(request.promised_s or 0 for request in requests):g}" if requests else "",
        "in time": _percent(within, lambda request: request.began_in_time),
        "first token p95, s": _waits([request.result for request in requests], 95),
        "output/s": f"{row.outcome.output_per_s:.0f}",
        "input/s": f"{row.outcome.input_per_s:.0f}",
        "spot's wait p50, p95, s": _waits(row.outcome.spot, 50, 95),
        "spot failed": f"{_counted(result.error for result in row.outcome.spot)} of {len(row.outcome.spot)}",
    }


def bare_cells(row: Row, spot_streams: int, bare: Outcome) -> dict[str, str]:
    """Compares a row with one run of the same clients on the bare engine."""
    return row.label | {
        "spot streams": str(spot_streams),
        "requests": str(len(bare.requests)),
        "kept the rate": _percent(bare.requests, lambda request: request.kept_rate),
        "first token p95, s": _waits([request.result for request in bare.requests], 95),
        "output/s": f"{bare.output_per_s:.0f}",
        "input/s": f"{bare.input_per_s:.0f}",
        "Slotbook's ratios": _ratios(row.outcome, bare),
    }


def plotted(row: Row, spot_streams: int | None, outcome: Outcome) -> dict[str, Any]:
    """Returns what the plot shows of one run. `spot_streams` is the bare engine's, and None through Slotbook."""
    speeds = [min(request.result.tokens_per_s, 1e6) for request in outcome.requests]  # One token alone has no speed.
    figures = {"seats": outcome.seats, "speeds": speeds, "output_per_s": outcome.output_per_s}
    return row.label | {"spot_streams": spot_streams, **figures, "input_per_s": outcome.input_per_s}


def reference_cells(row: Row) -> dict[str, str]:
    ours = row.outcome
    cells = row.label | {"seats kept alone": str(row.references.seats_kept_alone(row.choice, row.seeds))}
    if not ours.seats:
        return cells
    alone = row.references.outcome(row.choice, row.seeds, ours.seats, 0)
    cells["the seats sold, alone"] = f"{alone.kept_share:.1%}, {alone.output_per_s:.0f}"
    for name, kept_share in (("the same share", ours.kept_share), ("the aim", row.workload.kept_share)):
        limit = row.best_limit(kept_share)
        best = limit.outcome if limit else alone
        streams = limit.spot_streams if limit else "none"
        cells[f"streams for {name}"] = f"{streams}: {best.output_per_s:.0f}, {best.input_per_s:.0f}"
        cells[f"ratios at {name}"] = _ratios(ours, best)
    return cells


def _ratios(ours: Outcome, other: Outcome) -> str:
    if not other.output_tokens:
        return ""
    return f"{ours.output_per_s / other.output_per_s:.2f}, {ours.input_per_s / other.input_per_s:.2f}"


def _percent(requests: Sequence[SeatRequest], is_good: Callable[[SeatRequest], bool]) -> str:
    return f"{share(requests, is_good):.1%}" if requests else ""


def _waits(results: Sequence[StreamResult], *percents: int) -> str:
    return ", ".join(f"{percentile((one.wait_s for one in results), p):.1f}" for p in percents if results)


def _counted(reasons: Iterable[str | None]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in Counter(filter(None, reasons)).items()) or "0"
