"""One curve's table."""

import json
import statistics

from loadtest.flood.targets import Results
from loadtest.scoring import Outcome, percentile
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


def labelled(results: Results) -> dict[str, Outcome]:
    found, limits = results.outcomes, {"limit": results.limit, "litellm_limit": results.litellm_limit}
    return {label.format(**limits): found[name] for name, label in (LABELS | LENDING_LABELS).items() if name in found}


def print_results(results: Results) -> None:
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


def off_tier(outcome: Outcome) -> int:
    return sum(heard.tier != "seat" for heard in (*outcome.warm_up, *outcome.seat) if heard.tokens)


def _cells(outcome: Outcome, rate: float) -> list[str]:
    return [
        *(_seat_cells(outcome, rate) if outcome.seat else ["0", *[""] * 5]),
        f"{outcome.tokens_per_s:.1f}",
        f"{sum(not heard.kept(rate) for heard in outcome.warm_up)} of {len(outcome.warm_up)}",
        ", ".join(f"{error} ({count})" for error, count in outcome.errors.items()) or "none",
    ]


def _seat_cells(outcome: Outcome, rate: float) -> list[str]:
    speeds, waits_s = [heard.tokens_per_s for heard in outcome.seat], [heard.wait_s for heard in outcome.seat]
    return [
        *(str(len(speeds)), f"{outcome.kept_share(rate):.1%}"),
        *(f"{statistics.median(speeds):.1f}", f"{min(speeds):.1f}"),
        *(f"{percentile(waits_s, 99):.2f}", f"{max(waits_s):.2f}"),
    ]
