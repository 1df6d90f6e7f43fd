"""Prints the table of one curve's results."""

import json
import statistics

from loadtest.flood.targets import CurveResults
from loadtest.scoring import FloodOutcome, percentile
from loadtest.tables import print_table

LABELS = {
    "direct": "Engine directly",
    "vllm-router": "vllm-router",
    "litellm": "LiteLLM",
    "litellm-tuned": "LiteLLM, limited to {litellm_limit}",
    "reference": "Best constant limit, {limit}",
    "slotbook": "Slotbook",
}
LENDING_LABELS = {
    "reserved": "In bursts, its room reserved",
    "lent": "In bursts, its room lent",
    "idle": "Booked and idle",
    "no-seat": "No seat",
}
_HEADING = (
    *("target", "seat requests", "kept", "median tokens/s", "lowest", "p99 first token, s", "longest"),
    *("total tokens/s", "missed in warm-up", "errors"),
)


def labelled(results: CurveResults) -> dict[str, FloodOutcome]:
    """Returns the outcomes by their labels, in the order of the table."""
    found, limits = results.outcomes, {"limit": results.limit, "litellm_limit": results.litellm_limit}
    return {label.format(**limits): found[name] for name, label in (LABELS | LENDING_LABELS).items() if name in found}


def print_results(results: CurveResults) -> None:
    curve, outcomes = results.curve, results.outcomes
    print(f"\n{curve.name} ({curve.costs or 'SmolLM2-135M'}), {curve.slots} slots, a seat of {curve.rate:g} tokens/s")
    print_table(_HEADING, [[label, *_cells(outcome, curve.rate)] for label, outcome in labelled(results).items()])
    if ours := outcomes.get("slotbook"):
        if reference := outcomes.get("reference"):
            print(f"Slotbook's total over the best constant limit's: {ours.tokens_per_s / reference.tokens_per_s:.2f}")
        print(f"Seat answers on another tier: {off_tier(ours)}")
        print(f"The statement's `delivered`, warm-up included: {json.dumps(results.delivered)}", flush=True)
    for case, other in (("idle", "no-seat"), ("lent", "reserved")) if "lent" in outcomes else ():
        print(f"Total, {case} over {other}: {outcomes[case].tokens_per_s / outcomes[other].tokens_per_s:.3f}")


def off_tier(outcome: FloodOutcome) -> int:
    """Counts the seat's requests that were answered on another tier."""
    return sum(result.tier != "seat" for result in (*outcome.warm_up, *outcome.seat) if result.tokens)


def _cells(outcome: FloodOutcome, rate: float) -> list[str]:
    return [
        *(_seat_cells(outcome, rate) if outcome.seat else ["0", *[""] * 5]),
        f"{outcome.tokens_per_s:.1f}",
        f"{sum(not result.meets_promise(rate) for result in outcome.warm_up)} of {len(outcome.warm_up)}",
        ", ".join(f"{error} ({count})" for error, count in outcome.errors.items()) or "none",
    ]


def _seat_cells(outcome: FloodOutcome, rate: float) -> list[str]:
    speeds, waits_s = [result.tokens_per_s for result in outcome.seat], [result.wait_s for result in outcome.seat]
    return [
        *(str(len(speeds)), f"{outcome.kept_share(rate):.1%}"),
        *(f"{statistics.median(speeds):.1f}", f"{min(speeds):.1f}"),
        *(f"{percentile(waits_s, 99):.2f}", f"{max(waits_s):.2f}"),
    ]
